"""Arrow has many layouts for the same values. These functions leave a few."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.structure import Array, Index
from feedline.errors import DataError

ArrowArray = Any
ArrowType = Any
ArrowField = Any
ArrowSchema = Any
ArrowTable = Any
"""A `pyarrow.Table` or `RecordBatch`."""

_PLAIN = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_PLAIN_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _PLAIN)}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_STATED_TYPES = re.compile(rb"pandas\.period|datasets\..*Array\dDExtensionType")


def columns_of(table: ArrowTable) -> dict[str, ArrowArray]:
    return dict(zip(table.schema.names, table.columns, strict=True))


def chunks_of(column: ArrowArray) -> list[ArrowArray]:
    """At least one array, so that an empty column keeps its type."""
    if not isinstance(column, pa.ChunkedArray):
        return [column]
    return column.chunks or [pa.nulls(0, column.type)]


def is_list(kind: ArrowType) -> bool:
    return isinstance(kind, (*_LISTS, pa.ListViewType, pa.LargeListViewType))


def is_text(kind: ArrowType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_binary(kind: ArrowType) -> bool:
    varying = (pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in varying or bool(pa.types.is_fixed_size_binary(kind))


def decoded(array: ArrowArray) -> ArrowArray:
    """The same values as scalars, lists or structs."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _nested_tensor(array)
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.bool8":
            return pc.not_equal(array.storage, 0)
        return _period_starts(array) if is_period(kind) else decoded(array.storage)
    if pa.types.is_dictionary(kind):
        return decoded(takeable(array.dictionary).take(array.indices))
    if pa.types.is_run_end_encoded(kind):
        return decoded(pc.run_end_decode(array))
    if pa.types.is_map(kind):
        pairs = pa.struct([("key", kind.key_type), ("value", kind.item_type)])
        entries = pa.StructArray.from_arrays(array.values.flatten(), fields=list(pairs))
        offsets = pa.array(array.offsets.to_numpy() if len(array) else np.zeros(1, np.int32))
        return pa.ListArray.from_arrays(offsets, entries, mask=array.is_null())
    if pa.types.is_struct(kind) and kind.num_fields == 0:
        return pa.nulls(len(array))
    return array


def flat_arrays(array: ArrowArray) -> Iterator[ArrowArray]:
    """The scalars within it: one array for each leaf of its type."""
    array = decoded(array)
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from flat_arrays(child)
    elif is_list(array.type):
        yield from flat_arrays(array.flatten())
    else:
        yield array


def storage_of(kind: ArrowType) -> ArrowType:
    return getattr(kind, "storage_type", kind)


def children(kind: ArrowType) -> list[ArrowType]:
    return [storage_of(kind).field(i).type for i in range(storage_of(kind).num_fields)]


def types_within(kind: ArrowType) -> Iterator[ArrowType]:
    """The type as it is stored, and those nested in it, depth first."""
    yield storage_of(kind)
    for child in children(kind):
        yield from types_within(child)


def retyped(field: ArrowField, change: Callable[[ArrowField], ArrowType]) -> ArrowField:
    """The field with `change` applied at every depth, from the inside out."""
    kind = field.type
    if not isinstance(kind, (*_LISTS, pa.StructType)):
        return field.with_type(change(field))
    inner = [retyped(kind.field(i), change) for i in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif pa.types.is_map(kind):
        kind = pa.map_(*inner[0].type, kind.keys_sorted)
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(inner[0])
    else:
        kind = pa.list_(inner[0], getattr(kind, "list_size", -1))
    return field.with_type(change(field.with_type(kind)))


def takeable(array: ArrowArray) -> ArrowArray:
    """Arrow cannot `take` from text that is held as views, at any depth."""
    if "_view" not in str(storage_of(array.type)):
        return array
    return array.cast(without_views(array.type))


def without_views(kind: ArrowType) -> ArrowType:
    def change(field: ArrowField) -> ArrowType:
        return _WITHOUT_VIEWS.get(storage_of(field.type).id, field.type)

    return retyped(pa.field("", kind), change).type


def is_period(kind: ArrowType) -> bool:
    return getattr(kind, "extension_name", "") == "pandas.period"


def _period_starts(array: ArrowArray) -> ArrowArray:
    """Arrow holds the number of each period, in a calendar that pandas defines."""
    frequency = json.loads(array.type.__arrow_ext_serialize__())["freq"]
    numbers = array.storage.fill_null(np.iinfo(np.int64).min).to_numpy()
    try:
        pandas = import_module("pandas")
        periods = pandas.arrays.PeriodArray(numbers, dtype=pandas.PeriodDtype(frequency))
        return pa.array(np.asarray(periods.to_timestamp()), from_pandas=True)
    except (ImportError, ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"A column holds periods of {frequency!r}, which only pandas can turn into times: "
            f'{error}.\n  To read their numbers, give that column the type "int64" in types=.'
        ) from None


def declared_shape(kind: ArrowType) -> tuple[int | None, ...]:
    """The shape of a Hugging Face `Array2D` or its kin, whose storage is plain lists."""
    name = getattr(kind, "extension_name", "")
    if not (name.startswith("datasets.") and name.endswith("DExtensionType")):
        return ()
    return tuple(json.loads(kind.__arrow_ext_serialize__())[0])


def _nested_tensor(array: ArrowArray) -> ArrowArray:
    """A tensor as fixed-size lists, one inside another, with its axes in their logical order."""
    kind, storage = array.type, array.storage
    size, shape = storage.type.list_size, list(kind.shape)
    values = storage.values.slice(storage.offset * size, len(storage) * size)
    if kind.permutation:
        within = np.arange(size).reshape(shape).transpose(kind.permutation)
        shape = list(within.shape)
        values = values.take((np.arange(len(storage))[:, None] * size + within.ravel()).ravel())
    if not shape:
        return pc.if_else(storage.is_null(), pa.scalar(None, values.type), values)
    for width in shape[:0:-1]:
        values = pa.FixedSizeListArray.from_arrays(values, width)
    mask = storage.is_null() if storage.null_count else None
    return pa.FixedSizeListArray.from_arrays(values, shape[0], mask=mask)


def list_lengths(array: ArrowArray) -> Index:
    """A missing list has length 0, which agrees with `array.flatten()`."""
    return np.array(pc.list_value_length(array).fill_null(0).to_numpy(), np.int64)


def row_of_item(array: ArrowArray, item: int) -> int:
    """The list that holds this item of `array.flatten()`."""
    return int(np.searchsorted(np.cumsum(list_lengths(array)), item, side="right"))


def missing_mask(array: ArrowArray) -> Array:
    mask: Array = array.is_null().to_numpy(zero_copy_only=False)
    return mask


def natural_dtype(kind: ArrowType) -> np.dtype[Any] | None:
    """The dtype for a scalar type when no value is missing; None if there is no such dtype."""
    if (dtype := _PLAIN_DTYPES.get(kind.id)) is not None:
        return dtype
    types = pa.types
    if is_text(kind) or is_binary(kind):
        return np.dtype("U" if is_text(kind) else "S")
    if types.is_decimal(kind):
        # Databases export their keys as decimals without a fraction.
        return np.dtype(np.float64 if kind.scale > 0 else np.int64)
    if types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("datetime64[D]" if types.is_date32(kind) else "datetime64[ms]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    return None


@cache
def _extension_class(name: str) -> Any:
    """Stands in for an extension type whose library is not imported. It is never registered."""

    class Stated(pa.ExtensionType):  # type: ignore[misc]
        def __init__(self, storage: ArrowType, arguments: bytes) -> None:
            self.arguments = arguments
            super().__init__(storage, name)

        def __arrow_ext_serialize__(self) -> bytes:
            return self.arguments

        @classmethod
        def __arrow_ext_deserialize__(cls, storage: ArrowType, arguments: bytes) -> Any:
            return cls(storage, arguments)

        def __reduce__(self) -> Any:
            return _extension, (self.storage_type, name, self.arguments)

    return Stated


def _extension(storage: ArrowType, name: str, arguments: bytes) -> ArrowType:
    return _extension_class(name)(storage, arguments)


def stated_type(field: ArrowField) -> ArrowType:
    """The field's type with its periods and shaped arrays, whatever has been imported."""
    return retyped(field, _stated).type


def _stated(field: ArrowField) -> ArrowType:
    stated = field.metadata or {}
    name = stated.get(b"ARROW:extension:name", b"")
    if isinstance(field.type, pa.BaseExtensionType) or not _STATED_TYPES.fullmatch(name):
        return field.type
    return _extension(field.type, name.decode(), stated.get(b"ARROW:extension:metadata", b""))
