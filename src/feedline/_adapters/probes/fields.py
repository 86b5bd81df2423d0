"""Which fields of an element are inputs, and which are targets."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._core.structure import Array, Path, fields, leaves, map_fields, map_leaves

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_SEQUENCE_KEYS = ("input_ids", "inputs_embeds", "input_values", "input_features")
_SAMPLED_VALUES = 20_000
_TRIED_VALUES = 1 << 18


def targets_path(element: Any) -> Path | None:
    """The second of a tuple, as `fit` has it, or a dict's key that is named like a label."""
    if isinstance(element, tuple) and len(element) > 1:
        return (1,)
    if isinstance(element, dict) and len(element) > 1:
        return next(((key,) for key in _LABEL_KEYS if key in element), None)
    return None


def inputs_and_targets(element: Any) -> tuple[Any, Any]:
    where = targets_path(element)
    targets = None if where is None else element[where[0]]
    if isinstance(element, dict):
        return {key: value for key, value in element.items() if (key,) != where}, targets
    return (element[0] if isinstance(element, tuple) else element), targets


def input_fields(element: Any) -> list[tuple[Path, Any]]:
    where = targets_path(element)
    if isinstance(element, tuple):
        return list(fields(element[0], (0,)))
    return [(path, leaf) for path, leaf in fields(element) if path[:1] != where]


def target_fields(element: Any) -> list[tuple[Path, Any]]:
    where = targets_path(element)
    return [] if where is None else list(fields(element[where[0]], where))


def ignored_mask(model: Any, batch: Any) -> str | None:
    """The key of a mask from `mask=True` that a PyTorch module takes only as `attention_mask`."""
    key, names = _own_mask(batch), _arguments(model)
    return key if "attention_mask" in names and key not in names else None


def with_attention_mask(model: Any, tensors: Any) -> Any:
    """The batch, with its mask under the name by which the module takes it."""
    if (key := _own_mask(tensors)) is None or key in _arguments(model):
        return tensors
    mask = {"attention_mask": tensors[key].long()}
    if ignored_mask(model, tensors):
        return {name: value for name, value in tensors.items() if name != key} | mask
    # A wrapper may read the mask under its own name, or pass on whatever it gets.
    is_wanted = any("attention_mask" in _arguments(module) for module in model.modules())
    return tensors | mask if is_wanted else tensors


def _own_mask(batch: Any) -> str | None:
    keys = batch if isinstance(batch, dict) and "attention_mask" not in batch else ()
    return next((f"{key}_mask" for key in _SEQUENCE_KEYS if f"{key}_mask" in keys), None)


def _arguments(module: Any) -> Collection[str]:
    with suppress(AttributeError, TypeError, ValueError):
        return forward_signature(module).parameters
    return ()


def forward_signature(module: Any) -> inspect.Signature:
    """Of a PyTorch module. The wrappers that compile and distribute it take anything."""
    if hasattr(module, "_orig_mod"):
        return forward_signature(module._orig_mod)
    if type(module).__name__.endswith("DataParallel"):
        return forward_signature(module.module)
    return inspect.signature(module.forward)


def is_numeric(value: Any) -> bool:
    """Whether it is a dense array that holds real numbers."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 0


def with_fields(element: Any, changed: dict[Path, Any]) -> Any:
    return map_fields(changed.get, element)


def rows_in(batch: Any) -> int | None:
    """None unless its fields are dense and share their first axis, flags aside."""
    sized = [leaf for leaf in leaves(batch) if getattr(leaf, "shape", ())]
    sizes = {len(leaf) if isinstance(leaf, np.ndarray) else None for leaf in sized}
    return sizes.pop() if len(sizes) == 1 else None


def first_rows(batch: Any, count: int) -> Any:
    if rows_in(batch) is None:
        return batch
    return map_leaves(lambda leaf: leaf[:count] if np.ndim(leaf) else leaf, batch)


def few_rows(batch: Any) -> Any:
    """A small batch as it is, and else enough of its rows to try a model many times."""
    rows = rows_in(batch)
    if not rows:
        return batch
    values = max(1, sum(map(np.size, leaves(batch))))
    return first_rows(batch, max(2, _TRIED_VALUES * rows // values))


@dataclass
class ValueRange:
    """The extremes of the numbers that it was given, and the first of them."""

    least: float = np.inf
    greatest: float = -np.inf
    fraction: float | None = None
    """A value that is not whole."""
    negatives: frozenset[float] = frozenset()
    """A few of the negative values: one may be the padding label, and another a mistake."""
    sample: Array = field(default_factory=lambda: np.zeros(0))

    def add(self, values: Array) -> "ValueRange":
        values = values.reshape(-1)
        if values.dtype.kind == "f" and self.fraction is None:
            broken = values[np.isfinite(values) & (values != np.floor(values))]
            self.fraction = float(broken[0]) if len(broken) else None
        low = float(np.fmin.reduce(values))
        if low < 0 and len(self.negatives) < 3:
            self.negatives |= set(map(float, np.unique(values[values < 0])[-3:]))
        self.least = min(self.least, low)
        self.greatest = max(self.greatest, float(np.fmax.reduce(values)))
        if (room := _SAMPLED_VALUES - len(self.sample)) > 0:
            spread = values[:: -(-len(values) // room)]
            self.sample = np.append(self.sample, spread[np.isfinite(spread)])
        return self
