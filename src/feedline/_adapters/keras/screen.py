"""Tells from shapes alone whether a Keras model and its loss are worth trying on a batch.

Running a model takes seconds, on JAX even a small one. Tracing is what Keras does next anyway, and
builds what Keras would build. A suspicion is never reported: it only leads to a real trial.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from feedline._adapters.probes.keras_copy import layers_in
from feedline._adapters.probes.probe import torch_random_state_kept
from feedline._core.structure import map_leaves


class _Traced(keras.Operation):
    """`compute_output_spec` of any function. It computes nothing, and changes no variable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name="feedline_trace")
        self._function = function

    def call(self, *tensors: Any) -> Any:
        return self._function(*tensors)


def may_clash(model: Any, form: Any, batch: Any, *, training: bool) -> bool:
    """`form` has the shapes and dtypes that Keras will trace with. `batch` may be None."""
    strategy = getattr(model, "_distribute_strategy", None)
    try:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(map_leaves(_symbolic, form))
        with (
            nullcontext() if strategy is None else strategy.scope(),
            # Where PyTorch cannot trace a layer, Keras runs it.
            torch_random_state_kept() if model.built else nullcontext(),
        ):
            outputs = _outputs(model, x, training)
        if model.loss:
            _Traced(_loss_of(model)).compute_output_spec(x, y, outputs, weights)
    except Exception:
        return True
    inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(batch)
    with suppress(Exception):  # A structure that only Keras itself can pair up.
        if _has_unknown_ids(model, inputs) or any(map(_is_softmax_of_one, model.layers[-1:])):
            return True
        # A weight of 0, or a mask, may hide a label that is no class.
        is_masked = weights is not None or any(map(_makes_masks, layers_in(model)))
        labels = None if is_masked else targets
        return any(_is_accepted_wrongly(*head) for head in _heads(model, outputs, y, labels))
    return False


def _loss_of(model: Any) -> Any:
    """On a model of its own. Were the real one built, `fit` would skip a draw of PyTorch's."""
    holder = keras.Model(name="feedline_trace")
    holder.output_names = getattr(model, "output_names", None)
    holder.compile(optimizer=None, loss=model.loss, jit_compile=False)
    return holder.compute_loss


def _symbolic(field: Any) -> Any:
    return keras.KerasTensor(field.shape, "string" if field.dtype == object else field.dtype.name)


def _outputs(model: Any, x: Any, training: bool) -> Any:
    """A graph of layers knows its outputs, which saves tracing a large one."""
    with suppress(Exception):
        graph = model
        if isinstance(model, keras.Sequential):
            graph = keras.Function(model.inputs[0], model.outputs[0], name="feedline_trace")
        if isinstance(graph, keras.Function):
            outputs = graph.compute_output_spec(
                keras.tree.map_structure(partial(_with_rows, None), x)
            )
            rows = keras.tree.flatten(x)[0].shape[0]
            return keras.tree.map_structure(partial(_with_rows, rows), outputs)
    return _Traced(partial(model, training=training)).compute_output_spec(x)


def _with_rows(rows: int | None, tensor: Any) -> Any:
    return keras.KerasTensor((rows, *tensor.shape[1:]), tensor.dtype)


def _has_unknown_ids(model: Any, inputs: Any) -> bool:
    first = next(layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer))
    is_graph = isinstance(model, (keras.Sequential, keras.Function))
    if not (is_graph and isinstance(first, keras.layers.Embedding)):
        return False
    return isinstance(inputs, np.ndarray) and bool(inputs.max() >= first.input_dim)


def _makes_masks(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


def _is_softmax_of_one(layer: Any) -> bool:
    is_softmax = getattr(layer, "activation", None) is keras.activations.softmax
    return is_softmax and getattr(layer, "units", None) == 1


def _heads(model: Any, outputs: Any, targets: Any, labels: Any) -> Iterator[tuple[Any, ...]]:
    """Each output, with its loss, its targets and, where they are known, their values."""
    count = len(keras.tree.flatten(outputs))

    def listed(parts: Any) -> list[Any]:
        if isinstance(parts, dict):
            names = sorted(outputs) if isinstance(outputs, dict) else model.output_names
            return [parts.get(name) for name in names]
        flat: list[Any] = keras.tree.flatten(parts)
        return flat * count if len(flat) == 1 else flat

    return zip(*map(listed, (outputs, model.loss, targets, labels)), strict=True)


def _is_accepted_wrongly(output: Any, loss: Any, target: Any, labels: Any) -> bool:
    if loss is None:
        return False
    loss = keras.losses.get(loss)
    owner = loss if hasattr(loss, "__name__") else type(loss)
    has, wanted = tuple(target.shape[1:]), tuple(output.shape[1:])
    lacks_last_axis = (*has, 1) == wanted or (*wanted, 1) == has
    if not owner.__module__.startswith("keras."):
        # Keras aligns that axis for a function, but not for a class.
        return lacks_last_axis and isinstance(loss, keras.Loss)
    name = owner.__name__.lower()
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    if "crossentropy" in name and "categorical" in name and wanted[-1] == 1:
        return True
    if name.startswith("sparse"):
        classes = output.shape[config.get("axis", -1)]
        ignored = config.get("ignore_class")
        return labels is not None and bool(((labels >= classes) & (labels != ignored)).any())
    # Scaling or resizing may leave a value a little above 1.
    if name.startswith("binary") and labels is not None and labels.max() >= 2:
        return True
    sizes = zip(has, wanted, strict=False)
    differ = len(has) != len(wanted) or any(
        None not in pair and pair[0] != pair[1] for pair in sizes
    )
    return differ and not lacks_last_axis and name != "ctc"
