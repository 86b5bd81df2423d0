"""A source's chunks: runs of rows that are cheap to fetch whole.

`shuffle_chunks` makes its order from them, so they are part of a stored format. They depend on
what the files hold, never on where the files lie or on the version of a library.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from feedline._core.positions import changes, offsets_of
from feedline._core.structure import Index


@dataclass(frozen=True, eq=False)
class Chunks:
    """Consecutive runs of rows. One may be empty."""

    offsets: Index
    """Each chunk's first row, and then the number of rows."""
    sizes: Index
    """About how many bytes each holds once it is fetched and unpacked."""

    @classmethod
    def even(cls, rows: int, row_bytes: int, size: int, multiple: int = 1) -> Chunks:
        """Rows of one width, as many as fit `size` in whole groups of `multiple`."""
        step = max(1, size // max(1, row_bytes * multiple)) * multiple
        offsets = np.append(np.arange(0, rows, step, dtype=np.int64), rows)
        return cls(offsets, np.diff(offsets) * row_bytes)

    @classmethod
    def merged(cls, rows: Index, sizes: Index, size: int) -> Chunks:
        """From the rows and bytes of each record or row group of one file.

        Neighbours that start within the same stretch of `size` bytes become one chunk.
        """
        starts = offsets_of(sizes)
        bounds = np.concatenate([[0], changes(starts[:-1] // size), [len(sizes)]])
        return cls(offsets_of(rows)[bounds], np.diff(starts[bounds]))

    @classmethod
    def joined(cls, parts: list[Chunks]) -> Chunks:
        """Those of several files or sources, one after another."""
        rows = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls(offsets_of(rows), np.concatenate([part.sizes for part in parts]))
