"""The order of `shuffle_chunks`, a stored format: see docs/formats.md.

The chunks are put in a random order, each with its rows permuted. That makes one long line of rows,
in which a row has a *place*. The line is cut into equal stretches, one for each *slot*. Positions
go to the slots in turn, so an epoch draws on one chunk of each slot at any time.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.positions import changes, offsets_of
from feedline._core.structure import Index
from feedline._kernels.hashing import combine, permute

_SHIFT, _STRATA, _CHUNKS, _ROWS = range(4)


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
