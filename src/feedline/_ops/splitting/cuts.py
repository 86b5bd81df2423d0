"""Refuses to read two cuts, such as `take` and `skip`, of an order that changes every epoch."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TypeGuard
from weakref import WeakKeyDictionary

import numpy as np

from feedline._core.emptiness import SPLIT_FIRST
from feedline._core.node import Node, walk
from feedline._core.positions import LONGEST
from feedline._core.row_mapping import Kind
from feedline._core.structure import Index
from feedline._ops.slicing import Skip, Take
from feedline._ops.splitting.overlap import refuse_overlapping_windows
from feedline._ops.subset import Subset
from feedline.errors import PlanError

# `take(1)`, or one this many times shorter than the `skip`, is a look at the data before resuming.
_LOOK = 10
_IF_MEANT = "If they may share rows, pass allow_overlap=True to either."


@dataclass(frozen=True)
class _Cut:
    """The positions of a step that a plan reads."""

    start: int = 0
    stop: int = LONGEST
    label: str = ""
    """The `take` or `skip` that chose them."""
    listed: Index | None = field(default=None, compare=False)
    """Those of a `subset`, which may lie among another's."""
    is_one: bool = False
    """Whether they make one element."""
    is_cached: bool = False
    """Whether they are read for one pass of epoch 0 alone."""

    def trades_with(self, other: "_Cut") -> bool:
        first, second = sorted((self, other), key=lambda cut: cut.start)
        if self.listed is not None and other.listed is not None:
            is_apart = not np.isin(self.listed, other.listed).any()
            return is_apart and not (self.is_cached and other.is_cached)
        is_look = (1 if first.is_one else _LOOK) * first.stop < second.start
        return first.stop <= second.start and not (is_look or (self.is_cached and other.is_cached))


# By the shuffled input and the seed, since the same shuffle may be written twice.
_read: WeakKeyDictionary[Node, dict[int, set[_Cut]]] = WeakKeyDictionary()


def refuse_traded_rows(plan: Node) -> None:
    """Notes that `plan` is being read. Cuts within one plan are read in the same epoch."""
    found: dict[Node, list[_Cut]] = {}
    for step, cut in _cuts(plan, _Cut()):
        if step.row_mapping.by_epoch:
            found.setdefault(step, []).append(cut)
    for shuffle, (cut, *others) in found.items():
        if others or not cut.label:
            continue
        assert shuffle.seed is not None
        earlier = _read.setdefault(shuffle.inputs[0], {}).setdefault(shuffle.seed.value, set())
        if (other := next(filter(cut.trades_with, earlier), None)) is not None:
            raise PlanError(
                f"{cut.label} and {other.label} both cut {shuffle.label}, which gives a new order "
                "in every epoch, so the two would trade rows.\n"
                f"  {SPLIT_FIRST.format(0.2)}\n"
                f"  {_IF_MEANT}"
            )
        earlier.add(cut)


def refuse_leaking_cuts(train: Node, validation: Node) -> None:
    """For two plans that are known to be meant as parts. It reads no more than a split does."""
    refuse_traded_rows(train)
    refuse_traded_rows(validation)
    ours, theirs = (
        {step: cut for step, cut in _cuts(plan, _Cut()) if cut.label}
        for plan in (train, validation)
    )
    for step in ours.keys() & theirs.keys():
        first, second = sorted((ours[step], theirs[step]), key=lambda cut: cut.start)
        rows = step.inputs[0].length
        if step.row_mapping.repeats_passes and isinstance(rows, int) and first.stop <= second.start:
            end = step.length if isinstance(step.length, int) else LONGEST
            if sum(min(cut.stop, end) - cut.start for cut in (first, second)) > rows:
                raise PlanError(
                    f"{first.label} and {second.label} both cut {step.label}, so rows of "
                    f"validation are trained on.\n  {SPLIT_FIRST.format(0.2)}\n  {_IF_MEANT}"
                )
    steps = [*walk(train), *walk(validation)]
    taken = {node.input for node in steps if _is_strict(node, Take)}
    for skip in (node for node in steps if _is_strict(node, Skip) and node.input in taken):
        for step in walk(skip.input):
            if step.row_mapping.kind is Kind.PERMUTATION and not step.batch_depth:
                cure = "Use split in place of take and skip, with shuffle=False, gap={}"
                refuse_overlapping_windows(step.inputs[0], skip.label, cure, "allow_overlap=True")


def _is_strict(node: Node, kind: type[Take | Skip]) -> TypeGuard[Take | Skip]:
    return isinstance(node, kind) and not node.allow_overlap


def _cuts(node: Node, cut: _Cut) -> Iterator[tuple[Node, _Cut]]:
    """Each step that reshuffles or repeats, with the positions of it that are read."""
    mapping = node.row_mapping
    if isinstance(node, (Take, Skip)):
        stop = cut.stop if node.limit is None else min(cut.stop, node.limit)
        cut = replace(cut, start=node.start + cut.start, stop=node.start + stop, listed=None)
        cut = replace(cut, label=cut.label or node.label, is_one=cut.is_one or node.limit == 1)
        if cut.start >= cut.stop or node.allow_overlap:
            return
    elif isinstance(node, Subset):
        rows = node.chosen[cut.start : cut.stop]
        if not len(rows) or node.allow_overlap:
            return
        start, stop = int(rows.min()), int(rows.max()) + 1
        cut = _Cut(start, stop, node.label, rows, len(rows) == 1, cut.is_cached)
    elif size := mapping.batch_size:
        cut = replace(cut, start=cut.start * size, stop=cut.stop * size, listed=None)
    elif mapping.keeps_first_epoch:
        cut = _Cut(is_cached=True)  # It keeps one order for good, so later cuts do not move.
    elif mapping.kind is Kind.REPEAT and cut.label:
        cut = replace(cut, is_cached=False)
        yield node, cut
    elif mapping.kind in (Kind.PERMUTATION, Kind.JOIN):
        if mapping.by_epoch:
            yield node, cut
        cut = _Cut(is_cached=cut.is_cached)
    for source in node.inputs:
        yield from _cuts(source, cut)
