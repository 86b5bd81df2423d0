"""The indexed source: where each record lies, and reading any of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path as Folder
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, claim_bytes, claim_files
from feedline._core.cached import cached_property
from feedline._core.length import Length
from feedline._core.node import Node, Source
from feedline._core.positions import Positions, offsets_of
from feedline._core.row_mapping import FileRows
from feedline._core.spec import Spec, spec_text
from feedline._core.stage import MOST_AT_ONCE, Run
from feedline._core.structure import Index, Path
from feedline._formats.file_columns import file_rows
from feedline._formats.file_stream import ragged_paths
from feedline._formats.tfrecord.census import Census
from feedline._formats.tfrecord.decode import UNREADABLE, Decoder, Records
from feedline._formats.tfrecord.scan import Stretch, record_error, records_compression, scan
from feedline._kernels.copying import Scattered
from feedline._kernels.examples import Verdict
from feedline._kernels.framing import intact
from feedline._storage.cache_folder import cached_folder
from feedline._storage.column_store import Store, open_store
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import Files, Unavailable
from feedline._storage.limits import memory_budget
from feedline._storage.progress import progress_bar
from feedline._storage.random_access import local_copies, mapped
from feedline.errors import DataError

_ENTRY_KIND = "tfrecord1"  # The number is the version of the index and of the census beside it.
_CHECKED_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class RecordIndex:
    files: Files
    copies: Files
    store: Store
    """For each record, its payload's start in all the copies laid end to end, and its size."""

    @cached_property
    def first_rows(self) -> Index:
        return offsets_of(np.array(self.store.metadata["rows"], np.int64))

    @cached_property
    def _bases(self) -> Index:
        return offsets_of(np.array([copy.size for copy in self.copies], np.int64))

    def census(self) -> Census:
        return Census.from_json(self.files, self.store.metadata["census"])

    def locate(self, row: int) -> tuple[int, int]:
        """The numbers of the file, and of the record in it."""
        file = int(np.searchsorted(self.first_rows, row, "right")) - 1
        return file, row - int(self.first_rows[file])

    @contextmanager
    def records(self, rows: Index) -> Iterator[Records]:
        """They lie in the mapped files, and last as long as the `with` block."""
        starts, sizes = self.store.columns.take(rows).T.copy()
        claim_bytes(int(sizes.sum()))
        if len(rows) >= 64 * len(self.copies):  # Checking every file is then the quicker way.
            used = np.flatnonzero(np.diff(self.first_rows))
        else:
            used = np.unique(np.searchsorted(self.first_rows, rows, "right") - 1)
        claim_files(len(used))
        with ExitStack() as maps:
            parts = [maps.enter_context(mapped(self.copies[file])) for file in used.tolist()]
            yield Records(Scattered(parts, self._bases[used].tolist()), starts, sizes)


def index_of(files: Files, parse: bool) -> RecordIndex:
    """Reads and verifies every record, unless the cache folder has the result."""
    copies = _unpacked(files)
    if copies.size <= memory_budget():
        return RecordIndex(files, copies, _build(files, copies, parse, ColumnWriter()))

    def build(folder: Folder) -> None:
        _build(files, copies, parse, ColumnWriter(lambda: folder))

    return RecordIndex(files, copies, open_store(cached_folder(files, _ENTRY_KIND, parse, build)))


def _unpacked(files: Files) -> Files:
    try:
        return local_copies(files, compression=records_compression)
    except Unavailable:
        raise
    except DataError as error:
        if isinstance(error.__cause__, OSError):
            raise
        failure = error
    # Unpacking knows the file, and reading it in order knows the record too.
    for file in files:
        if file.path in str(failure):
            deque(scan(file), 0)
    raise failure


def _build(files: Files, copies: Files, parse: bool, writer: ColumnWriter) -> Store:
    writer.declare(Spec((2,), "<i8"))
    census, rows, base = Census(files), [], 0
    with progress_bar("Indexing", copies.size) as advance:
        for number, copy in enumerate(copies):
            before = writer.rows
            for stretch in scan(copy, advance=advance, unpacked=True):
                assert isinstance(stretch, Stretch)
                records = stretch.records
                damaged = census.add(number, stretch) if parse and not census.overflowed else []
                if not parse or census.overflowed:
                    damaged = (stretch.first + np.flatnonzero(~intact(*records))).tolist()
                if damaged:
                    raise record_error(copy, damaged[0], UNREADABLE[Verdict.BAD_CHECKSUM])
                writer.append(np.stack([records.starts + base + stretch.offset, records.sizes], 1))
            copy.check_unchanged()
            rows.append(writer.rows - before)
            base += copy.size
    return writer.finish({"rows": rows, "census": census.to_json()})


@dataclass(frozen=True, eq=False, repr=False)
class IndexedRecords(Source):
    index: RecordIndex
    decoder: Decoder
    remarks: tuple[str, ...] = ()

    name = "read_tfrecord"

    def arguments(self) -> str:
        return self.index.files.arguments()

    def notes(self) -> list[str]:
        return [*self.index.files.notes(), *self.remarks]

    def settings(self) -> dict[str, Any]:
        files = self.index.files.settings()
        return {**files, "schema": spec_text(self.spec), **self.decoder.settings()}

    @cached_property
    def length(self) -> Length:
        return len(self.index.store)

    @property
    def spec(self) -> Any:
        return self.decoder.spec

    @cached_property
    def ragged_fields(self) -> frozenset[Path]:
        return ragged_paths(self.spec)

    @property
    def file_rows(self) -> FileRows:
        return file_rows(self.index.files, self.index.store.metadata["rows"])

    def row_name(self, row: int) -> str:
        file, record = self.index.locate(row)
        return f"record {record:,} of {self.index.files[file].path}"

    def read(self, at: Positions, run: Run) -> Block:
        return Columns(self._columns(at.index), len(at))

    def _columns(self, rows: Index) -> Any:
        with self.index.records(rows) as records:
            columns, problems = self.decoder.decode(records)
        if problems:
            file, record = self.index.locate(int(rows[min(problems)]))
            raise record_error(self.index.files[file], record, problems[min(problems)])
        return columns

    def check_every_record(self) -> None:
        """Raises for the first that cannot be read."""
        start, count = 0, len(self.index.store)
        while start < count:
            rows = np.arange(start, min(start + MOST_AT_ONCE, count), dtype=np.int64)
            with self.index.records(rows) as records:
                fitting = int(np.searchsorted(records.sizes.cumsum(), _CHECKED_AT_ONCE))
            self._columns(rows[: fitting + 1])
            start += fitting + 1 if fitting < len(rows) else fitting

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        decoder = self.decoder.narrowed(keys)
        return None if decoder is None else replace(self, decoder=decoder)
