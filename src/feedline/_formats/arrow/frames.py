"""The columns of pandas, Polars, Arrow and Hugging Face tables as a source of rows.

Each is held as Arrow has it, without a copy if it is in Arrow already.
"""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import chain, pairwise
from numbers import Number
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.blocks import claim_bytes
from feedline._core.cached import cached_property
from feedline._core.positions import changes, offsets_of, sizes_of
from feedline._core.ragged import Column, take_rows
from feedline._core.spec import Spec, kind_of
from feedline._core.structure import Array, Index, Path, map_fields
from feedline._core.values import (
    UnfitValue,
    as_array,
    is_array_like,
    is_instance,
    is_missing,
    numpy_time,
    plain,
)
from feedline._formats.arrays import Arrays, stored
from feedline._formats.arrow import layouts, schema
from feedline._formats.arrow.convert import (
    as_asked,
    is_as_numpy,
    naming_rows,
    to_column,
    to_columns,
)
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable
from feedline._formats.reader_arguments import Selection
from feedline._storage.column_store import InMemory, Stored
from feedline._storage.files import listed
from feedline.errors import DataError, PlanError

_NOT_TABLES = {
    ("datasets", "DatasetDict"): 'Pick one of its splits, such as table["train"].',
    ("datasets", "IterableDataset"): "Use fl.from_generator(lambda: iter(table)).",
    ("polars", "LazyFrame"): "Call table.collect() first.",
    ("pandas", "Series"): "Call table.to_frame() first.",
    ("polars", "Series"): "Call table.to_frame() first.",
    ("pyarrow", "ChunkedArray"): "For one column, use fl.from_arrays.",
}
_FAILURES = (pa.ArrowException, TypeError, ValueError, OverflowError, UnfitValue)
_CONTAINERS = (list, tuple, set, frozenset, range, np.ndarray)
_TIMES = (date, timedelta, np.datetime64, np.timedelta64)
_PLAIN = {str, bytes, int, float, bool, NoneType}
_OFFSETS = {
    **{kind.id: np.int32 for kind in (pa.string(), pa.binary(), pa.list_(pa.null()))},
    **{k.id: np.int64 for k in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))},
}


@dataclass(frozen=True, eq=False, repr=False)
class Table(Arrays):
    """The source of `from_table`."""

    classes: tuple[str, ...] | None = None
    remarks: tuple[str, ...] = ()
    zoned: tuple[tuple[str, str], ...] = ()

    name = "from_table"

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.classes

    @property
    def zones(self) -> dict[str, str]:
        return dict(self.zoned)

    def notes(self) -> list[str]:
        return list(self.remarks)


def table_source(table: Any, chosen: Selection) -> Table:
    step, order, labels = chosen.step, None, {}
    if is_instance(table, "pandas", "DataFrame"):
        pairs, own_names = _pandas_columns(table), set(map(str, table.columns))
    elif is_instance(table, "polars", "DataFrame"):
        pairs, own_names = list(table.to_dict().items()), set(table.columns)
    else:
        arrow, order = _arrow_table(table, step)
        pairs, own_names = _arrow_columns(arrow), set(arrow.schema.names)
        labels = schema.class_labels(arrow.schema, chosen)
    schema.check_names([name for name, _ in pairs], f"The table of {step}")
    left_out = [name for name, _ in pairs if schema.is_row_label(name, chosen)]
    found = {name: column for name, column in pairs if name not in left_out}
    names = chosen.names(list(found))
    ready, spec = _converted({name: found[name] for name in names}, chosen)
    notes = {schema.LEFT_OUT: left_out, schema.FROM_INDEX: [n for n in names if n not in own_names]}
    remarks = (*chosen.lacking(names), *(f"{what}: {listed(n)}." for what, n in notes.items() if n))
    zones = schema.zones_of({name: getattr(column, "type", None) for name, column in ready.items()})
    zones |= schema.zones_of({name: getattr(found[name], "dtype", None) for name in names})
    stored = _stored_columns(ready, spec, order, step)
    return Table(stored, schema.class_names(labels), remarks, tuple(zones.items()))


def _arrow_table(table: Any, step: str) -> tuple[Any, Index | None]:
    """The table in Arrow, and the rows of it that are shown, unless that is all of them."""
    if is_instance(table, "datasets", "Dataset"):
        return _hugging_face_table(table, step)
    advice = [text for kind, text in _NOT_TABLES.items() if is_instance(table, *kind)]
    if isinstance(table, np.ndarray) and table.dtype.names:
        advice = ["Use fl.from_arrays({name: table[name] for name in table.dtype.names})."]
    if advice or not hasattr(table, "__arrow_c_stream__"):
        advice.append("For arrays use fl.from_arrays, and for files a reader such as fl.read_csv.")
        raise PlanError(
            f"{step} needs a pandas, Polars or Arrow table or a Hugging Face dataset, but got "
            f"{type(table).__name__}.\n  {advice[0]}"
        )
    return table if isinstance(table, pa.Table) else pa.table(table), None


def _hugging_face_table(dataset: Any, step: str) -> tuple[Any, Index | None]:
    form = dataset.format
    if form["type"] == "custom":
        raise PlanError(
            f"{step} reads the stored rows, and would miss the transform that this dataset has.\n"
            "  Use fl.from_sequence(dataset), or pass dataset.with_format(None) and map afterwards."
        )
    shown = dataset.column_names if form["output_all_columns"] else form["columns"]
    # select, shuffle and filter leave the table as it is, and keep row numbers beside it.
    indices = dataset._indices
    order = None if indices is None else indices.column(0).to_numpy().astype(np.int64)
    # The table's own metadata may be older than the features, or come from pandas.
    stated = dataset.features.arrow_schema.metadata
    return dataset.data.table.select(shown).replace_schema_metadata(stated), order


def _pandas_columns(frame: Any) -> list[tuple[str, Any]]:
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


def _arrow_columns(table: ArrowTable) -> list[tuple[str, Any]]:
    pairs = []
    for field, column in zip(table.schema, table.columns, strict=True):
        kind = layouts.stated_type(field)
        pairs.append((field.name, column if kind == field.type else column.cast(kind)))
    for name, numbers in schema.named_range(table.schema, table.num_rows).items():
        pairs.append((name, pa.array(np.arange(numbers.start, numbers.stop, numbers.step))))
    return pairs


def _converted(columns: dict[str, Any], chosen: Selection) -> tuple[dict[str, Any], dict[str, Any]]:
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
        elif chosen.infers(name):
            specs[name] = schema.spec_of_column(ready[name], name, chosen.step)
    return ready, chosen.spec(list(ready), specs)


def whole_column(column: Any) -> Any:
    """One column as a table would give it, all at once. Raises `DataError`."""
    try:
        values = _arrow_or_numpy(column)
    except _FAILURES as error:
        raise DataError(_reason(error)) from None
    if isinstance(values, np.ndarray):
        return values
    name = str(getattr(column, "name", None) or "values")
    spec = schema.spec_of_column(values, name, "the column")
    with naming_rows("row {:,}".format):
        return to_columns(pa.table({name: values}), {name: spec})[name]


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
    array = getattr(column, "array", column)
    if is_instance(column.dtype, "pandas", "CategoricalDtype"):
        codes = np.asarray(array.codes)
        categories = _arrow_or_numpy(column.dtype.categories)
        if isinstance(categories, np.ndarray):
            return _objects_or_arrow(list(column))
        categories = pa.concat_arrays(layouts.chunks_of(categories))
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories)
    if not isinstance(column.dtype, np.dtype) and hasattr(array, "__arrow_array__"):
        return pa.array(column, from_pandas=True)
    if is_instance(column.dtype, "pandas", "DatetimeTZDtype"):
        column = array.tz_convert(None)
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


def _stored_columns(
    columns: dict[str, ArrowArray], spec: dict[str, Any], order: Index | None, step: str
) -> Any:
    """The spec's structure with a `Stored` at each leaf. `order` picks the table's rows.

    A column that Arrow has no type for comes as a NumPy array.
    """
    arrays = {name: c for name, c in columns.items() if isinstance(c, np.ndarray)}
    names = spec.keys() - arrays.keys()
    ready = {name: list(map(_ready, layouts.chunks_of(columns[name]))) for name in names}

    def column(path: Path, leaf: Spec) -> Any:
        if path[0] in arrays:
            return InMemory(arrays[path[0]])
        name, chunks = path[0], ready[path[0]]
        if order is None and len(chunks) == len(path) == 1 and is_as_numpy(chunks[0], leaf):
            return InMemory(chunks[0].to_numpy())
        if _can_take(chunks[0]):
            return _ArrowColumn(chunks, path, spec[name], leaf, order, step)
        with naming_rows(lambda row: f"row {row:,} of {step}"):
            whole = to_column(columns[name], name, spec[name], path[1:], leaf)
        return stored(whole if order is None else take_rows(whole, order))

    return map_fields(column, spec)


def _ready(chunk: ArrowArray) -> ArrowArray:
    is_packed = pa.types.is_run_end_encoded(chunk.type) or pa.types.is_map(chunk.type)
    return layouts.takeable(layouts.decoded(chunk) if is_packed else chunk)


def _extent(chunk: ArrowArray, dtype: Any) -> tuple[Array, float]:
    if not len(chunk):
        return np.zeros(1, dtype), 0
    offsets = np.frombuffer(chunk.buffers()[1], dtype, chunk.offset + len(chunk) + 1)
    offsets = offsets[chunk.offset :]
    items = int(offsets[-1] - offsets[0])
    return offsets, max(0, chunk.nbytes - offsets.nbytes) / max(1, items)


def _can_take(chunk: ArrowArray) -> bool:
    """Arrow cannot pick rows of some nested layouts, such as runs within lists."""
    try:
        chunk.take(pa.array([], pa.int64()))
    except pa.ArrowNotImplementedError:
        return False
    return True


@dataclass(eq=False)
class _ArrowColumn(Stored):
    """One leaf of an Arrow column, whose rows are converted as they are taken."""

    chunks: list[ArrowArray]
    path: Path
    field: Any
    """The spec of the whole field, of which this is one leaf."""
    wanted: Spec
    order: Index | None
    step: str

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.order is None else len(self.order)

    @cached_property
    def spec(self) -> Spec:
        return self.wanted

    @cached_property
    def _starts(self) -> Index:
        return offsets_of(sizes_of(self.chunks))

    @cached_property
    def _extents(self) -> list[tuple[Array, float]]:
        """For each chunk of text or lists: where its rows start, and the bytes of an item."""
        dtype = _OFFSETS.get(self.chunks[0].type.id)
        return [_extent(chunk, dtype) for chunk in self.chunks] if dtype else []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_extents"}

    def take(self, rows: Index) -> Column:
        places = rows if self.order is None else self.order[rows]
        # Arrow would join all the chunks to take from them, so each is asked by itself.
        which = np.searchsorted(self._starts, places, side="right") - 1
        by_chunk = np.argsort(which, kind="stable")
        which, within = which[by_chunk], (places - self._starts[which])[by_chunk]
        bounds = list(pairwise([0, *changes(which).tolist(), len(rows)])) if len(rows) else []
        for a, b in bounds if self._extents else ():
            offsets, item_bytes = self._extents[which[a]]
            claim_bytes(int((offsets[within[a:b] + 1] - offsets[within[a:b]]).sum() * item_bytes))
        indices = pa.array(within)
        parts = [self.chunks[which[a]].take(indices[a:b]) for a, b in bounds]
        taken = pa.chunked_array(parts, self.chunks[0].type)
        if len(parts) > 1 and not pa.types.is_dictionary(taken.type) and taken.nbytes < 1 << 30:
            taken = taken.combine_chunks()
        with naming_rows(lambda row: f"row {rows[by_chunk[row]]:,} of {self.step}"):
            column = to_column(taken, self.path[0], self.field, self.path[1:], self.wanted)
        return column if len(parts) <= 1 else take_rows(column, np.argsort(by_chunk))
