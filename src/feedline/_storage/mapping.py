"""Maps a file into memory without keeping it open."""

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache
from typing import Any

import numpy as np

from feedline._core.structure import Array


def map_file(path: str | os.PathLike[str]) -> Array:
    """The file as read-only bytes. The map lasts as long as any view of it.

    Python's `mmap` holds a handle for each map, which thousands of shards would run out of.
    """
    with open(path, "rb", buffering=0) as stream:
        size = os.fstat(stream.fileno()).st_size
        if size == 0:
            return np.frombuffer(b"", np.uint8)
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, stream.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), os.fspath(path))
    return np.asarray(_Map(address, size))


class _Map:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }
        # At exit, a thread may still be reading.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = (pointer, size, number, number, number, ctypes.c_long)
    libc.mmap.restype = pointer
    libc.munmap.argtypes = (pointer, size)
    return libc
