"""Copies tensors to a CUDA device while the training loop goes on."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from feedline._adapters.torch.tensors import moved
from feedline._core.structure import leaves, map_leaves
from feedline._runtime.threads import Workers

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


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
