"""Copies a Keras model that has yet to be built, whatever its constructor takes.

Keras's own ways to copy go through `get_config`, which most subclassed models lack.
"""

from types import MethodType
from typing import Any

import keras


def layers_in(layer: Any) -> list[Any]:
    """It and all within it, each once."""
    return list(layer._flatten_layers())


def unbuilt_copy(model: Any) -> Any:
    """A copy that can be built in its place, and shares what weights it has; itself if built."""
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
    stores = [store for _, store in layer._tracker.config.values()]
    copies_layers = not _is_graph(layer)
    for name, value in vars(layer).items():
        if name not in ("build", "_tracker", "_torch_params") and all(
            value is not s for s in stores
        ):
            copy = _copied(value, copies, copies_layers)
            vars(twin)[name] = twin._tracker.track(copy) if hasattr(value, "tracker") else copy
    vars(twin).get("_modules", {}).pop("_torch_params", None)
    for name, (_, store) in layer._tracker.config.items():
        for item in _copied(store, copies, copies_layers):
            if not twin._tracker.is_in_store(name, item):
                twin._tracker.add_to_store(name, item)
    return twin
