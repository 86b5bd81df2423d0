"""The sizes of a split's parts, and where they lie when they are cut in order."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import partial
from math import floor, isfinite
from typing import Any

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.positions import NO_ROWS, changes, first_reaching
from feedline._core.row_mapping import Cover, Footprint
from feedline._core.structure import Index
from feedline.errors import PlanError

Ranges = tuple[Index, Index]
_ROWS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Sizes:
    """How many rows each part of a split is to have."""

    counts: dict[str, int]
    """Train first, and then the parts that were asked for."""
    train_is_rest: bool
    train_is_count: bool

    @property
    def held_out(self) -> list[str]:
        """Test first, so that it stays the same when a validation part is added."""
        return [name for name in ("test", "validation") if name in self.counts]


def part_sizes(asked: dict[str, Any], total: int, unit: str, step: str) -> Sizes:
    asked = {name: value for name, value in asked.items() if value is not None}
    if not asked:
        raise PlanError(f"{step} was asked for no part.\n  For example: split(validation=0.2).")
    amounts = {name: _amount(name, value, step) for name, value in asked.items()}
    written = ", ".join(f"{name}={value}" for name, value in asked.items())
    shares = sum((a for a in amounts.values() if isinstance(a, Fraction)), Fraction(0))
    # Thirds do not add up to 1 in floats.
    whole = abs(shares - 1) < Fraction(1, 10**12)
    if shares > 1 and not whole:
        raise PlanError(
            f"{step} got shares that add up to {float(shares):g}, more than 1: {written}.\n"
            "  A float is a share and an int is a count. Leave train out, and it gets the rest."
        )
    counts = {
        name: floor(amount * total + Fraction(1, 2)) if isinstance(amount, Fraction) else amount
        for name, amount in amounts.items()
    }
    rest = total - sum(count for name, count in counts.items() if name != "train")
    train_is_count = isinstance(amounts.get("train"), int)
    all_shares = all(isinstance(amount, Fraction) for amount in amounts.values())
    train_is_rest = "train" not in counts or (all_shares and (whole or counts["train"] > rest))
    counts = {"train": rest if train_is_rest else counts["train"]} | {
        name: count for name, count in counts.items() if name != "train"
    }
    if counts["train"] > rest or rest < 0:
        raise PlanError(
            f"{step} asks for more than the {total:,} {unit} that there are: {written}."
        )
    for name, count in counts.items():
        if count == 0 and (name == "train" or amounts[name]):
            raise PlanError(
                f"{step} leaves {name} empty: {written} of {total:,} {unit}.\n"
                "  A float is a share and an int is a count."
            )
    return Sizes(counts, train_is_rest, train_is_count)


def _amount(name: str, value: Any, step: str) -> int | Fraction:
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool) and value >= 0:
        return int(value)
    if (
        isinstance(value, (float, np.floating, Decimal, Fraction))
        and isfinite(value)
        and value >= 0
    ):
        return Fraction(str(value))  # As it was written: 0.35 is a little less in binary.
    raise PlanError(
        f"{step} needs {name} to be a share such as 0.2 or a count such as 1000, not {value!r}."
    )


def apportion(total: int, weights: Index, most: Index) -> Index:
    """Shares `total` in proportion to `weights` by largest remainder, giving none above `most`."""
    full = np.zeros(len(weights), bool)
    shares = most.copy()
    while not full.all():
        free = weights[~full]
        left = total - int(most[full].sum())
        exact = free.astype(object if left * int(free.max()) >= 2**63 else np.int64) * left
        given, remainders = (exact // int(free.sum())).astype(np.int64), exact % int(free.sum())
        given[np.argsort(-remainders, kind="stable")[: left - int(given.sum())]] += 1
        shares[~full] = given
        if not (shares > most).any():
            break
        full |= shares > most
        shares = np.minimum(shares, most)
    return shares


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

    def expanding_fold(self, number: int, count: int) -> dict[str, Ranges]:
        """The first train gets what is left where the rows do not divide."""
        low, high = self.bounds
        size = (high - low) // (count + 1)
        start = high - (count - number) * size
        return {"train": (low, self.stop_before(start)), "validation": (start, start + size)}


def _first_row(cover: Callable[[Index], Cover], index: Index) -> Index:
    return cover(index).first


def _last_row(cover: Callable[[Index], Cover], index: Index) -> Index:
    return cover(index).last


def fold_start(total: Index, number: int, count: int) -> Index:
    """The first folds are one row longer, where the rows do not divide."""
    return total // count * number + np.minimum(total % count, number)
