"""Hands a step's rows to an executor ahead of the caller, and gives the results back in order.

In an indexed plan, each `read` of the step leaves a job, which is all the input that one block of
the epoch needs. Whatever later steps do with the lazy block, they use its rows in rising order, and
then those of the next block. Tasks are made along that path. It is only a guess at what will be
wanted: a row that is asked for out of turn is read and computed anew.

A stream is read ahead on the caller's thread, and its elements are cut into tasks.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Lazy
from feedline._core.node import Unary
from feedline._core.positions import Positions, consecutive_runs
from feedline._core.stage import Chunk, Run, Stage, State, joined_chunks, resumed
from feedline._core.structure import Index
from feedline._core.user_code import Calls
from feedline._runtime.background import Fetched, Lookahead
from feedline._runtime.executors.base import FEEDING_SECONDS, Executor, Task, Window
from feedline._runtime.executors.local import LocalExecutor
from feedline._runtime.executors.tuner import Tuner
from feedline._runtime.read_ahead import BlockRead, current_read
from feedline._runtime.run import iteration_of

W = TypeVar("W")


def worked_ahead(
    run: Run,
    tuner: Tuner,
    step: str,
    read: Callable[[slice], Block],
    calls: Calls | None,
    most_rows: int | None = None,
) -> Block:
    """`calls` on the rows that `read` gives, made by the step's workers on this machine.

    Without `calls`, the workers compute those rows themselves.
    """
    inputs = read(slice(None))
    if iteration_of(run).only_looks or (calls is None and inputs.is_computed):
        return inputs if calls is None else calls.on(inputs)
    return scheduled(_local_executor(run, tuner, step), calls, inputs, read, most_rows)


def parallel_stage(
    node: Unary,
    tuner: Tuner,
    bind: Callable[[Positions, Locate], Calls],
    run: Run,
    epoch: int,
    state: State,
) -> Stage:
    """The stream of `node`, whose calls are made by its workers on this machine."""
    return ScheduledStage([node], _local_executor(run, tuner, node.label), bind, run, epoch, state)


def _local_executor(run: Run, tuner: Tuner, step: str) -> LocalExecutor:
    resources = iteration_of(run).resources
    return resources.one_for(tuner, lambda: LocalExecutor(resources, tuner, step))


def scheduled(
    executor: Executor[W, Any],
    work: W,
    inputs: Block,
    read: Callable[[slice], Block],
    most_rows: int | None = None,
) -> Block:
    """The results of `work` on `inputs`, as a lazy block. `read` gives any of the inputs again."""
    current = current_read.get() or BlockRead({}, 0, 1)
    known, key = current.schedulers, current.visit(executor)
    scheduler = known.get(key) or known.setdefault(key, _BlockScheduler(executor, most_rows))
    job = scheduler.jobs[current.start] = _Job(work, inputs, read, current.start, current.stop)
    row_bytes = inputs.nbytes() // max(1, len(inputs))
    return Lazy(None, range(len(inputs)), partial(scheduler.elements, job), row_bytes)


@dataclass(eq=False)
class _Job:
    """A step's work for the elements of the epoch from `first_element` up to `next_element`."""

    work: Any
    block: Block
    read: Callable[[slice], Block]
    first_element: int
    next_element: int
    used: int = 0

    def inputs(self, start: int, stop: int) -> Block:
        if start < self.used:  # The function may have changed these rows in place.
            return self.read(slice(start, stop))
        self.used = stop
        return self.block.slice(start, stop)

    def inline(self, start: int, stop: int) -> Iterator[Any]:
        calls: Calls = self.work
        return calls.results(self.inputs(start, stop), range(start, stop))


class _BlockScheduler:
    """Cuts one step's jobs into tasks, during one pass over an indexed plan."""

    def __init__(self, executor: Executor[Any, Any], most_rows: int | None) -> None:
        self.jobs: WeakValueDictionary[int, _Job] = WeakValueDictionary()
        self._executor, self._window = executor, Window(executor, most_rows)
        self._local = executor if isinstance(executor, LocalExecutor) else None
        self._next: tuple[_Job, int]
        self._lock = threading.RLock()
        self._starved = False

    def has_starved(self) -> bool:
        """Whether it has had room for more than had been read, since this was last asked."""
        starved, self._starved = self._starved, False
        return starved

    def elements(self, job: _Job, _: None, rows: Sequence[int]) -> Iterator[Any]:
        if type(rows) is range and self._local and 0 < len(rows) <= self._local.untimed_rows:
            return job.inline(rows.start, rows.stop)
        return chain.from_iterable(self._pieces(job, rows))

    def _pieces(self, job: _Job, rows: Any) -> Iterator[Iterable[Any]]:
        for start, stop in consecutive_runs(rows):
            while start < stop:
                start, results = self._results(job, start, stop)
                yield results

    def _results(self, job: _Job, start: int, stop: int) -> tuple[int, Iterable[Any]]:
        """A row that is not past `stop`, and the results from `start` up to that row."""
        with self._lock:
            window, tasks, local = self._window, self._window.tasks, self._local
            while tasks and not (
                tasks[0].context is job and tasks[0].given <= start < tasks[0].stop
            ):
                window.drop_first()
            if not tasks:
                if local and local.inline:
                    if rows := min(stop - start, local.untimed_rows):
                        return start + rows, job.inline(start, start + rows)
                    stop = min(stop, start + local.tuner.rows_to_time)
                    return stop, local.timed(job.work, job.inputs(start, stop), start)
                self._next = job, start
            window.wanted_rows = 2 * len(job.block) // (job.next_element - job.first_element)
            task = window.first(self._next_task, start)
            assert task is not None
            self._starved |= window.starved
            task.given = min(stop, task.ready)
            return task.given, task.hand_over(start, task.given)

    def _next_task(self, rows: int) -> Task | None:
        job, start = self._next
        while start == len(job.block):
            if (following := self.jobs.get(job.next_element)) is None:
                return None
            job, start = following, 0
        rows = self._executor.tapered(rows, self._rows_left(job, start))
        stop = min(start + rows, len(job.block))
        task: Task = self._executor.task(job.work, job.inputs(start, stop), start)
        task.context, self._next = job, (job, stop)
        return task

    def _rows_left(self, job: _Job | None, start: int) -> Iterator[int]:
        while job is not None:
            yield len(job.block) - start
            job, start = self.jobs.get(job.next_element), 0


class _InputRead(NamedTuple):
    """One read of a stream, whose elements have gone into a task."""

    stop: int
    """Where they end in that task."""
    pass_id: int
    held: Fetched


class ScheduledStage(Stage):
    """A stream after row-by-row `steps` that run as tasks. Its state is as without workers.

    `bind` gives the executor's work for some of the stream's positions.
    """

    def __init__(
        self,
        steps: Sequence[Unary],
        executor: Executor[W, Any],
        bind: Callable[[Positions, Locate], W],
        run: Run,
        epoch: int,
        state: State,
    ) -> None:
        self.bind, self.run, self.epoch = bind, run, epoch
        # Each step that uses positions saves the same count, around the state of its input.
        self.counters, self.position = sum(step.decides_order for step in steps), 0
        for _ in range(self.counters):
            self.position, state = resumed(state, 0, None)
        self.first = self.fetched = self.position
        self.source = Lookahead(run, steps[0].input, epoch, state)
        self.window = Window(executor)
        self.local = executor if isinstance(executor, LocalExecutor) else None
        self.reads: deque[_InputRead] = deque()
        self.last: Fetched | None = None
        self.group = 1

    def expect_groups_of(self, size: int) -> None:
        """The input has no state inside a read, so a read must end wherever a group does."""
        self.group = size
        self.source.expect_groups_of(size)

    def read(self, count: int) -> Chunk | None:
        window, tasks = self.window, self.window.tasks
        if tasks and tasks[0].given == tasks[0].stop:
            window.drop_first()
        if self.local and self.local.inline and not tasks and self.last is None:
            return self._read_inline(self.local, count)
        window.wanted_rows = max(window.wanted_rows, 2 * count)
        start = stop = tasks[0].given if tasks else 0
        if (task := window.first(self._next_task, start)) is None:
            assert self.last is not None
            self.source.deliver(self.last)
            return None
        most, pass_id = min(start + count, task.ready), self.reads[0].pass_id
        while stop < most and self.reads[0].pass_id == pass_id:
            stop = min(self.reads[0].stop, most)
            if stop == self.reads[0].stop:
                self.source.deliver(self.reads.popleft().held)
        task.given = stop
        self.position += stop - start
        return Chunk(task.hand_over(start, stop), task.context[start:stop], pass_id)

    def _read_inline(self, local: LocalExecutor, count: int) -> Chunk | None:
        untimed = local.untimed_rows
        held = self.source.fetch(min(count, untimed or local.tuner.rows_to_time))
        self.source.deliver(held)
        if (chunk := held.chunk) is None:
            return None
        self.position += len(chunk)
        calls, block = self._bound(chunk.origins), chunk.block
        return chunk.holding(calls.on(block) if untimed else local.timed(calls, block, 0))

    def _next_task(self, rows: int) -> Task | None:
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
        whole = joined_chunks(chunks)
        task: Task = self.window.executor.task(self._bound(whole.origins), whole.block, 0)
        task.context = whole.origins
        return task

    def _bound(self, origins: Index) -> Any:
        at = Positions.between(self.fetched, self.fetched + len(origins), self.epoch)
        self.fetched += len(origins)
        run = self.run
        return self.bind(at, lambda i: run.source_of(origins[i]))

    def state(self) -> State:
        state = self.source.state
        for _ in range(self.counters):
            state = (self.position, state)
        return state

    def close(self) -> None:
        self.source.close()
