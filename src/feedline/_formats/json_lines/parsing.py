"""Parses lines with pyarrow, and finds the ones that it refuses or would misread."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from feedline._core.spec import Spec
from feedline._core.structure import Index
from feedline._formats.arrow.layouts import ArrowTable, ArrowType, flat_arrays
from feedline._formats.arrow.selection import Selection
from feedline._formats.file_stream import Damage
from feedline._formats.json_lines.lines import Chunk
from feedline.errors import DataError

DEEPEST = 64
_LONG_LINE = 500_000  # Some releases of pyarrow refuse a record of more than 1 MB.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}\n'))
_LONG_INTEGER = re.compile(rb"[:,\[]\s*(-?\d{16,308})\s*(?=[,\]}])")
# Python writes these, though JSON has none, and some releases of pyarrow refuse them.
_CONSTANTS = {"NaN": None, "Infinity": np.inf, "-Infinity": -np.inf}
_NULL_ITEM = re.compile(rb"\[\s*null")


class Records(NamedTuple):
    """Consecutive records, with the types that pyarrow found in them alone."""

    table: ArrowTable
    lines: Index
    """The number of each row's line."""
    offsets: Index | None
    """Where each of those lines starts in the unpacked file, if reading can start there."""
    size: int
    """The bytes of those lines."""

    @property
    def nbytes(self) -> int:
        return int(self.table.get_total_buffer_size() + 2 * self.lines.nbytes)


class _Refused(Exception):
    """Why some lines cannot be one table. For a single line, it ends the sentence about it."""


def parsed(chunk: Chunk, path: str, chosen: Selection) -> Iterator[Records | Damage]:
    """The chunk's records in order, with `Damage` in the place of each bad line."""
    depths = _depths(chunk.data)
    lines = _object_lines(chunk)
    if lines is not None and depths.max() <= DEEPEST:
        try:
            if len(lines):
                table = _table(chunk.data, len(lines), chosen)
                yield Records(
                    table, lines + chunk.first_line, chunk.offsets_of(lines), len(chunk.data)
                )
            return
        except _Refused:
            pass
    good: list[tuple[int, bytes]] = []
    texts = zip(chunk.data.split(b"\n"), depths.tolist(), strict=False)
    for number, (text, depth) in enumerate(texts, chunk.first_line):
        try:
            # Files that were joined with cat keep their byte order marks.
            if text := text.removeprefix(b"\xef\xbb\xbf").rstrip():
                good.append((number, _tidied(text, depth, chosen)))
        except _Refused as why:
            yield from _largest_tables(good, chunk, path, chosen)
            yield _damage(number, path, why)
            good = []
    yield from _largest_tables(good, chunk, path, chosen)


def _damage(line: int, path: str, why: _Refused) -> Damage:
    return Damage(DataError(f"Cannot read line {line:,} of {path}: {why}"))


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
            yield _damage(numbers[0], path, why)
        else:
            yield from _largest_tables(lines[: len(lines) // 2], chunk, path, chosen)
            yield from _largest_tables(lines[len(lines) // 2 :], chunk, path, chosen)
    else:
        found = np.array(numbers, np.int64)
        yield Records(
            table, found, chunk.offsets_of(found - chunk.first_line), sum(map(len, texts))
        )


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
        raise _Refused(
            f"it is not JSON at column {error.pos + 1:,} ({error.msg}), near {near!r}.\n"
            f'  {hint} To leave out bad lines, pass on_error="skip".'
        ) from None
    except ValueError as error:
        raise _Refused(f"{error}.") from None
    if not isinstance(record, dict):
        shown = text[:40].decode(errors="replace")
        raise _Refused(f'it holds {shown}, where an object such as {{"x": 1}} is needed.')
    kept = {k: _as_asked(v, chosen.schema.get(k)) for k, v in record.items() if chosen.wants(k)}
    return json.dumps(kept).encode()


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
        table = _read(data, None)
        wanted = [field for field in table.schema if chosen.wants(field.name)]
        schema = pa.schema([field.with_type(_without_times(field.type)) for field in wanted])
        # pyarrow takes text for times, and loses the nulls that start a list of unknown type.
        if schema != pa.schema(wanted) or (wanted and _NULL_ITEM.search(data)):
            table = _read(data, schema)
        table = table.select(schema.names) if len(wanted) < table.num_columns else table
        table.validate()
    except (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError) as error:
        cause = str(error).removeprefix("JSON parse error: ").removesuffix(" in row 0").rstrip(".")
        cure = "To read a field as JSON text, give it the type str in types=."
        if "surrogate" in cause:
            cure = 'Half of a character was cut off. To leave out such lines, pass on_error="skip".'
        raise _Refused(f"{cause}.\n  {cure}") from None
    if table.num_rows != rows:
        raise _Refused("it holds more than one object.")
    for field in table.schema:
        if not _is_as_asked(field.type, chosen.schema.get(field.name)):
            raise _Refused(f"field {field.name!r} does not fit the type that was asked for.")
    _check_integers(table, data)
    return table


def _read(data: bytes, schema: Any) -> ArrowTable:
    is_hard_line = b"\n" not in data.strip() and (len(data) > _LONG_LINE or b"Infinity" in data)
    # pyarrow 25 miscounts the items of lists that hold nothing but nulls.
    if is_hard_line or any(_lists_nulls(field.type) for field in schema or ()):
        lines = filter(bytes.strip, data.split(b"\n"))
        records = [json.loads(line, object_pairs_hook=_without_repeats) for line in lines]
        return pa.Table.from_pylist(records, schema)
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(
            explicit_schema=schema, unexpected_field_behavior="ignore" if schema else "infer"
        ),
    )


def _lists_nulls(kind: ArrowType) -> bool:
    if pa.types.is_struct(kind):
        return any(_lists_nulls(field.type) for field in kind)
    if not pa.types.is_list(kind):
        return False
    return bool(pa.types.is_null(kind.value_type)) or _lists_nulls(kind.value_type)


def _without_times(kind: ArrowType) -> ArrowType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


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
    for name, column in zip(table.schema.names, table.columns, strict=True):
        for array in (leaf for chunk in column.chunks for leaf in flat_arrays(chunk)):
            if pa.types.is_floating(array.type):
                values = array.to_numpy(zero_copy_only=False)
                large |= dict.fromkeys(values[np.abs(values) >= 2**53].tolist(), name)
    for number in map(int, _LONG_INTEGER.findall(data)) if large else ():
        if float(number) != number and (name := large.get(float(number))) is not None:
            raise _Refused(
                f"field {name!r} has the integer {number}, of which float64 would lose "
                f"digits.\n  Read it as text, with types={{{name!r}: str}}."
                + ' A column of hashes without gaps fits "uint64".'
                * (2**63 <= number < 2**64)
            )
