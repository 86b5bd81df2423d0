"""Turns one column of text cells into values of the type that was decided for it."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.structure import Array
from feedline._formats.arrow.scalars import UnfitCell, scalars
from feedline._formats.text_tables import numerals
from feedline._formats.text_tables.cells import MISSING_MARKS
from feedline._formats.text_tables.column_types import ColumnType
from feedline._formats.text_tables.numerals import among, blanked, mask_of, matching
from feedline._formats.text_tables.options import Options
from feedline._storage.stored import PackedText


def gap_marks(options: Options) -> tuple[str, ...]:
    """A matrix has a NaN only where the file or the user says so."""
    return options.missing if options.numbers_only else (*MISSING_MARKS, *options.missing)


def values_of(
    cells: Any, wanted: ColumnType, decimal: str | None, options: Options
) -> tuple[Any, Array | None]:
    """The values, and a mask of the cells that do not fit, if there are any. Text stays Arrow."""
    dtype = wanted.spec.dtype
    if dtype.hasobject:
        return blanked(cells, among(cells, ["", *options.missing])), None
    if dtype.kind in "if" and dtype.itemsize == 8 and wanted.guards_digits and not options.missing:
        plain = numerals.plain_integers(cells)
        if plain is not None and (dtype.kind == "i" or not numerals.beyond_floats(plain).any()):
            return plain.astype(dtype, copy=False), None
    cells = numerals.trimmed(cells)
    gaps = numerals.gaps_in(cells, gap_marks(options), options.missing, decimal)
    cells = blanked(cells, gaps)
    if dtype.kind == "b":
        values, bad = _truths(cells, wanted)
    elif dtype.kind == "M":
        values, bad = _times(cells, wanted)
    else:
        values, bad = _numbers(cells, gaps, wanted, decimal)
    return values, bad if bad.any() else None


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
        except UnfitCell as cell:
            if cell.position:
                size = cell.position
            else:
                bad[start], start, size = True, start + 1, 1
    return values, bad


def _numbers(
    cells: Any, gaps: Array, wanted: ColumnType, decimal: str | None
) -> tuple[Array, Array]:
    dtype, numbers = wanted.spec.dtype, numerals.respelt(cells, decimal)
    if dtype.kind == "f":
        values, bad = numerals.floats(numbers, dtype), mask_of(numbers.is_null()) & ~gaps
        if (infinite := np.isinf(values)).any():
            bad |= infinite & ~matching(cells, "(?i)inf")
    else:
        values, exact = numerals.integers(numbers, dtype)
        bad = ~exact
    if wanted.guards_digits:
        bad |= matching(cells, numerals.CODE)
        if dtype.kind != "f":
            bad |= ~matching(numbers, numerals.WHOLE)
        elif (large := np.abs(values) >= numerals.EXACT_IN_FLOAT).any():
            whole, exact = numerals.integers(blanked(numbers, ~large), np.dtype(np.int64))
            is_rounded = numerals.beyond_floats(whole) | ~exact
            bad |= large & is_rounded & matching(numbers, numerals.WHOLE)
    return values, bad


def packed(cells: Any, holds: type) -> PackedText:
    """Arrow text as the column store takes it, with no Python object for each cell."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset).astype(np.int64)
    text = np.frombuffer(data or pa.py_buffer(b""), np.uint8)
    return PackedText(text, bounds, holds, mask_of(cells.is_null()))
