"""Tasks and their outcomes, what an executor does with them, and the window of those in flight."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Columns, Items, mapped
from feedline._core.parallelism import Abandoned, stop_if_abandoned
from feedline._core.positions import Positions
from feedline._runtime.threads import POLL_SECONDS, SharedResources

FEEDING_SECONDS = 0.05
"""How long to gather input before seeing to the workers, or to a finished result."""
HEAVY_BYTES, _WEIGHED_EVERY = 8 << 20, 32
"""A task pauses once its results weigh so much: its size was chosen from earlier rows."""


@dataclass(slots=True)
class Failure:
    """An error in the place of an element, which is raised when that element is asked for."""

    error: BaseException


def outcomes(block: Block, caught: type[BaseException] = Exception) -> Columns | Items:
    """The block's elements, with a `Failure` for each one that could not be made."""
    if isinstance(block, (Columns, Items)):
        return block
    return Items(list(chain.from_iterable(in_groups(block, caught, len(block)))))


def in_groups(
    block: Block, caught: type[BaseException] = BaseException, size: int = _WEIGHED_EVERY
) -> Iterator[list[Any]]:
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


def until_heavy(groups: Iterator[list[Any]], count: int) -> list[Any]:
    """The `count` outcomes that are left in `groups`, or as many as weigh `HEAVY_BYTES`."""
    made, weight = list[Any](), 0
    for group in groups:
        made += group
        if len(made) < count:
            weight += Items(group[-1:]).nbytes() * len(group)
            if weight > HEAVY_BYTES:
                break
    return made


def _has_failures(block: Block) -> bool:
    return isinstance(block, Items) and Failure in map(type, block.items)


def raising(made: Block) -> Block:
    """Raises each `Failure` in its place. As in a plain `map`, a row that is unused never fails."""
    return mapped(made, _unwrapped) if _has_failures(made) else made


def _unwrapped(outcome: Any, _: int) -> Any:
    if type(outcome) is Failure:
        raise outcome.error
    return outcome


class Rows(NamedTuple):
    """The positions of a block's rows, and what names the source of each."""

    at: Positions
    locate: Locate


class Task:
    """Rows `start` to `stop` of a block, which one worker computes in one go from `inputs`."""

    def __init__(self, inputs: Block, start: int) -> None:
        self.inputs, self.start, self.stop = inputs, start, start + len(inputs)
        self.results: list[Any] = []
        self.given = start
        """The first row that has not been handed over."""
        self.done = False
        """Whether it is known to have ended or paused."""
        self.context: Any = None
        """The scheduler's note on where its rows belong."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def ready(self) -> int:
        """The first row that has no result yet."""
        return self.start + len(self.results)

    @property
    def inputs_left(self) -> Block:
        return self.inputs.slice(len(self.results), len(self)) if self.results else self.inputs

    def inputs_to_send(self) -> Block:
        """An earlier step's error may not pickle. It stays here, and `receive` puts it back."""
        if not _has_failures(inputs := self.inputs_left):
            return inputs
        return Items([Failure(Exception()) if type(row) is Failure else row for row in inputs])

    def receive(self, made: list[Any]) -> None:
        """Adds the outcomes that another process has for the first of the `inputs_to_send`."""
        if _has_failures(inputs := self.inputs_left):
            pairs = zip(inputs, made, strict=False)
            made = [row if type(row) is Failure else result for row, result in pairs]
        self.results += made

    def finish(self) -> None:
        if self.ready == self.stop:
            self.inputs = Items([])
        self.done = True

    def hand_over(self, start: int, stop: int) -> Block:
        """These results, which the task then no longer keeps alive."""
        rows = slice(start - self.start, stop - self.start)
        made, self.results[rows] = self.results[rows], [None] * (stop - start)
        return raising(Items(made))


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
            patience = min(0.005 + waited, POLL_SECONDS) if self.starved else POLL_SECONDS
            has_ended = executor.wait(task, patience)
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
