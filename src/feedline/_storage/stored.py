"""Columns that rows can be taken from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from feedline._core.blocks import claim_bytes
from feedline._core.cached import cached_property
from feedline._core.positions import expand_runs, offsets_of
from feedline._core.ragged import Column, trusted_ragged
from feedline._core.spec import Spec, reshaped, spec_of
from feedline._core.structure import Array, Index
from feedline._core.values import plain
from feedline._kernels.copying import gather, take_runs
from feedline._storage.random_access import cut_out


class Stored(ABC):
    """A column of a source. `take` is safe on any thread, and gives memory of its own."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Index) -> Column: ...

    @property
    def is_ragged(self) -> bool:
        return self.spec.shape[:1] == (None,)

    @cached_property
    def spec(self) -> Spec:
        """Of one row."""
        whole: Spec = spec_of(self._typical_rows())
        return reshaped(whole, whole.shape[1:])

    def _typical_rows(self) -> Column:
        return self.take(np.arange(min(len(self), 1), dtype=np.int64))

    def runs(self, starts: Index, sizes: Index) -> Column:
        """`sizes[i]` rows from each of `starts`, one run after another."""
        return self.take(expand_runs(starts, sizes))

    def spans(self, starts: Index, size: int, stride: int) -> Array:
        """From each start, `size` rows that are `stride` apart. Not for a ragged column."""
        rows: Any = self.take((starts[:, None] + np.arange(size) * stride).reshape(-1))
        return np.reshape(rows, (len(starts), size, *rows.shape[1:]))


@dataclass(eq=False)
class InMemory(Stored):
    """A NumPy array, which may be strided or memory-mapped."""

    array: Array

    def __len__(self) -> int:
        return len(self.array)

    @cached_property
    def _row_bytes(self) -> int:
        return self.array.nbytes // max(1, len(self.array))

    def take(self, rows: Index) -> Column:
        claim_bytes(len(rows) * self._row_bytes)
        return plain(gather(self.array, rows))

    def _typical_rows(self) -> Column:
        return self.array

    def runs(self, starts: Index, sizes: Index) -> Column:
        claim_bytes(int(sizes.sum()) * self._row_bytes)
        return plain(take_runs(self.array, starts, sizes))

    def spans(self, starts: Index, size: int, stride: int) -> Array:
        """One copy for each span, if its rows are adjacent."""
        array = self.array
        if array.dtype.hasobject or array.dtype.isbuiltin == 2:  # Another library's dtype.
            return super().spans(starts, size, stride)
        shape = (len(array) - (size - 1) * stride, size, *array.shape[1:])
        strides = (array.strides[0], array.strides[0] * stride, *array.strides[1:])
        return plain(gather(as_strided(array, shape, strides, writeable=False), starts))


@dataclass(eq=False)
class PackedText(Stored):
    """Text or binary values without Python objects, laid out as Arrow has them.

    Value `i` is `data[offsets[i]:offsets[i + 1]]`, in UTF-8 if it `holds` str. The offsets need
    not start at 0. `shape` is that of a row, whose values lie one after another.
    """

    data: Array
    offsets: Index
    holds: type = str
    missing: Array | None = None
    """True for each value that is None."""
    shape: tuple[int, ...] = ()

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // max(1, self._per_row)

    @cached_property
    def _per_row(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

    @cached_property
    def spec(self) -> Spec:
        return Spec(self.shape, self.holds)

    def take(self, rows: Index) -> Column:
        at = (rows[:, None] * self._per_row + np.arange(self._per_row)).reshape(-1)
        starts, stops = self.offsets[at], self.offsets[at + 1]
        claim_bytes(int((stops - starts).sum()))
        views = cut_out(self.data, starts, stops)
        decoded = map(str, views, repeat("utf-8"), repeat("surrogatepass"))
        values = np.fromiter(decoded if self.holds is str else map(bytes, views), object, len(at))
        if self.missing is not None:
            values[self.missing[at]] = None
        return values.reshape(len(rows), *self.shape)


@dataclass(eq=False)
class PackedRagged(Stored):
    """Row `i` is the rows of `values` from `offsets[i]` to `offsets[i + 1]`."""

    values: Stored
    offsets: Index

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def spec(self) -> Spec:
        return reshaped(self.values.spec, (None, *self.values.spec.shape))

    def take(self, rows: Index) -> Column:
        starts = self.offsets[rows]
        sizes = self.offsets[rows + 1] - starts
        return trusted_ragged(self.values.runs(starts, sizes), offsets_of(sizes))
