"""Copies chosen rows of an array into a new one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.memory import allocate

Array = NDArray[Any]


def gather(source: Array, rows: NDArray[np.int64]) -> Array:
    """`source[rows]`, C-contiguous. Reads only those rows, whatever the source's strides."""
    if len(rows) == 0 or source.size == 0 or not _has_dense_rows(source):
        _check_rows(rows, len(source))
        return np.ascontiguousarray(source[rows])
    out = allocate((len(rows), *source.shape[1:]), source.dtype)
    row_bytes = source.reshape(len(source), -1).view(np.uint8)
    if backend.native is not None:
        backend.native.gather(row_bytes, rows, out.reshape(-1).view(np.uint8))
        return out
    _check_rows(rows, len(source))
    if source.flags.c_contiguous and source.flags.aligned:
        return source.take(rows, 0, out, "clip")
    # `take` would first copy all of a strided source. As one opaque item, a row is one memcpy.
    items = row_bytes.view(np.dtype((np.void, row_bytes.shape[1])))[:, 0]
    return items[rows].view(source.dtype).reshape(out.shape)


def _has_dense_rows(source: Array) -> bool:
    return not source.dtype.hasobject and source[:1].flags.c_contiguous


def _check_rows(rows: NDArray[np.int64], count: int) -> None:
    if len(rows) and rows.view(np.uint64).max() >= count:
        raise IndexError("a row lies outside the source")
