"""Times each step of a plan from outside, on copies of its nodes."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, TypeVar

from feedline._core.blocks import Block, Lazy, Listed
from feedline._core.node import Node, walk
from feedline._core.stage import Chunk, Stage, State, UnaryStage
from feedline._runtime.run import Iteration

T = TypeVar("T")


class _Nesting(threading.local):
    """The time that this thread has spent in meters within the current one."""

    inner_seconds = 0.0


_nesting = _Nesting()
_ELSEWHERE = 0
"""In place of a thread's number, for work on other machines."""


class Meter:
    """A step's own time, without that of the steps that it calls on. Counted by thread."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}
        self.computed: Counter[int] = Counter()

    @property
    def elements(self) -> int:
        """Lazy rows are read far ahead, and count only once they are computed."""
        return self.computed.total()

    def drained(self) -> tuple[float, int]:
        """Its seconds and elements since this was last asked, for `add_remote` elsewhere."""
        reading = sum(self.seconds.values()), self.elements
        self.seconds, self.computed = {}, Counter()
        return reading

    def add_remote(self, seconds: float, elements: int) -> None:
        self.seconds[_ELSEWHERE] = self.seconds.get(_ELSEWHERE, 0) + seconds
        self.computed[_ELSEWHERE] += elements

    def timed(self, work: Callable[..., T], *arguments: Any) -> T:
        outer, _nesting.inner_seconds = _nesting.inner_seconds, 0.0
        began = perf_counter()
        try:
            return work(*arguments)
        finally:
            took, thread = perf_counter() - began, threading.get_ident()
            self.seconds[thread] = self.seconds.get(thread, 0) + took - _nesting.inner_seconds
            _nesting.inner_seconds = outer + took

    def watched(self, block: Block) -> Block:
        # Later steps take a faster way with some kinds of block, and must still know them.
        if block.is_computed or isinstance(block, Listed):
            self.computed[threading.get_ident()] += len(block)
            return block
        if isinstance(block, Lazy) and isinstance(block.compute, _Timing):
            return replace(block, compute=_Timing((*block.compute.meters, self)))
        return Lazy(block, range(len(block)), _Timing((self,)))


@dataclass
class _Timing:
    """Times and counts the elements of a lazy block as they are computed."""

    meters: tuple[Meter, ...]
    """That of the step that made the block, then those of the steps that only passed it on."""

    def __call__(self, block: Block, rows: Sequence[int]) -> Iterator[Any]:
        timed = self.meters[0].timed
        elements, thread = timed(iter, block), threading.get_ident()
        for _ in rows:
            element = timed(next, elements)
            for meter in self.meters:
                meter.computed[thread] += 1
            yield element


class _MeteredStage(UnaryStage):
    """A stream whose reads are timed."""

    def __init__(self, upstream: Stage, meter: Meter) -> None:
        self.upstream, self.meter = upstream, meter

    def read(self, count: int) -> Chunk | None:
        chunk = self.meter.timed(self.upstream.read, count)
        return None if chunk is None else chunk.holding(self.meter.watched(chunk.block))

    def expect_groups_of(self, size: int) -> None:
        self.upstream.expect_groups_of(size)


class MeteredIteration(Iteration):
    """The run of a profile."""

    def open(self, node: Node, epoch: int, state: State) -> Stage:
        stage = super().open(node, epoch, state)
        # Waiting for the threads that read ahead is no work of the step that waits.
        return _MeteredStage(stage, Meter()) if node.indexed else stage


def metered(plan: Node) -> tuple[Node, dict[Node, Meter]]:
    """A plan that gives the same elements, and a meter for each step of the original."""
    meters: dict[Node, Meter] = {}
    copies: dict[Node, Node] = {}
    for node in dict.fromkeys(walk(plan)):
        inputs = [copies[source] for source in node.inputs]
        meters[node] = Meter()
        copies[node] = with_meter(node.with_inputs(inputs) if inputs else node, meters[node])
    return copies[plan], meters


def meter_of(node: Node) -> Meter | None:
    return vars(node).get("_meter")


def with_meter(node: Node, meter: Meter) -> Node:
    """A copy of the same type, since steps look at what their inputs are."""
    kind: Any = type(node)
    copy: Node = object.__new__(kind)

    def with_file_order(order: Any) -> Node | None:
        other = kind.with_file_order(copy, order)
        return None if other is None else with_meter(other, meter)

    vars(copy).update(
        vars(node),
        read=lambda *given: meter.watched(meter.timed(kind.read, copy, *given)),
        open=lambda *given: _MeteredStage(meter.timed(kind.open, copy, *given), meter),
        read_spans=lambda *given: meter.timed(kind.read_spans, copy, *given),
        with_file_order=with_file_order,
        with_inputs=lambda inputs: with_meter(kind.with_inputs(copy, inputs), meter),
        _meter=meter,
    )
    return copy
