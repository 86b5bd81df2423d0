"""Positions and lengths of an epoch, arithmetic on them, and how `repeat` makes passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.structure import Array, Index
from feedline._kernels.hashing import MASK, Keys, mix

LONGEST = 2**63 - 1
NO_ROWS: Index = np.empty(0, np.int64)


@dataclass(frozen=True)
class Unknown:
    """The length of a finite stream, which cannot be known from the named step on."""

    step: str


@dataclass(frozen=True)
class Endless:
    """The length of a plan that the named step makes endless."""

    step: str


Length = int | Unknown | Endless


def length_text(length: Length, unit: str) -> str:
    if isinstance(length, int):
        singular = unit.removesuffix("es" if unit.endswith("ches") else "s")
        return f"{length:,} {singular if length == 1 else unit}"
    return f"endless {unit}" if isinstance(length, Endless) else f"? {unit}"


def no_length_reason(length: Unknown | Endless) -> str:
    if isinstance(length, Endless):
        return f"{length.step} makes it endless"
    return f"{length.step} makes it unknown until the data has been read"


def offsets_of(sizes: Index) -> Index:
    """Where each of these consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:], dtype=np.int64)
    return offsets


def sizes_of(items: Iterable[Sized]) -> Index:
    return np.fromiter(map(len, items), np.int64)


def expand_runs(starts: Index, sizes: Index) -> Index:
    """The rows of each run, one run after another."""
    if len(starts) == 0:
        return NO_ROWS
    offsets = offsets_of(sizes)
    shifts = starts - offsets[:-1]
    if not np.count_nonzero(shifts != shifts[0]):
        return np.arange(starts[0], starts[0] + offsets[-1], dtype=np.int64)
    return np.repeat(shifts, sizes) + np.arange(offsets[-1], dtype=np.int64)


def consecutive_runs(rows: range | Index) -> list[tuple[int, int]]:
    """The start and the stop of each stretch of consecutive numbers."""
    if isinstance(rows, range):
        return [(rows.start, rows.stop)]
    parts = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]


def first_reaching(rising: Callable[[Index], Index], goal: Index, low: Index, high: Index) -> Index:
    """For each goal, the first position in [low, high) where `rising` reaches it, or else high."""
    low, high = low.copy(), high.copy()
    while len(open_ := np.flatnonzero(low < high)):
        middle = low[open_] + (high[open_] - low[open_]) // 2
        reached = rising(middle) >= goal[open_]
        high[open_[reached]] = middle[reached]
        low[open_[~reached]] = middle[~reached] + 1
    return low


def changes(values: Array) -> Index:
    """The positions whose value differs from the one before."""
    return np.flatnonzero(values[1:] != values[:-1]) + 1


@dataclass(frozen=True, slots=True)
class Positions:
    """Which elements are wanted. `epochs` holds one epoch for all, or one for each."""

    index: Index
    epochs: Keys

    @classmethod
    def of(cls, index: Any, epoch: int = 0) -> Positions:
        return cls(np.asarray(index, np.int64), np.array([epoch], np.uint64))

    @classmethod
    def between(cls, start: int, stop: int, epoch: int = 0) -> Positions:
        return cls.of(np.arange(start, stop, dtype=np.int64), epoch)

    def __len__(self) -> int:
        return len(self.index)

    def as_range(self) -> range | None:
        """If they are consecutive, in one epoch, and so few that a list beats an array."""
        if len(self.epochs) > 1 or not 0 < len(self.index) <= 256:
            return None
        index = self.index.tolist()
        found = range(index[0], index[0] + len(index))
        return found if index == list(found) else None

    def moved(self, index: Index) -> Positions:
        """As many other positions, in the same epochs."""
        return Positions(index, self.epochs)

    def pick(self, selection: Any) -> Positions:
        epochs = self.epochs if len(self.epochs) == 1 else self.epochs[selection]
        return Positions(self.index[selection], epochs)

    def expanded(self, index: Index, counts: Index | int) -> Positions:
        """`index` holds `counts` positions for each of these, which pass on their epochs."""
        epochs = self.epochs if len(self.epochs) == 1 else np.repeat(self.epochs, counts)
        return Positions(index, epochs)


@dataclass(frozen=True)
class Passes:
    """An epoch is `count` passes of `length` elements, less the first `skipped` elements."""

    length: int
    count: int | None
    skipped: int = 0

    def locate(self, at: Positions) -> tuple[Index, Positions]:
        """Each position's pass; and its place in that pass, with the epoch that the pass reads."""
        number, within = np.divmod(at.index + self.skipped, self.length)
        same = len(number) > 0 and number.min() == number.max()
        passes = (number[:1] if same else number).view(np.uint64)
        first = mix(at.epochs) if self.count is None else at.epochs * np.uint64(self.count & MASK)
        return number, Positions(within, first + passes)


def pass_epoch(epoch: int, count: int | None, number: int) -> int:
    """The epoch that pass `number` reads. Hashing gives each endless iteration fresh passes."""
    return ((mix(epoch) if count is None else epoch * count) + number) & MASK
