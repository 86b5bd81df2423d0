"""Text that is read as codes into a dictionary: it stays coded, and its full size is known."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.positions import changes, offsets_of
from feedline._core.structure import Index
from feedline._formats.arrow import layouts
from feedline._formats.arrow.layouts import ArrowArray, ArrowField, ArrowTable, ArrowType

TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_LARGE = {pa.string().id: pa.large_string(), pa.binary().id: pa.large_binary()}


def as_stated(array: ArrowArray, kind: ArrowType) -> ArrowArray:
    """Coded text stays coded, and a category need not be coded again."""
    if array.type == kind or _uncoded(array.type) == _uncoded(kind):
        return array
    return array.cast(layouts.without_views(kind))


def _uncoded(kind: ArrowType) -> ArrowType:
    """The type without dictionaries, and with one layout for text and one for bytes."""

    def change(field: ArrowField) -> ArrowType:
        plain = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        return _LARGE.get(plain.id, plain)

    return layouts.retyped(pa.field("", kind), change).type


def parts_within(batch: ArrowTable, room: int) -> Iterator[ArrowTable]:
    """The batch in parts whose coded text takes about `room` bytes once it is spelt out."""
    coded = [column for column in batch.columns if "dictionary<" in str(column.type)]
    if sum(map(_longest_coded, coded)) * batch.num_rows < room:
        yield batch
        return
    sizes = sum(map(_coded_bytes, coded), np.zeros(batch.num_rows, np.int64))
    bounds = [0, *changes(np.cumsum(sizes) // room).tolist(), batch.num_rows]
    for start, stop in pairwise(bounds):
        part = batch.slice(start, stop - start)
        if len(bounds) > 2:  # A slice of lists keeps the items of all rows, and a cast spells them.
            part = pa.concat_batches([part])
        yield part


def _longest_coded(array: ArrowArray) -> float:
    """A bound for `_coded_bytes` that needs no look at the rows."""
    if not pa.types.is_dictionary(array.type) or array.type.value_type not in TEXT:
        return math.inf
    return pc.max(pc.binary_length(array.dictionary)).as_py() or 0


def _coded_bytes(array: ArrowArray) -> Index:
    """For each row, the length of the text that it holds as codes."""
    kind, nothing = array.type, np.zeros(len(array), np.int64)
    if "dictionary<" not in str(kind):
        return nothing
    if pa.types.is_dictionary(kind):
        if kind.value_type not in TEXT:
            return nothing
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return np.asarray(lengths.fill_null(0).to_numpy(), np.int64)
    array = layouts.decoded(array)
    if pa.types.is_struct(array.type):
        return sum(map(_coded_bytes, array.flatten()), nothing)
    totals = offsets_of(_coded_bytes(array.flatten()))
    return np.diff(totals[offsets_of(layouts.list_lengths(array))])
