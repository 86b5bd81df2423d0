"""The contract of a file format, and the sources that are built from one.

A format subclasses `FileFormat` with a scan of one file and a `SchemaAccumulator`, and its reader
returns `dataset_of(format, files, streaming, on_error)`. Sampling, skipping, progress, the cache
folder, byte ranges and resuming are then done here.

A format that is not stored as columns in one pass builds its own source from the parts:
`scan_files` for the loop, and `IndexedFiles`, `RangedFiles` or `FileStream` for the node.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from feedline._core.blocks import Block, Columns, joined
from feedline._core.origin import here, warn
from feedline._core.structure import Index, leaves
from feedline._dataset import Dataset
from feedline._formats.file_stream import (
    Damage,
    FileColumns,
    FileStream,
    Piece,
    are_counts,
    evenly_spread,
    scan_files,
    until_damage,
)
from feedline._formats.ranged import (
    NotByRanges,
    RangedColumns,
    Runs,
    RunWriter,
    best_source,
    fetch_runs,
    index_of_runs,
)
from feedline._formats.reader_arguments import is_stream
from feedline._storage.cached_reads import cached_columns
from feedline._storage.column_groups import grouped_rows, grouped_spec, groups_of, named_columns
from feedline._storage.column_store import Store, spec_from_json, spec_to_json
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File, Files
from feedline._storage.limits import memory_budget
from feedline._storage.progress import Advance, ignore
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
    """Whatever else `convert` needs. For reading by ranges: specs in dicts, or None."""
    rows: int = 0
    """How many the parts had, if they were counted."""


class Places(NamedTuple):
    """Where the rows of a part lie in the stored file."""

    offsets: Index
    lines: Index
    stop: int | None = None
    """Where the last one ends, if other bytes may follow it at the file's end."""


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
        return (piece.data for piece in _undamaged(self.convert(part, file, schema)))

    def places(self, part: P) -> Places | None:
        """With `scan_runs`, it lets remote files be read by ranges. None has them downloaded."""
        return None

    def scan_runs(self, runs: Runs) -> Iterable[P | Damage]:
        """The parts in bytes that were fetched from one row's start to another's."""
        raise NotImplementedError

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
    """A stream with the types of a sample, or an indexed source with those of every record."""
    if not is_stream(streaming, on_error, form.name):
        by_ranges, at_hand = partial(_by_ranges, form, files), partial(_stored_source, form, files)
        return Dataset(best_source(form.name, files, streaming, by_ranges, at_hand))
    schema = _sampled_schema(form, files)
    _warn_of(form, schema.warnings)
    return Dataset(
        FormatStream(files, schema.spec, form, schema, on_error=on_error, remarks=schema.remarks)
    )


def _stored_source(form: FileFormat[Any], files: Files, *, warns: bool = True) -> FileColumns:
    store = cached_columns(files, form.cache_kind, form.cache_key(), partial(_fill, form, files))
    rows, remarks, warnings, grouping = store.metadata
    _warn_of(form, warnings if warns else ())
    columns = named_columns(store.columns, *grouping) if grouping else store.columns
    return FileColumns(columns, form.name, files, rows, remarks, form.settings(), form.row_word)


def _warn_of(form: FileFormat[Any], warnings: Iterable[str]) -> None:
    for warning in warnings:
        warn(f"{here(form.name)} {warning}")


def _undamaged(items: Iterable[T | Damage]) -> Iterator[T]:
    for item in items:
        if isinstance(item, Damage):
            raise item.error
        yield item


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


def _by_ranges(form: FileFormat[P], files: Files) -> FormatRuns:
    def scan(runs: RunWriter) -> dict[str, Any]:
        accumulator = form.accumulator(files)
        with closing(form.scan_all(files, "Indexing")) as parts:
            for number, part in parts:
                if (places := form.places(part)) is None:
                    raise NotByRanges
                accumulator.add(part, files[number])
                runs.add(number, places.offsets, places.lines)
                runs.stop = places.stop
        schema = accumulator.finish(is_sample=False)
        types = spec_to_json({"spec": schema.spec, "details": schema.details})
        return {"types": types, "remarks": schema.remarks, "warnings": schema.warnings}

    index = index_of_runs(files, f"{form.cache_kind}_runs2", form.cache_key(), scan)
    facts, types = index.metadata, spec_from_json(index.metadata["types"])
    _warn_of(form, facts["warnings"])
    return FormatRuns(
        form.name,
        files,
        facts["rows"],
        facts["remarks"],
        form.settings(),
        form.row_word,
        schema=types["spec"],
        download=partial(_stored_source, form, files, warns=False),
        form=form,
        index=index,
        details=types["details"],
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FormatRuns(RangedColumns):
    """Reads runs of a `FileFormat`'s rows by ranges, where an index says."""

    form: FileFormat[Any]
    index: Store = field(metadata={"affects_results": False})
    details: Any = field(metadata={"affects_results": False})

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        runs = fetch_runs(self.index, self.files[number], number, start, stop)
        schema = Schema(self.schema, details=self.details)
        blocks: list[Block] = [
            Columns(piece.data, len(leaves(piece.data)[0]))
            for part in _undamaged(self.form.scan_runs(runs))
            for piece in _undamaged(self.form.convert(part, runs.file, schema))
        ]
        runs.check_rows(sum(map(len, blocks)))
        return joined(blocks).slice(start - runs.first_row, stop - runs.first_row)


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
