"""The base for steps that turn each element into one other element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from feedline._core.blocks import Block
from feedline._core.footprint import Series
from feedline._core.node import Node, Unary, source_of
from feedline._core.positions import Passes, Positions
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage, resumed

Locate = Callable[[int], str]
"""Names the source row behind element `i` of a block."""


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
