"""The sources of text tables: stored columns, a remote table that is read by ranges, and a stream.

All guess the types from the first rows, which nearly always hold. If a later cell contradicts them,
an indexed source counts every row and starts again, so it never depends on the guess.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._core.digest import LenientSetting, digest
from feedline._core.node import Node
from feedline._core.spec import Spec, reshaped
from feedline._core.structure import map_leaves
from feedline._formats.arrow.convert import scalars
from feedline._formats.file_stream import Damage, FileColumns, FileStream, Piece, are_counts
from feedline._formats.in_parallel import worked_on
from feedline._formats.ranged import (
    NotByRanges,
    RangedColumns,
    RunWriter,
    fetch_runs,
    index_of_runs,
)
from feedline._formats.text_tables import text_file
from feedline._formats.text_tables.conversion import (
    ColumnType,
    Converted,
    Types,
    converted,
    grouped,
    packed,
)
from feedline._formats.text_tables.layout import TableLayout, layout_of
from feedline._formats.text_tables.options import AmbiguityError, Options
from feedline._formats.text_tables.table import Part, ReaderCall, Remarks, Table
from feedline._kernels.text import line_count, line_ends
from feedline._storage.cached_reads import cached_columns
from feedline._storage.column_groups import FEWEST_IN_A_MATRIX, named_columns
from feedline._storage.column_store import Store, spec_from_json, spec_to_json
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File
from feedline.errors import DataError, PlanError

W = TypeVar("W", ColumnWriter, RunWriter)

_CACHE_KIND = "text5"
"""Its number rises whenever a file could be read differently than before."""
GUESS_BYTES, SAMPLE_BYTES = 1 << 20, 8 << 20
"""How much the indexed source, and the stream, take their types from."""
_LAYOUT_BYTES = 256 << 10  # It holds the cells of the head.
_SPARE = 1.1  # Later rows may be shorter than the first.
_MOVE_NO_ROW, _SETTLE_THE_HEAD = ("encoding", "skip_footer"), ("header", "skip_lines", "comment")


class _Contradicted(Exception):
    """The types that the first rows suggested do not hold."""


def indexed_source(call: ReaderCall) -> Node:
    fill = partial(_with_settled_types, call, _Pass.store)
    store = cached_columns(call.files, _CACHE_KIND, call.cache_key, fill)
    facts, columns = store.metadata, store.columns[0]
    if not call.options.numbers_only:
        columns = named_columns(store.columns, facts["groups"], facts["order"])
    return FileColumns(columns, call.reader, call.files, facts["rows"], facts["remarks"])


def remote_table(call: ReaderCall) -> Node:
    scan = partial(_with_settled_types, call, _Pass.index)
    index = index_of_runs(call.files, f"{_CACHE_KIND}_runs1", call.cache_key, scan)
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


def _with_settled_types(call: ReaderCall, write: Callable[[_Pass, W], Any], writer: W) -> Any:
    table = Table(call.files, call.options)
    counts = table.counted(call.given(table), GUESS_BYTES)
    if not counts.is_complete:
        with suppress(_Contradicted):
            try:
                guess = call.types(table, counts)
            except DataError:  # Later rows may settle what these leave open.
                raise _Contradicted from None
            if not guess.could_change:
                return write(_Pass(table, guess, is_guess=True), writer)
        writer.clear()
        counts = table.counted(call.given(table), None)
    return write(_Pass(table, call.types(table, counts), is_guess=False), writer)


class _Pass:
    """Converts every row, to store it or to note where it lies. Each returns the metadata."""

    def __init__(self, table: Table, types: Types, *, is_guess: bool) -> None:
        self.table, self.types, self.is_guess = table, types, is_guess
        self.remarks = Remarks(types)

    def store(self, writer: ColumnWriter) -> dict[str, Any]:
        types, files, is_matrix = self.types, self.table.files, self.table.options.numbers_only
        groups = grouped(types, 1 if is_matrix else FEWEST_IN_A_MATRIX)
        shapes = [(len(names),) if is_matrix or len(names) > 1 else () for names in groups]
        specs = tuple(map(reshaped, (types.columns[names[0]].spec for names in groups), shapes))
        writer.declare(specs)
        rows = [0] * len(files)
        with closing(self._parts(groups, specs)) as parts:
            for number, (part, result) in enumerate(parts):
                if number == 0 and (size := len(part.piece.data)):
                    writer.expect(int(_SPARE * files.size * len(result.lines) / size))
                writer.append(tuple(result.groups))
                rows[part.number] += len(result.lines)
        order = list(types.columns)
        return {"rows": rows, "remarks": self.remarks.lines(), "groups": groups, "order": order}

    def index(self, runs: RunWriter) -> dict[str, Any]:
        heads: list[Any] = [None] * len(self.table.files)
        for part, result in self._parts(grouped(self.types, 1)):
            source, piece = part.source, part.piece
            if source.token_of(piece) is None:  # The offsets are not those of the stored bytes.
                raise NotByRanges
            first = piece.offset + source.decoder.mark_size
            starts = first + np.append(0, np.flatnonzero(line_ends(piece.data)) + 1)
            runs.add(part.number, starts[result.lines - piece.first_line], result.lines)
            if piece.is_last:
                runs.stop = first + len(piece.data)
                if footer := result.omissions.firsts.get("as a footer"):
                    runs.stop = int(starts[footer[0].line - piece.first_line])
                runs.head, layout = zlib.compress(source.head, 1), source.layout
                header = layout.header_text and layout.header_text.hex()
                heads[part.number] = [source.is_all_head, layout.names, header]
        columns = [(n, spec_to_json(c.spec), c.is_given) for n, c in self.types.columns.items()]
        facts = {"columns": columns, "decimals": self.types.decimals, "heads": heads}
        return {"remarks": self.remarks.lines(), **facts}

    def _parts(
        self, groups: list[list[str]], stored: tuple[Spec, ...] = ()
    ) -> Generator[tuple[Part, Converted], None, None]:
        """Every piece with its sound rows, made ready on threads to be `stored` in these specs."""

        def convert(part: Part) -> Converted:
            layout = part.source.layout
            result = converted(part.piece, layout, self.types, groups, every_misfit=False)
            result.groups = list(map(_storable, result.groups, stored))
            return result

        with (
            closing(self.table.parts(f"Reading {self.table.files[0].name}")) as parts,
            closing(worked_on(parts, convert)) as results,
        ):
            for part, result in results:
                layout = part.source.layout
                if self.is_guess and (result.misfits or self._may_hide_thousands(part)):
                    raise _Contradicted
                result.raise_first_fault()
                yield part, result
                self.remarks.add_omissions(layout, result.omissions)
                if part.piece.is_last:
                    self.remarks.add_file(layout, part.source.decoder.encoding, part.piece.data)

    def _may_hide_thousands(self, part: Part) -> bool:
        """Between semicolons, 1.234 must not pass while no number has shown the decimal mark."""
        is_open = not self.table.options.decimal and not self.types.decimals.get(";")
        return is_open and part.source.layout.dialect.delimiter == ";" and b"." in part.piece.data


def _storable(group: Any, spec: Spec) -> Any:
    if spec.holds:
        return packed(group, spec.holds)
    shape: Any = (len(group), *spec.shape)
    return np.ascontiguousarray(group).reshape(shape)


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
        piece = text_file.Piece(text, runs.first_line, line_count(text), is_last=False)
        data, result = _fields(piece, layout, self.types, self.schema, every_misfit=False)
        result.raise_first_fault()
        runs.check_rows(len(result.lines))
        return Columns(data, runs.rows).slice(start - runs.first_row, stop - runs.first_row)


def stream_source(call: ReaderCall, on_error: str) -> Node:
    table = Table(call.files, call.options, skips_damage=on_error == "skip")
    counts = table.counted(call.given(table), SAMPLE_BYTES)
    types = call.types(table, counts)
    remarks = Remarks(types)
    for layout, encoding, omissions in counts.files.values():
        remarks.add_file(layout, encoding)
        remarks.add_omissions(layout, omissions)
    lines = remarks.lines()
    if not counts.is_complete:
        lines.append(f"The types and these notes come from the first {SAMPLE_BYTES >> 20} MB.")
    return TextStream(
        call.files,
        call.spec(types),
        call.reader,
        table,
        types,
        on_error=on_error,
        remarks=tuple(lines),
    )


@dataclass(frozen=True, eq=False, repr=False)
class TextStream(FileStream):
    """The stream of `read_csv` and `read_matrix`."""

    reader: str
    table: Table
    types: Types

    @property
    def name(self) -> str:
        return self.reader

    def settings(self) -> dict[str, Any]:
        options = digest(self.table.options.for_state())
        return {**super().settings(), "options": LenientSetting(options, self._also_fits)}

    def _also_fits(self, saved: object) -> bool:
        """Whether a state was saved without arguments that only settle a doubt about the files."""
        options = self.table.options
        for count in (1, 2, 3):
            for names in combinations(_MOVE_NO_ROW + _SETTLE_THE_HEAD, count):
                earlier = replace(options, **{name: getattr(Options, name) for name in names})
                if digest(earlier.for_state()) == saved:
                    rest = set(names) - set(_MOVE_NO_ROW)
                    # Another header shows in the schema, unless the names do not come from it.
                    shows = not (options.numbers_only or options.names)
                    return not rest or (rest == {"header"} and shows) or self._is_ambiguous(earlier)
        return False

    def _is_ambiguous(self, options: Options) -> bool:
        try:
            for file in self.files:
                text_file.TextFile(file, options).close()
        except DataError as error:
            return isinstance(error, AmbiguityError)
        return False

    def is_token(self, token: Any) -> bool:
        match token:
            case (*place, None | "utf-8"):
                return are_counts(place, 2)
        return False

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        skips = self.on_error == "skip"
        try:
            with closing(self.table.opened(file)) as source:
                for piece in source.pieces(token):
                    data, result = _fields(piece, source.layout, self.types, self.schema, skips)
                    yield from self._in_order(data, result, source.token_of(piece))
        except AmbiguityError as error:
            if skips:  # A DataError would be skipped, with the rest of the file.
                raise PlanError(str(error)) from None
            raise

    def _in_order(self, data: Any, result: Converted, token: Any) -> Iterator[Piece | Damage]:
        """The runs of good rows, with the damage between them."""
        faults, start = result.damage | result.misfits, 0
        for line in [*sorted(faults), None]:
            stop = len(result.lines) if line is None else int(np.searchsorted(result.lines, line))
            if start < stop:
                yield Piece(map_leaves(itemgetter(slice(start, stop)), data), token)
            if line is not None:
                yield Damage(DataError(faults[line]))
            start, token = stop + (line in result.misfits), None


def _fields(
    piece: text_file.Piece, layout: TableLayout, types: Types, schema: Any, every_misfit: bool
) -> tuple[Any, Converted]:
    """The rows in the structure of `schema`, which may lack some of the table's columns."""
    if isinstance(schema, dict):
        types = replace(types, columns={name: types.columns[name] for name in schema})
    groups, data = grouped(types, 1), dict[str, Any]()
    result = converted(piece, layout, types, groups, every_misfit=every_misfit)
    if not isinstance(schema, dict):
        return np.ascontiguousarray(result.groups[0]), result
    for names, group in zip(groups, result.groups, strict=True):
        spec = schema[names[0]]
        columns = [scalars(group, spec)] if spec.holds else np.ascontiguousarray(group.T)
        data.update(zip(names, columns, strict=True))
    return {name: data[name] for name in schema}, result
