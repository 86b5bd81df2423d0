"""`from_arrays`: rows of arrays that the user already holds, of any kind."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, prod
from numbers import Number
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, claim_bytes
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.digest import digest, sample_rows
from feedline._core.node import Node, Source
from feedline._core.origin import here
from feedline._core.positions import Length, Positions
from feedline._core.ragged import Column, Ragged, column_bytes, take_rows, trusted_ragged
from feedline._core.spec import kind_of, spec_text
from feedline._core.stage import Run
from feedline._core.structure import (
    Array,
    Index,
    Path,
    field_name,
    fields,
    leaves,
    like,
    map_leaves,
)
from feedline._core.values import (
    UnfitValue,
    as_array,
    is_array_like,
    is_instance,
    is_sparse,
    plain,
    with_none_for_gaps,
)
from feedline._dataset import Dataset
from feedline._kernels.copying import gather, gather_each
from feedline._storage.column_store import InMemory, Stored
from feedline.errors import DataError, PlanError

_MEASURED_ROWS = 64
_LARGEST_SNAPSHOT = 256 << 10
_COLUMNS = [
    ("pandas", "Series"),
    ("pandas", "Index"),
    ("pandas.api.extensions", "ExtensionArray"),
    ("polars", "Series"),
    ("pyarrow", "Array"),
    ("pyarrow", "ChunkedArray"),
    ("datasets", "Column"),
]


def from_arrays(*arrays: Any) -> Dataset:
    """A dataset of the rows of arrays that are equally long. They are not copied.

    One argument gives its own structure: an array, a tuple or a dict. A list is one array.
    Several arguments give tuples. An array is anything of: NumPy (also strided or
    memory-mapped), a list, a CPU tensor, a numeric DataFrame, an h5py dataset, a SciPy sparse
    matrix (made dense a batch at a time), or an `fl.Ragged`.

    >>> x, y = fl.from_arrays(np.zeros((6, 3)), np.arange(6)).batch(4).peek()
    >>> x.shape, y
    ((4, 3), array([0, 1, 2, 3]))
    """
    return Dataset(
        Arrays(columns_of(arrays[0] if len(arrays) == 1 else arrays, here("from_arrays")))
    )


def columns_of(arrays: Any, step: str) -> Any:
    """The structure with a `Stored` column at each leaf, all of one length."""
    columns = _stored_tree(arrays, (), step)
    lengths = [(path, len(column)) for path, column in fields(columns)]
    first, count = lengths[0]
    for path, length in lengths:
        if length != count:
            raise PlanError(
                f"{step} got arrays of unequal length: {field_name(first)} has {count:,} rows, "
                f"and {field_name(path)} has {length:,}.\n"
                "  Rows go along the first axis. Is one array transposed, or was only one of "
                "them filtered?"
            )
    return columns


def _stored_tree(value: Any, path: Path, step: str) -> Any:
    if isinstance(value, (tuple, Mapping)) and len(value) == 0:
        raise PlanError(f"{step} needs at least one array.")
    if isinstance(value, tuple):
        return like(value, [_stored_tree(item, (*path, i), step) for i, item in enumerate(value)])
    if isinstance(value, Mapping):
        return {key: _stored_tree(item, (*path, key), step) for key, item in value.items()}
    try:
        return stored(value)
    except UnfitValue as error:
        raise PlanError(f"{step} cannot use {field_name(path)}: {error}.") from None


@dataclass(frozen=True, eq=False, repr=False)
class Arrays(Source):
    """The indexed source of columns that are equally long."""

    columns: Any
    """An element's structure, with a `Stored` column at each leaf."""

    name = "from_arrays"

    @cached_property
    def length(self) -> Length:
        return len(leaves(self.columns)[0])

    @cached_property
    def spec(self) -> Any:
        return map_leaves(lambda column: column.spec, self.columns)

    @cached_property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset(p for p, column in fields(self.columns) if column.is_ragged)

    def settings(self) -> dict[str, Any]:
        return {"schema": spec_text(self.spec), "content": self._content}

    @property
    def identity(self) -> Hashable:
        """That of its widest array: other rows may well share a column of labels or weights."""
        if self.file_rows is not None:
            return super().identity
        arrays = [getattr(column, "array", None) for column in leaves(self.columns)]
        widest = max(arrays, key=lambda array: inf if array is None else array.size)
        return self if widest is None else (widest.ctypes.data, widest.shape, widest.strides)

    @cached_property
    def _content(self) -> str:
        return digest(self._take(sample_rows(len(leaves(self.columns)[0]))))

    @cached_property
    def _in_memory(self) -> tuple[list[Array], int]:
        """The columns that are arrays in memory, and the bytes of one row of them all."""
        arrays = [column.array for column in leaves(self.columns) if type(column) is InMemory]
        return arrays, sum(array.nbytes // max(1, len(array)) for array in arrays)

    @cached_property
    def _has_cheap_snapshot(self) -> bool:
        arrays = self._in_memory[0]
        return (
            all(type(c) is InMemory or c.never_changes for c in leaves(self.columns))
            and not any(array.dtype.hasobject for array in arrays)
            and sum(array.nbytes for array in arrays) <= _LARGEST_SNAPSHOT
        )

    def snapshot(self) -> list[bytes] | None:
        return [a.tobytes() for a in self._in_memory[0]] if self._has_cheap_snapshot else None

    def _take(self, rows: Index) -> Any:
        arrays, row_bytes = self._in_memory
        claim_bytes(len(rows) * row_bytes)
        gathered = map(plain, gather_each(arrays, rows))
        return map_leaves(
            lambda column: next(gathered) if type(column) is InMemory else column.take(rows),
            self.columns,
        )

    def read(self, at: Positions, run: Run) -> Block:
        return Columns(self._take(at.index), len(at))

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        if self.ragged_fields:
            return super().read_spans(at, size, stride, run)
        data = map_leaves(lambda column: column.spans(at.index, size, stride), self.columns)
        return Columns(data, len(at))

    def chunks(self, size: int) -> Chunks | None:
        """They hold whole chunks of the widest HDF5 or Zarr array, which are unpacked as one."""
        columns = leaves(self.columns)
        widths = [_row_bytes(column) for column in columns]
        chunked = [
            (width, column.dataset.chunks[0])
            for width, column in zip(widths, columns, strict=True)
            if isinstance(column, _OnDisk) and column.dataset.chunks
        ]
        return Chunks.even(len(columns[0]), sum(widths), size, max(chunked, default=(0, 1))[1])

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        columns = only_keys(self.columns, keys)
        return None if columns is None else replace(self, columns=columns)


def only_keys(structure: Any, keys: frozenset[str]) -> dict[str, Any] | None:
    """For `narrowed`: a dict with just these keys, or None unless it is a dict with them all."""
    if not isinstance(structure, dict) or not keys <= structure.keys():
        return None
    return {key: value for key, value in structure.items() if key in keys}


def _row_bytes(column: Stored) -> int:
    """Where rows vary, the mean of a few that are evenly spread."""
    spec, count = column.spec, len(column)
    if None not in spec.shape and not spec.dtype.hasobject:
        return prod(size or 0 for size in spec.shape) * spec.dtype.itemsize
    rows = np.arange(0, count, max(1, count // _MEASURED_ROWS), dtype=np.int64)
    return sum(map(column_bytes, column.take(rows))) // max(1, len(rows))


def stored(value: Any) -> Any:
    """Wraps what a user gave as an array, or raises `UnfitValue`. A column of structs is a dict."""
    if isinstance(value, Ragged):
        return RaggedRows(value)
    if is_sparse(value):
        return _Sparse(value.tocsr())
    if is_instance(value, "h5py", "Dataset") or is_instance(value, "zarr", "Array"):
        if not value.shape:
            raise UnfitValue("it is a single value, with no rows")
        if is_instance(value, "h5py", "Dataset") and value.dtype.hasobject:
            _check_objects(np.asarray(value[:1]))
        return _OnDisk(value)
    if isinstance(value, (str, os.PathLike)):
        raise UnfitValue("it is a name, not an array; fl.read_numpy and fl.read_matrix read files")
    if hasattr(value, "__next__"):
        raise UnfitValue("it is an iterator; use fl.from_generator")
    if is_instance(value, "datasets", "Dataset"):
        raise UnfitValue("it is a table; use fl.from_table")
    if any(is_instance(value, *kind) for kind in _COLUMNS):
        return _stored_column(value)
    if not (isinstance(value, (list, range, Number)) or is_array_like(value) or _is_buffer(value)):
        raise UnfitValue(f"{type(value).__name__} is not an array; see fl.from_sequence")
    if is_instance(value, "pandas", "DataFrame"):
        return _in_memory(_matrix_of(value))
    array = as_array(value)
    if is_instance(value, "polars", "DataFrame") and array.dtype.kind in "iuf":
        for name, kind in value.schema.items():
            if kind.is_temporal():
                raise UnfitValue(_not_a_matrix(name, kind))
    return _in_memory(array)


@dataclass(eq=False)
class RaggedRows(Stored):
    """The rows of a `Ragged`."""

    rows: Ragged

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _item_bytes(self) -> int:
        return column_bytes(self.rows.values) // max(1, len(self.rows.values))

    def take(self, rows: Index) -> Column:
        offsets = self.rows.offsets
        claim_bytes(int((offsets[rows + 1] - offsets[rows]).sum()) * self._item_bytes)
        return _plain_column(take_rows(self.rows, rows))

    def _typical_rows(self) -> Column:
        return self.rows


def _plain_column(column: Column) -> Column:
    if isinstance(column, Ragged):
        return trusted_ragged(_plain_column(column.values), column.offsets)
    return plain(column)


@dataclass(eq=False)
class _Sparse(Stored):
    """A SciPy matrix, whose rows are made dense as they are taken."""

    matrix: Any

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def take(self, rows: Index) -> Column:
        return np.ascontiguousarray(self.matrix[rows].toarray())


@dataclass(eq=False)
class _OnDisk(Stored):
    """An h5py dataset or the like, which takes only rising row numbers."""

    dataset: Any

    def __len__(self) -> int:
        return int(self.dataset.shape[0])

    def take(self, rows: Index) -> Column:
        distinct, which = np.unique(rows, return_inverse=True)
        low, high = (int(distinct[0]), int(distinct[-1]) + 1) if len(rows) else (0, 0)
        if high - low <= 4 * len(distinct):  # One slice is far faster than a selection.
            return plain(gather(np.asarray(self.dataset[low:high]), rows - low))
        return plain(gather(np.asarray(self.dataset[distinct]), which.astype(np.int64)))


def _in_memory(array: Array) -> Stored:
    if array.ndim == 0:
        raise UnfitValue("it is a single value, with no rows; a tuple holds fields, a list rows")
    return InMemory(_check_objects(array) if array.dtype == object else array)


def _stored_column(column: Any) -> Any:
    """One array if NumPy can hold the column exactly, and otherwise as `from_table` gives it."""
    cause = None
    try:
        array = as_array(column)
    except UnfitValue as error:
        cause = error
    else:
        with suppress(UnfitValue):
            return _in_memory(array)
    from feedline._formats.arrow.frames import whole_column

    try:
        whole = whole_column(column)
    except DataError as error:
        first_line = str(error).partition("\n")[0].rstrip(".")
        raise cause or UnfitValue(f"{first_line}; fl.from_table can read it as text") from None
    return map_leaves(stored, whole)


def _not_a_matrix(name: Any, dtype: Any) -> str:
    return (
        f"a DataFrame becomes one matrix, and column {name!r} is {dtype}; "
        "drop it, or use fl.from_table"
    )


def _is_buffer(value: Any) -> bool:
    return is_instance(value, "array", "array") or isinstance(value, memoryview)


def _matrix_of(frame: Any) -> Array:
    kinds = []
    for name, dtype in frame.dtypes.items():
        kinds.append(getattr(dtype, "numpy_dtype", dtype))
        if not isinstance(kinds[-1], np.dtype) or kind_of(kinds[-1]) not in "biufc":
            raise UnfitValue(_not_a_matrix(name, dtype))
    if not kinds:
        raise UnfitValue("the DataFrame has no columns")
    common = np.result_type(*kinds)
    if all(isinstance(dtype, np.dtype) for dtype in frame.dtypes):
        matrix = frame.to_numpy(dtype=common)
    else:
        gaps = bool(frame.isna().to_numpy().any())
        common = np.result_type(common, np.float32) if gaps else common
        matrix = frame.to_numpy(dtype=common, **({"na_value": np.nan} if gaps else {}))
    for position, kind in enumerate(kinds):
        if common.kind in "fc" and kind.kind in "iu" and (abs(matrix[:, position]) >= 2**53).any():
            raise UnfitValue(
                f"column {frame.columns[position]!r} has integers too large for {common}; "
                "pass a dict of columns"
            )
    return np.asarray(matrix)


def _check_objects(array: Array) -> Array:
    """An object array may hold text and the like, but no numbers or arrays in disguise."""
    kinds = set(map(type, array.flat))
    if any(issubclass(kind, (np.ndarray, list, tuple, dict)) for kind in kinds):
        raise UnfitValue("its rows are objects that hold several values; use fl.from_sequence")
    if not kinds <= {str, bytes, type(None)} and kinds & {str, bytes}:
        # pandas marks missing text with NaN or NA, and we mark it with None.
        array = with_none_for_gaps(array)
        kinds = set(map(type, array.flat))
    if any(issubclass(kind, (Number, np.bool_)) for kind in kinds):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise UnfitValue(
            f"it has dtype object, and holds {names}; convert it with np.array(values, float), "
            "or keep text in a field of its own"
        )
    return array
