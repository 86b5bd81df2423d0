"""What is known of the batches that `distribute` gets, before any is read."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from feedline._core.bases import ListedRows, Pick, Remap
from feedline._core.cached import cached_property
from feedline._core.length import length_text
from feedline._core.node import Node, Unary
from feedline._ops.batch import Batch
from feedline._ops.distribution.share import Share
from feedline._ops.sequences.padded_batch import PaddedBatch
from feedline.errors import PlanError

FOR_A_SHORT_BATCH = (
    "To train, give batch drop_remainder=True. To evaluate, use remainder='pad', which keeps "
    "every row."
)


@dataclass(frozen=True)
class Batching:
    maker: Node
    """The step that makes the batches, or that joins those of several inputs."""
    later: tuple[Node, ...]
    """The steps after it, from last to first."""

    @classmethod
    def of(cls, plan: Node) -> Batching:
        later = []
        while isinstance(plan, Unary) and plan.batch_depth == plan.input.batch_depth:
            later.append(plan)
            plan = plan.input
        return cls(plan, tuple(later))

    @cached_property
    def whole_step(self) -> Node | None:
        """The last step whose result for one row may depend on the other rows of its batch."""
        for node in self.later:
            if not (
                node.row_mapping.treats_rows_alone
                or node.row_mapping.passes_through
                or isinstance(node, Remap)
            ):
                return node
        return None if isinstance(self.maker, Batch) else self.maker

    @property
    def size(self) -> int | None:
        """The rows of a full batch, as it is made."""
        return self.maker.size if isinstance(self.maker, (Batch, PaddedBatch)) else None

    @property
    def may_be_resized(self) -> bool:
        return any(node.calls_user_code for node in self.later)

    @property
    def keeps_order(self) -> bool:
        """Whether a short batch can only come last."""
        return all(map(_keeps_order, self.later))

    @cached_property
    def short(self) -> int:
        """The rows of the short batch, if one is known to come or may come. Otherwise 0."""
        maker = self.maker
        if not isinstance(maker, (Batch, PaddedBatch)) or maker.drop_remainder:
            return 0
        in_order = [maker, *takewhile(_keeps_order, reversed(self.later))]
        rows, count = maker.input.length, in_order[-1].length
        if not (isinstance(rows, int) and isinstance(count, int) and count):
            return 0
        last = np.array([count - 1], np.int64)
        for node in reversed(in_order):
            last = node.rows(last) if isinstance(node, Pick) else last
        return rows % maker.size if last[0] == rows // maker.size else 0

    def leaves_out_last(self, share: Share) -> bool:
        """Whether trimming leaves nothing of the last batch, so that there is one step fewer."""
        is_last = self.keeps_order and share.remainder == "drop"
        return is_last and 0 < self.short < share.world.size <= (self.size or 0)

    def check(self, share: Share, step: str) -> None:
        """Raises now what would otherwise stop the run, perhaps only at the end of an epoch."""
        if self.size is None:
            return
        ranks, made = share.world.size, self.maker.label
        if self.size < ranks or share.objection(self.size):
            # A function may yet change the size, and the very first batch will tell.
            if self.may_be_resized:
                return
            raise PlanError(_unfit_size(self.size, share, step, made))
        objection = share.objection(self.short) if self.short else None
        if objection and not (self.leaves_out_last(share) and self.maker.length != 1):
            raise PlanError(
                f"{step} cannot share the last batch of {made}: it has "
                f"{length_text(self.short, 'rows')}, {objection}.\n  {FOR_A_SHORT_BATCH}"
            )


def _keeps_order(node: Node) -> bool:
    is_even_pick = isinstance(node, Pick) and not isinstance(node, ListedRows)
    return is_even_pick or not isinstance(node, Remap)


def _unfit_size(size: int, share: Share, step: str, made: str) -> str:
    ranks = share.world.size
    problem = share.objection(size) or f"which is too few for {ranks:,} ranks"
    fix = f"The size is that of the global batch, for all ranks: try {-(-size // ranks) * ranks:,}."
    if size > ranks:
        fix += " Or use remainder='drop' to trim each batch, or 'pad' to fill it up."
    return f"{step} gets batches of {length_text(size, 'rows')} from {made}, {problem}.\n  {fix}"
