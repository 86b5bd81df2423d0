"""Turns a dataset's epochs into the passes that Keras makes, whichever backend runs them."""

import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from feedline._adapters.converted import Finish, next_epoch
from feedline._core.origin import warn
from feedline._cursor import Cursor
from feedline._runtime.run import Progress

# More than Keras ever fetches ahead of the step that it is taking.
_MOST_AHEAD = 8192


@dataclass
class _Reading:
    """An epoch of the dataset that is under way."""

    batches: Generator[Any, None, None]
    moves: int = -1
    ahead: tuple[Any, Progress] | None = None


class Feed:
    """A pass is `steps` batches, or without `steps` an iteration of the dataset.

    Keras fixes a pass's length for the whole of `fit`. Where that is not the length of the
    dataset's epochs, passes run on across them, so no batch is lost or repeated.
    """

    def __init__(
        self, cursor: Cursor, finish: Finish, steps: int | None, whole_epochs: bool, step: str
    ) -> None:
        self.cursor, self.finish, self.step = cursor, finish, step
        self.steps = steps
        self.whole_epochs = whole_epochs
        """Whether a pass is meant to be an epoch, rather than a number of steps."""
        self.served: deque[Progress] = deque(maxlen=_MOST_AHEAD)
        """Where the dataset stood after each batch that training has not yet reported."""
        self._steps_done: int | None = None
        self._reading: _Reading | None = None
        self._undo: tuple[Progress, int] | None = None
        self._passes = 0
        self._is_whole, self._has_warned = True, False
        # TensorFlow fetches on threads of its own, and may not have let go of the last pass.
        self._lock = threading.RLock()

    def go_to(self, place: Progress, steps_done: int | None) -> None:
        """The next pass starts at `place`, with `steps_done` of its steps behind it if given."""
        with self._lock:
            self._passes += 1
            self.cursor.go_to(place)
            self._steps_done = steps_done

    def place_after(self, passes: int, steps: int | None) -> Progress:
        """Where an unbroken run stands after that many Keras epochs of `steps` batches."""
        cursor, plan = self.cursor, self.cursor.prepared()[0]
        if steps is None or (self.whole_epochs and steps == self.steps):
            cursor.set_epoch(passes)
            return cursor.upcoming()[1]
        if plan.indexed:
            length = plan.length if isinstance(plan.length, int) else passes * steps + 1
            return Progress(plan, *divmod(passes * steps, length))
        cursor.set_epoch(0)
        for _ in islice(self._across_epochs(), passes * steps):
            pass
        return cursor.place()

    def _across_epochs(self) -> Generator[Any, None, None]:
        while True:
            yield from next_epoch(self.cursor, lambda plan: plan)

    def next_length(self) -> int | None:
        """The length of the pass that would start now: a resumed one is shorter."""
        if self.steps is None:
            return None
        done = self._steps_done
        if done is None:
            done = self._start().position if self.whole_epochs and not self._goes_on else 0
        return self.steps - done if done < self.steps else self.steps

    @property
    def _goes_on(self) -> bool:
        """Whether the next pass continues the open epoch: nothing has moved it in the meantime."""
        if self._reading is None or self._reading.moves != self.cursor.moves or self._undo:
            return False
        return self._is_whole or (self.steps is not None and not self.whole_epochs)

    def _start(self) -> Progress:
        if self._undo is not None and self._undo[1] == self.cursor.moves:
            return self._undo[0]
        return self.cursor.upcoming()[1]

    def new_pass(self, *, is_peek: bool = False) -> Generator[Any, None, None]:
        with self._lock:
            self._passes += 1
            number, length = self._passes, self.next_length()
            start = self._resume_or_restart()
            steps_done, self._steps_done = self._steps_done, None
            self.served.clear()
        count = 0
        while length is None or count < length:
            with self._lock:
                if (
                    number != self._passes
                    or (fetched := self._fetch(may_run_on=length is not None)) is None
                ):
                    return
                count += 1
                self.served.append(fetched[1])
                if count == length:
                    self._end_pass()
                # Keras takes one batch to build the model, and then starts over.
                could_be_peek = is_peek or (count == 1 and length != 1)
                self._undo = (start, self.cursor.moves) if could_be_peek else None
                self._steps_done = steps_done if could_be_peek else None
                self._is_whole = count == length
            yield fetched[0]

    def _resume_or_restart(self) -> Progress:
        if self._goes_on:
            return self.cursor.place()
        reading = self._reading
        start = self._start()
        if reading is not None:
            reading.batches.close()
        self._reading = self._undo = None
        self.cursor.go_to(start)
        return start

    def _fetch(self, *, may_run_on: bool) -> tuple[Any, Progress] | None:
        while True:
            reading = self._reading = self._reading or _Reading(
                next_epoch(self.cursor, self.finish)
            )
            if reading.ahead is not None:
                fetched, reading.ahead = reading.ahead, None
                self.cursor.report(fetched[1])
                return fetched
            try:
                batch = next(reading.batches, None)
            except BaseException:
                self._reading = None
                raise
            if batch is not None:
                reading.moves = self.cursor.moves
                return batch, self.cursor.place()
            self._reading = None
            if not may_run_on:
                return None
            if self.whole_epochs and not isinstance(self.cursor.written.length, int):
                self._warn_of_drift()

    def _end_pass(self) -> None:
        """Lets an epoch that has given its last batch end, and release its threads."""
        reading, place = self._reading, self.cursor.place()
        if reading is None or not (self.whole_epochs or place.position == place.plan.length):
            return
        batch = next(reading.batches, None)
        if batch is None:
            self._reading = None
            self.served[-1] = self.cursor.place()
        else:
            reading.ahead = batch, self.cursor.place()
            self.cursor.report(place)
            self._warn_of_drift()

    def _warn_of_drift(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.step} counted {self.steps:,} batches, and a later epoch has another "
                "number. Keras's epochs keep their length, so from here on they run across the "
                "dataset's epochs; no batch is lost or repeated.\n"
                "  That suits training. For evaluation, use a pipeline without randomness."
            )
