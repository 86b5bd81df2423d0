"""Builds a `tf.data.Dataset`, for `to_tf` and for `to_keras` on TensorFlow."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.map_op import _MapDataset

from feedline._adapters.conversion import DROP_IT, by_element, no_such_dtype
from feedline._adapters.entry import next_epoch
from feedline._core.node import Node, walk
from feedline._core.positions import Endless, Length
from feedline._core.ragged import Ragged, column_bytes
from feedline._core.randomness import random_steps_that_place_rows
from feedline._core.spec import Spec, describe, shape_fits, spec_of
from feedline._core.structure import Path, field_name, fields, map_fields, map_leaves, render
from feedline._core.world import tensorflow_world
from feedline._cursor import Cursor
from feedline._runtime.looking import first_elements
from feedline.errors import DataError, PlanError

_BUNDLE_ELEMENTS, _BUNDLE_BYTES, _BUNDLE_SECONDS = 32, 2 << 20, 0.02
_ADDED_DTYPE = 2


def epochs_as_tf(cursor: Cursor, step: str) -> Any:
    signature = Signature(cursor.prepared()[1], step)
    passes = partial(next_epoch, cursor, by_element(signature.flattened))
    dataset = as_tf(passes, signature, cursor.written.length, ahead=False)
    dataset._feedline_cursor = cursor  # So that `fl.check` reads the plan, and moves nothing.
    return dataset


class Signature:
    """Flattens elements into lists of arrays, and puts them together again inside TensorFlow."""

    def __init__(self, plan: Node, step: str) -> None:
        self.step, self.spec = step, plan.spec
        self.is_shared_out = _is_shared_out(plan, step)
        self.specs: dict[Path, Spec] = dict(fields(self.spec))
        # A spec does not tell a Ragged from an array whose width varies between batches.
        varies = any(None in spec.shape[1:] for spec in self.specs.values())
        sample = first_elements(plan, 1) if varies else []
        self.depths = {path: _depth(value) for element in sample for path, value in fields(element)}
        self.flat: list[Any] = []
        for path, spec in self.specs.items():
            depth = self.depths.get(path, 0)
            shape = (None, *spec.shape[depth + 1 :]) if depth else spec.shape
            self.flat += [tf.TensorSpec([None], tf.int64)] * depth
            self.flat.append(tf.TensorSpec(shape, self._dtype(path, spec)))

    def _dtype(self, path: Path, spec: Spec) -> Any:
        if spec.dtype == object:
            return tf.string
        # Of the dtypes that ml_dtypes adds to NumPy, tf.data can carry only one.
        if spec.dtype.isbuiltin != _ADDED_DTYPE or spec.dtype.name == "bfloat16":
            with suppress(TypeError):
                return tf.as_dtype(spec.dtype)
        problem = no_such_dtype("tf.data", spec.dtype)
        raise PlanError(f"{self.step} cannot convert {field_name(path)}: {problem}.")

    def flattened(self, element: Any) -> list[Any]:
        values, flat = dict(fields(element)), []
        if values.keys() != self.specs.keys():
            raise self._unlike(element)
        for path, spec in self.specs.items():
            value = values[path]
            if _depth(value) != self.depths.get(path, 0) or not _fits(value, spec):
                raise self._unlike(element)
            while isinstance(value, Ragged):
                flat.append(value.offsets)
                value = value.values
            flat.append(self._text(path, value) if spec.dtype == object else value)
        return flat

    def _text(self, path: Path, value: Any) -> Any:
        array = np.asarray(value, dtype=object)
        for item in array.flat:
            if not isinstance(item, (str, bytes)):
                found = "missing text" if item is None else type(item).__name__
                raise DataError(
                    f"{self.step} cannot convert {field_name(path)}: TensorFlow has no form for "
                    f"{found}.\n  Replace it with a string in a map, {DROP_IT}."
                )
        return array

    def _unlike(self, element: Any) -> DataError:
        return DataError(
            f"{self.step} told TensorFlow to expect {render(self.spec)}, but got "
            f"{describe(element)}.\n  The first was observed on a few elements. Declare sizes "
            "that vary as None, with spec= on the step that makes them."
        )

    def assembled(self, *flat: Any) -> Any:
        tensors = iter(flat)

        def field(path: Path, spec: Spec) -> Any:
            splits = [next(tensors) for _ in range(self.depths.get(path, 0))]
            values = next(tensors)
            if not splits:
                return values
            return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)

        return map_fields(field, self.spec)


def _is_shared_out(plan: Node, step: str) -> bool:
    """If it is not, tf.distribute's workers each keep their own part of the same batches."""
    shards = (node for node in walk(plan) if node.row_mapping.splits_among_ranks)
    if any(node.world is None or node.world.size > 1 for node in shards):
        return True
    workers = tensorflow_world(step)
    for node in random_steps_that_place_rows(plan) if workers and workers.size > 1 else ():
        if node.seed is not None and node.seed.drawn:
            raise PlanError(
                f"{step} follows {node.name} at {node.origin}, which has no seed. Each worker in "
                "TF_CONFIG would draw its own, so their parts would share some rows and miss "
                f"others.\n  Give every process the same one: {node.name}(seed=0)."
            )
    return False


def _depth(value: Any) -> int:
    return 1 + _depth(value.values) if isinstance(value, Ragged) else 0


def _fits(value: Any, spec: Spec) -> bool:
    found = value if isinstance(value, np.ndarray) else spec_of(value)
    return bool(found.dtype == spec.dtype) and shape_fits(found.shape, spec)


def as_tf(
    passes: Callable[[], Generator[Any, None, None]],
    signature: Signature,
    length: Length,
    *,
    ahead: bool,
    on_number: Callable[[Any], Any] | None = None,
) -> Any:
    """`passes()` gives the flattened elements of one iteration: `length` or, resumed, fewer.

    With `on_number`, each ends with a number, which that function gets as the element leaves.
    """
    specs = signature.flat + ([tf.TensorSpec([], tf.int64)] if on_number else [])
    ended_short = False

    def generate() -> Generator[tuple[Any, ...], None, None]:
        nonlocal ended_short
        if ended_short:
            ended_short = False
            return
        count = 0
        with closing(passes()) as elements:
            for count, flat in enumerate(elements, 1):
                if count == length:
                    # TensorFlow asks for no more, but a stream checks its own end only then.
                    next(elements, None)
                yield tuple(flat)
        ended_short = isinstance(length, int) and 0 < count < length

    def assembled(*flat: Any) -> Any:
        if on_number is not None:
            on_number(flat[-1])
        return signature.assembled(*flat)

    # The older arguments skip a conversion to tensors in Python.
    dataset = tf.data.Dataset.from_generator(
        (lambda: _in_bundles(generate())) if ahead else generate,
        tuple(spec.dtype for spec in specs),
        tuple([None] * ahead + spec.shape.as_list() for spec in specs),
    )
    dataset = dataset.prefetch(2).unbatch() if ahead else dataset
    # Unlike the public `map`, this runs on the calling thread. Switching doubles a batch's cost.
    dataset = _MapDataset(
        dataset, assembled, use_inter_op_parallelism=False, preserve_cardinality=True
    )
    if isinstance(length, Endless):
        dataset = dataset.repeat()
    elif isinstance(length, int):
        # `assert_cardinality` would refuse a resumed epoch. A repeat ends on an empty pass.
        dataset = dataset.repeat().take(length)
    options = tf.data.Options()
    # Neither may TensorFlow start an epoch that nobody asked for, nor read ahead unasked.
    options.experimental_warm_start = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    if signature.is_shared_out:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def as_tensors(batches: Generator[Any, None, None]) -> Iterator[Any]:
    """In place of a tf.data iterator, whose end Keras knows by this error."""
    with closing(batches):
        for batch in batches:
            yield map_leaves(tf.constant, batch)
    raise tf.errors.OutOfRangeError(None, None, "End of sequence")


def _in_bundles(elements: Generator[tuple[Any, ...], None, None]) -> Iterator[tuple[Any, ...]]:
    """Stacks neighbours of one shape: a call from TensorFlow into Python costs a small step."""
    bundle: list[tuple[Any, ...]] = []

    def emptied() -> tuple[Any, ...]:
        stacked = tuple(np.stack(column) for column in zip(*bundle, strict=True))
        bundle.clear()
        return stacked

    with closing(elements):
        most, began = 1, monotonic()
        try:
            for flat in elements:
                if bundle and any(a.shape != b.shape for a, b in zip(flat, bundle[0], strict=True)):
                    yield emptied()
                bundle.append(flat)
                size = len(bundle) * sum(map(column_bytes, flat))
                is_full = len(bundle) >= most or size > _BUNDLE_BYTES
                if is_full or monotonic() > began + _BUNDLE_SECONDS:
                    yield emptied()
                    most, began = min(2 * most, _BUNDLE_ELEMENTS), monotonic()
        except Exception:
            if bundle:  # An error comes after every batch before it.
                yield emptied()
            raise
        if bundle:
            yield emptied()
