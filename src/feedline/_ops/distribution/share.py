"""Which rows of a batch are a rank's."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from feedline._core.positions import expand_runs
from feedline._core.structure import Array, Index
from feedline._core.world import World

Count = TypeVar("Count", int, Index)


@dataclass(frozen=True)
class Share:
    world: World
    remainder: str

    @property
    def pads(self) -> bool:
        return self.remainder == "pad"

    def part(self, rows: Count) -> Count:
        """How many rows each rank gets of a batch of `rows`."""
        return -(-rows // self.world.size) if self.pads else rows // self.world.size

    def places(self, sizes: Index) -> tuple[Index, Array]:
        """For batches of these sizes: each own row's place in its batch, and whether it is real."""
        parts = self.part(sizes)
        places, last = expand_runs(self.world.rank * parts, parts), np.repeat(sizes - 1, parts)
        return np.minimum(places, last), places <= last

    def objection(self, rows: int) -> str | None:
        """Why a batch of `rows` cannot be shared, as the end of a sentence."""
        ranks = self.world.size
        if self.part(rows) == 0:
            return f"which is too few for {ranks:,} ranks"
        if self.remainder == "error" and rows % ranks:
            return f"which do not divide among {ranks:,} ranks"
        return None
