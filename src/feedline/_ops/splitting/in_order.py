"""Cuts rows in order, with room between the parts for a gap and for overlapping windows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.footprint import Cover, Footprint
from feedline._core.indexing import NO_ROWS, changes, first_reaching
from feedline._core.structure import Index
from feedline._ops.splitting.sizes import Sizes, apportion

Ranges = tuple[Index, Index]
_ROWS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Timeline:
    """A plan's positions, as one range for each group of windows. Arrays have a value a group."""

    total: int
    marks: tuple[Footprint, ...]
    gap: int

    @cached_property
    def bounds(self) -> Ranges:
        found = [NO_ROWS]
        for cover in (mark.cover for mark in self.marks if mark.cover and mark.grouped):
            for start in range(0, self.total, _ROWS_AT_ONCE):
                index = np.arange(start, min(start + _ROWS_AT_ONCE + 1, self.total), dtype=np.int64)
                found.append(start + changes(cover(index).group))
        starts = np.unique(np.concatenate(found))
        for cover in (mark.cover for mark in self.marks if mark.cover and len(starts)):
            # Other windows, zipped to the grouped ones, may run across a group's end.
            starts = starts[cover(starts - 1).last < cover(starts).first]
        return np.append(0, starts), np.append(starts, self.total)

    def stop_before(self, start: Index) -> Index:
        """Where a part must stop, to keep clear of one that starts at `start`."""
        low, high = self.bounds
        stop = start
        for cover in (mark.cover for mark in self.marks if mark.cover):
            first = cover(np.minimum(start, high - 1)).first
            stop = first_reaching(partial(_last_row, cover), first, low, stop)
        return np.maximum(stop - self.gap, low)

    def start_after(self, stop: Index) -> Index:
        """Where a part may start, to keep clear of one that stops at `stop`."""
        low, high = self.bounds
        start = stop
        for cover in (mark.cover for mark in self.marks if mark.cover):
            last = cover(np.maximum(stop - 1, low)).last
            start = first_reaching(partial(_first_row, cover), last + 1, start, high)
        return np.minimum(start + min(self.gap, self.total), high)

    def split(self, sizes: Sizes) -> dict[str, Ranges]:
        """Train first. Held-out parts keep their sizes, and train gives way."""
        low, high = self.bounds
        room, shares = high - low, {}
        for name in (*sizes.held_out, "train"):
            shares[name] = apportion(sizes.counts[name], high - low, room)
            room = room - shares[name]
        if not sizes.train_is_rest:
            ranges = self._from_the_start({name: shares[name] for name in sizes.counts})
            if all((stop - start == shares[name]).all() for name, (start, stop) in ranges.items()):
                return ranges
        ranges, stop = {}, high
        for name in sizes.held_out:
            start = np.maximum(stop - shares[name], low)
            ranges[name] = start, stop
            stop = np.where(start < stop, self.stop_before(start), stop)
        ranges["train"] = low, np.minimum(stop, low + shares["train"])
        return {name: ranges[name] for name in sizes.counts}

    def _from_the_start(self, shares: dict[str, Index]) -> dict[str, Ranges]:
        (start, high), ranges = self.bounds, {}
        for name, share in shares.items():
            stop = np.minimum(start + share, high)
            ranges[name] = start, stop
            start = np.where(start < stop, self.start_after(stop), start)
        return ranges

    def fold(self, number: int, count: int) -> dict[str, Ranges]:
        low, high = self.bounds
        start, stop = (low + fold_start(high - low, n, count) for n in (number, number + 1))
        before = np.where(start < stop, self.stop_before(start), start)
        after = np.where(start < stop, self.start_after(stop), stop)
        return {
            "train": (np.append(low, after), np.append(before, high)),
            "validation": (start, stop),
        }


def _first_row(cover: Callable[[Index], Cover], index: Index) -> Index:
    return cover(index).first


def _last_row(cover: Callable[[Index], Cover], index: Index) -> Index:
    return cover(index).last


def fold_start(total: Index, number: int, count: int) -> Index:
    """The first folds are one row longer, where the rows do not divide."""
    return total // count * number + np.minimum(total % count, number)
