"""A copy of a plan that can be read without side effects, and stops when time is up."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from feedline._core.bases import Locate, Pick, RowByRow
from feedline._core.blocks import Block, mapped
from feedline._core.cached import cached_property
from feedline._core.node import Node
from feedline._core.passes import optimised
from feedline._core.positions import Length, Positions
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index
from feedline._ops.splitting.parts import RandomPart

LARGEST_SOURCE = 1 << 26
"""Beyond this many rows, a check builds no mask and no index."""
_SPARSEST_PART = 64


class OutOfTime(BaseException):
    """Not an `Exception`, so that no step takes it for an error to skip or to annotate."""


class Clock:
    """The time that `fl.check` may still spend on reading."""

    def __init__(self, seconds: float) -> None:
        self.end = self.limit = monotonic() + seconds

    def allow(self, portion: float) -> None:
        """The next piece of work may take this portion of the time that is left."""
        now = monotonic()
        self.limit = now + max(0.0, self.end - now) * portion

    @property
    def left(self) -> float:
        return self.limit - monotonic()

    def check(self, element: Any = None, _: int = 0) -> Any:
        if self.left < 0:
            raise OutOfTime
        return element


@dataclass(frozen=True, eq=False, repr=False)
class _StandIn(RowByRow):
    """It goes by the name of the step before it, so that no message shows it."""

    @property
    def label(self) -> str:
        return self.input.label

    name = "check"

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return block


@dataclass(frozen=True, eq=False, repr=False)
class _Timed(_StandIn):
    """Looks at the clock before each element."""

    clock: Clock

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return mapped(block, self.clock.check)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _TimedStage(self.clock, run.open(self.input, epoch, state))


class _TimedStage(UnaryStage):
    """Reads a stream one element at a time, while there is time."""

    def __init__(self, clock: Clock, upstream: Stage) -> None:
        self.clock, self.upstream = clock, upstream

    def read(self, count: int) -> Chunk | None:
        self.clock.check()
        return self.upstream.read(1)


@dataclass(frozen=True, eq=False, repr=False)
class _FirstEpoch(_StandIn):
    """What a cache would give, without filling it."""

    row_mapping = RowMapping(Kind.IDENTITY, keeps_first_epoch=True)

    def read(self, at: Positions, run: Run) -> Block:
        return self.input.read(Positions.of(at.index, 0), run)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, Positions.of(at.index, 0))]

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return run.open(self.input, 0, state)


@dataclass(frozen=True, eq=False, repr=False)
class _RowsOfHugePart(Pick):
    """Rows of a random part, at about these positions. Its index would take too long to build."""

    part: RandomPart

    name = "split"

    @cached_property
    def length(self) -> Length:
        return self.part.length

    def rows(self, index: Index) -> Index:
        total, count = self.input.length, self.length
        assert isinstance(total, int)
        assert isinstance(count, int)
        if total > _SPARSEST_PART * count:
            raise OutOfTime
        rows = (index * (total / count)).astype(np.int64) % total
        outside = np.arange(len(rows))
        while len(outside := outside[~self.part.holds(rows[outside])]):
            rows[outside] = (rows[outside] + 1) % total
        return rows


def guarded(plan: Node, clock: Clock, copies: dict[Node, Node]) -> Node:
    """`copies` learns which step of the copy gives what each step of `plan` gives."""
    return optimised(_guarded(plan, clock, copies))


def _guarded(node: Node, clock: Clock, copies: dict[Node, Node]) -> Node:
    mapping = node.row_mapping
    if node in copies or mapping.is_stored:
        return copies.setdefault(node, node)
    inputs = [_guarded(source, clock, copies) for source in node.inputs]
    copy: Node
    if mapping.passes_through:
        copy = inputs[0]
    elif (
        isinstance(node, RandomPart)
        and isinstance(total := node.input.length, int)
        and total > LARGEST_SOURCE
    ):
        copy = _RowsOfHugePart(inputs[0], node)
    elif mapping.keeps_first_epoch:
        copy = _FirstEpoch(inputs[0])
    else:
        # A step such as `filter` calls its function before anything leaves it.
        if node.calls_user_code and not mapping.transforms_rows:
            inputs = [_Timed(source, clock) for source in inputs]
        copy = node if inputs == list(node.inputs) else node.with_inputs(inputs)
        copy = _Timed(copy, clock) if node.calls_user_code else copy
    copies[node] = copy
    return copy
