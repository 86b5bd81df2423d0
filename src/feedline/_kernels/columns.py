"""Moves numbers between a table's columns and a matrix of its rows."""

from collections.abc import Sequence

import numpy as np

from feedline._kernels import backend
from feedline._kernels.copying import Array, Index, gather
from feedline._kernels.memory import allocate

# Rows that the twin gathers and transposes at once, while they are in the processor's cache.
_BYTES_AT_ONCE = 512 << 10


def stack_columns(columns: Sequence[Array], out: Array) -> None:
    """`np.stack(columns, 1, out)`, for flat arrays of one dtype of up to 8 bytes."""
    if backend.native is None or any(column.dtype != out.dtype for column in columns):
        np.stack(columns, 1, out, casting="no")
    else:
        backend.native.stack_columns([_bits(np.ascontiguousarray(c)) for c in columns], _bits(out))


def gather_columns(matrix: Array, rows: Index, positions: Sequence[int]) -> Array:
    """`matrix[rows][:, positions].T`, C-contiguous, for a dtype of up to 8 bytes."""
    out = allocate((len(positions), len(rows)), matrix.dtype)
    if backend.native is not None:
        backend.native.gather_columns(_bits(matrix), rows, positions, _bits(out))
        return out
    step = max(16, _BYTES_AT_ONCE // (matrix.shape[1] * matrix.itemsize))
    chosen = slice(None) if list(positions) == list(range(matrix.shape[1])) else positions
    for start in range(0, len(rows), step):
        out[:, start : start + step] = gather(matrix, rows[start : start + step]).T[chosen]
    return out


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")
