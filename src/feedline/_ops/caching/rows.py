"""Elements that a cache holds: by column where they are alike, and one by one where not."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np

from feedline._core.blocks import Block, Columns, Items, interleaved
from feedline._core.positions import offsets_of, sizes_of
from feedline._core.ragged import Column, Ragged, as_ragged, join_columns, take_rows, trusted_ragged
from feedline._core.stacking import stack
from feedline._core.structure import (
    Index,
    Path,
    StructureMismatch,
    leaves,
    map_fields,
    map_leaves,
    merge_leaves,
)
from feedline.errors import DataError

_TEXT = frozenset({str, bytes, type(None)})


class Rows(Protocol):
    """Elements that a cache keeps: `Columns` or `HeldItems` in memory, or stored ones."""

    def __len__(self) -> int: ...

    def take(self, rows: Index) -> Block:
        """Copies of the chosen elements. Safe on any thread."""


class HeldItems(Items):
    """Elements that are kept one by one, and so are copied when they are taken."""

    def take(self, rows: Index) -> Items:
        return Items([copied(self.items[row]) for row in rows.tolist()])


class Pieces:
    """Row `i` is row `places[i]` of all the pieces together; without `places`, row `i`."""

    def __init__(self, pieces: Sequence[Rows], places: Index | None = None) -> None:
        self.pieces, self.places = pieces, places
        self.starts = offsets_of(sizes_of(pieces))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, rows: Index) -> Block:
        if not len(rows):
            return Items([])
        places = rows if self.places is None else self.places[rows]
        which = np.searchsorted(self.starts, places, side="right") - 1
        order = np.argsort(which, kind="stable")
        used, firsts = np.unique(which[order], return_index=True)
        groups = zip(used.tolist(), np.split(places[order], firsts[1:]), strict=True)
        return interleaved([self.pieces[i].take(g - self.starts[i]) for i, g in groups], which)


def in_one(
    blocks: Sequence[Block], ragged: frozenset[Path], places: Index | None = None
) -> Columns | HeldItems:
    """The rows of `Pieces(blocks, places)` in one block, which may share memory with them."""
    tables = [as_columns(block, ragged) for block in blocks]
    if tables and None not in tables:
        with suppress(StructureMismatch):
            data = [table.data for table in tables if table]
            return Columns(merge_leaves(partial(_joined, places), data), sum(map(len, blocks)))
    items = [element for block in blocks for element in block]
    return HeldItems(items if places is None else [items[i] for i in places.tolist()])


def _joined(places: Index | None, path: Path, columns: list[Column]) -> Column:
    if len({(column.dtype, column.shape[1:]) for column in columns}) > 1:
        raise StructureMismatch(0)
    if places is None:
        return columns[0] if len(columns) == 1 else join_columns(columns)
    if isinstance(first := columns[0], Ragged):
        return take_rows(join_columns(columns), places)
    # Scattered, since joining first would hold the data a third time.
    rows, start = np.empty_like(places), 0
    rows[places] = np.arange(len(places))
    out = np.empty((len(places), *first.shape[1:]), first.dtype)
    for column in columns:
        out[rows[start : start + len(column)]] = column
        start += len(column)
    return out


def next_count(block: Block, size: int) -> int:
    """How many elements to ask for after this block, to get about `size` bytes."""
    return max(1, min(64 * len(block), len(block) * size // max(1, block.nbytes())))


def as_columns(block: Block, ragged: frozenset[Path]) -> Columns | None:
    """The same elements by column, if that changes nothing about them or a later `batch`."""
    try:
        data = block.data if isinstance(block, Columns) else stack(list(block), ragged, "cache")
    except DataError:
        return None
    if not all(map(_holds_plain_values, leaves(data))):
        return None

    def declared(path: Path, column: Column) -> Column:
        return as_ragged(column) if path in ragged and len(column.shape) > 1 else column

    return Columns(map_fields(declared, data), len(block))


def _holds_plain_values(column: Column) -> bool:
    if isinstance(column, Ragged):
        return _holds_plain_values(column.values)
    return not column.dtype.hasobject or set(map(type, column.flat)) <= _TEXT


def copied(element: Any) -> Any:
    """An element that shares nothing changeable with `element`."""
    return map_leaves(_copied_leaf, element)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and _holds_plain_values(leaf):
        return leaf.copy()
    if type(leaf) in _TEXT or isinstance(leaf, (np.number, np.bool_)):
        return leaf
    if isinstance(leaf, Ragged):
        return trusted_ragged(_copied_leaf(leaf.values), leaf.offsets.copy())
    try:
        return copy.deepcopy(leaf)
    except TypeError as error:
        raise DataError(
            f"A cache keeps copies, and cannot copy a {type(leaf).__name__}: {error}.\n"
            "  Convert it to an array, text or bytes before the cache."
        ) from None
