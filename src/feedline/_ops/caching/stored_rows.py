"""A cache's elements in a column store. docs/formats.md defines the format."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, Items
from feedline._core.structure import Index, leaves, map_leaves
from feedline._core.structure import Path as FieldPath
from feedline._core.values import UnfitValue
from feedline._ops.caching import records
from feedline._ops.caching.rows import Rows, as_columns, next_count
from feedline._storage.column_store import Store, open_store
from feedline._storage.column_writer import ColumnWriter
from feedline.errors import DataError

FORMAT = "feedline-cache"
VERSION = 2
_BLOCK_BYTES = 8 << 20


@dataclass(eq=False)
class StoredRows(Rows):
    store: Store

    def __post_init__(self) -> None:
        self.by_column = self.store.metadata["layout"] == "columns"

    def __len__(self) -> int:
        return len(self.store)

    def take(self, rows: Index) -> Block:
        data = map_leaves(lambda column: column.take(rows), self.store.columns)
        return Columns(data, len(rows)) if self.by_column else Items(records.decode(*data))


def open_rows(folder: Path) -> StoredRows:
    """Raises `DataError` unless the folder holds a whole cache of a known version."""
    store = open_store(folder)
    about = store.metadata if isinstance(store.metadata, dict) else {}
    if (
        about.get("format") != FORMAT
        or about.get("version") not in (1, VERSION)
        or about.get("layout") not in ("columns", "records")
        or {len(column) for column in leaves(store.columns)} != {about.get("elements")}
    ):
        raise DataError(f"{folder} holds no {FORMAT} of version {VERSION}.")
    return StoredRows(store)


def write_rows(
    rows: Rows, ragged: frozenset[FieldPath], folder: Path, about: dict[str, Any]
) -> StoredRows:
    """Fills an empty folder. Raises `UnfitValue` for what would need pickling."""
    writer, layout = ColumnWriter(lambda: folder), "columns"
    if not (len(rows) and rows.by_column and _write_columns(rows, ragged, writer)):
        writer.clear()
        layout = "records"
        writer.append(records.encode([]))
        for block in _blocks(rows):
            writer.append(records.encode(block))
    described = {"format": FORMAT, "version": VERSION, "layout": layout, "elements": len(rows)}
    return StoredRows(writer.finish({**described, **about}))


def _write_columns(rows: Rows, ragged: frozenset[FieldPath], writer: ColumnWriter) -> bool:
    # The writer refuses a block that is unlike the first, and a mixture of str and bytes.
    with suppress(DataError):
        for block in _blocks(rows):
            table = as_columns(block, ragged)
            if table is None or not _fits_columns(table.data):
                return False
            writer.append(table.data)
        return True
    return False


def _fits_columns(data: Any) -> bool:
    """Whether a column store gives this structure back as it is."""
    if isinstance(data, tuple):
        return type(data) is tuple and all(map(_fits_columns, data))
    if isinstance(data, dict):
        return {*map(type, data)} <= {str, int} and all(map(_fits_columns, data.values()))
    if data.dtype == object:
        return 0 not in data.shape[1:]
    try:
        records.encode([np.empty(0, data.dtype)])
    except UnfitValue:
        return False
    return True


def _blocks(rows: Rows) -> Iterator[Block]:
    start, count = 0, 1
    while start < len(rows):
        block = rows.take(np.arange(start, min(start + count, len(rows)), dtype=np.int64))
        start += len(block)
        count = next_count(block, _BLOCK_BYTES)
        yield block
