"""Reads text tables in order, with the types that their first rows show."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from feedline._core.digest import LenientSetting, digest
from feedline._core.node import Node
from feedline._core.structure import map_leaves
from feedline._formats.arrow.scalars import scalars
from feedline._formats.file_stream import Damage, FileStream, Piece, are_counts
from feedline._formats.text_tables.column_types import Types
from feedline._formats.text_tables.conversion import Converted, converted, grouped
from feedline._formats.text_tables.options import AmbiguityError, Options
from feedline._formats.text_tables.remarks import Remarks
from feedline._formats.text_tables.table import ReaderCall, Table
from feedline._formats.text_tables.text_file import TextFile
from feedline._storage.files import File
from feedline.errors import DataError, PlanError

SAMPLE_BYTES = 8 << 20
_MOVE_NO_ROW, _SETTLE_THE_HEAD = ("encoding", "skip_footer"), ("header", "skip_lines", "comment")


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
                data = self._data(groups, result.groups)
                yield from self._in_order(data, result, source.token_of(piece))

    def _data(self, groups: list[list[str]], values: list[Any]) -> Any:
        if not isinstance(self.schema, dict):
            return np.ascontiguousarray(values[0])
        data: dict[str, Any] = {}
        for names, group in zip(groups, values, strict=True):
            spec = self.schema[names[0]]
            columns = [scalars(group, spec)] if spec.holds else np.ascontiguousarray(group.T)
            data.update(zip(names, columns, strict=True))
        return data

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


def _rows(data: Any, start: int, stop: int) -> Any:
    return map_leaves(lambda column: column[start:stop], data)
