"""One Parquet file, read a few MB at a time. Whatever pyarrow refuses is a `DataError`.

Of a remote file, only the footer and the columns that are read are fetched.
"""

from __future__ import annotations

import mmap
import os
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from functools import cache, partial
from itertools import accumulate
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline._core.cached import cached_property
from feedline._core.structure import Index, fields
from feedline._formats.arrow import coded_text, layouts
from feedline._formats.arrow.convert import types_text
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable, ArrowType
from feedline._formats.arrow.schema import named_range, spec_of_column
from feedline._formats.file_stream import BYTES_PER_OBJECT
from feedline._runtime.limits import usable_cores
from feedline._storage.files import File
from feedline._storage.limits import memory_budget
from feedline._storage.ranges import LARGEST_BLOCK, Range, bytes_ahead, held_from, is_concurrent
from feedline._storage.tasks import AT_ONCE, concurrently, on_new_thread
from feedline.errors import DataError

T = TypeVar("T")

_MAGIC = b"PAR1"
_END = 8  # The footer's length, and the magic.
_SMALLEST_TAIL, _LARGEST_TAIL = 4 << 10, 256 << 10
_BATCH_BYTES = 4 << 20
_BYTES_PER_COLUMN = 16 << 10  # Each column of a batch costs time, so a wide one must be larger.
_BYTES_PER_TASK = 16 << 10
_MOST_ROWS = 65_536
_MOST_CODED_BYTES, _PAGE_HEADER_BYTES = 64 << 20, 64 << 10
_FAILURES = (pa.ArrowException, OSError, UnicodeDecodeError)
_SECONDS_IN_NANOSECONDS = np.iinfo(np.int64).max // 10**9


@contextmanager
def opened(file: File, int96_unit: str = "ns", footer: bytes = b"") -> Iterator[ParquetFile]:
    with _stream_of(file) as stream:
        yield ParquetFile(file, stream, int96_unit, footer or footer_of(file))


@contextmanager
def _stream_of(file: File) -> Iterator[object]:
    with ExitStack() as held:
        stream: Any = held.enter_context(file.open())
        if file.is_local:  # pyarrow reads its own files without the interpreter's lock.
            stream = held.enter_context(pa.OSFile(file.location))
        yield _Views(file, stream) if file.held else stream
        file.check_unchanged()


class _Views:
    """A stream that lets pyarrow use what has been fetched without a copy."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self.file, self.closed = file, False
        self.read, self.seek, self.tell = stream.read, stream.seek, stream.tell

    def read_buffer(self, size: int) -> bytes | memoryview:
        view = held_from(self.file.held, self.tell())[:size]
        if len(view) < size:
            return self.read(size)
        self.seek(size, os.SEEK_CUR)
        return view


def footer_of(file: File) -> bytes:
    """With the bytes after it. Empty if it is local or unsound: pyarrow then reads it."""
    if file.is_local:
        return b""
    start = max(0, file.size - min(max(file.size // 256, _SMALLEST_TAIL), _LARGEST_TAIL))
    (tail,) = file.read_ranges([(start, file.size)])
    size = int.from_bytes(tail[-_END : -len(_MAGIC)], "little") + _END
    if not tail.endswith(_MAGIC) or size > file.size:
        return b""
    return (file.read_ranges([(file.size - size, start)])[0] + tail)[-size:]


class ParquetFile:
    """An open file: what its footer says, and its row groups as Arrow batches."""

    def __init__(self, file: File, stream: Any, int96_unit: str, footer: bytes = b"") -> None:
        self.file, self._stream, self._int96_unit = file, stream, int96_unit
        self._readers: dict[tuple[Any, ...], Any] = {}
        self._nulls: dict[str, bool | None] = {}
        try:
            known = pq.read_metadata(pa.BufferReader(_MAGIC + footer)) if footer else None
            reader = pq.ParquetFile(stream, metadata=known, coerce_int96_timestamp_unit=int96_unit)
            stored, self.metadata = reader.schema_arrow, reader.metadata
            stated = [field.with_type(layouts.stated_type(field)) for field in stored]
            self.schema = pa.schema(stated, stored.metadata)
            self.names: list[str] = self.schema.names
            self.groups = [self.metadata.row_group(i) for i in range(self.metadata.num_row_groups)]
        except _FAILURES as error:
            raise self._not_readable(error) from None
        self.starts = [0, *accumulate(group.num_rows for group in self.groups)]
        # Some writers leave the total at 0.
        if self.metadata.num_rows not in (0, self.starts[-1]) or sorted(self.starts) != self.starts:
            raise DataError(
                f"{file.path} has a damaged footer: it declares {self.metadata.num_rows:,} rows, "
                f"and its row groups declare {self.starts[-1]:,}."
            )

    @contextmanager
    def _reopened(self, file: File) -> Iterator[ParquetFile]:
        """The same without parsing the footer again, for one thread. `file` may hold some bytes."""
        assert self._chunks_are_sound is not None  # So that it is worked out once for all.
        other = copy(self)
        with _stream_of(file) as other._stream:
            other._readers = {}
            yield other

    def decoded(
        self, numbers: Sequence[int], names: Iterable[str], decode: Callable[[ParquetFile], T]
    ) -> T:
        """Fetches these fields of these row groups, and calls `decode`. `self` may be closed.

        Many threads may fetch at once. Arrow's allocator keeps some 15 MB for each thread that has
        decoded, so that is left to threads that end, and to no more at once than there are cores.
        """
        file = self.file.holding([] if self.file.is_local else self._ranges(numbers, names))

        def work() -> T:
            with self._reopened(file) as reader:
                return decode(reader)

        with _cores(os.getpid()):
            return on_new_thread(work)

    def row_groups(
        self, names: Collection[str], first: int = 0
    ) -> Iterator[tuple[ParquetFile, int]]:
        """Each number from `first` on, with a reader that has these fields of it at hand."""
        if self.file.is_local:
            yield from ((self, number) for number in range(first, len(self.groups)))
            return
        spans, sizes = [list[int]()], [0]
        for number in range(first, len(self.groups)):
            if sizes[-1] >= LARGEST_BLOCK:
                spans.append([])
                sizes.append(0)
            spans[-1].append(number)
            sizes[-1] += sum(stop - start for start, stop in self._ranges([number], names))
        ahead = min(max(2, bytes_ahead() // max(1, *sizes)), AT_ONCE)
        # The first comes alone, so that a look at the first rows fetches no more.
        for some in (spans[:1], spans[1:]):
            count = min(ahead, len(some)) if is_concurrent(self.file.filesystem) else 1
            files = concurrently(lambda s: self.file.holding(self._ranges(s, names)), some, count)
            with closing(files):
                for span, file in zip(some, files, strict=True):
                    with self._reopened(file) as reader:
                        yield from ((reader, number) for number in span)

    def _ranges(self, numbers: Sequence[int], names: Iterable[str]) -> list[Range]:
        """Where the footer says that they lie. Should it be wrong, the stream fetches the rest."""
        ranges, leaves = [], self._leaves_of(names) if self._chunks_are_sound else []
        for chunk in (self.groups[number].column(leaf) for number in numbers for leaf in leaves):
            start = chunk.data_page_offset
            if 0 < (chunk.dictionary_page_offset or 0) < start:
                start = chunk.dictionary_page_offset
            if 0 <= start <= start + chunk.total_compressed_size <= self.file.size:
                ranges.append((start, start + chunk.total_compressed_size))
        return ranges

    def unpacked_bytes(self, names: Iterable[str]) -> Index:
        """About how much memory these fields take in each row group. Chunks depend on it."""
        if not self._chunks_are_sound:
            return np.array([group.total_byte_size for group in self.groups], np.int64)
        total = np.zeros(len(self.groups), np.int64)
        for leaf in self._leaves_of(names):
            width, chunks = _width(self._leaf_types[leaf]), (g.column(leaf) for g in self.groups)
            sizes = (max(c.total_uncompressed_size, c.num_values * width) for c in chunks)
            total += np.fromiter(sizes, np.int64)
        return np.maximum(total, np.diff(self.starts))

    def _leaves_of(self, names: Iterable[str]) -> list[int]:
        return [leaf for name in names for leaf in self.leaves.get(name, ())]

    def _reader(self, int96_unit: str, coded: tuple[int, ...] = (), bare: bool = False) -> Any:
        """It gives the `coded` leaves as dictionaries. If `bare`, it ignores Arrow's types."""
        if (key := (int96_unit, coded, bare)) not in self._readers:
            reader = pq.ParquetFile(
                self._stream,
                metadata=self._bare_metadata() if bare else self.metadata,
                read_dictionary=list(coded),
                buffer_size=0 if hasattr(self._stream, "read_buffer") else 256 << 10,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
            )
            self._readers = {key: reader}
        return self._readers[key]

    def _bare_metadata(self) -> Any:
        """pyarrow has no option to ignore the types that it stored, so their key is renamed."""
        footer = pa.BufferOutputStream()
        self.metadata.write_metadata_file(footer)
        renamed = footer.getvalue().to_pybytes().replace(b"ARROW:schema", b"ARROW:unused")
        return pq.read_metadata(pa.BufferReader(renamed))

    def _encrypted(self) -> DataError:
        return DataError(
            f"{self.file.path} is encrypted, in whole or in part.\n  Read it with its keys: "
            "fl.from_table(pyarrow.parquet.read_table(path, decryption_properties=...))."
        )

    def _not_readable(self, error: Exception) -> DataError:
        path, head = self.file.path, self.file.head(4)
        if head == b"PARE":
            return self._encrypted()
        if head != _MAGIC:
            start = f"starts with {head!r}" if head else "is empty"
            return DataError(
                f"{path} is not a Parquet file: it {start}"
                ".\n  To see what it is, run: feedline inspect PATH"
            )
        if isinstance(error, pa.ArrowNotImplementedError):
            return DataError(
                f"{path} has a column of a type that pyarrow cannot read: {_first_line(error)}\n"
                "  Read it with the library that wrote it, and pass that table to fl.from_table."
            )
        return DataError(
            f"{path} is cut short, or its footer is damaged: {_first_line(error)}\n"
            "  The footer is written last. Copy or write the file again."
        )

    def locate(self, row: int) -> str:
        return f"row {row:,} of {self.file.path}"

    @cached_property
    def leaves(self) -> dict[str, range]:
        """The numbers of the stored columns that make up each field."""
        stops = [0, *accumulate(len(_leaf_types(field.type)) for field in self.schema)]
        return dict(zip(self.names, map(range, stops, stops[1:]), strict=True))

    @cached_property
    def _types(self) -> dict[str, ArrowType]:
        return dict(zip(self.names, self.schema.types, strict=True))

    @cached_property
    def _leaf_types(self) -> list[ArrowType]:
        return [leaf for kind in self.schema.types for leaf in _leaf_types(kind)]

    @cached_property
    def int96_names(self) -> list[str]:
        times = [leaf for leaf, kind in enumerate(self._leaf_types) if pa.types.is_timestamp(kind)]
        old = {leaf for leaf in times if self.metadata.schema.column(leaf).physical_type == "INT96"}
        return [name for name, leaves in self.leaves.items() if not old.isdisjoint(leaves)]

    @cached_property
    def named_range(self) -> dict[str, range]:
        return named_range(self.schema, self.starts[-1])

    @cached_property
    def _chunks_are_sound(self) -> bool:
        """Whether the footer's entries for column chunks are safe to look at.

        Asked for a damaged entry, pyarrow aborts the process, whereas a read raises. A read
        checks all entries before the first page, so we let one run on zeros in place of the data.
        """
        try:
            zeros = pa.BufferReader(mmap.mmap(-1, self.file.size, access=mmap.ACCESS_READ))
            reader = pq.ParquetFile(zeros, metadata=self.metadata, pre_buffer=True)
            next(reader.iter_batches(1, use_threads=False), None)
        except _FAILURES as error:
            return "page header" in str(error)
        return False

    def _bytes_held(self, group: Any, leaves: Sequence[int]) -> int:
        """About how much memory these leaves of a row group take, with text left coded."""
        if not self._chunks_are_sound:
            return int(max(group.total_byte_size, 8 * len(leaves) * group.num_rows))
        chunks = map(group.column, leaves)
        return sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)

    def _coded_text(self, group: Any, leaves: Sequence[int]) -> tuple[int, ...]:
        """The leaves of text that is stored as codes, so that the footer cannot tell its size."""
        texts = [leaf for leaf in leaves if self._leaf_types[leaf] in coded_text.TEXT]
        chunks = ((leaf, group.column(leaf)) for leaf in texts if self._chunks_are_sound)
        return tuple(leaf for leaf, chunk in chunks if _holds_only_codes(chunk))

    def has_nulls(self, name: str) -> bool | None:
        """What the footer says. None if only the data can tell."""
        if name not in self._nulls:
            self._nulls[name] = self._nulls_stated(name)
        return self._nulls[name]

    def _nulls_stated(self, name: str) -> bool | None:
        for leaf in self.leaves[name]:
            column = self.metadata.schema.column(leaf)
            if column.max_definition_level == 0:
                continue
            if not self._chunks_are_sound:
                return None
            for group in (group for group in self.groups if group.num_rows):
                chunk = group.column(leaf)
                # pyarrow aborts on the statistics of a chunk whose type is damaged, too.
                stats = chunk.statistics if chunk.physical_type == column.physical_type else None
                if stats is None or not stats.has_null_count:
                    return None
                if stats.null_count:
                    # In a nested field, an empty list counts as a null too.
                    return None if layouts.children(self._types[name]) else True
        return False

    def batches(
        self, number: int, names: Sequence[str], *, on_all_cores: bool = False
    ) -> Iterator[tuple[int, ArrowTable]]:
        """A row group in parts, each with its first row in the file."""
        names = [name for name in names if name in self.leaves]
        row, stop = self.starts[number : number + 2]
        try:
            self._check_int96(number, names)
            for batch in self._batches(number, names, on_all_cores) if row < stop else ():
                if row + batch.num_rows > stop:
                    raise pa.ArrowInvalid("it holds more rows than the footer declares")
                yield row, batch
                row += batch.num_rows
            if row < stop:
                raise pa.ArrowInvalid("it holds fewer rows than the footer declares")
        except pa.ArrowMemoryError:
            raise
        except _FAILURES as error:
            self.file.check_unchanged()
            if on_all_cores:  # The smaller batches of one thread say better where it starts.
                deque(self.batches(number, names), 0)
            if "crypt" in str(error).lower():
                raise self._encrypted() from None
            raise DataError(
                f"Row group {number} of {self.file.path} is damaged, from row {row:,} to row "
                f"{stop - 1:,}: {_first_line(error)}\n"
                '  Copy or write the file again, or pass on_error="skip" to read the rest.'
            ) from None

    def _batches(
        self, number: int, names: Sequence[str], on_all_cores: bool
    ) -> Iterator[ArrowTable]:
        group, leaves = self.groups[number], self._leaves_of(names)
        room = max(_BATCH_BYTES, _BYTES_PER_COLUMN * len(leaves))
        held = max(1, self._bytes_held(group, leaves))
        # Each column is a task for pyarrow's threads, which would need the GIL for a Python stream.
        has_tasks = held >= _BYTES_PER_TASK * len(leaves) > _BYTES_PER_TASK
        if threads := on_all_cores and has_tasks and self.file.is_local:
            # They wait for each other at the end of every batch.
            room = max(room, min(3 * _BATCH_BYTES, memory_budget() // 16))
        size = max(1, min(_MOST_ROWS, room * group.num_rows // held))
        if not names:
            for start in range(0, group.num_rows, size):
                yield pa.record_batch({"": pa.nulls(min(size, group.num_rows - start))}).select([])
            return
        # pyarrow writes a missing list of fixed size, but can read it only as a plain list.
        bare = any(self.has_nulls(n) is not False for n in names if _has_fixed_list(self._types[n]))
        coded = self._coded_text(group, leaves)
        reader = self._reader(self._int96_unit, coded, bare)
        if threads:  # Reading a dictionary is the longest task, so it should start early.
            names = sorted(names, key=lambda name: self.leaves[name].start not in coded)
        for batch in reader.iter_batches(size, [number], names, threads):
            batch.validate()
            stated = [self._types[name] for name in batch.schema.names]
            for part in coded_text.parts_within(batch, room):
                columns = map(coded_text.as_stated, part.columns, stated)
                yield pa.RecordBatch.from_arrays(list(columns), part.schema.names)

    def _check_int96(self, number: int, names: Sequence[str]) -> None:
        """pyarrow wraps a date such as 9999-12-31 round in silence when it counts nanoseconds."""
        names = [name for name in self.int96_names if name in names]
        if not names or self._int96_unit != "ns":
            return
        row = self.starts[number]
        for batch in self._reader("s").iter_batches(_MOST_ROWS, [number], names, use_threads=False):
            for name, column in layouts.columns_of(batch).items():
                if _far_time(column) is None:
                    continue
                at = bisect_left(range(len(column)), True, key=partial(_is_far_by, column))
                spec = spec_of_column(column, name, self.file.path)
                times = {p: '"datetime64[us]"' for p, s in fields(spec) if s.dtype.kind == "M"}
                raise DataError(
                    f"field {name!r} is {_far_time(column[: at + 1])} in "
                    f"{self.locate(row + at)}, which datetime64[ns] cannot hold.\n"
                    f"  Pass types={types_text(name, spec, times)}."
                )
            row += batch.num_rows


def _holds_only_codes(chunk: Any) -> bool:
    """A writer that meets too many distinct values goes on without codes. Its pages then grow."""
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return False
    first = chunk.dictionary_page_offset
    pages = chunk.total_compressed_size - (chunk.data_page_offset - first if first else 0)
    is_small = chunk.total_uncompressed_size <= _MOST_CODED_BYTES + 2 * chunk.num_values
    return bool(is_small and pages <= _PAGE_HEADER_BYTES + 2 * chunk.num_values)


def _far_time(column: ArrowArray) -> Any:
    """A time within the column that nanoseconds cannot count, if it has one."""
    for array in layouts.flat_arrays(column):
        if pa.types.is_timestamp(array.type) and array.type.unit == "s":
            seconds = array.cast(pa.int64()).fill_null(0).to_numpy()
            if (far := np.abs(seconds) >= _SECONDS_IN_NANOSECONDS).any():
                return seconds[far][0].astype("datetime64[s]")
    return None


def _is_far_by(column: ArrowArray, row: int) -> bool:
    return _far_time(column[: row + 1]) is not None


def _leaf_types(kind: ArrowType) -> list[ArrowType]:
    return [leaf for child in layouts.children(kind) for leaf in _leaf_types(child)] or [kind]


def _has_fixed_list(kind: ArrowType) -> bool:
    return any(map(pa.types.is_fixed_size_list, layouts.types_within(kind)))


def _width(kind: ArrowType) -> int:
    if pa.types.is_dictionary(kind):
        return _width(kind.value_type)
    with suppress(ValueError):
        return max(1, int(kind.bit_width) // 8)
    return BYTES_PER_OBJECT


@cache
def _cores(process: int) -> threading.Semaphore:
    """One for each process, as a fork may copy one that is taken."""
    return threading.Semaphore(usable_cores())


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
