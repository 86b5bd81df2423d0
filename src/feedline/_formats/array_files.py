"""`read_numpy` and `read_idx`: arrays that lie raw in files, after a header."""

from __future__ import annotations

import io
import math
import re
import struct
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, read_array_header_2_0

from feedline._core.blocks import Block, Columns
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.origin import here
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
from feedline._formats.file_stream import FileColumns, FileStream, IndexedFiles, Piece, row_width
from feedline._formats.ranged import NotByRanges, RangedColumns, best_source
from feedline._formats.reader_arguments import checked_columns, is_stream
from feedline._storage.cached_reads import cached_columns, local_copy
from feedline._storage.column_store import (
    InMemory,
    Stored,
    dtype_from_json,
    dtype_to_json,
    named_dtype,
)
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.compression import compression_of, open_unpacked, read_up_to, skip_to
from feedline._storage.file_names import is_litter
from feedline._storage.files import File, Files, at_once, broken_file, listed, other_format
from feedline._storage.limits import memory_budget
from feedline._storage.paths import Paths, resolve_paths
from feedline._storage.progress import Advance, progress_bar
from feedline._storage.random_access import by_file, mapped
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError, PlanError

PIECE_BYTES = 4 << 20
_HEADER_BYTES = 4096
_LONGEST_HEADER = 1 << 18
# Real raw bytes have no byte order. Two of these descriptions fit only one type each.
_EXTENSION = re.compile(rb"'descr': '(<V\d+|<f1)'")
_EXTENSIONS = {"<V2": "bfloat16", "<f1": "float8_e5m2"}
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 31


def read_numpy(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    raw_dtype: Any = None,
    streaming: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of `.npy` files, which are memory-mapped; or a dict per row of `.npz` files.

    `columns` names the arrays to take from an `.npz`, which must be equally long. Several files
    are read one after another. `streaming=True` reads them in order, with no copy in the cache
    folder. `storage_options` go to fsspec. Arrays of Python objects are refused: loading them
    could run code. `raw_dtype` names a type that NumPy saved as raw bytes, such as "int4".

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/data.npz", x=[1, 2], y=[3, 4], names=["a"])
    ...     fl.read_numpy(folder, columns=["x", "y"]).to_numpy()
    {'x': array([1, 2]), 'y': array([3, 4])}
    """
    step = here("read_numpy")
    names = checked_columns(columns, "read_numpy")
    files = resolve_paths(paths, step, kind="numpy", storage_options=storage_options)
    return _dataset_of("read_numpy", files, streaming, partial(_arrays_in, names, raw_dtype, step))


def read_idx(
    paths: Paths,
    *,
    streaming: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of IDX files, plain or compressed, in the dtype that they were written in.

    Images and labels lie in separate files: `fl.zip(fl.read_idx(images), fl.read_idx(labels))`.
    Several files are read one after another. `streaming=True` reads them in order, with no copy
    in the cache folder. `storage_options` go to fsspec.
    """
    files = resolve_paths(paths, here("read_idx"), kind="idx", storage_options=storage_options)
    return _dataset_of("read_idx", files, streaming, _array_in)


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

    def read(self, method: Callable[..., Any], *arguments: Any) -> Array:
        """What a method of `InMemory` gives for it, once it is local and unpacked."""
        with mapped(self.file) as content:
            order: Any = "F" if self.by_column else "C"
            array = np.ndarray(self.shape, self.dtype, content, self.start, order=order)
            return np.asarray(method(InMemory(array), *arguments))

    def pieces(self, first: int, step: int) -> Generator[Array, None, None]:
        """Its rows in order, from row `first` on and `step` at a time."""
        if self.by_column:
            raise PlanError(
                f"{self.where} is in Fortran order, so its rows cannot be read one after "
                "another.\n  Use streaming=False."
            )
        if self.compression is None:
            self.check_size(self.file.size)
        with open_unpacked(
            self.file, compression=self.compression, member=self.member, declared=self.stop
        ) as stream:
            skip_to(stream, self.start + first * self.row_bytes)
            for row in range(first, self.shape[0], step):
                count = min(step, self.shape[0] - row)
                content = read_up_to(stream, count * self.row_bytes)
                if len(content) < count * self.row_bytes:
                    self.check_size(stream.tell())
                yield plain(np.ndarray((count, *self.shape[1:]), self.dtype, content).copy())
            while stream.read(PIECE_BYTES):  # Reading to the end also checks a CRC.
                pass
            self.check_size(stream.tell())

    def check_size(self, found: int) -> None:
        """`found` counts the header too."""
        needed, found = self.shape[0] * self.row_bytes, found - self.start
        if found == needed:
            return
        promise = f"its header promises {Spec(self.shape, self.dtype)}, or {needed:,} bytes"
        if found < needed:
            raise broken_file(
                f"{self.where} is cut short: {promise}, but only {found:,} follow, which is "
                f"{max(found, 0) // max(self.row_bytes, 1):,} of {self.shape[0]:,} rows"
            )
        raise DataError(
            f"{self.where} is too long: {promise}, and {found - needed:,} more follow.\n"
            "  If several arrays were written to this file, give each a file of its own."
        )


def _arrays_in(names: tuple[str, ...] | None, raw_dtype: Any, step: str, file: File) -> Any:
    """The array of a `.npy` file, or a dict of those in an `.npz`."""
    compression = compression_of(file)
    if compression != "zip":
        if names is not None:
            raise PlanError(f"{step} got columns=, but {file.path} is not an .npz of several.")
        return _typed(_with_rows(read_header(file, compression, None)), raw_dtype, step)
    found = arrays_in_archive(file)
    shapes = listed([f"{name} {array.shape}" for name, array in found.items()], 20)
    for name in names or ():
        if name not in found:
            raise PlanError(f"{step} found no array {name!r} in {file.path}, which has {shapes}.")
    chosen = {name: found[name] for name in names or found}
    if len({array.shape[:1] for array in chosen.values()}) > 1:
        raise PlanError(
            f"{step} needs equally long arrays, and {file.path} has {shapes}.\n"
            f"  Choose some, as in columns={equally_long(chosen)[0]!r}."
        )
    return {name: _typed(_with_rows(array), raw_dtype, step) for name, array in chosen.items()}


def equally_long(arrays: Mapping[str, RawArray]) -> list[list[str]]:
    """The names of the arrays that have rows, grouped by length, the longest first."""
    lengths = sorted({array.shape[:1] for array in arrays.values()} - {()}, reverse=True)
    return [[name for name, a in arrays.items() if a.shape[:1] == length] for length in lengths]


def arrays_in_archive(file: File) -> dict[str, RawArray]:
    import zipfile

    found = {}
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            for info in archive.infolist():
                if not info.filename.endswith(".npy") or is_litter(info.filename):
                    continue
                array = read_header(file, "zip", info.filename)
                if info.compress_type == zipfile.ZIP_STORED:
                    # The local header's name and extra field may differ from the directory's.
                    stream.seek(info.header_offset + 26)
                    start = info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                    array = replace(array, member_span=(start, info.compress_size))
                found[info.filename.removesuffix(".npy")] = array
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise broken_file(
            f"{file.path} is cut short or damaged: its {file.size:,} bytes are not a whole zip "
            f"archive ({error})"
        ) from None
    if not found:
        raise DataError(f"{file.path} is a zip archive with no .npy file in it.")
    return found


def _with_rows(array: RawArray) -> RawArray:
    if array.dtype.hasobject:
        raise DataError(
            f"{array.where} holds pickled Python objects, and loading those could run code.\n"
            "  If you trust it: fl.from_sequence(np.load(path, allow_pickle=True))."
        )
    if not array.shape:
        raise DataError(f"{array.where} holds a single value, with no rows.")
    return array


def _typed(array: RawArray, raw_dtype: Any, step: str) -> RawArray:
    """With the dtype that `np.save` left out of the header, as it does for those of ml_dtypes."""
    if array.dtype.kind != "V" or array.dtype.names:
        return array
    if raw_dtype is None and array.extension is None:
        return array
    wanted = _EXTENSIONS.get(array.extension or "") if raw_dtype is None else raw_dtype
    with suppress(TypeError, ValueError):
        dtype = named_dtype(wanted)
        if wanted is not None and dtype.itemsize == array.dtype.itemsize and not dtype.hasobject:
            return replace(array, dtype=dtype)
    raise PlanError(
        f"{step} cannot read the values of {array.where}{f' as {wanted}' * (wanted is not None)}: "
        f"NumPy saved them as {array.dtype.itemsize} raw byte(s) each, without their type.\n"
        '  Name it, as in raw_dtype="float8_e4m3fn", which needs the package ml_dtypes. '
        f'raw_dtype="V{array.dtype.itemsize}" gives the bytes.'
    )


def read_header(file: File, compression: str | None, member: str | None) -> RawArray:
    where = file.path if member is None else f"{member} in {file.path}"
    with open_unpacked(file, compression=compression, member=member) as stream:
        magic = stream.read(8)
        if not magic.startswith(MAGIC_PREFIX):
            raise other_format(where, "a NumPy file", magic, f", not {MAGIC_PREFIX!r}")
        try:
            shape, by_column, dtype, extension = _parsed(stream, magic)
        except DataError:
            raise
        except Exception as error:  # NumPy lets its tokenizer's errors through.
            raise DataError(f"The header of {where} is cut short or damaged: {error}.") from None
        by_column = by_column and sum(size > 1 for size in shape) > 1
        return RawArray(
            file, compression, stream.tell(), dtype, shape, by_column, member, extension=extension
        )


def _parsed(stream: BinaryIO, magic: bytes) -> tuple[Any, ...]:
    version = tuple(magic[6:])
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its version is {version}")
    size = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    if size > _LONGEST_HEADER or len(text := stream.read(size)) < size:
        raise ValueError(f"it claims to have {size:,} bytes")
    if version == (3, 0):  # As 2.0, but in UTF-8, and NumPy has no public reader of it.
        text = text.decode().encode("ascii", "backslashreplace")
    if extension := _EXTENSION.search(text):
        text = text.replace(b"'<f1'", b"'|V1'")
    framed = io.BytesIO(struct.pack("<I", len(text)) + text)
    shape, by_column, dtype = read_array_header_2_0(framed, max_header_size=len(text))
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return shape, by_column, dtype, extension and extension[1].decode()


def is_idx(head: bytes) -> bool:
    return (
        len(head) >= 4
        and head[:2] == b"\0\0"
        and head[2] in _IDX_DTYPES
        and 0 < head[3] <= _MOST_AXES
    )


def _array_in(file: File) -> RawArray:
    """That of an IDX file."""
    compression = compression_of(file)
    with open_unpacked(file, compression=compression) as stream:
        head = stream.read(4 + 4 * _MOST_AXES)
    if not is_idx(head):
        needed = ", where two zero bytes, a type and a number of axes are needed"
        raise other_format(file.path, "an IDX file", head, needed)
    if len(head) < (start := 4 + 4 * head[3]):
        raise broken_file(
            f"{file.path} is cut short: its header needs {start} bytes, and it has {len(head)}"
        )
    shape = struct.unpack_from(f">{head[3]}I", head, 4)
    return RawArray(file, compression, start, np.dtype(_IDX_DTYPES[head[2]]), shape)


def _dataset_of(
    reader: str, files: Files, streaming: bool | None, arrays_in: Callable[[File], Any]
) -> Dataset:
    """`arrays_in(file)` gives an element's structure, with a `RawArray` at each leaf."""
    if is_stream(streaming, "raise", reader):
        schema = _specs(arrays_in(files[0]))
        return Dataset(ArrayStream(files, schema, reader, arrays_in, schema))
    at_hand = partial(_at_hand, reader, files, arrays_in)
    by_ranges = partial(_by_ranges, reader, files, arrays_in)
    return Dataset(best_source(reader, files, streaming, by_ranges, at_hand))


def _specs(arrays: Any) -> Any:
    return map_leaves(lambda array: array.spec, arrays)


def _headers(files: Files, arrays_in: Callable[[File], Any]) -> list[Any]:
    """The arrays in each file, which are alike."""

    def found(file: File) -> Any:
        arrays = arrays_in(file.holding([(0, _HEADER_BYTES)]))
        return map_leaves(lambda array: replace(array, file=file), arrays)

    contents = []
    with progress_bar("Reading headers", files.size) as advance:
        for arrays in concurrently(found, files, at_once(files, AT_ONCE)):
            contents.append(arrays)
            _check_alike(arrays, _specs(contents[0]), files[0])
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
        contents = _headers(files, arrays_in)
        return [
            [leaves(arrays)[0].shape[0], {repr(p): _place_of(a) for p, a in fields(arrays)}]
            for arrays in contents
        ]

    options = reader, [(path, _place_of(array)) for path, array in fields(first)]
    index = cached_columns(files, "array_places1", options, fill, keep=True)
    rows, places = zip(*index.metadata, strict=True)
    download = partial(_at_hand, reader, files, arrays_in)
    return RemoteArrays(reader, files, rows, schema=_specs(first), download=download, places=places)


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

    found = _specs(arrays)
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

    def take(self, rows: Index) -> Column:
        if len(self.parts) == 1:
            return self.parts[0].read(InMemory.take, rows)
        out = np.empty((len(rows), *self.parts[0].shape[1:]), self.spec.dtype)
        for number, chosen in by_file(np.searchsorted(self._starts, rows, "right") - 1):
            within = rows[chosen] - self._starts[number]
            out[chosen] = self.parts[number].read(InMemory.take, within)
        return out

    def spans(self, starts: Index, size: int, stride: int) -> Array:
        if len(self.parts) > 1:
            return super().spans(starts, size, stride)
        return self.parts[0].read(InMemory.spans, starts, size, stride)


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
            pieces = map_leaves(
                lambda a: stack.enter_context(closing(a.pieces(first, step))), arrays
            )
            for row in range(first, count, step):
                yield Piece(map_leaves(next, pieces), row)
            map_leaves(list, pieces)  # Each checks its end.
