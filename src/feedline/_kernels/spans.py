"""Copies runs of bytes, each given by its start and its size."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.padding import Index

Buffer = NDArray[np.uint8]


class Scattered(NamedTuple):
    """Buffers that count as one, so that a block may draw on many files without a copy."""

    parts: Sequence[Buffer]
    bases: Sequence[int]
    """The position of each part's first byte. They rise."""


Memory = Buffer | Scattered


def scattered(buffer: Memory) -> Scattered:
    return buffer if isinstance(buffer, Scattered) else Scattered([buffer], [0])


def join_spans(buffer: Memory, starts: Index, sizes: Index) -> Buffer:
    """The spans, one after another, in new memory."""
    if backend.native is None:
        return np.frombuffer(bytearray().join(views(buffer, starts, sizes)), np.uint8)
    joined: Buffer = backend.native.join_spans(scattered(buffer), starts, sizes)
    return joined


def spans_as_bytes(buffer: Memory, starts: Index, sizes: Index) -> list[bytes]:
    if backend.native is None:
        return list(map(bytes, views(buffer, starts, sizes)))
    values: list[bytes] = backend.native.spans_as_bytes(scattered(buffer), starts, sizes)
    return values


def views(buffer: Memory, starts: Index, sizes: Index) -> Iterator[memoryview]:
    if len(starts) != len(sizes):
        raise ValueError("each start needs one size")
    parts, bases = scattered(buffer)
    which = np.searchsorted(bases, starts, "right") - 1
    # A start before the first base picks the last entries, which hold nothing.
    within = starts - np.array([*bases, 0], np.int64)[which]
    room = np.array([*map(len, parts), -1], np.int64)[which]
    if ((which < 0) | (sizes < 0) | (sizes > room - within)).any():
        raise IndexError("a span lies outside the buffer")
    chosen = map([part.data for part in parts].__getitem__, which.tolist())
    cut: Callable[[memoryview, slice], memoryview] = memoryview.__getitem__
    return map(cut, chosen, map(slice, within.tolist(), (within + sizes).tolist()))
