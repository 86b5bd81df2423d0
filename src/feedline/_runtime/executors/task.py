"""A few consecutive calls, which one worker makes in one go."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from time import perf_counter, thread_time
from typing import Any

from feedline._core.blocks import Block, Columns, Items, Mapped
from feedline._core.parallelism import Abandoned
from feedline._core.user_code import Called, Calls

HEAVY_BYTES, WEIGHED_EVERY = 8 << 20, 32
"""A task pauses once its results weigh so much: its size was chosen from earlier rows."""


@dataclass(slots=True)
class Failure:
    """An error in the place of an element, which is raised when that element is asked for."""

    error: BaseException


def outcomes(block: Block, caught: type[BaseException]) -> list[Any]:
    """The block's elements, with a `Failure` for each one that could not be made."""
    return list(chain.from_iterable(_in_groups(block, caught, len(block))))


def _in_groups(block: Block, caught: type[BaseException], size: int) -> Iterator[list[Any]]:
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


def _unwrapped(outcome: Any, _: int = 0) -> Any:
    if type(outcome) is Failure:
        raise outcome.error
    return outcome


def block_of(made: list[Any]) -> Block:
    """The outcomes as a block. As in a plain `map`, a row that is never used never fails."""
    if Failure in map(type, made):
        return Mapped(Items(made), _unwrapped, range(len(made)))
    return Items(made)


class Task:
    """`calls` on `inputs`, whose first element is number `start` of the calls' block.

    Without `calls`, the work is to compute the inputs themselves.
    """

    def __init__(self, inputs: Block, calls: Calls | None, start: int) -> None:
        if calls is not None and not isinstance(inputs, (Columns, Items)):
            # An earlier function stays on this thread, and its errors wait for their turn.
            inputs = Items(outcomes(inputs, Exception))
        self.inputs, self.calls = inputs, calls
        self.start, self.stop = start, start + len(inputs)
        self.results: list[Any] = []
        self.input_bytes = 0 if calls is None else inputs.nbytes()
        self.seconds = self.cpu_seconds = 0.0
        self.setting: Any = None
        """The tuner's choice under which it ran."""
        self.done = False
        """Whether it has ended or paused."""
        self.last_start = start
        """The row from which it last ran."""
        self.paused_here: Iterator[list[Any]] | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def ready(self) -> int:
        """The first row that has no result yet."""
        return self.start + len(self.results)

    @property
    def inputs_left(self) -> Block:
        return self.inputs.slice(len(self.results), len(self)) if self.results else self.inputs

    def run_here(self) -> None:
        began, cpu, groups = perf_counter(), thread_time(), self.paused_here
        if groups is None:
            work = self.inputs_left
            if self.calls is not None:
                inputs = block_of(work.items) if isinstance(work, Items) else work
                work = Called(inputs, self.calls, range(self.ready, self.stop))
            groups = _in_groups(work, BaseException, WEIGHED_EVERY)
        weight, self.paused_here = 0, None
        for made in groups:
            self.results += made
            if self.ready < self.stop:
                weight += Items(made[-1:]).nbytes() * len(made)
                if weight > HEAVY_BYTES:
                    self.paused_here = groups
                    break
        self.seconds, self.cpu_seconds = perf_counter() - began, thread_time() - cpu

    def fail(self, error: BaseException) -> None:
        self.results += [Failure(error)] * (self.stop - self.ready)

    def finish(self) -> None:
        if self.ready == self.stop:
            self.inputs = Items([])
        self.done = True
        self._running.release()

    def resume(self) -> None:
        self._running.acquire()
        self.done, self.last_start = False, self.ready

    def wait(self, seconds: float) -> bool:
        if not self.done and self._running.acquire(timeout=seconds):
            self._running.release()
        return self.done

    def hand_over(self, start: int, stop: int) -> Block:
        """These results, which the task then no longer keeps alive."""
        rows = slice(start - self.start, stop - self.start)
        made, self.results[rows] = self.results[rows], [None] * (stop - start)
        return block_of(made)
