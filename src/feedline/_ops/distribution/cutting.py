"""Cuts a rank's part out of a batch that has been made whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline._core.blocks import Batches, Items
from feedline._core.length import length_text
from feedline._core.node import Node
from feedline._core.padded import Padded
from feedline._core.ragged import take_rows
from feedline._core.spec import describe
from feedline._core.stage import Chunk, Run, Stage, UnaryStage
from feedline._core.structure import leaves, map_leaves
from feedline._ops.distribution.batching import FOR_A_SHORT_BATCH
from feedline._ops.distribution.share import Share
from feedline._ops.no_progress import Drought
from feedline.errors import DataError

Where = Callable[[], str]


def _has_rows(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))


@dataclass(frozen=True)
class Cutter:
    """A batch is an element, or a `Batches` block of one."""

    share: Share
    step: str

    def count(self, batch: Any, where: Where) -> int:
        if isinstance(batch, Batches):
            return len(batch.rows)
        counts = {len(value) for value in leaves(batch) if _has_rows(value)}
        if len(counts) != 1:
            raise DataError(
                f"{self.step} needs fields with a first axis of one size, but the batch from "
                f"{where()} is {describe(batch)}.\n  Move the step that makes it after distribute."
            )
        return counts.pop()

    def refusal(self, rows: int, where: Where) -> DataError:
        return DataError(
            f"{self.step} cannot share the batch from {where()}: it has "
            f"{length_text(rows, 'rows')}, {self.share.objection(rows)}.\n"
            f"  Make the global batch a multiple of {self.share.world.size:,}. {FOR_A_SHORT_BATCH}"
        )

    def cut(self, batch: Any, where: Where) -> Any:
        """Functions that still wait in a batch's rows run for this rank's alone."""
        rows = self.count(batch, where)
        if self.share.objection(rows):
            raise self.refusal(rows, where)
        places, real = self.share.places(np.array([rows], np.int64))
        if isinstance(batch, Batches):
            first, stop = int(places[0]), int(places[-1]) + 1
            bounds = np.array([0, stop - first], np.int64)
            (batch,) = replace(batch, rows=batch.rows.slice(first, stop), offsets=bounds)
            places -= first
        # A single number, such as mixup's weight, belongs to the whole batch and goes to all.
        part = map_leaves(lambda v: take_rows(v, places) if _has_rows(v) else v, batch)
        return Padded(part, real) if self.share.pads else part


@dataclass
class CuttingStage(UnaryStage):
    """Every rank reads the whole stream, so all see the same sizes and take the same steps."""

    node: Node
    cutter: Cutter
    run: Run
    upstream: Stage
    drops_small: bool
    """Whether a batch with fewer rows than there are ranks is left out, rather than an error."""
    counts_drops: bool

    def read(self, count: int) -> Chunk | None:
        drought = Drought(self.node.inputs[0])
        while (chunk := self.upstream.read(1)) is not None:
            where = partial(self.run.source_of, chunk.origins[0])
            batch = chunk.block if isinstance(chunk.block, Batches) else next(iter(chunk.block))
            rows = self.cutter.count(batch, where)
            if self.cutter.share.part(rows) or not self.drops_small or drought.is_hopeless:
                return chunk.holding(Items([self.cutter.cut(batch, where)]))
            drought.add(chunk)
            if self.counts_drops:
                self.run.skipped(self.node, self.cutter.refusal(rows, where), rows)
        return None
