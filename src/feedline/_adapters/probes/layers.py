"""What the layers of a model were given in one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod
from typing import Any

import numpy as np

from feedline._core.structure import Array

# The data meets its first weights early, and later activations can be large.
_CALLS_KEPT, _MOST_VALUES = 48, 1 << 22


class Role(Enum):
    """What a layer does with its input."""

    WEIGHTS = auto()
    EMBEDDING = auto()
    NORM = auto()
    BATCH_NORM = auto()
    OTHER = auto()
    """Any other use of variables, such as a learnt scale."""


@dataclass
class Call:
    """One call of a layer."""

    name: str
    role: Role
    shape: tuple[int, ...]
    """Of its input."""
    trained: list[Any]
    """The framework's own variables, of those that training would change."""
    table_size: int = 0
    """How many ids an embedding has."""
    channel_axis: int | None = None
    """Of a convolution or a batch normalisation."""
    is_time_first: bool = False
    """Whether it takes axis 0 for the steps of a sequence."""
    is_frozen: bool = False
    """Whether a batch normalisation keeps its statistics in training too."""
    values: Array | None = None


class BeyondEmbedding(BaseException):
    """Not an `Exception`, so that no model catches it and no framework rewords it."""

    def __init__(self, call: Call, found: float) -> None:
        self.call, self.found = call, found


@dataclass
class Calls:
    """The calls of one forward pass, in order."""

    keeps_values: bool = False
    made: list[Call] = field(default_factory=list)

    def add(self, call: Call, values: Callable[[], Array]) -> None:
        """Comes before the layer runs: JAX looks up a bad id in silence, and CUDA breaks on it."""
        is_early = len(self.made) < _CALLS_KEPT and prod(call.shape) <= _MOST_VALUES
        if call.role is Role.EMBEDDING or (self.keeps_values and is_early):
            call.values = np.array(values())
        self.made.append(call)
        if call.role is Role.EMBEDDING and call.values is not None and call.values.size:
            least, greatest = call.values.min(), call.values.max()
            if greatest >= call.table_size or least <= -1:
                raise BeyondEmbedding(call, greatest if greatest >= call.table_size else least)

    def given(self, value: float) -> list[Call]:
        """The calls whose input holds this value of the data, as it was."""
        return [
            call
            for call in self.made
            if call.values is not None and np.isclose(call.values, value, 1e-6, 0).any()
        ]

    def is_normalised(self, call: Call) -> bool:
        """Whether a normalisation comes straight after it."""
        at = next(i for i, other in enumerate(self.made) if other is call)
        return any(c.role in (Role.NORM, Role.BATCH_NORM) for c in self.made[at + 1 : at + 2])
