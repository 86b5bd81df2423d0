"""Bases for steps: those that only place rows, and those that change each on its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.node import Node, Unary, source_of
from feedline._core.positions import NO_ROWS, Length, Passes, Positions, Unknown, first_reaching
from feedline._core.row_mapping import SUBSET, Kind, RowMapping, Series
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage, resumed
from feedline._core.structure import Index

Locate = Callable[[int], str]
"""Names the source row behind element `i` of a block."""


@dataclass(frozen=True, eq=False, repr=False)
class Remap(Unary):
    """Each element is an element of the input."""

    def input_positions(self, at: Positions) -> Positions:
        raise NotImplementedError

    def read(self, at: Positions, run: Run) -> Block:
        return self.input.read(self.input_positions(at), run)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, self.input_positions(at))]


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
        return replace(theirs, seams=self._seams, footprints=marks)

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


@dataclass(frozen=True, eq=False, repr=False)
class RowByRow(Unary):
    """Written once, as `apply`, for indexed plans and for streams."""

    decides_order: ClassVar[bool] = False
    """A step that uses its positions sets this, for a stream must then save its count."""

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.IDENTITY, by_epoch=self.seed is not None, ignores_order=True)

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        raise NotImplementedError

    def apply_in(self, run: Run, block: Block, at: Positions, locate: Locate) -> Block:
        """Written instead of `apply` by a step that needs the run."""
        return self.apply(block, at, locate)

    def read(self, at: Positions, run: Run) -> Block:
        block = self.input.read(at, run)
        return self.apply_in(run, block, at, lambda i: source_of(self.input, at.pick([i])))

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _RowByRowStage(self, run, epoch, state)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, at)]

    @property
    def passes(self) -> Passes | None:
        return self.input.passes

    @property
    def series(self) -> Series:
        return self.input.series


class _RowByRowStage(UnaryStage):
    """Applies a `RowByRow` step to each chunk of a stream."""

    def __init__(self, node: RowByRow, run: Run, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.position, inner = resumed(state, 0, None) if node.decides_order else (0, state)
        self.upstream = run.open(node.input, epoch, inner)

    def read(self, count: int) -> Chunk | None:
        chunk = self.upstream.read(count)
        if chunk is None:
            return None
        at = Positions.between(self.position, self.position + len(chunk), self.epoch)
        self.position += len(chunk)
        run, origins = self.run, chunk.origins
        block = self.node.apply_in(run, chunk.block, at, lambda i: run.source_of(origins[i]))
        return chunk.holding(block)

    def expect_groups_of(self, size: int) -> None:
        self.upstream.expect_groups_of(size)

    def state(self) -> State:
        inner = self.upstream.state()
        return (self.position, inner) if self.node.decides_order else inner


@dataclass(frozen=True, eq=False, repr=False)
class ByContent(Unary):
    """A step that looks at values to decide what leaves it, and so makes a stream."""

    indexed = False

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.GROUP, by_content=True)

    @cached_property
    def length(self) -> Length:
        count = self.input.length
        return Unknown(self.label) if isinstance(count, int) and count else count
