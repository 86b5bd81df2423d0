"""Tells a step's `read` which block of the epoch it serves, so that it can work into the next."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Foresight:
    """Shared by the blocks of one reading of a plan."""

    lanes: dict[tuple[Any, int], Any] = field(default_factory=dict)
    starved: bool = False
    """Set by a step that had room for more work than has been read."""


@dataclass(slots=True)
class Reading:
    """The read of the plan's elements from `start` to `stop`."""

    foresight: Foresight
    start: int
    stop: int
    visits: Counter[Any] | None = None

    def visit(self, step: Any) -> tuple[Any, int]:
        """A key for this read of `step`, which a plan may hold more than once."""
        self.visits = self.visits or Counter()
        self.visits[step] += 1
        return step, self.visits[step]


current_reading: ContextVar[Reading | None] = ContextVar("current_reading", default=None)
