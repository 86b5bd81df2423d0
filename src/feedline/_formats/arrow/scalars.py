"""`scalars` with the exception that the text readers still catch."""

from feedline._core.spec import Spec
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._formats.arrow import convert
from feedline._formats.arrow.layouts import ArrowArray


class UnfitCell(UnfitValue):
    @property
    def position(self) -> int:
        return self.row


def scalars(array: ArrowArray, spec: Spec) -> Array:
    try:
        return convert.scalars(array, spec)
    except UnfitValue as unfit:
        raise UnfitCell(unfit.reason, row=unfit.row, cure=unfit.cure) from None
