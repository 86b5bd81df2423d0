"""Reads small files whole, one for each row."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from feedline._storage.files import File, at_once
from feedline._storage.tasks import AT_ONCE, concurrently

T = TypeVar("T")
Read = Callable[[int, int], T]
"""Is given an open file's descriptor and size."""

_LARGEST_FILE = 2 << 30
_TOO_LARGE = "it has {:,} bytes, and a row may have 2 GiB"
# Opening a pipe must not wait for a writer.
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def read_all(descriptor: int, size: int) -> bytes:
    if size > _LARGEST_FILE:
        raise OSError(errno.EFBIG, _TOO_LARGE.format(size))
    content = os.read(descriptor, size)
    while len(content) < size and (more := os.read(descriptor, size - len(content))):
        content += more
    if len(content) < size:
        raise OSError(errno.EIO, "it was cut while it was read")
    return content


def local_content(path: str) -> tuple[bytes, os.stat_result]:
    return read_local(path, read_all)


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
