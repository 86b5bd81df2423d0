"""Turns a piece into columns and matrices, and names each cell that does not fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.structure import Index
from feedline._formats.text_tables.cell_values import ColumnType, values_of
from feedline._formats.text_tables.cells import Look, look_of, shown
from feedline._formats.text_tables.column_types import Types
from feedline._formats.text_tables.layout import Layout
from feedline._formats.text_tables.options import AmbiguityError
from feedline._formats.text_tables.parsing import parsed
from feedline._formats.text_tables.pieces import Piece
from feedline._formats.text_tables.plain_numbers import plain_numbers
from feedline._formats.text_tables.tidying import Omissions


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
    layout: Layout,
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
        joined = pa.concat_arrays([batch.column(position) for position in positions])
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


def _rounded(cell: str, line: int, position: int, layout: Layout) -> AmbiguityError:
    return AmbiguityError(
        f"Line {line:,} of {layout.file} has {shown(cell)} in column {position + 1}, and "
        "float32 would change its last digits.\n"
        '  Pass dtype="float64" or dtype="int64" to keep them, or dtype="float32" to round.'
    )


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
