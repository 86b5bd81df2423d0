"""Parallel calls on a stream."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import joined
from feedline._core.node import Unary
from feedline._core.positions import Positions
from feedline._core.stage import Chunk, Run, Stage, State, resumed
from feedline._core.structure import Index
from feedline._core.user_code import Calls
from feedline._runtime.background import Fetched, Lookahead
from feedline._runtime.executors.crew import crew_of
from feedline._runtime.executors.task import Task
from feedline._runtime.executors.tuner import Tuner
from feedline._runtime.executors.window import FEEDING_SECONDS, Window
from feedline._runtime.run import iteration_of


class _StreamTask(Task):
    def __init__(self, chunks: list[Chunk], origins: Index, calls: Calls) -> None:
        super().__init__(joined([chunk.block for chunk in chunks]), calls, 0)
        self.origins, self.given = origins, 0


class _InputRead(NamedTuple):
    """One read of the input, whose elements have gone into a task."""

    stop: int
    """Where they end in that task."""
    pass_id: int
    held: Fetched


class ParallelStage(Stage):
    """Its state is that of the same step without workers."""

    def __init__(
        self,
        node: Unary,
        tuner: Tuner,
        bind: Callable[[Positions, Locate], Calls],
        run: Run,
        epoch: int,
        state: State,
    ) -> None:
        self.counts, self.bind, self.run, self.epoch = node.decides_order, bind, run, epoch
        self.position, inner = resumed(state, 0, None) if self.counts else (0, state)
        self.fetched = self.position
        self.source = Lookahead(run, node.input, epoch, inner)
        self.crew = crew_of(iteration_of(run).resources, tuner, node.label)
        self.window: Window[_StreamTask] = Window(self.crew)
        self.reads: deque[_InputRead] = deque()
        self.last: Fetched | None = None
        self.group, self.first = 1, self.position

    def expect_groups_of(self, size: int) -> None:
        """The input has no state inside a read, so a read must end wherever a group does."""
        self.group = size
        self.source.expect_groups_of(size)

    def read(self, count: int) -> Chunk | None:
        window = self.window
        if window.tasks and window.tasks[0].given == len(window.tasks[0]):
            window.drop_first()
        if self.crew.inline and not window.tasks and self.last is None:
            return self._read_inline(count)
        window.wanted_rows = max(window.wanted_rows, 2 * count)
        while (task := window.first(self._next_task)) is not None and task.ready == task.given:
            window.resume_first()
        if task is None:
            assert self.last is not None
            self.source.deliver(self.last)
            return None
        start = stop = task.given
        most, pass_id = min(start + count, task.ready), self.reads[0].pass_id
        while stop < most and self.reads[0].pass_id == pass_id:
            stop = min(self.reads[0].stop, most)
            if stop == self.reads[0].stop:
                self.source.deliver(self.reads.popleft().held)
        task.given = stop
        self.position += stop - start
        return Chunk(task.hand_over(start, stop), task.origins[start:stop], pass_id)

    def _read_inline(self, count: int) -> Chunk | None:
        untimed = self.crew.untimed_rows
        held = self.source.fetch(min(count, untimed or self.crew.tuner.rows_to_time))
        self.source.deliver(held)
        if (chunk := held.chunk) is None:
            return None
        self.position += len(chunk)
        calls, block = self._bound(chunk.origins), chunk.block
        return chunk.holding(calls.on(block) if untimed else self.crew.timed(calls, block, 0))

    def _next_task(self, rows: int) -> _StreamTask | None:
        chunks: list[Chunk] = []
        size, deadline = 0, perf_counter() + FEEDING_SECONDS
        # A slow input must not keep the workers waiting until a whole task is there.
        while size < rows and self.last is None and not (size and perf_counter() > deadline):
            left_in_group = self.group - (self.fetched + size - self.first) % self.group
            held = self.source.fetch(min(rows - size, left_in_group))
            if (chunk := held.chunk) is None:
                self.last = held
            else:
                chunks.append(chunk)
                size, held.chunk = size + len(chunk), None
                self.reads.append(_InputRead(size, chunk.pass_id, held))
        if not chunks:
            return None
        origins = np.concatenate([chunk.origins for chunk in chunks])
        return _StreamTask(chunks, origins, self._bound(origins))

    def _bound(self, origins: Index) -> Calls:
        at = Positions.between(self.fetched, self.fetched + len(origins), self.epoch)
        self.fetched += len(origins)
        run = self.run
        return self.bind(at, lambda i: run.source_of(origins[i]))

    def state(self) -> State:
        return (self.position, self.source.state) if self.counts else self.source.state

    def close(self) -> None:
        self.source.close()
