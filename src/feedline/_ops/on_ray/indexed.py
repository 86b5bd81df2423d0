"""Tasks for an indexed plan.

A `read` only notes which positions one block of the epoch needs. They are sent as the block is
iterated, and those of the following blocks after them. An element that is asked for out of turn
gets a new task, so the guess at what comes next never changes a result.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from feedline._core.blocks import Block
from feedline._core.node import Node, source_of
from feedline._core.positions import Positions, consecutive_runs
from feedline._core.stage import Run
from feedline._core.structure import Index
from feedline._ops.on_ray.flight import Flight, Piece
from feedline._runtime.read_ahead import BlockRead, current_read

# Besides its input, an element that has not been made costs its position, a few times over.
_BYTES_PER_POSITION = 64


def promised(
    step: Node, below: Node | None, at: Positions, run: Run, flight: Callable[[], Flight[Any]]
) -> Block:
    """The elements of `step`. If tasks cannot read their input, it comes from `below`."""
    reading = current_read.get() or BlockRead({}, 0, 1)
    request = _Request(step, below, at, run, reading)
    key = reading.visit(step)
    route = reading.schedulers.get(key) or reading.schedulers.setdefault(key, _Route(flight()))
    route.requests[reading.start] = request
    return _Promised(route, request, np.arange(len(at), dtype=np.int64))


class _Request:
    def __init__(
        self, step: Node, below: Node | None, at: Positions, run: Run, reading: BlockRead
    ) -> None:
        self.step, self.below, self.at, self.run = step, below, at, run
        self.inputs = None if below is None else below.read(at, run)
        self.elements, self.following = reading.stop - reading.start, reading.stop
        self.sent = 0

    def inputs_of(self, start: int, stop: int) -> Block | None:
        if self.below is None or self.inputs is None:
            return None
        if start < self.sent:  # A block is iterated at most once.
            return self.below.read(self.at.pick(slice(start, stop)), self.run)
        self.sent = stop
        return self.inputs.slice(start, stop)


class _Stretch(Piece):
    def __init__(self, request: _Request, start: int, stop: int) -> None:
        at, step = request.at.pick(slice(start, stop)), request.step
        super().__init__(
            at, request.inputs_of(start, stop), lambda i: source_of(step, at.pick([i]))
        )
        self.request, self.start = request, start

    def holds(self, request: _Request, row: int) -> bool:
        return request is self.request and self.used <= row - self.start < self.count


class _Route:
    """The way through the requests of one reading."""

    def __init__(self, flight: Flight[_Stretch]) -> None:
        self.requests: WeakValueDictionary[int, _Request] = WeakValueDictionary()
        self._flight = flight
        self._unsent: tuple[_Request, int]
        self._lock = threading.RLock()

    def has_starved(self) -> bool:
        starved, self._flight.starved = self._flight.starved, False
        return starved

    def elements(self, request: _Request, start: int, stop: int) -> Block:
        """From `start`, as many as one task has made, and none past `stop`."""
        with self._lock:
            flight = self._flight
            while flight.pieces and not flight.pieces[0].holds(request, start):
                flight.pop()
            if not flight.pieces:
                self._unsent = request, start
            flight.wanted_rows = 2 * len(request.at) // request.elements
            piece = flight.finished(self._next_stretch)
            assert piece is not None
            return piece.hand_over(start - piece.start, min(stop - piece.start, piece.count))

    def _next_stretch(self, rows: int) -> _Stretch | None:
        request: _Request | None
        request, start = self._unsent
        while request is not None and start == len(request.at):
            request, start = self.requests.get(request.following), 0
        if request is None:
            return None
        left, later = len(request.at) - start, request
        while (following := self.requests.get(later.following)) is not None:
            left, later = left + len(following.at), following
        stop = min(start + self._flight.tapered(rows, left), len(request.at))
        stretch = _Stretch(request, start, stop)
        self._unsent = request, stop
        return stretch


@dataclass(slots=True)
class _Promised(Block):
    route: _Route
    request: _Request
    rows: Index

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        for start, stop in consecutive_runs(self.rows):
            while start < stop:
                block = self.route.elements(self.request, start, stop)
                start += len(block)
                yield from block

    def take(self, rows: Index) -> Block:
        return replace(self, rows=self.rows[rows])

    def slice(self, start: int, stop: int) -> Block:
        return _Promised(self.route, self.request, self.rows[start:stop])

    def nbytes(self) -> int:
        inputs = self.request.inputs
        held = 0 if inputs is None else inputs.nbytes() // max(1, len(inputs))
        return len(self.rows) * (held + _BYTES_PER_POSITION)
