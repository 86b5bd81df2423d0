"""Which source rows a plan can give, worked out on row numbers without reading data."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._checks.clock import Clock
from feedline._checks.guarded import LARGEST_SOURCE
from feedline._core.node import Node, identity_of, walk
from feedline._core.positions import Positions
from feedline._core.row_mapping import Kind
from feedline._formats.range import Range
from feedline._ops.caching.cache import Cache
from feedline._ops.combining.zip import Zip
from feedline._ops.splitting.copies import may_hold_copies
from feedline._ops.windowing.windows import Windows

Mask = NDArray[np.bool_]

_MOST_POSITIONS = 1 << 25
_AT_ONCE = 1 << 18


@dataclass
class Reached:
    node: Node
    """A source, or a `windows` step."""
    mask: Mask


@dataclass
class Reach:
    found: dict[Hashable, Reached] = field(default_factory=dict)
    is_whole: bool = True
    """False if time or size cut it short, so that more rows may be reached."""
    is_exact: bool = True
    """False behind a stream, which may let fewer rows through."""

    epochs: int = 1
    """How many were traced."""
    may_vary: bool = True
    """False if training has one epoch only."""

    def mark(self, node: Node, rows: Any) -> None:
        if not isinstance(node.length, int) or node.length > LARGEST_SOURCE:
            self.is_whole = False
            return
        key = identity_of(node)
        if key not in self.found:
            self.found[key] = Reached(node, np.zeros(node.length, bool))
        self.found[key].mask[rows] = True

    @property
    def count(self) -> int:
        return sum(int(np.count_nonzero(reached.mask)) for reached in self.found.values())


def has_distinct_rows(plan: Node) -> bool:
    """Whether its steps show that no two of its elements are the same source row."""
    kinds = (node.row_mapping.kind for node in walk(plan) if node.inputs)
    return Kind.UNKNOWN not in kinds and not may_hold_copies(plan)


def reach_of(plan: Node, epochs: int, clock: Clock) -> Reach:
    reach = Reach(is_exact=plan.indexed, may_vary=epochs > 1)
    for head in _indexed_heads(plan, reach):
        traced = epochs if _varies(head) else 1
        reach.epochs = max(reach.epochs, traced)
        for at in _positions(head, traced, reach):
            if clock.left < 0:
                reach.is_whole = False
                return reach
            follow(head, at, reach)
    return reach


def _varies(node: Node) -> bool:
    return not isinstance(node, Cache) and (
        node.row_mapping.by_epoch or any(map(_varies, node.inputs))
    )


def _indexed_heads(node: Node, reach: Reach) -> Iterator[Node]:
    if node.indexed and not (isinstance(node, Cache) and not node.input.indexed):
        yield node
        return
    reach.is_exact = False
    reach.is_whole &= bool(node.inputs)
    for source in node.inputs[:1] if isinstance(node, Zip) else node.inputs:
        yield from _indexed_heads(source, reach)


def _positions(head: Node, epochs: int, reach: Reach) -> Iterator[Positions]:
    """An endless plan is followed for a few times the length of its sources."""
    rows_each = max(1, _rows_behind(head))
    count = head.length
    if not isinstance(count, int):
        sizes = [node.length for node in walk(head) if not node.inputs]
        count = 3 * sum(size for size in sizes if isinstance(size, int)) // rows_each + 1
    if count * rows_each > _MOST_POSITIONS:
        count, reach.is_whole = _MOST_POSITIONS // rows_each, False
    step = max(1, _AT_ONCE // rows_each)
    for epoch in range(epochs):
        for start in range(0, count, step):
            yield Positions.between(start, min(count, start + step), epoch)


def _rows_behind(node: Node) -> int:
    """How many rows make up the first element."""
    at = Positions.of([0])
    while node.batch_depth and node.length != 0 and (traced := node.trace(at)):
        node, at = traced[0]
    return len(at)


def follow(node: Node, at: Positions, reach: Reach) -> None:
    if isinstance(node, Windows) or not node.inputs:
        reach.mark(node, at.index)
        return
    if (
        isinstance(node.length, int)
        and node.length > LARGEST_SOURCE
        and not node.row_mapping.makes_epochs
    ):
        reach.is_whole = False  # Tracing a huge split would build its index.
        return
    traced = node.trace(at)
    if isinstance(node, Zip):
        # The inputs come first. Two parts may well share a range or a constant beside them.
        traced = [pair for pair in traced if not _is_counter(pair[0])][:1] or traced[:1]
    if not traced:
        reach.mark(node, at.index)
    for source, rows in traced:
        follow(source, rows, reach)


def _is_counter(node: Node) -> bool:
    return all(isinstance(step, Range) or step.inputs for step in walk(node)) and not any(
        step.calls_user_code for step in walk(node)
    )
