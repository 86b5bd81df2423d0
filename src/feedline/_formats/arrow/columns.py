"""Columns of an Arrow table as a source of rows. The table is not copied."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.blocks import claim_bytes
from feedline._core.cached import cached_property
from feedline._core.positions import changes, offsets_of, sizes_of
from feedline._core.ragged import Column, take_rows
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, Path, map_fields
from feedline._formats.arrow import layouts
from feedline._formats.arrow.census import natural_dtype
from feedline._formats.arrow.convert import to_column
from feedline._formats.arrow.layouts import ArrowArray
from feedline._formats.stored_columns import stored
from feedline._storage.stored import InMemory, Stored

_OFFSETS = {
    **{kind.id: np.int32 for kind in (pa.string(), pa.binary(), pa.list_(pa.null()))},
    **{k.id: np.int64 for k in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))},
}


def stored_columns(
    columns: dict[str, ArrowArray], spec: dict[str, Any], order: Index | None, step: str
) -> Any:
    """The spec's structure with a `Stored` at each leaf. `order` picks the table's rows.

    A column that Arrow has no type for comes as a NumPy array.
    """
    arrays = {name: c for name, c in columns.items() if isinstance(c, np.ndarray)}
    names = spec.keys() - arrays.keys()
    ready = {name: list(map(_ready, layouts.chunks_of(columns[name]))) for name in names}

    def locate(row: int) -> str:
        return f"row {row:,} of {step}"

    def column(path: Path, leaf: Spec) -> Any:
        if path[0] in arrays:
            return InMemory(arrays[path[0]])
        chunks = ready[path[0]]
        only, kind = chunks[0], chunks[0].type
        is_flat = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        is_whole = order is None and len(chunks) == 1 and not only.null_count
        if (
            is_flat
            and is_whole
            and len(path) == 1
            and (leaf.shape, leaf.dtype) == ((), natural_dtype(kind))
        ):
            return InMemory(only.to_numpy())
        if not _can_take(only):
            name, within = path[0], path[1:]
            whole = to_column(columns[name], name, spec[name], locate, within, leaf)
            return stored(whole if order is None else take_rows(whole, order))
        return _ArrowColumn(chunks, path, spec[path[0]], leaf, order, step)

    return map_fields(column, spec)


def _ready(chunk: ArrowArray) -> ArrowArray:
    is_runs = pa.types.is_run_end_encoded(chunk.type)
    return layouts.takeable(
        layouts.decoded(chunk) if is_runs or pa.types.is_map(chunk.type) else chunk
    )


def _extent(chunk: ArrowArray, dtype: Any) -> tuple[Array, float]:
    if not len(chunk):
        return np.zeros(1, dtype), 0
    offsets = np.frombuffer(chunk.buffers()[1], dtype, chunk.offset + len(chunk) + 1)[
        chunk.offset :
    ]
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

        def locate(row: int) -> str:
            return f"row {rows[by_chunk[row]]:,} of {self.step}"

        column = to_column(taken, self.path[0], self.field, locate, self.path[1:], self.wanted)
        return column if len(parts) <= 1 else take_rows(column, np.argsort(by_chunk))
