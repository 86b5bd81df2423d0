"""Holds the chunks that one reader is in, fetches the next ones, and lets go of what is used.

It only saves work: whatever it lacks is fetched when it is asked for. It learns from the reads
which slots the reader draws on, so a rank fetches no others.

An epoch is cut into windows, several to the life of a chunk, and a fetched chunk into a piece for
each window. The room that a window leaves goes to the next chunks. Its pieces are joined when it is
reached, so a read costs the same however many chunks are mixed.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline._core.blocks import Block, joined
from feedline._core.node import Node
from feedline._core.parallelism import stop_if_abandoned
from feedline._core.positions import changes, expand_runs, sizes_of
from feedline._core.structure import Index
from feedline._ops.chunking.order import ChunkOrder, SlotPlan
from feedline._runtime.read_ahead import BlockRead
from feedline._runtime.threads import PlainFuture, Workers
from feedline._storage.limits import release_freed_memory

# Small chunks need many requests at once to hide their latency, and large ones need memory.
_MOST_FETCHES, _BYTES_IN_FLIGHT = 64, 128 << 20
_WINDOWS_A_CHUNK, _LEAST_WINDOW_BYTES = 16, 4 << 20
# However late a slot needs its next chunk, so much of the epoch is asked for ahead.
_BYTES_AHEAD = 16 << 20
_BYTES_BETWEEN_TRIMS = 32 << 20
# Blocks are read on several threads, and one may come late. After so many, it is not coming.
_MOST_EARLY_BLOCKS = 64

Blocks = dict[Node, Block]
"""The same rows, from each source that has a part in them."""
Fetch = Callable[[list[Index]], list[Blocks]]
"""Gives the rows for each array of the input's positions. All of them lie in one chunk."""
Time = tuple[int, int]
"""An epoch, and the number of a window in it."""


class Fetchers(Workers):
    """The threads that fetch the chunks of one iteration."""

    role = "fetch"
    holds_elements = False

    def allow_for(self, slot_plan: SlotPlan) -> None:
        # A chunk that is under way is held twice: as it was fetched, and as it is unpacked.
        fitting = min(_BYTES_IN_FLIGHT, slot_plan.buffer_bytes // 2) // slot_plan.chunk_bytes
        self.resize(max(self._count, min(fitting, _MOST_FETCHES)))


class _Piece(NamedTuple):
    """The rows of a chunk from one place on, which are all used within one window."""

    window: int
    place: int
    rows: Index
    blocks: Blocks


class FoundRows(NamedTuple):
    """The `askers` among some positions are the input's `rows`, and rows `chosen` of `blocks`."""

    askers: Index
    rows: Index
    blocks: Blocks
    chosen: Index


class _JoinedPieces:
    """Pieces of one window that come from the same sources."""

    def __init__(self, order: ChunkOrder, pieces: list[_Piece]) -> None:
        rows = [piece.rows for piece in pieces]
        places = expand_runs(np.array([piece.place for piece in pieces]), sizes_of(rows))
        positions = order.positions(places)
        self.rows, self.rising = np.concatenate(rows), np.argsort(positions)
        self.positions = positions[self.rising]
        self.blocks = {s: joined([piece.blocks[s] for piece in pieces]) for s in pieces[0].blocks}

    def find(self, positions: Index, askers: Index) -> tuple[FoundRows, Index]:
        """What it has for these of the positions, and which of them it lacks."""
        wanted = positions[askers]
        nearest = np.minimum(np.searchsorted(self.positions, wanted), len(self.positions) - 1)
        has = self.positions[nearest] == wanted
        chosen = self.rising[nearest[has]]
        return FoundRows(askers[has], self.rows[chosen], self.blocks, chosen), askers[~has]


@dataclass
class _Window:
    """What has been fetched of one window."""

    pieces: dict[tuple[Node, ...], list[_Piece]] = field(default_factory=dict)
    joined: list[_JoinedPieces] = field(default_factory=list)

    def find(self, order: ChunkOrder, positions: Index, askers: Index) -> Iterator[FoundRows]:
        number = 0
        while len(askers):
            if number == len(self.joined):
                self.joined.append(_JoinedPieces(order, self.pieces.popitem()[1]))
            found, askers = self.joined[number].find(positions, askers)
            number += 1
            if len(found.askers):
                yield found


def _pieces(order: ChunkOrder, chunk: int, window_rows: int, fetch: Fetch) -> list[_Piece]:
    stop_if_abandoned()
    places = np.arange(order.starts[chunk], order.starts[chunk + 1])
    windows = order.positions(places) // window_rows
    starts = np.append(0, changes(windows))
    rows = np.split(order.rows_of(chunk, places - places[0]), starts[1:])
    return list(map(_Piece, windows[starts].tolist(), places[starts].tolist(), rows, fetch(rows)))


@dataclass
class HeldRows:
    """What a buffer holds while its reads go forwards."""

    since: Time
    """Earlier windows are gone."""
    reads: list[Time] = field(default_factory=list)
    """Where each read that is in progress starts."""
    jobs: dict[tuple[int, int], PlainFuture[list[_Piece]]] = field(default_factory=dict)
    """By epoch and chunk, until their pieces go to the windows."""
    chunks: dict[tuple[int, int], Time] = field(default_factory=dict)
    """By epoch and chunk, its last window."""
    windows: defaultdict[Time, _Window] = field(default_factory=lambda: defaultdict(_Window))

    def take_in_fetched(self) -> None:
        for (epoch, chunk), job in list(self.jobs.items()):
            if not job.done() or job.exception() is not None:
                continue
            del self.jobs[epoch, chunk]
            self.chunks[epoch, chunk] = epoch, max(piece.window for piece in job.result())
            for piece in job.result():
                if (epoch, piece.window) >= self.since:
                    window = self.windows[epoch, piece.window]
                    window.pieces.setdefault(tuple(piece.blocks), []).append(piece)

    def drop_used(self) -> None:
        if (since := min(self.reads)) > self.since:
            self.since = since
            self.chunks = {chunk: last for chunk, last in self.chunks.items() if last >= since}
            for time in [time for time in self.windows if time < since]:
                del self.windows[time]


class ChunkBuffer:
    """Many threads may read through it at once, at positions that are near each other."""

    def __init__(self, slot_plan: SlotPlan, fetchers: Fetchers, *, looks_ahead: bool) -> None:
        self.slot_plan, self.fetchers, self.looks_ahead = slot_plan, fetchers, looks_ahead
        fetchers.allow_for(slot_plan)
        slots = slot_plan.slots.count
        window_bytes = max(slot_plan.held_bytes // _WINDOWS_A_CHUNK, _LEAST_WINDOW_BYTES)
        self._window_rows = max(window_bytes // slot_plan.row_bytes, slots)
        self._lock = threading.Lock()
        self._held = HeldRows((0, 0))
        self._is_own_turn = np.zeros(slots, bool)
        self._bytes_since_trim = 0
        self._next_block: int | None = None
        self._early_blocks: dict[int, int] = {}

    def has_starved(self) -> bool:
        """It needs no blocks to be read ahead for it."""
        return False

    @contextmanager
    def reading(self, epoch: int, first: int, block: BlockRead | None) -> Iterator[HeldRows]:
        """Around a read from this position on. What no read will need again is let go."""
        start = epoch, first // self._window_rows
        with self._lock:
            if start < self._held.since:
                self._held = HeldRows(start)
            held = self._held
            held.reads.append(start)
            if block is None or self._is_in_turn(block):
                held.drop_used()
        yield held
        # A read that failed stays, for the rows before its error will be asked for again.
        with self._lock:
            held.reads.remove(start)
        if self._bytes_since_trim > _BYTES_BETWEEN_TRIMS:
            self._bytes_since_trim = 0
            release_freed_memory()  # The threads' peaks together would double the buffer.

    def _is_in_turn(self, block: BlockRead) -> bool:
        """Whether all earlier blocks have been begun."""
        early = self._early_blocks
        if self._next_block is None or block.start < self._next_block:
            self._next_block = block.start
        early[block.start] = block.stop
        if len(early) > _MOST_EARLY_BLOCKS:
            self._next_block = min(early)
        while early and (start := min(early)) <= self._next_block:
            self._next_block = max(self._next_block, early.pop(start))
        return not early

    def find(
        self, held: HeldRows, order: ChunkOrder, epoch: int, positions: Index, fetch: Fetch
    ) -> list[FoundRows]:
        """The rows at these positions, once their chunks have come."""
        needed = np.unique(order.chunks_at(order.places(positions))).tolist()
        with self._lock:
            for chunk in needed + self._wanted_next(order, positions):
                if (epoch, chunk) not in held.chunks and (epoch, chunk) not in held.jobs:
                    # In a context of its own, so that it counts against no block's budget.
                    work = partial(Context().run, _pieces, order, chunk, self._window_rows, fetch)
                    held.jobs[epoch, chunk] = self.fetchers.submit(work)
            jobs = [held.jobs[epoch, c] for c in needed if (epoch, c) in held.jobs]
        while jobs:
            jobs[-1].run()  # Unless a thread has begun it.
            jobs.pop().result()
        windows = positions // self._window_rows
        askers = np.argsort(windows, kind="stable")
        with self._lock:
            held.take_in_fetched()
            self._bytes_since_trim += len(positions) * self.slot_plan.row_bytes
            return [
                found
                for some in np.split(askers, changes(windows[askers]))
                for found in held.windows[epoch, windows[some[0]]].find(order, positions, some)
            ]

    def _wanted_next(self, order: ChunkOrder, positions: Index) -> list[int]:
        """The chunks to ask for, after a read of these positions.

        Slots may all finish their chunks at once. So each asks at another point of its chunk, and
        the next chunks come in as fast as the windows go.
        """
        if not self.looks_ahead:
            return []
        slot_plan, count = self.slot_plan, order.slots.count
        latest = np.full(count, -1, np.int64)
        np.maximum.at(latest, positions % count, positions)
        turns = np.flatnonzero(latest >= 0)
        self._is_own_turn[turns] = True
        ahead = slot_plan.chunk_bytes * (turns + 1) / count * (1 - 1 / _WINDOWS_A_CHUNK)
        ahead += min(_BYTES_AHEAD, slot_plan.buffer_bytes) / np.count_nonzero(self._is_own_turn)
        limits = latest[turns] + (ahead / slot_plan.row_bytes + 1).astype(np.int64) * count
        return order.following(latest[turns], limits)
