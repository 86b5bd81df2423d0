"""The boundary to a user's function: results are copied, and errors gain their context."""

from typing import Any, NoReturn

from feedline._core.values import UnfitValue, conform, own
from feedline.errors import DataError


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
    if value is None:
        raise UnfitValue("it is None; is a `return` missing?")
    element = own(value)
    return element if spec is None else conform(element, spec)
