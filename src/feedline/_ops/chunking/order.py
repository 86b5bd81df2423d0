"""The chunks of a plan, and the order of `shuffle_chunks`. A stored format: see docs/formats.md.

The chunks are put in a random order, each with its rows permuted. That makes one long line of rows,
in which a row has a *place*. The line is cut into equal stretches, one for each *slot*. Positions
go to the slots in turn, so an epoch draws on one chunk of each slot at any time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import fsum
from typing import Any

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.node import Node, Source, sources_of, walk
from feedline._core.positions import LONGEST, Positions, changes, first_reaching, offsets_of
from feedline._core.row_mapping import Kind
from feedline._core.structure import Index
from feedline._kernels.hashing import combine, permute
from feedline.errors import PlanError

_SHIFT, _STRATA, _CHUNKS, _ROWS = range(4)
_MOST_CHUNKS = 1 << 22
_ORDERS_KEPT = 2


@dataclass(frozen=True)
class Slots:
    """`count` slots that share out `rows` positions. Position `p` has turn `p % count`."""

    count: int
    rows: int

    @cached_property
    def turns(self) -> Index:
        """Each slot's turn. In the order of their reversed bits, any run of turns is spread evenly
        over the slots. So a rank that takes a part of each batch, by slot, keeps to the same slots.
        """
        turns = np.arange(self.count, dtype=np.int64)
        mirrored = np.zeros_like(turns)
        for bit in range(self.count.bit_length()):
            mirrored = mirrored << 1 | turns >> bit & 1
        return np.argsort(mirrored)

    @cached_property
    def _by_turn(self) -> Index:
        return np.argsort(self.turns)

    @cached_property
    def starts(self) -> Index:
        """Where each slot's stretch of the line starts, and where the last one ends."""
        return offsets_of(-((self.turns - self.rows) // self.count))

    def of(self, positions: Index) -> Index:
        return self._by_turn[positions % self.count]


class ChunkOrder:
    """One epoch's order. It names a chunk by its number in the line."""

    def __init__(self, chunks: Chunks, slots: Slots, key: int) -> None:
        self.slots, self._key = slots, key
        numbers = self._lined_up(chunks.offsets[:-1])
        self.first_rows = chunks.offsets[numbers]
        self.starts = offsets_of(np.diff(chunks.offsets)[numbers])
        self._opening, self._opening_ends = self._openings()

    def _openings(self) -> tuple[Index, Index]:
        """For each slot: how many rows come before its first chunk border, and by when it has
        given them.

        They lie in a chunk that the slot before it ends with. So it puts them off until its own
        last border, and one fetch serves both.
        """
        starts, stops = self.slots.starts[:-1], self.slots.starts[1:]
        first = np.searchsorted(self.starts, starts)
        last = np.searchsorted(self.starts, stops, "right") - 1
        # Two slots in one chunk at once mix less, and keeping them apart takes memory. So every
        # second slot that would meet its neighbour goes a chunk earlier.
        endings = stops - self.starts[last]
        meets = (endings < np.roll(endings, 1)) & (first < last)
        last -= meets & (np.cumsum(meets) % 2 == 1)
        return self.starts[first] - starts, np.maximum(self.starts[last] - starts, 0)

    def _permutation(self, size: int, part: int) -> Index:
        key = np.array([combine(self._key, part)], np.uint64)
        return permute(np.arange(size, dtype=np.int64), size, key)

    def _lined_up(self, first_rows: Index) -> Index:
        """Each slot gets its chunks from one stratum, so that batches span even sorted data."""
        count, rows = self.slots.count, self.slots.rows
        shifted = (first_rows - combine(self._key, _SHIFT) % rows) % rows
        strata = self._permutation(count, _STRATA)[shifted // -(-rows // count)]
        numbers = self._permutation(len(first_rows), _CHUNKS)
        return numbers[np.argsort(strata[numbers], kind="stable")]

    def _turned(self, slots: Index, steps: Index, sign: int) -> Index:
        last = self._opening_ends[slots]
        turned = (steps + sign * self._opening[slots]) % np.maximum(last, 1)
        return np.where(steps < last, turned, steps)

    def places(self, positions: Index) -> Index:
        slots = self.slots.of(positions)
        return self.slots.starts[slots] + self._turned(slots, positions // self.slots.count, 1)

    def positions(self, places: Index) -> Index:
        """The inverse of `places`."""
        slots = np.searchsorted(self.slots.starts, places, "right") - 1
        steps = self._turned(slots, places - self.slots.starts[slots], -1)
        return steps * self.slots.count + self.slots.turns[slots]

    def chunks_at(self, places: Index) -> Index:
        return np.searchsorted(self.starts, places, "right") - 1

    def rows_of(self, chunk: int, within: Index) -> Index:
        """The input's positions at these places, counted from the chunk's start."""
        first, count = int(self.first_rows[chunk]), int(self.starts[chunk + 1] - self.starts[chunk])
        key = combine(combine(self._key, _ROWS), first)
        return first + permute(within, count, np.array([key], np.uint64))

    def rows(self, positions: Index) -> Index:
        """The input's positions."""
        places, rows = self.places(positions), np.empty_like(positions)
        chunks = self.chunks_at(places)
        askers = np.argsort(chunks)
        for some in np.split(askers, changes(chunks[askers])):
            chunk = chunks[some[0]]
            rows[some] = self.rows_of(chunk, places[some] - self.starts[chunk])
        return rows

    def following(self, positions: Index, limits: Index) -> list[int]:
        """The chunks that these positions' slots go on to before their limits, soonest first."""
        found: list[tuple[int, int]] = []
        limits = np.minimum(limits, self.slots.rows)
        while len(positions):
            places = self.places(positions)
            ends = np.minimum(
                self.starts[self.chunks_at(places) + 1],
                self.slots.starts[self.slots.of(positions) + 1],
            )
            positions = positions + (ends - places) * self.slots.count
            positions, limits = positions[positions < limits], limits[positions < limits]
            chunks = self.chunks_at(self.places(positions))
            found += zip(positions.tolist(), chunks.tolist(), strict=True)
        return [chunk for _, chunk in sorted(found)]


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
    if mapping.makes_epochs and node.seed is not None and len(node.inputs) == 1:
        return "which has already scattered the rows.\n  Keep one of the two."
    if mapping.reorders:
        return "which takes its rows out of order.\n  Sort the indices: subset(np.sort(indices))."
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
