"""Parallel calls on a stream."""

from collections import deque
from collections.abc import Callable

import numpy as np

from feedline._core.blocks import Mapped, joined
from feedline._core.node import Unary
from feedline._core.positions import Positions
from feedline._core.rowwise import Locate
from feedline._core.stage import Chunk, Run, Stage, State, resumed
from feedline._core.structure import Index
from feedline._core.user_code import Calls
from feedline._runtime.lookahead import Held, Lookahead
from feedline._runtime.parallel.crew import crew_of
from feedline._runtime.parallel.task import Task
from feedline._runtime.parallel.tuner import Tuner
from feedline._runtime.parallel.window import Window
from feedline._runtime.run import iteration_of


class _StreamTask(Task):
    def __init__(self, chunks: list[Chunk], origins: Index, calls: Calls) -> None:
        super().__init__(joined([chunk.block for chunk in chunks]), calls, 0)
        self.origins, self.given = origins, 0
        self.passes = [chunk.pass_id for chunk in chunks]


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
        self.crew = crew_of(iteration_of(run).team, tuner, node.label)
        self.window: Window[_StreamTask] = Window(self.crew)
        self.held: deque[Held] = deque()
        self.last: Held | None = None

    def read(self, count: int) -> Chunk | None:
        window = self.window
        if window.tasks and window.tasks[0].given == len(window.tasks[0]):
            window.drop_first()
        if self.crew.inline and not window.tasks and self.last is None:
            return self._read_inline(count)
        window.wanted_rows = max(window.wanted_rows, 2 * count)
        task = window.first(self._next_task)
        if task is None:
            assert self.last is not None
            self.source.deliver(self.last)
            return None
        start = stop = task.given
        while stop < min(start + count, len(task)) and task.passes[stop] == task.passes[start]:
            self.source.deliver(self.held.popleft())
            stop += 1
        task.given = stop
        self.position += stop - start
        return Chunk(task.hand_over(start, stop), task.origins[start:stop], task.passes[start])

    def _read_inline(self, count: int) -> Chunk | None:
        crew = self.crew
        held = self.source.fetch(min(count, crew.inline_rows))
        self.source.deliver(held)
        if (chunk := held.chunk) is None:
            return None
        self.position += len(chunk)
        call = crew.inline_call(self._bound(chunk.origins), 0, len(chunk))
        return chunk.holding(Mapped(chunk.block, call, range(len(chunk))))

    def _next_task(self, rows: int) -> _StreamTask | None:
        chunks: list[Chunk] = []
        while len(chunks) < rows and self.last is None:
            held = self.source.fetch()
            if held.chunk is None:
                self.last = held
            else:
                chunks.append(held.chunk)
                held.chunk = None
                self.held.append(held)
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
