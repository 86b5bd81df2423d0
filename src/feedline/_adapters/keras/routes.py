"""Chooses the public Keras interface that carries the batches.

On TensorFlow it is `tf.data`, the only one that takes a signature, which varying widths need.
Elsewhere it is a `PyDataset`, the only one that needs no second framework.
"""

from functools import partial
from typing import Any

import keras

from feedline._adapters.converted import Convert, by_element, convert_fields
from feedline._adapters.keras.counting import count_batches
from feedline._adapters.keras.feed import Feed
from feedline._adapters.keras.py_dataset import KerasBatches
from feedline._adapters.numbers import dense_numbers
from feedline._core.length import Endless, Unknown
from feedline._core.node import Node
from feedline._core.origin import warn
from feedline._core.padded import Padded
from feedline._core.structure import field_name, fields, leaves, render
from feedline._core.world import tensorflow_world
from feedline._cursor import Cursor
from feedline._runtime.looking import first_elements
from feedline.errors import PlanError


def keras_data(cursor: Cursor, steps_per_epoch: int | None, step: str) -> Any:
    data = _by_backend(cursor, steps_per_epoch, step)
    # So that `fl.check` reads the plan, and moves nothing.
    data._feedline_cursor, data._feedline_steps = cursor, steps_per_epoch
    return data


def _by_backend(cursor: Cursor, steps_per_epoch: int | None, step: str) -> Any:
    plan = cursor.prepared()[1]
    steps = steps_per_epoch or (plan.length if isinstance(plan.length, int) else None)
    if steps is None and isinstance(plan.length, Unknown):
        steps = count_batches(cursor, step)
    _check_form(plan, step)

    def feed(convert: Convert) -> Feed:
        return Feed(cursor, by_element(convert), steps, steps_per_epoch is None, step)

    if keras.backend.backend() != "tensorflow":
        _require_epoch_hooks(step)
        convert = partial(convert_fields, _field_converter(), step)
        for batch in first_elements(plan, 1):
            convert(batch)  # A field that cannot be converted is reported at this line.
        return KerasBatches(feed(lambda batch: _as_tuple(convert(batch))), _fetches_ahead())

    from feedline._adapters.keras.tf_dataset import keras_dataset
    from feedline._adapters.tensorflow import Signature

    _refuse_sharing_twice(plan, step)
    signature = Signature(plan, step)
    length = steps or (plan.length if isinstance(plan.length, Endless) else Unknown(step))
    return keras_dataset(feed(signature.flattened), signature, length)


def _require_epoch_hooks(step: str) -> None:
    if not hasattr(keras.utils.PyDataset, "on_epoch_begin"):
        raise PlanError(
            f"{step} needs Keras 3.5 or later, since Keras {keras.__version__} does not say when "
            "an epoch begins.\n  Run: pip install --upgrade keras"
        )


def _fetches_ahead() -> bool:
    """Keras sends JAX's next batch to an accelerator early. Older releases do more of that."""
    release = tuple(map(int, keras.__version__.split(".")[:2]))
    if keras.backend.backend() != "jax":
        return release < (3, 7)
    import jax

    return jax.default_backend() != "cpu" or release < (3, 16)


def _refuse_sharing_twice(plan: Node, step: str) -> None:
    """The strategy cuts each batch into one for each worker, and Keras still counts it as one."""
    workers = tensorflow_world(step)
    if plan.world and plan.world.size > 1 and workers and workers.size > 1:
        raise PlanError(
            f"{step} follows distribute, and the workers in TF_CONFIG would share out each part "
            "again, so most rows would be missed.\n  Leave out distribute(): tf.distribute gives "
            "each worker its part of a batch."
        )


def _as_tuple(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, tuple) else (batch,)


def _field_converter() -> Convert:
    if keras.backend.backend() != "jax":
        return dense_numbers
    from feedline._adapters.jax import for_jax

    return for_jax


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
