"""Parallel calls in an indexed plan.

Each `read` of the step leaves a job, which is all the input that one block of the epoch needs.
Whatever later steps do with the lazy block, they use its rows in rising order, and then those of
the next block. A lane works ahead along that path. It is only a guess at what will be wanted: a
row that is asked for out of turn is read and computed anew.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from feedline._core.blocks import Block
from feedline._core.positions import consecutive_runs
from feedline._core.stage import Run
from feedline._core.structure import Index
from feedline._core.user_code import Calls
from feedline._runtime.executors.crew import Crew, crew_of
from feedline._runtime.executors.task import Task
from feedline._runtime.executors.tuner import Tuner
from feedline._runtime.executors.window import Window
from feedline._runtime.read_ahead import BlockRead, current_read
from feedline._runtime.run import iteration_of


def worked_ahead(
    run: Run,
    tuner: Tuner,
    step: str,
    read: Callable[[slice], Block],
    calls: Calls | None,
    most_rows: int | None = None,
) -> Block:
    """`calls` on the rows that `read` gives, made by the step's workers.

    Without `calls`, the workers compute those rows themselves.
    """
    inputs, iteration = read(slice(None)), iteration_of(run)
    if iteration.only_looks or (calls is None and inputs.is_computed):
        return inputs if calls is None else calls.on(inputs)
    crew = crew_of(iteration.resources, tuner, step)
    reading = current_read.get() or BlockRead({}, 0, 1)
    lanes, key = reading.schedulers, reading.visit(tuner)
    lane = lanes.get(key) or lanes.setdefault(key, _Lane(crew, most_rows))
    job = lane.jobs[reading.start] = _Job(inputs, read, calls, reading.start, reading.stop)
    return _Awaited(lane, job, range(len(inputs)))


@dataclass(eq=False)
class _Job:
    block: Block
    read: Callable[[slice], Block]
    calls: Calls | None
    first_element: int
    next_element: int
    used: int = 0

    def inputs(self, start: int, stop: int) -> Block:
        if start < self.used:  # The function may have changed these rows in place.
            return self.read(slice(start, stop))
        self.used = stop
        return self.block.slice(start, stop)

    def inline(self, start: int, stop: int) -> Iterator[Any]:
        assert self.calls is not None
        return self.calls.results(self.inputs(start, stop), range(start, stop))


class _JobTask(Task):
    def __init__(self, job: _Job, start: int, stop: int) -> None:
        super().__init__(job.inputs(start, stop), job.calls, start)
        self.job, self.given = job, start


class _Lane:
    def __init__(self, crew: Crew, most_rows: int | None) -> None:
        self.crew = crew
        self.jobs: WeakValueDictionary[int, _Job] = WeakValueDictionary()
        self._window: Window[_JobTask] = Window(crew, most_rows)
        self._next: tuple[_Job, int]
        self._lock = threading.RLock()
        self._starved = False

    def has_starved(self) -> bool:
        """Whether it has had room for more than had been read, since this was last asked."""
        starved, self._starved = self._starved, False
        return starved

    def results(self, job: _Job, start: int, stop: int) -> tuple[int, Iterable[Any]]:
        """The results from `start` up to a row that is not past `stop`, and that row."""
        with self._lock:
            window, tasks = self._window, self._window.tasks
            while tasks and not (tasks[0].job is job and tasks[0].given <= start < tasks[0].stop):
                window.drop_first()
            if not tasks:
                if self.crew.inline and job.calls is not None:
                    if rows := min(stop - start, self.crew.untimed_rows):
                        return start + rows, job.inline(start, start + rows)
                    stop = min(stop, start + self.crew.tuner.rows_to_time)
                    return stop, self.crew.timed(job.calls, job.inputs(start, stop), start)
                self._next = job, start
            window.wanted_rows = 2 * len(job.block) // (job.next_element - job.first_element)
            while (task := window.first(self._next_task)) is not None and task.ready <= start:
                window.resume_first()
            assert task is not None
            self._starved |= window.starved
            task.given = min(stop, task.ready)
            return task.given, task.hand_over(start, task.given)

    def _next_task(self, rows: int) -> _JobTask | None:
        job, start = self._next
        while start == len(job.block):
            if (following := self.jobs.get(job.next_element)) is None:
                return None
            job, start = following, 0
        if job.next_element not in self.jobs:
            rows = self._window.tapered(rows, len(job.block) - start)
        stop = min(start + rows, len(job.block))
        task = _JobTask(job, start, stop)
        self._next = job, stop
        return task


@dataclass(slots=True)
class _Awaited(Block):
    lane: _Lane
    job: _Job
    rows: range | Index

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        rows = self.rows
        if type(rows) is range and len(rows) <= self.lane.crew.untimed_rows:
            return self.job.inline(rows.start, rows.stop)
        return chain.from_iterable(self._pieces())

    def _pieces(self) -> Iterator[Iterable[Any]]:
        for start, stop in consecutive_runs(self.rows):
            while start < stop:
                start, results = self.lane.results(self.job, start, stop)
                yield results

    def take(self, rows: Index) -> Block:
        ours = self.rows
        chosen = rows + ours.start if isinstance(ours, range) else ours[rows]
        return _Awaited(self.lane, self.job, chosen)

    def slice(self, start: int, stop: int) -> Block:
        return _Awaited(self.lane, self.job, self.rows[start:stop])

    def nbytes(self) -> int:
        return self.job.block.nbytes() * len(self.rows) // max(1, len(self.job.block))
