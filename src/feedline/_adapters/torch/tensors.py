"""Fields as PyTorch has them."""

from typing import Any

import numpy as np
import torch

from feedline._adapters.numbers import dense_numbers
from feedline._core.ragged import Ragged
from feedline._core.values import UnfitValue


def as_tensor(value: Any) -> Any:
    """A tensor on the same memory; a list for text, as a `DataLoader` gives; a jagged tensor."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return _from_numpy(value)
    if isinstance(value, Ragged):
        if isinstance(value.values, Ragged) or value.dtype == object:
            return [as_tensor(row) for row in value]
        values, offsets = as_tensor(value.values), torch.from_numpy(value.offsets)
        lengths = value.lengths if len(value) else np.zeros(1, np.int64)
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
        )
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    return value.tolist() if value.dtype == object else _from_numpy(dense_numbers(value))


def _from_numpy(array: Any) -> Any:
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise UnfitValue(f"PyTorch cannot take {array.dtype}; convert it in a map") from None


def moved(value: Any, device: Any) -> Any:
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
