"""Tells from their shapes where the rows lie in batches that a user's code made."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from feedline._core.spec import spec_of
from feedline._core.structure import leaves

FIRST_BATCHES = 4
"""How many tell the layout. One alone may be square by chance."""


class Layout(Enum):
    """How the rows of a part lie in its batches."""

    ROWS_FIRST = auto()
    EITHER = auto()
    """Axis 0 or axis 1 may count the rows. They are read from axis 0."""
    OTHER = auto()
    """Time comes first, or the fields share no first axis. Each batch counts as one row."""


def rows_on(axis: int, batch: Any) -> int | None:
    """The size of that axis, if all fields agree on it. A flat field counts with its one axis."""
    shapes = [spec.shape for spec in leaves(spec_of(batch)) if spec.shape]
    sizes = {shape[min(axis, len(shape) - 1)] for shape in shapes}
    return sizes.pop() if len(sizes) == 1 else None


def layout_of(batches: Sequence[Any], batch_size: int | None) -> Layout:
    """From a part's first batches, and the rows that each was made of, if that is known."""
    first, second = ([rows_on(axis, batch) for batch in batches] for axis in (0, 1))
    if None in second:
        # A single later batch whose fields disagree is a mistake, and is left for the scan to find.
        return Layout.OTHER if first[0] is None or first.count(None) > 1 else Layout.ROWS_FIRST
    if None in first:
        return Layout.OTHER
    # The last batch may be short.
    is_first, is_second = (set(s[:-1] or s) == {batch_size or s[0]} for s in (first, second))
    if is_first == is_second:
        return Layout.EITHER
    return Layout.ROWS_FIRST if is_first else Layout.OTHER
