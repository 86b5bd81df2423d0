"""64-bit hashing, on Python integers and on arrays alike. Part of the stored seed format."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Word = TypeVar("Word", int, Keys)

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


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
