"""Parses lines of JSON: natively if they are plainly spelt, and else with pyarrow.

Python reads the lines that pyarrow refuses or would misread.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from feedline._core.cached import cached_property
from feedline._core.spec import Spec
from feedline._core.structure import Index
from feedline._formats.arrow import layouts
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable, ArrowType
from feedline._formats.file_stream import Damage
from feedline._formats.reader_arguments import Selection
from feedline._kernels.text import JsonColumn, read_json_lines
from feedline.errors import DataError

DEEPEST = 64
_LONG_LINE = 500_000  # pyarrow 27 refuses a record of more than 1 MB.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
_LONG_INTEGER = re.compile(rb"[:,\[]\s*(-?\d{16,308})\s*(?=[,\]}])")
# Python writes these, though JSON has none, and pyarrow 27 refuses them.
_CONSTANTS = {"NaN": None, "Infinity": np.inf, "-Infinity": -np.inf}
# After a letter or digit, a quote can only end a text. So this NaN is a key's value, not in a text.
_NAN_VALUE = re.compile(rb'NaN(?:(?<=\w": NaN)|(?<=\w":NaN))')
_NUMBERS = {"int": pa.int64(), "float": pa.float64()}
_NULL_ITEM = re.compile(rb"\[\s*null")


@dataclass(frozen=True)
class Chunk:
    """Whole lines of a file."""

    data: bytes
    """UTF-8, in which every line ends with a line feed."""
    first_line: int
    """Counted from 1, as an editor does."""
    offset: int | None
    """In the unpacked file, if reading can start there."""
    unit: str = "line"
    """What `first_line` counts. The records of one JSON array have been put on a line each."""

    @cached_property
    def starts(self) -> Index:
        """Where each line starts, and where the last one ends."""
        return np.concatenate([[0], np.flatnonzero(np.frombuffer(self.data, np.uint8) == 10) + 1])

    def records(
        self, table: ArrowTable, lines: Index, size: int, starts: Index | None = None
    ) -> Records:
        """`lines` are counted from the chunk's first, and `starts` from its start."""
        starts = self.starts[lines] if starts is None else starts
        offsets = None if self.offset is None else self.offset + starts
        return Records(table, lines + self.first_line, offsets, size, self.unit)

    def damage(self, line: int, path: str, why: Exception) -> Damage:
        where = f"{self.unit} {self.first_line + line:,} of {path}"
        return Damage(DataError(f"Cannot read {where}: {why}"))


class Records(NamedTuple):
    """Consecutive records, with the types that pyarrow found in them alone."""

    table: ArrowTable
    lines: Index
    """The number of each row's line."""
    offsets: Index | None
    """Where each of those lines starts in the unpacked file, if reading can start there."""
    size: int
    """The bytes of those lines."""
    unit: str
    """As a chunk's."""

    @property
    def nbytes(self) -> int:
        return int(self.table.get_total_buffer_size() + 2 * self.lines.nbytes)


class _Refused(Exception):
    """Why some lines cannot be one table. For a single line, it ends the sentence about it."""


def parsed(chunk: Chunk, path: str, chosen: Selection) -> Iterator[Records | Damage]:
    """The chunk's records in order, with `Damage` in the place of each bad line."""
    if not chosen.as_json and (plain := plain_records(chunk, chosen)) is not None:
        yield plain
        return
    depths = _depths(chunk.data)
    lines = None if chosen.as_json else _object_lines(chunk)
    if lines is not None and depths.max() <= DEEPEST:
        with suppress(_Refused):
            if len(lines):
                yield chunk.records(_table(chunk.data, len(lines), chosen), lines, len(chunk.data))
            return
    good: list[tuple[int, bytes]] = []
    texts = zip(chunk.data.split(b"\n"), depths.tolist(), strict=False)
    for number, (text, depth) in enumerate(texts):
        try:
            # Files that were joined with cat keep their byte order marks.
            if text := text.removeprefix(b"\xef\xbb\xbf").rstrip():
                good.append((number, _tidied(text, depth, chosen)))
        except _Refused as why:
            yield from _largest_tables(good, chunk, path, chosen)
            yield chunk.damage(number, path, why)
            good = []
    yield from _largest_tables(good, chunk, path, chosen)


def plain_records(chunk: Chunk, chosen: Selection) -> Records | None:
    """What pyarrow would give, by the native parser. None if anything needs a closer look."""
    if (found := read_json_lines(chunk.data)) is None or not found[0].children:
        return None
    whole, lines, starts = found
    table = pa.table({column.name: _array(column) for column in whole.children})
    if chosen.columns is not None:
        table = table.select(list(filter(chosen.wants, table.schema.names)))
    if chosen.schema and _unlike_asked(table, chosen):
        return None
    return chunk.records(table, lines, len(chunk.data), starts)


def _array(column: JsonColumn) -> ArrowArray:
    kind, count = column.kind, len(column.valid)
    if kind == "null":
        return pa.nulls(count)
    children = list(map(_array, column.children))
    buffers = [_bits(np.frombuffer(column.valid, bool)) if 0 in column.valid else None]
    values = np.frombuffer(column.values, np.int64)
    if kind == "object":
        pairs = zip(column.children, children, strict=True)
        arrow_type = pa.struct([(child.name, array.type) for child, array in pairs])
    elif kind in ("list", "str"):
        arrow_type = pa.list_(children[0].type) if children else pa.string()
        buffers.append(pa.py_buffer(np.concatenate([[0], values], dtype=np.int32)))
        buffers += [] if children else [pa.py_buffer(column.text)]
    else:
        arrow_type = _NUMBERS.get(kind, pa.bool_())
        buffers.append(pa.py_buffer(column.values) if kind in _NUMBERS else _bits(values))
    return pa.Array.from_buffers(arrow_type, count, buffers, children=children)


def _bits(flags: Any) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _largest_tables(
    lines: list[tuple[int, bytes]], chunk: Chunk, path: str, chosen: Selection
) -> Iterator[Records | Damage]:
    if not lines:
        return
    numbers, texts = zip(*lines, strict=True)
    try:
        table = _table(b"\n".join(texts), len(texts), chosen)
    except _Refused as why:
        if len(lines) == 1:
            yield chunk.damage(numbers[0], path, why)
        else:
            yield from _largest_tables(lines[: len(lines) // 2], chunk, path, chosen)
            yield from _largest_tables(lines[len(lines) // 2 :], chunk, path, chosen)
    else:
        yield chunk.records(table, np.array(numbers, np.int64), sum(map(len, texts)))


def _object_lines(chunk: Chunk) -> Index | None:
    """The lines that are not empty, if each has a brace at both ends."""
    text, starts = np.frombuffer(chunk.data, np.uint8), chunk.starts
    lasts = starts[1:] - 2
    lasts -= text[lasts] == ord("\r")
    lines = np.flatnonzero(lasts >= starts[:-1])
    braced = (text[starts[lines]] == ord("{")) & (text[lasts[lines]] == ord("}"))
    return lines if braced.all() else None


def _depths(data: bytes) -> Index:
    """How deeply each line nests. pyarrow would follow any depth, until its stack overflows."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_STRUCTURE).replace(b'""', b""), np.uint8)
    ends = np.flatnonzero(marks == ord("\n"))
    sizes = np.diff(ends, prepend=-1)

    def within_line(steps: Any) -> Index:
        total = np.cumsum(steps, dtype=np.int64)
        total -= np.repeat(np.concatenate([[0], total[ends[:-1]]]), sizes)
        return total

    opens, closes = ((marks | 32) == ord(brace) for brace in "{}")  # The bit makes [ of {.
    outside_text = within_line(marks == ord('"')) % 2 == 0
    steps = (opens.view(np.int8) - closes.view(np.int8)) * outside_text
    return np.maximum.reduceat(within_line(steps), ends - sizes + 1)


def _wants_text(spec: Any) -> bool:
    """pyarrow has no unsigned integers in JSON, so they are converted from text too."""
    return isinstance(spec, Spec) and (spec.holds is str or spec.dtype == np.uint64)


def _tidied(text: bytes, depth: int, chosen: Selection) -> bytes:
    """One line, read by Python, whose complaints are clearer, and written as pyarrow needs it."""
    if depth > DEEPEST:
        raise _Refused(f"it nests {depth:,} levels deep, and the limit is {DEEPEST}.")
    try:
        record = json.loads(
            text.decode(), object_pairs_hook=_without_repeats, parse_constant=_CONSTANTS.get
        )
    except UnicodeDecodeError as error:
        raise _Refused(
            f"byte {error.start + 1:,} is not UTF-8.\n  Save the file as UTF-8."
        ) from None
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 30) : error.pos + 20]
        hint = "Each line must be one whole JSON object."
        if text.strip() == b"{":
            hint += " To undo pretty-printing, use: jq -c ."
        elif text.lstrip().startswith((b"//", b"/*", b"```")):
            hint = "JSON has no comments or code fences: delete them."
        raise _Refused(
            f"it is not JSON at column {error.pos + 1:,} ({error.msg}), near {near!r}.\n"
            f'  {hint} To leave out bad lines, pass on_error="skip".'
        ) from None
    except ValueError as error:
        raise _Refused(f"{error}.") from None
    if not isinstance(record, dict):
        shown = text[:40].decode(errors="replace")
        raise _Refused(f'it holds {shown}, where an object such as {{"x": 1}} is needed.')
    wanted = ((k, None if k in chosen.as_json else v) for k, v in record.items() if chosen.wants(k))
    kept = {k: _as_asked(v, chosen.schema.get(k)) for k, v in wanted}
    if chosen.as_json:
        whole = json.loads(text) if b"NaN" in text else record
        kept |= {k: _json_text(whole[k]) for k in chosen.as_json if k in whole}
    return json.dumps(kept).encode()


def _json_text(value: Any) -> str | None:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    # Half of a surrogate pair is no UTF-8, and so stays an escape.
    return None if value is None else text.encode(errors="backslashreplace").decode()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = next(key for i, (key, _) in enumerate(pairs) if key != [*record, None][i])
        raise ValueError(f"it has the key {twice!r} twice")
    return record


def _as_asked(value: Any, spec: Any, depth: int = 0) -> Any:
    if spec is None or value is None:
        return value
    if isinstance(value, dict) and isinstance(spec, dict):
        return {
            key: _as_asked(item, spec[key], depth) for key, item in value.items() if key in spec
        }
    if isinstance(value, list) and (isinstance(spec, dict) or depth < len(spec.shape)):
        return [_as_asked(item, spec, depth + 1) for item in value]
    if _wants_text(spec) and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return value


def _table(data: bytes, rows: int, chosen: Selection) -> ArrowTable:
    try:
        data.isascii() or data.decode()
        data = _NAN_VALUE.sub(b"null", data) if b"NaN" in data else data
        table = _read(data, None)
        wanted = [field for field in table.schema if chosen.wants(field.name)]
        schema = pa.schema([layouts.retyped(field, _without_times) for field in wanted])
        # pyarrow takes text for times, and loses the nulls that start a list of unknown type.
        if schema != pa.schema(wanted) or (wanted and _NULL_ITEM.search(data)):
            table = _read(data, schema)
        table = table.select(schema.names) if len(wanted) < table.num_columns else table
        table.validate()
    except (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError) as error:
        cause = str(error).removeprefix("JSON parse error: ").removesuffix(" in row 0").rstrip(".")
        cure = "To read a field as JSON text, give it the type str in types=."
        # pyarrow 27 names no cause, but it is the only fault of a text that Python has read.
        if "surrogate" in cause or "STRING_ERROR" in cause:
            cause = "The surrogate pair in string is invalid"
            cure = 'Half of a character was cut off. To leave out such lines, pass on_error="skip".'
        raise _Refused(f"{cause}.\n  {cure}") from None
    if table.num_rows != rows:
        raise _Refused("it holds more than one object.")
    if unlike := _unlike_asked(table, chosen):
        raise _Refused(f"field {unlike[0]!r} does not fit the type that was asked for.")
    _check_integers(table, data)
    return table


def _read(data: bytes, schema: Any) -> ArrowTable:
    is_hard_line = b"\n" not in data.strip() and (len(data) > _LONG_LINE or b"Infinity" in data)
    # pyarrow 25 miscounts the items of lists that hold nothing but nulls.
    kinds = (kind for field in schema or () for kind in layouts.types_within(field.type))
    if is_hard_line or pa.list_(pa.null()) in kinds:
        records = _loaded(data)
        table = pa.Table.from_pylist(records, schema)
        has_bools = b"true" in data or b"false" in data
        if has_bools and any(map(_has_hidden_bool, records, table.to_pylist())):
            raise ValueError("a list mixes numbers and booleans")
        return table
    try:
        return _read_json(data, schema)
    except pa.ArrowInvalid as error:
        if "BIGINT_ERROR" not in str(error):
            raise
    # pyarrow 27 refuses integers beyond 64 bits, even those that a float holds exactly.
    records = _loaded(data, lambda n: int(n) if -(2**63) <= int(n) < 2**63 else float(n))
    return _read_json("\n".join(map(json.dumps, records)).encode(), schema)


def _has_hidden_bool(value: Any, held: Any) -> bool:
    """Given Python's values, pyarrow takes True for 1.0 if a float comes before it."""
    if isinstance(held, dict):
        return any(_has_hidden_bool(value.get(key), item) for key, item in held.items())
    if isinstance(held, list):
        return any(map(_has_hidden_bool, value, held))
    return isinstance(value, bool) and not isinstance(held, bool)


def _loaded(data: bytes, parse_int: Callable[[str], Any] = int) -> list[Any]:
    lines = filter(bytes.strip, data.split(b"\n"))
    return [json.loads(x, object_pairs_hook=_without_repeats, parse_int=parse_int) for x in lines]


def _read_json(data: bytes, schema: Any) -> ArrowTable:
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(
            explicit_schema=schema, unexpected_field_behavior="ignore" if schema else "infer"
        ),
    )


def _without_times(field: layouts.ArrowField) -> ArrowType:
    return pa.string() if pa.types.is_timestamp(field.type) else field.type


def _unlike_asked(table: ArrowTable, chosen: Selection) -> list[str]:
    return [f.name for f in table.schema if not _is_as_asked(f.type, chosen.schema.get(f.name))]


def _is_as_asked(kind: ArrowType, spec: Any, depth: int = 0) -> bool:
    """Whether what should be text is text already, so that 1.0 is not spelt in two ways."""
    if spec is None or pa.types.is_null(kind):
        return True
    if pa.types.is_list(kind) and (isinstance(spec, dict) or depth < len(spec.shape)):
        return _is_as_asked(kind.value_type, spec, depth + 1)
    if pa.types.is_struct(kind) and isinstance(spec, dict):
        return all(_is_as_asked(field.type, spec.get(field.name), depth) for field in kind)
    return not _wants_text(spec) or bool(pa.types.is_string(kind))


def _check_integers(table: ArrowTable, data: bytes) -> None:
    """pyarrow rounds a long integer in silence if it is beyond int64, or stands among floats."""
    large: dict[float, str] = {}
    for name, column in layouts.columns_of(table).items():
        for array in (leaf for chunk in column.chunks for leaf in layouts.flat_arrays(chunk)):
            if pa.types.is_floating(array.type):
                values = array.to_numpy(zero_copy_only=False)
                large |= dict.fromkeys(values[np.abs(values) >= 2**53].tolist(), name)
    for number in map(int, _LONG_INTEGER.findall(data)) if large else ():
        if float(number) != number and (holder := large.get(float(number))) is not None:
            raise _Refused(
                f"field {holder!r} has the integer {number}, of which float64 would lose "
                f"digits.\n  Read it as text, with types={{{holder!r}: str}}."
                + ' A column of hashes without gaps fits "uint64".'
                * (2**63 <= number < 2**64)
            )
