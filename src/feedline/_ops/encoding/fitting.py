"""Learns an encoder's rules in one pass over a plan."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from math import isfinite, prod
from numbers import Real
from typing import Any

from feedline._core.blocks import Columns
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable
from feedline._core.node import Node, walk
from feedline._core.origin import warn
from feedline._core.passes import optimised
from feedline._core.spec import Spec, kind_of
from feedline._core.stacking import stack
from feedline._core.structure import Path, field_name, fields
from feedline._core.values import UnfitValue
from feedline._ops.encoding.calendar import AS_DATES, PARTS, Calendar
from feedline._ops.encoding.rules import (
    DTYPE_KINDS,
    Categories,
    Dropped,
    Groups,
    Identifier,
    Kept,
    Numbers,
    PlainTarget,
    Rule,
    as_column,
    in_order,
    unfit_error,
)
from feedline._ops.encoding.stats import CategoryStats, DateStats, GroupStats, NumberStats, Stats
from feedline._ops.field_choice import is_field, resolve
from feedline._ops.requirements import require_end
from feedline._ops.unbatch import unbatch
from feedline._runtime.run import Iteration, Skips
from feedline.errors import PlanError

# As read_csv, pandas and Polars name it. Each further round through pandas adds one.
_FIRST_UNNAMED = re.compile(r"column_0|Unnamed: 0(\.\d+)*|")
_UNNAMED = re.compile(r"(column_|Unnamed: )\d+")
# Sums depend on how rows are grouped, so the groups are fixed by the schema alone.
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 16_384, 1 << 20
_MOST_CLASSES = 1_000_000
_IDENTIFIER = re.compile(r"(?i:(^|[_ ])id$)|[a-z]I[dD]$")


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `Encoder.fit`."""

    step: str
    target: Any
    categorical: Any
    keep: Any
    drop: Any
    scale: str | None
    scale_target: bool
    fill: Any
    categories_as: str
    unseen: str
    max_categories: int
    ids: Any
    dates: str
    groups: Any
    min_count: int
    unseen_groups: str


def fit_rules(plan: Node, options: FitOptions) -> list[Rule]:
    plan = _rows_of(plan, options.step)
    chooser = _RuleChooser(plan.spec, labels := row_labels(plan), options)
    all_stats = {path: chooser.empty_stats(path, spec) for path, spec in fields(plan.spec)}
    active = [stats for stats in all_stats.values() if stats is not None]
    if not active:
        raise PlanError(
            f"{options.step} finds nothing to learn: it encodes text, numbers, times and flat "
            "rows of numbers, and no such field is left."
        )
    if chooser.group_stats is not None:  # First, as the others need each row's group.
        active.insert(0, chooser.group_stats)
    if isinstance(plan.spec, dict):
        plan = plan.narrowed(frozenset(stats.path[0] for stats in active)) or plan
    _accumulate(optimised(plan), active, options)
    if not active[0].rows:
        raise PlanError(f"{options.step} got a dataset without rows.\n  See train.explain().")
    rules = [chooser.rule(path, stats) for path, stats in all_stats.items()]
    if options.dates == "parts" and not any(isinstance(rule, Calendar) for rule in rules):
        cure = AS_DATES
        if labels:
            cure = f"{min(labels)!r} is left out as row labels, unless select names it. {cure}"
        raise PlanError(f'{options.step} finds no feature of dates for dates="parts".\n  {cure}')
    return [_with_keys(rule, plan) for rule in rules]


def _with_keys(rule: Rule, plan: Node) -> Rule:
    if not (isinstance(rule, Numbers) and rule.shape):
        return rule
    positions = () if rule.path else tuple(range(*rule.shape))
    return replace(rule, keys=column_keys(plan, rule.path) or positions)


def column_keys(plan: Node, path: Path) -> tuple[Any, ...]:
    """The fields or columns that `as_supervised` or `windows` made the matrix at `path` from."""
    # The parts of a join have their columns in one order.
    while plan.inputs and not plan.row_mapping.pairs_inputs and path in ((), (0,)):
        if (keys := getattr(plan, "feature_keys", None)) is not None:
            return tuple(key if isinstance(key, str) else int(key) for key in keys if is_field(key))
        if plan.row_mapping.selected or (plan.calls_user_code and not plan.row_mapping.by_content):
            break
        plan = plan.inputs[0]
    return ()


def _rows_of(plan: Node, step: str) -> Node:
    require_end(plan, step, "Fit on the dataset from before that step.")
    if plan.world is not None:
        raise PlanError(
            f"{step} got the rows of {plan.world} alone, so each rank would learn another "
            "encoding.\n  Fit on the dataset from before distribute."
        )
    if plan.series.footprints:
        raise PlanError(
            f"{step} needs rows, but got windows.\n"
            "  Fit on the training part of the series: series.split(..., shuffle=False).train, or "
            "for several series, series.split_at(time, validation=border).train."
        )
    while plan.batch_depth:
        plan = unbatch(Chainable(plan))._plan
    return plan


def _accumulate(plan: Node, all_stats: list[Stats], options: FitOptions) -> None:
    width = sum(prod(size or 256 for size in spec.shape) for _, spec in fields(plan.spec))
    size = max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // max(1, width)))
    skips = Skips()
    with closing(Iteration(skips)) as run, closing(run.open(plan, 0, None)) as stage:
        while (chunk := stage.read_fully(size)) is not None:
            if isinstance(chunk.block, Columns):
                columns = dict(fields(chunk.block.data))
            else:
                rows = [dict(fields(row)) for row in chunk.block]
                wanted = [{s.path: row.get(s.path) for s in all_stats} for row in rows]
                columns = stack(wanted, frozenset(), options.step)
            try:
                for stats in all_stats:
                    stats.add(as_column(columns[stats.path]))
                    words = stats.words if isinstance(stats, DateStats) else stats
                    if isinstance(words, CategoryStats):
                        _check_size(words, len(words.seen), words.most, options.step)
            except UnfitValue as unfit:
                where = run.source_of(chunk.origins[unfit.row])
                raise unfit_error(unfit, options.step, where) from None
    skips.report()


def _check_size(stats: CategoryStats, count: int, most: int, step: str) -> None:
    if count > most:
        raise PlanError(
            f"{step} finds more than {most:,} categories in {field_name(stats.path)}: "
            f"{count:,} in its first {stats.rows:,} rows.\n"
            f"  If it holds names or free text, pass drop={list(stats.path[:1])!r}, or keep= to "
            'leave it as it is.\n  Otherwise raise max_categories=, with categories_as="index", or '
            'merge rare ones with min_count=. For dates, pass dates="parts".'
        )


class _RuleChooser:
    """Decides from the options what to learn of each field, and from that its rule."""

    def __init__(self, spec: Any, labels: frozenset[str], options: FitOptions) -> None:
        self.spec, self.options, self.specs = spec, options, dict(fields(spec))
        self.targets, self.categorical, self.kept, self.dropped, self.ids, self.by = (
            self._named(name, getattr(options, name))
            for name in ("target", "categorical", "keep", "drop", "ids", "groups")
        )
        if isinstance(spec, tuple):
            if self.dropped:
                raise PlanError(f"{options.step} cannot drop= from a tuple. Use select first.")
            if options.target is None:  # As in (x, y) and (x, y, weight).
                self.targets = {p for p in self.specs if p[0] == 1} - self.kept - self.ids
                self.kept |= {p for p in self.specs if p[0] > 1} - self.ids
        used = self.targets | self.categorical
        spared = self.kept | self.dropped
        both = used & spared | self.kept & self.dropped | self.ids & (used | spared)
        if both := both | self.by & self.targets:
            raise PlanError(
                f"{options.step} is told two things about {field_name(min(both))}.\n"
                "  A field in keep=, drop= or ids= can be in no other argument but groups=, and "
                "a target cannot be the groups."
            )
        self.ids |= self.by - used - spared
        labelled = {(name,) for name in labels} & self.specs.keys()
        self.dropped |= labelled - used - self.kept - self.ids
        self.group_stats = None if options.groups is None else self._group_stats()
        if options.scale_target and (not self.targets or options.scale is None):
            raise PlanError(f"{options.step} needs a target= and a scale= for scale_target=True.")
        self.fills = dict(self._fills())

    def _group_stats(self) -> GroupStats:
        found = [(path, self.specs[path]) for path in self.by]
        for path, spec in found if is_field(self.options.groups) and len(found) == 1 else ():
            if not spec.shape and kind_of(spec.dtype) in "biufO" and spec.holds is not bytes:
                return GroupStats(path, max(_MOST_CLASSES, self.options.max_categories))
        raise PlanError(
            f"{self.options.step} needs groups= to be one field with one word or number a row, "
            f"unlike {self.options.groups!r:.60}.\n  Make such a field in a map."
        )

    @cached_property
    def _groups(self) -> Groups:
        stats = self.group_stats
        assert stats is not None
        return Groups(stats.path, tuple(stats.numbers), self.options.unseen_groups)

    def _named(self, argument: str, given: Any) -> set[Path]:
        if given is None:
            return set()
        step = f"{argument}= of {self.options.step}"
        names = [given] if is_field(given) or not hasattr(given, "__iter__") else list(given)
        if names and isinstance(self.spec, Spec):
            raise PlanError(
                f"{step} names a field, but the rows are single arrays.\n"
                "  Part the target from the features first, with as_supervised, and fit on that."
            )
        keys = {resolve(name, self.spec, step) for name in names}
        return {path for path in self.specs if path and path[0] in keys}

    def _fills(self) -> Iterator[tuple[Path, Any]]:
        given = self.options.fill
        by_field = isinstance(given, Mapping)
        for name, fill in given.items() if by_field else [(None, given)]:
            is_number = isinstance(fill, Real) and isfinite(fill)
            if not is_number and not (isinstance(fill, str) and fill in ("mean", "median")):
                raise PlanError(
                    f'{self.options.step} needs fill= to be "mean", "median", a number, or a dict '
                    f"of these by field, not {fill!r}."
                )
            for path in self._named("fill", name) if by_field else self.specs:
                yield path, fill

    def empty_stats(self, path: Path, spec: Spec) -> Stats | None:
        options, is_target = self.options, path in self.targets
        if path in self.kept or path in self.dropped or path in self.ids:
            return None
        kind = kind_of(spec.dtype)
        is_text = kind == "O" and spec.holds is not bytes
        may_be_dates = options.dates == "parts" and not (
            spec.shape or is_target or path in self.categorical
        )
        if not spec.shape and (is_text or (path in self.categorical and kind in "biuf")):
            counts_all = is_target or options.min_count > 1
            most = max(_MOST_CLASSES * counts_all, options.max_categories)
            words = CategoryStats(path, is_target, most)
            return DateStats(path, words) if may_be_dates else words
        if kind == "M" and may_be_dates:
            return DateStats(path, None)
        if path in self.categorical:
            raise PlanError(
                f"categorical= of {options.step} needs one word or number a row, but "
                f"{field_name(path)} is {spec}."
            )
        kinds = "biuf" if is_target else "biufmM"
        if kind in kinds and len(spec.shape) <= 1 and all(spec.shape):
            shape = tuple(size or 0 for size in spec.shape)
            groups = None if kind == "M" else self.group_stats  # A time is the same in all.
            return NumberStats(path, shape, is_target, self.fills.get(path) == "median", groups)
        if is_target and options.scale_target:
            raise PlanError(f"{options.step} cannot scale {field_name(path)}, which is {spec}.")
        return None

    def rule(self, path: Path, stats: Stats | None) -> Rule:
        if stats is None:
            shape = self.specs[path].shape
            kept = Identifier(path) if path in self.ids else Kept(path, *shape[: len(shape) == 1])
            return Dropped(path) if path in self.dropped else kept
        if isinstance(stats, DateStats):
            return self._calendar(stats) if stats.is_dates else self.rule(path, stats.words)
        if isinstance(stats, CategoryStats):
            return self._categories(stats)
        if stats.is_target and not self.options.scale_target:
            return PlainTarget(path)
        return self._numbers(stats)

    def _calendar(self, stats: DateStats) -> Rule:
        (order, parts), *others = stats.by_order.items()
        if others and parts.moments.count.any():
            raise PlanError(
                f"{self.options.step} cannot tell whether the dates in {field_name(stats.path)} "
                "have the day or the month first.\n  Convert them first, as with "
                'pandas.to_datetime(dates, format="%d/%m/%Y").'
            )
        # Of a part that training never varied, a model learns nothing.
        varied = tuple(compress(PARTS, parts.moments.low[0] < parts.moments.high[0])) or ("year",)
        center, scale, _ = parts.learnt(self.options.scale, 0)[:, 0, 0].tolist()
        # A few days of a second year must not make that year an outlier.
        return Calendar(stats.path, varied, center, max(scale, 1.0), order)

    def _categories(self, stats: CategoryStats) -> Rule:
        options, counts = self.options, stats.counts()
        least = 1 if stats.is_target else options.min_count
        rare = {word for word, count in counts.items() if count < least}
        values = in_order(counts.keys() - rare)
        if not stats.is_target:
            _check_size(stats, len(values), options.max_categories, options.step)
        rule = Categories(stats.path, values, options.categories_as, options.unseen, in_order(rare))
        if not values:
            warn(
                f"{options.step} finds no value of {field_name(stats.path)} {least:,} times, so it "
                f"will be the same in every row.\n  Remove it with drop={list(stats.path[:1])!r}."
            )
        if len(values) > max(20, 0.5 * stats.rows):
            warn(
                f"{options.step} finds {len(values):,} categories in the {stats.rows:,} rows "
                f"of {field_name(stats.path)}, so a model can only learn them by heart.\n"
                f"  If it holds names or free text, pass drop={list(stats.path[:1])!r}."
            )
        return rule.as_target() if stats.is_target else rule

    def _numbers(self, stats: NumberStats) -> Rule:
        path, spec = stats.path, self.specs[stats.path]
        if not stats.moments.count.all():
            warn(
                f"{self.options.step} finds no value for {'part of ' if spec.shape else ''}"
                f"{field_name(path)} in {stats.rows:,} rows, so it will be 0 in every row.\n"
                f"  Remove it with drop={list(path[:1])!r}."
            )
        is_whole = spec.dtype.kind in "iu" and not spec.shape and not stats.binary.all()
        if is_whole and not stats.is_target and path and _IDENTIFIER.search(str(path[-1])):
            warn(
                f"{self.options.step} scales {field_name(path)} as a quantity, but it is named "
                f"like an identifier.\n  Pass drop={list(path[:1])!r}, or name it in ids=, "
                "categorical= or keep=."
            )
        learn = stats.learnt if stats.groups is None else stats.learnt_by_group
        learnt = learn(self.options.scale, self.fills.get(path, "mean"))
        center, scale, fill = map(tuple, learnt.reshape(3, -1).tolist())
        measures = next(name for name, kinds in DTYPE_KINDS.items() if kind_of(spec.dtype) in kinds)
        fills, groups = None if stats.is_target else fill, self._groups if stats.groups else None
        return Numbers(path, measures, spec.shape, center, scale, fills, groups)


def row_labels(plan: Node) -> frozenset[str]:
    """The fields of its sources that hold row labels, unless `select` has named them.

    pandas and R save those as a first column without a name.
    """
    nodes = list(walk(plan))
    sources = (node for node in nodes if not node.inputs and not node.spec_is_observed)
    selected = {name for node in nodes for name in node.row_mapping.selected}
    return frozenset(name for node in sources for name in _labels_in(node.spec)) - selected


def _labels_in(spec: Any) -> list[str]:
    names = list(spec) if isinstance(spec, dict) else []
    first = list(takewhile(lambda name: _FIRST_UNNAMED.fullmatch(str(name)), names))
    others = names[len(first) :]
    if not first or not others or any(_UNNAMED.fullmatch(str(name)) for name in others):
        return []  # In a file without a header, the first column is like any other.
    leaves = ((name, spec[name]) for name in first if isinstance(spec[name], Spec))
    # Fractions are measurements whose heading is missing.
    return [name for name, leaf in leaves if not leaf.shape and leaf.dtype.kind != "f"]
