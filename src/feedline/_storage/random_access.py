"""Reads many files from any thread, and keeps none open: large ones by maps, small ones whole."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from feedline._core.positions import changes
from feedline._core.structure import Array, Index
from feedline._kernels import backend
from feedline._storage.files import File, Unavailable, at_once
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError

T = TypeVar("T")
Read = Callable[[int, int], T]
"""Is given an open file's descriptor and size."""

_LARGEST_FILE = 2 << 30
_TOO_LARGE = "it has {:,} bytes, and a row may have 2 GiB"
# Opening a pipe must not wait for a writer.
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_MOST_MAPS = 16_384  # A quarter of what Linux allows a process.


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
    """A map made by libc, which NumPy can view. It is unmapped with this object."""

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


_maps: dict[int, MappedFile] = {}
_watchers: dict[int, weakref.ref[File]] = {}


@contextmanager
def mapped(file: File) -> Iterator[Array]:
    """All of a file from `local_copies`, as read-only uint8. Copy what must outlast the block.

    The file is checked before and after, so one that was cut or rewritten is a `DataError`
    rather than a crash or mixed data.
    """
    if file.content is not None:
        yield np.frombuffer(file.content, np.uint8)
        return
    assert file.is_local, "pass it through local_copies first"
    file.check_unchanged()
    try:
        mapping = _map_of(file)
    except OSError as error:
        raise Unavailable(f"{file.path} cannot be mapped into memory: {error.strerror}.") from error
    try:
        yield mapping.content
    finally:  # Whatever the block made of wrong bytes, this is the cause.
        if mapping.has_failed:
            _maps.pop(id(file), None)
        file.check_unchanged()
        if mapping.has_failed:
            raise Unavailable(f"{file.path} cannot be read: it was cut, or its disk has failed.")


def _map_of(file: File) -> MappedFile:
    """A map ends with its `File`, for it keeps a deleted file's space taken."""
    mapping = _maps.get(id(file))
    if mapping is None:
        if len(_maps) >= _MOST_MAPS:
            with suppress(KeyError):  # No lock, which a fork could leave taken.
                _maps.popitem()
        mapping = _maps[id(file)] = MappedFile(file.location)
        _watchers[id(file)] = weakref.ref(file, partial(_forget, id(file)))
    return mapping


def _forget(key: int, _: object) -> None:
    _maps.pop(key, None)
    _watchers.pop(key, None)


def by_file(which: Index) -> Iterator[tuple[int, Index]]:
    """Each file number in `which`, with the positions at which it occurs."""
    order = np.argsort(which, kind="stable")
    bounds = [0, *changes(which[order]).tolist(), len(which)] if len(which) else []
    for start, stop in pairwise(bounds):
        yield int(which[order[start]]), order[start:stop]


def cut_out(content: Array, starts: Index, stops: Index) -> Iterator[memoryview]:
    """Views of these runs of bytes. The loop runs in C."""
    return map(content.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))


def read_pieces(files: Sequence[File], which: Index, starts: Index, sizes: Index) -> Array:
    """An object array of bytes: `sizes[i]` of them, from `starts[i]` of `files[which[i]]`."""
    pieces = np.empty(len(which), object)
    for number, chosen in by_file(which):
        first, stops = starts[chosen], starts[chosen] + sizes[chosen]
        with mapped(files[number]) as content:
            if first.min() < 0 or stops.max() > len(content):
                raise DataError(
                    f"{files[number].path} has {len(content):,} bytes, but a record ends at byte "
                    f"{int(stops.max()):,}."
                )
            pieces[chosen] = np.fromiter(map(bytes, cut_out(content, first, stops)), object)
    return pieces


def read_all(descriptor: int, size: int) -> bytes:
    if size > _LARGEST_FILE:
        raise OSError(errno.EFBIG, _TOO_LARGE.format(size))
    content = os.read(descriptor, size)
    while len(content) < size and (more := os.read(descriptor, size - len(content))):
        content += more
    if len(content) < size:
        raise OSError(errno.EIO, "it was cut while it was read")
    return content


def read_local(path: str, read: Read[T]) -> tuple[T, os.stat_result]:
    """What `read` makes of a regular file, and the file's status after that."""
    # Without a file object, which costs as much as reading a small image.
    descriptor = os.open(path, _READING)
    try:
        if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            raise OSError(errno.EINVAL, "it is a folder, a pipe or a device")
        return read(descriptor, status.st_size), os.fstat(descriptor)
    finally:
        os.close(descriptor)


def remote_content(file: File) -> bytes:
    if file.size > _LARGEST_FILE:
        raise file.unreadable(OSError(errno.EFBIG, _TOO_LARGE.format(file.size)))
    return file.read_ranges([(0, file.size)])[0]


def remote_contents(files: Sequence[File]) -> Iterator[bytes]:
    """Of files in one store, many at a time."""
    return concurrently(remote_content, files, at_once(files, 2 * AT_ONCE))
