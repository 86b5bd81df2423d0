"""Pads the rows of one field to given shapes."""

from itertools import pairwise

import numpy as np

from feedline._core.ragged import Column, Ragged, as_ragged, trusted_ragged
from feedline._core.structure import Array, Index
from feedline._kernels.copying import pad_runs
from feedline._ops.sequences.columns import Rows


class Densifier:
    def __init__(self, fill: Array, left: bool, cuts_left: bool) -> None:
        self.fill, self.left, self.cuts_left = fill, left, cuts_left

    def batches(self, rows: Rows, cuts: Index, shapes: Index) -> list[Array]:
        """Batch `i` is the rows from `cuts[i]` to `cuts[i + 1]`, each made `shapes[i]`."""
        bounds = pairwise(cuts.tolist())
        if isinstance(rows, np.ndarray) and (shapes == rows.shape[1:]).all():
            return [rows[start:stop] for start, stop in bounds]
        if not isinstance(rows, list):
            ragged = as_ragged(rows)
            values = ragged.values
            if isinstance(values, np.ndarray) and (shapes[:, 1:] == values.shape[1:]).all():
                return self._all_at_once(ragged, values, np.diff(cuts), shapes[:, 0])
        return [
            self._dense(rows[start:stop], tuple(shape))
            for (start, stop), shape in zip(bounds, shapes.tolist(), strict=True)
        ]

    def _all_at_once(
        self, rows: Ragged, values: Array, counts: Index, widths: Index
    ) -> list[Array]:
        flat, tail = self._slots(rows, values, np.repeat(widths, counts)), values.shape[1:]
        ends = np.cumsum(counts * widths).tolist()
        return [
            flat[end - count * width : end].reshape(count, width, *tail)
            for end, count, width in zip(ends, counts.tolist(), widths.tolist(), strict=True)
        ]

    def _slots(self, rows: Ragged, values: Array, widths: Index) -> Array:
        sizes = np.minimum(rows.lengths, widths)
        starts = rows.offsets[1:] - sizes if self.cuts_left else rows.offsets[:-1]
        return pad_runs(values, starts, sizes, widths, self.fill, left=self.left)

    def _dense(self, rows: Rows, shape: tuple[int, ...]) -> Array:
        if isinstance(rows, Ragged):
            widths = np.full(len(rows), shape[0], np.int64)
            slots = self._slots(rows, self._dense(rows.values, shape[1:]), widths)
            return slots.reshape(len(rows), *shape)
        if isinstance(rows, np.ndarray) and rows.shape[1:] == shape:
            return rows
        out = np.full((len(rows), *shape), self.fill)
        if isinstance(rows, np.ndarray):
            self._place(rows, out)
            return out
        for row, slot in zip(rows, out, strict=True):
            self._place(self._dense(row, shape[1:]) if isinstance(row, Ragged) else row, slot)
        return out

    def _place(self, array: Array, slot: Array) -> None:
        kept = list(map(min, array.shape, slot.shape))
        slot[_corner(slot, kept, self.left)] = array[_corner(array, kept, self.cuts_left)]


def _corner(array: Array, sizes: list[int], at_end: bool) -> tuple[slice, ...]:
    pairs = zip(array.shape, sizes, strict=True)
    return tuple(slice(whole - size, whole) if at_end else slice(size) for whole, size in pairs)


def all_true(rows: Rows, axes: int) -> Rows:
    """Rows of True in the same shapes, as far as their first `axes` axes. Padded, it is a mask."""
    if isinstance(rows, list):
        return [_true_column(row, axes - 1) for row in rows]
    return _true_column(rows, axes)


def _true_column(rows: Column, axes: int) -> Column:
    if isinstance(rows, Ragged) and axes:
        return trusted_ragged(_true_column(rows.values, axes - 1), rows.offsets)
    return np.ones([size or 0 for size in rows.shape[: axes + 1]], bool)
