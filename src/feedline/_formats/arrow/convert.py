"""Arrow tables as our columns, in a spec that was decided for the whole source."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.indexing import offsets_of
from feedline._core.ragged import Column, Ragged, join_columns, trusted_ragged
from feedline._core.spec import Spec
from feedline._core.structure import Path, field_name, fields, map_leaves, merge_leaves
from feedline._formats.arrow import layouts
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable
from feedline._formats.arrow.scalars import UnfitCell, first_value, scalars
from feedline.errors import DataError


class UnfitRow(DataError):
    """A row that contradicts the spec. `row` counts from the start of the table converted."""

    row: int = 0


def unfit_row(row: int, message: str) -> UnfitRow:
    error = UnfitRow(message)
    error.row = row
    return error


def to_columns(table: ArrowTable, spec: dict[str, Any], locate: Callable[[int], str]) -> Any:
    """The spec's structure with a column at each leaf, in writable memory of its own.

    A field that the table lacks is missing in every row. `locate` names a row of the table.
    """
    names = set(table.schema.names)
    data = {}
    for name, wanted in spec.items():
        column = table.column(name) if name in names else pa.nulls(table.num_rows)
        parts, start = [], 0
        for chunk in layouts.chunks_of(column):
            parts.append(_field(chunk, wanted, (name,), start, locate))
            start += len(chunk)
        joined = len(parts) > 1
        data[name] = merge_leaves(lambda _, c: join_columns(c), parts) if joined else parts[0]
    return data


def _field(
    array: ArrowArray, wanted: Any, path: Path, start: int, locate: Callable[[int], str]
) -> Any:
    columns = []
    for within, leaf in fields(wanted):
        try:
            columns.append(_column(array, within, leaf.shape, leaf))
        except UnfitCell as cell:
            row = start + cell.position
            raise unfit_row(row, _complaint(cell, (*path, *within), leaf, locate(row))) from None
    remaining = iter(columns)
    return map_leaves(lambda _: next(remaining), wanted)


def _complaint(cell: UnfitCell, path: Path, spec: Spec, where: str) -> str:
    message = f"{field_name(path)} is {cell.what} in {where}, which {spec} cannot hold."
    if cell.cure is None:
        return f"{message}\n  Mend the data, or give that field another type with types=."
    schema = f"fl.Spec({spec.shape}, {cell.cure})"
    for key in reversed(path):
        schema = f"{{{key!r}: {schema}}}"
    return f"{message}\n  To read it as it is, pass types={schema}."


def _column(array: ArrowArray, within: Path, shape: tuple[int | None, ...], spec: Spec) -> Column:
    """One leaf of `array`: `within` leads through its structs, and `shape` through its lists."""
    if not within and not shape and _is_coded_text(array):
        return _coded_text(array, spec)
    array = layouts.decoded(array)
    if array.null_count == len(array):
        array, within = pa.nulls(len(array)), ()
    if within and pa.types.is_struct(array.type):
        known = array.type.get_field_index(within[0])
        child = array.flatten()[known] if known >= 0 else pa.nulls(len(array))
        return _column(child, within[1:], shape, spec)
    if shape and (layouts.is_list(array.type) or pa.types.is_null(array.type)):
        return _lists(array, within, shape, spec)
    if within or shape:
        raise first_value(array)
    return scalars(array, spec)


def _is_coded_text(array: ArrowArray) -> bool:
    is_coded = pa.types.is_dictionary(array.type) and layouts.is_text(array.type.value_type)
    return bool(is_coded and len(array.dictionary) <= len(array))


def _coded_text(array: ArrowArray, spec: Spec) -> Column:
    """Equal words share one Python object, which is quicker and smaller."""
    if spec.holds is not str:
        return scalars(layouts.decoded(array), spec)
    words = np.append(scalars(array.dictionary, spec), np.full(1, None))
    return words[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]  # type: ignore[no-any-return]


def _lists(array: ArrowArray, within: Path, shape: tuple[int | None, ...], spec: Spec) -> Column:
    size, count = shape[0], len(array)
    if pa.types.is_null(array.type):
        lengths, items = np.zeros(count, np.int64), pa.nulls(0)
    else:
        lengths, items = layouts.list_lengths(array), array.flatten()
    if size is not None:
        missing = layouts.missing_mask(array)
        if (odd := (lengths != size) & ~missing).any():
            row = int(odd.argmax())
            raise UnfitCell(row, f"a list of {lengths[row]:,} values")
        if missing.any():
            gaps = np.repeat(missing, size)
            items = layouts.takeable(items).take(pa.array(np.cumsum(~gaps) - 1, mask=gaps))
            lengths = np.full(count, size, np.int64)
    offsets = offsets_of(lengths)
    try:
        values = _column(items, within, shape[1:], spec)
    except UnfitCell as cell:
        row = int(np.searchsorted(offsets, cell.position, side="right")) - 1
        raise UnfitCell(row, cell.what, cell.cure) from None
    if size is None or isinstance(values, Ragged):
        return trusted_ragged(values, offsets)
    return values.reshape(count, size, *values.shape[1:])
