"""The contract of a file format, and the sources that are built from one.

A format subclasses `FileFormat` with a scan of one file and a `SchemaAccumulator`, and its reader
returns `dataset_of(format, files, streaming, on_error)`. Sampling, skipping, progress, the cache
folder and resuming are then done here.

A format that is not stored as columns in one pass builds its own source from the parts:
`scan_files` for the loop, and `IndexedFiles`, `FileColumns` or `FileStream` for the node.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.node import Source
from feedline._core.origin import here, warn
from feedline._core.positions import Length, Positions, offsets_of
from feedline._core.row_mapping import FileRows
from feedline._core.spec import spec_text
from feedline._core.stage import Run
from feedline._core.structure import Index, Path
from feedline._dataset import Dataset
from feedline._formats.arrays import Arrays
from feedline._formats.file_stream import (
    Damage,
    FileStream,
    Piece,
    are_counts,
    ragged_paths,
    until_damage,
)
from feedline._formats.reader_arguments import reads_in_order
from feedline._formats.runs import chunks_of_runs
from feedline._storage.cached_reads import cached_columns
from feedline._storage.column_groups import (
    Gatherer,
    grouped_rows,
    grouped_spec,
    groups_of,
    named_columns,
)
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File, Files, in_turn
from feedline._storage.limits import memory_budget
from feedline._storage.progress import Advance, ignore, progress_bar
from feedline.errors import DataError

_SAMPLED_FILES, _SAMPLED_PARTS = 4, 4
_BYTES_PER_PART = 4096  # What holding a part costs, besides its rows.


class Part(Protocol):
    """Consecutive records as a scan parsed them, before their types are known."""

    @property
    def nbytes(self) -> int: ...


P = TypeVar("P", bound=Part)
T = TypeVar("T")


class Schema(NamedTuple):
    """What an accumulator concludes."""

    spec: Any
    remarks: Sequence[str] = ()
    """For `explain`: what was guessed, and what was left out."""
    warnings: Sequence[str] = ()
    """Each goes on from the reader's call: "finds no ..."."""
    details: Any = None
    """Whatever else `convert` needs."""
    rows: int = 0
    """How many the parts had, if they were counted."""


class SchemaAccumulator(ABC, Generic[P]):
    """Sees parts one by one, and then decides the types of all the files."""

    @abstractmethod
    def add(self, part: P, file: File) -> None: ...

    @abstractmethod
    def is_empty(self) -> bool:
        """Whether it has seen no field yet, so that a sample must go on to the next file."""

    @abstractmethod
    def finish(self, *, is_sample: bool) -> Schema:
        """Raises `DataError` if the parts leave the types open."""


class FileFormat(ABC, Generic[P]):
    """How to read one kind of file. A subclass is a frozen dataclass of the reader's arguments."""

    name: ClassVar[str]
    """The function that the user calls."""
    row_word: ClassVar[str] = "row"
    cache_kind: ClassVar[str]
    """Such as "csv1". The number rises whenever a file could be read differently than before."""

    @abstractmethod
    def scan(self, file: File, token: Any, advance: Advance) -> Iterator[P | Damage]:
        """A generator of the file's parts, of a few MB each, from `token` on or from the start.

        It yields `Damage` for a record that it can step over, and raises a `DataError` where it
        cannot. It tells `advance` how many bytes of the file it has read.
        """

    def scan_all(self, files: Files, title: str) -> Generator[tuple[int, P], None, None]:
        """The parts of every file, for storing them. A format may parse on several threads here."""
        return scan_files(files, lambda file, advance: self.scan(file, None, advance), title)

    @abstractmethod
    def accumulator(self, files: Files) -> SchemaAccumulator[P]: ...

    @abstractmethod
    def convert(self, part: P, file: File, schema: Schema) -> Iterator[Piece | Damage]:
        """The part's rows in the types of `schema.spec`, with `Damage` for each that is unfit."""

    def stored(self, part: P, file: File, schema: Schema) -> Iterable[Any]:
        """As `convert`, for a `ColumnWriter`. Raises for the first row that is unfit."""
        for item in self.convert(part, file, schema):
            if isinstance(item, Damage):
                raise item.error
            yield item.data

    def sample(self, file: File) -> Iterator[P | Damage]:
        """The start of a file, from which a stream takes its types."""
        return islice(self.scan(file, None, ignore), _SAMPLED_PARTS)

    def cache_key(self) -> Any:
        """What the rows depend on besides the files, as values with a stable `repr`."""
        return self

    def settings(self) -> dict[str, Any]:
        """JSON values that must be the same when a state is loaded, besides schema and content."""
        return {}

    def is_token(self, token: Any) -> bool:
        """Whether a piece could have had it, for a saved state may be damaged."""
        return are_counts([token], 1)


def dataset_of(
    form: FileFormat[Any], files: Files, streaming: bool | None, on_error: str
) -> Dataset:
    """A stream with the types of a sample, or stored columns with the types of every record."""
    if not reads_in_order(files, streaming, on_error, form.name):
        return Dataset(stored_source(form, files))
    schema = _sampled_schema(form, files)
    warn_of(form, schema.warnings)
    remarks = tuple(schema.remarks)
    return Dataset(
        FormatStream(files, schema.spec, form, schema, on_error=on_error, remarks=remarks)
    )


def stored_source(form: FileFormat[Any], files: Files, *, warns: bool = True) -> FileColumns:
    store = cached_columns(files, form.cache_kind, form.cache_key(), partial(_fill, form, files))
    rows, remarks, warnings, grouping = store.metadata
    warn_of(form, warnings if warns else ())
    columns = named_columns(store.columns, *grouping) if grouping else store.columns
    return FileColumns(columns, form.name, files, rows, remarks, form.settings(), form.row_word)


def warn_of(form: FileFormat[Any], warnings: Iterable[str]) -> None:
    for warning in warnings:
        warn(f"{here(form.name)} {warning}")


def scan_files(
    files: Sequence[File],
    scan: Callable[[File, Advance], Iterable[T | Damage]],
    title: str | None = None,
    on_damage: Callable[[DataError], object] | None = None,
    *,
    from_start: bool = True,
) -> Generator[tuple[int, T], None, None]:
    """What `scan` yields for each file, with the file's number. With a `title`, it shows progress.

    Damage is raised, or given to `on_damage` and stepped over. `Unavailable` is always raised.
    If `scan` reads `from_start`, the starts of remote files are fetched ahead of it.
    """
    total = sum(file.size for file in files) if title else 0
    with progress_bar(title or "", total) as advance, closing(in_turn(files, from_start)) as each:
        for number, file in enumerate(each):
            for item in until_damage(file, partial(scan, file, advance)):
                if not isinstance(item, Damage):
                    yield number, item
                elif on_damage is None:
                    raise item.error
                else:
                    on_damage(item.error)


def evenly_spread(count: int, most: int) -> list[int]:
    """The numbers of some files to sample, with the first and the last."""
    return sorted(set(np.linspace(0, count - 1, most, dtype=int).tolist()))


def _sampled_schema(form: FileFormat[Any], files: Files) -> Schema:
    accumulator, failure = form.accumulator(files), None
    chosen = evenly_spread(len(files), _SAMPLED_FILES)
    for number, file in enumerate(files):
        if number in chosen or accumulator.is_empty():
            for item in until_damage(file, partial(form.sample, file)):
                if isinstance(item, Damage):
                    failure = failure or item.error
                else:
                    accumulator.add(item, file)
    try:
        return accumulator.finish(is_sample=True)
    except DataError:
        # Damage that leaves some records to judge by is met in its turn, after the rows before it.
        if failure is not None and accumulator.is_empty():
            raise failure from None
        raise


def _fill(form: FileFormat[P], files: Files, writer: ColumnWriter) -> list[Any]:
    """Types come from every record, so what is too large to hold is scanned twice."""
    accumulator, room = form.accumulator(files), memory_budget()
    held = deque[tuple[int, P]]()
    with closing(form.scan_all(files, "Finding the types")) as parts:
        for number, part in parts:
            accumulator.add(part, files[number])
            room -= part.nbytes + _BYTES_PER_PART
            held.append((number, part))
            if room < 0:
                held.clear()
    schema, rows = accumulator.finish(is_sample=False), [0] * len(files)
    groups = groups_of(schema.spec) if isinstance(schema.spec, dict) else None
    writer.declare(grouped_spec(schema.spec, groups) if groups else schema.spec)
    writer.expect(schema.rows)
    kept = (held.popleft() for _ in range(len(held)))
    with closing(kept if room >= 0 else form.scan_all(files, "Reading")) as parts:
        for number, part in parts:
            before = writer.rows
            for data in form.stored(part, files[number], schema):
                writer.append(grouped_rows(data, groups) if groups else data)
            rows[number] += writer.rows - before
    return [rows, schema.remarks, schema.warnings, groups and [groups, list(schema.spec)]]


@dataclass(frozen=True, eq=False, repr=False)
class FormatStream(FileStream):
    """The stream of a `FileFormat`."""

    form: FileFormat[Any]
    sampled: Schema
    """With the fields that no later step uses, too."""

    @property
    def name(self) -> str:
        return self.form.name

    @property
    def row_word(self) -> str:  # type: ignore[override]
        return self.form.row_word

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **self.form.settings()}

    def is_token(self, token: Any) -> bool:
        return self.form.is_token(token)

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        schema = self.sampled._replace(spec=self.schema)
        for item in self.form.scan(file, token, ignore):
            yield from [item] if isinstance(item, Damage) else self.form.convert(item, file, schema)


@dataclass(frozen=True, eq=False, repr=False)
class IndexedFiles(Source):
    """The base of every indexed source of files. A subclass gives `spec` and `read`."""

    reader: str
    """The function that the user called."""
    files: Files
    rows_per_file: Sequence[int]
    remarks: Sequence[str] = ()
    """For `explain`: what was guessed, and what was left out."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that must be the same when a state is loaded, besides schema and content."""
    row_word: str = "row"
    unpacked_sizes: Sequence[int] = field(
        default=(), kw_only=True, metadata={"affects_results": False}
    )
    """Of the files, if some are compressed and this is known."""

    @property
    def name(self) -> str:
        return self.reader

    def arguments(self) -> str:
        return self.files.arguments()

    def notes(self) -> list[str]:
        return [*self.files.notes(), *self.remarks]

    def settings(self) -> dict[str, Any]:
        return {**self.files.settings(), "schema": spec_text(self.spec), **self.options}

    @cached_property
    def length(self) -> Length:
        return sum(self.rows_per_file)

    @cached_property
    def ragged_fields(self) -> frozenset[Path]:
        return ragged_paths(self.spec)

    @property
    def file_rows(self) -> FileRows:
        files = self.files
        return FileRows(
            lambda: [file.path for file in files],
            lambda: [file.location for file in files],
            offsets_of(np.array(self.rows_per_file, np.int64)),
            getattr(files, "is_listed", False),
        )

    def chunks(self, size: int) -> Chunks:
        sizes = self.unpacked_sizes or [file.size for file in self.files]
        return chunks_of_runs(self.rows_per_file, sizes, self.spec, size)

    def row_name(self, row: int) -> str:
        files = self.file_rows
        (number,) = files.file_of(np.array([row]))
        return f"{self.row_word} {row - files.offsets[number]:,} of {self.files[number].path}"


@dataclass(frozen=True, eq=False, repr=False)
class FileColumns(IndexedFiles, Arrays):  # type: ignore[override]
    """The indexed source of every reader that can give its rows as stored columns."""

    def settings(self) -> dict[str, Any]:
        return {**self.files.listing, **self.options, **Arrays.settings(self)}

    @cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(self.columns)

    def _take(self, rows: Index) -> Any:
        return self._gatherer.take(rows)

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        base = Source if self._gatherer.has_matrices else Arrays
        return base.read_spans(self, at, size, stride, run)
