"""Lines of JSON in which each key keeps to one type, as the Arrow table that pyarrow would give."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.structure import Index
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable
from feedline._kernels.text import JsonColumn, read_json_lines

_NUMBERS = {"int": pa.int64(), "float": pa.float64()}


def plain_table(data: bytes) -> tuple[ArrowTable, Index, Index] | None:
    """The records, and the line and the offset of each. None if anything needs a closer look."""
    if (found := read_json_lines(data)) is None:
        return None
    records, lines, starts = found
    if not records.children:
        return None
    names = [child.name for child in records.children]
    return pa.Table.from_arrays(list(map(_array, records.children)), names), lines, starts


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
