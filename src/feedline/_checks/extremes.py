"""The largest and smallest value in each column of the inputs, over all rows that are read."""

from typing import Any

import numpy as np

from feedline._adapters.probes.fields import input_fields, is_numeric
from feedline._checks.scan import Accumulator, Rows
from feedline._core.ragged import take_rows
from feedline._core.structure import Array, Path, map_leaves

# NumPy is several times faster when it reduces long rows.
_FOLD = 64


class Extremes(Accumulator):
    """Each has the shape of a row, with 1 for an axis whose size varies."""

    def __init__(self) -> None:
        self.lows: dict[Path, Array] = {}
        self.highs: dict[Path, Array] = {}
        self.may_hold_ids = False
        """Whether some column has whole numbers alone."""
        self.widest: Any = None
        """A batch of one row, where later rows are larger than the first."""
        self._width = 0

    def add(self, rows: Rows) -> None:
        named = [(path, x) for path, x in input_fields(rows.columns) if is_numeric(x)]
        if not self.highs:
            self.may_hold_ids = any((x == np.floor(x + 0)).all(axis=0).any() for _, x in named)
        for path, column in named:
            for kept, reduce in ((self.lows, np.minimum), (self.highs, np.maximum)):
                found = _by_column(reduce, column)
                kept[path] = _merged(reduce, kept.get(path, found), found)
        width = sum(column[0].size for _, column in named)
        if 0 < self._width < width:
            self.widest = map_leaves(lambda c: take_rows(c, np.zeros(1, np.int64)), rows.columns)
        self._width = max(self._width, width)


def _by_column(reduce: np.ufunc, column: Array) -> Array:
    whole = len(column) // _FOLD * _FOLD
    if whole:
        folded = reduce.reduce(column[:whole].reshape(-1, _FOLD, *column.shape[1:]), axis=0)
        column = np.concatenate([folded, column[whole:]])
    return np.asarray(reduce.reduce(column, axis=0))


def _merged(reduce: np.ufunc, one: Array, other: Array) -> Array:
    axes = tuple(axis for axis in range(one.ndim) if one.shape[axis] != other.shape[axis])
    return np.asarray(reduce(*(reduce.reduce(a, axes, keepdims=True) for a in (one, other))))
