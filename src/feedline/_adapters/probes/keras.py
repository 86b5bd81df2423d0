"""Tries a Keras model without building it or changing a variable."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from feedline._adapters.callers import is_keras_own
from feedline._adapters.conversion import dense_numbers
from feedline._adapters.probes.fields import inputs_and_targets
from feedline._adapters.probes.probe import (
    Call,
    Calls,
    Head,
    LossKind,
    Probe,
    Role,
    Weights,
    torch_random_state_kept,
)
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Path, leaves, map_leaves
from feedline._core.values import own

_KINDS = {
    LossKind.CLASSES: ("sparsecategorical",),
    LossKind.DISTRIBUTION: ("categoricalcrossentropy", "categoricalfocal"),
    LossKind.BINARY: ("binary",),
    LossKind.ELEMENTWISE: ("meansquared", "meanabsolute", "huber", "logcosh", "poisson"),
}
# `Normalization` does nothing until it is adapted, and the other works on weights.
_NOT_NORMS = ("Normalization", "SpectralNormalization")


class KerasProbe(Probe):
    """A Keras model on any backend, by default with the loss that it was compiled with."""

    framework = "keras"
    given = None

    def __init__(self, model: Any, loss: Any) -> None:
        super().__init__(model, getattr(model, "loss", None) if loss is None else loss)
        for name in ("train_step", "compute_loss"):
            if loss is None and not is_keras_own(getattr(model, name, keras.Model)):
                self.unusable = f"the model has a {name} of its own; pass loss= to try it anyway"
        try:
            self.model = _unbuilt_copy(model)
        except Exception as error:
            self.unusable = f"trying the model would build it, and it cannot be copied ({error})"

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
        return keras.ops.convert_to_tensor(dense_numbers(value))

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

    def trainable(self) -> list[Any]:
        return [v for v in self.model.trainable_variables if v.constraint is None]

    def forward(
        self, batch: Any, calls: Calls | None = None, weights: Weights | None = None
    ) -> Any:
        tensors = map_leaves(self.convert, inputs_and_targets(own(batch))[0])
        inputs = list(tensors) if type(tensors) is tuple else tensors
        # Variables cannot be made within a stateless scope, so the first call builds them outside.
        scope = self._state_kept() if weights is None else keras.StatelessScope(weights)
        with _global_seed_kept(), scope, self._watched(calls or Calls()):
            outputs = self.model(inputs, training=weights is not None)
            has_logits = any(hasattr(one, "_keras_logits") for one in keras.tree.flatten(outputs))
            self.recovers_logits = has_logits and keras.backend.backend() == "tensorflow"
            return self._as_numpy(outputs)

    @contextmanager
    def _state_kept(self) -> Iterator[None]:
        """A custom layer may change its state in any call. Trainable weights are left alone."""
        state = [*self.model.non_trainable_variables, *self.model.metrics_variables]
        for layer in layers_in(self.model):  # Keras does not list these among the variables.
            if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
                state += keras.tree.flatten(layer.states)
        kept = [(variable, keras.ops.copy(variable)) for variable in state]
        try:
            yield
        finally:
            for variable, value in kept:
                variable.assign(value)

    @contextmanager
    def _watched(self, calls: Calls) -> Iterator[None]:
        """Keras has no hooks, so each layer's `call` is shadowed for the time."""
        layers = [layer for layer in layers_in(self.model) if "call" not in vars(layer)]
        for layer in layers:
            vars(layer)["call"] = partial(self._call_layer, layer, layer.call, calls)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["call"]

    def _call_layer(self, layer: Any, call: Any, calls: Calls, /, *args: Any, **kwargs: Any) -> Any:
        is_own = is_keras_own(call) and not isinstance(layer, keras.Model)
        if is_own and "training" in kwargs and not isinstance(layer, keras.layers.Dropout):
            kwargs["training"] = False
        role = _role(layer, is_own)
        first: Any = next(iter(keras.tree.flatten([args, kwargs])), None)
        if role is not None and _is_concrete(first):
            trained = [v for v in layer.trainable_variables if v.constraint is None]
            title = f"{type(layer).__name__} {layer.name!r}"
            found = Call(title, role, tuple(first.shape), trained)
            found.table_size = layer.input_dim if role is Role.EMBEDDING else 0
            if role is Role.BATCH_NORM:
                found.channel_axis, found.is_frozen = layer.axis, not layer.trainable
            elif hasattr(layer, "kernel_size") and hasattr(layer, "data_format"):
                found.channel_axis = -1 if layer.data_format == "channels_last" else 1
            calls.add(found, partial(self.to_numpy, first))
        return call(*args, **kwargs)

    def heads(self, outputs: Any, batch: Any) -> list[Head]:
        names = getattr(self.model, "output_names", None)
        is_named = isinstance(inputs_and_targets(batch)[1], dict)
        if is_named and names and not isinstance(outputs, dict):
            listed = outputs if isinstance(outputs, tuple) else (outputs,)
            outputs = dict(zip(names, listed, strict=False))
        return super().heads(outputs, batch)

    def _takes_all_outputs(self) -> bool:
        return False

    def _loss_for(self, path: Path, number: int) -> Any:
        names = getattr(self.model, "output_names", None)
        if isinstance(self.loss, dict) and names and not (path and path[0] in self.loss):
            return self.loss.get(names[number])
        return super()._loss_for(path, number)

    def _head(self, path: Path | None, output: Any, target: Any, loss: Any) -> Head:
        if loss is None:
            return Head(path, output, target)
        loss = keras.losses.get(loss)
        config = loss.get_config() if isinstance(loss, keras.Loss) else {}
        return replace(
            super()._head(path, output, target, loss),
            kind=kind_of(loss),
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
        losses = keras.tree.flatten(self.loss)
        return any(loss and kind_of(keras.losses.get(loss)) is LossKind.OTHER for loss in losses)


def _aligned(tensor: Any, other: Any) -> Any:
    lacks_axis = len(tensor.shape) == 1 and len(other.shape) == 2 and other.shape[-1] == 1
    return keras.ops.expand_dims(tensor, -1) if lacks_axis else tensor


@contextmanager
def _global_seed_kept() -> Iterator[None]:
    """A layer that draws without a seed gets a generator of its own, the same in each pass."""
    kept = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute(
        "global_seed_generator", keras.random.SeedGenerator(0, name="check")
    )
    try:
        with torch_random_state_kept():
            yield
    finally:
        global_state.set_global_attribute("global_seed_generator", kept)


def _is_concrete(value: Any) -> bool:
    """Keras builds a model by calling it on tensors that have no values."""
    is_dense = keras.ops.is_tensor(value) and not hasattr(value, "row_splits")
    is_traced = "Tracer" in type(value).__name__ or "Symbolic" in type(value).__name__
    return is_dense and not is_traced and not in_symbolic_scope()


def _role(layer: Any, is_own: bool) -> Role | None:
    name = type(layer).__name__
    if is_own and isinstance(layer, keras.layers.Embedding):
        return Role.EMBEDDING
    if is_own and name.endswith("Normalization") and name not in _NOT_NORMS:
        return Role.BATCH_NORM if name == "BatchNormalization" else Role.NORM
    inner = {id(v) for other in layers_in(layer)[1:] for v in other.weights}
    is_innermost = isinstance(layer, keras.layers.RNN) or not inner
    if is_own and is_innermost and any(len(variable.shape) > 1 for variable in layer.weights):
        return Role.WEIGHTS
    return Role.OTHER if any(id(v) not in inner for v in layer.trainable_variables) else None


def kind_of(loss: Any) -> LossKind:
    owner = loss if hasattr(loss, "__name__") else type(loss)
    if not is_keras_own(owner):
        return LossKind.OTHER
    name = owner.__name__.lower().replace("_", "")
    kinds = (kind for kind, starts in _KINDS.items() if name.startswith(starts))
    return next(kinds, LossKind.OTHER)


def layers_in(layer: Any) -> list[Any]:
    """It and all within it, each once."""
    return list(layer._flatten_layers())


def _unbuilt_copy(model: Any) -> Any:
    """A copy that can be built in its place, and shares what weights it has; itself if built.

    Keras's own ways to copy go through `get_config`, which most subclassed models lack.
    """
    if _is_graph(model) or all(layer.built for layer in layers_in(model)):
        return model
    return _copied(model, {})


def _is_graph(layer: Any) -> bool:
    """Whether it runs the very layers that it was made of, which are built already."""
    return isinstance(getattr(layer, "_functional", layer), keras.Function)


def _copied(value: Any, copies: dict[int, Any], copies_layers: bool = True) -> Any:
    if isinstance(value, keras.Layer) and copies_layers:
        return copies[id(value)] if id(value) in copies else _copied_layer(value, copies)
    if isinstance(value, MethodType) and isinstance(value.__self__, keras.Layer):
        return MethodType(value.__func__, _copied(value.__self__, copies, copies_layers))
    if isinstance(value, dict):
        return {key: _copied(item, copies, copies_layers) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind) and not hasattr(value, "_fields"):
            return kind(_copied(item, copies, copies_layers) for item in value)
    return value


def _copied_layer(layer: Any, copies: dict[int, Any]) -> Any:
    # `__new__` binds `build` to the new layer, and a tracker lists that layer's own weights.
    twin = copies[id(layer)] = layer.__new__(type(layer))
    vars(twin).pop("_tracker", None)
    twin._initialize_tracker()
    stores = {id(store) for _, store in layer._tracker.config.values()}
    copies_layers = not _is_graph(layer)
    for name, value in vars(layer).items():
        if name not in ("build", "_tracker", "_torch_params") and id(value) not in stores:
            copy = _copied(value, copies, copies_layers)
            vars(twin)[name] = twin._tracker.track(copy) if hasattr(value, "tracker") else copy
    vars(twin).get("_modules", {}).pop("_torch_params", None)
    for name, (_, store) in layer._tracker.config.items():
        for item in _copied(store, copies, copies_layers):
            if not twin._tracker.is_in_store(name, item):
                twin._tracker.add_to_store(name, item)
    return twin
