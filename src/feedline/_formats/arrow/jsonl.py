"""JSON Lines as a file format: cuts a file into lines, and finds the types of its keys."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from feedline._core.structure import Path, leaves
from feedline._formats.arrow.convert import (
    Locate,
    fitting_pieces,
    naming_rows,
    storable,
    to_columns,
)
from feedline._formats.arrow.json_parsing import Chunk, Records, parsed
from feedline._formats.arrow.layouts import ArrowTable, ArrowType, columns_of
from feedline._formats.arrow.schema import TypeAccumulator, as_inferred
from feedline._formats.file_format import FileFormat, Places, Schema, SchemaAccumulator
from feedline._formats.file_stream import Damage, Piece, are_counts, scan_files, until_damage
from feedline._formats.in_parallel import worked_on
from feedline._formats.ranged import Runs
from feedline._formats.reader_arguments import CLOSE_NAMES, Selection
from feedline._formats.text_tables.encoding import unicode_encoding
from feedline._storage.compression import compression_of, open_unpacked, skip_to
from feedline._storage.files import File, Files, listed
from feedline._storage.progress import Advance, ignore
from feedline.errors import DataError

LONGEST_LINE = 256 << 20
_FIRST_CHUNK, _CHUNK = 64 << 10, 1 << 20
_KEYS_IN_PLAIN_CHUNK, _MOST_TIMES_LARGER = 256, 64
_STARTS_ARRAY = re.compile(rb"\s*\[\s*[{\]\n]")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_SPACE, _LINE_FEED = b" \n"
_SAMPLED_BYTES = 1 << 20
_MOST_RARE_KEYS, _CELLS_FOR_A_BYTE = 500, 16
_FROM_A_SAMPLE = "The types come from a sample. A record that contradicts them is an error."


@dataclass(frozen=True)
class JsonLines(FileFormat[Records]):
    """The format of `read_jsonl`. A token is the offset and the number of a line."""

    chosen: Selection

    name = "read_jsonl"
    row_word = "record"
    cache_kind = "jsonl5"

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

    def places(self, part: Records) -> Places | None:
        return None if part.offsets is None else Places(part.offsets, part.lines)

    def scan_runs(self, runs: Runs) -> Iterator[Records | Damage]:
        excerpt = replace(runs.file, content=runs.content, size=len(runs.content))
        return self.scan(excerpt, [0, runs.first_line], ignore)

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
        columns = {n: c for n, c in columns_of(part.table).items() if self.chosen.infers(n)}
        self.found.update(dict.fromkeys(part.table.schema.names))
        self.keys.update(path for n, c in columns.items() for path in _paths(c.type, (n,)))
        self._check_keys_are_names(file)
        self.types.add(columns, file.path)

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


def chunks_of(
    file: File, place: list[int] | None = None, advance: Advance = ignore, *, widens: bool = True
) -> Generator[Chunk, None, None]:
    """The lines from `place` on. Those before a cut or other damage come first, then the error.

    Each column of a chunk costs time. If it `widens`, records of many keys make larger chunks.
    """
    compression = compression_of(file)
    with open_unpacked(file, compression=compression) as stream:
        head = stream.read1(_FIRST_CHUNK) if compression else stream.read(_FIRST_CHUNK)  # type: ignore[attr-defined]
    found = unicode_encoding(head)
    encoding = None if found.startswith("utf-8") else found
    offset, line = place or (len(codecs.BOM_UTF8) * (found == "utf-8-sig"), 1)
    ends_in_return = b"\r" in head[:-4] and b"\n" not in head
    is_array = bool(_STARTS_ARRAY.match(head.decode(found, "ignore").encode()))
    unit = "record" if is_array else "line"
    with open_unpacked(file, compression=compression, advance=advance) as stream:
        skip_to(stream, offset)
        pieces = _pieces(stream, file, encoding)
        if is_array:
            pieces = as_lines(pieces, file.path)
        elif ends_in_return:
            pieces = (piece.replace(b"\r", b"\n") for piece in pieces)
        try:
            for data in _whole_lines(pieces, widens):
                yield Chunk(data, line, None if encoding or is_array else offset, unit)
                offset += len(data)
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        except _TooLong:
            raise DataError(
                f"{unit.title()} {line:,} of {file.path} is longer than {LONGEST_LINE >> 20} MB.\n"
                "  JSON Lines has one object a line. Is this another kind of file?"
            ) from None
        except DataError as error:
            cause = Damage.of(error).error
            raise DataError(f"Reading stopped at {unit} {line:,}: {cause}") from None


class _TooLong(Exception):
    """A line is longer than `LONGEST_LINE`."""


def _pieces(stream: BinaryIO, file: File, encoding: str | None) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    read = getattr(stream, "read1", stream.read)
    try:
        while piece := read(_FIRST_CHUNK):
            yield decoder.decode(piece).encode() if decoder else piece
        if decoder:
            decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise DataError(f"{file.path} starts as {encoding}, but is damaged: {error}.") from None


def _whole_lines(pieces: Iterator[bytes], widens: bool) -> Iterator[bytes]:
    held, whole, wanted = bytearray(), 0, _FIRST_CHUNK
    scale = 0 if widens else 1
    try:
        for piece in pieces:
            if (end := piece.rfind(b"\n")) >= 0:
                whole = len(held) + end + 1
            held += piece
            if len(held) - whole > LONGEST_LINE:
                raise _TooLong
            if whole and not scale:
                keys = held.count(b'":', 0, held.find(b"\n"))
                scale = min(max(1, keys // _KEYS_IN_PLAIN_CHUNK), _MOST_TIMES_LARGER)
            if whole and whole >= wanted * scale:
                yield bytes(memoryview(held)[:whole])
                del held[:whole]
                whole, wanted = 0, min(_CHUNK, 4 * wanted)
    except (DataError, _TooLong):
        if whole:
            yield bytes(held[:whole])
        raise
    if held:
        yield bytes(held if whole == len(held) else held + b"\n")


def as_lines(pieces: Iterator[bytes], path: str) -> Iterator[bytes]:
    """A line for each item of the array. Whether an item is sound JSON is left to the parser."""
    depth, in_text, has_ended, escape = 0, False, False, b""
    for piece in pieces:
        # With escapes blanked out, each quote starts or ends a text.
        blanked = (escape + piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(escape) :]
        escape = b"\\" * blanked.endswith(b"\\") if piece else escape
        signs, lines = np.frombuffer(blanked, np.uint8), np.frombuffer(piece, np.uint8).copy()
        outside = np.logical_xor.accumulate(signs == ord('"')) == in_text
        changes = _DEPTH_CHANGE[signs] * outside
        depths = depth + np.cumsum(changes, dtype=np.int64)
        lines[outside & ((signs == _LINE_FEED) | (signs == ord("\r")))] = _SPACE
        lines[(depths == 1) & (changes == 1)] = _SPACE
        lines[(depths == 1) & outside & (signs == ord(","))] = _LINE_FEED
        ends = np.flatnonzero((depths == 0) & (changes == -1))
        stop = 0 if has_ended else int(ends[0]) + 1 if len(ends) else len(piece)
        if len(ends) and not has_ended:
            lines[stop - 1], has_ended = _LINE_FEED, True
        yield lines[:stop].tobytes()
        if piece[stop:].strip():
            raise DataError(
                f"{path} goes on after the end of its JSON array.\n  It must hold one array of "
                "objects, or one object a line."
            )
        if piece:
            depth, in_text = int(depths[-1]), not outside[-1]
    if not has_ended:
        raise DataError(f"{path} ends within its JSON array. Was it cut short?")
