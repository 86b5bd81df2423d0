"""Decides which steps run on Ray.

A part of the plan that any process can read at any position goes whole. What keeps state, which
is a stream or a cache, stays on the driver, and the costly row-by-row steps after it are sent its
elements.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from feedline._core.bases import RowByRow
from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.node import Node, walk
from feedline._core.positions import Positions
from feedline._core.row_mapping import PASS_THROUGH
from feedline._core.stage import Run, Stage, State
from feedline._ops.caching.cache import Cache, Materialize
from feedline._ops.filter import Filter
from feedline._ops.images.step import ImageStep
from feedline._ops.map import Map
from feedline._ops.on_ray.target import Memory, Target
from feedline._ops.on_ray.verdicts import WithVerdicts, by_verdicts
from feedline._ops.streams import SkippingStage
from feedline._runtime.metering import meter_of, with_meter
from feedline._runtime.placement import is_sender
from feedline._runtime.run import iteration_of

Place = tuple[int, ...]
"""Which input to follow at each step, from `on_ray` back to a part of its plan."""


def _is_portable(node: Node) -> bool:
    return node.indexed and not any(isinstance(n, Cache) or is_sender(n) for n in walk(node))


def _goes_whole(node: Node, place: Place) -> bool:
    """Rows that are only read are not worth the trip, unless that is all that was asked for."""
    is_costly = any(n.calls_user_code or isinstance(n, ImageStep) for n in walk(node))
    return _is_portable(node) and (is_costly or not place)


def _is_sent_elements(node: Node) -> bool:
    return isinstance(node, (Map, ImageStep, WithVerdicts)) and not node.row_mapping.by_content


def _skips(node: Node) -> bool:
    return isinstance(node, Map) and node.row_mapping.by_content


def _is_left_alone(node: Node) -> bool:
    return isinstance(node, Materialize) or is_sender(node)


def remote_steps(node: Node, place: Place = ()) -> set[Node]:
    if _goes_whole(node, place):
        return set(walk(node))
    if _is_left_alone(node):
        return set()
    leaves_out = _skips(node) or isinstance(node, Filter)
    if leaves_out and _is_portable(node.inputs[0]):
        return set(walk(node))
    below = (remote_steps(source, (*place, i)) for i, source in enumerate(node.inputs))
    return ({node} if _is_sent_elements(node) or leaves_out else set()).union(*below)


def placed(node: Node, target: Target, place: Place = ()) -> Node:
    """The same elements and states, with a `Sent` after each part that runs on Ray."""
    if _goes_whole(node, place):
        return Sent(node, target, place, 0)
    if _skips(node):
        return _SentSkipping(node, target, place, 0)
    if isinstance(node, Filter):
        judged = WithVerdicts(node.input, node.predicate, node.label, origin=node.origin)
        return by_verdicts(node, placed(_metered_as(node, judged), target, place))
    if _is_left_alone(node):
        return node
    inputs = [placed(source, target, (*place, i)) for i, source in enumerate(node.inputs)]
    if not _is_sent_elements(node):
        return node if inputs == list(node.inputs) else node.with_inputs(inputs)
    below = inputs[0]
    if isinstance(below, Sent) and below.count:
        return Sent(node.with_inputs([below.input]), target, place, below.count + 1)
    return Sent(node.with_inputs(inputs), target, place, 1)


def _metered_as(step: Node, stand_in: Node) -> Node:
    meter = meter_of(step)
    return stand_in if meter is None else with_meter(stand_in, meter)


@dataclass(frozen=True, eq=False, repr=False)
class Sent(RowByRow):
    target: Target = field(metadata={"affects_results": False})
    place: Place
    count: int
    """How many of the steps before it are sent their elements. With 0, tasks read them all."""

    name = "on_ray"
    row_mapping = PASS_THROUGH

    @cached_property
    def _steps(self) -> list[Any]:
        steps: list[Any] = [self]
        for _ in range(self.count):
            steps.append(steps[-1].input)
        return steps[:0:-1]

    def _flight(self, run: Run) -> Any:
        from feedline._ops.on_ray.dispatch import Dispatcher
        from feedline._ops.on_ray.flight import Flight
        from feedline._ops.on_ray.work import Applies, Reads, Work

        def work() -> Work:
            return Applies.of(self._steps) if self.count else Reads(self.input)

        resources, memory = (
            iteration_of(run).resources,
            self.target.memories.setdefault(self.place, Memory()),
        )
        return Flight(
            resources.one_for(self, lambda: Dispatcher(self.target, memory, work, resources)),
            resources,
        )

    def read(self, at: Positions, run: Run) -> Block:
        from feedline._ops.on_ray.indexed import promised

        if iteration_of(run).only_looks:
            return self.input.read(at, run)
        below = self._steps[0].input if self.count else None
        return promised(self, below, at, run, lambda: self._flight(run))

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        from feedline._ops.on_ray.stream import SentStage

        if iteration_of(run).only_looks:
            return run.open(self.input, epoch, state)
        return SentStage(self._steps, self._flight(run), run, epoch, state)


class _SentSkipping(Sent):
    """Tasks mark the rows that fail, and the driver counts them and leaves them out."""

    @cached_property
    def _marking(self) -> Node:
        marking = self.input._marking  # type: ignore[attr-defined]
        return placed(_metered_as(self.input, marking), self.target, self.place)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return SkippingStage(self.input, run, run.open(self._marking, epoch, state))
