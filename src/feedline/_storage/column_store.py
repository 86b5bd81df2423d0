"""Columns that rows can be taken from, in memory or mapped from a column store.

A store is a folder of raw buffers, and a JSON file that says what they mean. docs/formats.md
defines the format. `ColumnWriter` writes it, and `open_store` maps it.
"""

from __future__ import annotations

import importlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.lib.stride_tricks import as_strided

from feedline._core.blocks import claim_bytes
from feedline._core.cached import cached_property
from feedline._core.positions import expand_runs, offsets_of
from feedline._core.ragged import Column, trusted_ragged
from feedline._core.spec import Spec, reshaped, spec_of
from feedline._core.structure import Array, Index, leaves, map_leaves
from feedline._core.values import plain
from feedline._kernels.copying import gather, gather_columns, gather_each, take_runs
from feedline._kernels.text import decoded_spans
from feedline._storage.files import Unavailable
from feedline._storage.random_access import MappedFile, cut_out
from feedline.errors import DataError

_EXTENSION = "ml_dtypes"
FORMAT = "feedline-columns"
VERSION = 1
MANIFEST = "columns.json"

_Result = TypeVar("_Result")


class Stored(ABC):
    """A column of a source. `take` is safe on any thread, and gives memory of its own."""

    never_changes: ClassVar[bool] = False
    """True if nobody can write to its values, as a user can to an array."""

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

    def take_columns(self, rows: Index, positions: list[int]) -> Array:
        """Of a stored matrix: for each of `positions`, its values in these rows."""
        raise NotImplementedError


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

    def take_columns(self, rows: Index, positions: list[int]) -> Array:
        claim_bytes(len(rows) * len(positions) * self.array.itemsize)
        return gather_columns(self.array, rows, positions)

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
        claim_bytes(len(starts) * size * self._row_bytes)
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

    never_changes = True

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // max(1, self._per_row)

    @cached_property
    def _per_row(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

    @cached_property
    def spec(self) -> Spec:
        return Spec(self.shape, self.holds)

    def take(self, rows: Index) -> Column:
        at = rows
        if self.shape:
            at = (rows[:, None] * self._per_row + np.arange(self._per_row)).reshape(-1)
        starts, stops = gather_each([self.offsets[:-1], self.offsets[1:]], at)
        claim_bytes(int((stops - starts).sum()))
        if self.holds is str:
            values = decoded_spans(self.data, starts, stops)
        else:
            values = np.fromiter(map(bytes, cut_out(self.data, starts, stops)), object, len(at))
        if self.missing is not None:
            values[self.missing.take(at)] = None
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


def dtype_to_json(dtype: np.dtype[Any]) -> Any:
    """As in a `.npy` header, unless that would lose something."""
    if dtype.type.__module__ == _EXTENSION:
        return f"{_EXTENSION}.{dtype.name}"
    with suppress(TypeError, ValueError):
        if dtype_from_json(descr := dtype_to_descr(dtype)) == dtype:
            return descr
    if dtype.fields is None or dtype.names is None:
        raise TypeError(f"{dtype} has no stored form")
    members: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names]
    return {
        "itemsize": dtype.itemsize,
        "fields": [
            [name, dtype_to_json(kind.base), kind.shape, offset, *title]
            for name, kind, offset, *title in members
        ],
    }


def dtype_from_json(value: Any) -> np.dtype[Any]:
    if isinstance(value, dict):
        fields = value["fields"]
        layout: Any = {
            "names": [field[0] for field in fields],
            "formats": [(dtype_from_json(field[1]), tuple(field[2])) for field in fields],
            "offsets": [field[3] for field in fields],
            "titles": [field[4] if len(field) > 4 else None for field in fields],
            "itemsize": value["itemsize"],
        }
        return np.dtype(layout)  # type: ignore[no-any-return]
    if isinstance(value, str) and value.startswith(f"{_EXTENSION}."):
        return named_dtype(value.partition(".")[2])
    return descr_to_dtype(_as_descr(value))


def spec_to_json(spec: Any) -> Any:
    """Of a `Spec` or None, or of nested dicts of them."""
    if isinstance(spec, dict):
        return {name: spec_to_json(inner) for name, inner in spec.items()}
    if spec is None:
        return None
    return [spec.shape, spec.holds.__name__ if spec.holds else dtype_to_json(spec.dtype)]


def spec_from_json(saved: Any) -> Any:
    if isinstance(saved, dict):
        return {name: spec_from_json(inner) for name, inner in saved.items()}
    if saved is None:
        return None
    shape, kind = saved
    return Spec(tuple(shape), kind if kind in ("str", "bytes") else dtype_from_json(kind))


def named_dtype(name: Any) -> np.dtype[Any]:
    """As `np.dtype`, which knows names such as "bfloat16" only once ml_dtypes is imported."""
    with suppress(ImportError):
        importlib.import_module(_EXTENSION)
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def _as_descr(descr: Any) -> Any:
    """JSON has turned the tuples of a structured dtype into lists."""
    if isinstance(descr, str):
        return descr
    return [
        (name if isinstance(name, str) else tuple(name), _as_descr(kind), *map(tuple, shape))
        for name, kind, *shape in descr
    ]


@dataclass(frozen=True)
class Store:
    """Equally long columns, and what their writer noted about them."""

    columns: Any
    """An element's structure, with a `Stored` column at each leaf."""
    metadata: Any
    """The JSON values that the writer's caller added."""
    folder: Path | None = None
    """None if it is held in memory."""

    def __len__(self) -> int:
        return len(leaves(self.columns)[0])


def open_store(folder: Path) -> Store:
    """Maps a finished store. One that is unfinished, cut or of another version is a `DataError`."""
    source = _Folder(folder.absolute())
    columns = from_layout(source.manifest["layout"], lambda leaf: _Mapped(source, leaf))
    return Store(columns, source.manifest["metadata"], folder)


def from_layout(layout: dict[str, Any], column: Callable[[dict[str, Any]], Stored]) -> Any:
    if layout["kind"] == "tuple":
        return tuple(from_layout(item, column) for item in layout["items"])
    if layout["kind"] == "dict":
        return {key: from_layout(item, column) for key, item in layout["items"]}
    return column(layout)


def column_of(layout: dict[str, Any], buffer: Callable[[int], Array]) -> Stored:
    """One column, over the buffers that its layout names by number."""
    if layout["kind"] == "array":
        dtype = dtype_from_json(layout["dtype"])
        if dtype.hasobject:
            raise ValueError("a buffer cannot hold objects")
        shape = (layout["rows"], *layout["shape"])
        return InMemory(np.ndarray(shape, dtype, buffer(layout["data"])))
    offsets = buffer(layout["offsets"]).view("<i8")
    if layout["kind"] == "ragged":
        return PackedRagged(column_of(layout["values"], buffer), offsets)
    missing = buffer(layout["missing"]).view(bool)
    holds = {"str": str, "bytes": bytes}[layout["kind"]]
    return PackedText(buffer(layout["data"]), offsets, holds, missing, tuple(layout["shape"]))


class _Folder:
    """Every file is mapped at once, so the folder may be deleted while it is in use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = json.loads((path / MANIFEST).read_bytes())
            found = (self.manifest["format"], self.manifest["version"])
            if found != (FORMAT, VERSION):
                raise DataError(
                    f"{path} holds {found[0]} of version {found[1]}, and this release of Feedline "
                    f"reads {FORMAT} of version {VERSION}.\n  Upgrade Feedline, or delete it."
                )
            self.maps = {name: self._map(name, n) for name, n in self.manifest["files"].items()}
            map_leaves(len, from_layout(self.manifest["layout"], self.column))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f"The stored columns in {path} are unfinished or damaged ({error}).\n"
                "  Delete the folder, and they are written again."
            ) from error

    def __reduce__(self) -> Any:
        return _Folder, (self.path,)

    def _map(self, name: str, size: int) -> MappedFile:
        mapping = MappedFile(self.path / os.path.basename(name))
        if len(mapping.content) != size:
            raise ValueError(f"{name} has {len(mapping.content):,} bytes, not {size:,}")
        return mapping

    def column(self, layout: dict[str, Any]) -> Stored:
        return column_of(layout, self._buffer)

    def _buffer(self, number: int) -> Array:
        name, start, size = self.manifest["buffers"][number]
        return self.maps[name].content[start : start + size]

    def files_of(self, layout: dict[str, Any]) -> dict[str, MappedFile]:
        """The paths and maps of the files that hold one column."""
        numbers = [layout[key] for key in ("data", "offsets", "missing") if key in layout]
        names = {self.manifest["buffers"][number][0] for number in numbers}
        inner = self.files_of(layout["values"]) if "values" in layout else {}
        return {**inner, **{str(self.path / name): self.maps[name] for name in names}}


class _Mapped(Stored):
    """A column on disk. It pickles as a reference to its folder."""

    never_changes = True

    def __init__(self, folder: _Folder, layout: dict[str, Any]) -> None:
        self.folder, self.layout = folder, layout
        self.column, self.files = folder.column(layout), folder.files_of(layout)

    def __reduce__(self) -> Any:
        return _Mapped, (self.folder, self.layout)

    def __len__(self) -> int:
        return len(self.column)

    @cached_property
    def spec(self) -> Spec:
        return self.column.spec

    def take(self, rows: Index) -> Column:
        return self._checked(self.column.take, rows)

    def spans(self, starts: Index, size: int, stride: int) -> Array:
        return self._checked(self.column.spans, starts, size, stride)

    def take_columns(self, rows: Index, positions: list[int]) -> Array:
        return self._checked(self.column.take_columns, rows, positions)

    def _checked(self, read: Callable[..., _Result], *arguments: Any) -> _Result:
        """A file that was deleted stays whole, and one that was cut does not."""
        for path, mapping in self.files.items():
            with suppress(OSError):
                if os.stat(path).st_size < len(mapping.content):
                    raise _cut(path)
        try:
            return read(*arguments)
        finally:
            for path, mapping in self.files.items():
                if mapping.has_failed:
                    raise _cut(path)


def _cut(path: str) -> Unavailable:
    return Unavailable(f"{path} was cut while in use.\n  Build the dataset again.")
