"""`unbatch`."""

from collections.abc import Callable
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
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.spec import describe, spec_of, without_leading_axis
from feedline._core.stacking import as_columns
from feedline._core.stage import Chunk, Run, Stage, State
from feedline._core.structure import Path, fields, leaves, map_leaves, render
from feedline._ops.batch import Batch
from feedline._ops.streams import SplittingStage
from feedline.errors import DataError, PlanError

_BYTES_AT_ONCE = 4 << 20


def unbatch(self: D) -> D:
    """Splits each element along its first axis.

    A single value beside the rows of a batch, such as a flag, is repeated for each. The result is
    a stream, unless the size of that axis is known without running a function.

    >>> fl.from_arrays([[1, 2], [3, 4]]).unbatch().to_numpy()
    array([1, 2, 3, 4])
    """
    plan = self._plan
    size = None
    if not plan.spec_is_observed:
        sizes = {spec.shape[:1] for spec in leaves(plan.spec) if spec.shape or not plan.batch_depth}
        if not sizes or () in sizes or len(sizes - {(None,)}) > 1:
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
        keys = element if len(at.epochs) == 1 else np.stack([element, at.epochs.view(np.int64)], 1)
        _, first, which = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        wanted, which = at.moved(element).pick(first), which.reshape(-1)
        step = self._elements_at_once
        parts = []
        for start in range(0, len(wanted), step):
            rows = self._read_whole(wanted.pick(slice(start, start + step)), size, run)
            chosen = (which >= start) & (which < start + step)
            parts.append(rows.take((which[chosen] - start) * size + row[chosen]))
        return interleaved(parts, which // step)

    def _read_whole(self, at: Positions, size: int, run: Run) -> Block:
        """All rows of these elements."""
        block, count = self.input.read(at, run), len(at) * size
        if isinstance(block, Columns) and all(
            getattr(c, "ndim", 0) > 1 for c in leaves(block.data)
        ):
            return Columns(map_leaves(lambda c: c.reshape(count, *c.shape[2:]), block.data), count)
        return joined([self._rows_of(element, lambda: self.input.label) for element in block])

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
        def split(chunk: Chunk) -> Chunk:
            (element,) = chunk.block
            rows = self._rows_of(element, lambda: run.source_of(chunk.origins[0]))
            return Chunk(rows, np.repeat(chunk.origins, len(rows), axis=0))

        return SplittingStage(self, split, run, epoch, state)

    def _rows_of(self, element: Any, where: Callable[[], str]) -> Columns:
        sizes = {spec.shape[:1] for spec in leaves(spec_of(element))}
        if len(sizes) == 1 and () not in sizes:
            return Columns(element, sizes.pop()[0])
        if self.input.batch_depth and (repeated := as_columns(element)):
            return Columns(*repeated)
        raise DataError(
            f"{self.label} needs a first axis of one size in every field, but got "
            f"{describe(element)} from {where()}."
        )
