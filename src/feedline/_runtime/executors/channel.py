"""Messages between a parent and its worker, and memory that both can map."""

import os
import socket
import struct
import tempfile
from collections.abc import Sequence

_LENGTH = struct.Struct("<Q")

ROW, CANCEL = 0, 1
"""The numbers in a worker's status page: the row that it is on, and whether it should stop."""
STATUS_BYTES = 16


def nameless_file(size: int) -> int:
    """A file that has no name, so that nothing is left however its holders end."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("feedline")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def send(link: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    header = _LENGTH.pack(len(message))
    if descriptors:
        socket.send_fds(link, [header], descriptors)
        link.sendall(message)
    elif len(message) < 1 << 16:
        link.sendall(header + message)
    else:
        link.sendall(header)
        link.sendall(message)


def receive(link: socket.socket) -> tuple[bytearray, list[int]]:
    """Raises `EOFError` if the other side has gone."""
    header, descriptors, _, _ = socket.recv_fds(link, _LENGTH.size, 1)
    (length,) = _LENGTH.unpack(header + _exactly(link, _LENGTH.size - len(header)))
    return _exactly(link, length), descriptors


def _exactly(link: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (got := link.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[got:]
    return data
