"""Fields as PyTorch has them."""

from typing import Any

import numpy as np
import torch

from feedline._adapters.numbers import dense_numbers, no_such_dtype
from feedline._core.ragged import Ragged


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
        # bfloat16 and the 8-bit floats come from ml_dtypes, and have the same names and bits here.
        dtype = getattr(torch, array.dtype.name, None)
        if dtype is not None and dtype.is_floating_point and dtype.itemsize == array.itemsize:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
        if array.dtype.kind in "iu":  # `ulonglong` is another name for a dtype that PyTorch has.
            return torch.from_numpy(array.view(array.dtype.name))
        raise no_such_dtype("PyTorch", array.dtype) from None


def on_device(device: Any, value: Any) -> Any:
    if device.type == "mps" and getattr(value, "dtype", None) in (np.float64, np.complex128):
        raise no_such_dtype("an MPS device", value.dtype)
    return moved(as_tensor(value), device)


def moved(value: Any, device: Any) -> Any:
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
