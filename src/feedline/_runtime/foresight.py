"""Tells a step's `read` which block of the epoch it serves, so that it can work into the next."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

Lanes = dict[tuple[Any, int], Any]
"""The steps that work ahead, shared by the blocks of one reading of a plan."""


@dataclass(slots=True)
class Reading:
    """The read of the plan's elements from `start` to `stop`."""

    lanes: Lanes
    start: int
    stop: int
    visits: Counter[Any] | None = None

    def visit(self, step: Any) -> tuple[Any, int]:
        """A key for this read of `step`, which a plan may hold more than once."""
        self.visits = self.visits or Counter()
        self.visits[step] += 1
        return step, self.visits[step]


current_reading: ContextVar[Reading | None] = ContextVar("current_reading", default=None)
