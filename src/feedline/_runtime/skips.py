"""Counts what `on_error="skip"` leaves out."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from feedline._core.origin import warn

_lock = threading.Lock()


@dataclass
class Skips:
    counts: Counter[str] = field(default_factory=Counter)
    first_causes: dict[str, str] = field(default_factory=dict)

    def add(self, step: str, error: Exception, count: int) -> None:
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        with _lock:
            self.counts[step] += count
            self.first_causes.setdefault(step, cause)

    @property
    def total(self) -> int:
        with _lock:
            return self.counts.total()

    def report(self) -> None:
        for step, cause in self.first_causes.items():
            warn(f"{step} skipped {self.counts[step]:,} in this epoch. The first: {cause}")
