"""Which file each row of a source comes from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from feedline._core.structure import Index


@dataclass(frozen=True)
class FileRows:
    """A source's files, in the order of its rows."""

    paths: Callable[[], Sequence[str]]
    """As the user would write them. There may be millions, so they are listed when asked for."""
    locations: Callable[[], Sequence[str]]
    """The same for one file, however it was spelt."""
    offsets: Index
    """Each file's first row, and then the number of rows."""
    is_listed: bool = False
    """Whether the user gave their order. Otherwise they are sorted by name."""

    def file_of(self, rows: Index) -> Index:
        return np.searchsorted(self.offsets, rows, side="right") - 1
