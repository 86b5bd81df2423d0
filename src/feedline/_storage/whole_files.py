"""Reads small files whole, one for each row."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence

from feedline._storage.files import File, at_once
from feedline._storage.tasks import AT_ONCE, concurrently

_LARGEST_FILE = 2 << 30
_TOO_LARGE = "it has {:,} bytes, and a row may have 2 GiB"
# Opening a pipe must not wait for a writer.
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def local_content(path: str) -> tuple[bytes, os.stat_result]:
    """With the file's status after the read."""
    # Without a file object, which costs as much as reading a small image.
    handle = os.open(path, _READING)
    try:
        if not stat.S_ISREG((status := os.fstat(handle)).st_mode):
            raise OSError(errno.EINVAL, "it is a folder, a pipe or a device")
        if (size := status.st_size) > _LARGEST_FILE:
            raise OSError(errno.EFBIG, _TOO_LARGE.format(size))
        content = os.read(handle, size)
        while len(content) < size and (more := os.read(handle, size - len(content))):
            content += more
        return content, os.fstat(handle)
    finally:
        os.close(handle)


def remote_content(file: File) -> bytes:
    if file.size > _LARGEST_FILE:
        raise file.unreadable(OSError(errno.EFBIG, _TOO_LARGE.format(file.size)))
    return file.read_ranges([(0, file.size)])[0]


def remote_contents(files: Sequence[File]) -> Iterator[bytes]:
    """Of files in one store, many at a time."""
    return concurrently(remote_content, files, at_once(files, 2 * AT_ONCE))
