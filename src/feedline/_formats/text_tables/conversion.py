"""Turns a piece into columns and matrices, and names each cell that does not fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.structure import Array, Index
from feedline._formats.text_tables.cell_values import ColumnType, gap_marks, sentinels, values_of
from feedline._formats.text_tables.cells import Look, look_of, shown
from feedline._formats.text_tables.column_types import Types
from feedline._formats.text_tables.delimiters import asked_to_skip
from feedline._formats.text_tables.layout import TableLayout
from feedline._formats.text_tables.options import ONE_COLUMN, SPACES, AmbiguityError
from feedline._formats.text_tables.parsing import Omissions, parsed
from feedline._formats.text_tables.text_file import Piece
from feedline._kernels.text import NUMBER_DTYPES, read_numbers

Group = tuple[list[int], ColumnType]
"""The positions of some columns, and the type that they share."""

# In a table of one column, any delimiter is one too many.
_DELIMITERS = {**{sign: sign for sign in (",", ";", "\t", "|", SPACES)}, ONE_COLUMN: "|"}


def plain_numbers(
    piece: Piece, layout: TableLayout, groups: Sequence[Group], decimal: str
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


def _has_only_rows(piece: Piece, layout: TableLayout) -> bool:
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


def grouped(types: Types, fewest: int) -> list[list[str]]:
    """Numeric columns of one type go together if there are so many. The others stand alone."""
    alike: dict[ColumnType | str, list[str]] = {}
    for name, column in types.columns.items():
        alike.setdefault(name if column.spec.holds else column, []).append(name)
    groups = []
    for names in alike.values():
        groups += [names] if len(names) >= fewest else [[name] for name in names]
    return groups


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
    if (blocks := plain_numbers(piece, layout, chosen, decimal or ".")) is not None:
        return Converted(blocks, piece.lines, Omissions(), {}, {})
    batch, rows = parsed(piece, layout)
    results, faults = [], []
    for positions, wanted in chosen:
        # One call for all of a group's columns, since a call costs as much as a thousand cells.
        columns = [batch.column(position) for position in positions]
        joined = pa.concat_arrays(columns) if len(columns) > 1 else columns[0]
        values, bad = values_of(joined, wanted, decimal, options)
        shape = (len(positions), len(batch))
        results.append(values if wanted.spec.holds else values.reshape(shape).T)
        if bad is not None:
            # Of the cells that do not fit a float, only a rounded one has a finite value.
            is_rounding = options.numbers_only and not wanted.is_given
            for row in np.flatnonzero(bad.reshape(shape).any(axis=0))[
                : None if every_misfit else 1
            ]:
                position = min(np.compress(bad.reshape(shape)[:, row], positions).tolist())
                line, cell = int(rows.lines[row]), batch.column(position)[row].as_py()
                value = results[-1][row, positions.index(position)] if is_rounding else 0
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
