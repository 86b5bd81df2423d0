"""Positions of an epoch, and how `repeat` turns epochs into passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.structure import Index
from feedline._kernels.hashing import MASK, Keys, mix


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
