"""`batch`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.blocks import Batches, Block
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, Unary, unit_of
from feedline._core.positions import Length, Positions, expand_runs, offsets_of
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.spec import with_leading_axis
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index


def batch(self: D, batch_size: int, drop_remainder: bool = False) -> D:
    """Stacks each `batch_size` elements along a new first axis.

    The last batch may be shorter, unless `drop_remainder` leaves it out. Rows that differ in
    shape or dtype are an error; a field declared variable in length becomes an `fl.Ragged`.

    >>> list(fl.range(5).batch(2))
    [array([0, 1]), array([2, 3]), array([4])]
    """
    size = whole_number(batch_size, "batch_size", "batch")
    return self._then(Batch(self._plan, size, flag(drop_remainder, "drop_remainder", "batch")))


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Unary):
    """Stacks each `size` consecutive elements into one."""

    size: int
    drop_remainder: bool

    name = "batch"

    def arguments(self) -> str:
        return f"{self.size}, drop_remainder=True" if self.drop_remainder else str(self.size)

    def notes(self) -> list[str]:
        rows = self.input.length
        if self.drop_remainder and isinstance(rows, int) and rows % self.size:
            return [f"Leaves out the last {rows % self.size:,} of {rows:,} {unit_of(self.input)}."]
        return []

    def settings(self) -> dict[str, Any]:
        return {"batch_size": self.size, "drop_remainder": self.drop_remainder}

    @cached_property
    def length(self) -> Length:
        rows = self.input.length
        if not isinstance(rows, int):
            return rows
        return rows // self.size if self.drop_remainder else -(-rows // self.size)

    @cached_property
    def spec(self) -> Any:
        return with_leading_axis(self.input.spec, self.size if self.drop_remainder else None)

    @property
    def batch_depth(self) -> int:
        return self.input.batch_depth + 1

    def sizes(self, at: Positions) -> Index:
        rows = self.input.length
        if isinstance(rows, int):
            return np.minimum(self.size, rows - at.index * self.size)
        return np.full(len(at), self.size, np.int64)

    def rows(self, at: Positions) -> tuple[Positions, Index]:
        """The rows of these batches, and how many each has."""
        sizes = self.sizes(at)
        return at.expanded(expand_runs(at.index * self.size, sizes), sizes), sizes

    def read(self, at: Positions, run: Run) -> Block:
        rows, sizes = self.rows(at)
        return self.cut(self.input.read(rows, run), offsets_of(sizes))

    def cut(self, rows: Block, offsets: Index) -> Block:
        return Batches(rows, offsets, *self._stacking)

    @cached_property
    def _stacking(self) -> tuple[frozenset[Any], str]:
        return self.input.ragged_fields, self.label

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, self.rows(at)[0])]

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.GROUP, batch_size=self.size)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _BatchStage(self, run.open(self.input, epoch, state))


class _BatchStage(UnaryStage):
    """Cuts a stream into batches."""

    def __init__(self, node: Batch, upstream: Stage) -> None:
        self.node, self.upstream = node, upstream
        upstream.expect_groups_of(node.size)

    def read(self, count: int) -> Chunk | None:
        rows = self.upstream.read_fully(self.node.size)
        if rows is None or (self.node.drop_remainder and len(rows) < self.node.size):
            return None
        block = self.node.cut(rows.block, np.array([0, len(rows)], np.int64))
        return Chunk(block, rows.origins[:1])
