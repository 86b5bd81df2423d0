"""Turns fields into tensors, and moves them to a device one by one or a block at a time."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from feedline._adapters.conversion import dense_numbers, each_element, no_such_dtype
from feedline._core.blocks import Batches, Block, Columns, Lazy
from feedline._core.ragged import Ragged
from feedline._core.structure import leaves, map_leaves, transpose
from feedline._runtime.threads import Workers

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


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


class CudaCopier:
    """Copies through pinned memory, on a thread of its own and on a side stream.

    It keeps no buffer. PyTorch's pinned allocator notes each asynchronous copy, and does not hand
    a buffer out again before that has ended. `record_stream` does the same for the device's memory.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._stream = device, _side_stream(device.index)
        self._thread = Workers(1)
        self._thread.submit(_allow_graph_capture)
        self.close = self._thread.close

    def send(self, tensors: Any) -> Callable[[], Any]:
        """Starts the copy, from any thread. The result gives it to the stream of its caller."""
        copy = partial(self._copy, tensors)
        copied = self._thread.submit(copy).result if self._thread.running else copy
        return lambda: self._receive(*copied())

    def _copy(self, tensors: Any) -> tuple[Any, Any]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return map_leaves(self._copy_field, tensors), self._stream.record_event()

    def _copy_field(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_nested:
            return _pinned(value).to(self._device, non_blocking=True)
        return moved(value, self._device)

    def _receive(self, tensors: Any, arrival: Any) -> Any:
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(arrival)
        for tensor in _buffers(leaves(tensors)):
            tensor.record_stream(consumer)
        return tensors


@cache
def _side_stream(index: int) -> Any:
    """One for each device, since freed memory is reused only on the stream that it came from.

    PyTorch hands its streams out in turn, by priority, so a user's own is not this one.
    """
    return torch.cuda.Stream(index, priority=-1)


def _allow_graph_capture() -> None:
    """By default, a capture fails if any other thread allocates. This exempts the calling one."""
    with suppress(OSError):  # ROCm has no such driver.
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


def _pinned(tensor: Any) -> Any:
    """NumPy copies it, since `pin_memory()` would start a team of OpenMP threads for this one."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    if tensor.numel():
        np.copyto(_bytes_of(pinned), _bytes_of(tensor.contiguous()))
    return pinned


def _bytes_of(tensor: Any) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _buffers(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list):
            yield from _buffers(value)
        elif isinstance(value, torch.Tensor):
            yield from (value.values(), value.offsets()) if value.is_nested else (value,)
