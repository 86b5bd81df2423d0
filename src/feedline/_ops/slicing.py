"""`take`, `skip` and `shard`: evenly spaced elements."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.bases import Pick
from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import unit_of
from feedline._core.origin import here
from feedline._core.positions import Endless, Length, Passes, Positions
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.stage import MOST_AT_ONCE, Chunk, Run, Stage, State, UnaryStage, resumed
from feedline._core.structure import Index
from feedline.errors import PlanError


def take(self: D, count: int, *, allow_overlap: bool = False) -> D:
    """The first `count` elements, or all if there are fewer or `count` is -1.

    It counts elements: after `batch`, those are batches.

    A `take` and a `skip` of one `shuffle` would trade rows from one epoch to the next, so reading
    both is an error, unless either has `allow_overlap=True`. To hold rows out, use `split`.

    >>> fl.range(10).take(3).to_numpy()
    array([0, 1, 2])
    """
    count = whole_number(count, "count", "take", least=-1)
    limit, overlaps = None if count == -1 else count, flag(allow_overlap, "allow_overlap", "take")
    return self._then(Take(self._plan, 0, 1, limit, str(count), overlaps))


def skip(self: D, count: int, *, allow_overlap: bool = False) -> D:
    """All but the first `count` elements; none if `count` is -1.

    It counts elements: after `batch`, those are batches. `allow_overlap` is as in `take`.

    >>> fl.range(5).skip(3).to_numpy()
    array([3, 4])
    """
    count = whole_number(count, "count", "skip", least=-1)
    limit, overlaps = 0 if count == -1 else None, flag(allow_overlap, "allow_overlap", "skip")
    return self._then(Skip(self._plan, max(count, 0), 1, limit, str(count), overlaps))


def shard(self: D, num_shards: int, index: int) -> D:
    """Every `num_shards`-th element, from element `index` on.

    A shuffle before it needs a seed, so that all processes share out the same order.

    >>> fl.range(10).shard(3, 1).to_numpy()
    array([1, 4, 7])
    """
    num_shards = whole_number(num_shards, "num_shards", "shard")
    index = whole_number(index, "index", "shard", least=0)
    if index >= num_shards:
        raise PlanError(
            f"{here('shard')} got index {index}, but {num_shards} shards are numbered 0 to "
            f"{num_shards - 1}.\n  The order of the arguments is shard(num_shards, index)."
        )
    return self._then(Shard(self._plan, index, num_shards, None, f"{num_shards}, {index}"))


@dataclass(frozen=True, eq=False, repr=False)
class _Slice(Pick):
    """Every `step`-th element from `start` on, and at most `limit` of them."""

    start: int
    step: int
    limit: int | None
    written: str
    allow_overlap: bool = field(default=False, metadata={"affects_results": False})

    def arguments(self) -> str:
        return self.written

    def settings(self) -> dict[str, Any]:
        return {"arguments": self.written}

    def notes(self) -> list[str]:
        count = self.input.length
        if self.length == 0 and isinstance(count, int) and count:
            return [f"Leaves nothing: it counts {unit_of(self.input)}, and there are {count:,}."]
        return []

    @cached_property
    def length(self) -> Length:
        count = self.input.length
        if isinstance(count, int):
            return len(range(self.start, count, self.step)[: self.limit])
        if self.limit is not None and (self.limit == 0 or isinstance(count, Endless)):
            return self.limit
        return count

    def rows(self, index: Index) -> Index:
        return index if (self.start, self.step) == (0, 1) else self.start + index * self.step

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        return self.input.read_spans(self.input_positions(at), size, stride * self.step, run)

    @property
    def passes(self) -> Passes | None:
        passes = self.input.passes
        if passes is None or self.step > 1:
            return None
        return replace(passes, skipped=passes.skipped + self.start)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _SliceStage(self, run, epoch, state)


class Take(_Slice):
    """The first elements."""

    name = "take"

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.SUBSET, counted=self.limit, keeps="first")


class Skip(_Slice):
    """All but the first elements."""

    name = "skip"

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.SUBSET, counted=self.start, keeps="last")


class Shard(_Slice):
    """One process's share of the elements."""

    name = "shard"

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.SUBSET, splits_among_ranks=True, keeps="chosen", stride=self.step)


class _SliceStage(UnaryStage):
    """Counts a stream's elements, and gives those of the slice."""

    def __init__(self, node: _Slice, run: Run, epoch: int, state: State) -> None:
        self.node = node
        self.seen, inner = resumed(state, 0, None)
        self.upstream = run.open(node.input, epoch, inner)

    def read(self, count: int) -> Chunk | None:
        start, step, limit = self.node.start, self.node.step, self.node.limit
        while True:
            given = len(range(start, self.seen, step))
            wanted = count if limit is None else min(count, limit - given)
            if wanted <= 0:
                return None
            gap = start + given * step - self.seen
            chunk = self.upstream.read(min(gap + (wanted - 1) * step + 1, MOST_AT_ONCE))
            if chunk is None:
                return None
            self.seen += len(chunk)
            if gap < len(chunk):
                if step == 1:
                    return chunk.slice(gap, len(chunk))
                return chunk.take(np.arange(gap, len(chunk), step, dtype=np.int64))

    def state(self) -> State:
        return (self.seen, self.upstream.state())
