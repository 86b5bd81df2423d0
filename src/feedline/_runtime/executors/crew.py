"""The workers of one step, during one iteration."""

import math
import sys
import threading
import weakref
from functools import partial
from queue import SimpleQueue
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any

from feedline._core.blocks import Block, Items, Mapped
from feedline._core.parallelism import Abandoned
from feedline._core.user_code import Calls
from feedline._runtime.executors.task import Task, block_of, outcomes
from feedline._runtime.executors.tuner import INLINE, PROCESSES, CallStats, Tuner
from feedline._runtime.limits import usable_cores
from feedline._runtime.threads import SharedResources, ThreadGroup
from feedline.errors import FeedlineError

if TYPE_CHECKING:
    from feedline._runtime.executors.remote import Remote

_UNTIMED_ROWS = 512


class _Pool(ThreadGroup):
    """Holds no reference to its crew, so that a crew that is dropped ends its threads."""

    def __init__(self, tuner: Tuner, step: str) -> None:
        super().__init__()
        self.tuner, self.step = tuner, step
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._serving = 0
        self._remote: Remote | None = None
        # Re-entrant, since the garbage collector may close an iterator at any point.
        self._lock = threading.RLock()

    def submit(self, task: Task, threads: int) -> None:
        with self._lock:
            if not self.halt.requested:
                if self._serving > threads:
                    self.forget_ended()
                while self._serving > threads:
                    self._tasks.put(None)
                    self._serving -= 1
                if self._serving < threads and self.spawn(self._serve, "work"):
                    self._serving += 1
                if self._serving:
                    self._tasks.put(task)
                    return
        task.run_here()
        task.finish()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            try:
                if self.halt.requested:
                    raise Abandoned
                self._run(task)
            except Abandoned:
                task.fail(FeedlineError(f"{self.step} was stopped: its iterator has been closed."))
            except BaseException as error:
                task.fail(error)
            task.finish()
            del task  # An idle thread must not keep results alive.

    def _run(self, task: Task) -> None:
        if task.setting.kind == PROCESSES:
            if task.paused_here is None and self._processes().run(task, task.setting.workers):
                return
            task.setting = None
        task.run_here()

    def _processes(self) -> "Remote":
        from feedline._runtime.executors.remote import Remote

        with self._lock:
            if self.halt.requested:
                raise Abandoned
            self._remote = self._remote or Remote(self.tuner)
            return self._remote

    def wake(self) -> None:
        with self._lock:
            for _ in self._threads:  # Ctrl-C may have come before one was counted as serving.
                self._tasks.put(None)
        if self._remote is not None:
            self._remote.interrupt()

    def release(self) -> None:
        if self._remote is not None:
            self._remote.close()


class Crew:
    def __init__(self, resources: SharedResources, tuner: Tuner, step: str) -> None:
        self.tuner, self.step = tuner, step
        self._pool = _Pool(tuner, step)
        self._resources, self._loads = weakref.ref(resources), resources.loads
        self._last_received = self._next_share = 0.0
        self._budget = resources.bytes_each()
        resources.add(self._pool)
        weakref.finalize(self, _disband, self._pool, resources.loads, id(self)).atexit = False

    @property
    def inline(self) -> bool:
        return self.tuner.setting is INLINE

    @property
    def threads(self) -> int:
        """A process has two, so that its next task is on the way while it works."""
        kind, workers = self.tuner.setting
        return 2 * workers if kind == PROCESSES else workers

    @property
    def budget(self) -> int:
        if (now := perf_counter()) > self._next_share and (
            resources := self._resources()
        ) is not None:
            self._budget, self._next_share = resources.bytes_each(), now + 0.01
        return self._budget

    def refuse_if_inherited(self) -> None:
        self._pool.refuse_if_inherited(self.step)

    def submit(self, task: Task) -> None:
        self._last_received = self._last_received or perf_counter()
        task.setting = self.tuner.setting
        self._pool.submit(task, self.threads)

    def received(self, task: Task, waited: float) -> None:
        """Tells the tuner what a finished task cost."""
        now, tuner = perf_counter(), self.tuner
        elapsed, self._last_received = now - self._last_received, now
        made = Items(task.results[task.last_start - task.start :])
        tuner.weighed(task.input_bytes / len(task) + made.nbytes() / len(made))
        cost = CallStats(1, len(made), task.seconds, task.cpu_seconds, elapsed, waited)
        cost.occupied = task.seconds / (task.setting or tuner.setting).workers
        if (stats := tuner.record(cost, task.setting)) is not None:
            self._loads[id(self)] = load = max(stats.load, 1e-6)
            share = load / sum(list(self._loads.values()))
            tuner.review(stats, math.ceil(usable_cores() * share))

    @property
    def untimed_rows(self) -> int:
        """How many calls may now be made on this thread, with no look at what they cost."""
        return _UNTIMED_ROWS if perf_counter() < self.tuner.untimed_until else 0

    def timed(self, calls: Calls, inputs: Block, start: int) -> Block:
        """Makes these calls now, on this thread, and tells the tuner what they cost."""
        self._last_received = 0
        work = Mapped(inputs, partial(self._timed, calls), range(start, start + len(inputs)))
        return block_of(outcomes(work, Exception))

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


def _disband(pool: _Pool, loads: dict[int, float], key: int) -> None:
    loads.pop(key, None)
    pool.close()


def crew_of(resources: SharedResources, tuner: Tuner, step: str) -> Crew:
    return resources.one_for(tuner, lambda: Crew(resources, tuner, step))
