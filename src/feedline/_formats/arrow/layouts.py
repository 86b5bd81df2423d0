"""Arrow has many layouts for the same values. These functions leave a few."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.structure import Array, Index

ArrowArray = Any
ArrowType = Any
ArrowTable = Any
"""A `pyarrow.Table` or `RecordBatch`."""

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def chunks_of(column: ArrowArray) -> list[ArrowArray]:
    """At least one array, so that an empty column keeps its type."""
    if not isinstance(column, pa.ChunkedArray):
        return [column]
    return column.chunks or [pa.nulls(0, column.type)]


def is_list(kind: ArrowType) -> bool:
    return isinstance(kind, _LISTS) or is_list_view(kind)


def is_list_view(kind: ArrowType) -> bool:
    return bool(pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind))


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
        return decoded(array.storage)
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


def takeable(array: ArrowArray) -> ArrowArray:
    """Arrow cannot `take` from text that is held as views."""
    if array.type == pa.string_view():
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if array.type == pa.binary_view() else array


def declared_shape(kind: ArrowType) -> tuple[int | None, ...]:
    """The shape of a Hugging Face `Array2D` or its kin, whose storage is plain lists."""
    name = getattr(kind, "extension_name", "")
    return tuple(kind.shape) if name.startswith("datasets.") and hasattr(kind, "shape") else ()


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


def missing_mask(array: ArrowArray) -> Array:
    mask: Array = array.is_null().to_numpy(zero_copy_only=False)
    return mask
