"""What one call of `on_ray` asked for, and what it keeps from one epoch to the next."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Memory:
    """Of one part of the plan that runs on Ray."""

    name: str = field(default_factory=lambda: os.urandom(8).hex())
    row_seconds: float = 0
    row_bytes: float = 0
    largest_task: int = 0
    parcels: list[Any] = field(default_factory=list)
    """Keeps what was shipped in the object store."""

    def learn(self, rows: int, seconds: float, size: int) -> None:
        weight = 0.25 if self.largest_task > 1 else 1  # A first call pays for cold caches.
        self.row_seconds += weight * (seconds / rows - self.row_seconds)
        # A large row is remembered for a while: too small a guess would break the budget.
        self.row_bytes = max(size / rows, 0.9 * self.row_bytes, 1)
        self.largest_task = max(self.largest_task, rows)


@dataclass(eq=False)
class Target:
    step: str
    address: str | None
    max_tasks: int | None
    task_options: dict[str, Any]
    timeout: float
    memories: dict[tuple[int, ...], Memory] = field(default_factory=dict)

    def __reduce__(self) -> Any:
        return Target, (self.step, self.address, self.max_tasks, self.task_options, self.timeout)

    @property
    def needs(self) -> dict[str, float]:
        """The resources of one task."""
        options = self.task_options
        wanted = {
            "CPU": options.get("num_cpus", 1),
            "GPU": options.get("num_gpus"),
            "memory": options.get("memory"),
            **(options.get("resources") or {}),
        }
        return {name: amount for name, amount in wanted.items() if amount}
