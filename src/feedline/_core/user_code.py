"""The boundary to a user's function: results are copied, and errors gain their context."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from feedline._core.parallelism import Abandoned, this_thread
from feedline._core.values import UnfitValue, conform, own
from feedline.errors import DataError

T = TypeVar("T")


def raise_with_context(error: Exception, step: str, source: str) -> NoReturn:
    """Raises what a user's function raised, with a note on the step and the row."""
    if isinstance(error, StopIteration):
        # Left alone, it would pass for the end of the epoch.
        raise RuntimeError(f"The function of {step} raised StopIteration on {source}.") from error
    if isinstance(error, UnfitValue):
        raise DataError(f"{step} gave an unfit value for {source}: {error}.") from None
    error.add_note(f"Raised in {step}, on {source}.")
    raise error


def as_element(value: Any, spec: Any = None) -> Any:
    """A function's result as an element that is ours, and fits `spec` if there is one."""
    # Every result passes here, so a thread that is told to stop does so in mid-batch.
    if this_thread.halt.requested:
        raise Abandoned
    if value is None:
        raise UnfitValue("it is None; is a `return` missing?")
    element = own(value)
    return element if spec is None else conform(element, spec)


@dataclass(slots=True)
class Skipped:
    """Stands in for a result until the step counts it and leaves it out."""

    error: Exception


@dataclass(slots=True)
class Calls:
    """A user's function, bound to one block. Only `function` and `spec` go to other processes."""

    function: Callable[[Any, Any], Any]
    """Takes an element and its key."""
    spec: Any
    keys: Any
    """One for each element of the block: a row number, or what seeds its `rng`."""
    step: str
    locate: Callable[[int], str]
    skips: bool = False
    is_given_rng: bool = False

    def result(self, element: Any, i: int) -> Any:
        try:
            return as_element(self.function(element, self.keys[i]), self.spec)
        except Exception as error:
            return self.failed(error, i)

    def failed(self, error: Exception, i: int) -> Skipped:
        # An unfit result is a fault of the function, and a lack of memory is none of the row's.
        if not self.skips or isinstance(error, (UnfitValue, MemoryError)):
            raise_with_context(error, self.step, self.locate(i))
        error.add_note(f"Raised on {self.locate(i)}.")
        return Skipped(error)

    def awaiting(self, reply: Callable[[], T], current: Callable[[], int]) -> T:
        """Waits for another process, in a frame that tells the watch for stalls its row."""
        return reply()
