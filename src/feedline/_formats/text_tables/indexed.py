"""Reads text tables into a column store.

Types are guessed from the first rows, and nearly always hold. If a later cell contradicts them,
every row is counted and the reading starts again, so the result never depends on the guess.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedline._core.node import Node
from feedline._core.spec import Spec, reshaped
from feedline._core.structure import Array, Index
from feedline._formats.file_columns import FileColumns
from feedline._formats.text_tables.cell_values import packed
from feedline._formats.text_tables.column_types import Types
from feedline._formats.text_tables.conversion import Converted, converted, grouped
from feedline._formats.text_tables.remarks import Remarks
from feedline._formats.text_tables.table import Part, ReaderCall, Table, worked_on
from feedline._kernels.memory import allocate
from feedline._storage.column_store import Stored
from feedline._storage.column_writer import ColumnWriter, cached_columns
from feedline._storage.progress import progress_bar
from feedline.errors import DataError

_CACHE_KIND = "text4"
"""Its number rises whenever a file could be read differently than before."""
GUESS_BYTES = 1 << 20


class _Contradicted(Exception):
    """The types that the first rows suggested do not hold."""


def indexed_source(call: ReaderCall) -> Node:
    store = cached_columns(call.files, _CACHE_KIND, call.cache_key, partial(_fill, call))
    facts = store.metadata
    source = (call.reader, call.files, facts["rows"], facts["remarks"])
    if call.options.numbers_only:
        return FileColumns(store.columns[0], *source)
    return WideColumns(named_columns(store.columns, facts["groups"], facts["order"]), *source)


def _fill(call: ReaderCall, writer: ColumnWriter) -> Any:
    table = Table(call.files, call.options)
    counts = table.counted(call.given(table), GUESS_BYTES)
    if not counts.is_complete:
        with suppress(_Contradicted):
            try:
                guess = call.types(table, counts)
            except DataError:  # Later rows may settle what these leave open.
                raise _Contradicted from None
            if not guess.could_change:
                return _store(call, table, guess, writer, is_guess=True)
        writer.clear()
        with progress_bar("Finding column types", call.files.size) as advance:
            counts = table.counted(call.given(table), None, advance)
    return _store(call, table, call.types(table, counts), writer, is_guess=False)


def _store(
    call: ReaderCall, table: Table, types: Types, writer: ColumnWriter, *, is_guess: bool
) -> Any:
    is_matrix = call.options.numbers_only
    groups = grouped(types, 1 if is_matrix else FEWEST_IN_A_MATRIX)
    specs = [types.columns[names[0]].spec for names in groups]
    shapes = [(len(names),) if is_matrix or len(names) > 1 else () for names in groups]

    def convert(part: Part) -> Converted:
        result = converted(part.piece, part.source.layout, types, groups, every_misfit=False)
        result.groups = list(map(_storable, result.groups, specs, shapes))
        return result

    writer.declare(tuple(map(reshaped, specs, shapes)))
    rows, remarks = [0] * len(call.files), Remarks(types)
    with (
        progress_bar(f"Reading {call.files[0].name}", call.files.size) as advance,
        closing(table.parts(advance)) as parts,
        closing(worked_on(parts, convert)) as results,
    ):
        for part, result in results:
            layout = part.source.layout
            if is_guess and (result.misfits or _may_hide_thousands(part, types)):
                raise _Contradicted
            if faults := result.damage | result.misfits:
                raise DataError(faults[min(faults)])
            writer.append(tuple(result.groups))
            rows[part.number] += len(result.lines)
            remarks.add_omissions(layout, result.omissions)
            if part.piece.is_last:
                remarks.add_file(layout, part.source.decoder.encoding)
                remarks.add_ending(layout, part.piece.data)
    return {"rows": rows, "remarks": remarks.lines(), "groups": groups, "order": [*types.columns]}


def _storable(group: Any, spec: Spec, shape: tuple[int, ...]) -> Any:
    if spec.holds:
        return packed(group, spec.holds)
    return np.ascontiguousarray(group).reshape(len(group), *shape)


def _may_hide_thousands(part: Part, types: Types) -> bool:
    """Between semicolons, 1.234 must not pass while no number has shown the decimal mark."""
    layout = part.source.layout
    is_open = not layout.options.decimal and not types.decimals.get(";")
    return is_open and layout.dialect.delimiter == ";" and b"." in part.piece.data


FEWEST_IN_A_MATRIX = 8
# Rows that are gathered and transposed at once, while they are in the processor's cache.
_BYTES_AT_ONCE = 512 << 10


@dataclass(eq=False)
class _OfMatrix(Stored):
    """One column of a stored matrix."""

    matrix: Stored
    position: int

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: Index) -> Array:
        column: Array = _by_column(self.matrix, rows, [self.position])[0]
        return column


@dataclass(frozen=True, eq=False, repr=False)
class WideColumns(FileColumns):
    """A table whose many columns of one dtype are a matrix, so that a random row is one read."""

    def _take(self, rows: Index) -> Any:
        wanted: dict[Stored, dict[str, int]] = {}
        for name, column in self.columns.items():
            if isinstance(column, _OfMatrix):
                wanted.setdefault(column.matrix, {})[name] = column.position
        taken: dict[str, Array] = {}
        for matrix, positions in wanted.items():
            taken.update(
                zip(positions, _by_column(matrix, rows, [*positions.values()]), strict=True)
            )
        return {n: taken[n] if n in taken else c.take(rows) for n, c in self.columns.items()}


def _by_column(matrix: Stored, rows: Index, positions: list[int]) -> Array:
    dtype, width = matrix.spec.dtype, matrix.spec.shape[0] or 1
    result = allocate((len(positions), len(rows)), dtype)
    chosen = slice(None) if positions == list(range(width)) else positions
    step = max(16, _BYTES_AT_ONCE // (width * dtype.itemsize))
    for start in range(0, len(rows), step):
        block: Any = matrix.take(rows[start : start + step])
        result[:, start : start + step] = block.T[chosen]
    return result


def named_columns(
    stored: Sequence[Stored], groups: Sequence[Sequence[str]], order: Sequence[str]
) -> Mapping[str, Stored]:
    """The columns of a store that has a column or a matrix for each group."""
    columns: dict[str, Stored] = {}
    for names, column in zip(groups, stored, strict=True):
        for position, name in enumerate(names):
            columns[name] = column if len(names) == 1 else _OfMatrix(column, position)
    return {name: columns[name] for name in order}
