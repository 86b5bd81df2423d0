"""`repeat`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.bases import Remap
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.emptiness import emptied_by
from feedline._core.node import walk
from feedline._core.origin import here
from feedline._core.positions import LONGEST, Endless, Length, Passes, Positions, pass_epoch
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage, resumed
from feedline._core.structure import Index
from feedline._kernels.hashing import combine
from feedline._ops.no_progress import NoProgressGuard
from feedline.errors import PlanError


def repeat(self: D, count: int | None = None) -> D:
    """Goes through the elements `count` times, or for ever if it is None or -1.

    Each pass is an epoch of the input, so a shuffle before it gives each pass a new order.

    >>> fl.range(3).repeat(2).to_numpy()
    array([0, 1, 2, 0, 1, 2])
    """
    plan = self._plan
    if count is not None:
        count = whole_number(count, "count", "repeat", least=-1)
    if count is None or count == -1:
        if plan.length == 0:
            cause = f"{emptied_by(plan).label} gives nothing"
            raise PlanError(_nothing_to_repeat(here("repeat()"), cause))
        return self._then(Repeat(plan, None))
    if isinstance(plan.length, int) and plan.length * count > LONGEST:
        raise PlanError(f"{here('repeat')} gives more than 2**63 elements. Use repeat() for ever.")
    return self._then(Repeat(plan, count))


def _nothing_to_repeat(step: str, cause: str) -> str:
    return (
        f"{step} would repeat an empty dataset for ever: {cause}.\n"
        "  ds.explain() shows how many elements leave each step."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(Remap):
    """Its input `count` times, or without end. Each pass reads another epoch of it."""

    count: int | None

    name = "repeat"
    row_mapping = RowMapping(Kind.REPEAT, ignores_order=True)

    def arguments(self) -> str:
        return "" if self.count is None else str(self.count)

    def settings(self) -> dict[str, Any]:
        return {"count": self.count}

    @cached_property
    def length(self) -> Length:
        once = self.input.length
        if self.count == 0:
            return 0
        if self.count is None:
            return once if isinstance(once, Endless) else Endless(self.label)
        return once * self.count if isinstance(once, int) else once

    @cached_property
    def _own_passes(self) -> Passes:
        once = self.input.length
        return Passes(max(once, 1) if isinstance(once, int) else LONGEST, self.count)

    def input_positions(self, at: Positions) -> Positions:
        return self._own_passes.locate(at)[1]

    @property
    def passes(self) -> Passes | None:
        inner, once = self.input.passes, self.input.length
        if not isinstance(once, int):
            return inner
        if inner is None or inner.skipped or inner.length * (inner.count or 0) != once:
            return self._own_passes
        # The passes of a repeat inside this one are the ones that hold each row once.
        return Passes(inner.length, self.count and self.count * (once // inner.length))

    @property
    def series(self) -> Series:
        theirs = self.input.series
        lost = theirs.scrambled(self.label).footprints
        return Series(theirs.scrambled_by, self._seams, lost)

    def _seams(self, stop: int) -> Index:
        once = min(self._own_passes.length, max(stop, 1))
        within = np.append(self.input.series.seams(min(once, stop)), once)
        seams: Index = (np.arange(0, stop, once, dtype=np.int64)[:, None] + within).reshape(-1)
        return seams[seams < stop]

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _RepeatStage(self, run, epoch, state)


class _RepeatStage(UnaryStage):
    """Opens a stream again whenever a pass ends."""

    def __init__(self, node: Repeat, run: Run, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.number, self.has_given, inner = resumed(state, 0, False, None)
        self.upstream = self._open_pass(inner)

    def _open_pass(self, state: State) -> Stage:
        epoch = pass_epoch(self.epoch, self.node.count, self.number)
        return self.run.open(self.node.input, epoch, state)

    def read(self, count: int) -> Chunk | None:
        empty = None
        while self.node.count is None or self.number < self.node.count:
            if (chunk := self.upstream.read(count)) is not None:
                self.has_given = True
                return Chunk(chunk.block, chunk.origins, combine(chunk.pass_id, self.number))
            if not self.has_given:
                self._refuse_to_spin(empty := empty or NoProgressGuard(self.node, costly=True))
            self.upstream.close()
            self.number, self.has_given = self.number + 1, False
            self.upstream = self._open_pass(None)
        return None

    def _refuse_to_spin(self, empty: NoProgressGuard) -> None:
        """After an empty pass. A later one may differ, so a finite repeat cannot just end."""
        node = self.node
        if node.count is None:
            cause = f"{node.input.label} gave nothing in pass {self.number}"
            raise PlanError(_nothing_to_repeat(node.label, cause))
        read = [step.length for step in walk(node.input) if isinstance(step.length, int)]
        empty.note(max([1, *read]), self.number)
        if empty.is_hopeless:
            raise PlanError(_nothing_to_repeat(node.label, f"{node.input.label} gives nothing"))

    def state(self) -> State:
        return (self.number, self.has_given, self.upstream.state())
