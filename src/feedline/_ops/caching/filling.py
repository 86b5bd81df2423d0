"""A cache that is not whole yet. It takes rows in any order, and serves those that it has."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._core.blocks import Block, Columns
from feedline._core.node import Node
from feedline._core.ragged import column_bytes
from feedline._core.structure import Index, leaves
from feedline._core.values import UnfitValue
from feedline._ops.caching import records
from feedline._ops.caching.folder import Entry, Workshop
from feedline._ops.caching.rows import HeldColumns, HeldItems, Pieces, Rows, as_columns, copied
from feedline._ops.caching.stored_rows import write_rows
from feedline.errors import DataError

PIECE_BYTES = 32 << 20
"""Rows that arrive are packed, and written if the cache is on disk, once they weigh this much."""
_MOST_LOOSE = 256
_BYTES_PER_OBJECT = 100


class Filling:
    """With a `count`, rows come in any order, and the last one finishes it. Safe on any thread."""

    def __init__(self, node: Node, entry: Entry | None, count: int | None) -> None:
        self.node, self.entry = node, entry
        self.whole: Rows | None = None
        self.failure: DataError | None = None
        self.outdated = False
        """Set once the functions have changed: it then takes no more rows."""
        self.about: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._arrival = None if count is None else np.zeros(count, np.int64)
        """For each row, how many had come once it had; 0 if it has not."""
        self._count = self._loose_bytes = 0
        self._packed: list[Rows] = []
        self._loose: list[Rows] = []
        self._workshop: Workshop | None = None
        self._is_adding = False
        """Still true if Ctrl-C came between noting a row's place and keeping the row."""

    @property
    def is_broken(self) -> bool:
        with self._lock:
            return self.failure is not None or self._is_adding

    def has(self, rows: Index) -> NDArray[np.bool_]:
        with self._lock:
            self._raise_failure()
            arrival = self._arrival
            return np.ones(len(rows), bool) if arrival is None else arrival[rows] > 0

    def take(self, rows: Index) -> Block:
        with self._lock:
            self._raise_failure()
            if self.whole is not None:
                return self.whole.take(rows)
            assert self._arrival is not None
            pieces, places = Pieces([*self._packed, *self._loose]), self._arrival[rows] - 1
        return pieces.take(places)

    def add_block(self, block: Block, rows: Index | None = None) -> None:
        """Keeps copies of finished elements: those of `rows`, or the next ones of a stream."""
        with self._lock:
            chosen = np.arange(len(block), dtype=np.int64)
            if rows is not None:
                chosen = np.sort(np.unique(rows, return_index=True)[1])
                chosen = chosen[~self.has(rows[chosen])]
            if self.outdated or not len(chosen):
                return
            table = None
            if isinstance(block, Columns) and len(chosen) > 16:
                table = as_columns(block.take(chosen), self.node.ragged_fields)
            if table is None:
                for i, element in zip(chosen.tolist(), block.take(chosen), strict=True):
                    self.add(element, None if rows is None else int(rows[i]))
                return
            self._is_adding = True
            if rows is not None and self._arrival is not None:
                self._arrival[rows[chosen]] = self._count + 1 + np.arange(len(chosen))
            self._loose.append(HeldColumns(table))
            self._added(len(table), table.nbytes())

    def add(self, element: Any, row: int | None) -> None:
        kept = copied(element)
        with self._lock:
            self._raise_failure()
            if self.outdated or self.whole is not None:
                return
            if self._arrival is not None and self._arrival[row]:
                return
            self._is_adding = True
            if self._arrival is not None:
                self._arrival[row] = self._count + 1
            if not self._count and self.entry is not None:
                with self._writing():  # So that what cannot be stored is refused at once.
                    records.encode([kept])
            if self._loose and isinstance(last := self._loose[-1], HeldItems):
                last.items.append(kept)
            else:
                self._loose.append(HeldItems([kept]))
            self._added(1, sum(_BYTES_PER_OBJECT + column_bytes(leaf) for leaf in leaves(kept)))

    def _added(self, count: int, size: int) -> None:
        self._count += count
        self._loose_bytes += size
        if self._arrival is not None and self._count == len(self._arrival):
            self.finish()
        elif self._loose_bytes > PIECE_BYTES or len(self._loose) > _MOST_LOOSE:
            with self._writing():
                self._packed.append(self._stored(self._loose_in_one()))
            self._loose, self._loose_bytes = [], 0
        self._is_adding = False

    def finish(self) -> Rows:
        """Puts the rows in their own order, which makes them as quick to read as arrays."""
        if self.failure is not None:
            raise self.failure
        with self._lock, self._writing():
            places = None if self._arrival is None else self._arrival - 1
            rest = [self._loose_in_one()] if self._loose else []
            pieces = Pieces([*self._packed, *rest], places)
            self._loose = rest
            if self.entry is None:
                whole = pieces.in_one(self.node.ragged_fields)
            else:
                self.about["files"], state = self.entry.dependencies.manifest()
                whole = self.entry.publish(self._stored(pieces), state)
            self.whole = whole
            self.discard()
            return whole

    def discard(self) -> None:
        self._packed, self._loose, self._arrival = [], [], None
        if self._workshop is not None:
            self._workshop.close()

    def _loose_in_one(self) -> Rows:
        return Pieces(self._loose).in_one(self.node.ragged_fields)

    def _stored(self, rows: Rows) -> Any:
        if self.entry is None:
            return rows
        self._workshop = self._workshop or Workshop(self.entry.home)
        return write_rows(rows, self.node.ragged_fields, self._workshop.new_folder(), self.about)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failure stays, since the runtime tries a block again that failed."""
        try:
            yield
        except BaseException as error:
            self.discard()
            self.failure = DataError(f"{self.node.label} was interrupted while it wrote: {error!r}")
            if isinstance(error, OSError) and self.entry is not None:
                self.failure = DataError(
                    f"{self.node.label} cannot write to {self.entry.home}: "
                    f"{error.strerror or error}. Nothing was kept.\n"
                    "  Make room, or choose another folder. Filling needs twice the cache's size."
                )
            elif isinstance(error, UnfitValue):
                self.failure = DataError(
                    f"{self.node.label} stores arrays, text and bytes, but {error}.\n"
                    "  Convert it before the cache, or cache in memory, without a path."
                )
            else:
                raise
            raise self.failure from error

    def _raise_failure(self) -> None:
        """To be called under the lock."""
        if self._is_adding and self.failure is None and self.whole is None:
            self.failure = DataError(f"{self.node.label} was interrupted while it kept a row.")
        if self.failure is not None:
            raise self.failure


@dataclass(slots=True)
class Arriving(Block):
    """Rows that still wait for a function. Each is kept as it is made, and is made once."""

    inner: Block
    rows: Index
    filling: Filling

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        # Blocks are read ahead, so a row may have arrived since, or may be here twice.
        filling, had = self.filling, self.filling.has(self.rows)
        new = np.zeros(len(self), bool)
        new[np.unique(self.rows, return_index=True)[1]] = True
        new = ~had if filling.outdated else new & ~had
        old = iter(filling.take(self.rows[had]) if had.any() else ())
        made = iter(self.inner if new.all() else self.inner.take(np.flatnonzero(new)))
        kinds = zip(self.rows.tolist(), had.tolist(), new.tolist(), strict=True)
        for i, (row, is_old, is_new) in enumerate(kinds):
            if is_old:
                yield next(old)
            elif is_new:
                filling.add(element := next(made), row)
                yield element
            elif filling.has(self.rows[i : i + 1])[0]:
                yield from filling.take(self.rows[i : i + 1])
            else:
                yield from self.inner.slice(i, i + 1)

    def take(self, rows: Index) -> Block:
        return Arriving(self.inner.take(rows), self.rows[rows], self.filling)

    def slice(self, start: int, stop: int) -> Block:
        return Arriving(self.inner.slice(start, stop), self.rows[start:stop], self.filling)

    def nbytes(self) -> int:
        return self.inner.nbytes()
