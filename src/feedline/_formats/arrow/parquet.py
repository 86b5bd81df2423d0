"""The indexed and the streaming source of Parquet files, and their spec from the footers."""

from __future__ import annotations

import os
import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from operator import add
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from feedline._core.blocks import Block, Columns, joined
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.node import Node, Source
from feedline._core.spec import Spec
from feedline._core.stage import Run
from feedline._core.structure import Index, leaves
from feedline._formats.arrow import schema
from feedline._formats.arrow.convert import (
    Locate,
    as_asked,
    fitting_pieces,
    naming_rows,
    storable,
    to_columns,
)
from feedline._formats.arrow.layouts import ArrowTable, columns_of, is_period
from feedline._formats.arrow.parquet_file import ParquetFile, footer_of, opened
from feedline._formats.file_stream import (
    Damage,
    FileColumns,
    FileStream,
    Piece,
    evenly_spread,
    scan_files,
)
from feedline._formats.in_parallel import read_ahead
from feedline._formats.ranged import RangedFiles, offers_ranges
from feedline._formats.reader_arguments import Selection, is_stream, refuse_large_download
from feedline._storage.cached_reads import cached_columns
from feedline._storage.column_groups import (
    Groups,
    grouped_rows,
    grouped_spec,
    groups_of,
    named_columns,
)
from feedline._storage.column_store import Store, spec_from_json, spec_to_json
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File, Files, at_once, listed
from feedline._storage.progress import Advance, progress_bar
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError, StateError

_READER = "read_parquet"
_SAMPLED_FILES = 16
_PARSED_FOOTER_BYTES = 256 << 10
_PATTERN = r"[*?[{]"
_MISSING = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def parquet_source(
    files: Files, paths: Any, chosen: Selection, streaming: bool | None, on_error: str
) -> Source:
    """The spec, and unless it is a stream the length, come from footers."""
    in_order, by_ranges = is_stream(streaming, on_error, _READER), offers_ranges(files, streaming)
    if not (in_order or by_ranges):
        refuse_large_download(files, streaming, _READER)
    summary = ParquetSummary(_partition_values(files, paths), chosen)
    sample, is_kept = files, by_ranges and not in_order
    if in_order and files.remote_size:
        sample = Files(files[number] for number in evenly_spread(len(files), _SAMPLED_FILES))
    footers = _remote_footers(sample, is_kept)

    def summarize(writer: ColumnWriter) -> dict[str, Any]:
        seen, failures, numbers = _FooterAccumulator(summary, in_order), list[DataError](), count()

        def scan(file: File, advance: Advance) -> Iterator[File]:
            with opened(file, footer=_footer_in(footers, next(numbers))) as reader:
                seen.add(reader)
            advance(file.size)
            yield file

        on_damage = failures.append if on_error == "skip" else None
        scanned = scan_files(sample, scan, "Reading footers", on_damage, from_start=False)
        if not list(scanned) and not chosen.schema:
            raise failures[0]
        return seen.finish()

    # Parsing the footers of many row groups takes long, even when they are at hand.
    key = chosen.columns, chosen.schema, sorted(chosen.optional), [*summary.partitions.values()]
    kind = "parquet_summary2" if is_kept else None
    facts = cached_columns(sample, kind, key, summarize, keep=True).metadata
    summary.as_found = spec_from_json(facts["as_found"])
    summary.int96_unit = "us" if facts["wants_microseconds"] else "ns"
    summary.spec = chosen.spec(facts["names"], spec_from_json(facts["inferred"]))
    summary.class_names = facts["class_names"] and tuple(facts["class_names"])
    summary.zones = facts["zones"]
    remarks = tuple(facts["remarks"])
    if in_order:
        return ParquetStream(files, summary.spec, summary, on_error=on_error, remarks=remarks)
    return ParquetRows(
        _READER,
        files,
        facts["rows"],
        remarks,
        schema=summary.spec,
        download=None,
        summary=summary,
        footers=footers,
        by_ranges=by_ranges,
    )


def _remote_footers(files: Files, is_kept: bool) -> Store | None:
    """Fetches them many at once. If it `is_kept`, the cache folder spares other jobs that."""

    def fill(writer: ColumnWriter) -> None:
        writer.declare(Spec((), bytes))
        footers = concurrently(footer_of, files, at_once(files, 4 * AT_ONCE))
        with progress_bar("Fetching footers", files.size) as advance, closing(footers):
            for file, footer in zip(files, footers, strict=True):
                writer.append(np.array([footer], object))
                advance(file.size)

    if not files.remote_size:
        return None
    return cached_columns(files, "parquet_footers1" if is_kept else None, (), fill, keep=True)


def _footer_in(footers: Store | None, number: int) -> bytes:
    return b"" if footers is None else bytes(footers.columns.take(np.array([number]))[0])


@dataclass(eq=False)
class ParquetSummary:
    """What is known of the files. Every plan that is made from one call shares it."""

    partitions: dict[str, dict[str, Any]]
    chosen: Selection
    spec: dict[str, Any] = field(default_factory=dict)
    as_found: dict[str, Any] = field(default_factory=dict)
    class_names: tuple[str, ...] | None = None
    zones: dict[str, str] = field(default_factory=dict)
    int96_unit: str = "ns"
    loaded: dict[str, Any] = field(default_factory=dict)
    """The stored columns of the fields that some plan has read."""
    _locks: dict[int, threading.Lock] = field(default_factory=dict)

    def lock(self) -> threading.Lock:
        """One for each process, as a fork may copy a lock that is held."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}, "loaded": {}}

    def infers(self, name: str) -> bool:
        return self.chosen.infers(name) and not schema.is_row_label(name, self.chosen)

    def completed(self, batch: ArrowTable, reader: ParquetFile, first: int) -> ArrowTable:
        """The rows from `first` on, with the fields that the footer and the folders' names hold."""
        given, rows = self.chosen.schema, batch.num_rows
        columns = {name: as_asked(c, given.get(name)) for name, c in columns_of(batch).items()}
        for name, numbers in reader.named_range.items():
            part = numbers[first : first + rows]
            columns[name] = pa.array(np.arange(part.start, part.stop, part.step))
        for key, value in self.partitions[reader.file.path].items():
            if key not in reader.leaves:
                columns[key] = pa.repeat(value, rows)
        return pa.table(columns) if columns else pa.Table.from_batches([batch])

    def rows(self, reader: ParquetFile, number: int, spec: dict[str, Any], wanted: range) -> Block:
        """Those rows of a row group that are among the `wanted` ones of its file."""
        parts = []
        for first, batch in reader.batches(number, list(spec)):
            start, stop = max(first, wanted.start), min(first + batch.num_rows, wanted.stop)
            if start < stop:
                with naming_rows(_rows_from(reader, start)):
                    table = self.completed(batch.slice(start - first, stop - start), reader, start)
                    parts.append(Columns(to_columns(table, spec), stop - start))
        return joined(parts)


class _FooterAccumulator:
    """Sees the files one by one, and then says what `summary` is to hold."""

    def __init__(self, summary: ParquetSummary, in_order: bool) -> None:
        self.summary, self.in_order = summary, in_order
        self.types = schema.TypeAccumulator()
        self.rows_per_file: list[int] = []
        self.files_with: dict[str, int] = {}
        self.outlines: set[Any] = set()
        self.exact_types: dict[Any, bool] = {}
        self.int96: set[str] = set()
        self.ranges: set[str] = set()
        self.periods: set[str] = set()
        self.zones: dict[str, str] = {}
        self.labels: dict[str, dict[tuple[str, ...], str]] = {}
        """For each class column, each list of names and the first file that has it."""

    def add(self, reader: ParquetFile) -> None:
        summary, path = self.summary, reader.file.path
        schema.check_names(reader.names, path)
        self.rows_per_file.append(reader.starts[-1])
        folders = {name: numbers.start for name, numbers in reader.named_range.items()}
        folders |= {k: v for k, v in summary.partitions[path].items() if k not in reader.leaves}
        for name, classes in schema.class_labels(reader.schema, summary.chosen).items():
            self.labels.setdefault(name, {}).setdefault(classes, path)
        for name in (*reader.names, *folders):
            self.files_with[name] = self.files_with.get(name, 0) + 1
        self.int96.update(reader.int96_names)
        self.ranges.update(reader.named_range)
        types = {f.name: f.type for f in reader.schema if summary.infers(f.name)}
        self.zones |= schema.zones_of({f.name: f.type for f in reader.schema})
        self.periods.update(name for name, kind in types.items() if is_period(kind))
        nulls = {n: self._minds_nulls(kind) and reader.has_nulls(n) for n, kind in types.items()}
        folders = {key: value for key, value in folders.items() if summary.infers(key)}
        # A column of no rows stands for its type, and one null for the nulls that it has.
        outline = {name: pa.nulls(int(bool(nulls[name])), kind) for name, kind in types.items()}
        outline |= {key: pa.array([value]) for key, value in folders.items()}
        key = tuple((name, str(array.type), array.null_count) for name, array in outline.items())
        if key not in self.outlines and (reader.starts[-1] or outline):
            self.outlines.add(key)
            self.types.add(outline, path)
        for batch in self._undecided(reader, [name for name in nulls if nulls[name] is None]):
            columns = columns_of(batch)
            self.types.add(outline | {n: columns[n] for n in types if n in columns}, path)

    def _minds_nulls(self, kind: Any) -> bool:
        """Whether a null would change the dtype."""
        if (name := str(kind)) not in self.exact_types:
            self.exact_types[name] = False
            with suppress(DataError):
                spec = schema.spec_of_column(pa.nulls(0, kind), "", "")
                self.exact_types[name] = any(leaf.dtype.kind in "biu" for leaf in leaves(spec))
        return self.exact_types[name]

    def _undecided(self, reader: ParquetFile, names: list[str]) -> Iterator[ArrowTable]:
        """The data of the columns whose nulls the footer leaves open. A stream takes a sample."""
        if not names or (self.in_order and len(self.rows_per_file) > _SAMPLED_FILES):
            return
        batches = (
            batch for part, n in reader.row_groups(names) for _, batch in part.batches(n, names)
        )
        if not self.in_order:
            yield from batches
            return
        with suppress(DataError):  # A stream meets damage in its turn.
            yield from islice(batches, 4)

    def finish(self) -> dict[str, Any]:
        """As JSON values."""
        summary, chosen, files = self.summary, self.summary.chosen, len(self.rows_per_file)
        found = [name for name in self.files_with if not schema.is_row_label(name, chosen)]
        names = chosen.names(found or list(chosen.schema))
        given = [leaves(chosen.schema[name]) for name in self.int96 if name in chosen.schema]
        is_coarse = any(all(leaf.dtype != np.dtype("M8[ns]") for leaf in one) for one in given)
        in_folders = {key for values in summary.partitions.values() for key in values}
        remarks = {
            schema.LEFT_OUT: sorted(self.files_with.keys() - set(found)),
            schema.FROM_INDEX: [name for name in names if name in self.ranges],
            'Periods, given as their starts unless types= has them as "int64"': [
                name for name in names if name in self.periods
            ],
            "From the names of folders": [name for name in names if name in in_folders],
            "Missing in the rows of files that lack them": [
                name for name in names if self.files_with.get(name, 0) < files
            ],
        }
        lines = [f"{what}: {listed(n)}." for what, n in remarks.items() if n]
        return {
            "names": names,
            "inferred": spec_to_json(self.types.spec(list(filter(chosen.infers, names)))),
            "as_found": spec_to_json(self.types.as_found()),
            "class_names": schema.class_names({name: self._classes(name) for name in self.labels}),
            "zones": self.zones,
            "wants_microseconds": is_coarse,
            "rows": self.rows_per_file,
            "remarks": [*lines, *chosen.lacking(names)],
        }

    def _classes(self, name: str) -> tuple[str, ...]:
        """A file may know more classes than another, but each number must mean one thing."""
        files = self.labels[name]
        longest = max(files, key=len)
        for classes, path in files.items():
            for label, (ours, theirs) in enumerate(zip(longest, classes, strict=False)):
                if ours != theirs:
                    raise DataError(
                        f"Class {label} of field {name!r} is {ours!r} in {files[longest]}, but "
                        f"{theirs!r} in {path}.\n  Read the files apart and renumber one, or take "
                        f'the numbers as they are with types={{{name!r}: "int64"}}.'
                    )
        return longest


def _rows_from(reader: ParquetFile, first: int) -> Locate:
    return lambda row: reader.locate(first + row)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ParquetRows(RangedFiles):
    """The indexed source of Parquet files. A column is unpacked when it is first read.

    A chunk is decoded from its row groups, also of a local file, and not kept.
    """

    summary: ParquetSummary
    footers: Store | None = field(metadata={"affects_results": False})
    """Of remote files."""
    by_ranges: bool = field(metadata={"affects_results": False})

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.summary.class_names

    @property
    def zones(self) -> dict[str, str]:
        return self.summary.zones

    def at_hand(self, *, must: bool = False) -> Node | None:
        return self._stored() if must or not self.by_ranges or self._is_loaded() else None

    def _is_loaded(self) -> bool:
        return all(name in self.summary.loaded for name in self.schema)

    def read_chunk(self, start: int, stop: int, run: Run) -> Block:
        if start < stop and not self.files.remote_size and not self._is_loaded():
            return self.between(start, stop)
        return super().read_chunk(start, stop, run)

    def chunks(self, size: int) -> Chunks:
        parts = [Chunks.merged(g[:, 0], g[:, 1], size) for g in self._groups if len(g)]
        return Chunks.joined(parts or [Chunks.even(0, 1, size)])

    @cached_property
    def _groups(self) -> list[Index]:
        """For each file, the rows and the bytes of each row group."""

        def fill(writer: ColumnWriter) -> list[int]:
            writer.declare(Spec((2,), "int64"))
            ends = []
            for reader in map(self._parsed, range(len(self.files))):
                sizes = reader.unpacked_bytes(self.schema)
                writer.append(np.array([np.diff(reader.starts), sizes], np.int64).T)
                ends.append(writer.rows)
            return ends

        kind = "parquet_groups1" if self.by_ranges else None
        store = cached_columns(self.files, kind, list(self.schema), fill, keep=True)
        # In a context of its own, for the budget of a block that is being read does not hold.
        table = Context().run(store.columns.take, np.arange(len(store)))
        return np.split(table, store.metadata[:-1])

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        reader, wanted = self._parsed(number), range(start, stop)
        groups = range(bisect_right(reader.starts, start) - 1, bisect_left(reader.starts, stop))
        filled = [n for n in groups if reader.groups[n].num_rows]

        def decode(own: ParquetFile) -> Block:
            return joined([self.summary.rows(own, n, self.schema, wanted) for n in filled])

        return reader.decoded(filled, self.schema, decode)

    def _opened(self, number: int) -> AbstractContextManager[ParquetFile]:
        return opened(self.files[number], self.summary.int96_unit, _footer_in(self.footers, number))

    def _parsed(self, number: int) -> ParquetFile:
        """For its footer. It is closed."""

        def parse() -> ParquetFile:
            with self._opened(number) as reader:
                return reader

        return self.fetched.heads.get(number, _PARSED_FOOTER_BYTES, parse)

    def _stored(self) -> FileColumns:
        summary = self.summary
        with summary.lock():
            if spec := {k: v for k, v in self.schema.items() if k not in summary.loaded}:
                keys = sorted({key for found in summary.partitions.values() for key in found})
                options = (spec, summary.int96_unit, keys)
                store = cached_columns(self.files, "parquet3", options, partial(self._fill, spec))
                summary.loaded.update(named_columns(store.columns, store.metadata, spec))
        columns = {name: summary.loaded[name] for name in self.schema}
        return FileColumns(columns, self.name, self.files, self.rows_per_file, origin=self.origin)

    def _fill(self, spec: dict[str, Any], writer: ColumnWriter) -> Groups:
        summary, groups, numbers = self.summary, groups_of(spec), count()

        def scan(file: File, advance: Advance) -> Iterator[tuple[ParquetFile, int, ArrowTable]]:
            with self._opened(next(numbers)) as reader:
                for part, number in reader.row_groups(spec):
                    for first, batch in part.batches(number, list(spec), on_all_cores=True):
                        yield reader, first, batch
                        advance(file.size * batch.num_rows // reader.starts[-1])

        writer.declare(grouped_spec(spec, groups))
        writer.expect(sum(self.rows_per_file))
        scanned = scan_files(self.files, scan, "Reading Parquet", from_start=False)
        with closing(read_ahead(scanned)) as parts:
            for _, (reader, first, batch) in parts:
                with naming_rows(_rows_from(reader, first)):
                    data = storable(summary.completed(batch, reader, first), spec)
                writer.append(grouped_rows(data, groups))
        return groups


@dataclass(frozen=True, eq=False, repr=False)
class ParquetStream(FileStream):
    """The stream of Parquet files. A token is the number of a row in its file."""

    summary: ParquetSummary

    name = "read_parquet"
    reads_from_start = False

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.summary.class_names

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        with opened(file, self.summary.int96_unit) as reader:
            start = token or 0
            if start > reader.starts[-1]:
                raise StateError(f"The state is damaged: {file.path} has no row {token!r}.")
            held = (*reader.names, *reader.named_range, *self.summary.partitions[file.path])
            unknown = [n for n in held if self.summary.infers(n) and n not in self.summary.spec]
            first = bisect_right(reader.starts, start) - 1
            names = [*self.schema, *unknown]
            for part, number in reader.row_groups(names, first):
                yield from self._group(part, number, start, names)

    def _group(
        self, reader: ParquetFile, number: int, start: int, names: list[str]
    ) -> Iterator[Piece | Damage]:
        row, stop = reader.starts[number : number + 2]
        try:
            for first, batch in reader.batches(number, names):
                row = first + batch.num_rows
                if row <= start:
                    continue
                table = self.summary.completed(batch, reader, first).slice(max(0, start - first))
                first = max(first, start)
                locate = _rows_from(reader, first)
                yield from fitting_pieces(table, self._converted, locate, partial(add, first))
        except DataError as error:
            yield Damage.of(error, max(1, stop - row))

    def _converted(self, table: ArrowTable) -> Any:
        table = schema.as_inferred(table, self.summary.infers, self.summary.as_found)
        return to_columns(table, self.schema)


def _partition_values(files: Files, paths: Any) -> dict[str, dict[str, Any]]:
    """For each file's path, its values. A key is a whole number if all its values are."""
    if isinstance(paths, (str, os.PathLike)):
        # The folders that the user spelt out say where the data is, not what it holds.
        given = os.fspath(paths)
        spelt = re.split(_PATTERN, given)[0] if re.search(_PATTERN, given) else given + "/"
        found = {file.path: dict(_pairs(file.path)[len(_pairs(spelt)) :]) for file in files}
    else:
        found = {file.path: dict(_pairs(file.name)) for file in files}
    for key in {key for values in found.values() for key in values}:
        known = [values for values in found.values() if values.get(key) is not None]
        if all(_WHOLE_NUMBER.fullmatch(values[key]) for values in known):
            for values in known:
                values[key] = int(values[key])
    return found


def _pairs(path: str) -> list[tuple[str, Any]]:
    parts = (folder.partition("=") for folder in path.replace(os.sep, "/").split("/")[:-1])
    return [
        (unquote(key), None if value == _MISSING else unquote(value))
        for key, equals, value in parts
        if key and equals
    ]
