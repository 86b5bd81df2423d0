"""`unbatch`."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, interleaved, joined
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, Unary, walk
from feedline._core.origin import here
from feedline._core.positions import Endless, Length, Positions, Unknown
from feedline._core.ragged import Ragged
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.spec import describe, spec_of, without_leading_axis
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage, resumed
from feedline._core.structure import Path, fields, leaves, map_leaves, render
from feedline._ops.batch import Batch
from feedline._ops.no_progress import NoProgressGuard
from feedline.errors import DataError, PlanError

_BYTES_AT_ONCE = 4 << 20


def unbatch(self: D) -> D:
    """Splits each element along its first axis.

    The result is a stream, unless the size of that axis is known without running a function.

    >>> fl.from_arrays([[1, 2], [3, 4]]).unbatch().to_numpy()
    array([1, 2, 3, 4])
    """
    plan = self._plan
    size = None
    if not plan.spec_is_observed:
        sizes = {spec.shape[:1] for spec in leaves(plan.spec)}
        if () in sizes or len(sizes - {(None,)}) > 1:
            raise PlanError(
                f"{here('unbatch')} needs a first axis of one size in every field, but the "
                f"elements are {render(plan.spec)}."
            )
        size = sizes.pop()[0] if len(sizes) == 1 else None
    return self._then(Unbatch(plan, size))


@dataclass(frozen=True, eq=False, repr=False)
class Unbatch(Unary):
    """Takes each element apart along its first axis."""

    size: int | None
    """The size of the first axis, if it is known and always the same."""

    name = "unbatch"
    row_mapping = RowMapping(Kind.GROUP, ignores_order=True, unstacks=True)

    @property
    def _rows_before_batch(self) -> Node | None:
        """Straight after `batch`, the rows can be read from before it."""
        return self.input.input if isinstance(self.input, Batch) else None

    def settings(self) -> dict[str, Any]:
        return {"indexed": self.indexed}

    @cached_property
    def length(self) -> Length:
        count = self.input.length
        if self.size == 0:
            return 0
        if isinstance(count, Endless) or count == 0:
            return count
        if isinstance(self.input, Batch) and isinstance(count, int):
            rows = self.input.input.length
            return min(rows, count * self.input.size) if isinstance(rows, int) else rows
        if self.size is None or not isinstance(count, int):
            return count if isinstance(count, Unknown) else Unknown(self.label)
        return count * self.size

    @cached_property
    def spec(self) -> Any:
        return without_leading_axis(self.input.spec)

    @property
    def batch_depth(self) -> int:
        return max(0, self.input.batch_depth - 1)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        ragged = self.input.ragged_fields
        if not ragged or self.input.batch_depth:
            return ragged
        return frozenset(p for p, spec in fields(self.spec) if p in ragged and None in spec.shape)

    @cached_property
    def indexed(self) -> bool:
        if self._rows_before_batch is not None or self.size == 0:
            return self.input.indexed
        waits = any(node.calls_user_code for node in walk(self.input))
        return self.input.indexed and self.size is not None and not waits

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        if self._rows_before_batch is not None:
            return [(self._rows_before_batch, at)]
        return [(self.input, at.moved(at.index // (self.size or 1)))]

    def read(self, at: Positions, run: Run) -> Block:
        if self._rows_before_batch is not None:
            return self._rows_before_batch.read(at, run)
        size = self.size or 1
        element, row = np.divmod(at.index, size)
        # Each element is read once, and only a few at a time: a shuffle may want one row of each.
        keys = np.stack(np.broadcast_arrays(element, at.epochs.view(np.int64)), axis=1)
        if len(at.epochs) == 1:
            _, first, which = np.unique(element, return_index=True, return_inverse=True)
        else:
            _, first, which = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        wanted, which = at.moved(element).pick(first), which.reshape(-1)
        step = self._elements_at_once
        parts = []
        for start in range(0, len(wanted), step):
            rows = _flattened(self.input.read(wanted.pick(slice(start, start + step)), run), size)
            chosen = (which >= start) & (which < start + step)
            parts.append(rows.take((which[chosen] - start) * size + row[chosen]))
        return interleaved(parts, which // step)

    @cached_property
    def _elements_at_once(self) -> int:
        specs = leaves(self.input.spec)
        held = sum(prod(size or 64 for size in spec.shape) * spec.dtype.itemsize for spec in specs)
        return max(1, _BYTES_AT_ONCE // max(1, held))

    @property
    def series(self) -> Series:
        rows, size = self._rows_before_batch, self.size or 1
        series, lost = (rows or self.input).series, super().series.footprints
        if rows is None:
            series = replace(series, seams=lambda stop: np.arange(size, stop, size, dtype=np.int64))
        return replace(series, footprints=lost)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _UnbatchStage(self, run, epoch, state)


def _flattened(block: Block, size: int) -> Block:
    if not isinstance(block, Columns) or any(isinstance(c, Ragged) for c in leaves(block.data)):
        return joined([Columns(element, size) for element in block])
    count = len(block) * size
    return Columns(map_leaves(lambda c: c.reshape(count, *c.shape[2:]), block.data), count)


class _UnbatchStage(UnaryStage):
    """Its state is the input's before the current element, and the rows given of that element."""

    def __init__(self, node: Unbatch, run: Run, epoch: int, state: State) -> None:
        self.node, self.run = node, run
        self.used, self.mark = resumed(state, 0, None)
        self.upstream = run.open(node.input, epoch, self.mark)
        self.rows: Chunk | None = None

    def read(self, count: int) -> Chunk | None:
        if self.node.size == 0:
            return None
        empty = NoProgressGuard(self.node.input, self.run)
        while self.rows is None or self.used >= len(self.rows):
            mark = self.upstream.state()
            chunk = self.upstream.read(1)
            if chunk is None:
                return None
            self.mark, self.used = mark, self.used if self.rows is None else 0
            self.rows = self._split(chunk)
            if not len(self.rows):
                empty.add(chunk)
            if empty.is_hopeless:
                fix = f"Check what {self.node.input.label} gives."
                raise PlanError(empty.message(self.node, "got {} empty elements", fix))
        start, self.used = self.used, min(self.used + count, len(self.rows))
        return self.rows.slice(start, self.used)

    def _split(self, chunk: Chunk) -> Chunk:
        (element,) = chunk.block
        sizes = {spec.shape[:1] for spec in leaves(spec_of(element))}
        if () in sizes or len(sizes) > 1:
            raise DataError(
                f"{self.node.label} needs a first axis of one size in every field, but got "
                f"{describe(element)} from {self.run.source_of(chunk.origins[0])}."
            )
        (size,) = sizes.pop()
        return Chunk(Columns(element, size), np.repeat(chunk.origins, size, axis=0))

    def state(self) -> State:
        return (self.used, self.mark)
