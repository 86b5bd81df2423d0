"""Turns fields into tensors, and moves them to a device one by one or a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from feedline._adapters.conversion import dense_numbers, each_element, no_such_dtype
from feedline._core.blocks import Batches, Block, Columns, Lazy
from feedline._core.ragged import Ragged
from feedline._core.structure import leaves, map_leaves, transpose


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


Arrival = Callable[[], Any]
"""Gives something that was sent to a device, and waits for it if need be."""
Send = Callable[[Any], Arrival]


def sent(send: Send, row_bytes: int, block: Block) -> Block:
    """Each element as an `Arrival`. Columns of numbers are sent whole, and cut up on the device.

    Each row counts as `row_bytes` or more towards the size of a block.
    """
    rows, sizes = block, None
    if isinstance(block, Batches) and not block.ragged:
        rows, sizes = block.rows, np.diff(block.offsets).tolist()
    if not (isinstance(rows, Columns) and all(map(_is_dense, leaves(rows.data)))):
        return each_element(send, block)
    arrival = send(rows.data)
    elements = cache(lambda: list(transpose(map_leaves(partial(_pieces, sizes), arrival()))))

    def arrivals(_: None, places: Sequence[int]) -> Iterator[Arrival]:
        return (partial(lambda place: elements()[place], place) for place in places)

    size = max(block.nbytes(), row_bytes * leaves(rows.data)[0].size)
    return Lazy(None, range(len(block)), arrivals, size // max(1, len(block)))


def _is_dense(column: Any) -> bool:
    return type(column) is np.ndarray and column.dtype.kind in "biufc"


def _pieces(sizes: list[int] | None, tensor: Any) -> list[Any]:
    """Copies: views would share a version counter, and `torch.save` would write the block."""
    if sizes is None:
        return list(torch.unbind_copy(tensor))
    if len(sizes) == 1:
        return [tensor]
    pieces = [tensor.new_empty((size, *tensor.shape[1:])) for size in sizes]
    torch.split_with_sizes_copy(tensor, sizes, out=pieces)  # One kernel on a GPU.
    return pieces
