"""Remote text tables, read by ranges after one scan."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._formats.ranged import RangedColumns
from feedline._formats.runs import (
    NotByRanges,
    RunWriter,
    cached_index,
    check_plain,
    fetch_runs,
    spec_from_json,
    spec_to_json,
)
from feedline._formats.text_tables.conversion import ColumnType, Types, converted, grouped
from feedline._formats.text_tables.layout import TableLayout, layout_of
from feedline._formats.text_tables.options import Options
from feedline._formats.text_tables.sources import (
    CACHE_KIND,
    as_fields,
    checked_parts,
    indexed_source,
    with_settled_types,
)
from feedline._formats.text_tables.table import ReaderCall, Remarks, Table
from feedline._formats.text_tables.text_file import Piece
from feedline._kernels.text import line_count, line_ends
from feedline._storage.column_store import Store
from feedline._storage.column_writer import ColumnWriter
from feedline.errors import DataError

_LAYOUT_BYTES = 256 << 10  # It holds the cells of the head.


def remote_table(call: ReaderCall) -> RemoteTable:
    def fill(writer: ColumnWriter) -> Any:
        check_plain(call.files)
        return with_settled_types(call, writer, _write_index)

    index = cached_index(call.files, f"{CACHE_KIND}_runs1", call.cache_key, fill)
    facts = index.metadata
    columns = {name: ColumnType(spec_from_json(s), given) for name, s, given in facts["columns"]}
    types = Types(columns, facts["decimals"])
    return RemoteTable(
        call.reader,
        call.files,
        facts["rows"],
        facts["remarks"],
        schema=call.spec(types),
        download=partial(indexed_source, call),
        reading=call.options,
        types=types,
        index=index,
    )


def _write_index(
    call: ReaderCall, table: Table, types: Types, writer: ColumnWriter, is_guess: bool
) -> Any:
    runs, remarks = RunWriter(call.files, writer), Remarks(types)
    heads: list[Any] = [None] * len(call.files)
    for part, result in checked_parts(call, table, types, grouped(types, 1), remarks, is_guess):
        source, piece = part.source, part.piece
        if source.token_of(piece) is None:  # The offsets are not those of the stored bytes.
            raise NotByRanges
        first = piece.offset + source.decoder.mark_size
        starts = first + np.append(0, np.flatnonzero(line_ends(piece.data)) + 1)
        runs.add(part.number, starts[result.lines - piece.first_line], result.lines)
        if piece.is_last:
            footer = result.omissions.firsts.get("as a footer")
            runs.stop = first + len(piece.data)
            if footer:
                runs.stop = int(starts[footer[0].line - piece.first_line])
            runs.head, layout = zlib.compress(source.head, 1), source.layout
            header = layout.header_text and layout.header_text.hex()
            heads[part.number] = [source.is_all_head, layout.names, header]
    columns = [(name, spec_to_json(c.spec), c.is_given) for name, c in types.columns.items()]
    facts = {"columns": columns, "decimals": types.decimals, "heads": heads}
    return {"rows": runs.finish(), "remarks": remarks.lines(), **facts}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteTable(RangedColumns):
    """Reads runs of rows by ranges, where an index says."""

    reading: Options
    types: Types
    index: Store = field(metadata={"affects_results": False})

    def _layout(self, number: int) -> TableLayout:
        """As the scan found it, from the head that the index holds."""
        head = zlib.decompress(self.index.columns["head"].take(np.array([number]))[0])
        is_whole, names, header = self.index.metadata["heads"][number]
        layout = layout_of(head, is_whole, self.reading, self.files[number].path)
        # The scan has left the footer out of the last run, and has found no second table.
        options = replace(layout.options, skip_footer=0)
        header_text = None if header is None else bytes.fromhex(header)
        return replace(layout, options=options, names=tuple(names), header_text=header_text)

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        runs = fetch_runs(self.index, self.files[number], number, start, stop)
        layout = self.fetched.heads.get(number, _LAYOUT_BYTES, partial(self._layout, number))
        text = runs.content if runs.content.endswith((b"\n", b"\r")) else runs.content + b"\n"
        types = self.types
        if isinstance(self.schema, dict):
            types = replace(types, columns={name: types.columns[name] for name in self.schema})
        piece, groups = Piece(text, runs.first_line, line_count(text), False), grouped(types, 1)
        result = converted(piece, layout, types, groups, every_misfit=False)
        if faults := result.damage | result.misfits:
            raise DataError(faults[min(faults)])
        runs.check_rows(len(result.lines))
        rows = Columns(as_fields(self.schema, groups, result.groups), runs.rows)
        return rows.slice(start - runs.first_row, stop - runs.first_row)
