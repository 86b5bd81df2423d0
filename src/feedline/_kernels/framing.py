"""The frame of a TFRecord record: a length, its checksum, the payload, and its checksum."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.copying import Buffer, Index, Memory, join_spans, scattered, views

LENGTH, HEADER, FOOTER = 8, 12, 4
FRAME = HEADER + FOOTER


class Stop(IntEnum):
    """Why no further record was found."""

    NEEDS_MORE = 0
    BAD_LENGTH = 1
    TOO_LONG = 2


def checksums(buffer: Memory, starts: Index, sizes: Index) -> NDArray[np.uint32]:
    """The CRC-32C of each of these parts of `buffer`, rotated and offset as the files hold it."""
    if backend.native is not None:
        out = np.empty(len(starts), np.uint32)
        backend.native.checksums(scattered(buffer), starts, sizes, out)
        return out
    import google_crc32c

    parts = map(bytes, views(buffer, starts, sizes))
    crcs = np.fromiter(map(google_crc32c.value, parts), np.uint32, len(starts))
    return (crcs >> 15 | crcs << 17) + np.uint32(0xA282EAD8)


def intact(buffer: Memory, starts: Index, sizes: Index) -> NDArray[np.bool_]:
    """For each part, whether the four bytes after it are its checksum."""
    stored = join_spans(buffer, starts + sizes, np.full(len(starts), FOOTER, np.int64)).view("<u4")
    same: NDArray[np.bool_] = checksums(buffer, starts, sizes) == stored
    return same


def record_bounds(buffer: Buffer, longest: int) -> tuple[Index, Stop]:
    """Where each whole record starts, and where the last one ends. Lengths are verified."""
    if backend.native is not None:
        found, why = backend.native.record_bounds(buffer, longest)
        return found, Stop(why)
    view, bounds, stop = buffer.data, [0], Stop.NEEDS_MORE
    while (start := bounds[-1]) + HEADER <= len(view):
        length = int.from_bytes(view[start : start + LENGTH], "little")
        if length > longest:
            stop = Stop.TOO_LONG
        if length > longest or start + FRAME + length > len(view):
            break
        bounds.append(start + FRAME + length)
    starts = np.array(bounds, np.int64)
    headers = starts[starts + HEADER <= len(view)]
    sound = intact(buffer, headers, np.full(len(headers), LENGTH, np.int64))
    return (starts, stop) if sound.all() else (starts[: sound.argmin() + 1], Stop.BAD_LENGTH)
