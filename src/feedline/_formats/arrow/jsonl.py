"""JSON Lines as a file format: its scan, and the types of its keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import pyarrow as pa

from feedline._core.structure import Path, leaves
from feedline._formats.arrow.convert import (
    Locate,
    fitting_pieces,
    naming_rows,
    storable,
    to_columns,
)
from feedline._formats.arrow.json_parsing import Chunk, Records, chunks_of, parsed
from feedline._formats.arrow.layouts import ArrowTable, ArrowType
from feedline._formats.arrow.schema import TypeAccumulator, as_inferred
from feedline._formats.file_format import FileFormat, Schema, SchemaAccumulator, scan_files
from feedline._formats.file_stream import Damage, Piece, are_counts, until_damage
from feedline._formats.in_parallel import worked_on
from feedline._formats.reader_arguments import CLOSE_NAMES, Selection
from feedline._storage.files import File, Files, listed
from feedline._storage.progress import Advance
from feedline.errors import DataError

_SAMPLED_BYTES = 1 << 20
_MOST_RARE_KEYS, _CELLS_FOR_A_BYTE = 500, 16
_FROM_A_SAMPLE = "The types come from a sample. A record that contradicts them is an error."


@dataclass(frozen=True)
class JsonLines(FileFormat[Records]):
    """The format of `read_jsonl`. A token is the offset and the number of a line."""

    chosen: Selection

    name = "read_jsonl"
    row_word = "record"
    cache_kind = "jsonl4"

    def cache_key(self) -> Any:
        chosen = self.chosen
        return chosen.columns, chosen.schema, sorted(chosen.optional), sorted(chosen.as_json)

    def is_token(self, token: Any) -> bool:
        return are_counts(token, 2)

    def scan(self, file: File, token: Any, advance: Advance) -> Iterator[Records | Damage]:
        for chunk in chunks_of(file, token, advance):
            yield from parsed(chunk, file.path, self.chosen)

    def scan_all(self, files: Files, title: str) -> Generator[tuple[int, Records], None, None]:
        def parse(item: tuple[int, Chunk]) -> list[Records | Damage]:
            return list(parsed(item[1], files[item[0]].path, self.chosen))

        chunks = scan_files(files, lambda file, advance: chunks_of(file, None, advance), title)
        # The first chunks are small, and may show that larger ones would have too many columns.
        with closing(chunks), closing(worked_on(chunks, parse, alone=2)) as results:
            for (number, _), parts in results:
                for part in parts:
                    if isinstance(part, Damage):
                        files[number].check_unchanged()
                        raise part.error
                    yield number, part

    def sample(self, file: File) -> Iterator[Records | Damage]:
        size = 0
        for chunk in chunks_of(file, widens=False):
            yield from parsed(chunk, file.path, self.chosen)
            if (size := size + len(chunk.data)) >= _SAMPLED_BYTES:
                return

    def accumulator(self, files: Files) -> _KeyAccumulator:
        return _KeyAccumulator(self.chosen, files)

    def convert(self, part: Records, file: File, schema: Schema) -> Iterator[Piece | Damage]:
        def converted(table: ArrowTable) -> Any:
            return to_columns(as_inferred(table, self.chosen.infers, schema.details), schema.spec)

        def token_at(row: int) -> list[int] | None:
            return None if part.offsets is None else [int(part.offsets[row]), int(part.lines[row])]

        return fitting_pieces(part.table, converted, _lines_of(file, part), token_at)

    def stored(self, part: Records, file: File, schema: Schema) -> list[Any]:
        with naming_rows(_lines_of(file, part)):
            table = as_inferred(part.table, self.chosen.infers, schema.details)
            return [storable(table, schema.spec)]


def _lines_of(file: File, part: Records) -> Locate:
    return lambda row: f"{part.unit} {part.lines[row]:,} of {file.path}"


class _RareKeys(DataError):
    """The records have too many different keys for each to be a column."""


class _KeyAccumulator(SchemaAccumulator[Records]):
    """Collects the keys of the records, and the types of those that were given none."""

    def __init__(self, chosen: Selection, files: Files) -> None:
        self.chosen, self.files, self.types = chosen, files, TypeAccumulator(first_wins=True)
        self.found: dict[str, None] = {}
        self.keys: set[Path] = set()
        self.rows = self.size = 0
        self.paths: set[str] = set()
        self.flat_outline: Any = None
        """The types and gaps of the last part. Another that has the same tells nothing new."""

    def add(self, part: Records, file: File) -> None:
        self.rows, self.size = self.rows + len(part.lines), self.size + part.size
        self.paths.add(file.path)
        outline = part.table.schema, [column.null_count > 0 for column in part.table.columns]
        if outline == self.flat_outline:
            self._check_keys_are_names(file)
            return
        is_flat = not any(map(pa.types.is_nested, part.table.schema.types))
        self.flat_outline = outline if is_flat else None
        names = part.table.schema.names
        table = part.table.select([i for i, name in enumerate(names) if self.chosen.infers(name)])
        self.found.update(dict.fromkeys(names))
        self.keys.update(p for field in table.schema for p in _paths(field.type, (field.name,)))
        self._check_keys_are_names(file)
        self.types.add(table, file.path)

    def is_empty(self) -> bool:
        return not self.found

    def finish(self, *, is_sample: bool) -> Schema:
        chosen, spec, as_found = self.chosen, self._spec(), self.types.as_found()
        if self.rows == len(self.paths) and _is_a_whole_table(as_found, self.rows):
            raise DataError(
                f"{min(self.paths)} has one record, which seems to be a whole table as pandas' "
                'to_json writes it.\n  Save it with to_json(path, orient="records"), or use '
                "fl.from_table(pandas.read_json(path)). If it is one record, give its fields' "
                "types in types=."
            )
        if is_sample:
            return Schema(spec, [_FROM_A_SAMPLE, *chosen.lacking(spec)], details=as_found)
        absent = [name for name in chosen.schema if name not in self.found and self.rows]
        remarks = chosen.lacking(chosen.optional.difference(absent))
        return Schema(spec, remarks, self._warnings(absent) if absent else [], as_found, self.rows)

    def _check_keys_are_names(self, file: File) -> None:
        """Objects whose keys are data, such as word counts, would need a column for every key."""
        total = len(self.keys) - len(self.chosen.columns or ())
        if total <= _MOST_RARE_KEYS or total * self.rows <= _CELLS_FOR_A_BYTE * self.size:
            return
        widest, width = Counter(path[0] for path in self.keys).most_common(1)[0]
        cure = "List the ones to read in columns="
        if width > total // 2:
            cure = (
                f"Read {widest!r} as JSON text, with types={{{widest!r}: str}}, or give it a dict "
                "of the keys to read and their types"
            )
        raise _RareKeys(
            f"There are {len(self.keys):,} different keys in the {self.rows:,} records up to "
            f"{file.path}, and each key would be a column.\n  {cure}."
        )

    def _spec(self) -> dict[str, Any]:
        chosen = self.chosen
        if not self.found and not chosen.schema:
            what = f"the keys {list(chosen.columns)!r}" if chosen.columns else "any key"
            raise DataError(
                f"{listed([file.path for file in self.files])} has no record with {what}.\n"
                "  If it may be empty, give its fields with schema=."
            )
        # A key that no record has is missing in each, unless its type cannot say so.
        lacking = chosen.optional.difference(self.found) if self.found else ()
        given = [n for n, s in chosen.schema.items() if n not in lacking or _can_be_missing(s)]
        # With the keys that were not asked for, a misspelt name is told from an absent field.
        others = self._first_keys() if len(given) < len(chosen.schema) else []
        names = chosen.names([*self.found, *given, *(k for k in others if not chosen.wants(k))])
        return chosen.spec(names, self.types.spec(list(filter(chosen.infers, names))))

    def _warnings(self, absent: list[str]) -> list[str]:
        keys = self._first_keys()
        unlisted = [key for key in keys if not self.chosen.wants(key)]
        # New rows lack the target of training's schema. Any other absence is probably a mistake.
        is_target = len(absent) == 1 and absent[0] in self.chosen.optional
        if is_target and not get_close_matches(absent[0], unlisted, 1, CLOSE_NAMES):
            return []
        return [
            f"finds no record with {listed(list(map(repr, absent)))}, whose type was given.\n"
            f"  The keys are {listed(keys, 20)}."
        ]

    def _first_keys(self) -> list[str]:
        """Those of the first records, also the ones that were not asked for."""
        form, file = JsonLines(Selection(self.chosen.step, None, {})), self.files[0]
        keys = form.accumulator(self.files)
        with suppress(_RareKeys):
            for item in until_damage(file, partial(form.sample, file)):
                if not isinstance(item, Damage):
                    keys.add(item, file)
        return list(keys.found)


def _paths(kind: ArrowType, path: Path) -> Iterator[Path]:
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if not kind.num_fields:
        yield path
    for i in range(kind.num_fields):
        yield from _paths(kind.field(i).type, (*path, kind.field(i).name))


def _is_a_whole_table(record: dict[str, Any], count: int) -> bool:
    """Whether `count` records of these fields are each a table: by column, by row, or in parts."""
    if record.keys() - {"index"} in ({"columns", "data"}, {"schema", "data"}):
        return True
    inner = {tuple(field) if isinstance(field, dict) else () for field in record.values()}
    if len(inner) != 1:
        return False
    sides = [side for side in (tuple(record), inner.pop()) if len(side) > 1]
    return any(all(map(str.isdecimal, side)) for side in sides) or (count, len(sides)) == (1, 2)


def _can_be_missing(spec: Any) -> bool:
    return all(leaf.dtype.kind not in "biu" or None in leaf.shape for leaf in leaves(spec))
