"""Blocks: many elements, moved as one.

Reading a plan moves data and calls no user's function. It may therefore happen ahead, on any
thread. A function waits inside its block and runs when the block is iterated, so it runs on the
caller's thread, just in time, and its errors come in order. A block is iterated at most once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline._core.positions import expand_runs, offsets_of, sizes_of
from feedline._core.ragged import (
    Column,
    Ragged,
    as_ragged,
    column_bytes,
    join_columns,
    take_rows,
    trusted_ragged,
)
from feedline._core.spec import Spec, shape_fits
from feedline._core.stacking import stack
from feedline._core.structure import (
    Array,
    Index,
    Path,
    StructureMismatch,
    leaves,
    map_fields,
    map_leaves,
    merge_leaves,
    transpose,
)
from feedline._kernels.copying import join_listed

# Row numbers cost memory too, which bounds a block of very narrow rows.
_BYTES_PER_ROW_AT_LEAST = 32


class Block(ABC):
    """Some elements, which can be chosen among and cut up before any of them is made."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """The elements, each of which is the receiver's own."""

    @abstractmethod
    def take(self, rows: Index) -> Block:
        """The chosen elements. Only `Columns` may be asked for one of them twice."""

    @abstractmethod
    def nbytes(self) -> int:
        """About how much memory the block holds."""

    def slice(self, start: int, stop: int) -> Block:
        return self.take(np.arange(start, stop, dtype=np.int64))

    def computed(self) -> Block:
        """The same elements, with every waiting function run."""
        return Items(list(self))

    @property
    def is_computed(self) -> bool:
        """Whether iterating it is next to no work."""
        rows = self.rows if isinstance(self, Batches) else None
        return isinstance(self, (Columns, Items)) or isinstance(rows, Columns)


@dataclass(slots=True)
class Columns(Block):
    """Rows held by field: `data` is an element's structure, with a column at each leaf."""

    data: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return transpose(self.data)

    def take(self, rows: Index) -> Columns:
        return Columns(map_leaves(lambda column: take_rows(column, rows), self.data), len(rows))

    def slice(self, start: int, stop: int) -> Columns:
        return Columns(map_leaves(lambda column: column[start:stop], self.data), stop - start)

    def nbytes(self) -> int:
        return max(sum(map(column_bytes, leaves(self.data))), _BYTES_PER_ROW_AT_LEAST * self.count)

    def computed(self) -> Columns:
        return self


@dataclass(slots=True)
class Items(Block):
    """Finished elements, which need not be alike."""

    items: list[Any]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def take(self, rows: Index) -> Items:
        return Items([self.items[row] for row in rows.tolist()])

    def slice(self, start: int, stop: int) -> Items:
        return Items(self.items[start:stop])

    def nbytes(self) -> int:
        sample = self.items[:: max(1, len(self.items) // 8)]
        held = sum(100 + column_bytes(leaf) for item in sample for leaf in leaves(item))
        return held * len(self.items) // max(1, len(sample))

    def computed(self) -> Items:
        return self


@dataclass(slots=True)
class Lazy(Block):
    """Elements that are made only when the block is iterated, by `compute(inner, rows)`.

    `take` and `slice` cut `inner` and `rows` alike, so `rows` tells `compute` which elements of
    the original block it has.
    """

    inner: Block | None
    """One input for each element, or None if the inputs are held elsewhere, as by a worker."""
    rows: Sequence[int]
    compute: Callable[[Any, Sequence[int]], Iterator[Any]]
    row_bytes: int = 0
    """The memory that each element holds outside `inner`."""

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return self.compute(self.inner, self.rows)

    def take(self, rows: Index) -> Lazy:
        inner = None if self.inner is None else self.inner.take(rows)
        chosen = [self.rows[i] for i in rows.tolist()]
        return type(self)(inner, chosen, self.compute, self.row_bytes)

    def slice(self, start: int, stop: int) -> Lazy:
        inner = None if self.inner is None else self.inner.slice(start, stop)
        return type(self)(inner, self.rows[start:stop], self.compute, self.row_bytes)

    def nbytes(self) -> int:
        return self.row_bytes * len(self) + (0 if self.inner is None else self.inner.nbytes())


def mapped(block: Block, fn: Callable[[Any, int], Any]) -> Lazy:
    """`fn(element, i)` of each element, once it is asked for. `i` is its place in `block`."""
    return Lazy(block, range(len(block)), partial(map, fn))


@dataclass(slots=True)
class Batches(Block):
    """Batch `i` is the rows from `offsets[i]` to `offsets[i + 1]`."""

    rows: Block
    offsets: Index
    ragged: frozenset[Path]
    step: str

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        bounds = self.offsets.tolist()
        if not isinstance(self.rows, Columns):
            parts = map(self.rows.slice, bounds, bounds[1:])
            return (self._stacked(part) for part in parts)
        return transpose(map_leaves(_cutter(bounds), self._declared(self.rows.data)))

    def _stacked(self, rows: Block) -> Any:
        if isinstance(rows, Columns):
            return self._declared(rows.data)
        return stack(list(rows), self.ragged, self.step)

    def _declared(self, data: Any) -> Any:
        """A field that varies in one input of a `concatenate` is `Ragged` in every batch."""
        if not self.ragged:
            return data
        return map_fields(lambda path, c: as_ragged(c) if path in self.ragged else c, data)

    def take(self, rows: Index) -> Batches:
        starts = self.offsets[rows]
        sizes = self.offsets[rows + 1] - starts
        chosen = self.rows.take(expand_runs(starts, sizes))
        return replace(self, rows=chosen, offsets=offsets_of(sizes))

    def slice(self, start: int, stop: int) -> Batches:
        offsets = self.offsets[start : stop + 1]
        rows = self.rows.slice(int(offsets[0]), int(offsets[-1]))
        return type(self)(rows, offsets - offsets[0], self.ragged, self.step)

    def nbytes(self) -> int:
        return self.rows.nbytes()


def _cutter(bounds: list[int]) -> Callable[[Column], Iterable[Column]]:
    """Gives the function that cuts a column at these bounds."""
    count, size = len(bounds) - 1, bounds[-1] // max(1, len(bounds) - 1)
    is_even = size > 0 and bounds == list(range(0, count * size + 1, size))

    def cut(column: Column) -> Iterable[Column]:
        if is_even and isinstance(column, np.ndarray):  # Twice as fast as slicing.
            return column[: count * size].reshape(count, size, *column.shape[1:])
        return map(column.__getitem__, map(slice, bounds, bounds[1:]))

    return cut


@dataclass(slots=True)
class _Zipped(Block):
    """Element `i` is the tuple or dict of element `i` of each block in `parts`."""

    parts: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return transpose(self.parts)

    def take(self, rows: Index) -> Block:
        return _Zipped(map_leaves(lambda part: part.take(rows), self.parts), len(rows))

    def slice(self, start: int, stop: int) -> Block:
        return _Zipped(map_leaves(lambda part: part.slice(start, stop), self.parts), stop - start)

    def nbytes(self) -> int:
        return sum(part.nbytes() for part in leaves(self.parts))


@dataclass(slots=True)
class _Merged(Block):
    """Element `i` is element `rows[i]` of part `which[i]`."""

    parts: Sequence[Block]
    which: Index
    rows: Index

    def __len__(self) -> int:
        return len(self.which)

    def __iter__(self) -> Iterator[Any]:
        which = self.which.tolist()
        sources = {i: iter(self.parts[i].take(self.rows[self.which == i])) for i in set(which)}
        return (next(sources[i]) for i in which)

    def take(self, rows: Index) -> Block:
        return _Merged(self.parts, self.which[rows], self.rows[rows])

    def nbytes(self) -> int:
        return sum(part.nbytes() for part in self.parts)


def zipped(parts: Any) -> Block:
    """From a tuple or dict of equally long blocks, the block of such tuples or dicts."""
    blocks = leaves(parts)
    if all(isinstance(block, Columns) for block in blocks):
        return Columns(map_leaves(lambda block: block.data, parts), len(blocks[0]))
    return _Zipped(parts, len(blocks[0]))


def joined(parts: Sequence[Block]) -> Block:
    """The blocks' elements, one block after another."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Items) for part in parts):
        return Items(list(chain.from_iterable(parts)))
    sizes = sizes_of(parts)
    tables = [part.data for part in parts if isinstance(part, Columns)]
    if len(tables) == len(parts):
        try:
            return Columns(merge_leaves(_join_alike, tables), int(sizes.sum()))
        except StructureMismatch:
            pass
    which = np.repeat(np.arange(len(parts), dtype=np.int64), sizes)
    return _Merged(parts, which, expand_runs(np.zeros_like(sizes), sizes))


def _join_alike(path: Path, columns: list[Column]) -> Column:
    if len({(column.dtype, column.shape[1:]) for column in columns}) > 1:
        raise StructureMismatch(0)
    return join_columns(columns)


def interleaved(parts: Sequence[Block], which: Index) -> Block:
    """Element `i` is the next one of `parts[which[i]]`."""
    block = joined(parts)
    if (which[1:] >= which[:-1]).all():
        return block
    rows = np.empty(len(which), np.int64)
    rows[np.argsort(which, kind="stable")] = np.arange(len(which))
    return block.take(rows)


def folded(rows: Block, size: int, ragged: frozenset[Path], step: str) -> Block:
    """Each `size` rows as one element."""
    count = len(rows) // size
    if isinstance(rows, Columns) and not ragged:
        data = rows.data
        if not any(isinstance(column, Ragged) for column in leaves(data)):
            return Columns(map_leaves(lambda c: c.reshape(count, size, *c.shape[1:]), data), count)
    return Batches(rows, np.arange(count + 1, dtype=np.int64) * size, ragged, step)


def listed(block: Block, items: Any, rows: Index, spec: Any) -> Block:
    """`block`, whose elements are copies of `items[row]` that fit `spec` if there is one."""
    is_plain = type(items) in (list, tuple) and len(items) > 0 and type(items[0]) is np.ndarray
    return Listed(block, items, rows, spec) if is_plain else block


@dataclass(slots=True)
class Listed(Block):
    """Arrays in a user's list, which a later step may join in one call in place of one by one."""

    general: Block
    """The same elements, fetched one by one."""
    items: Sequence[Any]
    rows: Index
    spec: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.general)

    def take(self, rows: Index) -> Listed:
        return Listed(self.general.take(rows), self.items, self.rows[rows], self.spec)

    def slice(self, start: int, stop: int) -> Listed:
        return Listed(self.general.slice(start, stop), self.items, self.rows[start:stop], self.spec)

    def nbytes(self) -> int:
        return self.general.nbytes()

    def as_columns(self) -> Columns | None:
        """The rows as one `Ragged`, or None if any of them needs converting or reporting."""
        if len(self.rows) == 0 or self.rows[0] >= len(self.items):
            return None
        model = self.items[self.rows[0]]
        if type(model) is not np.ndarray or not _needs_only_copying(model, self.spec):
            return None
        joined = join_listed(self.items, self.rows, model)
        return None if joined is None else Columns(trusted_ragged(*joined), len(self.rows))


def _needs_only_copying(model: Array, spec: Any) -> bool:
    """Whether that holds for every array that differs from `model` in its length alone."""
    if model.ndim == 0 or model.dtype.kind not in "biufc" or not model.dtype.isnative:
        return False
    if spec is None:
        return True
    varies = isinstance(spec, Spec) and spec.shape[:1] == (None,)
    return varies and spec.dtype == model.dtype and shape_fits(model.shape, spec)


class BlockTooLarge(BaseException):
    """Makes the runtime ask for fewer rows. It is no failure, so no `except Exception` sees it."""


@dataclass(slots=True)
class BlockBudget:
    """How many bytes the reading of one block may copy, and what it has claimed so far."""

    limit: float
    claimed: int = 0
    files: int = 0
    on_copy: Callable[[], object] | None = None
    """Called at the first claim: from there on, a read has little need of the GIL."""


current_budget: ContextVar[BlockBudget | None] = ContextVar("current_budget", default=None)


def claim_bytes(count: int) -> None:
    """Called within `read` before it copies so many bytes. A single element is never too large."""
    if (budget := current_budget.get()) is not None:
        budget.claimed += count
        if budget.claimed > budget.limit:
            raise BlockTooLarge
        if (on_copy := budget.on_copy) is not None:
            budget.on_copy = None
            on_copy()


def claim_files(count: int) -> None:
    """Called within `read` for the files that it checks once each, whatever their rows."""
    if (budget := current_budget.get()) is not None:
        budget.files += count
