"""What a plan shows without being read: which steps it has, and which source rows it can give."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._checks.reading import LARGEST_SOURCE, Clock
from feedline._core.node import Node, identity_of, walk
from feedline._core.positions import Positions
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Purpose
from feedline._formats.range import Range
from feedline._ops.windowing.windows import Windows

Mask = NDArray[np.bool_]
_MOST_POSITIONS = 1 << 25
_AT_ONCE = 1 << 18


def live_steps(node: Node) -> list[Node]:
    """The steps that run again in each epoch: all but those behind a cache."""
    if node.row_mapping.keeps_first_epoch:
        return []
    return [*(step for source in node.inputs for step in live_steps(source)), node]


def cuts_among(steps: Iterable[Node]) -> list[Node]:
    """Those that keep one end of their input, as `take` and `skip` do."""
    return [step for step in steps if step.row_mapping.keeps in ("first", "last")]


def windows_steps(plan: Node) -> list[Windows]:
    """Each once, inputs first."""
    return [step for step in dict.fromkeys(walk(plan)) if isinstance(step, Windows)]


def is_generator(step: Node) -> bool:
    """Whether it is a stream that a user's code yields, which may differ on each call."""
    return not step.inputs and step.calls_user_code and not step.indexed


def reshuffles(step: Node) -> bool:
    """Whether it shuffles, into a new order in each epoch."""
    return step.purpose is Purpose.SHUFFLE and step.row_mapping.by_epoch


def hides_steps(step: Node) -> bool:
    """Whether it may give the rows of any dataset, as `flat_map` does."""
    return bool(step.inputs) and step.row_mapping.kind is Kind.UNKNOWN


def only_counts(steps: Iterable[Node]) -> bool:
    """Whether these steps give the numbers of a range, and no data."""
    return all((s.inputs or isinstance(s, Range)) and not s.calls_user_code for s in steps)


@dataclass
class RowMask:
    """Which elements of one step are reached."""

    node: Node
    """A source, or a `windows` step."""
    mask: Mask


@dataclass
class RowTrace:
    """The source rows that a plan can give, by the identity of each source."""

    found: dict[Hashable, RowMask] = field(default_factory=dict)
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
            self.found[key] = RowMask(node, np.zeros(node.length, bool))
        self.found[key].mask[rows] = True

    @property
    def count(self) -> int:
        return sum(int(np.count_nonzero(reached.mask)) for reached in self.found.values())


def trace_sources(plan: Node, epochs: int, clock: Clock) -> RowTrace:
    """Follows every position of the first epochs back to its sources, while there is time."""
    trace = RowTrace(is_exact=plan.indexed, may_vary=epochs > 1)
    for head in _indexed_heads(plan, trace):
        traced = epochs if _varies(head) else 1
        trace.epochs = max(trace.epochs, traced)
        for at in _positions(head, traced, trace):
            if clock.left < 0:
                trace.is_whole = False
                return trace
            follow(head, at, trace)
    return trace


def _varies(node: Node) -> bool:
    return any(step.row_mapping.by_epoch for step in live_steps(node))


def _indexed_heads(node: Node, trace: RowTrace) -> Iterator[Node]:
    if node.indexed and not (node.row_mapping.keeps_first_epoch and not node.inputs[0].indexed):
        yield node
        return
    trace.is_exact = False
    trace.is_whole &= bool(node.inputs)
    for source in node.inputs[:1] if node.row_mapping.pairs_inputs else node.inputs:
        yield from _indexed_heads(source, trace)


def _positions(head: Node, epochs: int, trace: RowTrace) -> Iterator[Positions]:
    """An endless plan is followed for a few times the length of its sources."""
    rows_each = max(1, _rows_behind(head))
    count = head.length
    if not isinstance(count, int):
        sizes = [node.length for node in walk(head) if not node.inputs]
        count = 3 * sum(size for size in sizes if isinstance(size, int)) // rows_each + 1
    if count * rows_each > _MOST_POSITIONS:
        count, trace.is_whole = _MOST_POSITIONS // rows_each, False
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


def follow(node: Node, at: Positions, trace: RowTrace) -> None:
    """Marks in `trace` what these positions are made from."""
    if node.row_mapping.cuts_windows or not node.inputs:
        trace.mark(node, at.index)
        return
    if (
        isinstance(node.length, int)
        and node.length > LARGEST_SOURCE
        and not node.row_mapping.makes_epochs
    ):
        trace.is_whole = False  # Tracing a huge split would build its index.
        return
    traced = node.trace(at)
    if node.row_mapping.pairs_inputs:
        # The inputs come first. Two parts may well share a range or a constant beside them.
        traced = [pair for pair in traced if not only_counts(walk(pair[0]))][:1] or traced[:1]
    if not traced:
        trace.mark(node, at.index)
    for source, rows in traced:
        follow(source, rows, trace)
