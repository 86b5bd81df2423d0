"""Arrow tables as our columns, in a spec that was decided for the whole source."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.positions import offsets_of
from feedline._core.ragged import Column, Ragged, join_columns, trusted_ragged
from feedline._core.spec import Spec
from feedline._core.structure import Path, field_name, map_fields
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
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    data = {}
    for name, wanted in spec.items():
        column = columns[name] if name in columns else pa.nulls(table.num_rows)
        data[name] = map_fields(partial(to_column, column, name, wanted, locate), wanted)
    return data


def to_column(
    column: ArrowArray,
    name: str,
    wanted: Any,
    locate: Callable[[int], str],
    within: Path,
    leaf: Spec,
) -> Column:
    """One leaf of the field `name`, whose whole spec is `wanted`."""
    parts, start = [], 0
    for chunk in layouts.chunks_of(column):
        try:
            parts.append(_column(chunk, within, leaf.shape, leaf))
        except UnfitCell as cell:
            row, cure = (
                start + cell.position,
                "Mend the data, or give that field another type with types=",
            )
            if cell.cure is not None:
                types = types_text(name, wanted, {within: cell.cure})
                cure = f"To read it as it is, pass types={types}"
            if cell.may_round and not within:
                cure += f', or to round it, types={{{name!r}: "float64"}}'
            raise unfit_row(
                row,
                f"{field_name((name, *within))} is {cell.what} in {locate(row)}, which {leaf} "
                f"cannot hold.\n  {cure}.",
            ) from None
        start += len(chunk)
    return parts[0] if len(parts) == 1 else join_columns(parts)


def types_text(name: str, wanted: Any, dtypes: dict[Path, str]) -> str:
    """Source text for `types=` with other dtypes at some leaves. A struct must list them all."""

    def text(spec: Any, path: Path) -> str:
        if isinstance(spec, dict):
            return "{" + ", ".join(f"{k!r}: {text(v, (*path, k))}" for k, v in spec.items()) + "}"
        return f"fl.Spec({spec.shape}, {dtypes[path]})" if path in dtypes else f"fl.{spec!r}"

    return f"{{{name!r}: {text(wanted, ())}}}"


def as_asked(column: ArrowArray, given: Any) -> ArrowArray:
    """A column whose type was given. Decimals that are asked for as floats may be rounded."""
    is_float = isinstance(given, Spec) and given.dtype.kind == "f"
    return (
        column.cast(pa.large_string()) if is_float and pa.types.is_decimal(column.type) else column
    )


def _column(array: ArrowArray, within: Path, shape: tuple[int | None, ...], spec: Spec) -> Column:
    """One leaf of `array`: `within` leads through its structs, and `shape` through its lists."""
    if not within and not shape and _is_coded_text(array):
        return _coded_text(array, spec)
    is_counted = layouts.is_period(array.type) and spec.dtype.kind in "iuf"
    array = array.storage if is_counted else layouts.decoded(array)
    if array.null_count == len(array):
        array, within = pa.nulls(len(array)), ()
    if within and pa.types.is_struct(array.type):
        known = array.type.get_field_index(within[0])
        child = pc.struct_field(array, [known]) if known >= 0 else pa.nulls(len(array))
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
