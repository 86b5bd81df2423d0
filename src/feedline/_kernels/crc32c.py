"""CRC-32C, rotated and offset as TFRecord files hold it."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.copying import Index, Memory, join_spans, scattered, views

Checksums = NDArray[np.uint32]

_PIECE = 32
_ALL_ONES = np.uint32(0xFFFFFFFF)


def checksums(buffer: Memory, starts: Index, sizes: Index) -> Checksums:
    """The checksum of each of these parts of `buffer`."""
    out = np.empty(len(starts), np.uint32)
    if backend.native is not None:
        backend.native.checksums(scattered(buffer), starts, sizes, out)
    elif len(starts):
        crc = _crcs(buffer, starts, sizes)
        out[:] = (crc >> np.uint32(15) | crc << np.uint32(17)) + np.uint32(0xA282EAD8)
    return out


def intact(buffer: Memory, starts: Index, sizes: Index) -> NDArray[np.bool_]:
    """For each part, whether the four bytes after it are its checksum."""
    stored = join_spans(buffer, starts + sizes, np.full(len(starts), 4, np.int64)).view("<u4")
    same: NDArray[np.bool_] = checksums(buffer, starts, sizes) == stored
    return same


def _crcs(buffer: Memory, starts: Index, sizes: Index) -> Checksums:
    """A CRC is linear, so all pieces of all parts are worked on at once, and then added up."""
    parts, counts = views(buffer, starts, sizes), sizes // _PIECE + 1
    ends = np.cumsum(counts)
    # Zeros in front add nothing.
    padded = bytearray(int(ends[-1]) * _PIECE)
    for part, end in zip(parts, (ends * _PIECE).tolist(), strict=True):
        padded[end - len(part) : end] = part
    crcs = np.zeros(int(ends[-1]), np.uint32)
    for words in np.frombuffer(padded, "<u4").reshape(len(crcs), -1).T:
        crcs = _applied(_zeros_table(2), crcs ^ words)
    following = (np.repeat(ends, counts) - 1 - np.arange(len(crcs))) * _PIECE
    total = np.bitwise_xor.reduceat(_after_zeros(crcs, following), ends - counts)
    result: Checksums = total ^ _after_zeros(np.full(len(sizes), _ALL_ONES), sizes) ^ _ALL_ONES
    return result


def _after_zeros(crcs: Checksums, counts: Index) -> Checksums:
    """Each register, changed in place, after its count of zero bytes."""
    for power in range(int(counts.max()).bit_length()):
        if len(chosen := np.flatnonzero(counts & (1 << power))):
            crcs[chosen] = _applied(_zeros_table(power), crcs[chosen])
    return crcs


def _applied(table: Checksums, crcs: Checksums) -> Checksums:
    result: Checksums = table[0].take(crcs & 255)
    for byte in (1, 2, 3):
        result ^= table[byte].take(crcs >> np.uint32(8 * byte) & 255)
    return result


@cache
def _zeros_table(power: int) -> Checksums:
    """What each value of each of a register's four bytes becomes after `2**power` zero bytes."""
    if power:
        return _applied(_zeros_table(power - 1), _zeros_table(power - 1))
    table: Checksums = np.arange(256, dtype=np.uint32) << np.array([[0], [8], [16], [24]], "u4")
    for _ in range(8):
        table = table >> np.uint32(1) ^ (table & np.uint32(1)) * np.uint32(0x82F63B78)
    return table
