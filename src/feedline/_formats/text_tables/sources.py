"""The two sources of text tables: stored columns, and a stream.

Both guess the types from the first rows, which nearly always hold. If a later cell contradicts
them, the indexed source counts every row and starts again, so it never depends on the guess.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from feedline._core.digest import LenientSetting, digest
from feedline._core.node import Node
from feedline._core.spec import Spec, reshaped
from feedline._core.structure import map_leaves
from feedline._formats.arrow.convert import scalars
from feedline._formats.file_format import FileColumns
from feedline._formats.file_stream import Damage, FileStream, Piece, are_counts
from feedline._formats.in_parallel import worked_on
from feedline._formats.text_tables.conversion import Converted, Types, converted, grouped, packed
from feedline._formats.text_tables.options import AmbiguityError, Options
from feedline._formats.text_tables.table import Part, ReaderCall, Remarks, Table
from feedline._formats.text_tables.text_file import TextFile
from feedline._storage.cached_reads import cached_columns
from feedline._storage.column_groups import FEWEST_IN_A_MATRIX, named_columns
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File
from feedline.errors import DataError, PlanError

CACHE_KIND = "text5"
"""Its number rises whenever a file could be read differently than before."""
GUESS_BYTES, SAMPLE_BYTES = 1 << 20, 8 << 20
"""How much the indexed source, and the stream, take their types from."""
_SPARE = 1.1  # Later rows may be shorter than the first.
_MOVE_NO_ROW, _SETTLE_THE_HEAD = ("encoding", "skip_footer"), ("header", "skip_lines", "comment")


class _Contradicted(Exception):
    """The types that the first rows suggested do not hold."""


def indexed_source(call: ReaderCall) -> Node:
    fill = partial(with_settled_types, call, store=_store)
    store = cached_columns(call.files, CACHE_KIND, call.cache_key, fill)
    facts = store.metadata
    source = (call.reader, call.files, facts["rows"], facts["remarks"])
    if call.options.numbers_only:
        return FileColumns(store.columns[0], *source)
    return FileColumns(named_columns(store.columns, facts["groups"], facts["order"]), *source)


def with_settled_types(
    call: ReaderCall,
    writer: ColumnWriter,
    store: Callable[[ReaderCall, Table, Types, ColumnWriter, bool], Any],
) -> Any:
    """What `store` returns. Its last argument says that the types are a guess."""
    table = Table(call.files, call.options)
    counts = table.counted(call.given(table), GUESS_BYTES)
    if not counts.is_complete:
        with suppress(_Contradicted):
            try:
                guess = call.types(table, counts)
            except DataError:  # Later rows may settle what these leave open.
                raise _Contradicted from None
            if not guess.could_change:
                return store(call, table, guess, writer, True)
        writer.clear()
        counts = table.counted(call.given(table), None)
    return store(call, table, call.types(table, counts), writer, False)


def _store(
    call: ReaderCall, table: Table, types: Types, writer: ColumnWriter, is_guess: bool
) -> Any:
    is_matrix = call.options.numbers_only
    groups = grouped(types, 1 if is_matrix else FEWEST_IN_A_MATRIX)
    specs = [types.columns[names[0]].spec for names in groups]
    shapes = [(len(names),) if is_matrix or len(names) > 1 else () for names in groups]

    def storable(values: list[Any]) -> list[Any]:
        return list(map(_storable, values, specs, shapes))

    writer.declare(tuple(map(reshaped, specs, shapes)))
    rows, remarks = [0] * len(call.files), Remarks(types)
    with closing(checked_parts(call, table, types, groups, remarks, is_guess, storable)) as parts:
        for number, (part, result) in enumerate(parts):
            if number == 0 and part.piece.data:
                size = sum(file.size for file in call.files)
                writer.expect(int(_SPARE * size * len(result.lines) / len(part.piece.data)))
            writer.append(tuple(result.groups))
            rows[part.number] += len(result.lines)
    return {"rows": rows, "remarks": remarks.lines(), "groups": groups, "order": [*types.columns]}


def checked_parts(
    call: ReaderCall,
    table: Table,
    types: Types,
    groups: list[list[str]],
    remarks: Remarks,
    is_guess: bool,
    finish: Callable[[list[Any]], list[Any]] = list,
) -> Generator[tuple[Part, Converted], None, None]:
    """Every piece with its sound rows. `finish` works on their groups, on the threads."""

    def convert(part: Part) -> Converted:
        result = converted(part.piece, part.source.layout, types, groups, every_misfit=False)
        result.groups = finish(result.groups)
        return result

    with (
        closing(table.parts(f"Reading {call.files[0].name}")) as parts,
        closing(worked_on(parts, convert)) as results,
    ):
        for part, result in results:
            layout = part.source.layout
            if is_guess and (result.misfits or _may_hide_thousands(part, types)):
                raise _Contradicted
            if faults := result.damage | result.misfits:
                raise DataError(faults[min(faults)])
            yield part, result
            remarks.add_omissions(layout, result.omissions)
            if part.piece.is_last:
                remarks.add_file(layout, part.source.decoder.encoding)
                remarks.add_ending(layout, part.piece.data)


def _storable(group: Any, spec: Spec, shape: tuple[int, ...]) -> Any:
    if spec.holds:
        return packed(group, spec.holds)
    return np.ascontiguousarray(group).reshape(len(group), *shape)


def _may_hide_thousands(part: Part, types: Types) -> bool:
    """Between semicolons, 1.234 must not pass while no number has shown the decimal mark."""
    layout = part.source.layout
    is_open = not layout.options.decimal and not types.decimals.get(";")
    return is_open and layout.dialect.delimiter == ";" and b"." in part.piece.data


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
                TextFile(file, options).close()
        except DataError as error:
            return isinstance(error, AmbiguityError)
        return False

    def is_token(self, token: Any) -> bool:
        match token:
            case (*place, None | "utf-8"):
                return are_counts(place, 2)
        return False

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        try:
            yield from self._pieces(file, token)
        except AmbiguityError as error:
            if self.on_error == "skip":  # A DataError would be skipped, with the rest of the file.
                raise PlanError(str(error)) from None
            raise

    def _pieces(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        types = self.types
        if isinstance(self.schema, dict):
            types = replace(types, columns={name: types.columns[name] for name in self.schema})
        groups, skips = grouped(types, 1), self.on_error == "skip"
        with closing(self.table.opened(file)) as source:
            for piece in source.pieces(token):
                result = converted(piece, source.layout, types, groups, every_misfit=skips)
                data = as_fields(self.schema, groups, result.groups)
                yield from self._in_order(data, result, source.token_of(piece))

    def _in_order(self, data: Any, result: Converted, token: Any) -> Iterator[Piece | Damage]:
        """The runs of good rows, with the damage between them."""
        faults, start = result.damage | result.misfits, 0
        for line in [*sorted(faults), None]:
            stop = len(result.lines) if line is None else int(np.searchsorted(result.lines, line))
            if start < stop:
                yield Piece(_rows(data, start, stop), token)
            if line is not None:
                yield Damage(DataError(faults[line]))
            start, token = stop + (line in result.misfits), None


def as_fields(schema: Any, groups: list[list[str]], values: list[Any]) -> Any:
    """An element's structure, from the values of each group of columns."""
    if not isinstance(schema, dict):
        return np.ascontiguousarray(values[0])
    data: dict[str, Any] = {}
    for names, group in zip(groups, values, strict=True):
        spec = schema[names[0]]
        columns = [scalars(group, spec)] if spec.holds else np.ascontiguousarray(group.T)
        data.update(zip(names, columns, strict=True))
    return {name: data[name] for name in schema}


def _rows(data: Any, start: int, stop: int) -> Any:
    return map_leaves(lambda column: column[start:stop], data)
