"""What `split` and `kfold` share: their checks, and turning their choices into nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.cached import cached_property
from feedline._core.emptiness import SPLIT_FIRST
from feedline._core.node import Node, unit_of, walk
from feedline._core.origin import here
from feedline._core.positions import changes
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Seed
from feedline._core.structure import Index
from feedline._ops.requirements import finite_length
from feedline._ops.row_values import FieldOrValues, codes_of, row_values
from feedline._ops.splitting.by_label import NO_PART, drop_shared
from feedline._ops.splitting.copies import Copies, find_copies
from feedline._ops.splitting.overlap import refuse_overlapping_windows
from feedline._ops.splitting.parts import ListedPart, Title, ranges_part
from feedline._ops.splitting.sizes import Ranges, Timeline
from feedline._ops.subset import Subset
from feedline._ops.windowing.order import (
    Order,
    checked_order,
    refuse_disordered_dates,
    refuse_misordered_files,
    reordered,
)
from feedline.errors import PlanError


@dataclass(frozen=True)
class SplitPlan:
    """The checked arguments of `split` or `kfold`, from which it makes the parts' nodes."""

    name: str
    step: str
    plan: Node
    total: int
    seed: Seed | None
    """None for a split in order."""
    classes: Index | None
    groups: Index | None
    gap: int
    copies: Copies | None
    is_default: bool
    """Whether `shuffle` was left out, so that nobody chose how to split."""

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.total, self.plan.series.footprints, self.gap)

    def title(self, part: str, left_out: int = 0) -> Title:
        kind = (
            "stratified" if self.classes is not None else "" if self.groups is None else "grouped"
        )
        how = f"{kind} in order".strip() if self.seed is None else kind or "random"
        note = f"{left_out:,} of {self.total:,} {unit_of(self.plan)} are in no part."
        if self.gap or self.plan.series.footprints:
            note += " That includes those left out to keep the parts apart."
        return Title(self.name, part, how, (note,) * bool(left_out))

    def from_ranges(self, ranges: dict[str, Ranges], suffix: str = "") -> dict[str, Node]:
        left_out = self.total - sum(int((stop - start).sum()) for start, stop in ranges.values())
        return {
            name: ranges_part(self.plan, self.title(name + suffix, left_out), *bounds)
            for name, bounds in ranges.items()
        }

    def from_numbers(self, parts: Index, names: list[str], suffix: str = "") -> dict[str, Node]:
        """Where windows overlap, an earlier name keeps its own and a later one gives way."""
        if any(mark.overlapping for mark in self.plan.series.footprints):
            parts = drop_shared(parts, self.plan.series.footprints)
        left_out = int((parts == NO_PART).sum())
        unbroken = self.groups is not None and len(changes(self.groups)) == self.groups.max()
        nodes: dict[str, Node] = {}
        for number, name in enumerate(names):
            rows = np.flatnonzero(parts == number)
            stretches = self.groups[rows] if unbroken and self.groups is not None else None
            title = self.title(name + suffix, left_out)
            nodes[name] = ListedPart(self.plan, title, rows, stretches, seed=self.seed)
        return nodes

    def refuse_heavy_loss(self, nodes: dict[str, Node], wanted: int) -> None:
        """Of a split in time of many short series, where each has borders of its own."""
        kept = sum(node.length for node in nodes.values() if isinstance(node.length, int))
        is_grouped = any(mark.grouped for mark in self.plan.series.footprints)
        if self.is_default and is_grouped and self.groups is None and 2 * kept < wanted:
            raise PlanError(
                f"{self.step} would keep only {kept:,} of {self.total:,} windows: it cuts each "
                "group in time, and leaves out the windows that share rows across a cut.\n"
                "  To hold out whole groups, pass the same groups= here. To cut each in time all "
                "the same, pass shuffle=False."
            )

    def refuse_empty(self, part: str, node: Node) -> None:
        if node.length == 0:
            raise PlanError(
                f"{self.step} leaves {part} empty: of {self.total:,} {unit_of(self.plan)}, too "
                "many are left out to keep the parts apart.\n"
                "  Hold out less, or use a smaller gap or shorter windows."
            )


def checked_split(
    name: str,
    plan: Node,
    *,
    seed: int | None,
    shuffle: bool | None,
    stratify: FieldOrValues | None,
    groups: FieldOrValues | None,
    gap: int,
    order: Order,
    allow_overlap: bool,
    by_time: bool = False,
) -> SplitPlan:
    step = here(name)
    refuse_late_split(plan, step)
    total = finite_length(plan, step)
    if total == 0:
        raise PlanError(f"{step} has no rows to split.\n  ds.explain() shows where they went.")
    gap, drawn = whole_number(gap, "gap", name, least=0), Seed.of(seed, name)
    is_random = not plan.series.footprints if shuffle is None else flag(shuffle, "shuffle", name)
    if stratify is not None and groups is not None:
        raise PlanError(f"{step} takes stratify= or groups=, not both.\n  Groups matter more.")
    if gap and (is_random or stratify is not None or groups is not None):
        raise PlanError(
            f"{step} got gap={gap}, but a random, stratified or grouped split has no single "
            "border to leave it at.\n  Split in order, with shuffle=False alone."
        )
    for mark in plan.series.footprints:
        if mark.overlapping and mark.cover is None:
            raise PlanError(
                f"{step} cannot tell which windows share rows, after {mark.step}.\n"
                "  Split before that step."
            )
        if mark.overlapping and is_random and groups is None:
            raise PlanError(
                f"{step} would leak: neighbouring windows of {mark.step} share rows, and a "
                "random split puts them in different parts.\n"
                "  Leave out shuffle=True to split in time, or hold out whole series with groups=."
            )
    classes, codes = (
        _codes(plan, v, n, step) for v, n in ((stratify, "stratify"), (groups, "groups"))
    )
    is_as_is = checked_order(order, name) == "as_is" and by_time
    if order is not None and not is_as_is and (is_random or plan.series.footprints):
        raise PlanError(
            f"{step} takes order= only for rows that it splits in order.\n"
            "  Add shuffle=False, or pass order= to windows."
        )
    if (rows := reordered(plan, total, order, step)) is not None:
        plan = Subset(plan, rows)
        classes, codes = (None if v is None else codes_of(v[rows]) for v in (classes, codes))
    elif not (order or is_random or plan.series.footprints) and classes is None and codes is None:
        # Folds train on both sides, so the order matters to them only for a gap.
        if name == "split" or (gap and not by_time):
            refuse_misordered_files(plan, total, step)
        if name == "split":
            refuse_disordered_dates(plan, total, step)
    copies = None
    if not flag(allow_overlap, "allow_overlap", name):
        copies = find_copies(plan, total, codes is not None, step)
        if shuffle is None and is_random and codes is None:
            instead = " in place of stratify=" if classes is not None else ""
            cure = "Pass shuffle=False, gap={}" + instead
            refuse_overlapping_windows(plan, step, cure, "shuffle=True")
    chosen_seed = drawn if is_random else None
    return SplitPlan(
        name, step, plan, total, chosen_seed, classes, codes, gap, copies, shuffle is None
    )


def refuse_late_split(plan: Node, step: str) -> None:
    is_batched = plan.batch_depth > 0
    for node in walk(plan):
        reason = None
        if node.row_mapping.kind is Kind.PERMUTATION:
            reason = "the parts would trade rows from one epoch to the next"
        if node.row_mapping.repeats_passes:
            reason = "the same rows would be in several parts"
        if node.row_mapping.kind is Kind.REPEAT and node.row_mapping.by_epoch:
            reason = "copies of a row would be in several parts"
        if is_batched and node.batch_depth:
            reason = "its shares and counts would be of batches, not of rows"
        if reason is not None:
            fix = SPLIT_FIRST.format(0.2)
            raise PlanError(f"{step} comes after {node.label}, so {reason}.\n  {fix}")


def _codes(plan: Node, given: Any, name: str, step: str) -> Index | None:
    if given is None:
        return None
    values = row_values(plan, given, name, step)
    if name == "groups" and values.ndim > 1 and plan.series.footprints:
        steady = values.reshape(len(values), -1)
        if (steady != steady[:, :1]).any():
            raise PlanError(
                f"{step} needs one group for each window, but groups= changes within a window.\n"
                "  Pass the same groups= to windows. If you did, pass it here as an array: over "
                "(inputs, targets), a number picks one of those two, not a column."
            )
        values = steady[:, 0]
    return codes_of(values)
