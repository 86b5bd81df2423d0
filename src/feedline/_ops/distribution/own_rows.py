"""The form of `distribute` that runs where no step needs whole batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from feedline._core.blocks import Batches, Block, Columns, zipped
from feedline._core.node import Node
from feedline._core.padded import Padded
from feedline._core.positions import Positions, offsets_of
from feedline._core.structure import Index
from feedline._ops.batch import Batch
from feedline._ops.distribution.batching import Batching
from feedline._ops.distribution.share import Share
from feedline.errors import DataError


@dataclass(frozen=True, eq=False, repr=False)
class PartOfBatch(Batch):
    """Asks its input for this rank's rows alone."""

    share: Share

    def rows(self, at: Positions) -> tuple[Positions, Index]:
        sizes = self.sizes(at)
        for size in set(sizes.tolist()):
            if objection := self.share.objection(size):
                raise DataError(f"{self.label} gives distribute {size:,} rows, {objection}.")
        parts = self.share.part(sizes)
        rows = np.repeat(at.index * self.size, parts) + self.share.places(sizes)[0]
        return at.expanded(rows, parts), parts


def on_own_rows(batching: Batching, share: Share) -> Node:
    """The same steps, on this rank's part of each batch."""
    maker = batching.maker
    assert isinstance(maker, Batch)
    plan: Node = PartOfBatch(
        maker.input, maker.size, maker.drop_remainder, share, origin=maker.origin
    )
    for node in reversed(batching.later):
        plan = node.with_inputs([plan])
    return plan


def with_masks(parts: Block, at: Positions, batching: Batching, step: str) -> Block:
    maker = batching.maker
    assert isinstance(maker, PartOfBatch)
    for node in batching.later:
        ((_, at),) = node.trace(at)
    sizes = maker.sizes(at)
    real = maker.share.places(sizes)[1]
    offsets = offsets_of(maker.share.part(sizes))
    return zipped(Padded(parts, Batches(Columns(real, len(real)), offsets, frozenset(), step)))
