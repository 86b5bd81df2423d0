"""The quick way through a piece that holds nothing but numbers. It changes no result."""

from collections.abc import Sequence

import numpy as np

from feedline._core.structure import Array
from feedline._formats.text_tables.cell_values import ColumnType, gap_marks, sentinels
from feedline._formats.text_tables.delimiters import asked_to_skip
from feedline._formats.text_tables.layout import Layout
from feedline._formats.text_tables.options import ONE_COLUMN, SPACES
from feedline._formats.text_tables.pieces import Piece
from feedline._kernels.text import NUMBER_DTYPES, read_numbers

Group = tuple[list[int], ColumnType]
"""The positions of some columns, and the type that they share."""

# In a table of one column, any delimiter is one too many.
_DELIMITERS = {**{sign: sign for sign in (",", ";", "\t", "|", SPACES)}, ONE_COLUMN: "|"}


def plain_numbers(
    piece: Piece, layout: Layout, groups: Sequence[Group], decimal: str
) -> list[Array] | None:
    """A matrix for each group, with a row for each line. None if anything needs a closer look."""
    kinds = _kinds(groups, layout.width)
    if kinds is None or not _has_only_rows(piece, layout):
        return None
    options, delimiter = layout.options, _DELIMITERS[layout.dialect.delimiter]
    gaps = (*gap_marks(options), "nan", "NaN")
    matrices = read_numbers(piece.data, piece.line_count, kinds, delimiter, decimal, gaps)
    if matrices is None:
        return None
    marks = sentinels([mark.replace(decimal, ".") for mark in options.missing])
    blocks = []
    for positions, wanted in groups:
        kind = kinds[positions[0]]
        block, columns = matrices[kind], np.flatnonzero(kinds == kind)
        if positions != columns.tolist():
            block = block.take(np.searchsorted(columns, positions), axis=1)
        if _may_hold(block, marks) or not _fits(block, wanted):
            return None
        blocks.append(block.astype(wanted.spec.dtype, copy=False))
    return blocks


def _kinds(groups: Sequence[Group], width: int) -> Array | None:
    """The kind of each column, if all are wanted and are numbers."""
    if sum(len(positions) for positions, _ in groups) < width:
        return None
    kinds = np.empty(width, np.uint8)
    for positions, wanted in groups:
        dtype = np.dtype(np.int64) if wanted.spec.dtype.kind in "iu" else wanted.spec.dtype
        if dtype not in NUMBER_DTYPES:
            return None
        kinds[positions] = NUMBER_DTYPES.index(dtype)
    return kinds


def _has_only_rows(piece: Piece, layout: Layout) -> bool:
    """The kernel itself gives up at an empty row, a header or a line that starts with "#"."""
    if piece.is_last or layout.dialect.delimiter not in _DELIMITERS:
        return False
    signs = (layout.dialect.quote, layout.options.comment)
    if any(sign and sign.encode() in piece.data for sign in signs):
        return False
    return not asked_to_skip(piece.lines, layout.options).any()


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
