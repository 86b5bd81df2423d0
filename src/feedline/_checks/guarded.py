"""A copy of a plan that can be read without side effects, and stops when time is up."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline._checks.clock import Clock, OutOfTime
from feedline._core.bases import Locate, Pick, RowByRow
from feedline._core.blocks import Block, Mapped
from feedline._core.cached import cached_property
from feedline._core.length import Length
from feedline._core.node import Node
from feedline._core.passes import optimised
from feedline._core.positions import Positions
from feedline._core.row_mapping import IDENTITY
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index
from feedline._ops.caching.cache import Cache, Materialize
from feedline._ops.splitting.parts import RandomPart

LARGEST_SOURCE = 1 << 26
"""Beyond this many rows, a check builds no mask and no index."""
_SPARSEST_PART = 64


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
    clock: Clock

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return Mapped(block, self.clock.check, range(len(block)))

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _TimedStage(self.clock, run.open(self.input, epoch, state))


class _TimedStage(UnaryStage):
    def __init__(self, clock: Clock, upstream: Stage) -> None:
        self.clock, self.upstream = clock, upstream

    def read(self, count: int) -> Chunk | None:
        self.clock.check()
        return self.upstream.read(1)


@dataclass(frozen=True, eq=False, repr=False)
class _FirstEpoch(_StandIn):
    """What a cache would give, without filling it."""

    row_mapping = IDENTITY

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
    copy = _guarded(plan, clock, copies)
    return optimised(copy)


def _guarded(node: Node, clock: Clock, copies: dict[Node, Node]) -> Node:
    if node in copies or isinstance(node, Materialize):  # That one is full already.
        return copies.setdefault(node, node)
    inputs = list(map(partial(_guarded, clock=clock, copies=copies), node.inputs))
    copy: Node
    if node.row_mapping.passes_through:
        copy = inputs[0]
    elif (
        isinstance(node, RandomPart)
        and isinstance(total := node.input.length, int)
        and total > LARGEST_SOURCE
    ):
        copy = _RowsOfHugePart(inputs[0], node)
    elif isinstance(node, Cache):
        copy = _FirstEpoch(inputs[0])
    else:
        # A step such as `filter` calls its function before anything leaves it.
        if node.calls_user_code and not isinstance(node, RowByRow):
            inputs = [_Timed(source, clock) for source in inputs]
        copy = node if inputs == list(node.inputs) else node.with_inputs(inputs)
        copy = _Timed(copy, clock) if node.calls_user_code else copy
    copies[node] = copy
    return copy
