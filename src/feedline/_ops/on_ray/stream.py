"""Tasks for row-by-row steps on a stream. The driver reads it, and sends the elements."""

from collections import deque
from dataclasses import replace
from time import perf_counter
from typing import Any

from feedline._core.bases import RowByRow
from feedline._core.positions import Positions
from feedline._core.stage import Chunk, Run, Stage, State, joined_chunks, resumed
from feedline._ops.on_ray.flight import TASK_SECONDS, Flight, Piece
from feedline._runtime.background import Fetched, Lookahead


class _Sent(Piece):
    def __init__(self, chunk: Chunk, first: int, epoch: int, run: Run) -> None:
        self.origins = origins = chunk.origins
        at = Positions.between(first, first + len(chunk), epoch)
        super().__init__(at, chunk.block, lambda i: run.source_of(origins[i]))


class SentStage(Stage):
    """Its state is that of the same steps on the driver."""

    def __init__(
        self, steps: list[RowByRow], flight: Flight[Any], run: Run, epoch: int, state: State
    ) -> None:
        self.run, self.epoch = run, epoch
        self.flight: Flight[_Sent] = flight
        # Each step that uses positions saves the same count, around the state of its input.
        self.counters, self.position = sum(step.decides_order for step in steps), 0
        for _ in range(self.counters):
            self.position, state = resumed(state, 0, None)
        self.source = Lookahead(run, steps[0].input, epoch, state)
        self.began = self.sent = self.position
        self.ahead: deque[tuple[int, int, Fetched]] = deque()
        """For each read of the input: the position after it, its pass, and its state."""
        self.end: Fetched | None = None
        self.group = 1

    def expect_groups_of(self, size: int) -> None:
        self.group = size

    def read(self, count: int) -> Chunk | None:
        flight, ahead = self.flight, self.ahead
        if flight.pieces and flight.pieces[0].used == flight.pieces[0].count:
            flight.pop()
        flight.wanted_rows = max(flight.wanted_rows, 2 * count)
        if (piece := flight.finished(self._next_piece)) is None:
            assert self.end is not None
            self.source.deliver(self.end)
            return None
        before, pass_id = self.position, ahead[0][1]
        limit = before + min(count, piece.count - piece.used)
        while self.position < limit and ahead[0][1] == pass_id:
            self.position = min(limit, ahead[0][0])
            if self.position == ahead[0][0]:
                self.source.deliver(ahead.popleft()[2])
        rows = slice(piece.used, piece.used + self.position - before)
        return Chunk(piece.hand_over(rows.start, rows.stop), piece.origins[rows], pass_id)

    def _next_piece(self, rows: int) -> _Sent | None:
        first, chunks, deadline = self.sent, [], perf_counter() + TASK_SECONDS
        while self.end is None:
            # The input has no state inside a read, so none runs past the end of a group.
            to_group = self.group - (self.sent - self.began) % self.group
            held = self.source.fetch(min(first + rows - self.sent, to_group))
            if held.chunk is None:
                self.end = held
                break
            chunks.append(held.chunk)
            self.sent += len(held.chunk)
            self.ahead.append((self.sent, held.chunk.pass_id, replace(held, chunk=None)))
            if self.sent == first + rows or perf_counter() > deadline:
                break
        return _Sent(joined_chunks(chunks), first, self.epoch, self.run) if chunks else None

    def state(self) -> State:
        state = self.source.state
        for _ in range(self.counters):
            state = (self.position, state)
        return state

    def close(self) -> None:
        self.source.close()
