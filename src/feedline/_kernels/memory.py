"""Memory for blocks, used again once the last array on it is gone.

malloc gives blocks of this size back to the system, and faulting their pages in again costs as
much as filling them.
"""

from collections import deque
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST, _LARGE, _LARGEST = 128 << 10, 8 << 20, 32 << 20
_CACHE_LINE = 64


class _Memory:
    """Bytes that start on a cache line."""

    def __init__(self, size: int) -> None:
        self.size, self.owner = size, np.empty(size + _CACHE_LINE, np.uint8)
        self.start = -(-self.owner.ctypes.data // _CACHE_LINE) * _CACHE_LINE


# A deque needs no lock, which `__del__` could not safely take.
_idle: deque[_Memory] = deque(maxlen=12)
# Such as batches of images. Fewer are kept, to bound what stays after an epoch.
_idle_large: deque[_Memory] = deque(maxlen=5)


class _Lease:
    """The base of an array, so that it lives exactly as long as any view or tensor on it."""

    def __init__(self, memory: _Memory, size: int, idle: deque[_Memory]) -> None:
        self.memory, self.give_back = memory, idle.append
        self.__array_interface__ = {
            "data": (memory.start, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        self.give_back(self.memory)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`."""
    size = prod(shape) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST or dtype.hasobject:
        return np.empty(shape, dtype)
    idle = _idle if size <= _LARGE else _idle_large
    lease = _Lease(_memory_for(size, idle), size, idle)
    return np.asarray(lease).view(dtype).reshape(shape)


def _memory_for(size: int, idle: deque[_Memory]) -> _Memory:
    for _ in range(len(idle)):
        try:
            memory = idle.pop()
        except IndexError:  # Another thread took the last one.
            break
        if size <= memory.size <= 2 * size:
            return memory
        idle.appendleft(memory)
    # Some slack lets a slightly larger block use it later.
    return _Memory(size + size // 16)
