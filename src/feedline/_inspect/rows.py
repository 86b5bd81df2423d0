"""`ds[i]` and `row_numbers`: single elements of the next epoch, and where they come from."""

import operator
from contextlib import closing
from typing import Any

import numpy as np

from feedline._core.node import Node, identity_of, sources_of, unit_of
from feedline._core.origin import here
from feedline._core.positions import LONGEST, Positions
from feedline._core.row_mapping import Kind
from feedline._core.structure import Index
from feedline._ops.combining.tracing import trace_positions
from feedline._ops.requirements import finite_length
from feedline._runtime.run import Iteration
from feedline.errors import PlanError

_UNSET = -1


def element_at(plan: Node, epoch: int, index: Any) -> Any:
    if isinstance(index, (bool, np.bool_)) or np.ndim(index) or not hasattr(index, "__index__"):
        raise TypeError(
            f"A dataset's index is one whole number, not {index!r:.60}.\n  For fields, use "
            "select(name).to_numpy(). For several rows, use take, skip, subset or head."
        )
    if not plan.indexed:
        finite_length(plan, here(f"ds[{index}]"))
    length = plan.length if isinstance(plan.length, int) else None
    position = operator.index(index)
    if not -(length or 0) <= position < (LONGEST if length is None else length):
        size = "endless" if length is None else f"{length:,}"
        raise IndexError(f"Index {position:,} is outside a dataset of {size} {unit_of(plan)}.")
    with closing(Iteration(only_looks=True)) as run:
        return next(iter(plan.read(Positions.of([position % (length or LONGEST)], epoch), run)))


def source_rows(plan: Node, epoch: int) -> Index:
    step = here("row_numbers()")
    at = Positions.between(0, finite_length(plan, step), epoch)
    if plan.world is not None and plan.world.size > 1:
        raise PlanError(f"{step} follows distribute.\n  Call it on the dataset from before that.")
    while plan.batch_depth and len(plan.inputs) == 1 and len(traced := plan.trace(at)) == 1:
        ((plan, at),) = traced
    return _traced_rows(plan, at, _first_numbers(plan), step)


def _first_numbers(node: Node) -> dict[Any, int]:
    """Sources that follow each other are numbered on, and those that are paired are not."""
    firsts: dict[Any, int] = {}

    def number(node: Node, start: int) -> int:
        if not node.inputs:
            first = firsts.setdefault(identity_of(node), start)
            return max(start, first + (node.length if isinstance(node.length, int) else 0))
        if node.row_mapping.kind is Kind.IDENTITY:
            return max(number(source, start) for source in node.inputs)
        for source in node.inputs:
            start = number(source, start)
        return start

    number(node, 0)
    return firsts


def _traced_rows(plan: Node, at: Positions, firsts: dict[Any, int], step: str) -> Index:
    numbers = np.full(len(at), _UNSET, np.int64)
    for node, places, rows, _ in trace_positions(plan, at, lambda _: False) if len(at) else ():
        if not node.inputs:
            rows = rows + firsts[identity_of(node)]
        elif node.row_mapping.cuts_windows:
            ((series, steps),) = node.trace(Positions.of(rows))
            starts = steps.pick(slice(None, None, len(steps) // len(rows)))
            rows = _traced_rows(series, starts, firsts, step)
        else:
            raise PlanError(
                f"{step} cannot follow the rows back through {node.label}.\n"
                "  Give each row its number as a field, with enumerate right after the source."
            )
        if ((numbers[places] != _UNSET) & (numbers[places] != rows)).any():
            paired = " and ".join(source.label for source in sources_of(plan)[:2])
            raise PlanError(
                f"{step} finds elements that pair different rows of {paired}.\n"
                "  Call it on one of the datasets that were zipped."
            )
        numbers[places] = rows
    return numbers
