"""`enumerate`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from feedline._core.arguments import whole_number
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, zipped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.positions import LONGEST, Positions
from feedline._core.row_mapping import IDENTITY
from feedline._core.spec import Spec
from feedline._core.structure import Path


def enumerate(self: D, start: int = 0) -> D:
    """Pairs each element with its position in the epoch, as `(position, element)`.

    >>> fl.range(10, 13).enumerate().to_numpy()
    (array([0, 1, 2]), array([10, 11, 12]))
    """
    start = whole_number(start, "start", "enumerate", least=-LONGEST, most=LONGEST // 2)
    return self._then(Enumerate(self._plan, start))


@dataclass(frozen=True, eq=False, repr=False)
class Enumerate(RowByRow):
    """Pairs each element with its position."""

    start: int

    name = "enumerate"
    row_mapping = IDENTITY
    decides_order: ClassVar[bool] = True

    def arguments(self) -> str:
        return str(self.start or "")

    @cached_property
    def spec(self) -> Any:
        return (Spec((), "int64"), self.input.spec)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset((1, *path) for path in self.input.ragged_fields)

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return zipped((Columns(at.index + self.start, len(at)), block))
