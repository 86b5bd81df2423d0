"""The columns of pandas, Polars, Arrow and Hugging Face datasets as Arrow arrays, unchanged."""

from datetime import date, datetime, time, timedelta
from itertools import chain
from numbers import Number
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.positions import offsets_of
from feedline._core.spec import Spec, kind_of
from feedline._core.structure import Array
from feedline._core.values import (
    UnfitValue,
    as_array,
    is_array_like,
    is_instance,
    is_missing,
    numpy_time,
    plain,
)
from feedline._formats.arrow import layouts, metadata
from feedline._formats.arrow.census import Census, spec_of_table
from feedline._formats.arrow.convert import as_asked, to_columns
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable
from feedline._formats.arrow.selection import Selection
from feedline.errors import DataError, PlanError

_FAILURES = (pa.ArrowException, TypeError, ValueError, OverflowError, UnfitValue)
_CONTAINERS = (list, tuple, set, frozenset, range, np.ndarray)
_TIMES = (date, timedelta, np.datetime64, np.timedelta64)
_PLAIN = {str, bytes, int, float, bool, NoneType}


def pandas_columns(frame: Any) -> list[tuple[str, Any]]:
    """The levels of the index that say something about the rows, and then the columns."""
    index, labels = frame.index, []
    for level, name in enumerate(index.names):
        values = index.get_level_values(level)
        is_time = values.dtype.kind in "mM" or is_instance(values, "pandas", "PeriodIndex")
        if name is None and index.nlevels == 1 and is_time:
            name = "index"
        if name is not None and name not in frame.columns:
            labels.append((name, values))
    return [(str(name), values) for name, values in [*labels, *frame.items()]]


def arrow_columns(table: ArrowTable) -> list[tuple[str, Any]]:
    pairs = []
    for field, column in zip(table.schema, table.columns, strict=True):
        kind = metadata.stated_type(field)
        pairs.append((field.name, column if kind == field.type else column.cast(kind)))
    for name, numbers in metadata.named_range(table.schema, table.num_rows).items():
        pairs.append((name, pa.array(np.arange(numbers.start, numbers.stop, numbers.step))))
    return pairs


def converted(columns: dict[str, Any], chosen: Selection) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each column in Arrow, or in NumPy where Arrow has no such type; and their spec."""
    ready, specs = {}, {}
    for name, column in columns.items():
        try:
            ready[name] = _in_given_type(column, chosen.schema.get(name))
        except _FAILURES as error:
            raise PlanError(
                f"{chosen.step} cannot use column {name!r}: {_reason(error)}.\n"
                f"  Give it one type, read it as text with types={{{name!r}: str}}, or leave it "
                "out with columns=."
            ) from None
        if isinstance(ready[name], np.ndarray):
            specs[name] = Spec((), ready[name].dtype)
    census = Census()
    inferred = (name for name in ready if name not in specs and chosen.infers(name))
    census.add_columns({name: ready[name] for name in inferred}, chosen.step)
    return ready, chosen.spec(list(ready), specs | census.spec())


def whole_column(column: Any) -> Any:
    """One column as a table would give it, all at once. Raises `DataError`."""
    try:
        values = _arrow_or_numpy(column)
    except _FAILURES as error:
        raise DataError(_reason(error)) from None
    if isinstance(values, np.ndarray):
        return values
    name = str(getattr(column, "name", None) or "values")
    table = pa.table({name: values})
    return to_columns(table, spec_of_table(table, "the column"), "row {:,}".format)[name]


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _in_given_type(column: Any, given: Any) -> Any:
    try:
        values = _arrow_or_numpy(column)
        if not isinstance(values, np.ndarray):
            return as_asked(values, given)
        if given is None or (given == Spec((), values.dtype) and given.holds is None):
            return values
        if kind_of(values.dtype) in "iuf":
            return pa.array(values.astype(np.float64))
        raise TypeError(f"it holds {values.dtype}, which cannot become {given}")
    except _FAILURES:
        if isinstance(given, Spec) and given.dtype.kind == "M" and column.dtype == object:
            return _from_objects([None if is_missing(c) else numpy_time(c) for c in column])
        if given != Spec((), str):
            raise
    return pa.array([None if is_missing(cell) else str(cell) for cell in column], pa.large_string())


def _arrow_or_numpy(column: Any) -> Any:
    if isinstance(column, (pa.Array, pa.ChunkedArray)):
        return column
    if is_instance(column, "datasets", "Column"):
        return _from_objects(list(column[:]))
    if is_instance(column, "polars", "Series"):
        return _from_polars(column)
    if is_instance(column.dtype, "pandas", "CategoricalDtype"):
        codes = np.asarray(getattr(column, "array", column).codes)
        categories = _arrow_or_numpy(column.dtype.categories)
        if isinstance(categories, np.ndarray):
            return _objects_or_arrow(list(column))
        categories = pa.concat_arrays(layouts.chunks_of(categories))
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories)
    if not isinstance(column.dtype, np.dtype) and hasattr(
        getattr(column, "array", column), "__arrow_array__"
    ):
        return pa.array(column, from_pandas=True)
    if is_instance(column.dtype, "pandas", "DatetimeTZDtype"):
        column = getattr(column, "array", column).tz_convert(None)
    values = plain(np.asarray(column))
    if values.dtype == object:
        return _objects_or_arrow(values.tolist())
    is_in_arrow = values.dtype.kind in "biufmM" and values.dtype.isbuiltin < 2
    return pa.array(values, from_pandas=True) if is_in_arrow and values.itemsize <= 8 else values


def _from_polars(column: Any) -> Any:
    kind = str(column.dtype)
    if kind == "Object":  # Arrow would be given their addresses.
        return _objects_or_arrow(column.to_list())
    if kind in ("Int128", "UInt128"):
        return column.cast(str).to_arrow().cast(pa.decimal256(39))
    return column.to_frame().to_arrow().column(0)


def _objects_or_arrow(cells: list[Any]) -> Any:
    """Objects that are no data to Arrow, such as paths, stay as they are."""
    try:
        return _from_objects(cells)
    except _FAILURES:
        known = (str, bytes, dict, time, Number, np.generic, *_CONTAINERS, *_TIMES)
        cells = [None if is_missing(cell) else cell for cell in cells]
        if any(isinstance(cell, known) or is_array_like(cell) for cell in cells):
            raise
        return np.fromiter(cells, object, len(cells))


def _from_objects(cells: list[Any]) -> ArrowArray:
    """Arrow would take the type from the first value, and cut the others to fit it."""
    if _PLAIN.issuperset(map(type, cells)):
        return _from_plain(cells)
    cells = list(map(_as_cell, cells))
    kinds = set(map(type, cells)) - {NoneType}
    if kinds and all(issubclass(kind, _CONTAINERS) for kind in kinds):
        return _from_lists(cells)
    if kinds and all(issubclass(kind, dict) for kind in kinds):
        return _from_dicts(cells)
    if kinds and all(issubclass(kind, _TIMES) for kind in kinds):
        return _from_times(cells, kinds)
    if any(issubclass(kind, (dict, *_CONTAINERS, *_TIMES)) for kind in kinds):
        raise TypeError(f"it mixes {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    if len(kinds) > 1:
        cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    return _from_plain(cells)


def _from_plain(cells: list[Any]) -> ArrowArray:
    try:
        return pa.array(cells, from_pandas=True)
    except OverflowError:
        if not all(type(cell) is int or is_missing(cell) for cell in cells):
            raise
        return pa.array(cells, pa.uint64(), from_pandas=True)


def _as_cell(cell: Any) -> Any:
    if type(cell) in (list, dict, str) or (type(cell) is np.ndarray and cell.ndim):
        return cell
    if is_missing(cell):
        return None
    if isinstance(cell, (set, frozenset)):
        return sorted(cell)  # A set's own order differs from one process to the next.
    if isinstance(cell, np.generic) or not is_array_like(cell):
        return cell
    array = as_array(cell)
    return array if array.ndim else array[()]


def _from_dicts(cells: list[Any]) -> ArrowArray:
    keys = list(dict.fromkeys(chain.from_iterable(filter(None, cells))))
    if not keys:
        return pa.nulls(len(cells))
    if not all(isinstance(key, str) for key in keys):
        raise TypeError("its dicts have keys that are not text")
    children = [_from_objects([cell.get(key) if cell else None for cell in cells]) for key in keys]
    return pa.StructArray.from_arrays(children, keys, mask=_gaps(cells))


def _gaps(cells: list[Any]) -> ArrowArray:
    return pa.array([cell is None for cell in cells], pa.bool_())


def _from_lists(cells: list[Any]) -> ArrowArray:
    """Matrices keep each size that they all share. The length of a flat row may always vary."""
    lengths = np.array([0 if cell is None else len(cell) for cell in cells], np.int64)
    present = [cell for cell in cells if cell is not None]
    filled = [cell for cell in present if len(cell)] or present
    forms = {(c.dtype, c.shape[1:]) if isinstance(c, np.ndarray) else None for c in filled}
    are_alike = len(forms) == 1 and None not in forms and not filled[0].dtype.hasobject
    if are_alike:
        items = _from_array(np.concatenate(filled))
    else:
        items = _from_objects(list(chain.from_iterable(filled)))
    lists = pa.LargeListArray.from_arrays(offsets_of(lengths), items, mask=_gaps(cells))
    if are_alike and filled[0].ndim > 1 and len(set(map(len, present))) == 1 and len(filled[0]):
        return lists.cast(pa.list_(items.type, len(filled[0])))
    return lists


def _from_array(array: Array) -> ArrowArray:
    flat = plain(array.reshape(-1))
    if flat.dtype.isbuiltin == 2 and kind_of(flat.dtype) == "f":
        flat = flat.astype(np.float32)  # It holds each bfloat16 exactly, which Arrow lacks.
    values = pa.array(flat, from_pandas=True)
    for size in array.shape[:0:-1]:
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _from_times(cells: list[Any], kinds: set[type]) -> ArrowArray:
    """In the finest unit that any of them needs."""
    present = [cell for cell in cells if cell is not None]
    if len({cell.utcoffset() is None for cell in present if isinstance(cell, datetime)}) > 1:
        raise TypeError(
            'only some of its times have a zone; as "datetime64[us]" in types=, the rest are UTC'
        )
    if len({issubclass(kind, (timedelta, np.timedelta64)) for kind in kinds}) > 1:
        raise TypeError("it mixes times and durations")
    has_nanoseconds = any(getattr(c, "nanosecond", getattr(c, "nanoseconds", 0)) for c in present)
    if len(kinds) == 1 and not has_nanoseconds and not isinstance(present[0], np.generic):
        return pa.array(cells)
    common = as_array(list(map(numpy_time, present)))
    if np.datetime_data(common.dtype)[0] not in ("s", "ms", "us", "ns"):
        common = common.astype(f"{common.dtype.kind}8[s]")
    values = np.full(len(cells), "NaT", common.dtype)
    values[[cell is not None for cell in cells]] = common
    return pa.array(values, from_pandas=True)
