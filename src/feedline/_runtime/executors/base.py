"""What the scheduler asks of an executor, and the window of tasks that it keeps in flight."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from time import perf_counter
from typing import Any, Generic, TypeVar

from feedline._core.blocks import Block, Items, mapped
from feedline._core.parallelism import Abandoned, stop_if_abandoned
from feedline._runtime.threads import SharedResources

FEEDING_SECONDS = 0.05
"""How long to gather input before seeing to the workers, or to a finished result."""


@dataclass(slots=True)
class Failure:
    """An error in the place of an element, which is raised when that element is asked for."""

    error: BaseException


def outcomes(block: Block, caught: type[BaseException]) -> list[Any]:
    """The block's elements, with a `Failure` for each one that could not be made."""
    return list(chain.from_iterable(in_groups(block, caught, len(block))))


def in_groups(block: Block, caught: type[BaseException], size: int) -> Iterator[list[Any]]:
    """The `outcomes`, in lists of up to `size`."""
    done, elements = 0, None
    while done < len(block):
        made: list[Any] = []
        try:
            elements = elements or iter(block.slice(done, len(block)) if done else block)
            made.extend(islice(elements, size) if done + size < len(block) else elements)
        except Abandoned:
            raise
        except caught as error:
            made.append(Failure(error))
            elements = None
        done += len(made)
        yield made


def _unwrapped(outcome: Any, _: int) -> Any:
    if type(outcome) is Failure:
        raise outcome.error
    return outcome


def block_of(made: list[Any]) -> Block:
    """The outcomes as a block. As in a plain `map`, a row that is never used never fails."""
    if Failure in map(type, made):
        return mapped(Items(made), _unwrapped)
    return Items(made)


def sound_rows(inputs: Block) -> list[int] | None:
    """The rows that hold no `Failure`, which alone are sent to a worker. None if all are sound."""
    if not isinstance(inputs, Items) or Failure not in map(type, inputs.items):
        return None
    return [row for row, item in enumerate(inputs.items) if type(item) is not Failure]


def among_failures(inputs: Block, results: Iterable[Any]) -> list[Any]:
    """`inputs`, with a result in the place of each sound row, for as long as the results last."""
    merged, left = [], deque(results)
    for item in inputs:
        if type(item) is not Failure and not left:
            break
        merged.append(item if type(item) is Failure else left.popleft())
    return merged


class Task(ABC):
    """Rows `start` to `stop` of a block, which one worker computes in one go."""

    def __init__(self, start: int, count: int) -> None:
        self.start, self.stop = start, start + count
        self.given = start
        """The first row that has not been handed over."""
        self.done = False
        """Whether it is known to have ended or paused."""
        self.context: Any = None
        """The scheduler's note on where its rows belong."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    @abstractmethod
    def ready(self) -> int:
        """The first row that has no result yet."""

    @abstractmethod
    def hand_over(self, start: int, stop: int) -> Block:
        """These results. Each is asked for at most once."""


T = TypeVar("T", bound=Task)
W = TypeVar("W")


class Executor(ABC, Generic[W, T]):
    """Runs the tasks of one step during one iteration. `W` says what to do with a block's rows."""

    def __init__(self, resources: SharedResources) -> None:
        self._resources = weakref.ref(resources)  # They hold the executor.
        self._budget, self._next_share = resources.bytes_each(), 0.0

    @property
    def budget(self) -> int:
        """The bytes that one window may hold."""
        if (now := perf_counter()) > self._next_share and (resources := self._resources()):
            self._budget, self._next_share = resources.bytes_each(), now + 0.01
        return self._budget

    @abstractmethod
    def prepare(self) -> None:
        """Called before tasks are submitted or waited for. Raises if none can run."""

    @abstractmethod
    def task(self, work: W, inputs: Block, start: int) -> T:
        """A task for `inputs`, which begin at row `start` of the block that `work` is for."""

    @abstractmethod
    def submit(self, task: T) -> None:
        """Starts a task, or continues one that has paused."""

    @abstractmethod
    def wait(self, task: T, seconds: float) -> bool:
        """Whether the task is ready for `collect` within `seconds`."""

    @abstractmethod
    def collect(self, task: T, waited: float) -> int:
        """Takes in a task's new results, and learns from what they cost. Returns their number."""

    @abstractmethod
    def cancel(self, task: T) -> None:
        """Nothing more is wanted of the task. It may still run to its end."""

    @abstractmethod
    def task_size(self, window: Window) -> int:
        """The rows of the next task, or 0 if enough is in flight."""

    @abstractmethod
    def tapered(self, rows: int, left: Iterator[int]) -> int:
        """Fewer `rows` if little input is left, so that all workers finish together.

        `left` has the rows without a task in each block that has been read, from the current one.
        """


class Window:
    """The tasks that are in flight for one reader of a step, oldest first.

    Only the thread that takes the results makes tasks, so earlier steps stay on that thread.
    """

    def __init__(self, executor: Executor[Any, Any], most_rows: int | None = None) -> None:
        self.executor, self.most_rows = executor, most_rows
        self.tasks: deque[Task] = deque()
        self.rows = 0
        """Those of `tasks`."""
        self.wanted_rows = 0
        """What the caller takes between two visits, twice over: workers go on while it is away."""
        self.starved = False
        """Whether it has room for a task, and no input for one."""
        self.first_is_collected = False
        self.rows_submitted = self.rows_collected = self.tasks_collected = 0

    def drop_first(self) -> None:
        task = self.tasks.popleft()
        self.rows, self.first_is_collected = self.rows - len(task), False
        self.executor.cancel(task)

    def first(self, make: Callable[[int], Task | None], row: int) -> Task | None:
        """The oldest task, once it has the result for `row`.

        `make(rows)` gives the next task, if there is input for it.
        """
        while self.first_is_collected or self._collect_first(make):
            if (task := self.tasks[0]).ready > row:
                return task
            self.first_is_collected = False  # It has paused before that row.
            self.executor.submit(task)
        return None

    def _collect_first(self, make: Callable[[int], Task | None]) -> bool:
        executor = self.executor
        executor.prepare()
        if not self.tasks or not self.tasks[0].done:
            self._fill(make)
        if not self.tasks:
            return False
        task, waited = self.tasks[0], 0.0
        has_ended = task.done
        while not has_ended:
            began = perf_counter()
            # If it starves, the next block's input may be only a moment away.
            has_ended = executor.wait(task, min(0.005 + waited, 0.1) if self.starved else 0.1)
            waited += perf_counter() - began
            stop_if_abandoned()
            if self.starved:
                self._fill(make)
        stop_if_abandoned()  # The task may have ended only because the iterator was closed.
        self.rows_collected += executor.collect(task, waited)
        self.tasks_collected += 1
        self.first_is_collected = True
        self._fill(make)
        return True

    def _fill(self, make: Callable[[int], Task | None]) -> None:
        executor, self.starved, began = self.executor, False, perf_counter()
        while rows := executor.task_size(self):
            if (task := make(rows)) is None:
                self.starved = True
                return
            self.tasks.append(task)
            self.rows += len(task)
            self.rows_submitted += len(task)
            executor.submit(task)
            # With a slow input, a finished result must not wait for the window to fill.
            if perf_counter() - began > FEEDING_SECONDS and executor.wait(self.tasks[0], 0.001):
                return
