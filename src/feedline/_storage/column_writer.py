"""Writes a column store a block at a time: in memory while it is small, else to a folder."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Sequence
from itertools import repeat
from math import inf, prod
from operator import is_
from pathlib import Path
from typing import Any

import numpy as np

from feedline._core.positions import offsets_of, sizes_of
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._core.structure import (
    Array,
    StructureMismatch,
    field_name,
    leaves,
    map_leaves,
    merge_leaves,
)
from feedline._core.structure import Path as FieldPath
from feedline._core.values import plain
from feedline._kernels.copying import stack_columns
from feedline._kernels.memory import allocate
from feedline._storage.column_store import (
    FORMAT,
    MANIFEST,
    VERSION,
    PackedRagged,
    PackedText,
    Store,
    column_of,
    dtype_to_json,
    from_layout,
    open_store,
)
from feedline.errors import DataError

_HELD_ONCE_ON_DISK = 16 << 20
_OWN_FILE_FROM = 16 << 20  # Smaller buffers share a file, so a wide table needs few maps.
_WRITTEN_AT_ONCE = 64 << 10  # On disk, an array of this size is not collected with others first.
_ALIGNMENT = 64
_SHARED = "shared.bin"


class SideBySide:
    """Flat columns of one dtype that stand for their matrix, which is made where it is stored."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self.columns, self.dtype = columns, columns[0].dtype
        self.shape = (len(columns[0]), len(columns))
        self.nbytes = columns[0].nbytes * len(columns)

    def __len__(self) -> int:
        return self.shape[0]


def _bytes_of(rows: Array | SideBySide) -> Array:
    if isinstance(rows, SideBySide):
        stack_columns(rows.columns, matrix := allocate(rows.shape, rows.dtype))
        rows = matrix
    return np.ascontiguousarray(rows).reshape(-1).view(np.uint8)


class _Buffer:
    """The bytes of one buffer that are still in memory: in reserved room, or in a bytearray."""

    def __init__(self) -> None:
        self.written = 0
        """How many are in its file."""
        self.clear()

    def clear(self, room: Array | None = None) -> None:
        self.size = 0
        self.memory: Any = bytearray() if room is None else room

    def outgrows_room(self, count: int) -> bool:
        return isinstance(self.memory, np.ndarray) and self.size + count > len(self.memory)

    def add(self, rows: Array | SideBySide) -> None:
        if self.outgrows_room(rows.nbytes):
            self.memory = bytearray(self.content().data)
        if isinstance(self.memory, bytearray):
            self.memory += _bytes_of(rows).data
        else:
            room = np.ndarray(rows.shape, rows.dtype, self.memory, self.size)
            if isinstance(rows, SideBySide):
                stack_columns(rows.columns, room)
            else:
                room[...] = rows
        self.size += rows.nbytes

    def content(self) -> Array:
        return np.frombuffer(self.memory, np.uint8)[: self.size]


class ColumnWriter:
    """Collects blocks of rows. With no `folder` they stay in memory.

    Once it holds more than `memory` bytes it calls `folder()`, which must give an empty folder,
    and from then on holds little. It keeps no file open.
    """

    def __init__(self, folder: Callable[[], Path] | None = None, memory: int = -1) -> None:
        self._new_folder, self._memory = folder, inf if folder is None else memory
        self._folder: Path | None = None
        self._buffers: list[_Buffer] = []
        self.clear()

    def clear(self) -> None:
        """Forgets every row and type, for a reader that must start again."""
        for number in range(len(self._buffers) if self._folder else 0):
            self._path(number).unlink(missing_ok=True)
        self._buffers = []
        self._layout: Any = None
        self._held = self.rows = self._expected_rows = 0

    def declare(self, specs: Any) -> None:
        """Fixes the fields from their specs, for data that may have no rows or only None."""
        self.append(map_leaves(empty_column, specs))

    def expect(self, rows: int) -> None:
        """Makes room for so many rows, after `declare` and before the first. It may be a guess.

        One large allocation is quicker to fill than many that grow. What is far too large for
        memory goes to the folder with its first block.
        """
        self._expected_rows = rows
        columns = [column for column in leaves(self._layout) if isinstance(column, _ArrayColumn)]
        sizes = [-(-rows * column.row_bytes // _ALIGNMENT) * _ALIGNMENT for column in columns]
        if self._folder or sum(sizes) > 2 * self._memory:
            self._memory = 0  # The first block then shows how much the text takes.
            return
        room = np.empty(sum(sizes), np.uint8)
        for column, size in zip(columns, sizes, strict=True):
            self._buffers[column.data].clear(room[:size])
            room = room[size:]

    @property
    def expected_bytes(self) -> int:
        """About how large the store will be, for `folder()` to make room."""
        return self._held * max(self._expected_rows, self.rows) // self.rows if self.rows else 0

    def append(self, data: Any) -> None:
        """Copies a block: an element's structure with equally long columns at its leaves.

        A column is an array, an object array of str, bytes and None, a `PackedText`, or a `Ragged`
        or `PackedRagged` of those; or, once declared, `SideBySide`. Each block has the fields,
        dtypes and shapes of the first.
        """
        if self._layout is None:
            self._layout = map_leaves(self._new_column, data)
        counts = set[int]()

        def add(path: FieldPath, pair: list[Any]) -> None:
            counts.add(len(pair[1]))
            pair[0].add(pair[1], field_name(path))

        try:
            merge_leaves(add, [self._layout, data])
        except StructureMismatch:
            raise DataError(f"The fields change after row {self.rows:,}.") from None
        assert len(counts) == 1, "the columns of a block differ in length"
        self.rows += counts.pop()
        if self._held > (_HELD_ONCE_ON_DISK if self._folder else self._memory):
            self._spill()
        elif self._held > _HELD_ONCE_ON_DISK and self.expected_bytes > 2 * self._memory:
            self._spill()  # Enough rows have shown what `expect` could not: the size of the text.

    def finish(self, metadata: Any = None) -> Store:
        """The finished store. `metadata` comes back as JSON would give it, in memory too.

        It has no columns if none were declared or appended.
        """
        layout, metadata = json.loads(json.dumps([_described(self._layout or ()), metadata]))
        self._layout = None  # Its columns point back here, which would keep the buffers alive.
        if self._folder is None and self._held <= self._memory:
            buffers = [buffer.content() for buffer in self._buffers]
            columns = from_layout(layout, lambda leaf: column_of(leaf, buffers.__getitem__))
            return Store(columns, metadata)
        folder = self._spill()
        places = self._share_small_buffers(folder)
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "layout": layout,
            "buffers": places,
            "files": {name: (folder / name).stat().st_size for name, _, _ in places},
            "metadata": metadata,
        }
        (folder / MANIFEST).write_text(json.dumps(manifest))
        return open_store(folder)

    def _new_column(self, column: Any) -> _Column:
        if isinstance(column, (Ragged, PackedRagged)):
            return _RaggedColumn(self, self._new_column(column.values))
        if isinstance(column, PackedText):
            return _TextColumn(self, column.shape)
        column = _as_array(column)
        if column.dtype == object:
            return _TextColumn(self, column.shape[1:])
        return _ArrayColumn(self, column.dtype, column.shape[1:])

    def new_buffer(self) -> int:
        self._buffers.append(_Buffer())
        return len(self._buffers) - 1

    def write(self, number: int, rows: Array | SideBySide) -> None:
        if not rows.nbytes:
            return
        buffer = self._buffers[number]
        # What outgrows its room is copied, and so is held twice for a moment.
        if buffer.outgrows_room(rows.nbytes) and 2 * self._held > self._memory:
            self._spill()
        if self._folder and rows.nbytes >= _WRITTEN_AT_ONCE and not buffer.size:
            self._add_to_file(number, _bytes_of(rows))
        else:
            buffer.add(rows)
            self._held += rows.nbytes

    def _path(self, number: int) -> Path:
        assert self._folder is not None
        return self._folder / f"{number}.bin"

    def _spill(self) -> Path:
        assert self._new_folder is not None
        self._folder = self._folder or self._new_folder()
        for number, buffer in enumerate(self._buffers):
            if buffer.size:
                self._add_to_file(number, buffer.content())
            buffer.clear()
        self._held = 0
        return self._folder

    def _add_to_file(self, number: int, content: Array) -> None:
        with open(self._path(number), "ab") as stream:
            self._buffers[number].written += stream.write(content.data)

    def _share_small_buffers(self, folder: Path) -> list[tuple[str, int, int]]:
        places = []
        with open(folder / _SHARED, "wb") as shared:
            for number, buffer in enumerate(self._buffers):
                path, size = self._path(number), buffer.written
                if size >= _OWN_FILE_FROM:
                    places.append((path.name, 0, size))
                    continue
                shared.write(bytes(-shared.tell() % _ALIGNMENT))
                places.append((_SHARED, shared.tell(), size))
                if size:
                    with open(path, "rb") as stream:
                        shutil.copyfileobj(stream, shared)
                    path.unlink()
        return places


def empty_column(spec: Spec) -> Any:
    """A column of no rows that `ColumnWriter.append` takes."""
    if spec.shape[:1] == (None,):
        inner = empty_column(Spec(spec.shape[1:], spec.holds or spec.dtype))
        return PackedRagged(inner, np.zeros(1, np.int64))
    shape: Any = spec.shape
    if spec.holds is None:
        return np.empty((0, *shape), spec.dtype)
    return PackedText(np.empty(0, np.uint8), np.zeros(1, np.int64), spec.holds, None, shape)


def _as_array(column: Any) -> Array:
    return plain(np.asarray(getattr(column, "array", column)))


def _described(tree: Any) -> dict[str, Any]:
    if isinstance(tree, tuple):
        return {"kind": "tuple", "items": [_described(item) for item in tree]}
    if isinstance(tree, dict):
        return {"kind": "dict", "items": [[key, _described(item)] for key, item in tree.items()]}
    layout: dict[str, Any] = tree.layout()
    return layout


def _unlike(name: str, before: object, now: object) -> DataError:
    return DataError(f"Cannot store {name}: it was {before}, and is now {now}.")


def _kind_of(column: Any) -> object:
    if isinstance(column, (Ragged, PackedRagged)):
        return "variable in length"
    return column.spec if isinstance(column, PackedText) else Spec(column.shape[1:], column.dtype)


class _ArrayColumn:
    """Writes rows of one dtype and shape to one buffer."""

    def __init__(self, writer: ColumnWriter, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.writer, self.dtype, self.shape = writer, dtype, shape
        self.data, self.rows = writer.new_buffer(), 0
        self.row_bytes = dtype.itemsize * prod(shape)

    def add(self, column: Any, name: str) -> None:
        if not isinstance(column, (Ragged, PackedRagged, PackedText, SideBySide)):
            column = _as_array(column)
        is_dense = isinstance(column, (np.ndarray, SideBySide))
        if not is_dense or (column.dtype, column.shape[1:]) != (self.dtype, self.shape):
            raise _unlike(name, Spec(self.shape, self.dtype), _kind_of(column))
        self.writer.write(self.data, column)
        self.rows += len(column)

    def layout(self) -> dict[str, Any]:
        described = {"dtype": dtype_to_json(self.dtype), "shape": self.shape, "rows": self.rows}
        return {"kind": "array", **described, "data": self.data}


class _Offsets:
    """Writes where each value ends, counting on from block to block."""

    def __init__(self, writer: ColumnWriter) -> None:
        self.writer, self.number, self.end = writer, writer.new_buffer(), 0
        writer.write(self.number, np.zeros(1, "<i8"))

    def add(self, offsets: Array) -> None:
        self.writer.write(self.number, offsets[1:].astype("<i8") + (self.end - int(offsets[0])))
        self.end += int(offsets[-1]) - int(offsets[0])


class _TextColumn:
    """Writes str or bytes values: their bytes, their offsets, and which are None."""

    def __init__(self, writer: ColumnWriter, shape: tuple[int, ...]) -> None:
        self.writer, self.shape, self.offsets = writer, shape, _Offsets(writer)
        self.data, self.missing = writer.new_buffer(), writer.new_buffer()
        self.holds: type | None = None

    def add(self, column: Any, name: str) -> None:
        was = Spec(self.shape, self.holds or str)
        if isinstance(column, (Ragged, PackedRagged)):
            raise _unlike(name, was, _kind_of(column))
        if isinstance(column, PackedText):
            text, holds = column, column.holds
        else:
            text, holds = self._packed(_as_array(column), name)
        if text.shape != self.shape or (holds and self.holds and holds is not self.holds):
            raise _unlike(name, was, text.spec)
        self.holds = self.holds or holds
        count = len(text.offsets) - 1
        self.writer.write(self.data, text.data[text.offsets[0] : text.offsets[-1]])
        self.writer.write(
            self.missing, np.zeros(count, bool) if text.missing is None else text.missing
        )
        self.offsets.add(text.offsets)

    def _packed(self, array: Array, name: str) -> tuple[PackedText, Any]:
        values = array.reshape(-1).tolist()
        kinds = {str if kind is np.str_ else kind for kind in set(map(type, values))}
        kinds.discard(type(None))
        if array.dtype != object or kinds not in (set(), {str}, {bytes}):
            found = " and ".join(sorted(kind.__name__ for kind in kinds)) or array.dtype
            raise DataError(
                f"Cannot store {name}: it holds {found}, where either str or bytes is needed."
            )
        holds = kinds.pop() if kinds else None
        missing = np.fromiter(map(is_, values, repeat(None)), bool, len(values))
        if missing.any():
            values = [(holds or bytes)() if value is None else value for value in values]
        if holds is str:
            values = list(map(str.encode, values, repeat("utf-8"), repeat("surrogatepass")))
        data, offsets = np.frombuffer(b"".join(values), np.uint8), offsets_of(sizes_of(values))
        return PackedText(data, offsets, holds or str, missing, array.shape[1:]), holds

    def layout(self) -> dict[str, Any]:
        buffers = {"data": self.data, "offsets": self.offsets.number, "missing": self.missing}
        return {"kind": (self.holds or str).__name__, "shape": self.shape, **buffers}


class _RaggedColumn:
    """Writes rows of variable length: their values as another column, and their offsets."""

    def __init__(self, writer: ColumnWriter, values: _Column) -> None:
        self.offsets, self.values = _Offsets(writer), values

    def add(self, column: Any, name: str) -> None:
        if not isinstance(column, (Ragged, PackedRagged)):
            raise _unlike(name, "variable in length", _kind_of(column))
        assert (column.offsets[0], column.offsets[-1]) == (0, len(column.values))
        self.values.add(column.values, name)
        self.offsets.add(column.offsets)

    def layout(self) -> dict[str, Any]:
        return {"kind": "ragged", "offsets": self.offsets.number, "values": self.values.layout()}


_Column = _ArrayColumn | _TextColumn | _RaggedColumn
