"""Joins chosen arrays of a list, without Python work for each."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.memory import allocate

Array = NDArray[Any]
Index = NDArray[np.int64]


def join_listed(items: Sequence[Any], rows: Index, model: Array) -> tuple[Array, Index] | None:
    """`items[row]` for each row, joined along the first axis, and the offset of each.

    None unless each is a plain array with the dtype and the later axes of `model`.
    """
    offsets = np.zeros(len(rows) + 1, np.int64)
    if backend.native is None or not _native_reads_arrays():
        return _twin(items, rows, model, offsets)

    def make(count: int) -> Array:
        return allocate((count, *model.shape[1:]), model.dtype)

    values = backend.native.join_listed(items, rows, model, model.itemsize, make, offsets)
    return None if values is None else (values, offsets)


@cache
def _native_reads_arrays() -> bool:
    """The kernel reads an array's C structure, which is the same in NumPy 1 and 2."""
    return np.__version__.partition(".")[0] in ("1", "2")


def _twin(
    items: Sequence[Any], rows: Index, model: Array, offsets: Index
) -> tuple[Array, Index] | None:
    if len(rows) == 0 or rows.min() < 0 or rows.max() >= len(items):
        return None
    chosen = list(map(items.__getitem__, rows.tolist()))
    if set(map(type, chosen)) != {np.ndarray}:
        return None
    try:
        np.cumsum(np.fromiter(map(len, chosen), np.int64, len(chosen)), out=offsets[1:])
        out = allocate((int(offsets[-1]), *model.shape[1:]), model.dtype)
        # It refuses any other dtype, rank or later axis.
        return np.concatenate(chosen, out=out, casting="no"), offsets
    except (TypeError, ValueError):
        return None
