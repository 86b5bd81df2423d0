"""Stops the loops of TensorFlow and JAX, which cannot be checked, and notes tf.data's lines."""

import sys
from typing import Any

from feedline._script.frames import function_called, is_checking, script_line
from feedline._script.stop import stop_unchecked, wrap


def watch_tensorflow(tf: Any) -> None:
    wrap(tf.GradientTape, "gradient", _stop_at_gradients)
    wrap(tf.compat.v1.train.Optimizer, "compute_gradients", _stop_at_gradients)
    wrap(sys.modules["tensorflow.python.data.ops.dataset_ops"].DatasetV2, "__init__", _note_call)


def watch_jax(jax: Any) -> None:
    def stop_when_called(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        gradient = original(*arguments, **keywords)
        return lambda *given, **named: _stop_at_gradients(gradient, *given, **named)

    wrap(jax, "grad", stop_when_called)
    wrap(jax, "value_and_grad", stop_when_called)


def _stop_at_gradients(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not is_checking():
        stop_unchecked("takes gradients in a loop that feedline check does not know")
    return original(*arguments, **keywords)


def _note_call(original: Any, dataset: Any, /, *arguments: Any, **keywords: Any) -> None:
    """One call of the script's, such as `image_dataset_from_directory`, may make many steps."""
    original(dataset, *arguments, **keywords)
    called = function_called().removesuffix("V2")
    vars(dataset).update(_feedline_line=script_line(), _feedline_call=called)
