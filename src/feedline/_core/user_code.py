"""The boundary to a user's function: results are copied, and errors gain their context.

Stalls are found by reading the callers' locals from another thread, so the calls pay nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar

from feedline._core.blocks import Block, Lazy
from feedline._core.parallelism import Abandoned, stop_if_abandoned, this_thread
from feedline._core.values import IMMUTABLE, UnfitValue, conform, own
from feedline._kernels.copying import keeper
from feedline.errors import DataError, printable

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Watched(NamedTuple):
    """How to tell, from the frame of a function that calls a user's code, which call it is in.

    `describe` and `row` get that frame's local variables, as attributes.
    """

    describe: Callable[[Any], tuple[str, str]]
    """The step, and the source row."""
    row: Callable[[Any], int | None]
    """For a function that makes many calls: which one it is on, or None between two."""
    place: str | None
    """Where the call runs, if not on that thread."""


WATCHED: dict[CodeType, Watched] = {}


def watched(
    describe: Callable[[Any], tuple[str, str]],
    *,
    row: Callable[[Any], int | None] = lambda _: 0,
    place: str | None = None,
) -> Callable[[F], F]:
    def mark(function: F) -> F:
        WATCHED[function.__code__] = Watched(describe, row, place)
        return function

    return mark


def innermost_watched(frame: FrameType | None) -> FrameType | None:
    """From the top of a thread's stack, the frame that has called a user's code, if any."""
    while frame is not None and frame.f_code not in WATCHED:
        frame = frame.f_back
    return frame


def raise_with_context(error: Exception, step: str, source: str) -> NoReturn:
    """Raises what a user's function raised, with a note on the step and the row."""
    if isinstance(error, StopIteration):
        # Left alone, it would pass for the end of the epoch.
        raise RuntimeError(f"The function of {step} raised StopIteration on {source}.") from error
    if isinstance(error, UnfitValue):
        raise DataError(f"{step} gave an unfit value for {source}: {error}.") from None
    error.add_note(printable(f"Raised in {step}, on {source}."))
    raise error


def as_element(value: Any, spec: Any = None) -> Any:
    """A function's result as an element that is ours, and fits `spec` if there is one."""
    # Results pass here, so a thread that is told to stop does so in mid-batch.
    stop_if_abandoned()
    return _fitted(own(value), spec)


def _fitted(element: Any, spec: Any) -> Any:
    if element is None:
        raise UnfitValue("it is None; is a `return` missing?")
    return element if spec is None else conform(element, spec)


@dataclass(slots=True)
class Skipped:
    """Stands in for a result until the step counts it and leaves it out."""

    error: Exception


@dataclass(slots=True)
class Calls:
    """A user's function, bound to one block. Only `function` and `spec` go to other processes."""

    function: Callable[..., Any]
    """Takes an element, unpacked if it is a tuple; or, with `keys`, an element and its key."""
    spec: Any
    keys: Any
    """None, or one for each element of the block: a row number, or what seeds its `rng`."""
    step: str
    locate: Callable[[int], str]
    skips: bool = False

    def on(self, block: Block, start: int = 0) -> Block:
        """The results for `block`, whose first element is number `start` of the bound block."""
        return Lazy(block, range(start, start + len(block)), self.results)

    @watched(lambda at: (at.self.step, at.self.locate(at.i)), row=lambda at: at.i)
    def results(self, elements: Iterable[Any], rows: Iterable[int]) -> Iterator[Any]:
        """The loop that every row of a `map` goes through, so it calls no more than it must."""
        function, spec, keys, halt = self.function, self.spec, self.keys, this_thread.halt
        keep = keeper()
        i: Any
        for value, i in zip(elements, rows, strict=True):
            try:
                if keys is not None:
                    value = keep(function(value, keys[i]), own, IMMUTABLE)
                elif isinstance(value, tuple):
                    value = keep(function(*value), own, IMMUTABLE)
                else:
                    value = keep(function(value), own, IMMUTABLE)
                if spec is not None or value is None:
                    value = _fitted(value, spec)
            except Exception as error:
                value = self.failed(error, i)
            if halt.requested:
                raise Abandoned
            i = None  # Waiting for the next element is no stall of this step's.
            yield value

    def result(self, element: Any, i: int) -> Any:
        (result,) = self.results((element,), (i,))
        return result

    def failed(self, error: Exception, i: int) -> Skipped:
        # An unfit result is a fault of the function, and a lack of memory is none of the row's.
        if not self.skips or isinstance(error, (UnfitValue, MemoryError)):
            raise_with_context(error, self.step, self.locate(i))
        error.add_note(printable(f"Raised on {self.locate(i)}."))
        return Skipped(error)

    @watched(
        lambda at: (at.self.step, at.self.locate(at.current())),
        row=lambda at: at.current(),
        place="in a worker process",
    )
    def awaiting(self, reply: Callable[[], T], current: Callable[[], int]) -> T:
        """Waits for another process, in a frame that tells the watch for stalls its row."""
        return reply()
