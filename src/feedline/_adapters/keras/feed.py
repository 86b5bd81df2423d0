"""Turns a dataset's epochs into the passes that Keras makes, whichever backend runs them."""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from time import monotonic
from typing import Any

from tqdm import tqdm

from feedline._adapters.callers import keras_is_evaluating, keras_is_in_batch_hook
from feedline._adapters.conversion import Finish
from feedline._adapters.entry import next_epoch
from feedline._adapters.ranks import Elements
from feedline._core.emptiness import empty_error
from feedline._core.node import walk
from feedline._core.origin import warn
from feedline._core.positions import Unknown
from feedline._core.randomness import random_steps_that_place_rows
from feedline._cursor import Cursor
from feedline._runtime.run import Progress, blocks_left
from feedline.errors import StateError

# More than Keras ever fetches ahead of the step that it is taking.
_MOST_AHEAD = 8192
GENERATOR_SECONDS = 5.0


@dataclass
class _OpenEpoch:
    """An epoch of the dataset that is under way."""

    batches: Elements
    moves: int = -1
    ahead: tuple[Any, Progress] | None = None


class Feed:
    """Gives Keras its passes over the data, and keeps track of how far training has come.

    A pass is `steps` batches, or without `steps` an iteration of the dataset. Keras fixes its
    length for the whole of `fit`. Where that is not the length of the dataset's epochs, passes run
    on across them, so no batch is lost or repeated.
    """

    def __init__(self, cursor: Cursor, steps_per_epoch: int | None, step: str) -> None:
        self.cursor, self.step, length = cursor, step, cursor.prepared()[1].length
        self.finish: Finish = lambda plan: plan
        """Set by a backend that needs the batches converted."""
        self.steps = steps_per_epoch or (length if isinstance(length, int) else None)
        if self.steps is None and isinstance(length, Unknown):
            self.steps = _count_batches(cursor, step)
        self.whole_epochs = steps_per_epoch is None
        """Whether a pass is meant to be an epoch, rather than a number of steps."""
        self.fixed_epochs = self.whole_epochs and self.steps is not None
        """Whether it is an epoch, and Keras was told its length."""
        self.counted: int | None = None
        """The epoch whose batches were counted, if another may have another number."""
        if self.fixed_epochs and not isinstance(cursor.written.length, int):
            random = random_steps_that_place_rows(cursor.written)
            if any(node.row_mapping.by_epoch for node in random):
                self.counted = cursor.next_epoch
        self._places: deque[Progress] = deque(maxlen=_MOST_AHEAD)
        """Where the dataset stood at the start of each pass, and after each batch."""
        self.fetched = self._pass_start = self._trained = 0
        """Numbers of those places: the latest, this pass's first, and the callback's."""
        self._steps_begun = 0
        self._handed_over: Callable[[], int] | None = None
        self._moves = -1
        self._steps_done: int | None = None
        self._epoch: _OpenEpoch | None = None
        self._undo: tuple[Progress, int] | None = None
        self._passes = 0
        self._filters: list[Any] = []
        self._is_whole, self._has_warned = True, False
        # TensorFlow fetches on threads of its own, and may not have let go of the last pass.
        self._lock = threading.RLock()
        self._places_lock = threading.Lock()  # Apart, since a step must not wait for a later batch.

    def mute_shuffle_warning(self) -> None:
        """Until the next pass. `fit` would warn of its own default, `shuffle=True`."""
        before = list(warnings.filters)
        warnings.filterwarnings("ignore", "`shuffle=True` was passed", UserWarning, "keras")
        self._filters += [added for added in warnings.filters if added not in before]

    def _unmute(self) -> None:
        while self._filters:
            with suppress(ValueError):  # The program has reset its filters in the meantime.
                warnings.filters.remove(self._filters.pop())  # type: ignore[attr-defined]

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
            return advanced(Progress(plan, 0), passes * steps)
        cursor.set_epoch(0)
        for _ in islice(self._across_epochs(), passes * steps):
            pass
        return cursor.place()

    def _across_epochs(self) -> Elements:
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
        if self._epoch is None or self._epoch.moves != self.cursor.moves or self._undo:
            return False
        return self._is_whole or (self.steps is not None and not self.whole_epochs)

    def _start(self) -> Progress:
        if self._undo is not None and self._undo[1] == self.cursor.moves:
            return self._undo[0]
        return self.cursor.upcoming()[1]

    def begin_steps(self, count: int) -> None:
        self._steps_begun = count

    def end_steps(self, most: int) -> tuple[int, Progress | None]:
        """How many more batches training has had, up to `most`, and where it now stands."""
        before = max(self._trained, self._pass_start)
        self._trained, self._steps_begun = min(before + most, self.fetched), 0
        return self._trained - before, self._place(self._trained) if self._places else None

    def _place(self, number: int) -> Progress:
        with self._places_lock:
            return self._places[max(number, self._pass_start) - self.fetched - 1]

    def _note(self, place: Progress) -> None:
        with self._places_lock:
            self._places.append(place)
            self.fetched += 1

    def _received(self) -> Progress | None:
        """Where training stands, for the dataset's `state_dict`."""
        with self._lock:
            if self._moves != self.cursor.moves:
                return None
            if self._handed_over is not None:
                return self._place(self._handed_over())
            if self._steps_begun or self._trained > self._pass_start:
                begun = max(self._trained, self._pass_start) + self._steps_begun
                return self._place(min(begun, self.fetched))
            if self._is_whole and not keras_is_in_batch_hook():
                return None
        raise StateError(
            f"Keras has fetched ahead from {self.step}, and does not say how far training has "
            "come.\n  Keep the result of to_keras() as data, and give fit "
            "callbacks=[data.callback()]."
        )

    def replays_count(self) -> bool:
        """Whether `evaluate` or `predict` is asking, where the next epoch may not fit the count."""
        return self.counted is not None and keras_is_evaluating()

    def counted_pass(self) -> Elements:
        """The epoch that was counted, so that every row comes once. It moves nothing."""
        self._unmute()
        plan = self.cursor.prepared()[1]
        with closing(blocks_left(self.finish(plan), Progress(plan, self.counted or 0))) as blocks:
            for block in blocks:
                yield from block

    def new_pass(
        self, *, is_peek: bool = False, handed_over: Callable[[], int] | None = None
    ) -> Elements:
        """`handed_over` tells the number of the latest batch that Keras took, if that is known."""
        self._unmute()
        with self._lock:
            self._passes += 1
            number, length = self._passes, self.next_length()
            start = self._resume_or_restart()
            steps_done, self._steps_done = self._steps_done, None
            self._note(start)
            self._pass_start, self._handed_over = self.fetched, handed_over
            self._moves, self.cursor.received = self.cursor.moves, self._received
        count = 0
        while length is None or count < length:
            with self._lock:
                is_current = number == self._passes
                if not is_current or not (fetched := self._fetch(may_run_on=length is not None)):
                    return
                count += 1
                self._note(fetched[1])
                self._moves = self.cursor.moves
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
        start = self._start()
        if self._epoch is not None:
            self._epoch.batches.close()
        self._epoch = self._undo = None
        self.cursor.go_to(start)
        return start

    def _fetch(self, *, may_run_on: bool) -> tuple[Any, Progress] | None:
        while True:
            epoch = self._epoch = self._epoch or _OpenEpoch(next_epoch(self.cursor, self.finish))
            if epoch.ahead is not None:
                fetched, epoch.ahead = epoch.ahead, None
                self.cursor.report(fetched[1])
                return fetched
            try:
                batch = next(epoch.batches, None)
            except BaseException:
                self._epoch = None
                raise
            if batch is not None:
                epoch.moves = self.cursor.moves
                return batch, self.cursor.place()
            self._epoch = None
            if not may_run_on:
                return None
            if self.whole_epochs and not isinstance(self.cursor.written.length, int):
                self._warn_of_drift()

    def _end_pass(self) -> None:
        """Lets an epoch that has given its last batch end, and release its threads."""
        epoch, place = self._epoch, self.cursor.place()
        if epoch is None or not (self.whole_epochs or place.position == place.plan.length):
            return
        batch = next(epoch.batches, None)
        if batch is None:
            self._epoch = None
            self._places[-1] = self.cursor.place()
        else:
            epoch.ahead = batch, self.cursor.place()
            self.cursor.report(place)
            self._warn_of_drift()

    def _warn_of_drift(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.step} counted {self.steps:,} batches, and a later epoch has another "
                "number. Keras's epochs keep their length, so from here on they run across the "
                "dataset's epochs; no batch is lost or repeated.\n"
                "  To choose their length, pass steps_per_epoch."
            )


def _count_batches(cursor: Cursor, step: str) -> int | None:
    """Counts a stream's batches, since Keras must know an epoch's length before it starts.

    None where a generator goes on for so long that it may never end.
    """
    plan, upcoming = cursor.upcoming()
    may_never_end = any(
        node.calls_user_code and not node.inputs and isinstance(node.length, Unknown)
        for node in walk(plan)
    )
    count, deadline = 0, monotonic() + GENERATOR_SECONDS
    blocks = blocks_left(plan, Progress(plan, upcoming.epoch))
    bar = tqdm(desc="Counting batches", disable=None, delay=1.5, leave=False)
    with closing(blocks), bar:
        for block in blocks:
            count += len(block)
            bar.update(len(block))
            if may_never_end and monotonic() > deadline:
                warn(
                    f"{step} stopped counting after {count:,} batches, and takes the generator "
                    "to be endless, so fit needs steps_per_epoch.\n"
                    "  If it is, add repeat(). If it ends, declare from_generator(length=...)."
                )
                return None
    if count == 0:
        raise empty_error(cursor.written)
    return count


def advanced(at: Progress, count: int) -> Progress:
    """Where an indexed plan stands `count` batches later, across epochs."""
    length, position = at.plan.length, at.position + count
    epochs, position = divmod(position, length) if isinstance(length, int) else (0, position)
    return Progress(at.plan, at.epoch + epochs, position)
