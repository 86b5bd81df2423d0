"""The `PyDataset` that `to_keras` returns on the JAX and PyTorch backends."""

import os
import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import keras

from feedline._adapters.callers import caller, module_of
from feedline._adapters.keras.callback import DataCheckpoint
from feedline._adapters.keras.feed import Feed
from feedline._adapters.ranks import expect_own_rows
from feedline._core.world import found_world
from feedline._runtime.run import Progress, blocks_left
from feedline.errors import PlanError


class KerasBatches(keras.utils.PyDataset):
    """Keras gets the batches in the dataset's order, whichever index it asks for.

    It asks for `num_batches` whenever it starts over. That tells a new pass from one that goes
    on into the next Keras epoch, as under `steps_per_epoch`.
    """

    def __init__(self, feed: Feed, fetches_ahead: bool) -> None:
        super().__init__()
        refuse_sharding_by_index(feed.step)
        self._feed = feed
        self._handed_over = None if fetches_ahead else lambda: feed.fetched
        self._by_index = _ByIndex(feed)
        self._pass: Generator[Any, None, None] | None = None
        self._in_epoch = self._epoch_is_new = False
        self._epochs_in_pass = 0

    def callback(
        self, path: str | os.PathLike[str] | None = None, **options: Any
    ) -> DataCheckpoint:
        """Keeps the data in step with `fit`'s epochs, and checkpoints both in the folder `path`."""
        return DataCheckpoint(self._feed, path, **options)

    @property
    def num_batches(self) -> int | None:
        if not self._epoch_is_new:
            return self._feed.steps
        self._pass = None
        return self._feed.steps if self._feed.replays_count() else self._feed.next_length()

    def __len__(self) -> int:
        if self._feed.steps is None:
            raise TypeError("This dataset is endless, so it has no length.")
        return self._feed.steps

    def __bool__(self) -> bool:
        return True

    def on_epoch_begin(self) -> None:
        refuse_sharding_by_index(self._feed.step)
        self._in_epoch = self._epoch_is_new = True
        self._epochs_in_pass += 1

    def on_epoch_end(self) -> None:
        self._in_epoch = self._epoch_is_new = False
        self._by_index.end_epoch()

    def __iter__(self) -> Iterator[Any]:
        return self._feed.new_pass(handed_over=lambda: self._feed.fetched)

    def _new_pass(self) -> Generator[Any, None, None]:
        if self._feed.replays_count():
            return self._feed.counted_pass()
        batches = self._feed.new_pass(is_peek=_is_building(), handed_over=self._handed_over)
        running = caller("keras.src.backend.torch.", "fit", "evaluate", "predict")
        if running is None or running.f_code.co_name != "fit" or _is_building():
            return batches
        if getattr(running.f_locals["self"], "ddp_model", None) is None:
            return batches
        plan, step = self._feed.cursor.written, self._feed.step
        escape = "use distribute(rank=0, world_size=1)"
        own_rows = expect_own_rows(plan, step, found_world(step), "Keras", escape)
        return batches if own_rows is None else own_rows.during(batches)

    def __getitem__(self, index: int) -> Any:
        if not module_of(sys._getframe(1)).startswith("keras."):
            return self._by_index.batch(index)
        if not self._in_epoch:  # Keras only wants a batch's shapes.
            return self._by_index.look_at(0)[0]
        self._epoch_is_new = False
        if self._pass is None:
            self._pass, self._epochs_in_pass = self._new_pass(), 1
        batch = next(self._pass, None)
        if batch is None and _is_building():  # After a `fit` that was interrupted.
            return self._by_index.look_at(0)[0]
        if batch is None and self._epochs_in_pass > 1:
            self._pass = self._new_pass()
            batch = next(self._pass, None)
        if batch is None:
            raise PlanError(
                f"{self._feed.step} took the generator to be endless, but it ended after "
                f"{index:,} batches.\n  Declare from_generator(length=...), or pass "
                f"to_keras(steps_per_epoch={index})."
            )
        return batch


class _ByIndex:
    """Answers a user's `data[index]` with that batch of the next Keras epoch.

    It moves nothing, until a `PyDataset` that hands Keras's calls on says that the epoch has ended.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._furthest: tuple[int, Progress] | None = None
        self._reader: Generator[tuple[Any, Progress], None, None] | None = None
        self._reader_is_at = (-1, -1)
        self._lock = threading.Lock()  # The user's `PyDataset` may have several workers.

    def batch(self, index: int) -> Any:
        steps = self._feed.steps
        index += steps if index < 0 and steps is not None else 0
        if index < 0 or (steps is not None and index >= steps):
            raise IndexError(f"there is no batch {index}")
        with self._lock:
            batch, place = self.look_at(index)
            is_furthest = self._furthest is None or index > self._furthest[0]
            if is_furthest and caller("keras.src.trainers.") and not _is_building():
                self._furthest = index, place
        return batch

    def end_epoch(self) -> None:
        with self._lock:
            if self._furthest is not None:
                place, self._furthest, self._reader = self._furthest[1], None, None
                is_whole = self._feed.whole_epochs and self._feed.steps is not None
                self._feed.cursor.go_to(
                    Progress(place.plan, self._feed.cursor.next_epoch + 1) if is_whole else place
                )

    def look_at(self, index: int) -> tuple[Any, Progress]:
        """Indices in order are served by one reader, since a stream cannot jump."""
        moves = self._feed.cursor.moves
        if self._reader is None or self._reader_is_at != (moves, index):
            self._reader = self._batches_from(index)
        reader, self._reader = self._reader, None  # After an error it is spent.
        found = next(reader)
        if index and not self._feed.cursor.written.indexed:
            self._reader, self._reader_is_at = reader, (moves, index + 1)
        return found

    def _batches_from(self, index: int) -> Generator[tuple[Any, Progress], None, None]:
        plan, at = self._feed.cursor.upcoming()
        if self._feed.whole_epochs and self._feed.steps is not None:
            at = Progress(at.plan, at.epoch)
        if plan.indexed:
            length = plan.length if isinstance(plan.length, int) else at.position + index + 1
            epochs, position = divmod(at.position + index, length)
            at, index = Progress(at.plan, at.epoch + epochs, position), 0
        while True:
            with closing(blocks_left(self._feed.finish(plan), at)) as blocks:
                for batch in (batch for block in blocks for batch in block):
                    at.position, index = at.position + 1, index - 1
                    if index < 0:
                        yield batch, Progress(at.plan, at.epoch, at.position, at.stream_after_block)
            if self._feed.steps is None or not at.position:
                raise IndexError("there is no such batch")
            at = Progress(at.plan, at.epoch + 1)


def _is_building() -> bool:
    """Whether Keras only wants a batch's shapes.

    A peek usually shows by stopping after one batch. When one step takes all of a tiny dataset,
    nothing in Keras's calls tells it from an epoch, and only the name of the caller is left.
    """
    return caller("keras.", "_symbolic_build", "_maybe_symbolic_build") is not None


def refuse_sharding_by_index(step: str) -> None:
    distribution = keras.distribution.distribution()
    if getattr(distribution, "auto_shard_dataset", False) and (
        getattr(distribution, "num_data_shards", 1) > 1
    ):
        raise PlanError(
            f"{step} would give every process the same batches, because Keras shards them by "
            "index.\n  Set auto_shard_dataset=False, and end the pipeline with distribute()."
        )
