"""Which rows of a series each window covers, so that a split can keep its parts apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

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
