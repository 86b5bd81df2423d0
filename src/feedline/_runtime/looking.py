"""Looks at a plan's elements without moving any cursor."""

from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from feedline._core.blocks import Batches, Block, Columns
from feedline._core.node import Node, walk
from feedline._core.passes import rewrite
from feedline._core.positions import Endless, Positions
from feedline._core.ragged import Column, as_ragged, join_columns, trusted_ragged
from feedline._core.spec import Spec, SpecMismatch, common_spec, describe, spec_of
from feedline._core.stacking import as_columns, stack
from feedline._core.stage import MOST_AT_ONCE
from feedline._core.structure import (
    Path,
    StructureMismatch,
    leaves,
    map_fields,
    merge_leaves,
    render,
)
from feedline._runtime.run import Iteration, Progress, Skips, blocks_left
from feedline.errors import DataError, PlanError


def first_elements(plan: Node, count: int) -> list[Any]:
    with closing(blocks_left(plan, Progress(plan, 0), Iteration(only_looks=True))) as blocks:
        return list(islice((element for block in blocks for element in block), count))


def sample_positions(plan: Node) -> Positions:
    """A few positions of an indexed plan. The last is among them: it is often a short batch."""
    count = 2 if plan.batch_depth else 8
    if not isinstance(plan.length, int):
        return Positions.between(0, count)
    return Positions.of(sorted({*range(min(count, plan.length)), *range(plan.length)[-1:]}))


def sample(plan: Node) -> list[Any]:
    """A few elements, the same ones on every call."""
    if not plan.indexed:
        return first_elements(plan, 2 if plan.batch_depth else 8)
    # Any rows will do, and in order they lie in few chunks. But a cache would keep them.
    if not any(node.row_mapping.keeps_first_epoch for node in walk(plan)):
        plan = rewrite(plan, lambda node: node.inputs[0] if node.row_mapping.by_chunks else node)
    at = sample_positions(plan)
    return list(plan.read(at, Iteration(only_looks=True))) if len(at) else []


def observed_spec(plan: Node, specs: list[Any]) -> Any:
    """The spec that covers `specs`, which are those of a few elements of `plan`."""
    if not specs:
        raise PlanError(
            f"{plan.label} has no elements, so what they look like cannot be observed.\n"
            "  Declare it with spec=."
        )
    try:
        return common_spec(specs)
    except (SpecMismatch, StructureMismatch):
        forms = _a_few_distinct(map(render, specs))
        raise DataError(
            f"{plan.label} gives elements that no single spec covers: {forms}.\n"
            "  Return the same fields and dtypes each time; spec= converts numbers."
        ) from None


def _a_few_distinct(forms: Iterable[str]) -> str:
    return " and ".join(islice(dict.fromkeys(forms), 3))


def whole_epoch(plan: Node, epoch: int) -> Any:
    """Every element as one batch; batches are joined."""
    if isinstance(plan.length, Endless):
        raise PlanError(
            f"to_numpy() needs an end, and {plan.length.step} makes this dataset endless.\n"
            "  Use take(n) first."
        )
    with closing(large_blocks(plan, epoch)) as blocks:
        return _joined(blocks, plan)


def looked_at(plan: Node, at: Positions) -> Any:
    """A few elements of an indexed plan, as one batch. Remote files are not downloaded for it."""
    return _joined([plan.read(at, Iteration(only_looks=True))], plan)


def _joined(blocks: Iterable[Block], plan: Node) -> Any:
    pieces = [piece for block in blocks for piece in _pieces(block, plan)]
    if not pieces:
        return map_fields(lambda path, spec: _empty(plan, path, spec), plan.spec)
    try:
        return merge_leaves(lambda path, columns: _join(plan, path, columns), pieces)
    except (SpecMismatch, StructureMismatch):
        forms = _a_few_distinct(map(describe, pieces))
        raise DataError(
            f"to_numpy() cannot join elements that differ in fields, shape or dtype: {forms}.\n"
            "  Use list(ds) to get them one by one."
        ) from None


def large_blocks(plan: Node, epoch: int) -> Generator[Block, None, None]:
    if plan.indexed:
        yield from blocks_left(plan, Progress(plan, epoch))
        return
    skips = Skips()
    with closing(Iteration(skips)) as run, closing(run.open(plan, epoch, None)) as stage:
        run.watch_for_stalls(plan)
        while (chunk := stage.read(1 if plan.batch_depth else MOST_AT_ONCE)) is not None:
            yield chunk.block
    skips.report()


def _pieces(block: Block, plan: Node) -> list[Any]:
    if not plan.batch_depth:
        if isinstance(block, Columns):
            return [block.data]
        return [stack(list(block), plan.ragged_fields, "to_numpy()")]
    if isinstance(block, Batches) and isinstance(block.rows, Columns):
        return [block.rows.data]
    return list(map(_joinable, block))


def _joinable(batch: Any) -> Any:
    if all(leaf.shape for leaf in leaves(spec_of(batch))):
        return batch
    # A function that reduces a batch to a number leaves nothing to join along.
    columns = as_columns(batch)
    return stack([batch], frozenset(), "to_numpy()") if columns is None else columns[0]


def _join(plan: Node, path: Path, columns: list[Column]) -> Column:
    if path in plan.ragged_fields:
        columns = [as_ragged(column) for column in columns]
    if len({(column.dtype, column.shape[1:]) for column in columns}) > 1:
        raise SpecMismatch(path)
    return join_columns(columns)


def _empty(plan: Node, path: Path, spec: Spec) -> Column:
    row = [size or 0 for size in (spec.shape[1:] if plan.batch_depth else spec.shape)]
    if path in plan.ragged_fields:
        return trusted_ragged(np.empty((0, *row[1:]), spec.dtype), np.zeros(1, np.int64))
    return np.empty((0, *row), spec.dtype)
