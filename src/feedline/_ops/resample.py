"""`resample`. Its order is a stored format: see docs/formats.md."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.bases import Remap
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.digest import digest
from feedline._core.emptiness import empty_error
from feedline._core.node import Node, earlier_alike, source_of, walk
from feedline._core.origin import here
from feedline._core.positions import Length, Positions, offsets_of
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.seeds import Purpose, Seed
from feedline._core.structure import Array, Index
from feedline._core.values import is_missing
from feedline._kernels.hashing import combine_each, permute
from feedline._ops.requirements import finite_length, require_rows
from feedline._ops.row_values import FieldOrValues, codes_of, row_values
from feedline.errors import DataError, PlanError

_FEW_CLASSES = 20


def resample(
    self: D, *, balance: FieldOrValues, count: int | None = None, seed: int | None = None
) -> D:
    """Draws the classes of a field equally often, in a random order, anew in each epoch.

    `balance` is the field, or one value for each row. An epoch has `count` rows, by default as
    many as before. Within an epoch, no row comes again before all of its class have come.
    Split first, and resample the training part alone: a later split is an error.

    >>> rows = fl.from_arrays({"label": [0, 0, 0, 0, 0, 1]}).resample(balance="label", seed=0)
    >>> np.bincount(rows.to_numpy()["label"])
    array([3, 3])
    """
    plan, step = self._plan, here("resample")
    require_rows(plan, step)
    total = finite_length(plan, step)
    if not total:
        raise empty_error(plan)
    count = total if count is None else whole_number(count, "count", "resample")
    drawn = Seed.of(seed, "resample")
    for node in walk(plan):
        mapping = node.row_mapping
        if mapping.makes_epochs and mapping.keeps_fields and node.seed is not None:
            raise PlanError(
                f"{step} follows {node.label}, so the rows of a class have no fixed places.\n"
                f"  Put it before {node.name}. It shuffles the rows itself."
            )
    classes = _classes(plan, row_values(plan, balance, "balance", step), step)
    members = np.argsort(classes, kind="stable")
    return self._then(Resample(plan, members, offsets_of(np.bincount(classes)), count, seed=drawn))


def _classes(plan: Node, values: Array, step: str) -> Index:
    gaps = np.vectorize(is_missing)(values) if values.dtype.hasobject else values != values
    if gaps.any():
        where = source_of(plan, Positions.of(np.argwhere(gaps)[0, :1]))
        raise DataError(
            f"{step} finds no class in {where}.\n  Leave out such rows with subset(mask), or give "
            "them a class in an array that you pass as balance=."
        )
    classes = codes_of(values)
    found = int(classes.max()) + 1
    is_float = values.dtype.kind == "f"
    may_be_continuous = is_float and (found > len(classes) / 2 or (values != values.round()).any())
    if may_be_continuous and found > _FEW_CLASSES:
        raise PlanError(
            f"{step} finds {found:,} different numbers in {len(classes):,} rows.\n  If they "
            "are continuous, balance bins of them: balance=np.digitize(y, edges). If each is a "
            "class, pass balance=y.astype(str)."
        )
    return classes


@dataclass(frozen=True, eq=False, repr=False)
class Resample(Remap):
    """Deals an epoch's positions out to the classes, each of which goes through its rows."""

    members: Index
    """The input's positions, class by class."""
    offsets: Index
    count: int

    name = "resample"
    purpose: ClassVar[Purpose] = Purpose.RESAMPLE
    row_mapping = RowMapping(Kind.REPEAT, by_epoch=True, keeps="chosen", reorders=True)

    def arguments(self) -> str:
        return f"{len(self._sizes):,} classes, count={self.count}, {self.seed}"

    def notes(self) -> list[str]:
        share, least, most = self.count / len(self._sizes), self._sizes.min(), self._sizes.max()
        return [f"Draws about {share:,.0f} rows of each class, which has {least:,} to {most:,}."]

    def settings(self) -> dict[str, Any]:
        return {"content": self._digest}

    @cached_property
    def _digest(self) -> str:
        return digest(self.members, self.offsets)

    @cached_property
    def _sizes(self) -> Index:
        return np.diff(self.offsets)

    @cached_property
    def length(self) -> Length:
        return self.count

    def input_positions(self, at: Positions) -> Positions:
        assert self.seed is not None
        order, deal, within = (
            combine_each(self.seed.key(Purpose.RESAMPLE, earlier_alike(self), part), at.epochs)
            for part in range(3)
        )
        turns, seats = np.divmod(permute(at.index, self.count, order), len(self._sizes))
        # So that the rows which are left over do not go to the same classes in every epoch.
        classes = permute(seats, len(self._sizes), deal)
        sizes = self._sizes[classes]
        passes, places = np.divmod(turns, sizes)
        keys = combine_each(combine_each(within, classes.view(np.uint64)), passes.view(np.uint64))
        for size in np.unique(sizes).tolist():
            same = sizes == size
            places[same] = permute(places[same], size, keys[same])
        return at.moved(self.members[self.offsets[classes] + places])
