"""Rows of different lengths, held in two arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline._core.positions import expand_runs, offsets_of, sizes_of
from feedline._core.structure import Array, Index
from feedline._kernels.copying import gather, take_runs
from feedline.errors import DataError


class Ragged:
    """A batch of rows that vary in length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is an array, or another `Ragged` where the next axis varies too.

    >>> rows = fl.Ragged([1, 2, 3], offsets=[0, 2, 2, 3])
    >>> len(rows), rows[0], rows.to_list()
    (3, array([1, 2]), [[1, 2], [], [3]])
    >>> rows.to_padded(padding_value=-1).tolist()
    [[1, 2], [-1, -1], [3, -1]]
    """

    __slots__ = ("offsets", "values")
    values: Array | Ragged
    """All rows' values, one row after another."""
    offsets: Index
    """Where each row starts in `values`, and where the last one ends."""

    def __init__(self, values: ArrayLike | Ragged, offsets: ArrayLike) -> None:
        self.values = values if isinstance(values, Ragged) else _values_array(values)
        bounds = np.asarray(offsets)
        if bounds.ndim != 1 or len(bounds) == 0 or bounds.dtype.kind not in "iu":
            raise DataError("Ragged needs offsets that are a flat list of integers, from 0.")
        self.offsets = bounds.astype(np.int64, copy=False)
        if bounds[0] != 0 or bounds[-1] != len(self.values) or (self.lengths < 0).any():
            raise DataError(
                f"Ragged needs offsets that rise from 0 to the {len(self.values):,} values, "
                f"but got {np.array2string(bounds, threshold=10)}."
            )

    @property
    def lengths(self) -> Index:
        """The length of each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """As an array's, with `None` for each axis that varies."""
        return (len(self), None, *self.values.shape[1:])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __getitem__(self, key: Any) -> Any:
        """One row for an integer; a `Ragged` for a slice, a mask or a list of rows."""
        if isinstance(key, slice) and key.step in (None, 1):
            start, stop, _ = key.indices(len(self))
            bounds = self.offsets[start : max(start, stop) + 1]
            return trusted_ragged(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])
        if isinstance(key, tuple):
            raise TypeError("A Ragged takes one index: use rows[i][j], or rows.to_padded().")
        if isinstance(key, slice) or np.ndim(key) == 1:
            return take_rows(self, np.arange(len(self), dtype=np.int64)[key])
        row = operator.index(key)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is outside a Ragged of {len(self):,} rows")
        row %= len(self)
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def to_list(self) -> list[Any]:
        """The rows as Python lists."""
        flat = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        return [flat[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def to_padded(self, *, padding_value: Any = None, width: int | None = None) -> Array:
        """A dense array, filled on the right with `padding_value`: by default zero, or empty text.

        It is as wide as the longest row, or as `width`. A row longer than `width` is an error.
        """
        values, lengths = self.values, self.lengths
        if isinstance(values, Ragged):
            values = values.to_padded(padding_value=padding_value)
        longest = int(lengths.max(initial=0))
        if width is not None and longest > width:
            raise DataError(
                f"Row {int(lengths.argmax())} has {longest:,} values, more than width={width}."
            )
        width = longest if width is None else width
        out = np.full((len(self), width, *values.shape[1:]), fill_value(padding_value, values))
        out[np.arange(width) < lengths[:, None]] = values
        return out

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("A Ragged's rows differ in length: use .to_padded(), or .values.")

    def __repr__(self) -> str:
        shown = ", ".join(
            repr(row)
            if isinstance(row, Ragged)
            else np.array2string(row, separator=", ", threshold=8)
            for row in self[:4]
        )
        more = f", ... {len(self):,} rows" if len(self) > 4 else ""
        return f"Ragged([{shown}{more}], dtype={self.dtype})"


Column = Array | Ragged


def _values_array(values: Any) -> Array:
    if type(values) is not np.ndarray:
        from feedline._core.values import UnfitValue, as_array  # That module needs `Ragged`.

        try:
            values = as_array(values)
        except UnfitValue as error:
            raise DataError(f"Ragged cannot use its values: {error}.") from None
    array: Array = np.atleast_1d(values)
    return array.astype(object) if array.dtype.kind in "UST" else array


def fill_value(value: Any, values: Array) -> Array:
    """`value` in the dtype of `values`, which must be able to hold it."""
    if values.dtype.hasobject:
        if value is None:
            value = b"" if any(isinstance(item, bytes) for item in values.flat[:8]) else ""
        return np.array(value, dtype=object)
    if value is None:
        return np.zeros((), values.dtype)
    try:
        with np.errstate(invalid="ignore"):
            fill = np.asarray(value).astype(values.dtype)
        is_whole = values.dtype.kind == "u" or np.can_cast(values.dtype, np.int64)
        if not is_whole or fill.item() == value:
            return fill
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError(f"The padding value {value!r} does not fit {values.dtype}.")


def trusted_ragged(values: Column, offsets: Index) -> Ragged:
    """A `Ragged` without the checks, for offsets that are right by construction."""
    ragged = Ragged.__new__(Ragged)
    ragged.values, ragged.offsets = values, offsets
    return ragged


def ragged_from_rows(rows: Sequence[Column]) -> Ragged:
    return trusted_ragged(join_columns(rows), offsets_of(sizes_of(rows)))


def as_ragged(column: Column) -> Ragged:
    if isinstance(column, Ragged):
        return column
    count, width, *rest = column.shape
    offsets = np.arange(count + 1, dtype=np.int64) * width
    return trusted_ragged(column.reshape(count * width, *rest), offsets)


def take_rows(column: Column, rows: Index) -> Column:
    """A copy of the chosen rows."""
    if not isinstance(column, Ragged):
        return gather(column, rows)
    starts = column.offsets[rows]
    sizes = column.offsets[rows + 1] - starts
    if isinstance(column.values, Ragged):
        values = take_rows(column.values, expand_runs(starts, sizes))
    else:
        values = take_runs(column.values, starts, sizes)
    return trusted_ragged(values, offsets_of(sizes))


def join_columns(columns: Sequence[Column]) -> Column:
    """The columns' rows, one column after another, in new memory."""
    if not any(isinstance(column, Ragged) for column in columns):
        return np.concatenate(columns)
    parts = [as_ragged(column) for column in columns]
    sizes = np.concatenate([part.lengths for part in parts])
    return trusted_ragged(join_columns([part.values for part in parts]), offsets_of(sizes))


def column_bytes(column: Any) -> int:
    """About how much memory a column or a single value holds, its text included."""
    if isinstance(column, Ragged):
        return column.offsets.nbytes + column_bytes(column.values)
    if isinstance(column, (str, bytes)):
        return 48 + len(column)
    if not isinstance(column, np.ndarray):
        return 8
    if not column.dtype.hasobject or column.size == 0:
        return column.nbytes
    sample = column.reshape(-1)[:: max(1, column.size // 16)]
    return column.nbytes + sum(map(column_bytes, sample)) * column.size // len(sample)
