"""Seeds, and the keys that steps derive from them. Part of the stored seed format."""

from __future__ import annotations

import os
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from feedline._core.arguments import whole_number
from feedline._kernels.hashing import MASK, combine, permute


class Purpose(IntEnum):
    """Keeps the keys of different uses of one seed apart. The numbers are stored formats."""

    SHUFFLE = 1
    DRAWS = 2
    SPLIT = 3
    BUFFER = 4
    FILES = 5
    MIX = 6
    CHUNKS = 7
    RESAMPLE = 8


@dataclass(eq=False)
class Seed:
    """The only part of a plan that can change: loading a state sets a `drawn` seed.

    Datasets that share the step follow, so that two halves of one fixed shuffle stay disjoint.
    """

    value: int
    drawn: bool

    @classmethod
    def of(cls, seed: Any, step: str) -> Seed:
        if seed is None:
            # 48 bits survive JSON readers that hold numbers as doubles.
            return cls(int.from_bytes(os.urandom(6), "little"), drawn=True)
        return cls(whole_number(seed, "seed", step, least=0, most=MASK), drawn=False)

    def key(self, purpose: Purpose, *parts: int) -> int:
        return _key(int(purpose), self.value, *parts)

    def __str__(self) -> str:
        return f"seed={self.value}"


@lru_cache(maxsize=256)  # It is asked for each block.
def _key(*parts: int) -> int:
    return reduce(combine, parts)


@dataclass(frozen=True)
class FileOrder:
    """The order in which a shuffled stream reads its files."""

    key: int
    varies_by_epoch: bool

    def of(self, count: int, epoch: int) -> list[int]:
        key = combine(combine(self.key, count), epoch if self.varies_by_epoch else 0)
        order = permute(np.arange(count, dtype=np.int64), count, np.array([key], np.uint64))
        return [int(number) for number in order]
