"""Reads text tables into a column store.

Types are guessed from the first rows, and nearly always hold. If a later cell contradicts them,
every row is surveyed and the reading starts again, so the result never depends on the guess.
"""

from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from feedline._core.node import Node
from feedline._core.spec import Spec, reshaped
from feedline._formats.file_columns import FileColumns
from feedline._formats.text_tables.cell_values import packed
from feedline._formats.text_tables.column_types import Types
from feedline._formats.text_tables.conversion import Converted, converted, grouped
from feedline._formats.text_tables.remarks import Remarks
from feedline._formats.text_tables.request import Request
from feedline._formats.text_tables.table import Part, Table, worked_on
from feedline._formats.text_tables.wide_columns import (
    FEWEST_IN_A_MATRIX,
    WideColumns,
    named_columns,
)
from feedline._storage.cached_columns import cached_columns
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.progress import progress_bar
from feedline.errors import DataError

_CACHE_KIND = "text4"
"""Its number rises whenever a file could be read differently than before."""
GUESS_BYTES = 1 << 20


class _Contradicted(Exception):
    """The types that the first rows suggested do not hold."""


def indexed_source(request: Request) -> Node:
    store = cached_columns(request.files, _CACHE_KIND, request.cache_key, partial(_fill, request))
    facts = store.metadata
    source = (request.reader, request.files, facts["rows"], facts["remarks"])
    if request.options.numbers_only:
        return FileColumns(store.columns[0], *source)
    return WideColumns(named_columns(store.columns, facts["groups"], facts["order"]), *source)


def _fill(request: Request, writer: ColumnWriter) -> Any:
    table = Table(request.files, request.options)
    survey = table.surveyed(request.given(table), GUESS_BYTES)
    if not survey.is_complete:
        with suppress(_Contradicted):
            try:
                guess = request.types(table, survey)
            except DataError:  # Later rows may settle what these leave open.
                raise _Contradicted from None
            if not guess.could_change:
                return _store(request, table, guess, writer, is_guess=True)
        writer.clear()
        with progress_bar("Finding column types", request.files.size) as advance:
            survey = table.surveyed(request.given(table), None, advance)
    return _store(request, table, request.types(table, survey), writer, is_guess=False)


def _store(
    request: Request, table: Table, types: Types, writer: ColumnWriter, *, is_guess: bool
) -> Any:
    is_matrix = request.options.numbers_only
    groups = grouped(types, 1 if is_matrix else FEWEST_IN_A_MATRIX)
    specs = [types.columns[names[0]].spec for names in groups]
    shapes = [(len(names),) if is_matrix or len(names) > 1 else () for names in groups]

    def convert(part: Part) -> Converted:
        result = converted(part.piece, part.source.layout, types, groups, every_misfit=False)
        result.groups = list(map(_storable, result.groups, specs, shapes))
        return result

    writer.declare(tuple(map(reshaped, specs, shapes)))
    rows, remarks = [0] * len(request.files), Remarks(types)
    with (
        progress_bar(f"Reading {request.files[0].name}", request.files.size) as advance,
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
