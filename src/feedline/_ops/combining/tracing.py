"""Follows the elements of an indexed plan back to their rows, without reading any."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.row_mapping import Kind
from feedline._core.structure import Index
from feedline._ops.combining.joining import Joined


class Traced(NamedTuple):
    """The elements at `places`, which rise, are made from these rows of `source`."""

    source: Node
    """A source, or the step beyond which an element is no longer one row, such as `windows`."""
    places: Index
    rows: Index
    function: Any
    """The first function of the user's that the rows go through, if any."""


def trace_rows(plan: Node, count: int) -> Iterator[Traced]:
    """For the first `count` elements of epoch 0. After `zip`, a place is in several results."""
    return trace_positions(plan, Positions.between(0, count), lambda _: False)


def trace_positions(plan: Node, at: Positions, is_end: Callable[[Node], bool]) -> Iterator[Traced]:
    """It goes no further back than a step that `is_end`. Places count within `at`."""
    return _trace(plan, at, np.arange(len(at), dtype=np.int64), None, is_end)


def _trace(
    node: Node, at: Positions, places: Index, function: Any, is_end: Callable[[Node], bool]
) -> Iterator[Traced]:
    ends = is_end(node) or node.row_mapping.kind in (Kind.GROUP, Kind.UNKNOWN)
    inputs = [] if ends else node.trace(at)
    if not inputs:
        yield Traced(node, places, at.index, function)
        return
    shares = node.divided(at, places) if isinstance(node, Joined) else [places] * len(inputs)
    function = node.row_mapping.operation if node.calls_user_code else function
    for (source, rows), share in zip(inputs, shares, strict=True):
        yield from _trace(source, rows, share, function, is_end)


def neighbours(traced: Traced, continues: Any) -> Any:
    """For each of its rows but the last, whether the next one continues it in the plan."""
    return (np.diff(traced.places) == 1) & continues[traced.places[:-1]]
