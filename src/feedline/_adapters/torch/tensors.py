"""Turns fields into tensors, and moves them to a device one by one or a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline._adapters.conversion import convert_fields, dense_numbers, each_element, no_such_dtype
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


@dataclass(frozen=True)
class DenseColumns:
    """A block's columns of numbers, which move to a device whole and are cut up there."""

    columns: Any
    sizes: list[int] | None
    """Each batch's rows, or None if the elements are the rows themselves."""

    def cut(self, tensors: Any) -> Iterator[Any]:
        """Copies: views would share a version counter, and `torch.save` would write the block."""
        return transpose(map_leaves(self._pieces, tensors))

    def _pieces(self, tensor: Any) -> list[Any]:
        if self.sizes is None:
            return list(torch.unbind_copy(tensor))
        row = tensor.shape[1:]
        pieces = [tensor.new_empty((size, *row)) for size in self.sizes]
        torch.split_with_sizes_copy(tensor, self.sizes, out=pieces)  # One kernel on a GPU.
        return pieces


def dense_columns(block: Block) -> DenseColumns | None:
    """None for a block that is not just dense numbers, ready to be cut."""
    sizes = None
    if isinstance(block, Batches) and not block.ragged:
        sizes = np.diff(block.offsets).tolist()
        block = block.rows
    if not isinstance(block, Columns):
        return None
    is_dense = all(type(c) is np.ndarray and c.dtype.kind in "biufc" for c in leaves(block.data))
    return DenseColumns(block.data, sizes) if is_dense else None


def on_consumer_thread(elements: Callable[[], Iterator[Any]], count: int, size: int) -> Block:
    """A plan's last block, of `count` elements and `size` bytes. Iterating calls `elements`."""

    def compute(_: None, rows: Sequence[int]) -> Iterator[Any]:
        return elements() if rows == range(count) else map(list(elements()).__getitem__, rows)

    return Lazy(None, range(count), compute, size // max(1, count))


class CudaCopier:
    """Copies blocks to a CUDA device, through pinned memory and on a side stream.

    It keeps no buffer. PyTorch's pinned allocator notes each asynchronous copy, and does not hand
    a buffer out again before that has ended. `record_stream` does the same for the device's memory.
    """

    def __init__(self, device: Any, step: str) -> None:
        self.device, self.step = device, step
        self.stream = torch.cuda.Stream(device)

    def __call__(self, block: Block) -> Block:
        dense = dense_columns(block)
        if dense is None:
            return each_element(lambda element: self._received(*self._sent(element)), block)
        # This runs on a read-ahead thread, so the copy overlaps with earlier steps.
        tensors, arrival = self._sent(dense.columns)

        def elements() -> Iterator[Any]:
            return dense.cut(self._received(tensors, arrival))

        return on_consumer_thread(elements, len(block), block.nbytes())

    def _sent(self, arrays: Any) -> tuple[Any, Any]:
        tensors = convert_fields(as_tensor, self.step, arrays)
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            return map_leaves(self._send, tensors), self.stream.record_event()

    def _send(self, value: Any) -> Any:
        return value.pin_memory().to(self.device, non_blocking=True) if _is_dense(value) else value

    def _received(self, tensors: Any, arrival: Any) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(arrival)
        for tensor in filter(_is_dense, leaves(tensors)):
            tensor.record_stream(consumer)
        return map_leaves(lambda value: moved(value, self.device), tensors)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested
