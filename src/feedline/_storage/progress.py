"""A progress bar for long first passes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feedline.errors import printable

Advance = Callable[[int], object]
"""Told how many more bytes are done."""

QUIET_SECONDS = 1.5
_SMALLEST = 1 << 20


def ignore(count: int) -> None:
    """The `Advance` of work that nobody watches."""


@contextmanager
def progress_bar(description: str, total_bytes: int) -> Iterator[Advance]:
    """Shows on a terminal only, once the work has taken a moment, and leaves no trace."""
    on_terminal = getattr(sys.stderr, "isatty", bool)()
    if not on_terminal or total_bytes < _SMALLEST:
        yield ignore
        return
    from tqdm import tqdm

    with tqdm(
        desc=printable(description, one_line=True),
        total=total_bytes,
        unit="B",
        unit_scale=True,
        leave=False,
        delay=QUIET_SECONDS,
    ) as bar:
        yield bar.update
