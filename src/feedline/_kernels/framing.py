"""Finds TFRecord records: a length, its checksum, the payload, and the payload's checksum."""

from enum import IntEnum

import numpy as np

from feedline._kernels import backend
from feedline._kernels.copying import Buffer, Index
from feedline._kernels.crc32c import intact

LENGTH, HEADER, FOOTER = 8, 12, 4
FRAME = HEADER + FOOTER


class Stop(IntEnum):
    """Why no further record was found."""

    NEEDS_MORE = 0
    BAD_LENGTH = 1
    TOO_LONG = 2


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
