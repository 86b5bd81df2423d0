"""The base of the loaders for PyTorch and JAX, and the epoch that every adapter reads."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from feedline._adapters.conversion import Finish
from feedline._adapters.entry import refuse_keras
from feedline._adapters.ranks import Elements, in_step_with_other_ranks
from feedline._core.arguments import whole_number
from feedline._core.emptiness import empty_error
from feedline._core.positions import no_length_reason
from feedline._cursor import Cursor, Positioned
from feedline._runtime.run import Progress

_END = object()


class Loader:
    """Iterates a dataset for a framework. Its epoch and position are the dataset's own."""

    __array__ = refuse_keras

    def __init__(self, dataset: Positioned, step: str) -> None:
        self._dataset, self._step = dataset, step
        self._cursor = self._feedline_cursor = dataset._cursor

    def __len__(self) -> int:
        length = self._dataset._plan.length
        if not isinstance(length, int):
            raise TypeError(f"This loader has no length: {no_length_reason(length)}.")
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._dataset!r}>"

    @property
    def epoch(self) -> int:
        """As `Dataset.epoch`."""
        return self._cursor.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """As `Dataset.set_epoch`."""
        self._cursor.set_epoch(whole_number(epoch, "epoch", "set_epoch", least=0))

    def state_dict(self) -> dict[str, Any]:
        """As `Dataset.state_dict`."""
        return self._cursor.save()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """As `Dataset.load_state_dict`."""
        self._cursor.load(state, strict)


def next_epoch(cursor: Cursor, finish: Finish) -> Elements:
    """As `cursor.iterate`, but a whole epoch of nothing is an error."""
    start = cursor.upcoming()[1]
    is_empty = start.position == 0
    with closing(in_step_with_other_ranks(cursor.iterate(finish), start)) as elements:
        for element in elements:
            is_empty = False
            yield element
    if is_empty:
        raise empty_error(cursor.written)


def one_ahead(cursor: Cursor, elements: Elements) -> Elements:
    """Fetches each element before handing over the one before it. The state does not show it."""
    received = cursor.upcoming()[1]

    def fetch() -> tuple[Any, Progress, Exception | None]:
        try:
            return next(elements, _END), cursor.place(), None
        except Exception as error:
            return _END, received, error
        finally:
            cursor.report(received)

    with closing(elements):
        element, place, failure = fetch()
        while element is not _END:
            following = fetch()
            cursor.report(received := place)
            yield element
            element, place, failure = following
        if failure is not None:
            raise failure
        cursor.report(Progress(received.plan, received.epoch + 1))
