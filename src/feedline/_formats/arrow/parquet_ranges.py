"""Opens Parquet files. Of a remote one it fetches the footer, and the columns that are read."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa

from feedline._core.spec import Spec
from feedline._formats.arrow.layouts import ArrowType
from feedline._formats.arrow.parquet_file import MAGIC, ParquetFile
from feedline._formats.runs import BYTES_PER_OBJECT, cached_index
from feedline._runtime.limits import usable_cores
from feedline._storage.column_store import Store
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File, Files, at_once
from feedline._storage.progress import progress_bar
from feedline._storage.ranges import LARGEST_BLOCK, Range, bytes_ahead, held_from
from feedline._storage.stores import is_concurrent
from feedline._storage.tasks import AT_ONCE, concurrently, on_new_thread

T = TypeVar("T")

_SMALLEST_TAIL, _LARGEST_TAIL = 4 << 10, 256 << 10
_END = 8  # The footer's length, and the magic.


@contextmanager
def opened(file: File, int96_unit: str = "ns", footer: bytes = b"") -> Iterator[ParquetFile]:
    with _stream_of(file) as stream:
        yield ParquetFile(file, stream, int96_unit, footer or _footer_of(file))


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


def _footer_of(file: File) -> bytes:
    """With the bytes after it. Empty if it is local or unsound: pyarrow then reads it."""
    if file.is_local:
        return b""
    start = max(0, file.size - min(max(file.size // 256, _SMALLEST_TAIL), _LARGEST_TAIL))
    (tail,) = file.read_ranges([(start, file.size)])
    size = int.from_bytes(tail[-_END : -len(MAGIC)], "little") + _END
    if not tail.endswith(MAGIC) or size > file.size:
        return b""
    return (file.read_ranges([(file.size - size, start)])[0] + tail)[-size:]


def remote_footers(files: Files, *, is_kept: bool) -> Store | None:
    """Fetches them many at once. If it `is_kept`, the cache folder spares other jobs that."""

    def fill(writer: ColumnWriter) -> None:
        writer.declare(Spec((), bytes))
        footers = concurrently(_footer_of, files, at_once(files, 4 * AT_ONCE))
        with progress_bar("Fetching footers", files.size) as advance, closing(footers):
            for file, footer in zip(files, footers, strict=True):
                writer.append(np.array([footer], object))
                advance(file.size)

    if not files.remote_size:
        return None
    return cached_index(files, "parquet_footers1" if is_kept else None, (), fill)


def footer_in(footers: Store | None, number: int) -> bytes:
    return b"" if footers is None else bytes(footers.columns.take(np.array([number]))[0])


def unpacked_bytes(reader: ParquetFile, number: int, names: Collection[str]) -> int:
    """About how much memory these fields of a row group take. Chunks depend on it."""
    group, chunks = reader.groups[number], reader.column_chunks(number, names)
    if chunks is None:
        return int(group.total_byte_size)
    sizes = (max(c.total_uncompressed_size, c.num_values * _width(kind)) for c, kind in chunks)
    return int(max(sum(sizes), group.num_rows))


def _width(kind: ArrowType) -> int:
    if pa.types.is_dictionary(kind):
        return _width(kind.value_type)
    with suppress(ValueError):
        return max(1, int(kind.bit_width) // 8)
    return BYTES_PER_OBJECT


def _ranges_of(reader: ParquetFile, numbers: Sequence[int], names: Collection[str]) -> list[Range]:
    """Where the footer says that they lie. Should it be wrong, the stream fetches the rest."""
    ranges = []
    for number in numbers:
        for chunk, _ in reader.column_chunks(number, names) or ():
            start = chunk.data_page_offset
            if 0 < (chunk.dictionary_page_offset or 0) < start:
                start = chunk.dictionary_page_offset
            if 0 <= start <= start + chunk.total_compressed_size <= reader.file.size:
                ranges.append((start, start + chunk.total_compressed_size))
    return ranges


def decoded(
    reader: ParquetFile,
    numbers: Sequence[int],
    names: Collection[str],
    decode: Callable[[ParquetFile], T],
) -> T:
    """Fetches these fields of these row groups, and calls `decode`. `reader` may be closed.

    Many threads may fetch at once. Arrow's allocator keeps some 15 MB for each thread that has
    decoded, so that is left to threads that end, and to no more at once than there are cores.
    """
    file = reader.file.holding([] if reader.file.is_local else _ranges_of(reader, numbers, names))

    def work() -> T:
        with _stream_of(file) as stream:
            return decode(reader.over(stream))

    with _cores(os.getpid()):
        return on_new_thread(work)


@cache
def _cores(process: int) -> threading.Semaphore:
    """One for each process, as a fork may copy one that is taken."""
    return threading.Semaphore(usable_cores())


def row_groups(
    reader: ParquetFile, numbers: Sequence[int], names: Collection[str]
) -> Iterator[tuple[ParquetFile, int]]:
    """Each number, with a reader that has these fields of that row group at hand."""
    if reader.file.is_local:
        yield from ((reader, number) for number in numbers)
        return
    spans, sizes = [list[int]()], [0]
    for number in numbers:
        if sizes[-1] >= LARGEST_BLOCK:
            spans.append([])
            sizes.append(0)
        spans[-1].append(number)
        sizes[-1] += sum(stop - start for start, stop in _ranges_of(reader, [number], names))

    def fetch(span: list[int]) -> File:
        return reader.file.holding(_ranges_of(reader, span, names))

    ahead = min(max(2, bytes_ahead() // max(1, *sizes)), AT_ONCE)
    # The first comes alone, so that a look at the first rows fetches no more.
    for some in (spans[:1], spans[1:]):
        count = min(ahead, len(some)) if is_concurrent(reader.file.filesystem) else 1
        with closing(concurrently(fetch, some, count)) as files:
            for span, file in zip(some, files, strict=True):
                with _stream_of(file) as stream:
                    part = reader.over(stream)
                    yield from ((part, number) for number in span)
