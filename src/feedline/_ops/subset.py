"""`subset`."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from feedline._core.arguments import flag
from feedline._core.bases import ListedRows
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import unit_of
from feedline._core.origin import here
from feedline._core.positions import NO_ROWS, changes
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.structure import Index
from feedline._core.values import UnfitValue, as_array
from feedline._ops.requirements import finite_length
from feedline.errors import PlanError


def subset(self: D, indices_or_mask: ArrayLike, *, allow_overlap: bool = False) -> D:
    """The elements at these positions, in this order, or those where a mask is true.

    Unlike `filter`, it keeps the length known and the shuffle exact. `allow_overlap` is as in
    `take`.

    >>> fl.range(10, 15).subset([4, 0, 0]).to_numpy()
    array([14, 10, 10])
    """
    step = here("subset")
    count = finite_length(self._plan, step)
    try:
        chosen = as_array(indices_or_mask)
    except UnfitValue as error:
        raise PlanError(f"{step} cannot use its indices or mask: {error}.") from None
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise PlanError(
            f"{step} needs a flat list of integers or of booleans, but got {chosen.dtype} of "
            f"shape {chosen.shape}."
        )
    if chosen.dtype == bool:
        if len(chosen) != count:
            raise PlanError(
                f"{step} got a mask of {len(chosen):,} values for {count:,} {unit_of(self._plan)}."
            )
        chosen = np.flatnonzero(chosen)
    outside = chosen[(chosen < -count) | (chosen >= count)]
    if len(outside):
        raise PlanError(
            f"{step} got index {outside[0]}, but there are {count:,} {unit_of(self._plan)}."
        )
    rows = chosen.astype(np.int64)
    rows[rows < 0] += count
    return self._then(Subset(self._plan, rows, flag(allow_overlap, "allow_overlap", "subset")))


@dataclass(frozen=True, eq=False, repr=False)
class Subset(ListedRows):
    """The elements at the positions that the user listed."""

    allow_overlap: bool = field(default=False, metadata={"affects_results": False})

    name = "subset"

    def arguments(self) -> str:
        return f"{len(self.chosen):,} indices"

    @cached_property
    def keeps_order(self) -> bool:
        return bool((np.diff(self.chosen) >= 0).all())

    @cached_property
    def row_mapping(self) -> RowMapping:
        rows = self.chosen if self.keeps_order else np.sort(self.chosen)
        kind = Kind.REPEAT if (rows[1:] == rows[:-1]).any() else Kind.SUBSET
        return RowMapping(kind, keeps="chosen", reorders=not self.keeps_order)

    def _seams(self, stop: int) -> Index:
        if not len(rows := self.chosen[:stop]):
            return NO_ROWS
        return changes(
            np.searchsorted(self.input.series.seams(int(rows.max()) + 1), rows, side="right")
        )

    @property
    def series(self) -> Series:
        series = super().series
        if not series.footprints or self.keeps_order:
            return series
        return replace(series, footprints=series.scrambled(self.label).footprints)
