"""Copies parts of a buffer, each given by its start and its size."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend

Buffer = NDArray[np.uint8]
Index = NDArray[np.int64]


def join_spans(buffer: Buffer, starts: Index, sizes: Index) -> Buffer:
    """The parts, one after another, in new memory."""
    if backend.native is None:
        return np.frombuffer(bytearray().join(views(buffer, starts, sizes)), np.uint8)
    check_spans(buffer, starts, sizes)  # Their sizes decide how much is allocated.
    out = np.empty(int(sizes.sum()), np.uint8)
    backend.native.join_spans(buffer, starts, sizes, out)
    return out


def spans_as_bytes(buffer: Buffer, starts: Index, sizes: Index) -> list[bytes]:
    if backend.native is None:
        return list(map(bytes, views(buffer, starts, sizes)))
    values: list[bytes] = backend.native.spans_as_bytes(buffer, starts, sizes)
    return values


def views(buffer: Buffer, starts: Index, sizes: Index) -> Iterator[memoryview]:
    check_spans(buffer, starts, sizes)
    return map(buffer.data.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist()))


def check_spans(buffer: Buffer, starts: Index, sizes: Index) -> None:
    if len(starts) != len(sizes):
        raise ValueError("each start needs one size")
    if ((starts < 0) | (sizes < 0) | (sizes > len(buffer) - starts)).any():
        raise IndexError("a span lies outside the buffer")
