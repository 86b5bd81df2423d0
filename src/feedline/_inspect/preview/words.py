"""Values as short text, and rows as a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._core.spec import describe
from feedline._core.structure import Path
from feedline._inspect.preview.drawing import (
    FAINT,
    LETTER_WIDTH,
    LINE_HEIGHT,
    RULE,
    Drawing,
    printable,
)

Row = dict[Path, Any]
"""An element's fields."""

_WIDEST_CELL = 48
_WIDEST_TABLE = 140
_MOST_NUMBERS = 8


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) if path else "value"


def shortened(text: str, most: int, *, keep_end: bool = False) -> str:
    text = printable(text[-most - 1 :] if keep_end else text[: most + 1])
    if len(text) <= most:
        return text
    return "..." + text[3 - most :] if keep_end else text[: most - 3] + "..."


def value_text(value: Any) -> str:
    if isinstance(value, bytes):
        return repr(value) if len(value) <= 24 else f"{len(value):,} bytes"
    if isinstance(value, np.floating):
        return f"{value:.6g}"
    if isinstance(value, np.ndarray) and value.ndim == 1:
        more = f", ... ({len(value):,})" if len(value) > _MOST_NUMBERS else ""
        shown = value[: _MOST_NUMBERS // 2 if more else None]
        numbers = (f"{v:.4g}" if value.dtype.kind == "f" else value_text(v) for v in shown)
        return f"[{', '.join(numbers)}{more}]"
    return describe(value) if len(getattr(value, "shape", ())) else str(value)


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """By column, each under its name."""
    paths = dict.fromkeys(path for row in rows for path in row)
    columns = [
        [name_of(path), *(value_text(row[path]) if path in row else "" for row in rows)]
        for path in paths
    ]
    return [[shortened(cell, _WIDEST_CELL) for cell in column] for column in columns]


def _bands(columns: list[list[str]]) -> list[list[tuple[int, list[str]]]]:
    """The columns with their indents. A wide table continues below."""
    bands: list[list[tuple[int, list[str]]]] = [[]]
    indent = 0
    for column in columns:
        width = max(map(len, column))
        if indent and indent + width > _WIDEST_TABLE:
            bands.append([])
            indent = 0
        bands[-1].append((indent, column))
        indent += width + 2
    return bands


def table_text(columns: list[list[str]]) -> str:
    parts = []
    for band in _bands(columns):
        lines = [""] * len(columns[0])
        for indent, column in band:
            lines = [line.ljust(indent) + cell for line, cell in zip(lines, column, strict=True)]
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def draw_table(drawing: Drawing, columns: list[list[str]]) -> None:
    for band in _bands(columns):
        top = drawing.height + LINE_HEIGHT / 2
        for indent, (name, *column) in band:
            drawing.write(name, indent * LETTER_WIDTH, top, FAINT)
            for number, cell in enumerate(column, 1):
                drawing.write(cell, indent * LETTER_WIDTH, top + 4 + number * LINE_HEIGHT)
        right = (band[-1][0] + max(map(len, band[-1][1]))) * LETTER_WIDTH
        drawing.line([(0, top + LINE_HEIGHT + 1), (right, top + LINE_HEIGHT + 1)], RULE)
