"""The steps that make an epoch go on with new settings. docs/formats.md defines their histories.

Each acts in the epochs that its history names. After a `repeat`, those are single passes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.blocks import Block, interleaved
from feedline._core.cached import cached_property
from feedline._core.node import Node
from feedline._core.positions import LONGEST, Length, Positions
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Index
from feedline._ops.combining.concatenate import Concatenate
from feedline._ops.combining.joining import by_part
from feedline._ops.combining.mix import Mix
from feedline._ops.slicing import Skip, Take
from feedline._runtime.conversion import Changed
from feedline.errors import StateError


def _skip(node: Node, count: int) -> Node:
    return Skip(node, count, 1, None, str(count), origin=node.origin)


def _require_counts(*values: Any) -> None:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("its history has other values than whole numbers")


class _ByEpoch(Changed):
    """Reads other plans than its input in some epochs."""

    @cached_property
    def plans(self) -> dict[int, Node]:
        raise NotImplementedError

    def positions_in(self, plan: Node, at: Positions) -> Positions:
        return at

    def _locate(self, at: Positions) -> tuple[Index, list[tuple[Node, Positions]]]:
        which, plans = np.zeros(len(at), np.int64), [self.input, *self.plans.values()]
        for number, epoch in enumerate(self.plans, 1):
            which[np.broadcast_to(at.epochs == np.uint64(epoch), len(at))] = number
        parts = by_part(at, which) or [(0, at)]
        return which, [(plans[n], self.positions_in(plans[n], rows)) for n, rows in parts]

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return self._locate(at)[1]

    def read(self, at: Positions, run: Run) -> Block:
        which, wanted = self._locate(at)
        return interleaved([plan.read(rows, run) for plan, rows in wanted], which)


@dataclass(frozen=True, eq=False, repr=False)
class Realigned(_ByEpoch):
    """Follows an indexed batching step. Its history is an epoch, and the first row still to come.

    The batches from that row on take the last positions of the epoch, so that its length stays.
    """

    def __post_init__(self) -> None:
        epoch, row = self.history
        _require_counts(epoch, row)

    @cached_property
    def plans(self) -> dict[int, Node]:
        epoch, row = self.history
        return {epoch: self.input.with_inputs([_skip(self.input.inputs[0], row)])}

    @cached_property
    def first_position(self) -> int:
        (rest,), count = self.plans.values(), self.length
        if isinstance(count, int) and isinstance(rest.length, int):
            return count - rest.length
        return int(self.history[1] // self.input.settings()["batch_size"])

    def positions_in(self, plan: Node, at: Positions) -> Positions:
        first = 0 if plan is self.input else self.first_position
        return at.moved(np.maximum(at.index - first, 0))

    @property
    def row_mapping(self) -> RowMapping:
        # `distribute` must not work out the size of a last batch from the step before this one.
        may_be_short = isinstance(self.length, int) and not self.input.settings()["drop_remainder"]
        is_plain = bool(self.input.row_mapping.batch_size)
        return RowMapping(Kind.IDENTITY, passes_through=not (may_be_short and is_plain))


@dataclass(frozen=True, eq=False, repr=False)
class Reweighted(_ByEpoch):
    """Follows a `mix`. Its history lists an epoch, a position, and the weights up to there."""

    input: Mix
    row_mapping = RowMapping(Kind.IDENTITY, passes_through=True)

    def __post_init__(self) -> None:
        for epoch, until, weights in self.history or [()]:
            _require_counts(epoch, until, len(weights) - len(self.input.parts))

    def schedule(self, epoch: int) -> list[tuple[int, Any]]:
        earlier = [(until, weights) for at, until, weights in self.history if at == epoch]
        return [*earlier, (LONGEST, self.input.weights)]

    def _with_all_parts(self, epoch: int) -> Mix:
        return self.input.weighted(np.max([weights for _, weights in self.schedule(epoch)], axis=0))

    @cached_property
    def plans(self) -> dict[int, Node]:
        return {epoch: self._stretches(epoch) for epoch, _, _ in self.history}

    def _stretches(self, epoch: int) -> Node:
        """For each weights, a mix of what the earlier ones have left."""
        mix, stretches, start = self._with_all_parts(epoch), list[Node](), 0
        for until, weights in self.schedule(epoch):
            left = tuple(w * (part.length != 0) for w, part in zip(weights, mix.parts, strict=True))
            if not any(left) or (mix.stop == "first" and left != tuple(weights)):
                break
            mix = replace(mix, weights=left)
            if until == LONGEST:
                stretches.append(mix)
                break
            stretches.append(Take(mix, 0, 1, until - start, str(until - start)))
            rest = map(_skip, mix.parts, mix.given_before(until - start, epoch))
            mix, start = replace(mix, parts=tuple(rest)), until
        return Concatenate(tuple(stretches), origin=self.origin)

    @cached_property
    def length(self) -> Length:
        if not self.indexed and not isinstance(self.input.length, int):
            return self.input.length
        return self.plans[self.history[-1][0]].length

    def positions_in(self, plan: Node, at: Positions) -> Positions:
        if plan.length != self.length:
            raise StateError(
                f"{self.input.label} has another length in the epoch in which its weights changed."
                "\n  Finish that epoch in a loop of your own."
            )
        return at

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return self._with_all_parts(epoch).stage(self.schedule(epoch), run, epoch, state)
