"""Bases for the steps that only decide which rows go where."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.footprint import Series
from feedline._core.indexing import NO_ROWS, first_reaching
from feedline._core.length import Length
from feedline._core.node import Node, Unary
from feedline._core.positions import Positions
from feedline._core.row_mapping import SUBSET, RowMapping
from feedline._core.stage import Run
from feedline._core.structure import Index


@dataclass(frozen=True, eq=False, repr=False)
class Remap(Unary):
    """Each element is an element of the input."""

    def input_positions(self, at: Positions) -> Positions:
        raise NotImplementedError

    def read(self, at: Positions, run: Run) -> Block:
        return self.input.read(self.input_positions(at), run)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, self.input_positions(at))]

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        narrow = self.input.narrowed(keys)
        return None if narrow is None else self.with_inputs([narrow])


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Remap):
    """Some elements of the input, in its order, and the same ones in every epoch."""

    @property
    def row_mapping(self) -> RowMapping:
        return SUBSET

    def rows(self, index: Index) -> Index:
        raise NotImplementedError

    def input_positions(self, at: Positions) -> Positions:
        return at.moved(self.rows(at.index))

    @property
    def series(self) -> Series:
        theirs = self.input.series
        marks = tuple(mark.through(self.rows) for mark in theirs.footprints)
        return Series(theirs.scrambled_by, self._seams, marks)

    def _seams(self, stop: int) -> Index:
        if stop == 0:
            return NO_ROWS
        last = int(self.rows(np.array([stop - 1], np.int64))[0])
        theirs = self.input.series.seams(last + 1)
        ours = first_reaching(self.rows, theirs, np.zeros_like(theirs), np.full_like(theirs, stop))
        return np.unique(ours[ours > 0])


@dataclass(frozen=True, eq=False, repr=False)
class ListedRows(Pick):
    """The input's elements at the positions in `chosen`."""

    chosen: Index

    def settings(self) -> dict[str, Any]:
        return {"content": self._digest}

    @cached_property
    def _digest(self) -> str:
        return digest(self.chosen)

    @cached_property
    def length(self) -> Length:
        return len(self.chosen)

    def rows(self, index: Index) -> Index:
        return self.chosen[index]
