"""Copies runs of rows, each into a slot that is filled up with a padding value."""

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.gather import Array, gather
from feedline._kernels.memory import allocate

Index = NDArray[np.int64]


def pad_runs(
    values: Array, starts: Index, sizes: Index, widths: Index, fill: Array, *, left: bool = False
) -> Array:
    """Slots of `widths` rows, one after another. Slot `i` holds `sizes[i]` rows from `starts[i]`.

    The rest of a slot, after the rows or `left` of them, is `fill`: one item of the values' dtype.
    """
    if not len(starts) == len(sizes) == len(widths):
        raise ValueError("each start needs one size and one width")
    if len(widths) and widths.min() < 0:
        raise IndexError("a run lies outside the values or its slot")
    out = allocate((int(widths.sum()), *values.shape[1:]), values.dtype)
    if backend.native is not None and out.nbytes and not values.dtype.hasobject:
        row_bytes = out.nbytes // len(out)
        source, item = _bytes(values), _bytes(fill.astype(values.dtype, copy=False))
        backend.native.pad_runs(source, row_bytes, starts, sizes, widths, item, left, _bytes(out))
        return out
    if ((starts < 0) | (sizes < 0) | (sizes > widths) | (sizes > len(values) - starts)).any():
        raise IndexError("a run lies outside the values or its slot")
    counts = np.stack([widths - sizes, sizes] if left else [sizes, widths - sizes], axis=1)
    is_value = np.repeat(np.tile([not left, left], len(sizes)), counts.reshape(-1))
    out[...] = fill
    out[is_value] = _runs(values, starts, sizes)
    return out


def take_runs(values: Array, starts: Index, sizes: Index) -> Array:
    """A copy of `sizes[i]` rows from each of `starts`, one run after another."""
    if backend.native is not None and values.flags.c_contiguous and not values.dtype.hasobject:
        return pad_runs(values, starts, sizes, sizes, np.zeros((), values.dtype))
    shifts = starts - (np.cumsum(sizes) - sizes)
    return gather(values, np.repeat(shifts, sizes) + np.arange(sizes.sum()))


def _bytes(array: Array) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _runs(values: Array, starts: Index, sizes: Index) -> Array:
    total = int(sizes.sum())
    shifts = starts - (np.cumsum(sizes) - sizes)
    if total and (shifts == shifts[0]).all():
        return values[shifts[0] : shifts[0] + total]
    chosen: Array = values.take(np.repeat(shifts, sizes) + np.arange(total), axis=0)
    return chosen
