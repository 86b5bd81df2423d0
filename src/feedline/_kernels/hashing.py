"""64-bit hashing, and a keyed permutation that answers any position in constant memory.

Both are stored formats, defined in docs/formats.md: their results must never change.
"""

from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend

Keys = NDArray[np.uint64]
Word = TypeVar("Word", int, Keys)
Index = NDArray[np.int64]
Half = NDArray[np.uint32]

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


# A Feistel network on a few bits favours some orders, so small sizes sort hashes instead.
_LARGEST_SORTED = 256
_ROUNDS = 8
_SORTED_AT_ONCE = 1024
_SLAB = 1 << 16


def mix(value: Word) -> Word:
    """SplitMix64's finaliser: a bijection on 64 bits that keeps 0 at 0."""
    word: Any = value
    word = ((word ^ (word >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    word = ((word ^ (word >> 27)) * 0x94D049BB133111EB) & MASK
    mixed: Word = word ^ (word >> 31)
    return mixed


def combine(key: int, value: int) -> int:
    """A new key from `key` and `value`. Neighbouring values give unrelated keys."""
    return mix(key ^ mix((value + GOLDEN) & MASK))


def combine_each(keys: int | Keys, values: Keys) -> Keys:
    """`combine` for every value."""
    if isinstance(keys, int):
        if values.shape == (1,):  # Python integers are ten times faster than arrays of one.
            return np.array([combine(keys, int(values[0]))], np.uint64)
        keys = np.array([keys], np.uint64)
    return mix(keys ^ mix(values + np.uint64(GOLDEN)))


# The half of `combine(key, row)` that no key changes.
_HASHED_ROWS = mix(np.arange(_LARGEST_SORTED, dtype=np.uint64) + np.uint64(GOLDEN))


def permute(positions: Index, size: int, keys: Keys) -> Index:
    """What stands at `positions` in a permutation of `range(size)`.

    `keys` holds one key, or one for each position.
    """
    if backend.native is not None:
        out = np.empty(len(positions), np.int64)
        backend.native.permute(positions, size, keys, out)
        return out
    if len(positions) == 0:
        return positions.copy()
    high = int(positions.view(np.uint64).max())  # A negative one is then the highest.
    if high >= size:
        raise IndexError("a position lies outside the permutation")
    if size <= _LARGEST_SORTED:
        return _sorted_hashes(positions, size, keys)
    first, last = int(positions.min()) // _SLAB, high // _SLAB
    if len(keys) > 1 or last - first > 1 or not _LARGEST_SORTED < len(positions) < _SLAB // 2:
        return _feistel(positions, size, keys)
    slabs = [_slab(size, int(keys[0]), number) for number in range(first, last + 1)]
    return (slabs[0] if first == last else np.concatenate(slabs))[positions - first * _SLAB]


@lru_cache(maxsize=4)
def _slab(size: int, key: int, number: int) -> Index:
    """Serves several small blocks: each of the twin's many NumPy calls hands over the GIL."""
    positions = np.arange(number * _SLAB, min((number + 1) * _SLAB, size), dtype=np.int64)
    return _feistel(positions, size, np.array([key], np.uint64))


def _sorted_hashes(positions: Index, size: int, keys: Keys) -> Index:
    # Hashing is a bijection, so there are no ties for the sorting algorithm to decide.
    if len(keys) == 1:
        return mix(keys ^ _HASHED_ROWS[:size]).argsort()[positions]
    distinct, which = np.unique(keys, return_inverse=True)
    orders = np.empty((len(distinct), size), np.uint8)
    for start in range(0, len(distinct), _SORTED_AT_ONCE):
        some = slice(start, start + _SORTED_AT_ONCE)
        orders[some] = mix(distinct[some, None] ^ _HASHED_ROWS[:size]).argsort(axis=1)
    return orders[which, positions].astype(np.int64)


def _feistel(positions: Index, size: int, keys: Keys) -> Index:
    rounds = np.arange(1, _ROUNDS + 1, dtype=np.uint64)[:, None]
    round_keys = (mix(keys + rounds * np.uint64(GOLDEN)) >> np.uint64(32)).astype(np.uint32)
    out = _network(positions, size, round_keys)
    outside = np.flatnonzero(out >= size)
    # The network permutes a slightly larger grid; applying it again walks back into range.
    while len(outside):
        own_keys = round_keys if len(keys) == 1 else round_keys[:, outside]
        out[outside] = _network(out[outside], size, own_keys)
        outside = outside[out[outside] >= size]
    return out


def _network(values: Index, size: int, round_keys: Half) -> Index:
    low_bits = ((size - 1).bit_length() + 1) // 2
    low_mask = np.uint32((1 << low_bits) - 1)
    high_count = ((size - 1) >> low_bits) + 1
    high = (values >> low_bits).astype(np.uint32)
    low = values.astype(np.uint32) & low_mask
    for first in range(0, _ROUNDS, 2):
        step = _scramble(low, round_keys[first]).astype(np.uint64)
        step *= np.uint64(high_count)
        step >>= np.uint64(32)
        high += step.astype(np.uint32)
        np.minimum(high, high - np.uint32(high_count), out=high)
        low += _scramble(high, round_keys[first + 1]) >> np.uint32(32 - low_bits)
        low &= low_mask
    out = high.astype(np.int64)
    out <<= low_bits
    out |= low
    return out


def _scramble(half: Half, key: Half) -> Half:
    value = half ^ key
    value *= np.uint32(0x7FEB352D)
    value ^= value >> np.uint32(15)
    value *= np.uint32(0x846CA68B)
    return value
