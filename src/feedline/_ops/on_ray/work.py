"""What a task computes, on whichever machine."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, Items
from feedline._core.node import Node, earlier_alike
from feedline._core.positions import Positions
from feedline._core.stage import Run
from feedline._runtime.executors.task import Failure, outcomes
from feedline._runtime.metering import Meter, meter_of

_UNNAMED = re.compile(r"<element (\d+) of a Ray task>")


def with_sources(text: str, locate: Locate) -> str:
    """Only the driver knows where the elements that it sent came from."""
    return _UNNAMED.sub(lambda found: locate(int(found[1])), text)


@dataclass
class Reads:
    """An indexed plan, of which a task needs only positions."""

    plan: Node

    def block(self, at: Positions, given: Block | None, first: int, run: Run) -> Block:
        return self.plan.read(at, run)


@dataclass
class Applies:
    """Row-by-row steps without their input, whose elements come with each task."""

    steps: list[tuple[RowByRow, Meter | None]]

    @classmethod
    def of(cls, steps: list[RowByRow]) -> Applies:
        return cls([(_detached(step), meter_of(step)) for step in steps])

    def block(self, at: Positions, given: Block | None, first: int, run: Run) -> Block:
        def locate(i: int) -> str:
            return f"<element {first + i} of a Ray task>"

        assert given is not None
        for step, meter in self.steps:
            if meter is None:
                given = step.apply_in(run, given, at, locate)
            else:
                given = meter.watched(meter.timed(step.apply_in, run, given, at, locate))
        return given


Work = Reads | Applies


@dataclass(frozen=True, eq=False, repr=False)
class _Absent(Node):
    batch_axes: int

    name = "input"

    @property
    def batch_depth(self) -> int:
        return self.batch_axes


def _detached(step: RowByRow) -> RowByRow:
    alone = replace(step, input=_Absent(step.input.batch_depth, origin=step.origin))
    vars(alone)["earlier_alike"] = earlier_alike(step)  # Its random draws depend on it.
    return alone


def computed(read: Callable[[int, int], Block], start: int, stop: int) -> Columns | Items:
    """These elements, with a `Failure` for each one that could not be read or made."""
    try:
        block = read(start, stop)
    except Exception as error:
        if stop - start == 1:
            return Items([Failure(error)])
    else:
        return block if isinstance(block, Columns) else Items(outcomes(block, Exception))
    middle = (start + stop) // 2
    return Items([*computed(read, start, middle), *computed(read, middle, stop)])
