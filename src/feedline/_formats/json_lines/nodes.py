"""The indexed and the streaming source of JSON Lines files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np

from feedline._core.origin import warn
from feedline._core.structure import Index, Path, leaves
from feedline._formats.arrow.census import Census
from feedline._formats.arrow.convert import to_columns
from feedline._formats.arrow.layouts import ArrowTable, ArrowType
from feedline._formats.arrow.reading import Locate, check_as_inferred, fitting_runs, storable
from feedline._formats.arrow.selection import CLOSE_NAMES, Selection
from feedline._formats.file_columns import FileColumns
from feedline._formats.file_stream import Damage, FileStream, Piece, are_counts
from feedline._formats.json_lines.lines import chunks_of
from feedline._formats.json_lines.parsing import Records, parsed
from feedline._storage.cached_columns import cached_columns
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File, Files, Unavailable, listed
from feedline._storage.limits import memory_budget
from feedline._storage.progress import progress_bar
from feedline.errors import DataError

_SAMPLED_FILES, _SAMPLED_BYTES = 4, 1 << 20
_MOST_RARE_KEYS, _CELLS_FOR_A_BYTE = 500, 16


def _lines_of(file: File, lines: Index) -> Locate:
    return lambda row: f"line {lines[row]:,} of {file.path}"


class _RareKeys(DataError):
    """No damage to skip, as it concerns all records."""


class _Survey:
    def __init__(self, chosen: Selection) -> None:
        self.chosen, self.census = chosen, Census(first_wins=True)
        self.found: dict[str, None] = {}
        self.keys: set[Path] = set()
        self.rows = self.size = 0

    def add(self, records: Records, file: File) -> None:
        table = _inferred_part(records.table, self.chosen)
        self.found.update(dict.fromkeys(records.table.schema.names))
        self.keys.update(p for field in table.schema for p in _paths(field.type, (field.name,)))
        self.rows, self.size = self.rows + len(records.lines), self.size + records.size
        self._check_keys_are_names(file)
        self.census.add(table, file.path)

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

    def spec(self, files: Files) -> dict[str, Any]:
        chosen = self.chosen
        if not self.found and not chosen.schema:
            what = f"the keys {list(chosen.columns)!r}" if chosen.columns else "any key"
            raise DataError(
                f"{listed([file.path for file in files])} has no record with {what}.\n"
                "  If it may be empty, give its fields with schema=."
            )
        # A key that no record has is missing in each, unless its type cannot say so.
        lacking = chosen.optional.difference(self.found) if self.found else ()
        given = [n for n, s in chosen.schema.items() if n not in lacking or _can_be_missing(s)]
        # With the keys that were not asked for, a misspelt name is told from an absent field.
        others = _first_keys(files, chosen) if len(given) < len(chosen.schema) else []
        names = chosen.names([*self.found, *given, *(k for k in others if not chosen.wants(k))])
        return chosen.spec(names, self.census.spec(list(filter(chosen.infers, names))))


def _first_keys(files: Files, chosen: Selection) -> list[str]:
    """Those of the first records, also the ones that were not asked for."""
    survey = _Survey(Selection(chosen.step, None, {}))
    with suppress(_RareKeys):
        _sample(files[0], survey)
    return list(survey.found)


def _paths(kind: ArrowType, path: Path) -> Iterator[Path]:
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if not kind.num_fields:
        yield path
    for i in range(kind.num_fields):
        yield from _paths(kind.field(i).type, (*path, kind.field(i).name))


def _can_be_missing(spec: Any) -> bool:
    return all(leaf.dtype.kind not in "biu" or None in leaf.shape for leaf in leaves(spec))


def _inferred_part(table: ArrowTable, chosen: Selection) -> ArrowTable:
    return table.select([i for i, name in enumerate(table.schema.names) if chosen.infers(name)])


def indexed(files: Files, chosen: Selection) -> FileColumns:
    options = (chosen.columns, chosen.schema, sorted(chosen.optional))
    store = cached_columns(files, "jsonl2", options, partial(_fill, files, chosen))
    absent, keys = store.metadata["absent"], store.metadata["keys"]
    unlisted = [key for key in keys if not chosen.wants(key)]
    # New rows lack the target of training's schema. Any other absence is probably a mistake.
    is_target = len(absent) == 1 and absent[0] in chosen.optional
    if absent and (not is_target or get_close_matches(absent[0], unlisted, 1, CLOSE_NAMES)):
        warn(
            f"{chosen.step} finds no record with {listed(list(map(repr, absent)))}, whose "
            "type was given.\n"
            f"  The keys are {listed(keys, 20)}."
        )
    remarks = chosen.lacking(chosen.optional.difference(absent))
    rows = store.metadata["rows"]
    return FileColumns(store.columns, "read_jsonl", files, rows, remarks, row_word="record")


def _all_records(files: Files, chosen: Selection, title: str) -> Iterator[tuple[int, Records]]:
    with progress_bar(title, files.size) as advance:
        for number, file in enumerate(files):
            for chunk in chunks_of(file, advance=advance):
                for item in parsed(chunk, file.path, chosen):
                    if isinstance(item, Damage):
                        raise item.error
                    yield number, item


def _fill(files: Files, chosen: Selection, writer: ColumnWriter) -> dict[str, Any]:
    """Types come from every record, so what is too large to hold is parsed twice."""
    survey, rows, room = _Survey(chosen), [0] * len(files), memory_budget()
    held: list[tuple[int, Records]] = []
    for number, records in _all_records(files, chosen, "Scanning JSON Lines"):
        survey.add(records, files[number])
        rows[number] += len(records.lines)
        room -= records.table.get_total_buffer_size() + records.lines.nbytes + 4096
        held.append((number, records))
        if room < 0:
            held.clear()
    spec, as_found = survey.spec(files), survey.census.as_found()
    writer.declare(spec)
    kept = (held.pop(0) for _ in range(len(held)))
    for number, records in kept if room >= 0 else _all_records(files, chosen, "Reading JSON Lines"):
        locate = _lines_of(files[number], records.lines)
        check_as_inferred(_inferred_part(records.table, chosen), as_found, locate)
        writer.append(storable(records.table, spec, locate))
    absent = [name for name in chosen.schema if name not in survey.found and any(rows)]
    return {"rows": rows, "absent": absent, "keys": _first_keys(files, chosen) if absent else []}


def streamed(files: Files, chosen: Selection, on_error: str) -> JsonLinesStream:
    survey, failures = _Survey(chosen), list[DataError]()
    spread = set(np.linspace(0, len(files) - 1, _SAMPLED_FILES, dtype=int).tolist())
    for number, file in enumerate(files):
        if number in spread or not survey.found:
            failures += _sample(file, survey)[:1]
    # Other damage is met in its turn, after the rows before it.
    if failures and not survey.found and not chosen.schema:
        raise failures[0]
    spec, as_found = survey.spec(files), survey.census.as_found()
    sampled = "The types come from a sample. A record that contradicts them is an error."
    remarks = (sampled, *chosen.lacking(spec))
    return JsonLinesStream(files, spec, chosen, as_found, on_error=on_error, remarks=remarks)


def _sample(file: File, survey: _Survey) -> list[DataError]:
    failures, size = [], 0
    try:
        with closing(chunks_of(file, widens=False)) as chunks:
            for chunk in chunks:
                for item in parsed(chunk, file.path, survey.chosen):
                    if isinstance(item, Damage):
                        failures.append(item.error)
                    else:
                        survey.add(item, file)
                if (size := size + len(chunk.data)) >= _SAMPLED_BYTES:
                    break
    except (Unavailable, _RareKeys):
        raise
    except DataError as error:
        failures.append(error)
    return failures


@dataclass(frozen=True, eq=False, repr=False)
class JsonLinesStream(FileStream):
    """A token is the offset and the number of a line."""

    chosen: Selection
    as_found: dict[str, Any]
    """What the sample held, also in the fields that no later step uses."""

    name = "read_jsonl"
    row_word = "record"

    def is_token(self, token: Any) -> bool:
        return are_counts(token, 2)

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        for chunk in chunks_of(file, token):
            for item in parsed(chunk, file.path, self.chosen):
                if isinstance(item, Damage):
                    yield item
                    continue
                for run in fitting_runs(item.table, self._converted, _lines_of(file, item.lines)):
                    if isinstance(run, Damage):
                        yield run
                    else:
                        yield Piece(run[1], chunk.place_of(int(item.lines[run[0]])))

    def _converted(self, table: ArrowTable, locate: Locate) -> Any:
        check_as_inferred(_inferred_part(table, self.chosen), self.as_found, locate)
        return to_columns(table, self.schema, locate)
