"""Converts text cells to columns and matrices, and names each cell that does not fit."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.cached import cached_property
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._core.values import UnfitValue
from feedline._formats.arrow.convert import scalars
from feedline._formats.text_tables.layout import TableLayout, asked_to_skip
from feedline._formats.text_tables.options import ONE_COLUMN, SPACES, AmbiguityError, Options
from feedline._formats.text_tables.parsing import Omissions, parsed
from feedline._formats.text_tables.records import (
    MISSING_MARKS,
    Look,
    grouping_pattern,
    look_of,
    number_pattern,
    shown,
)
from feedline._formats.text_tables.text_file import Piece
from feedline._kernels.text import NUMBER_DTYPES, TEXT, UNWANTED, is_utf8, read_cells
from feedline._storage.column_groups import fits_a_matrix, grouped_by
from feedline._storage.column_store import PackedText
from feedline.errors import DataError

_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT64 = 2**24, 2**53
_FIRST_TRIED = 64
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


@dataclass(frozen=True)
class ColumnType:
    """What a column becomes. Unless the user gave it, it must keep the digits of whole numbers."""

    spec: Spec
    is_given: bool = False

    def may_round(self, values: Array) -> bool:
        """Whether one of these floats is so large that its cell needs a look."""
        if self.is_given or not values.size:
            return False
        limit = _EXACT_IN_FLOAT32 if values.dtype == np.float32 else _EXACT_IN_FLOAT64
        return bool(np.fmax.reduce(values, None) >= limit or np.fmin.reduce(values, None) <= -limit)


@dataclass
class Types:
    """What was decided for a whole table."""

    columns: dict[str, ColumnType]
    decimals: dict[str, str | None]
    """By delimiter. None where no number has shown it."""
    notes: list[str] = field(default_factory=list)
    could_change: bool = False
    """Whether more rows could change it without failing to convert."""


class Numbers:
    """Text cells read as numbers, with one decimal mark. A null cell is no number.

    Finding a column's type and converting it both go by this, so the two always agree. While the
    decimal mark is unknown, 1,234 is not taken for a number.
    """

    def __init__(self, cells: Any, decimal: str | None, dtype: np.dtype[Any] = _FLOAT64) -> None:
        self.cells = self.text = cells
        kind = pa.float32() if dtype == np.float32 else pa.float64()
        values = _cast(cells, kind) if decimal != "," else None
        if values is None:
            self.text = _respelt(cells, decimal)
            values = self.text.cast(kind)
        self.floats: Array = np.require(values.to_numpy(zero_copy_only=False), requirements="W")
        self.valid = mask_of(self.text.is_valid())

    @cached_property
    def whole(self) -> Array:
        """Those that are written without a fraction or an exponent."""
        return matching(self.text, "^[-+]?[0-9]+$")

    @cached_property
    def codes(self) -> Array:
        """Those such as 08123, which as a number would lose their zero."""
        # The pattern is slow, and few columns need it.
        if _has_leading_zero(self.cells, np.flatnonzero(self.floats == np.trunc(self.floats))):
            return matching(self.cells, "^[-+]?0[0-9]+$")
        return np.zeros(len(self.cells), bool)

    @cached_property
    def inexact(self) -> Array:
        """The whole numbers past 2^53, which float64 cannot tell from their neighbours."""
        large: Array = np.abs(self.floats) >= _EXACT_IN_FLOAT64
        if not large.any():
            return large
        return large & self.whole & ~matching(self.text, f"^[-+]?{_EXACT_IN_FLOAT64}$")

    def rounded_in_float32(self) -> Array:
        """Timestamps and identifiers, whose last digits would change. 6.02e23 has none to lose."""
        exact = Numbers(self.text, ".").floats
        with np.errstate(invalid="ignore"):
            rows = np.flatnonzero(np.isfinite(self.floats) & (np.abs(exact - self.floats) >= 1))
        exact, shortest = exact[rows], self.floats[rows].astype(str).astype(np.float64)
        is_count = (exact == np.floor(exact)) & (np.abs(exact) < _EXACT_IN_FLOAT64)
        has_exponent = matching(self.text.take(rows), "[eE]")
        rounded = np.zeros(len(self.cells), bool)
        rounded[rows] = np.where(has_exponent, is_count & (shortest != exact), True)
        return rounded

    def integers(self, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """The values, and a mask of those that `dtype` holds exactly."""
        if (values := _cast(self.text, pa.from_numpy_dtype(dtype))) is not None:
            return np.array(values.fill_null(0).to_numpy()), self.valid
        near, limits = self.floats, np.iinfo(dtype)
        large = np.flatnonzero(np.isfinite(near) & (np.abs(near) >= _EXACT_IN_FLOAT64))
        exact = (near == np.floor(near)) & (near >= limits.min) & (near <= limits.max)
        exact[large] = False
        result: Array = np.where(exact, near, 0).astype(dtype)
        for row, text in zip(large.tolist(), self.text.take(large).to_pylist(), strict=True):
            if limits.min <= (value := Decimal(text)) <= limits.max and value == int(value):
                result[row], exact[row] = int(value), True
        return result, exact


def _cast(cells: Any, kind: Any) -> Any:
    """None unless pyarrow reads every cell. That is far quicker than a pattern."""
    try:
        if len(cells) > _FIRST_TRIED:  # pyarrow goes on after a failure, and words each one.
            cells.slice(0, _FIRST_TRIED).cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _respelt(cells: Any, decimal: str | None) -> Any:
    """Numbers as pyarrow reads them, and null for any other cell."""
    is_number = matching(cells, number_pattern(decimal or "."))
    if decimal is None:
        is_number &= ~matching(cells, ",")
    cells = blanked(cells, ~is_number)
    cells = pc.replace_substring_regex(cells, grouping_pattern(decimal or "."), "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")


def _has_leading_zero(cells: Any, rows: Index | slice = slice(None)) -> bool:
    """Whether one of these numbers has, after any sign, a 0 that a digit or a letter follows."""
    text, bounds = _bytes_of(cells)
    starts, stops = bounds[:-1][rows], bounds[1:][rows]
    starts = starts + (text.take(starts) < ord("."))
    zeros = np.flatnonzero((text.take(starts) == ord("0")) & (starts + 1 < stops))
    return bool((text.take(starts[zeros] + 1) >= ord("0")).any())


def plain_integers(cells: Any) -> Array | None:
    """The values, if every cell is an int64 in plain digits."""
    values = _cast(cells, pa.int64())
    # pyarrow also takes 007 and 0x1F.
    if values is None or values.null_count or _has_leading_zero(cells):
        return None
    return np.array(values.to_numpy())


def gap_marks(options: Options) -> tuple[str, ...]:
    """A matrix has a NaN only where the file or the user says so."""
    return options.missing if options.numbers_only else (*MISSING_MARKS, *options.missing)


def sentinels(marks: Sequence[str]) -> list[float]:
    """The missing marks that are numbers, so that -200 also stands for -200.0."""
    found = []
    for mark in marks:
        with suppress(ValueError):
            found.append(float(mark))
    return found


def gaps_in(cells: Any, marks: Iterable[str], given: Sequence[str], decimal: str | None) -> Array:
    """Which cells are one of the `marks`, or of those that the user has `given`."""
    gaps = among(cells, [*marks, *given])
    if numeric := sentinels(given):
        gaps |= np.isin(Numbers(blanked(cells, gaps), decimal).floats, numeric)
    return gaps


def values_of(
    cells: Any, wanted: ColumnType, decimal: str | None, options: Options
) -> tuple[Any, Array | None]:
    """The values, and a mask of the cells that do not fit, if there are any. Text stays Arrow."""
    dtype = wanted.spec.dtype
    if dtype.hasobject:
        return blanked(cells, among(cells, ["", *options.missing])), None
    if dtype == _INT64 and not options.missing and (plain := plain_integers(cells)) is not None:
        return plain, None
    cells = trimmed(cells)
    gaps = gaps_in(cells, gap_marks(options), options.missing, decimal)
    cells = blanked(cells, gaps)
    if dtype.kind == "b":
        values, bad = _truths(cells, wanted)
    elif dtype.kind == "M":
        values, bad = _times(cells, wanted)
    elif dtype.kind == "f":
        values, bad = _floats(Numbers(cells, decimal, dtype), wanted)
        bad &= ~gaps
    else:
        numbers = Numbers(cells, decimal)
        values, exact = numbers.integers(dtype)
        bad = ~exact if wanted.is_given else ~exact | numbers.codes | ~numbers.whole
    return values, bad if bad.any() else None


def _floats(numbers: Numbers, wanted: ColumnType) -> tuple[Array, Array]:
    with np.errstate(over="ignore"):
        values, bad = numbers.floats.astype(wanted.spec.dtype, copy=False), ~numbers.valid
    if (infinite := np.isinf(values)).any():
        bad |= infinite & ~matching(numbers.cells, "(?i)inf")
    is_float32 = values.dtype == np.float32
    if wanted.may_round(values):
        bad |= numbers.rounded_in_float32() if is_float32 else numbers.inexact
    return values, bad if wanted.is_given or is_float32 else bad | numbers.codes


def _truths(cells: Any, wanted: ColumnType) -> tuple[Array, Array]:
    lower, count = pc.utf8_lower(cells), 4 if wanted.is_given else 1
    true = among(lower, ["true", "1", "yes", "t"][:count])
    return true, ~(true | among(lower, ["false", "0", "no", "f"][:count]))


def _times(cells: Any, wanted: ColumnType) -> tuple[Array, Array]:
    """Each cell that Arrow refuses costs a search, so the rows after it are taken in parts."""
    values, bad = np.zeros(len(cells), wanted.spec.dtype), np.zeros(len(cells), bool)
    start, size = 0, len(cells)
    while start < len(cells):
        try:
            values[start : start + size] = scalars(cells.slice(start, size), wanted.spec)
            start, size = start + size, size * 2
        except UnfitValue as cell:
            if cell.row:
                size = cell.row
            else:
                bad[start], start, size = True, start + 1, 1
    return values, bad


def mask_of(flags: Any) -> Array:
    flags = flags.fill_null(False) if flags.null_count else flags
    if not len(flags):
        return np.zeros(0, bool)
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1], np.uint8), bitorder="little")
    return bits[flags.offset : flags.offset + len(flags)].view(bool)


def matching(cells: Any, pattern: str) -> Array:
    return mask_of(pc.match_substring_regex(cells, pattern))


def among(cells: Any, marks: Iterable[str]) -> Array:
    """Which cells are one of the marks. Only those that end as some mark does are looked up."""
    marks, (text, bounds) = list(marks), _bytes_of(cells)
    found: Array = bounds[1:] == bounds[:-1]
    if len(text):
        is_ending = np.zeros(256, bool)
        is_ending[[mark.encode()[-1] for mark in marks if mark]] = True
        found |= is_ending.take(text.take(bounds[1:] - 1, mode="clip"))
    if len(rows := np.flatnonzero(found)):
        found[rows] = mask_of(pc.is_in(cells.take(rows), pa.array(marks, pa.string())))
    return found


def blanked(cells: Any, mask: Array) -> Any:
    """With these cells null. No text is copied."""
    if not mask.any():
        return cells
    text, bounds = _bytes_of(cells)
    valid = np.packbits(~mask & mask_of(cells.is_valid()), bitorder="little")
    buffers = list(map(pa.py_buffer, (valid, bounds, text)))
    return pa.Array.from_buffers(cells.type, len(cells), buffers)


def trimmed(cells: Any) -> Any:
    """Blanks that lay within quotes, and those that are not ASCII, are no part of a number."""
    text, bounds = _bytes_of(cells)
    # As int8, the bytes that are not ASCII lie below the blanks.
    lowest = text[bounds[0] : bounds[-1]].view(np.int8).min(initial=127)
    return cells if lowest > ord(" ") else pc.utf8_trim_whitespace(cells)


def _bytes_of(cells: Any) -> tuple[Array, Array]:
    """Arrow text's bytes, and the bounds of each cell in them."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return np.frombuffer(data or pa.py_buffer(b""), np.uint8), bounds


def packed(cells: Any, holds: type) -> PackedText:
    """Arrow text as the column store takes it, with no Python object for each cell."""
    text, bounds = _bytes_of(cells)
    return PackedText(text, bounds.astype(np.int64), holds, mask_of(cells.is_null()))


Group = tuple[list[int], ColumnType]
"""The positions of some columns, and the type that they share."""

# In a table of one column, any delimiter is one too many.
_DELIMITERS = {**{sign: sign for sign in (",", ";", "\t", "|", SPACES)}, ONE_COLUMN: "|"}


def plain_cells(
    piece: Piece, layout: TableLayout, groups: Sequence[Group], decimal: str | None
) -> list[Any] | None:
    """The groups of `Converted`, with a row for each line. None if anything needs a closer look."""
    kinds = _kinds(groups, layout.width)
    if not _has_only_rows(piece, layout) or (kinds.max() >= TEXT and not is_utf8(piece.data)):
        return None
    options, dialect, mark = layout.options, layout.dialect, decimal or "."
    gaps = (*gap_marks(options), "nan", "NaN")
    spelling = (_DELIMITERS[dialect.delimiter], mark, gaps, dialect.quote, layout.header_text)
    found = read_cells(piece.data, piece.line_count, kinds, *spelling)
    if found is None:
        return None
    marks = sentinels([given.replace(mark, ".") for given in options.missing])
    blocks = []
    for positions, wanted in groups:
        kind = kinds[positions[0]]
        block, places = found[kind], np.flatnonzero(kinds == kind).searchsorted(positions).tolist()
        if kind == TEXT:
            columns = [_arrow_text(*block[place]) for place in places]
            values, bad = _values_of_group(columns, wanted, decimal, options)
            if bad is not None:
                return None
            blocks.append(values)
            continue
        if places != list(range(block.shape[1])):
            block = block.take(places, axis=1)
        if _may_hold(block, marks) or not _fits(block, wanted):
            return None
        blocks.append(block.astype(wanted.spec.dtype, copy=False))
    return blocks


def _kinds(groups: Sequence[Group], width: int) -> Array:
    """How the kernel is to read each column. What it cannot convert is read as text."""
    kinds = np.full(width, UNWANTED, np.uint8)
    for positions, wanted in groups:
        dtype = np.dtype(np.int64) if wanted.spec.dtype.kind in "iu" else wanted.spec.dtype
        kinds[positions] = NUMBER_DTYPES.index(dtype) if dtype in NUMBER_DTYPES else TEXT
    return kinds


def _has_only_rows(piece: Piece, layout: TableLayout) -> bool:
    """The kernel itself gives up at an empty row, a header or a line that starts with "#"."""
    if piece.is_last or layout.dialect.delimiter not in _DELIMITERS:
        return False
    if (comment := layout.options.comment) and comment.encode() in piece.data:
        return False
    return not asked_to_skip(piece.lines, layout.options).any()


def _arrow_text(bounds: bytes, text: bytes) -> Any:
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(bounds) // 4 - 1, buffers)


def _values_of_group(
    columns: list[Any], wanted: ColumnType, decimal: str | None, options: Options
) -> tuple[Any, Array | None]:
    """As `values_of`, in one call, since a call costs as much as a thousand cells."""
    joined = pa.concat_arrays(columns) if len(columns) > 1 else columns[0]
    values, bad = values_of(joined, wanted, decimal, options)
    return values if wanted.spec.holds else values.reshape(len(columns), len(columns[0])).T, bad


def _may_hold(values: Array, marks: Sequence[float]) -> bool:
    """Whether a value is one of these, or may have been before it was rounded."""
    if not marks:
        return False
    with np.errstate(over="ignore"):
        rounded = np.array(marks, values.dtype if values.dtype.kind == "f" else float)
    return bool(np.isin(values, rounded).any())


def _fits(block: Array, wanted: ColumnType) -> bool:
    dtype = wanted.spec.dtype
    if dtype.kind == "f":
        return not wanted.may_round(block)
    limits = np.iinfo(dtype)
    return dtype == block.dtype or limits.min <= int(block.min()) <= int(block.max()) <= limits.max


@dataclass
class Converted:
    """The columns of one piece, and its faults."""

    groups: list[Any]
    """For each group, a matrix of its columns, or Arrow text. Rows with a misfit are still in."""
    lines: Index
    omissions: Omissions
    damage: dict[int, str]
    """By line: rows that could not be split into cells, and are not in `groups`."""
    misfits: dict[int, str]
    """By line: rows with a cell that contradicts its column's type."""

    def raise_first_fault(self) -> None:
        if faults := self.damage | self.misfits:
            raise DataError(faults[min(faults)])


def grouped(types: Types, fewest: int) -> list[list[str]]:
    """Numeric columns of one type go together if there are so many. The others stand alone."""
    kinds = {n: column if fits_a_matrix(column.spec) else n for n, column in types.columns.items()}
    return grouped_by(kinds, fewest)


def converted(
    piece: Piece,
    layout: TableLayout,
    types: Types,
    groups: Sequence[Sequence[str]],
    *,
    every_misfit: bool,
) -> Converted:
    options, where = layout.options, {name: i for i, name in enumerate(layout.names)}
    decimal = options.decimal or types.decimals.get(layout.dialect.delimiter)
    chosen = [([where[name] for name in names], types.columns[names[0]]) for names in groups]
    if (blocks := plain_cells(piece, layout, chosen, decimal)) is not None:
        return Converted(blocks, piece.lines, Omissions(), {}, {})
    batch, rows = parsed(piece, layout)
    results, faults = [], []
    for positions, wanted in chosen:
        columns = [batch.column(position) for position in positions]
        values, bad = _values_of_group(columns, wanted, decimal, options)
        results.append(values)
        if bad is None:
            continue
        bad = bad.reshape(len(positions), len(batch))
        # Of the cells that do not fit a float, only a rounded one has a finite value.
        is_rounding = options.numbers_only and not wanted.is_given
        for row in np.flatnonzero(bad.any(axis=0))[: None if every_misfit else 1]:
            position = min(np.compress(bad[:, row], positions).tolist())
            line, cell = int(rows.lines[row]), batch.column(position)[row].as_py()
            value = values[row, positions.index(position)] if is_rounding else 0
            if np.isfinite(value) and value:
                raise _rounded(cell, line, position, layout)
            faults.append((position, line, _misfit(cell, line, position, wanted, layout)))
    misfits = {line: message for _, line, message in sorted(faults, reverse=True)}
    return Converted(results, rows.lines, rows.omissions, rows.damage, misfits)


def _rounded(cell: str, line: int, position: int, layout: TableLayout) -> AmbiguityError:
    return AmbiguityError(
        f"Line {line:,} of {layout.file} has {shown(cell)} in column {position + 1}, and "
        "float32 would change its last digits.\n"
        '  Pass dtype="float64" or dtype="int64" to keep them, or dtype="float32" to round.'
    )


def _misfit(cell: str, line: int, position: int, wanted: ColumnType, layout: TableLayout) -> str:
    name, spec, look = layout.names[position], wanted.spec, look_of(cell)
    column = f"column {position + 1}" + (f" ({name!r})" if layout.header_line else "")
    what = f"Line {line:,} of {layout.file} has {shown(cell) if cell else 'nothing'} in {column}"
    as_missing = f"missing=[{shown(cell.strip())}]"
    if layout.options.numbers_only:
        cure = f"Mend the cell, or read such cells as NaN with {as_missing}"
        if spec.dtype.kind != "f" or look is Look.NUMBER:
            cure = 'Mend the cell, or pass dtype="float64"'
        if look is Look.NUMBER and "," in cell:
            cure = 'If the comma marks decimals, pass decimal=","; if thousands, decimal="."'
        more = " fl.read_csv reads tables that have text." if look is not Look.NUMBER else ""
        return f"{what}, where a number that fits {spec} is needed.\n  {cure}.{more}"
    as_text = f"read the column as text with types={{{name!r}: str}}"
    if wanted.is_given:
        problem = f"which is not the {spec} that was asked for"
    elif look in (Look.NUMBER, Look.MISSING) or spec.dtype.kind == "b":
        problem = f"which does not fit the {spec} that the other rows suggest"
    else:
        problem = "which otherwise holds numbers"
    is_whole = cell.strip().lstrip("+-").isdigit()
    if look is Look.MISSING or is_whole or (look is Look.NUMBER and spec.dtype.kind != "f"):
        cure = f'Pass types={{{name!r}: "float64"}}, or {as_text}'
    elif look is Look.NUMBER:
        cure = f'Name the decimal mark with decimal="." or decimal=",", or {as_text}'
    elif spec.dtype.kind == "M":
        cure = f"A date must be spelt as 2024-01-31. For other spellings, {as_text}"
    else:
        cure = f"Either {as_text}, or such cells as missing with {as_missing}"
    return f"{what}, {problem}.\n  {cure}."
