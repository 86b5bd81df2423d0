"""The chunks of a plan, in the positions of its last step. Part of a stored format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import fsum
from typing import Any

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.node import Node, Source, sources_of, walk
from feedline._core.positions import LONGEST, Positions, first_reaching
from feedline._core.row_mapping import Kind
from feedline._core.structure import Index
from feedline._ops.chunking.order import ChunkOrder, Slots
from feedline.errors import PlanError

_MOST_CHUNKS = 1 << 22
_ORDERS_KEPT = 2


def source_chunks(plan: Node, buffer_bytes: int, step: str) -> tuple[Chunks, ...]:
    """Those of each source, or a `PlanError` if they cannot be followed to the end of `plan`."""
    for node in walk(plan):
        if obstacle := _obstacle(node):
            raise PlanError(f"{step} cannot follow {node.label}, {obstacle}")
    sources = sources_of(plan)
    total = sum(int(_offered(source, LONGEST, step).sizes.sum()) for source in sources)
    # Many small chunks mix better, and few large ones take fewer requests.
    usual = min(max(buffer_bytes // 1024, 1 << 20), 8 << 20)
    size = max(min(buffer_bytes // 64, usual), total // _MOST_CHUNKS, 1)
    return tuple(_offered(source, size, step) for source in sources)


def _offered(source: Source, size: int, step: str) -> Chunks:
    if (chunks := source.chunks(size)) is None:
        raise PlanError(
            f"{step} needs rows that lie in chunks, and {source.label} has none.\n"
            "  Use shuffle(), which permutes all rows."
        )
    return chunks


def _obstacle(node: Node) -> str | None:
    """Why the rows of a chunk are not consecutive after this step, and what to try."""
    mapping, before = node.row_mapping, f"Put shuffle_chunks before {node.name}."
    if not node.indexed:
        buffered = "Use shuffle(10_000). Files can be read without streaming= and on_error=."
        fix = before if node.inputs else buffered
        return f"which makes a stream.\n  {fix}"
    if not node.inputs:
        return None
    if mapping.cuts_windows:
        return "whose elements may span chunks.\n  Use shuffle(), which permutes all windows."
    if mapping.keeps == "matching":
        return "which takes its rows out of order.\n  Use shuffle(), which permutes all rows."
    if mapping.reorders:
        return "which takes its rows out of order.\n  Sort the indices: subset(np.sort(indices))."
    if mapping.kind is Kind.PERMUTATION and len(node.inputs) == 1:
        return "which has already scattered the rows.\n  Keep one of the two."
    if mapping.kind not in (Kind.IDENTITY, Kind.SUBSET, Kind.JOIN) and not mapping.keeps:
        return f"which regroups or repeats the rows.\n  {before}"
    return None


@dataclass(frozen=True, eq=False)
class ChunkLayout:
    """The chunks of a plan as it was written. Rewriting the plan leaves them as they are."""

    plan: Node
    of_sources: Sequence[Chunks]
    buffer_bytes: int
    _by_seeds: dict[tuple[int, ...], SlotPlan] = field(default_factory=dict)

    @cached_property
    def drawn_seeds(self) -> list[Any]:
        """Loading a state changes them, and with them the rows of a split."""
        return [node.seed for node in walk(self.plan) if node.seed and node.seed.drawn]

    @property
    def slot_plan(self) -> SlotPlan:
        seeds = tuple(seed.value for seed in self.drawn_seeds)
        if seeds not in self._by_seeds:
            given = dict(zip(sources_of(self.plan), self.of_sources, strict=True))
            self._by_seeds[seeds] = SlotPlan(_chunks(self.plan, given.get), self.buffer_bytes)
        return self._by_seeds[seeds]


@dataclass(frozen=True, eq=False)
class SlotPlan:
    """Chunks, none of them empty, and the slots that they are dealt to in each epoch."""

    chunks: Chunks
    buffer_bytes: int
    _orders: dict[int, ChunkOrder] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return int(self.chunks.offsets[-1])

    @cached_property
    def row_bytes(self) -> int:
        return max(1, int(self.chunks.sizes.sum()) // max(1, self.rows))

    @cached_property
    def chunk_bytes(self) -> int:
        """The mean size of a row's chunk. A long chunk counts more, as it is held for longer."""
        weighted = np.diff(self.chunks.offsets) * self.chunks.sizes.astype(np.float64)
        return max(1, int(fsum(weighted.tolist()) / max(1, self.rows)))

    @cached_property
    def slots(self) -> Slots:
        """As many as fit the buffer, to within a fifth, in a number that divides well."""
        fitting = min(self.buffer_bytes * 6 // self.chunk_bytes, len(self.chunks.sizes) * 6) // 5
        power = 1 << max(fitting.bit_length() - 1, 0)
        count = power * 3 // 2 if power * 3 <= fitting * 2 else power
        return Slots(max(1, min(count, self.rows)), self.rows)

    @property
    def held_bytes(self) -> int:
        """What the slots' chunks take together."""
        return self.slots.count * self.chunk_bytes

    def order(self, key: int) -> ChunkOrder:
        if (order := self._orders.get(key)) is None:
            order = self._orders.setdefault(key, ChunkOrder(self.chunks, self.slots, key))
            for old in list(self._orders)[:-_ORDERS_KEPT]:
                self._orders.pop(old, None)
        return order


def _chunks(node: Node, of_source: Callable[[Any], Any]) -> Chunks:
    length, mapping = node.length, node.row_mapping
    assert isinstance(length, int)
    if not node.inputs:
        return _without_empty(of_source(node))
    parts = [_chunks(part, of_source) for part in node.inputs]
    if mapping.kind is Kind.JOIN:
        return Chunks.joined(parts)
    if mapping.pairs_inputs:
        # The widest input decides, and no chunk spans two sources of another.
        widest = max(parts, key=lambda part: part.sizes.sum())
        joins = [_chunks(part, _as_one_chunk).offsets for part in node.inputs]
        offsets = np.unique(np.minimum(np.concatenate([widest.offsets, *joins]), length))
        row_bytes = np.sum([_row_bytes(part, offsets[:-1]) for part in parts], axis=0)
        return Chunks(offsets, np.diff(offsets) * row_bytes)
    (theirs,) = parts
    if mapping.kind is Kind.IDENTITY:
        return theirs

    def rows(index: Index) -> Index:
        return node.trace(Positions.of(index))[0][1].index

    goals = theirs.offsets
    offsets = first_reaching(rows, goals, np.zeros_like(goals), np.full_like(goals, length))
    return _without_empty(Chunks(offsets, np.diff(offsets) * _row_bytes(theirs, goals[:-1])))


def _as_one_chunk(source: Node) -> Chunks:
    return Chunks(np.array([0, source.length], np.int64), np.ones(1, np.int64))


def _without_empty(chunks: Chunks) -> Chunks:
    has_rows = np.diff(chunks.offsets) > 0
    return Chunks(chunks.offsets[np.append(True, has_rows)], chunks.sizes[has_rows])


def _row_bytes(chunks: Chunks, rows: Index) -> Index:
    """The mean size of a row, rounded up, in the chunks that hold these rows."""
    which = np.searchsorted(chunks.offsets, rows, "right") - 1
    sizes: Index = -(-chunks.sizes[which] // np.diff(chunks.offsets)[which])
    return sizes
