"""Tries a Keras model without building it or changing a variable."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from feedline._adapters.conversion import dense_numbers
from feedline._adapters.probes.probe import Head, LossKind, Probe
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Path, leaves, map_leaves

_KINDS = {
    LossKind.CLASSES: ("sparsecategorical",),
    LossKind.DISTRIBUTION: ("categoricalcrossentropy", "categoricalfocal"),
    LossKind.BINARY: ("binary",),
    LossKind.ELEMENTWISE: ("meansquared", "meanabsolute", "huber", "logcosh", "poisson"),
}


class KerasProbe(Probe):
    """A Keras model on any backend, by default with the loss that it was compiled with."""

    given = None

    def __init__(self, model: Any, loss: Any) -> None:
        super().__init__(model, getattr(model, "loss", None) if loss is None else loss)
        if not model.built:
            try:
                self.model = _unbuilt_twin(model)
            except Exception as error:
                self.unusable = f"trying the model would build it, and it has no config ({error})"

    def convert(self, value: Any) -> Any:
        backend = keras.backend.backend()
        if backend == "tensorflow":
            import tensorflow as tf

            if isinstance(value, Ragged):
                return tf.RaggedTensor.from_row_splits(self.convert(value.values), value.offsets)
            if value.dtype == object:
                return tf.reshape([item or "" for item in value.flat], value.shape)
        if backend == "jax":
            from feedline._adapters.jax import for_jax

            value = for_jax(value)
        array = dense_numbers(value)
        return keras.ops.convert_to_tensor(array)

    def to_numpy(self, value: Any) -> Any:
        if not keras.ops.is_tensor(value):
            return value
        is_half = keras.backend.standardize_dtype(value.dtype) == "bfloat16"
        return keras.ops.convert_to_numpy(keras.ops.cast(value, "float32") if is_half else value)

    def declared_inputs(self, inputs: Any) -> list[Spec]:
        try:
            declared = list(self.model.inputs or ())
        except (AttributeError, ValueError):
            return []
        if isinstance(inputs, dict):
            given = getattr(self.model, "input", None)  # A `Sequential` may have none.
            by_name = given if isinstance(given, dict) else {}
            by_name = by_name or {tensor.name: tensor for tensor in declared}
            declared = [by_name[key] for key in inputs if key in by_name]
        if len(declared) != len(leaves(inputs)) or any(t.dtype == "bfloat16" for t in declared):
            return []
        return [Spec(t.shape, object if t.dtype == "string" else t.dtype) for t in declared]

    def forward(self, inputs: Any) -> Any:
        tensors = map_leaves(self.convert, inputs)
        # A custom layer may change its state in any call. Trainable weights are left alone.
        kept = [(v, keras.ops.copy(v)) for v in self.model.non_trainable_variables]
        try:
            outputs = self.model(
                list(tensors) if type(tensors) is tuple else tensors, training=False
            )
            return self._as_numpy(outputs)
        finally:
            for variable, value in kept:
                variable.assign(value)

    def heads(self, outputs: Any, targets: Any) -> list[Head]:
        names = getattr(self.model, "output_names", None)
        if isinstance(targets, dict) and names and not isinstance(outputs, dict):
            listed = outputs if isinstance(outputs, tuple) else (outputs,)
            outputs = dict(zip(names, listed, strict=False))
        return super().heads(outputs, targets)

    def _takes_all_outputs(self) -> bool:
        return False

    def _loss_for(self, path: Path, number: int) -> Any:
        names = getattr(self.model, "output_names", None)
        if isinstance(self.loss, dict) and names and not (path and path[0] in self.loss):
            return self.loss.get(names[number])
        return super()._loss_for(path, number)

    def _head(self, path: Path, output: Any, target: Any, loss: Any) -> Head:
        if loss is None:
            return Head(path, output, target)
        loss = keras.losses.get(loss)
        config = loss.get_config() if isinstance(loss, keras.Loss) else {}
        return replace(
            super()._head(path, output, target, loss),
            kind=_kind_of(loss),
            class_axis=config.get("axis", -1),
            ignored=config.get("ignore_class"),
        )

    def _run(self, loss: Any, output: Any, target: Any) -> Array:
        output, target = self.convert(output), self.convert(target)
        if not isinstance(loss, keras.Loss):
            # As `fit` does, which wraps a function in a `Loss` that aligns a last axis of 1.
            target = keras.ops.cast(target, output.dtype)
            output, target = _aligned(output, target), _aligned(target, output)
        return np.asarray(self.to_numpy(loss(target, output)))

    @property
    def may_mask_targets(self) -> bool:
        losses: Any = self.loss if isinstance(self.loss, (list, tuple, dict)) else [self.loss]
        losses = losses.values() if isinstance(losses, dict) else losses
        return any(loss and _kind_of(keras.losses.get(loss)) is LossKind.OTHER for loss in losses)


def _aligned(tensor: Any, other: Any) -> Any:
    lacks_axis = len(tensor.shape) == 1 and len(other.shape) == 2 and other.shape[-1] == 1
    return keras.ops.expand_dims(tensor, -1) if lacks_axis else tensor


def _unbuilt_twin(model: Any) -> Any:
    if isinstance(model, keras.Sequential):
        return keras.models.clone_model(model)
    return type(model).from_config(model.get_config())


def _kind_of(loss: Any) -> LossKind:
    owner = loss if hasattr(loss, "__name__") else type(loss)
    if not str(owner.__module__).startswith("keras."):
        return LossKind.OTHER
    name = owner.__name__.lower().replace("_", "")
    return next(
        (kind for kind, starts in _KINDS.items() if name.startswith(starts)), LossKind.OTHER
    )
