"""A progress bar for long first passes."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feedline.errors import printable

Advance = Callable[[int], object]
"""Told how many more bytes are done."""

QUIET_SECONDS, SECONDS_BETWEEN_LINES = 1.5, 30.0
_SMALLEST = 1 << 20


def ignore(count: int) -> None:
    """The `Advance` of work that nobody watches."""


@contextmanager
def progress_bar(description: str, total_bytes: int) -> Iterator[Advance]:
    """On a terminal, a bar that leaves no trace. In a log or a notebook, a line now and then."""
    title = printable(description, one_line=True)
    if total_bytes < _SMALLEST or sys.stderr is None:
        yield ignore
        return
    if not getattr(sys.stderr, "isatty", bool)():
        yield _Lines(title, total_bytes).advance
        return
    from tqdm import tqdm

    with tqdm(
        desc=title,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        leave=False,
        delay=QUIET_SECONDS,
    ) as bar:
        yield bar.update


class _Lines:
    """Tells how far the work has come, each time that it has taken long enough."""

    def __init__(self, title: str, total: int) -> None:
        self.title, self.total, self.done = title, total, 0
        self.due = time.monotonic() + SECONDS_BETWEEN_LINES

    def advance(self, count: int) -> None:
        self.done += count
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + SECONDS_BETWEEN_LINES
            amounts = f"{min(self.done, self.total) / 1e6:,.0f} of {self.total / 1e6:,.0f} MB"
            print(f"{self.title}: {amounts}", file=sys.stderr, flush=True)
