"""Decides the spec of Parquet files from their footers."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.structure import leaves
from feedline._formats.arrow import metadata
from feedline._formats.arrow.census import Census, check_names, spec_of_table
from feedline._formats.arrow.convert import as_asked
from feedline._formats.arrow.layouts import ArrowTable, is_period
from feedline._formats.arrow.selection import Selection
from feedline._formats.parquet_files.file import ParquetFile, opened
from feedline._storage.files import Files, Unavailable, listed
from feedline._storage.progress import progress_bar
from feedline.errors import DataError

_SAMPLED_FILES = 16


@dataclass(eq=False)
class ParquetSource:
    """What is known of the files. Every plan that is made from one call shares it."""

    files: Files
    partitions: dict[str, dict[str, Any]]
    chosen: Selection
    spec: dict[str, Any] = field(default_factory=dict)
    as_found: dict[str, Any] = field(default_factory=dict)
    rows_per_file: list[int] = field(default_factory=list)
    remarks: tuple[str, ...] = ()
    class_names: tuple[str, ...] | None = None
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
        return self.chosen.infers(name) and not metadata.is_row_label(name, self.chosen)

    def completed(self, batch: ArrowTable, reader: ParquetFile, first: int) -> ArrowTable:
        """The rows from `first` on, with the fields that the footer and the folders' names hold."""
        pairs, count = zip(batch.schema.names, batch.columns, strict=True), batch.num_rows
        columns = {name: as_asked(column, self.chosen.schema.get(name)) for name, column in pairs}
        for name, numbers in reader.named_range.items():
            part = numbers[first : first + count]
            columns[name] = pa.array(np.arange(part.start, part.stop, part.step))
        for key, value in self.partitions[reader.file.path].items():
            if key not in reader.leaves:
                columns[key] = pa.repeat(value, count)
        return pa.table(columns) if columns else pa.Table.from_batches([batch])


def surveyed(
    files: Files,
    partitions: dict[str, dict[str, Any]],
    chosen: Selection,
    in_order: bool,
    skips: bool,
) -> ParquetSource:
    source = ParquetSource(files, partitions, chosen)
    survey = _Survey(source, in_order)
    sample: Sequence[Any] = files
    if in_order and len(files) > _SAMPLED_FILES and not all(file.is_local for file in files):
        sample = [files[i] for i in np.linspace(0, len(files) - 1, _SAMPLED_FILES, dtype=int)]
    failures = []
    with progress_bar("Reading footers", sum(file.size for file in sample)) as advance:
        for file in sample:
            try:
                with opened(file) as reader:
                    survey.add(reader)
            except DataError as error:
                if not skips or isinstance(error, Unavailable):
                    raise
                failures.append(error)
            advance(file.size)
    if len(failures) == len(sample) and not chosen.schema:
        raise failures[0]
    survey.finish()
    return source


class _Survey:
    def __init__(self, source: ParquetSource, in_order: bool) -> None:
        self.source, self.in_order = source, in_order
        self.census = Census()
        self.files_with: dict[str, int] = {}
        self.outlines: set[Any] = set()
        self.exact_types: dict[Any, bool] = {}
        self.int96: set[str] = set()
        self.ranges: set[str] = set()
        self.periods: set[str] = set()
        self.labels: dict[str, dict[tuple[str, ...], str]] = {}
        """For each class column, each list of names and the first file that has it."""

    def add(self, reader: ParquetFile) -> None:
        source, path = self.source, reader.file.path
        check_names(reader.names, path)
        source.rows_per_file.append(reader.starts[-1])
        folders = {name: numbers.start for name, numbers in reader.named_range.items()}
        folders |= {k: v for k, v in source.partitions[path].items() if k not in reader.leaves}
        for name, classes in metadata.class_labels(reader.schema, source.chosen).items():
            self.labels.setdefault(name, {}).setdefault(classes, path)
        for name in (*reader.names, *folders):
            self.files_with[name] = self.files_with.get(name, 0) + 1
        self.int96.update(reader.int96_names)
        self.ranges.update(reader.named_range)
        types = {f.name: f.type for f in reader.schema if source.infers(f.name)}
        self.periods.update(name for name, kind in types.items() if is_period(kind))
        nulls = {n: self._minds_nulls(kind) and reader.has_nulls(n) for n, kind in types.items()}
        folders = {key: value for key, value in folders.items() if source.infers(key)}
        # A column of no rows stands for its type, and one null for the nulls that it has.
        outline = {name: pa.nulls(int(bool(nulls[name])), kind) for name, kind in types.items()}
        outline |= {key: pa.array([value]) for key, value in folders.items()}
        key = tuple((name, str(array.type), array.null_count) for name, array in outline.items())
        if key not in self.outlines and (reader.starts[-1] or outline):
            self.outlines.add(key)
            self.census.add_columns(outline, path)
        for batch in self._undecided(reader, [name for name in nulls if nulls[name] is None]):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            self.census.add_columns(outline | {n: columns[n] for n in types if n in columns}, path)

    def _minds_nulls(self, kind: Any) -> bool:
        """Whether a null would change the dtype."""
        if (name := str(kind)) not in self.exact_types:
            self.exact_types[name] = False
            with suppress(DataError):
                spec = spec_of_table(pa.table({"": pa.nulls(0, kind)}), "")
                self.exact_types[name] = any(leaf.dtype.kind in "biu" for leaf in leaves(spec))
        return self.exact_types[name]

    def _undecided(self, reader: ParquetFile, names: list[str]) -> Iterator[ArrowTable]:
        """The data of the columns whose nulls the footer leaves open. A stream takes a sample."""
        if not names or (self.in_order and len(self.source.rows_per_file) > _SAMPLED_FILES):
            return
        batches = (b for n in range(len(reader.groups)) for _, b in reader.batches(n, names))
        if not self.in_order:
            yield from batches
            return
        with suppress(DataError):  # A stream meets damage in its turn.
            yield from islice(batches, 4)

    def finish(self) -> None:
        source, chosen, count = self.source, self.source.chosen, len(self.source.rows_per_file)
        found = [name for name in self.files_with if not metadata.is_row_label(name, chosen)]
        names = chosen.names(found or list(chosen.schema))
        source.spec = chosen.spec(names, self.census.spec(list(filter(chosen.infers, names))))
        source.as_found = self.census.as_found()
        source.class_names = metadata.class_names({n: self._classes(n) for n in self.labels})
        given = [leaves(chosen.schema[name]) for name in self.int96 if name in chosen.schema]
        if any(all(leaf.dtype != np.dtype("datetime64[ns]") for leaf in one) for one in given):
            source.int96_unit = "us"
        in_folders = {key for values in source.partitions.values() for key in values}
        remarks = {
            metadata.LEFT_OUT: sorted(self.files_with.keys() - set(found)),
            metadata.FROM_INDEX: [name for name in names if name in self.ranges],
            'Periods, given as their starts unless types= has them as "int64"': [
                name for name in names if name in self.periods
            ],
            "From the names of folders": [name for name in names if name in in_folders],
            "Missing in the rows of files that lack them": [
                name for name in names if self.files_with.get(name, 0) < count
            ],
        }
        source.remarks = tuple(f"{what}: {listed(n)}." for what, n in remarks.items() if n)
        source.remarks += tuple(chosen.lacking(names))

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
