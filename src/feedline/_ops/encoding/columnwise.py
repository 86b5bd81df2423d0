"""The base for built-in steps that compute on whole columns, before or after `batch`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Batches, Block, Columns, Mapped
from feedline._core.positions import Positions
from feedline._core.row_mapping import PER_ROW
from feedline._core.structure import Array, Path, field_name
from feedline.errors import DataError


class RefusedValue(Exception):
    """The first of `values` where `mask` is set is refused: `why` ends the sentence about it."""

    def __init__(self, path: Path, values: Array, mask: Array, why: str) -> None:
        super().__init__(why)
        self.index = np.unravel_index(int(mask.argmax()), mask.shape)
        value = values[self.index]
        shown = repr(value) if isinstance(value, (str, bytes)) else str(value)
        self.what = f"{field_name(path)} is {shown if len(shown) <= 60 else shown[:57] + '...'}"
        self.why = why

    def located(self, step: str, where: str) -> DataError:
        return DataError(f"{step}: {self.what} in {where}, {self.why}")


def as_column(value: Any) -> Array:
    """A field as an array, also where it is one number, one word or None."""
    return np.asarray(value, None if isinstance(value, (np.ndarray, np.generic)) else object)


@dataclass(frozen=True, eq=False, repr=False)
class ColumnWise(RowByRow):
    row_mapping = PER_ROW

    def transform(self, data: Any, leading: int) -> Any:
        """The result for fields that have `leading` axes before those of one row."""
        raise NotImplementedError

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        depth = self.batch_depth
        try:
            if isinstance(block, Columns):
                return Columns(self.transform(block.data, depth + 1), len(block))
            if isinstance(block, Batches) and isinstance(block.rows, Columns) and depth:
                rows = Columns(self.transform(block.rows.data, depth), len(block.rows))
                return replace(block, rows=rows, ragged=self.ragged_fields)
        except RefusedValue:
            pass  # Element by element, the error comes in order, whatever the size of the block.

        def result(element: Any, i: int) -> Any:
            try:
                return self.transform(element, depth)
            except RefusedValue as refused:
                where = locate(i)
                if depth and refused.index:
                    where = f"row {refused.index[0]} of the batch from {where}"
                raise refused.located(self.label, where) from None

        return Mapped(block, result, range(len(block)))
