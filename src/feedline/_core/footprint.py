"""Which rows of a series each window covers, so that a split can keep its parts apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from feedline._core.indexing import NO_ROWS
from feedline._core.structure import Index


class Cover(NamedTuple):
    """Each window's first and last row, and its group. None of them falls as positions rise."""

    first: Index
    last: Index
    group: Index


@dataclass(frozen=True)
class Footprint:
    step: str
    """The `windows` step, or the later step that lost their order if `cover` is None."""
    cover: Callable[[Index], Cover] | None
    overlapping: bool
    grouped: bool
    series: Index | range | None = None
    """For each row that `cover` counts, that row of the series as the user gave it."""

    def through(self, rows: Callable[[Index], Index]) -> Footprint:
        """After a step whose position `i` is its input's position `rows(i)`, in rising order."""
        cover = self.cover
        return self if cover is None else replace(self, cover=lambda index: cover(rows(index)))

    def lost_by(self, step: str) -> Footprint:
        return self if self.cover is None else replace(self, step=step, cover=None)


def _no_seams(stop: int) -> Index:
    return NO_ROWS


@dataclass(frozen=True)
class Series:
    """How a step's elements follow each other in time."""

    scrambled_by: str | None = None
    """The step since which neighbouring elements are no longer neighbours in a series."""
    seams: Callable[[int], Index] = _no_seams
    """The positions below a bound, rising, that do not continue the one before them."""
    footprints: tuple[Footprint, ...] = ()
    """One for each `windows` step whose windows the elements hold."""

    def scrambled(self, step: str) -> Series:
        """After a step that keeps neither neighbours nor windows in order."""
        return Series(step, footprints=tuple(mark.lost_by(step) for mark in self.footprints))


def first_scrambled(parts: Iterable[Series]) -> str | None:
    return next(filter(None, (part.scrambled_by for part in parts)), None)
