"""A distributed plan as all of its ranks see it, so that each of them comes to the same verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.bases import Remap, RowByRow
from feedline._core.blocks import Block, Items
from feedline._core.node import Node
from feedline._core.padded import Padded
from feedline._core.positions import Positions
from feedline._core.ragged import take_rows
from feedline._core.stage import Run
from feedline._core.structure import map_leaves
from feedline._core.world import World
from feedline._ops.caching.cache import Cache
from feedline._ops.distribution.cutting import Cutter
from feedline._ops.distribution.distribute import Distribute


def unpadded(element: Any) -> Any:
    """What a model gets of an element, or of its spec."""
    return element.data if isinstance(element, Padded) else element


def real_rows(element: Any, mask: Any = None) -> Any:
    """Without the rows that only fill a part up, which would pass for duplicates."""
    if mask is None and isinstance(element, Padded):
        mask = element.mask
    # A function that was given `data, mask` hands them on as a plain pair.
    is_pair = type(element) is tuple and len(element) == 2 and _is_mask(element[1], mask)
    data = element[0] if is_pair else unpadded(element)
    if mask is None or mask.ndim != 1 or mask.all():
        return data
    rows = np.flatnonzero(mask)
    return map_leaves(
        lambda v: take_rows(v, rows) if getattr(v, "shape", ())[:1] == mask.shape else v, data
    )


def _is_mask(value: Any, mask: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == bool and np.array_equal(value, mask)


@dataclass(frozen=True)
class Ranks:
    whole: Node
    """Gives the global batches."""
    step: Distribute
    later: tuple[RowByRow, ...]
    """What each rank does to its part, from first to last."""
    is_one_pass: bool = False
    """Whether `whole` is cut from an endless plan, so that its short last batch never comes."""

    @classmethod
    def of(cls, plan: Node) -> Ranks | None:
        """None also where a later step joins or regroups the parts."""
        after = []
        while isinstance(plan, (RowByRow, Remap, Cache)) or plan.row_mapping.passes_through:
            after.append(plan)
            plan = plan.inputs[0]
        if not isinstance(plan, Distribute):
            return None
        whole, later = plan.input, []
        for node in reversed(after):
            if isinstance(node, Remap):
                whole = node.with_inputs([whole])
            elif isinstance(node, RowByRow) and not node.row_mapping.passes_through:
                later.append(node)
        return cls(whole, plan, tuple(later))

    @property
    def only_cuts(self) -> bool:
        """Whether the global batches show all that the parts would."""
        return not self.later and self.whole.indexed and not self.step.row_mapping.needs_same_values

    def rows_each(self, batch: Any, where: Callable[[], str]) -> int:
        return self.step.share.part(self._cutter(0).count(batch, where))

    def _cutter(self, rank: int) -> Cutter:
        share = replace(self.step.share, world=World(rank, self.step.world.size))
        if self.is_one_pass and not share.pads:
            share = replace(share, remainder="drop")
        return Cutter(share, f"distribute at {self.step.origin}")

    def parts(self, batch: Any, where: Callable[[], str], run: Run) -> Iterator[Any]:
        """What each rank gets of a global batch, as long as that holds a real row."""
        if self._cutter(0).share.remainder == "drop" and not self.rows_each(batch, where):
            return
        for rank in range(self.step.world.size):
            part = self._cutter(rank).cut(batch, where)
            mask = part.mask.copy() if isinstance(part, Padded) else None
            if mask is not None and not mask.any():
                return
            block: Block = Items([part])
            for node in self.later:
                block = node.apply_in(run, block, Positions.of([rank]), lambda _: where())
            yield real_rows(next(iter(block)), mask)
