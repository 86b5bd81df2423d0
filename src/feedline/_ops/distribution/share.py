"""Which rows of a batch are a rank's, and which batches cannot be shared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from feedline._core.bases import ListedRows
from feedline._core.blocks import Batches
from feedline._core.cached import cached_property
from feedline._core.node import Node, Unary
from feedline._core.padded import Padded
from feedline._core.positions import Positions, expand_runs, length_text
from feedline._core.ragged import take_rows
from feedline._core.row_mapping import Kind
from feedline._core.spec import describe
from feedline._core.structure import Array, Index, leaves, map_leaves
from feedline._core.world import World
from feedline._ops.batch import Grouping
from feedline.errors import DataError, PlanError

Count = TypeVar("Count", int, Index)
_FOR_A_SHORT_BATCH = (
    "To train, give batch drop_remainder=True. To evaluate, use remainder='pad', which keeps "
    "every row."
)
Where = Callable[[], str]


@dataclass(frozen=True)
class Share:
    """A rank, and what `remainder=` makes of a batch that does not divide among the ranks."""

    world: World
    remainder: str

    @property
    def pads(self) -> bool:
        return self.remainder == "pad"

    def part(self, rows: Count) -> Count:
        """How many rows each rank gets of a batch of `rows`."""
        return -(-rows // self.world.size) if self.pads else rows // self.world.size

    def places(self, sizes: Index) -> tuple[Index, Array]:
        """For batches of these sizes: each own row's place in its batch, and whether it is real."""
        parts = self.part(sizes)
        places, last = expand_runs(self.world.rank * parts, parts), np.repeat(sizes - 1, parts)
        return np.minimum(places, last), places <= last

    def objection(self, rows: int) -> str | None:
        """Why a batch of `rows` cannot be shared, as the end of a sentence."""
        ranks = self.world.size
        if self.part(rows) == 0:
            return f"which is too few for {ranks:,} ranks"
        if self.remainder == "error" and rows % ranks:
            return f"which do not divide among {ranks:,} ranks"
        return None


@dataclass(frozen=True)
class Batching:
    """What is known of the batches that `distribute` gets, before any is read."""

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
            if not (node.row_mapping.treats_rows_alone or node.row_mapping.keeps_fields):
                return node
        return None if self.grouping and self.grouping.treats_rows_alone else self.maker

    @property
    def grouping(self) -> Grouping | None:
        """`maker`, if it takes a fixed number of rows in order."""
        return self.maker if isinstance(self.maker, Grouping) else None

    @property
    def size(self) -> int | None:
        """The rows of a full batch, as it is made."""
        return None if self.grouping is None else self.grouping.size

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
        maker = self.grouping
        if maker is None or maker.drop_remainder:
            return 0
        in_order = [maker, *takewhile(_keeps_order, reversed(self.later))]
        rows, count = maker.input.length, in_order[-1].length
        if not (isinstance(rows, int) and isinstance(count, int) and count):
            return 0
        last = Positions.of([count - 1])
        for node in reversed(in_order):
            if node.row_mapping.kind is Kind.SUBSET and node.row_mapping.keeps_fields:
                ((_, last),) = node.trace(last)
        return rows % maker.size if last.index[0] == rows // maker.size else 0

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
            problem = share.objection(self.size) or f"which is too few for {ranks:,} ranks"
            others = " Or use remainder='drop' to trim each batch, or 'pad' to fill it up."
            raise PlanError(
                f"{step} gets batches of {length_text(self.size, 'rows')} from {made}, {problem}.\n"
                "  The size is that of the global batch, for all ranks: try "
                f"{-(-self.size // ranks) * ranks:,}.{others if self.size > ranks else ''}"
            )
        objection = share.objection(self.short) if self.short else None
        if objection and not (self.leaves_out_last(share) and self.maker.length != 1):
            raise PlanError(
                f"{step} cannot share the last batch of {made}: it has "
                f"{length_text(self.short, 'rows')}, {objection}.\n  {_FOR_A_SHORT_BATCH}"
            )


def _keeps_order(node: Node) -> bool:
    return not (isinstance(node, ListedRows) or node.row_mapping.makes_epochs)


def _has_rows(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))


@dataclass(frozen=True)
class Cutter:
    """Cuts a rank's part out of a whole batch: an element, or a `Batches` block of one."""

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
            f"  Make the global batch a multiple of {self.share.world.size:,}. {_FOR_A_SHORT_BATCH}"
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
