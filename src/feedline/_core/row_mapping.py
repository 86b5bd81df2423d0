"""Where the elements of a step come from: its input's rows, a series, and files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline._core.positions import NO_ROWS
from feedline._core.structure import Index


class Kind(Enum):
    """Which elements of its input a step gives."""

    IDENTITY = auto()
    """Element `i` is made from element `i` of each input."""
    SUBSET = auto()
    """Some of them, none twice."""
    PERMUTATION = auto()
    """All of them, in a random order."""
    JOIN = auto()
    """Those of each input in turn."""
    GROUP = auto()
    """It gathers several into one, or takes one apart."""
    REPEAT = auto()
    """Some of them more than once."""
    UNKNOWN = auto()
    """Anything, even elements of datasets that the plan does not show."""


@dataclass(frozen=True)
class RowMapping:
    """What a step declares of its rows. Each default is the one from which least is concluded."""

    kind: Kind = Kind.UNKNOWN
    by_epoch: bool = False
    """Its order or its random draws change with the epoch."""
    by_content: bool = False
    """Values decide which elements go where, as in `filter`."""
    ignores_order: bool = False
    """It gives the same elements, in whatever order its one input comes."""
    passes_through: bool = False
    """It changes only when and where its input is computed, as `prefetch`."""
    treats_rows_alone: bool = False
    """Given part of a batch, it gives that part of what it would give for the whole."""
    splits_among_ranks: bool = False
    """Each process gets other rows."""
    needs_same_values: bool = False
    """Every rank must compute the same values for its input, not just the same rows."""
    adopts_seed: bool = True
    """False if it used its seed when it was built, so that a loaded one comes too late."""
    counted: int | None = None
    """The number of elements that the user asked it to take or to skip."""
    batch_size: int | None = None
    """How many consecutive elements it stacks into one, as they are."""
    keeps: Literal["first", "last", "chosen", "matching"] | None = None
    """Which elements it keeps by position. "matching" is all, in the order of another dataset."""
    reorders: bool = False
    """The elements that it keeps do not stay in their order."""
    stride: int | None = None
    """It keeps one element in this many."""
    predicate: object = None
    """The test by which it keeps elements, which it leaves as they are."""
    operation: object = None
    """What it does to each element, where known: a function, or the tuple of fields it keeps."""
    pairs_inputs: bool = False
    """Each input gives a field of its elements, as in `zip`."""
    unstacks: bool = False
    """It gives the rows of each element one by one."""
    cuts_windows: bool = False
    """Its elements are stretches of its input, which may overlap."""
    keeps_first_epoch: bool = False
    """Every epoch gives what its input gave in epoch 0, as after `cache`."""
    is_stored: bool = False
    """Its elements were computed when it was built, so reading it runs no earlier step."""
    by_chunks: bool = False
    """It reads through a buffer of chunks, so it is cheap only in order and in one process."""

    @property
    def transforms_rows(self) -> bool:
        """Whether it works on each element in turn, as `map`, even if it skips those that fail."""
        if self.kind is Kind.SUBSET:
            return self.by_content and self.predicate is None
        only_moves = self.pairs_inputs or self.keeps_first_epoch or self.splits_among_ranks
        return self.kind is Kind.IDENTITY and not only_moves

    @property
    def selected(self) -> tuple[Any, ...]:
        """The fields that it keeps, if that is all it does, as `select`."""
        return self.operation if isinstance(self.operation, tuple) else ()

    @property
    def repeats_passes(self) -> bool:
        """Whether it goes through all of its input again, as `repeat`."""
        return self.kind is Kind.REPEAT and self.keeps is None

    @property
    def keeps_fields(self) -> bool:
        """Whether it neither reads nor changes the fields of its input."""
        moves_rows = self.kind in (Kind.SUBSET, Kind.PERMUTATION, Kind.JOIN, Kind.REPEAT)
        return (moves_rows and not self.by_content) or self.passes_through or bool(self.batch_size)

    @property
    def makes_epochs(self) -> bool:
        """Whether it shuffles or repeats, so that a row has no one place of its own."""
        return self.kind in (Kind.PERMUTATION, Kind.REPEAT)


IDENTITY = RowMapping(Kind.IDENTITY)
SUBSET = RowMapping(Kind.SUBSET)
GROUP = RowMapping(Kind.GROUP)
PER_ROW = RowMapping(Kind.IDENTITY, ignores_order=True, treats_rows_alone=True)
PASS_THROUGH = RowMapping(Kind.IDENTITY, ignores_order=True, passes_through=True)


class Cover(NamedTuple):
    """Each window's first and last row, and its group. None of them falls as positions rise."""

    first: Index
    last: Index
    group: Index


@dataclass(frozen=True)
class Footprint:
    """Which rows of a series each window covers, so that a split can keep its parts apart."""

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
    only_lacks_rows: bool = False
    """Whether its seams and `scrambled_by` are all due to rows that were left out.

    Where several series take turns, those may be the rows of another.
    """

    def is_one_stretch(self, count: int) -> bool:
        """Whether that many elements follow each other, but for rows that were left out."""
        return self.only_lacks_rows or not (self.scrambled_by or len(self.seams(count)))

    def scrambled(self, step: str) -> Series:
        """After a step that keeps neither neighbours nor windows in order."""
        return Series(step, footprints=tuple(mark.lost_by(step) for mark in self.footprints))


def first_scrambled(parts: Iterable[Series]) -> str | None:
    return next(filter(None, (part.scrambled_by for part in parts)), None)


@dataclass(frozen=True)
class FileRows:
    """A source's files, in the order of its rows."""

    paths: Callable[[], Sequence[str]]
    """As the user would write them. There may be millions, so they are listed when asked for."""
    locations: Callable[[], Sequence[str]]
    """The same for one file, however it was spelt."""
    offsets: Index
    """Each file's first row, and then the number of rows."""
    is_listed: bool = False
    """Whether the user gave their order. Otherwise they are sorted by name."""

    def file_of(self, rows: Index) -> Index:
        return np.searchsorted(self.offsets, rows, side="right") - 1
