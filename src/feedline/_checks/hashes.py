"""Hashes of rows, many at a time. They live only as long as one check."""

from functools import cache
from typing import Any

import numpy as np

from feedline._core.ragged import Column, Ragged
from feedline._core.structure import Array
from feedline._kernels.hashing import Keys, combine_each, mix


@cache
def _multipliers(count: int) -> Keys:
    return combine_each(0, np.arange(count, dtype=np.uint64)) | np.uint64(1)


def row_hashes(column: Column) -> Keys:
    if isinstance(column, Ragged) or column.dtype == object:
        return np.array([_hash_of(row) for row in column], np.int64).view(np.uint64)
    flat = column.reshape(len(column), column[:1].size)
    if flat.size == 0:
        return np.zeros(len(column), np.uint64)
    raw = (flat if flat.strides[1] == flat.itemsize else flat.copy()).view(np.uint8)
    words = raw.view(np.uint32) if raw.shape[1] % 4 == 0 else raw
    hashes: Keys = np.einsum("ij,j->i", words, _multipliers(words.shape[1]), dtype=np.uint64)
    return hashes


def _hash_of(row: Any) -> int:
    if isinstance(row, Ragged) or (isinstance(row, np.ndarray) and row.dtype == object):
        return hash(tuple(map(_hash_of, row)))
    if isinstance(row, (np.ndarray, np.generic)):
        return hash(row.tobytes())
    return hash(row if isinstance(row, (str, bytes)) else repr(row))


def joint_hashes(columns: list[Column]) -> Keys:
    hashes = row_hashes(columns[0])
    for column in columns[1:]:
        hashes = mix(hashes) + row_hashes(column)
    return hashes


def occurrences(wanted: Keys, ordered: Keys) -> Array:
    """How often each wanted hash is in `ordered`, which is sorted."""
    counts = np.zeros(len(wanted), np.int64)
    if len(ordered):
        order = np.argsort(wanted)  # Searching in order is several times faster.
        keys = wanted[order]
        counts[order] = np.searchsorted(ordered, keys, "right") - np.searchsorted(ordered, keys)
    return counts
