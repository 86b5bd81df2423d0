"""Decides the spec of Parquet files from their footers."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.structure import leaves
from feedline._formats.arrow.census import Census, check_names, spec_of_table
from feedline._formats.arrow.layouts import ArrowTable
from feedline._formats.arrow.selection import Selection
from feedline._formats.parquet_files.file import ParquetFile, opened
from feedline._storage.files import Files, Unavailable, listed
from feedline._storage.progress import progress_bar
from feedline.errors import DataError

_SAMPLED_FILES = 16
_ROW_LABELS = re.compile(r"__index_level_\d+__")


@dataclass(eq=False)
class Source:
    """What is known of the files. Every plan that is made from one call shares it."""

    files: Files
    partitions: dict[str, dict[str, Any]]
    chosen: Selection
    spec: dict[str, Any] = field(default_factory=dict)
    as_found: dict[str, Any] = field(default_factory=dict)
    rows_per_file: list[int] = field(default_factory=list)
    remarks: tuple[str, ...] = ()
    int96_unit: str = "ns"
    loaded: dict[str, Any] = field(default_factory=dict)
    """The stored columns of the fields that some plan has read."""
    _locks: dict[int, threading.Lock] = field(default_factory=dict)

    def lock(self) -> threading.Lock:
        """One for each process, as a fork may copy a lock that is held."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}, "loaded": {}}

    def is_row_label(self, name: str) -> bool:
        """pandas saves an index without a name as a column, which must not pass for a feature."""
        asked = name in (self.chosen.columns or self.chosen.schema)
        return bool(_ROW_LABELS.fullmatch(name)) and not asked

    def infers(self, name: str) -> bool:
        return self.chosen.infers(name) and not self.is_row_label(name)

    def with_partitions(self, batch: ArrowTable, reader: ParquetFile) -> ArrowTable:
        table = pa.Table.from_batches([batch])
        for key, value in self.partitions[reader.file.path].items():
            if key not in reader.leaves:
                table = table.append_column(key, pa.repeat(value, batch.num_rows))
        return table


def surveyed(
    files: Files,
    partitions: dict[str, dict[str, Any]],
    chosen: Selection,
    in_order: bool,
    skips: bool,
) -> Source:
    source = Source(files, partitions, chosen)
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
    def __init__(self, source: Source, in_order: bool) -> None:
        self.source, self.in_order = source, in_order
        self.census = Census()
        self.files_with: dict[str, int] = {}
        self.outlines: set[Any] = set()
        self.exact_types: dict[Any, bool] = {}
        self.int96: set[str] = set()

    def add(self, reader: ParquetFile) -> None:
        source, path = self.source, reader.file.path
        check_names(reader.names, path)
        source.rows_per_file.append(reader.starts[-1])
        folders = {k: v for k, v in source.partitions[path].items() if k not in reader.leaves}
        for name in (*reader.names, *folders):
            self.files_with[name] = self.files_with.get(name, 0) + 1
        self.int96.update(reader.int96_names)
        types = {f.name: f.type for f in reader.schema if source.infers(f.name)}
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
        found = [name for name in self.files_with if not source.is_row_label(name)]
        names = chosen.names(found or list(chosen.schema))
        source.spec = chosen.spec(names, self.census.spec(list(filter(chosen.infers, names))))
        source.as_found = self.census.as_found()
        given = [
            leaf for n in self.int96 if n in chosen.schema for leaf in leaves(chosen.schema[n])
        ]
        if any(leaf.dtype != np.dtype("datetime64[ns]") for leaf in given):
            source.int96_unit = "us"
        in_folders = {key for values in source.partitions.values() for key in values}
        remarks = {
            "Left out, as the row labels of pandas": [n for n in self.files_with if n not in found],
            "From the names of folders": [name for name in names if name in in_folders],
            "Missing in the rows of files that lack them": [
                name for name in names if self.files_with.get(name, 0) < count
            ],
        }
        source.remarks = tuple(f"{what}: {listed(n)}." for what, n in remarks.items() if n)
