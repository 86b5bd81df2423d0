"""How the elements that leave a step relate to those that enter it."""

from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    """Which elements of its input a step gives."""

    IDENTITY = auto()
    """Element `i` is made from element `i` of each input."""
    SUBSET = auto()
    """Some of them, none twice."""
    PERMUTATION = auto()
    """All of them, in a random order."""
    JOIN = auto()
    """Those of each input in turn."""
    GROUP = auto()
    """It gathers several into one, or takes one apart."""
    REPEAT = auto()
    """Some of them more than once."""
    UNKNOWN = auto()
    """Anything, even elements of datasets that the plan does not show."""


@dataclass(frozen=True)
class RowMapping:
    """What a step declares of its rows. Each default is the one from which least is concluded."""

    kind: Kind = Kind.UNKNOWN
    by_epoch: bool = False
    """Its order or its random draws change with the epoch."""
    by_content: bool = False
    """Values decide which elements go where, as in `filter`."""
    ignores_order: bool = False
    """It gives the same elements, in whatever order its one input comes."""
    passes_through: bool = False
    """It changes only when and where its input is computed, as `prefetch`."""
    treats_rows_alone: bool = False
    """Given part of a batch, it gives that part of what it would give for the whole."""
    splits_among_ranks: bool = False
    """Each process gets other rows."""
    needs_same_values: bool = False
    """Every rank must compute the same values for its input, not just the same rows."""
    adopts_seed: bool = True
    """False if it used its seed when it was built, so that a loaded one comes too late."""
    counted: int | None = None
    """The number of elements that the user asked it to take or to skip."""

    @property
    def makes_epochs(self) -> bool:
        """Whether it shuffles or repeats, so that a row has no one place of its own."""
        return self.kind in (Kind.PERMUTATION, Kind.REPEAT)


IDENTITY = RowMapping(Kind.IDENTITY)
SUBSET = RowMapping(Kind.SUBSET)
GROUP = RowMapping(Kind.GROUP)
PER_ROW = RowMapping(Kind.IDENTITY, ignores_order=True, treats_rows_alone=True)
PASS_THROUGH = RowMapping(Kind.IDENTITY, ignores_order=True, passes_through=True)
