"""The tasks that are in flight for one reader: how many, how large, and in what order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVar

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Columns, Items
from feedline._core.positions import Positions
from feedline._ops.on_ray.dispatch import Dispatcher, Order
from feedline._runtime.executors.task import Failure, block_of, outcomes
from feedline._runtime.threads import SharedResources

# A task costs some milliseconds of its own. The first are short, so that results come soon.
TASK_SECONDS, _LONG_TASK_SECONDS = 0.05, 0.5
# The driver must keep up with all workers, so a large cluster gets longer tasks still.
_SECONDS_PER_SLOT = 0.01
_TASK_BYTES, _TASK_ROWS = 8 << 20, 1 << 16
_FIRST_TASKS = 8


class Piece:
    """Consecutive elements. Those whose input has failed on the driver are not sent."""

    def __init__(self, at: Positions, given: Block | None, locate: Locate) -> None:
        self.count, self.used = len(at), 0
        self.made: Columns | Items | None = None
        self._inputs: list[object] | None = None
        if given is not None and not isinstance(given, Columns):
            given = Items(outcomes(given, Exception))
        self.order = Order(at, given, locate)
        if isinstance(given, Items) and Failure in map(type, given.items):
            sound = np.flatnonzero([type(item) is not Failure for item in given.items])
            self._inputs = given.items
            self.order = Order(at.pick(sound), given.take(sound), lambda i: locate(int(sound[i])))

    def receive(self, made: Columns | Items) -> None:
        if self._inputs is not None:
            results = iter(made)
            made = Items([x if type(x) is Failure else next(results) for x in self._inputs])
        self.made, self._inputs, self.order.given = made, None, None

    def hand_over(self, start: int, stop: int) -> Block:
        assert self.made is not None
        self.used = stop
        part = self.made.slice(start, stop)
        return block_of(part.items) if isinstance(part, Items) else part


P = TypeVar("P", bound=Piece)


class Flight(Generic[P]):
    """It moves on only when its reader visits, so steps on the driver stay on that thread."""

    def __init__(self, dispatcher: Dispatcher, resources: SharedResources) -> None:
        self.dispatcher, self._budget = dispatcher, resources.bytes_each
        self.pieces: deque[P] = deque()
        self.wanted_rows = 0
        """What the reader takes between two visits, twice over."""
        self.starved = False
        self._rows = self._rows_sent = 0

    def pop(self) -> None:
        piece = self.pieces.popleft()
        self._rows -= piece.count
        self.dispatcher.forget(piece.order)

    def finished(self, make: Callable[[int], P | None]) -> P | None:
        """The oldest piece, with its elements. `make(rows)` gives the next one, if there is one."""
        if self.pieces and self.pieces[0].made is not None:
            return self.pieces[0]
        dispatcher = self.dispatcher
        dispatcher.prepare()
        self._top_up(make)
        if not self.pieces:
            return None
        piece = self.pieces[0]
        if not len(piece.order.at):
            piece.receive(Items([]))
            return piece
        # The next block's positions may be only a moment away.
        for _ in range(10):
            if not self.starved or dispatcher.is_done(piece.order, 0.005):
                break
            self._top_up(make)
        piece.receive(dispatcher.result(piece.order))
        self._top_up(make)
        return piece

    def _top_up(self, make: Callable[[int], P | None]) -> None:
        patience, self.starved = perf_counter() + TASK_SECONDS, False
        while not self.starved and (rows := self._next_size()):
            piece = make(rows)
            self.starved = piece is None
            if piece is not None:
                self._rows += piece.count
                self._rows_sent += piece.count
                self.pieces.append(piece)
                if len(piece.order.at):
                    self.dispatcher.submit(piece.order)
                if perf_counter() > patience and self._has_result():
                    return  # With a slow input, a result must not wait for all to be sent.

    def _has_result(self) -> bool:
        order = self.pieces[0].order
        return order.reference is None or self.dispatcher.is_done(order)

    def _rows_in(self, seconds: float) -> float:
        return seconds / max(self.dispatcher.memory.row_seconds, 1e-9)

    def tapered(self, rows: int, left: int) -> int:
        """Tasks get shorter as only `left` rows remain, so that all workers end together."""
        share = left / (2 * self.dispatcher.side_by_side)
        return max(1, int(min(rows, max(share, self._rows_in(TASK_SECONDS)))))

    def _next_size(self) -> int:
        """The rows of the next task, or 0 if enough is in flight."""
        memory, most = self.dispatcher.memory, self.dispatcher.target.max_tasks
        slots = self.dispatcher.side_by_side
        count = len(self.pieces) - bool(self.pieces and self.pieces[0].made is not None)
        if most is not None and count >= most:
            return 0
        if not memory.largest_task:  # Nothing is known of a result's size yet.
            return int(count < min(slots, _FIRST_TASKS))
        enough, budget = 3 * slots, self._budget()
        if count >= enough and (self._rows >= self.wanted_rows or count >= 64 * slots):
            return 0
        longest = self._rows_in(max(_LONG_TASK_SECONDS, slots * _SECONDS_PER_SLOT))
        by_time = min(max(self._rows_in(TASK_SECONDS), self._rows_sent / slots / 2), longest)
        by_size = min(_TASK_BYTES, budget / enough) / memory.row_bytes
        rows = max(1, int(min(by_time, by_size, 8 * memory.largest_task, _TASK_ROWS)))
        return 0 if count and (self._rows + rows) * memory.row_bytes > budget else rows
