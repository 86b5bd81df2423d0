"""Maps a file into memory without keeping it open."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from feedline._core.structure import Array
from feedline._kernels import backend


class MappedFile:
    """A file as read-only bytes. The map lasts as long as any view of `content`.

    Python's `mmap` holds a handle for each map, which thousands of shards would run out of.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._map: _Map | None = None
        with open(path, "rb", buffering=0) as stream:
            size = os.fstat(stream.fileno()).st_size
            if size and sys.platform != "win32":
                self._map = _Map(stream.fileno(), size)
                self.content: Array = np.asarray(self._map)
            else:
                content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
                self.content = np.frombuffer(content, np.uint8)

    @property
    def has_failed(self) -> bool:
        """Whether the file was cut, or its disk failed, under a read. Ask after each read.

        `content` is all zeros from then on. Without the native module, the process ends instead.
        """
        return self._map is not None and self._map.has_faulted()


class _Map:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }
        self.has_faulted: Callable[[], bool] = bool
        release: Callable[[], object] = bool
        if hasattr(native := backend.native, "guard_map"):
            guard = native.guard_map(address, size)
            self.has_faulted = partial(native.has_faulted, guard)
            release = partial(native.release_guard, guard)
        # At exit, a thread may still be reading.
        weakref.finalize(self, _unmap, address, size, release).atexit = False


def _unmap(address: int, size: int, release_guard: Callable[[], object]) -> None:
    release_guard()
    _libc().munmap(address, size)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = (pointer, size, number, number, number, ctypes.c_long)
    libc.mmap.restype = pointer
    libc.munmap.argtypes = (pointer, size)
    return libc
