"""Finds the n-th row of a part that is defined by a test on rows."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._core.indexing import offsets_of
from feedline._core.structure import Index

Holds = Callable[[Index], NDArray[np.bool_]]
Lookup = Callable[[Index], Index]

# Up to here a list of rows, at 4 bytes a member. Beyond, slower bits, at 2 for each input row.
LARGEST_LISTED = 1 << 27
_ROWS_AT_ONCE = 1 << 16


class LazyRowIndex:
    """Built when first read, by one thread, and shared by the copies of a node."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._built: dict[int, Lookup] = {}

    def __reduce__(self) -> Any:
        return LazyRowIndex, ()

    def get(self, seed: int, holds: Holds, total: int) -> Lookup:
        if seed not in self._built:
            with self._lock:
                if seed not in self._built:
                    build = _listed if total <= LARGEST_LISTED else _bitmap
                    self._built[seed] = build(holds, total)
        return self._built[seed]


def _pieces(total: int) -> Iterator[Index]:
    for start in range(0, total, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, total), dtype=np.int64)


def _listed(holds: Holds, total: int) -> Lookup:
    members = np.concatenate([rows[holds(rows)].astype(np.uint32) for rows in _pieces(total)])
    return lambda index: members[index].astype(np.int64)


def _bitmap(holds: Holds, total: int) -> Lookup:
    words = np.zeros((-(-total // 64), 8), np.uint8)
    counts = np.zeros(len(words), np.uint8)
    for rows in _pieces(total):
        bits = np.pad(holds(rows), (0, -len(rows) % 64)).reshape(-1, 64)
        place = slice(rows[0] // 64, rows[0] // 64 + len(bits))
        words[place], counts[place] = np.packbits(bits, axis=1), bits.sum(axis=1)
    before = offsets_of(counts)  # type: ignore[arg-type]

    def lookup(index: Index) -> Index:
        word = np.searchsorted(before, index, side="right") - 1
        seen = np.unpackbits(words[word], axis=1).cumsum(axis=1, dtype=np.uint8)
        rows: Index = word * 64 + (seen > (index - before[word])[:, None]).argmax(axis=1)
        return rows

    return lookup
