"""The tasks that are in flight for one reader of a step: how many, and how large."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVar

from feedline._core.parallelism import stop_if_abandoned
from feedline._runtime.executors.crew import Crew
from feedline._runtime.executors.task import Task
from feedline._runtime.executors.tuner import PROCESSES, Tuner

T = TypeVar("T", bound=Task)

_TASK_BYTES, _TASK_ROWS = 4 << 20, 1024
_MOST_TAPER = 6
FEEDING_SECONDS = 0.05


class Window(Generic[T]):
    """Only the thread that takes the results makes tasks, so earlier steps stay on that thread."""

    def __init__(self, crew: Crew, most_rows: int | None = None) -> None:
        self.crew, self.most_rows = crew, most_rows
        self.tasks: deque[T] = deque()
        self.wanted_rows = 0
        """What the caller takes between two visits, twice over: workers go on while it is away."""
        self.starved = False
        self._rows = self._rows_received = self._tasks_received = 0
        self._received: T | None = None

    def drop_first(self) -> None:
        self._rows -= len(self.tasks.popleft())
        self._received = None

    def first(self, make: Callable[[int], T | None]) -> T | None:
        """The oldest task, finished. `make(rows)` gives the next one, if there is input for it."""
        if self._received is not None:
            return self._received
        self.crew.refuse_if_inherited()
        if not self.tasks or not self.tasks[0].done:
            self._fill(make)
        if not self.tasks:
            return None
        task, waited = self.tasks[0], 0.0
        while not task.done:
            began = perf_counter()
            task.wait(min(0.005 + waited, 0.1) if self.starved else 0.1)
            waited += perf_counter() - began
            stop_if_abandoned()
            if self.starved:
                self._fill(make)
        stop_if_abandoned()  # The task may have ended only because the iterator was closed.
        self.crew.received(task, waited)
        self._received = task
        self._rows_received += task.ready - task.last_start
        self._tasks_received += 1
        self._fill(make)
        return task

    def resume_first(self) -> None:
        """To be called when a row is wanted that the oldest task has paused before."""
        self._received = None
        self.tasks[0].resume()
        self.crew.submit(self.tasks[0])

    def tapered(self, rows: int, left: int) -> int:
        """Fewer `rows` if little input is `left`, so that all workers finish together."""
        least = int(_rows_for_time(self.crew.tuner) / _MOST_TAPER)
        return min(rows, max(left // self.crew.threads, least, 1))

    def _fill(self, make: Callable[[int], T | None]) -> None:
        self.starved, began = False, perf_counter()
        while rows := self._room():
            if (task := make(rows)) is None:
                self.starved = True
                return
            self.tasks.append(task)
            self._rows += len(task)
            self.crew.submit(task)
            # With a slow input, a finished result must not wait for the window to fill.
            if perf_counter() - began > FEEDING_SECONDS and self.tasks[0].wait(0.001):
                return

    def _room(self) -> int:
        """The rows of the next task, or 0 if enough is in flight.

        Tasks start few and small, and grow with what the caller has taken. So all workers share
        the first batch, and a loop that is soon left has cost little.
        """
        crew, tuner, count = self.crew, self.crew.tuner, len(self.tasks)
        workers = tuner.setting.workers
        if crew.inline:
            return 0 if count else 1
        if not tuner.row_bytes:
            return int(count < workers)  # Nothing is known of a result's size yet.
        enough = 2 * crew.threads + 2
        if self.most_rows is not None:
            if self._rows >= self.most_rows + (self._received is not None):
                return 0
        elif (
            count >= min(enough, workers + self._tasks_received) and self._rows >= self.wanted_rows
        ):
            return 0
        budget = crew.budget
        rows = min(
            _rows_for_time(tuner),
            min(_TASK_BYTES, budget / enough) / tuner.row_bytes,
            _TASK_ROWS if self.most_rows is None else self.most_rows // 4,
            2 * tuner.total.rows,
            max(self.wanted_rows / (2 * workers), 2 * self._rows_received),
        )
        rows = max(1, min(int(rows), _TASK_ROWS))
        if count >= 2 and (self._rows + rows) * tuner.row_bytes > budget:
            tuner.short_of_memory = count < crew.threads
            return 0
        return rows


def _rows_for_time(tuner: Tuner) -> float:
    """Enough to dwarf handing a task over, which one thread does for all workers."""
    kind, workers = tuner.setting
    seconds = max(0.08 if kind == PROCESSES else 0.025, min(0.0005 * workers, 0.1))
    return seconds / max(tuner.row_seconds, 1e-9)
