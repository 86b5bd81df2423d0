"""`fl.range`."""

import builtins
from dataclasses import dataclass
from typing import Any

from feedline._core.arguments import whole_number
from feedline._core.blocks import Block, Columns
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.node import Source
from feedline._core.origin import here
from feedline._core.positions import LONGEST, Length, Positions
from feedline._core.spec import Spec
from feedline._core.stage import Run
from feedline._dataset import Dataset
from feedline.errors import PlanError


def range(start: int, stop: int | None = None, step: int = 1, /) -> Dataset:
    """The integers of Python's `range`, as int64. They are computed, never stored.

    >>> fl.range(2, 10, 3).to_numpy()
    array([2, 5, 8])
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    names = ("start", "stop", "step")
    start, stop, step = (
        whole_number(value, name, "range", least=-LONGEST)
        for value, name in zip(given, names, strict=True)
    )
    if step == 0:
        raise PlanError(f"{here('range')} needs a step other than 0.")
    if (stop - start) // step >= LONGEST:
        raise PlanError(f"{here('range')} would have more than 2**63 - 2 rows.")
    return Dataset(Range(builtins.range(start, stop, step)))


@dataclass(frozen=True, eq=False, repr=False)
class Range(Source):
    """The source of `fl.range`."""

    numbers: builtins.range

    name = "range"
    spec = Spec((), "int64")

    def arguments(self) -> str:
        start, stop, step = self.numbers.start, self.numbers.stop, self.numbers.step
        return (
            f"{start}, {stop}, {step}" if step != 1 else f"{start}, {stop}" if start else str(stop)
        )

    def settings(self) -> dict[str, Any]:
        return {"start": self.numbers.start, "stride": self.numbers.step}

    @cached_property
    def length(self) -> Length:
        return len(self.numbers)

    def chunks(self, size: int) -> Chunks:
        return Chunks.even(len(self.numbers), self.spec.dtype.itemsize, size)

    def read(self, at: Positions, run: Run) -> Block:
        return Columns(at.index * self.numbers.step + self.numbers.start, len(at))
