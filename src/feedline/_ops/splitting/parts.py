"""The nodes of a split's parts. All keep their input's order."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feedline._core.bases import ListedRows, Pick
from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.node import Node
from feedline._core.positions import Length, Positions, changes, offsets_of
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.seeds import Purpose, Seed
from feedline._core.stage import Run
from feedline._core.structure import Index
from feedline._kernels.hashing import permute

Holds = Callable[[Index], NDArray[np.bool_]]
Lookup = Callable[[Index], Index]

# Up to here a list of rows, at 4 bytes a member. Beyond, slower bits, at 2 for each input row.
LARGEST_LISTED = 1 << 27
_ROWS_AT_ONCE = 1 << 16


class LazyRowIndex:
    """Built when first read, by one thread, and shared by the copies of a node."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._built: dict[int, Lookup] = {}

    def __reduce__(self) -> Any:
        return LazyRowIndex, ()

    def get(self, seed: int, holds: Holds, total: int) -> Lookup:
        if seed not in self._built:
            with self._lock:
                if seed not in self._built:
                    build = _listed if total <= LARGEST_LISTED else _bitmap
                    self._built[seed] = build(holds, total)
        return self._built[seed]


def _pieces(total: int) -> Iterator[Index]:
    for start in range(0, total, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, total), dtype=np.int64)


def _listed(holds: Holds, total: int) -> Lookup:
    members = np.concatenate([rows[holds(rows)].astype(np.uint32) for rows in _pieces(total)])
    return lambda index: members[index].astype(np.int64)


def _bitmap(holds: Holds, total: int) -> Lookup:
    words = np.zeros((-(-total // 64), 8), np.uint8)
    counts = np.zeros(len(words), np.uint8)
    for rows in _pieces(total):
        bits = np.pad(holds(rows), (0, -len(rows) % 64)).reshape(-1, 64)
        place = slice(rows[0] // 64, rows[0] // 64 + len(bits))
        words[place], counts[place] = np.packbits(bits, axis=1), bits.sum(axis=1)
    before = offsets_of(counts)  # type: ignore[arg-type]

    def lookup(index: Index) -> Index:
        word = np.searchsorted(before, index, side="right") - 1
        seen = np.unpackbits(words[word], axis=1).cumsum(axis=1, dtype=np.uint8)
        rows: Index = word * 64 + (seen > (index - before[word])[:, None]).argmax(axis=1)
        return rows

    return lookup


def ranks(rows: Index, total: int, seed: Seed) -> Index:
    """Each row's place in the random order from which parts are cut."""
    return permute(rows, total, np.array([seed.key(Purpose.SPLIT, total)], np.uint64))


@dataclass(frozen=True)
class Title:
    """How a part is shown."""

    step: str
    part: str
    how: str
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Part(Pick):
    """One part of a split or a fold."""

    title: Title

    row_mapping = RowMapping(Kind.SUBSET, keeps="chosen")

    @property
    def name(self) -> str:
        return self.title.step

    def arguments(self) -> str:
        return f"{self.title.part}, {self.title.how}" + (f", {self.seed}" if self.seed else "")

    def notes(self) -> list[str]:
        return list(self.title.notes)


@dataclass(frozen=True, eq=False, repr=False)
class RandomPart(Part):
    """The rows whose rank is in `window`, or those whose rank is not. Nothing is listed yet."""

    window: range
    inverted: bool = False
    index: LazyRowIndex = field(default_factory=LazyRowIndex)

    purpose: ClassVar[Purpose] = Purpose.SPLIT

    def settings(self) -> dict[str, Any]:
        return {"part": self.title.part, "ranks": [self.window.start, self.window.stop]}

    @cached_property
    def _total(self) -> int:
        assert isinstance(self.input.length, int)
        return self.input.length

    @cached_property
    def length(self) -> Length:
        return self._total - len(self.window) if self.inverted else len(self.window)

    def holds(self, rows: Index) -> Any:
        """Whether each of these input rows is in the part."""
        assert self.seed is not None
        rank = ranks(rows, self._total, self.seed)
        return ((rank >= self.window.start) & (rank < self.window.stop)) != self.inverted

    def rows(self, index: Index) -> Index:
        assert self.seed is not None
        return self.index.get(self.seed.value, self.holds, self._total)(index)

    @property
    def series(self) -> Series:
        return replace(super().series, scrambled_by=self.label, only_lacks_rows=False)


@dataclass(frozen=True, eq=False, repr=False)
class ListedPart(ListedRows, Part):
    """Rows that were chosen by their labels or groups."""

    stretches: Index | None
    """If the part is made of unbroken stretches of the input: each row's."""
    is_grouped: bool = field(metadata={"affects_results": False})

    purpose: ClassVar[Purpose] = Purpose.SPLIT
    row_mapping = RowMapping(Kind.SUBSET, adopts_seed=False, keeps="chosen")

    def settings(self) -> dict[str, Any]:
        return {"part": self.title.part, **super().settings()}

    @property
    def series(self) -> Series:
        series, count = super().series, self.input.length
        if self.stretches is not None:
            return series
        assert isinstance(count, int)
        is_whole = self.is_grouped and self.input.series.is_one_stretch(count)
        return replace(series, scrambled_by=self.label, only_lacks_rows=is_whole)

    def _seams(self, stop: int) -> Index:
        assert self.stretches is not None
        return np.union1d(super()._seams(stop), changes(self.stretches[:stop]))


@dataclass(frozen=True, eq=False, repr=False)
class RangesPart(Part):
    """Rising ranges of rows, none of them empty."""

    starts: Index
    stops: Index

    def settings(self) -> dict[str, Any]:
        return {"part": self.title.part, "content": digest(self.starts, self.stops)}

    @cached_property
    def _offsets(self) -> Index:
        return offsets_of(self.stops - self.starts)

    @cached_property
    def length(self) -> Length:
        return int(self._offsets[-1])

    def rows(self, index: Index) -> Index:
        if len(self.starts) == 1:
            return index + int(self.starts[0])
        which = np.searchsorted(self._offsets, index, side="right") - 1
        return index + (self.starts - self._offsets[:-1])[which]

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        # A span never crosses a seam, so it lies within one range.
        return self.input.read_spans(self.input_positions(at), size, stride, run)

    def _seams(self, stop: int) -> Index:
        joins = self._offsets[1:-1]
        return np.union1d(super()._seams(stop), joins[joins < stop])


def ranges_part(plan: Node, title: Title, starts: Index, stops: Index) -> RangesPart:
    used = np.flatnonzero(stops > starts)
    order = used[np.argsort(starts[used])]
    return RangesPart(plan, title, starts[order], stops[order])
