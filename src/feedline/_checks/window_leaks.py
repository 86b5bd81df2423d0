"""`overlapping-rows`, where the plan shows it."""

import functools
from typing import Any

import numpy as np

from feedline._checks.part import Part
from feedline._checks.reach import Mask, Reach, Reached, follow
from feedline._checks.report import Ledger, share
from feedline._core.node import Node, identity_of
from feedline._core.positions import Positions
from feedline._ops.windowing.windows import Windows

# Validation windows that only reach back over the border for context are a common choice.
BORDER_SHARE = 0.1
_SPLIT_WINDOWS = "Split the windows of one series, in time: windows(...).split(validation=0.2)"


def report_overlap(fitted: Part, held: Part, ours: Reach, theirs: Reach, ledger: Ledger) -> bool:
    """Whether some of the held-out windows cover a row that the fitted ones cover too."""
    covered = Reach()
    for reached in ours.found.values():
        if isinstance(reached.node, Windows):
            follow(reached.node.input, Positions.of(np.flatnonzero(_covered(reached))), covered)
    touching, total, step = 0, 0, ""
    for reached in theirs.found.values():
        if isinstance(reached.node, Windows) and covered.found:
            seen = _is_in(reached.node.input, np.flatnonzero(_covered(reached)), covered)
            starts = reached.node.layout.starts(np.flatnonzero(reached.mask))
            touching += int(np.count_nonzero(_any_in_window(seen, starts, reached.node)))
            total, step = total + len(starts), reached.node.label
    if touching:
        ledger.add(
            "overlapping-rows",
            touching > BORDER_SHARE * total,
            f"{touching:,} of {held.name}'s {total:,} windows ({share(touching, total)}) share "
            f"steps with windows in {fitted.name}. They come from {step}.",
            _SPLIT_WINDOWS,
        )
    return touching > 0


def _offsets(node: Windows) -> list[tuple[int, int]]:
    """The runs of rows in a window, counted from its first."""
    shape = node.shape
    inputs = [(row * shape.dilation, 1) for row in range(shape.length)]
    inputs = inputs if shape.dilation > 1 else [(0, shape.length)]
    return inputs + [(shape.target_offset, shape.horizon)] * bool(shape.horizon)


def _covered(reached: Reached) -> Mask:
    node: Any = reached.node
    starts = node.layout.starts(np.flatnonzero(reached.mask))
    edges = np.zeros(node.input.length + 1, np.int32)
    for offset, size in _offsets(node):
        edges[starts + offset] += 1
        edges[starts + offset + size] -= 1
    return np.cumsum(edges[:-1], dtype=np.int32) > 0


def _is_in(series: Node, rows: Any, covered: Reach) -> Mask:
    """For each row of the series, whether it is one of `rows` and its source row is covered."""
    assert isinstance(series.length, int)
    seen = np.zeros(series.length, bool)
    node, at = series, Positions.of(rows)
    while node.inputs and (traced := node.trace(at)) and len(traced[0][1]) == len(rows):
        node, at = traced[0]
    if (theirs := covered.found.get(identity_of(node))) is not None:
        seen[rows] = theirs.mask[at.index]
    return seen


def _any_in_window(seen: Mask, starts: Any, node: Windows) -> Mask:
    before = np.concatenate([[0], np.cumsum(seen, dtype=np.int32)])
    hits = (
        before[starts + offset + size] > before[starts + offset] for offset, size in _offsets(node)
    )
    touches: Mask = functools.reduce(np.logical_or, hits)
    return touches
