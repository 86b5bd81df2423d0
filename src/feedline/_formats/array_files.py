"""Arrays that lie raw in files, after a header: what `read_numpy` and `read_idx` share."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO, cast

import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.positions import offsets_of
from feedline._core.ragged import Column
from feedline._core.spec import Spec
from feedline._core.structure import (
    Array,
    Index,
    Path,
    fields,
    leaves,
    map_fields,
    map_leaves,
    merge_leaves,
    render,
)
from feedline._core.values import plain
from feedline._dataset import Dataset
from feedline._formats.file_format import FileColumns, IndexedFiles
from feedline._formats.file_stream import FileStream, Piece
from feedline._formats.ranged import RangedColumns, best_source
from feedline._formats.reader_arguments import is_stream
from feedline._formats.runs import NotByRanges, cached_index, row_width
from feedline._storage.cached_reads import local_copy
from feedline._storage.column_store import InMemory, Stored, dtype_from_json, dtype_to_json
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.compression import open_unpacked, read_up_to, skip_to
from feedline._storage.files import File, Files, at_once
from feedline._storage.limits import memory_budget
from feedline._storage.progress import Advance, progress_bar
from feedline._storage.random_access import by_file, mapped
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError, PlanError

PIECE_BYTES = 4 << 20
_HEADER_BYTES = 4096


@dataclass(frozen=True)
class RawArray:
    """Where an array lies: `start` bytes into the unpacked file, or into a member of it."""

    file: File
    compression: str | None
    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    by_column: bool = False
    member: str | None = None
    member_span: tuple[int, int] | None = None
    """The start and size of a member that its archive holds uncompressed."""
    extension: str | None = None
    """How the header describes a dtype that is not NumPy's own, such as "<V2"."""

    @property
    def where(self) -> str:
        return self.file.path if self.member is None else f"{self.member} in {self.file.path}"

    @property
    def spec(self) -> Spec:
        return Spec(self.shape[1:], self.dtype)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def stop(self) -> int:
        return self.start + self.shape[0] * self.row_bytes

    def open(self) -> BinaryIO:
        return open_unpacked(
            self.file, compression=self.compression, member=self.member, declared=self.stop
        )

    def check_size(self, found: int) -> None:
        """`found` counts the header too."""
        needed, found = self.shape[0] * self.row_bytes, found - self.start
        if found == needed:
            return
        promise = f"its header promises {Spec(self.shape, self.dtype)}, or {needed:,} bytes"
        if found < needed:
            raise DataError(
                f"{self.where} is cut short: {promise}, but only {found:,} follow, which is "
                f"{max(found, 0) // max(self.row_bytes, 1):,} of {self.shape[0]:,} rows.\n"
                "  Copy or download the file again."
            )
        raise DataError(
            f"{self.where} is too long: {promise}, and {found - needed:,} more follow.\n"
            "  If several arrays were written to this file, give each a file of its own."
        )


def array_dataset(
    reader: str, files: Files, streaming: bool | None, arrays_in: Callable[[File], Any]
) -> Dataset:
    """`arrays_in(file)` gives an element's structure, with a `RawArray` at each leaf."""
    if is_stream(streaming, "raise", reader):
        first = arrays_in(files[0])
        schema = map_leaves(lambda array: array.spec, first)
        return Dataset(ArrayStream(files, schema, reader, arrays_in, schema))
    at_hand = partial(_at_hand, reader, files, arrays_in)
    by_ranges = partial(_by_ranges, reader, files, arrays_in)
    return Dataset(best_source(reader, files, streaming, by_ranges, at_hand))


def _headers(files: Files, arrays_in: Callable[[File], Any]) -> list[Any]:
    """The arrays in each file, which are alike."""

    def found(file: File) -> Any:
        arrays = arrays_in(file.holding([(0, _HEADER_BYTES)]))
        return map_leaves(lambda array: replace(array, file=file), arrays)

    contents = []
    with progress_bar("Reading headers", files.size) as advance:
        for arrays in concurrently(found, files, at_once(files, AT_ONCE)):
            contents.append(arrays)
            _check_alike(arrays, map_leaves(lambda array: array.spec, contents[0]), files[0])
            advance(leaves(arrays)[0].file.size)
    return contents


def _at_hand(reader: str, files: Files, arrays_in: Callable[[File], Any]) -> ArrayRows:
    budget = memory_budget()

    def copied(array: RawArray, advance: Advance) -> RawArray:
        nonlocal budget
        array = _mappable(array, budget, advance)
        budget -= len(array.file.content or b"")
        return array

    contents = _headers(files, arrays_in)
    with progress_bar("Fetching", files.size) as advance:
        columns = merge_leaves(
            lambda _, parts: _Joined([copied(part, advance) for part in parts]), contents
        )
    counts = [leaves(arrays)[0].shape[0] for arrays in contents]
    return ArrayRows(columns, reader, files, counts)


def _by_ranges(reader: str, files: Files, arrays_in: Callable[[File], Any]) -> RemoteArrays:
    (first,) = _headers(Files(files[:1]), arrays_in)

    def fill(writer: ColumnWriter) -> list[Any]:
        writer.declare(Spec((), bool))  # The index has no columns.
        contents = _headers(files, arrays_in)
        return [
            [leaves(arrays)[0].shape[0], {repr(p): _place_of(a) for p, a in fields(arrays)}]
            for arrays in contents
        ]

    options = reader, [(path, _place_of(array)) for path, array in fields(first)]
    rows, places = zip(*cached_index(files, "array_places1", options, fill).metadata, strict=True)
    schema = map_leaves(lambda array: array.spec, first)
    download = partial(_at_hand, reader, files, arrays_in)
    return RemoteArrays(reader, files, rows, schema=schema, download=download, places=places)


def _place_of(array: RawArray) -> tuple[int, Any]:
    """Where its first row starts in the stored file, and its dtype there."""
    start, size = array.member_span or (0, array.file.size)
    if array.by_column or (array.compression is not None and array.member_span is None):
        raise NotByRanges
    array.check_size(size)
    return start + array.start, dtype_to_json(array.dtype)


def _check_alike(arrays: Any, schema: Any, first: File) -> None:
    def typed(specs: Any) -> Any:
        return map_leaves(lambda spec: [spec, spec.holds], specs)

    found = map_leaves(lambda array: array.spec, arrays)
    if typed(found) != typed(schema):
        raise DataError(
            f"The rows of {leaves(arrays)[0].file.path} are {render(found)}, and those of "
            f"{first.path} are {render(schema)}.\n  Several files are read one after another, so "
            "their rows must be alike. For inputs and labels in separate files, read each and "
            "join them with fl.zip(inputs, labels)."
        )


def _mappable(array: RawArray, budget: int, advance: Advance) -> RawArray:
    file, span = array.file, array.member_span
    # A small member is read once, because that checks its CRC.
    if span is not None and file.is_local and span[1] > budget:
        array.check_size(span[1])
        return replace(array, start=span[0] + array.start)
    if array.compression is not None or not file.is_local:
        file = local_copy(file, array.compression, array.member, budget, advance, array.stop)
    array.check_size(file.size)
    return replace(array, file=file)


class _OfArrays(IndexedFiles):
    """What the sources of local and of remote arrays have in common."""

    @property
    def identity(self) -> Hashable:
        # One `.npz` may hold an array for each part.
        return super().identity, tuple(dict(fields(self.spec)))

    def chunks(self, size: int) -> Chunks:
        width = row_width(self.spec)
        return Chunks.joined([Chunks.even(rows, width, size) for rows in self.rows_per_file])


@dataclass(frozen=True, eq=False, repr=False)
class ArrayRows(_OfArrays, FileColumns):  # type: ignore[override]
    """The indexed source of raw arrays."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteArrays(_OfArrays, RangedColumns):
    """Reads rows of raw arrays by ranges."""

    places: Sequence[dict[str, Any]]
    """For each file and field, what `_place_of` gave."""

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        def column(path: Path, spec: Spec) -> Array:
            first, stored = self.places[number][repr(path)]
            dtype, shape = dtype_from_json(stored), cast(tuple[int, ...], spec.shape)
            width = math.prod(shape) * dtype.itemsize
            span = first + start * width, first + stop * width
            (content,) = self.files[number].read_ranges([span])
            return plain(np.ndarray((stop - start, *shape), dtype, content).copy())

        return Columns(map_fields(column, self.schema), stop - start)


@dataclass(eq=False)
class _Joined(Stored):
    """The rows of several arrays, one after another."""

    parts: Sequence[RawArray]

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> Index:
        return offsets_of(np.array([part.shape[0] for part in self.parts], np.int64))

    @cached_property
    def spec(self) -> Spec:
        return self.parts[0].spec

    def _read(self, number: int, read: Callable[[InMemory], Any]) -> Any:
        part = self.parts[number]
        with mapped(part.file) as content:
            order: Any = "F" if part.by_column else "C"
            array = np.ndarray(part.shape, part.dtype, content, part.start, order=order)
            return read(InMemory(array))

    def take(self, rows: Index) -> Column:
        if len(self.parts) == 1:
            return np.asarray(self._read(0, lambda column: column.take(rows)))
        out = np.empty((len(rows), *self.parts[0].shape[1:]), self.spec.dtype)
        for number, chosen in by_file(np.searchsorted(self._starts, rows, "right") - 1):
            within = rows[chosen] - self._starts[number]
            out[chosen] = self._read(number, lambda column: column.take(within))  # noqa: B023
        return out

    def spans(self, starts: Index, size: int, stride: int) -> Array:
        if len(self.parts) > 1:
            return super().spans(starts, size, stride)
        return np.asarray(self._read(0, lambda column: column.spans(starts, size, stride)))


@dataclass(frozen=True, eq=False, repr=False)
class ArrayStream(FileStream):
    """The stream of raw arrays. A token is the number of a row in its file."""

    reader: str
    arrays_in: Callable[[File], Any]
    all_fields: Any
    """The schema before it was narrowed."""

    @property
    def name(self) -> str:
        return self.reader

    def read_file(self, file: File, token: Any) -> Iterator[Piece]:
        arrays = self.arrays_in(file)
        _check_alike(arrays, self.all_fields, self.files[0])
        if isinstance(arrays, dict):
            arrays = {key: arrays[key] for key in self.schema}
        first, count = token or 0, leaves(arrays)[0].shape[0]
        step = max(1, PIECE_BYTES // max(8, sum(a.row_bytes for a in leaves(arrays))))
        with ExitStack() as stack:
            readers = map_leaves(
                lambda a: _RowReader(a, stack.enter_context(a.open()), first), arrays
            )
            for row in range(first, count, step):
                size = min(step, count - row)
                yield Piece(map_leaves(lambda reader: reader.next(size), readers), row)  # noqa: B023
            for reader in leaves(readers):
                reader.check_end()


class _RowReader:
    """Reads the rows of one array in order, from `row` on."""

    def __init__(self, array: RawArray, stream: BinaryIO, row: int) -> None:
        if array.by_column:
            raise PlanError(
                f"{array.where} is in Fortran order, so its rows cannot be read one after "
                "another.\n  Use streaming=False."
            )
        if array.compression is None:
            array.check_size(array.file.size)
        self.array, self.stream = array, stream
        skip_to(stream, array.start + row * array.row_bytes)

    def next(self, count: int) -> Array:
        array = self.array
        content = read_up_to(self.stream, count * array.row_bytes)
        if len(content) < count * array.row_bytes:
            array.check_size(self.stream.tell())
        return plain(np.ndarray((count, *array.shape[1:]), array.dtype, content).copy())

    def check_end(self) -> None:
        """Reading to the end also checks the CRC of compressed data."""
        while self.stream.read(PIECE_BYTES):
            pass
        self.array.check_size(self.stream.tell())
