"""Turns a piece into columns or a matrix, and names each cell that does not fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.structure import Array, Index
from feedline._formats.text_tables import numerals
from feedline._formats.text_tables.cell_values import gap_marks, values_of
from feedline._formats.text_tables.cells import Look, look_of, shown
from feedline._formats.text_tables.column_types import ColumnType, Types
from feedline._formats.text_tables.layout import Layout
from feedline._formats.text_tables.parsing import Shortcut, parsed
from feedline._formats.text_tables.pieces import Piece
from feedline._formats.text_tables.tidying import Omissions

_DIRECT = {np.dtype(t): pa.from_numpy_dtype(np.dtype(t)) for t in ("float32", "float64", "int64")}
# With fewer columns of integers, checking those as text is quicker than a search of the piece.
_WORTH_A_SEARCH = 8


@dataclass
class Converted:
    data: Any
    """A matrix, or a dict of arrays and of Arrow text. Rows with a misfit are still in it."""
    lines: Index
    omissions: Omissions
    damage: dict[int, str]
    """By line: rows that could not be split into cells, and are not in `data`."""
    misfits: dict[int, str]
    """By line: rows with a cell that contradicts its column's type."""


def converted(piece: Piece, layout: Layout, types: Types, *, every_misfit: bool) -> Converted:
    """The columns that `types` has, in its order."""
    options = layout.options
    decimal = options.decimal or types.decimals.get(layout.dialect.delimiter)
    wanted = {
        i: types.columns[name] for i, name in enumerate(layout.names) if name in types.columns
    }
    shortcut = Shortcut(_direct_types(piece, wanted), gap_marks(options), decimal or ".")
    batch, rows = parsed(piece, layout, shortcut)
    where = {name: i for i, name in enumerate(layout.names)}
    order = [where[name] for name in types.columns]
    is_direct = bool(shortcut.types) and batch.column(min(shortcut.types)).type != pa.string()
    direct = [i for i in order if i in shortcut.types] if is_direct else []
    blocks = _direct_blocks(batch, direct, wanted, layout)
    if blocks is None:
        batch, blocks = parsed(piece, layout, Shortcut({}, ()))[0], []
    misfits: dict[int, str] = {}
    if options.numbers_only and blocks:
        return Converted(blocks[0][1], rows.lines, rows.omissions, rows.damage, misfits)
    columns = {i: c for chosen, block in blocks for i, c in zip(chosen, block.T, strict=True)}
    for position in sorted(wanted.keys() - columns.keys()):
        cells = batch.column(position)
        columns[position], bad = values_of(cells, wanted[position], decimal, options)
        for row in [] if bad is None else np.flatnonzero(bad)[: None if every_misfit else 1]:
            if (line := int(rows.lines[row])) not in misfits:
                misfits[line] = _misfit(
                    cells[row].as_py(), line, position, wanted[position], layout
                )
    data: Any = {layout.names[i]: columns[i] for i in order}
    if options.numbers_only:
        data = np.stack(list(data.values()), axis=1)
    return Converted(data, rows.lines, rows.omissions, rows.damage, misfits)


def _direct_types(piece: Piece, wanted: dict[int, ColumnType]) -> dict[int, Any]:
    chosen = {i: column for i, column in wanted.items() if column.spec.dtype in _DIRECT}
    guarded = sum(column.guards_digits for column in chosen.values())
    if guarded and (guarded < _WORTH_A_SEARCH or _has_leading_zeros(piece.data)):
        chosen = {i: column for i, column in chosen.items() if not column.guards_digits}
    return {i: _DIRECT[column.spec.dtype] for i, column in chosen.items()}


def _has_leading_zeros(data: bytes) -> bool:
    """Whether some run of digits, other than a fraction's, starts with 0 and goes on."""
    text = np.frombuffer(b"\n" + data, np.uint8)
    is_digit = text - np.uint8(ord("0")) < 10
    starts = (text[1:-1] == ord("0")) & ~is_digit[:-2] & (text[:-2] != ord("."))
    return bool((starts & (is_digit[2:] | (text[2:] | 32 == ord("x")))).any())


def _direct_blocks(
    batch: Any, positions: list[int], wanted: dict[int, ColumnType], layout: Layout
) -> list[tuple[list[int], Array]] | None:
    """The columns that pyarrow has read as numbers, as one matrix for each dtype.

    None if a value needs a second look at its text.
    """
    blocks, sentinels = [], numerals.sentinels(layout.options.missing)
    for dtype in _DIRECT:
        chosen = [i for i in positions if wanted[i].spec.dtype == dtype]
        if not chosen or not len(batch):
            blocks += [(chosen, np.empty((0, len(chosen)), dtype))] if chosen else []
            continue
        is_float, by_rows = dtype.kind == "f", layout.options.numbers_only
        try:
            tensor = batch.select(chosen).to_tensor(null_to_nan=is_float, row_major=by_rows)
        except pa.ArrowTypeError:  # An integer is missing.
            return None
        block = tensor.to_numpy()
        block = block if block.flags.writeable else block.copy(order="K")
        if sentinels and (gaps := np.isin(block, np.array(sentinels).astype(dtype))).any():
            if not is_float:
                return None
            block[gaps] = np.nan
        if is_float:
            guarded = [at for at, i in enumerate(chosen) if wanted[i].guards_digits]
            if np.isinf(block).any() or (abs(block[:, guarded]) >= numerals.EXACT_IN_FLOAT).any():
                return None
        blocks.append((chosen, block))
    return blocks


def _misfit(cell: str, line: int, position: int, wanted: ColumnType, layout: Layout) -> str:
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
    as_text = f"read the column as text with schema={{{name!r}: str}}"
    if wanted.is_given:
        problem = f"which is not the {spec} that schema= asks for"
    elif look in (Look.NUMBER, Look.MISSING) or spec.dtype.kind == "b":
        problem = f"which does not fit the {spec} that the other rows suggest"
    else:
        problem = "which otherwise holds numbers"
    if look is Look.MISSING or (look is Look.NUMBER and spec.dtype.kind != "f"):
        cure = f'Pass schema={{{name!r}: "float64"}}, or {as_text}'
    elif look is Look.NUMBER:
        cure = f'Name the decimal mark with decimal="." or decimal=",", or {as_text}'
    else:
        cure = f"Either {as_text}, or such cells as missing with {as_missing}"
    return f"{what}, {problem}.\n  {cure}."
