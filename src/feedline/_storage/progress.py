"""A progress bar for long first passes."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feedline.errors import printable

Advance = Callable[[int], object]
"""Told how many more bytes, or other units, are done."""

QUIET_SECONDS, SECONDS_BETWEEN_LINES = 1.5, 30.0
_SMALLEST = 1 << 20


def ignore(count: int) -> None:
    """The `Advance` of work that nobody watches."""


@contextmanager
def progress_bar(description: str, total: int, unit: str = "B") -> Iterator[Advance]:
    """On a terminal, a bar that leaves no trace. In a log or a notebook, a line now and then.

    In a unit other than bytes, a `total` of 0 means that it is not known.
    """
    title = printable(description, one_line=True)
    if (unit == "B" and total < _SMALLEST) or sys.stderr is None:
        yield ignore
        return
    if not getattr(sys.stderr, "isatty", bool)():
        yield _Lines(title, total, unit).advance
        return
    from tqdm import tqdm

    with tqdm(
        desc=title,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        delay=QUIET_SECONDS,
    ) as bar:
        yield bar.update


class _Lines:
    """Tells how far the work has come, each time that it has taken long enough."""

    def __init__(self, title: str, total: int, unit: str) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, 0
        self.due = time.monotonic() + SECONDS_BETWEEN_LINES

    def advance(self, count: int) -> None:
        self.done += count
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + SECONDS_BETWEEN_LINES
            size, unit = (1e6, "MB") if self.unit == "B" else (1, self.unit)
            done = min(self.done, self.total or self.done) / size
            whole = f" of {self.total / size:,.0f}" if self.total else ""
            amounts = f"{done:,.0f}{whole} {unit}"
            print(f"{self.title}: {amounts}", file=sys.stderr, flush=True)
