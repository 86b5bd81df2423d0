"""Checks the arguments of `split` and `kfold`, and makes the nodes of their parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.emptiness import SPLIT_FIRST
from feedline._core.node import Node, unit_of, walk
from feedline._core.origin import here, warn
from feedline._core.positions import changes
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Seed
from feedline._core.structure import Index
from feedline._ops.requirements import finite_length
from feedline._ops.row_values import codes_of, row_values
from feedline._ops.splitting import by_label, in_time
from feedline._ops.splitting.copies import find_copies
from feedline._ops.splitting.overlap import refuse_overlapping_windows
from feedline._ops.splitting.parts import ListedPart, RandomPart, Title, ranges_part
from feedline._ops.splitting.periods import refuse_mixed_periods
from feedline._ops.splitting.sizes import Ranges, Sizes, Timeline, fold_start
from feedline._ops.subset import Subset
from feedline._ops.windowing.order import (
    Order,
    checked_order,
    refuse_disordered_dates,
    refuse_misordered_files,
    reordered,
)
from feedline.errors import PlanError

Parts = dict[str, Node]
Folds = Callable[[int, str], Parts]
"""From a fold's number, and what to add to the titles of its parts."""
# A held-out part may miss its size by this share of that size before a warning.
_WIDE_MISS = 0.5


class Splitter:
    """A plan, and the way in which it is to be divided."""

    def __init__(
        self,
        name: str,
        plan: Node,
        seed: int | None,
        shuffle: bool | None,
        stratify: Any,
        groups: Any,
        gap: int,
        order: Order,
        allow_overlap: bool,
        by_time: bool = False,
    ) -> None:
        step, marks = here(name), plan.series.footprints
        self.name, self.step, self.total = name, step, rows_to_split(plan, step)
        self.is_default, self.order = shuffle is None, checked_order(order, name)
        self.gap, drawn = whole_number(gap, "gap", name, least=0), Seed.of(seed, name)
        is_random = not marks if shuffle is None else flag(shuffle, "shuffle", name)
        self.seed = drawn if is_random else None
        is_labelled = stratify is not None or groups is not None
        if stratify is not None and groups is not None:
            raise PlanError(f"{step} takes stratify= or groups=, not both.\n  Groups matter more.")
        if gap and (is_random or is_labelled):
            raise PlanError(
                f"{step} got gap={gap}, but a random, stratified or grouped split has no single "
                "border to leave it at.\n  Split in order, with shuffle=False alone."
            )
        _refuse_shared_rows(plan, is_random and groups is None, step)
        classes = _codes(plan, stratify, "stratify", step)
        codes = _codes(plan, groups, "groups", step)
        if order and not (by_time and order == "as_is") and (is_random or marks):
            raise PlanError(
                f"{step} takes order= only for rows that it splits in order.\n"
                "  Add shuffle=False, or pass order= to windows."
            )
        if (rows := reordered(plan, self.total, order, step)) is not None:
            plan = Subset(plan, rows)
            classes, codes = (None if v is None else codes_of(v[rows]) for v in (classes, codes))
        elif not (order or is_random or marks or is_labelled):
            # Folds train on both sides, so the order matters to them only for a gap.
            if name == "split" or (gap and not by_time):
                refuse_misordered_files(plan, self.total, step)
            if name == "split":
                refuse_disordered_dates(plan, self.total, step)
        self.plan, self.classes, self.groups, self.copies = plan, classes, codes, None
        self.timeline = Timeline(self.total, marks, self.gap)
        allow_overlap = flag(allow_overlap, "allow_overlap", name)
        self.checks_periods = not (is_random or is_labelled or order == "as_is" or allow_overlap)
        if not allow_overlap:
            self.copies = find_copies(plan, self.total, codes is not None, step)
            if shuffle is None and is_random and codes is None:
                cure = "Pass shuffle=False, gap={}" + " in place of stratify=" * is_labelled
                refuse_overlapping_windows(plan, step, cure, "shuffle=True")

    def split(self, sizes: Sizes) -> Parts:
        names = [*sizes.held_out, "train"]
        if self.classes is not None:
            numbers = by_label.stratified(self.classes, sizes, self.seed, self.step)
            parts = self._from_numbers(numbers, names)
        elif self.groups is not None:
            numbers = by_label.grouped(self.groups, sizes, self.seed, self.step)
            parts = self._from_numbers(numbers, names)
        elif self.seed is None:
            parts = self._from_ranges(self.timeline.split(sizes))
        else:
            parts, start, left_out = {}, 0, self.total - sum(sizes.counts.values())
            for name in names:
                ranks, title = range(start, start + sizes.counts[name]), self._title(name, left_out)
                parts[name], start = RandomPart(self.plan, title, ranks, seed=self.seed), ranks.stop
        self.refuse_heavy_loss(parts, sum(sizes.counts.values()))
        self.refuse_empty({name: parts[name] for name, count in sizes.counts.items() if count})
        if self.copies is not None:
            self.copies.refuse_apart(parts.values(), self.step)
        if self.checks_periods:
            held = [parts[name] for name in sizes.held_out]
            refuse_mixed_periods(self.plan, parts["train"], held, self.step)
        self._report_misses(sizes, parts)
        return {name: parts[name] for name in sizes.counts}

    def folds(self, k: int) -> Folds:
        if self.classes is not None:
            folds = by_label.stratified_folds(self.classes, k, self.seed)
        elif self.groups is not None:
            folds = by_label.grouped_folds(self.groups, k, self.seed, self.step)
        elif self.seed is None:
            return lambda n, suffix: self._from_ranges(self.timeline.fold(n, k), suffix)
        else:
            starts = [int(fold_start(np.array(self.total), n, k)) for n in range(k + 1)]
            return lambda n, suffix: {
                name: RandomPart(
                    self.plan,
                    self._title(name + suffix),
                    range(starts[n], starts[n + 1]),
                    inverted=name == "train",
                    seed=self.seed,
                )
                for name in ("train", "validation")
            }
        names = ["validation", "train"]
        return lambda n, suffix: self._from_numbers((folds != n).astype(np.int64), names, suffix)

    def expanding_folds(self, k: int, time: Any) -> Folds:
        plan, total, step = self.plan, self.total, self.step
        times = None if self.order == "as_is" else in_time.known_spans(plan, total, time, step)
        if times is not None:
            masks = in_time.expanding_masks(times, k, self.gap, step)
            return lambda n, suffix: {
                name: in_time.time_part(plan, Title(self.name, name + suffix, "in time"), mask)
                for name, mask in masks(n).items()
            }
        if self.order is None and not plan.series.footprints:
            refuse_misordered_files(plan, total, step)
        if self.order != "as_is":
            in_time.refuse_other_orders(plan, step)
        return lambda n, suffix: self._from_ranges(self.timeline.expanding_fold(n, k), suffix)

    def _title(self, part: str, left_out: int = 0) -> Title:
        kind = "stratified" * (self.classes is not None) + "grouped" * (self.groups is not None)
        how = f"{kind} in order".strip() if self.seed is None else kind or "random"
        note = f"{left_out:,} of {self.total:,} {unit_of(self.plan)} are in no part."
        if self.gap or self.plan.series.footprints:
            note += " That includes those left out to keep the parts apart."
        return Title(self.name, part, how, (note,) * bool(left_out))

    def _from_ranges(self, ranges: dict[str, Ranges], suffix: str = "") -> Parts:
        left_out = self.total - sum(int((stop - start).sum()) for start, stop in ranges.values())
        return {
            name: ranges_part(self.plan, self._title(name + suffix, left_out), *bounds)
            for name, bounds in ranges.items()
        }

    def _from_numbers(self, numbers: Index, names: list[str], suffix: str = "") -> Parts:
        """Where windows overlap, an earlier name keeps its own and a later one gives way."""
        if any(mark.overlapping for mark in self.plan.series.footprints):
            numbers = by_label.drop_shared(numbers, self.plan.series.footprints)
        left_out = int((numbers == by_label.NO_PART).sum())
        unbroken = self.groups is not None and len(changes(self.groups)) == self.groups.max()
        parts: Parts = {}
        for number, name in enumerate(names):
            rows = np.flatnonzero(numbers == number)
            stretches = self.groups[rows] if unbroken and self.groups is not None else None
            title = self._title(name + suffix, left_out)
            parts[name] = ListedPart(
                self.plan, title, rows, stretches, self.groups is not None, seed=self.seed
            )
        return parts

    def refuse_heavy_loss(self, parts: Parts, wanted: int) -> None:
        """Of a split in time of many short series, where each has borders of its own."""
        kept = sum(node.length for node in parts.values() if isinstance(node.length, int))
        is_grouped = any(mark.grouped for mark in self.plan.series.footprints)
        if self.is_default and is_grouped and self.groups is None and 2 * kept < wanted:
            raise PlanError(
                f"{self.step} would keep only {kept:,} of {self.total:,} windows: it cuts each "
                "group in time, and leaves out the windows that share rows across a cut.\n"
                "  To hold out whole groups, pass the same groups= here. To cut each in time all "
                "the same, pass shuffle=False."
            )

    def refuse_empty(self, parts: Parts, suffix: str = "") -> None:
        for name in (name for name, node in parts.items() if node.length == 0):
            raise PlanError(
                f"{self.step} leaves {name}{suffix} empty: of {self.total:,} {unit_of(self.plan)}, "
                "too many are left out to keep the parts apart.\n"
                "  Hold out less, or use a smaller gap or shorter windows."
            )

    def _report_misses(self, sizes: Sizes, parts: Parts) -> None:
        step, unit, train = self.step, unit_of(self.plan), parts["train"].length
        by_ranges = self.groups is None and self.classes is None
        if by_ranges and sizes.train_is_count and train != sizes.counts["train"]:
            raise PlanError(
                f"{step} has room for {train:,} {unit} in train, not {sizes.counts['train']:,}, "
                "once the parts are kept apart.\n  Leave train out, and it gets the rest."
            )
        cause = "groups stay whole, and they are few or uneven"
        if self.groups is None:
            cause = "windows that share rows with another part are left out"
        for name in sizes.counts if self.groups is not None else sizes.held_out:
            found, wanted = parts[name].length, sizes.counts[name]
            if isinstance(found, int) and abs(found - wanted) > _WIDE_MISS * wanted:
                warn(f"{step} gives {name} {found:,} {unit}, not {wanted:,}: {cause}.")


def rows_to_split(plan: Node, step: str) -> int:
    """The length of a plan, if it is not too late to split it."""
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
    if not (total := finite_length(plan, step)):
        raise PlanError(f"{step} has no rows to split.\n  ds.explain() shows where they went.")
    return total


def _refuse_shared_rows(plan: Node, by_chance: bool, step: str) -> None:
    for mark in (mark for mark in plan.series.footprints if mark.overlapping):
        if mark.cover is None:
            raise PlanError(
                f"{step} cannot tell which windows share rows, after {mark.step}.\n"
                "  Split before that step."
            )
        if by_chance:
            raise PlanError(
                f"{step} would leak: neighbouring windows of {mark.step} share rows, and a "
                "random split puts them in different parts.\n"
                "  Leave out shuffle=True to split in time, or hold out whole series with groups=."
            )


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
