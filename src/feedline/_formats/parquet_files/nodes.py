"""The indexed and the streaming source of Parquet files."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any

from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.length import Length
from feedline._core.node import Node, Source
from feedline._core.positions import Positions
from feedline._core.row_mapping import FileRows
from feedline._core.spec import spec_text
from feedline._core.stage import Run
from feedline._core.structure import Path
from feedline._formats.arrow.convert import to_columns
from feedline._formats.arrow.layouts import ArrowTable
from feedline._formats.arrow.reading import Locate, check_as_inferred, fitting_pieces, storable
from feedline._formats.file_format import FileColumns
from feedline._formats.file_stream import Damage, FileStream, Piece, ragged_paths
from feedline._formats.parquet_files.file import ParquetFile, opened
from feedline._formats.parquet_files.survey import ParquetSource
from feedline._storage.cached_columns import cached_columns
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File
from feedline._storage.progress import progress_bar
from feedline.errors import DataError, StateError


def _rows_from(reader: ParquetFile, first: int) -> Locate:
    return lambda row: reader.locate(first + row)


@dataclass(frozen=True, eq=False, repr=False)
class ParquetRows(Source):
    """Length and spec come from the footers. A column is unpacked when it is first read."""

    source: ParquetSource
    schema: dict[str, Any]

    name = "read_parquet"

    def arguments(self) -> str:
        return self.source.files.arguments()

    def notes(self) -> list[str]:
        files = self.source.files
        return [*files.notes(), *self.source.remarks, *files.series_notes()]

    def settings(self) -> dict[str, Any]:
        return {**self.source.files.settings(), "schema": spec_text(self.schema)}

    @cached_property
    def length(self) -> Length:
        return sum(self.source.rows_per_file)

    @property
    def spec(self) -> Any:
        return self.schema

    @cached_property
    def ragged_fields(self) -> frozenset[Path]:
        return ragged_paths(self.schema)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.source.class_names

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        if not keys <= self.schema.keys():
            return None
        return replace(self, schema={k: v for k, v in self.schema.items() if k in keys})

    def _over(self, columns: dict[str, Any]) -> FileColumns:
        source = self.source
        return FileColumns(
            columns, self.name, source.files, source.rows_per_file, origin=self.origin
        )

    @property
    def file_rows(self) -> FileRows:
        return self._over({}).file_rows

    def row_name(self, row: int) -> str:
        return self._over({}).row_name(row)

    def read(self, at: Positions, run: Run) -> Block:
        return self._stored().read(at, run)

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        return self._stored().read_spans(at, size, stride, run)

    def _stored(self) -> FileColumns:
        source = self.source
        with source.lock():
            if spec := {k: v for k, v in self.schema.items() if k not in source.loaded}:
                keys = sorted({key for found in source.partitions.values() for key in found})
                options = (spec, source.int96_unit, keys)
                store = cached_columns(
                    source.files, "parquet2", options, lambda writer: self._fill(writer, spec)
                )
                source.loaded.update(store.columns)
        return self._over({name: source.loaded[name] for name in self.schema})

    def _fill(self, writer: ColumnWriter, spec: dict[str, Any]) -> None:
        source = self.source
        writer.declare(spec)
        with progress_bar("Reading Parquet", source.files.size) as advance:
            for file in source.files:
                with opened(file, source.int96_unit) as reader:
                    for number in range(len(reader.groups)):
                        for first, batch in reader.batches(number, list(spec)):
                            table = source.completed(batch, reader, first)
                            writer.append(storable(table, spec, _rows_from(reader, first)))
                            advance(file.size * batch.num_rows // reader.starts[-1])


@dataclass(frozen=True, eq=False, repr=False)
class ParquetStream(FileStream):
    """A token is the number of a row in its file."""

    source: ParquetSource

    name = "read_parquet"

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.source.class_names

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        with opened(file, self.source.int96_unit) as reader:
            start = token or 0
            if start > reader.starts[-1]:
                raise StateError(f"The state is damaged: {file.path} has no row {token!r}.")
            held = (*reader.names, *reader.named_range, *self.source.partitions[file.path])
            unknown = [n for n in held if self.source.infers(n) and n not in self.source.spec]
            first = bisect_right(reader.starts, start) - 1
            for number in range(first, len(reader.groups)):
                yield from self._group(reader, number, start, [*self.schema, *unknown])

    def _group(
        self, reader: ParquetFile, number: int, start: int, names: list[str]
    ) -> Iterator[Piece | Damage]:
        row, stop = reader.starts[number : number + 2]
        try:
            for first, batch in reader.batches(number, names):
                row = first + batch.num_rows
                if row <= start:
                    continue
                table = self.source.completed(batch, reader, first).slice(max(0, start - first))
                first = max(first, start)
                locate = _rows_from(reader, first)
                yield from fitting_pieces(table, self._converted, locate, partial(add, first))
        except DataError as error:
            yield Damage.of(error, max(1, stop - row))

    def _converted(self, table: ArrowTable, locate: Locate) -> Any:
        inferred = list(filter(self.source.infers, table.schema.names))
        check_as_inferred(table.select(inferred), self.source.as_found, locate)
        return to_columns(table, self.schema, locate)
