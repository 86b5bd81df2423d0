"""What `to_keras` returns: a `tf.data.Dataset` or a `PyDataset`.

On TensorFlow it is `tf.data`, the only one that takes a signature, which varying widths need.
Elsewhere it is a `PyDataset`, the only one that needs no second framework.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cache, partial
from typing import Any, NoReturn

import keras
import numpy as np

from feedline._adapters import callers
from feedline._adapters.conversion import (
    Convert,
    by_column,
    by_element,
    convert_fields,
    dense_numbers,
)
from feedline._adapters.keras.callback import DataCheckpoint
from feedline._adapters.keras.checks import Checks
from feedline._adapters.keras.feed import Feed, advanced
from feedline._adapters.probes.probe import no_side_effects
from feedline._adapters.ranks import Elements, expect_own_rows
from feedline._core.node import Node, walk
from feedline._core.origin import warn
from feedline._core.padded import Padded
from feedline._core.positions import Endless, Unknown
from feedline._core.structure import field_name, fields, leaves, render
from feedline._core.world import found_world, tensorflow_world
from feedline._cursor import Cursor
from feedline._runtime.looking import first_elements
from feedline._runtime.run import Progress, blocks_left
from feedline.errors import PlanError

_RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))


def keras_data(cursor: Cursor, steps_per_epoch: int | None, check: bool, step: str) -> Any:
    plan, feed = cursor.prepared()[1], Feed(cursor, steps_per_epoch, step)
    _check_form(plan, step)
    build = _tf_dataset if keras.backend.backend() == "tensorflow" else _py_dataset
    data, first_batch = build(plan, feed, step)
    data.callback = partial(DataCheckpoint, feed)
    data._feedline_feed, data._feedline_checks = feed, Checks(feed, first_batch) if check else None
    # So that `fl.check` reads the plan, and moves nothing.
    data._feedline_cursor, data._feedline_steps = cursor, steps_per_epoch
    return data


def _check_form(plan: Node, step: str) -> None:
    spec = plan.spec
    for path, leaf in fields(spec):
        if not leaf.shape:
            raise PlanError(
                f"{step} needs batches, and {field_name(path)} has no first axis: the elements "
                f"are {render(spec)}.\n  Add batch(32) before it."
            )
    if isinstance(spec, Padded):
        raise PlanError(
            f"{step} got fl.Padded(data, mask), which Keras would take for inputs and targets.\n"
            "  To evaluate or predict, leave out distribute(), so that each rank has every row. "
            "To train, use remainder='drop'."
        )
    if not isinstance(spec, tuple):
        return
    if len(spec) > 3:
        raise PlanError(
            f"{step} needs x, (x, y) or (x, y, sample_weights), not {len(spec)} fields.\n"
            "  Group several inputs in a tuple or a dict: map(lambda a, b, c, y: ((a, b, c), y))."
        )
    if len(spec) == 3 and any(leaf.dtype.kind in "iu" for leaf in leaves(spec[2])):
        warn(
            f"{step}: Keras takes the third field as sample weights, and it holds integers "
            f"({render(spec[2])}).\n  If they are ids or labels, regroup or drop the field. If "
            "they are weights, make them floats."
        )


def _when_keras_starts(data: Any) -> NoReturn:
    """As `__array__`, which is the first thing that Keras asks of its data."""
    if (call := callers.keras_call()) is not None:
        if data._feedline_checks is not None:
            data._feedline_checks.run(call, data)
        data._feedline_feed.mute_shuffle_warning()
    raise AttributeError("__array__")


def _tf_dataset(plan: Node, feed: Feed, step: str) -> tuple[Any, Any]:
    """TensorFlow fetches ahead, so each batch leaves its number in a table as it is handed over.

    That shows what training has had only if Keras iterates this very dataset. Under `class_weight`
    or a strategy, it iterates one that it has made from it, and that fetches further ahead.
    """
    import tensorflow as tf

    from feedline._adapters.tensorflow import Signature, as_tensors, as_tf

    _refuse_sharing_twice(plan, step)
    signature = Signature(plan, step)
    is_ready = _gives_ready_arrays(plan)
    if not is_ready:
        feed.finish = by_element(signature.flattened)
    length = feed.steps or (plan.length if isinstance(plan.length, Endless) else Unknown(step))
    # A table, since a strategy's scope would mirror a variable.
    latest, key = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), np.int64(0)

    def flat(is_numbered: bool) -> Elements:
        handed_over = (lambda: int(latest.lookup(key))) if is_numbered else None
        with closing(feed.new_pass(handed_over=handed_over)) as batches:
            for batch in batches:
                arrays = leaves(batch) if is_ready else batch
                yield [*arrays, np.int64(feed.fetched)] if is_numbered else arrays

    build = partial(as_tf, signature=signature, length=length, ahead=True)
    dataset = build(partial(flat, False))
    training = build(partial(flat, True), on_number=partial(latest.insert, key))
    evaluation: Any = None if feed.counted is None else build(feed.counted_pass)

    def iterator(is_for_keras: bool) -> Any:
        if is_for_keras and is_ready and _RELEASE >= (3, 16):
            # A tf.data iterator costs each step three eager calls, a third of a small step.
            return as_tensors(feed.new_pass(handed_over=lambda: feed.fetched))
        return iter(evaluation if feed.replays_count() else training)

    dataset.__class__ = _with_own_iterator(dataset.__class__)
    dataset._feedline_iterator = iterator
    # A first batch may fill a large buffer, or use up a generator's rows.
    is_cheap = plan.indexed and not any(step.row_mapping.by_chunks for step in walk(plan))
    with no_side_effects():
        first = first_elements(plan, 1) if is_cheap else []
    return dataset, next(iter(first), None)


def _gives_ready_arrays(plan: Node) -> bool:
    """Whether its batches are numbers and made ahead, so that no thread of tf.data helps."""
    is_built_in = plan.indexed and not any(step.calls_user_code for step in walk(plan))
    is_numbers = all(leaf.dtype != object for leaf in leaves(plan.spec))
    return is_built_in and is_numbers and not (plan.ragged_fields or plan.spec_is_observed)


@cache
def _with_own_iterator(base: type) -> type:
    members = {
        "__iter__": lambda self: self._feedline_iterator(callers.keras_steps_one_by_one()),
        "__array__": property(_when_keras_starts),
    }
    return type(base.__name__, (base,), members)


def _refuse_sharing_twice(plan: Node, step: str) -> None:
    """The strategy cuts each batch into one for each worker, and Keras still counts it as one."""
    workers = tensorflow_world(step)
    if plan.world and plan.world.size > 1 and workers and workers.size > 1:
        raise PlanError(
            f"{step} follows distribute, and the workers in TF_CONFIG would share out each part "
            "again, so most rows would be missed.\n  Leave out distribute(): tf.distribute gives "
            "each worker its part of a batch."
        )


def _py_dataset(plan: Node, feed: Feed, step: str) -> tuple[Any, Any]:
    if not hasattr(keras.utils.PyDataset, "on_epoch_begin"):
        raise PlanError(
            f"{step} needs Keras 3.5 or later, since Keras {keras.__version__} does not say when "
            "an epoch begins.\n  Run: pip install --upgrade keras"
        )

    def converter() -> Convert:
        convert_field: Convert = dense_numbers
        if keras.backend.backend() == "jax":
            import jax

            from feedline._adapters.jax import for_jax

            convert_field = partial(for_jax, x64=jax.config.jax_enable_x64)

        def convert(batch: Any) -> tuple[Any, ...]:
            batch = convert_fields(convert_field, step, batch)
            return tuple(batch) if isinstance(batch, tuple) else (batch,)

        return convert

    # A field that cannot be converted is reported at this line.
    batch = next(map(converter(), first_elements(plan, 1)), None)
    feed.finish = lambda plan: by_column(converter())(plan)
    return KerasBatches(feed, batch), batch


def _fetches_ahead() -> bool:
    """Keras sends JAX's next batch to an accelerator early. Older releases do more of that."""
    if keras.backend.backend() != "jax":
        return _RELEASE < (3, 7)
    import jax

    return jax.default_backend() != "cpu" or _RELEASE < (3, 16)


def _hand_over() -> Convert:
    """Keras would call `jax.device_put`, which takes 0.1 ms longer than passing a jitted call."""
    is_jax_on_cpu = keras.backend.backend() == "jax" and not _fetches_ahead()
    is_local = is_jax_on_cpu and keras.distribution.distribution() is None
    return _jitted_identity() if is_local else lambda batch: batch


@cache
def _jitted_identity() -> Convert:
    import jax

    identity: Convert = jax.jit(lambda batch: batch)
    return identity


class KerasBatches(keras.utils.PyDataset):
    """Gives Keras on JAX or PyTorch the batches in order, whichever index it asks for.

    It asks for `num_batches` whenever it starts over. That tells a new pass from one that goes
    on into the next Keras epoch, as under `steps_per_epoch`.
    """

    __array__ = property(_when_keras_starts)

    def __init__(self, feed: Feed, first: Any) -> None:
        super().__init__()
        _refuse_sharding_by_index(feed.step)
        self._feed, self._first = feed, first
        self._handed_over = None if _fetches_ahead() else lambda: feed.fetched
        self._by_index = _ByIndex(feed)
        self._pass: Elements | None = None
        self._in_epoch = self._epoch_is_new = False
        self._epochs_in_pass = 0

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
        _refuse_sharding_by_index(self._feed.step)
        self._in_epoch = self._epoch_is_new = True
        self._epochs_in_pass += 1

    def on_epoch_end(self) -> None:
        self._in_epoch = self._epoch_is_new = False
        self._by_index.end_epoch()

    def __iter__(self) -> Iterator[Any]:
        return self._feed.new_pass(handed_over=lambda: self._feed.fetched)

    def _new_pass(self) -> Elements:
        if self._feed.replays_count():
            return self._feed.counted_pass()
        is_peek = callers.keras_is_building()
        batches = self._feed.new_pass(is_peek=is_peek, handed_over=self._handed_over)
        if not callers.keras_fits_with_ddp():
            return batches
        plan, step = self._feed.cursor.written, self._feed.step
        escape = "use distribute(rank=0, world_size=1)"
        own_rows = expect_own_rows(plan, step, found_world(step), "Keras", escape)
        return batches if own_rows is None else own_rows.during(batches)

    def __getitem__(self, index: int) -> Any:
        if not callers.called_from("keras."):
            return self._by_index.batch(index)
        if not self._in_epoch:  # Keras only wants a batch's shapes.
            return self._first or self._by_index.look_at(0)[0]
        self._epoch_is_new = False
        if self._pass is None:
            self._pass, self._epochs_in_pass = self._new_pass(), 1
            self._hand_over = _hand_over()
        batch = next(self._pass, None)
        if batch is None and callers.keras_is_building():  # After a `fit` that was interrupted.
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
        return self._hand_over(batch)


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
            if is_furthest and callers.keras_is_reading():
                self._furthest = index, place
        return batch

    def end_epoch(self) -> None:
        with self._lock:
            if self._furthest is not None:
                place, self._furthest, self._reader = self._furthest[1], None, None
                if self._feed.fixed_epochs:
                    place = Progress(place.plan, self._feed.cursor.next_epoch + 1)
                self._feed.cursor.go_to(place)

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
        if self._feed.fixed_epochs:
            at = Progress(at.plan, at.epoch)
        if plan.indexed:
            at, index = advanced(at, index), 0
        while True:
            with closing(blocks_left(self._feed.finish(plan), at)) as blocks:
                for batch in (batch for block in blocks for batch in block):
                    at.position, index = at.position + 1, index - 1
                    if index < 0:
                        yield batch, Progress(at.plan, at.epoch, at.position, at.stream_after_block)
            if self._feed.steps is None or not at.position:
                raise IndexError("there is no such batch")
            at = Progress(at.plan, at.epoch + 1)


def _refuse_sharding_by_index(step: str) -> None:
    distribution = keras.distribution.distribution()
    if getattr(distribution, "auto_shard_dataset", False) and (
        getattr(distribution, "num_data_shards", 1) > 1
    ):
        raise PlanError(
            f"{step} would give every process the same batches, because Keras shards them by "
            "index.\n  Set auto_shard_dataset=False, and end the pipeline with distribute()."
        )
