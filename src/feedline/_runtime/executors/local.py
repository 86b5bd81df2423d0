"""Runs a step's calls on this machine: on the calling thread, on threads or in processes."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any

from feedline._core.blocks import Block, Items, Lazy
from feedline._core.parallelism import Abandoned
from feedline._core.user_code import Calls
from feedline._runtime.executors import base
from feedline._runtime.executors.base import Executor, Failure, Task, Window, outcomes, raising
from feedline._runtime.executors.tuner import INLINE, PROCESSES, CallStats, Tuner
from feedline._runtime.limits import usable_cores
from feedline._runtime.threads import PlainFuture, SharedResources, ThreadGroup, Workers
from feedline.errors import FeedlineError

if TYPE_CHECKING:
    from feedline._runtime.executors.processes import ProcessRunner

_TASK_BYTES, _TASK_ROWS = 4 << 20, 1024
_MOST_TAPER = 6
_UNTIMED_ROWS = 512


class LocalTask(Task):
    """`calls` on `inputs`, whose first element is number `start` of the calls' block.

    Without `calls`, the work is to compute the inputs themselves.
    """

    def __init__(self, calls: Calls | None, inputs: Block, start: int) -> None:
        # An earlier function stays on this thread, and its errors wait for their turn.
        super().__init__(inputs if calls is None else outcomes(inputs), start)
        self.calls = calls
        self.input_bytes = 0 if calls is None else self.inputs.nbytes()
        self.seconds = self.cpu_seconds = 0.0
        self.setting: Any = None
        """The tuner's choice under which it ran."""
        self.last_start = start
        """The row from which it last ran."""
        self.paused_here: Iterator[list[Any]] | None = None
        self.future: PlainFuture[None] | None = None

    def run_here(self) -> None:
        began, cpu, groups = perf_counter(), thread_time(), self.paused_here
        if groups is None:
            work = self.inputs_left
            if self.calls is not None:
                work = self.calls.on(raising(work), self.ready)
            groups = base.in_groups(work)
        self.results += base.until_heavy(groups, self.stop - self.ready)
        self.paused_here = groups if self.ready < self.stop else None
        self.seconds, self.cpu_seconds = perf_counter() - began, thread_time() - cpu

    def fail(self, error: BaseException) -> None:
        self.results += [Failure(error)] * (self.stop - self.ready)


class LocalExecutor(Executor[Calls | None, LocalTask]):
    """Runs a step's tasks on the workers that its tuner has chosen, and tells it their cost."""

    def __init__(self, resources: SharedResources, tuner: Tuner, step: str) -> None:
        super().__init__(resources)
        self.tuner, self.step = tuner, step
        self._workers, self._loads = _StepWorkers(tuner, step), resources.loads
        self._last_collected = 0.0
        resources.add(self._workers)
        weakref.finalize(self, _close, self._workers, self._loads, id(self)).atexit = False

    @property
    def threads(self) -> int:
        """A process has two, so that its next task is on the way while it works."""
        kind, workers = self.tuner.setting
        return 2 * workers if kind == PROCESSES else workers

    def prepare(self) -> None:
        self._workers.refuse_if_inherited(self.step)

    def task(self, work: Calls | None, inputs: Block, start: int) -> LocalTask:
        return LocalTask(work, inputs, start)

    def submit(self, task: LocalTask) -> None:
        self._last_collected = self._last_collected or perf_counter()
        task.setting, task.done, task.last_start = self.tuner.setting, False, task.ready
        workers = self._workers
        workers.resize(self.threads)
        task.future = workers.submit(partial(workers.run, task))
        if not workers.running and task.future.cancel():
            task.run_here()
            task.finish()

    def wait(self, task: LocalTask, seconds: float) -> bool:
        return task.future is not None and task.future.wait(seconds)

    def collect(self, task: LocalTask, waited: float) -> int:
        now, tuner = perf_counter(), self.tuner
        elapsed, self._last_collected = now - self._last_collected, now
        made = Items(task.results[task.last_start - task.start :])
        tuner.weighed(task.input_bytes / len(task) + made.nbytes() / len(made))
        cost = CallStats(1, len(made), task.seconds, task.cpu_seconds, elapsed, waited)
        cost.occupied = task.seconds / (task.setting or tuner.setting).workers
        if (stats := tuner.record(cost, task.setting)) is not None:
            self._loads[id(self)] = load = max(stats.load, 1e-6)
            share = load / sum(list(self._loads.values()))
            tuner.review(stats, math.ceil(usable_cores() * share))
        return len(made)

    def cancel(self, task: LocalTask) -> None:
        """Tasks are short, so one that has been queued runs."""

    def task_size(self, window: Window) -> int:
        """Tasks start few and small, and grow with what the caller has taken.

        So all workers share the first batch, and a loop that is soon left has cost little.
        """
        tuner, count, most_rows = self.tuner, len(window.tasks), window.most_rows
        workers = tuner.setting.workers
        if self.inline:
            return 0 if count else 1
        if not tuner.row_bytes:
            return int(count < workers)  # Nothing is known of a result's size yet.
        enough = 2 * self.threads + 2
        if most_rows is not None:
            is_full = window.rows >= most_rows + window.first_is_collected
        else:
            is_busy = count >= min(enough, workers + window.tasks_collected)
            is_full = is_busy and window.rows >= window.wanted_rows
        if is_full:
            return 0
        budget = self.budget
        rows = min(
            self._rows_for_time(),
            min(_TASK_BYTES, budget / enough) / tuner.row_bytes,
            _TASK_ROWS if most_rows is None else most_rows // 4,
            2 * tuner.total.rows,
            max(window.wanted_rows / (2 * workers), 2 * window.rows_collected),
        )
        rows = max(1, min(int(rows), _TASK_ROWS))
        if count >= 2 and (window.rows + rows) * tuner.row_bytes > budget:
            tuner.short_of_memory = count < self.threads
            return 0
        return rows

    def tapered(self, rows: int, left: Iterator[int]) -> int:
        share, is_last_block = next(left) // self.threads, next(left, None) is None
        if not is_last_block:
            return rows
        return min(rows, max(share, int(self._rows_for_time() / _MOST_TAPER), 1))

    def _rows_for_time(self) -> float:
        """Enough to dwarf handing a task over, which one thread does for all workers."""
        kind, workers = self.tuner.setting
        seconds = max(0.08 if kind == PROCESSES else 0.025, min(0.0005 * workers, 0.1))
        return seconds / max(self.tuner.row_seconds, 1e-9)

    @property
    def inline(self) -> bool:
        """Whether the calls are too cheap for workers, or have yet to be timed."""
        return self.tuner.setting is INLINE

    @property
    def untimed_rows(self) -> int:
        """How many calls may now be made on this thread, with no look at what they cost."""
        return _UNTIMED_ROWS if perf_counter() < self.tuner.untimed_until else 0

    def timed(self, calls: Calls, inputs: Block, start: int) -> Block:
        """Makes these calls now, on this thread, and tells the tuner what they cost."""
        self._last_collected = 0
        rows = range(start, start + len(inputs))
        work = Lazy(inputs, rows, partial(map, partial(self._timed, calls)))
        return raising(outcomes(work))

    def _timed(self, calls: Calls, element: Any, i: int) -> Any:
        waits, cpu, began = _waits(), thread_time(), perf_counter()
        result = calls.result(element, i)
        seconds = perf_counter() - began
        # If it never waited, any time that it lacked a core went to other programs.
        cpu = seconds if 0 < waits == _waits() else min(seconds, thread_time() - cpu)
        if self.inline:
            self.tuner.timed_inline(seconds, cpu)
        return result


def _waits() -> int:
    """How often this thread has given up its core, or 0 where the system does not say."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class _StepWorkers(Workers):
    """The threads that run one step's tasks, or wait for the processes that do.

    It holds no reference to its executor, so that one that is dropped ends its threads.
    """

    role = "work"

    def __init__(self, tuner: Tuner, step: str) -> None:
        self._tuner, self._step = tuner, step
        self._runner: ProcessRunner | None = None
        super().__init__(0)

    def run(self, task: LocalTask) -> None:
        try:
            if self.halt.requested:
                raise Abandoned
            if not self._has_run_in_process(task):
                task.run_here()
        except Abandoned:
            task.fail(FeedlineError(f"{self._step} was stopped: its iterator has been closed."))
        except BaseException as error:
            task.fail(error)
        task.finish()

    def _has_run_in_process(self, task: LocalTask) -> bool:
        if task.setting.kind != PROCESSES:
            return False
        if task.paused_here is None and self._processes().run(task, task.setting.workers):
            return True
        task.setting = None  # Its time on a thread says nothing of processes.
        return False

    def _processes(self) -> ProcessRunner:
        from feedline._runtime.executors.processes import ProcessRunner

        with self._lock:
            if self.halt.requested:
                raise Abandoned
            self._runner = self._runner or ProcessRunner(self._tuner)
            return self._runner

    def wake(self) -> None:
        super().wake()  # It takes the lock, so no runner is made after this.
        if self._runner is not None:
            self._runner.interrupt()

    def join(self, deadline: float) -> None:
        """Not past the deadline: a thread in our own code may wait for one in a user's function."""
        ThreadGroup.join(self, deadline)

    def release(self) -> None:
        if self._runner is not None:
            self._runner.close()


def _close(workers: Workers, loads: dict[int, float], key: int) -> None:
    loads.pop(key, None)
    workers.close()
