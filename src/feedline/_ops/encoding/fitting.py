"""Learns an encoder's rules in one pass over a plan."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from math import isfinite, prod
from numbers import Real
from typing import Any

import numpy as np

from feedline._core.blocks import Columns
from feedline._core.chainable import Chainable
from feedline._core.node import Node, walk
from feedline._core.origin import warn
from feedline._core.passes import optimised
from feedline._core.positions import Endless
from feedline._core.spec import Spec, kind_of
from feedline._core.stacking import stack
from feedline._core.structure import Array, Path, field_name, fields
from feedline._core.values import UnfitValue
from feedline._kernels.hashing import mix
from feedline._ops.encoding.rules import (
    DTYPE_KINDS,
    NO_TARGET,
    Categories,
    Dropped,
    Numbers,
    PlainTarget,
    Rule,
    as_column,
    as_floats,
    as_words,
    composed,
    first_unfit,
    unfit_error,
)
from feedline._ops.field_choice import is_field, resolve
from feedline._ops.select import Select
from feedline._ops.unbatch import unbatch
from feedline._runtime.run import Iteration, Skips
from feedline.errors import PlanError

_MEDIAN_SAMPLE = 50_000
"""A median is exact up to this many rows, and beyond it that of a fixed sample of this size."""
_NO_CATEGORY = "which is no category.\n  Leave it alone with keep=, or remove it with drop=."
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


def fit_rules(plan: Node, options: FitOptions) -> list[Rule]:
    plan = _rows_of(plan, options.step)
    chooser = _RuleChooser(plan.spec, row_labels(plan), options)
    all_stats = {path: chooser.empty_stats(path, spec) for path, spec in fields(plan.spec)}
    active = [stats for stats in all_stats.values() if stats is not None]
    if not active:
        raise PlanError(
            f"{options.step} finds nothing to learn: it encodes text, numbers, times and flat "
            "rows of numbers, and no such field is left."
        )
    if isinstance(plan.spec, dict):
        plan = plan.narrowed(frozenset(stats.path[0] for stats in active)) or plan
    _accumulate(optimised(plan), active, options)
    if not active[0].rows:
        raise PlanError(f"{options.step} got a dataset without rows.\n  See train.explain().")
    return [chooser.rule(path, stats) for path, stats in all_stats.items()]


def _rows_of(plan: Node, step: str) -> Node:
    if isinstance(plan.length, Endless):
        raise PlanError(
            f"{step} reads every row once, and {plan.length.step} makes this dataset endless.\n"
            "  Fit on the dataset from before that step."
        )
    if plan.world is not None:
        raise PlanError(
            f"{step} got the rows of {plan.world} alone, so each rank would learn another "
            "encoding.\n  Fit on the dataset from before distribute."
        )
    if plan.series.footprints:
        raise PlanError(
            f"{step} needs rows, but got windows.\n"
            "  Fit on the training part of the series: series.split(..., shuffle=False).train, or "
            "for several series, series.subset(time < border)."
        )
    while plan.batch_depth:
        plan = unbatch(Chainable(plan))._plan
    return plan


def _accumulate(plan: Node, all_stats: list[_Stats], options: FitOptions) -> None:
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
                    _check_size(stats, options.step)
            except UnfitValue as unfit:
                where = run.source_of(chunk.origins[unfit.row])
                raise unfit_error(unfit, options.step, where) from None
    skips.report()


def _check_size(stats: _Stats, step: str) -> None:
    if isinstance(stats, _CategoryStats) and len(stats.seen) > stats.most:
        raise PlanError(
            f"{step} finds more than {stats.most:,} categories in {field_name(stats.path)}: "
            f"{len(stats.seen):,} in its first {stats.rows:,} rows.\n"
            f"  If it holds names or free text, pass drop={list(stats.path[:1])!r}, or keep= to "
            'leave it as it is.\n  Otherwise raise max_categories=, with categories_as="index".'
        )


class _RuleChooser:
    """Decides from the options what to learn of each field, and from that its rule."""

    def __init__(self, spec: Any, labels: frozenset[str], options: FitOptions) -> None:
        self.spec, self.options, self.specs = spec, options, dict(fields(spec))
        self.targets, self.categorical, self.kept, self.dropped = (
            self._named(name, getattr(options, name))
            for name in ("target", "categorical", "keep", "drop")
        )
        if isinstance(spec, tuple):
            if self.dropped:
                raise PlanError(f"{options.step} cannot drop= from a tuple. Use select first.")
            if options.target is None:  # As in (x, y) and (x, y, weight).
                self.targets = {p for p in self.specs if p[0] == 1} - self.kept
                self.kept |= {p for p in self.specs if p[0] > 1}
        used = self.targets | self.categorical
        if both := (used & (self.kept | self.dropped)) | (self.kept & self.dropped):
            raise PlanError(
                f"{options.step} is told two things about {field_name(min(both))}.\n"
                "  A field in keep= or drop= can be in no other argument."
            )
        self.dropped |= ({(name,) for name in labels} & self.specs.keys()) - used - self.kept
        if options.scale_target and (not self.targets or options.scale is None):
            raise PlanError(f"{options.step} needs a target= and a scale= for scale_target=True.")
        self.fills = dict(self._fills())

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

    def empty_stats(self, path: Path, spec: Spec) -> _Stats | None:
        options, is_target = self.options, path in self.targets
        if path in self.kept or path in self.dropped:
            return None
        kind = kind_of(spec.dtype)
        is_text = kind == "O" and spec.holds is not bytes
        if not spec.shape and (is_text or (path in self.categorical and kind in "biuf")):
            most = max(_MOST_CLASSES * is_target, options.max_categories)
            return _CategoryStats(path, is_target, most)
        if path in self.categorical:
            raise PlanError(
                f"categorical= of {options.step} needs one word or number a row, but "
                f"{field_name(path)} is {spec}."
            )
        kinds = "biuf" if is_target else "biufmM"
        if kind in kinds and len(spec.shape) <= 1 and all(spec.shape):
            shape = tuple(size or 0 for size in spec.shape)
            return _NumberStats(path, shape, is_target, self.fills.get(path) == "median")
        if is_target and options.scale_target:
            raise PlanError(f"{options.step} cannot scale {field_name(path)}, which is {spec}.")
        return None

    def rule(self, path: Path, stats: _Stats | None) -> Rule:
        if stats is None:
            return Dropped(path) if path in self.dropped else Rule(path)
        if isinstance(stats, _CategoryStats):
            return self._categories(stats)
        if stats.is_target and not self.options.scale_target:
            return PlainTarget(path)
        return self._numbers(stats)

    def _categories(self, stats: _CategoryStats) -> Rule:
        options = self.options
        rule = Categories(stats.path, stats.categories(), options.categories_as, options.unseen)
        if len(stats.seen) > max(20, 0.5 * stats.rows):
            warn(
                f"{options.step} finds {len(stats.seen):,} categories in the {stats.rows:,} rows "
                f"of {field_name(stats.path)}, so a model can only learn them by heart.\n"
                f"  If it holds names or free text, pass drop={list(stats.path[:1])!r}."
            )
        return rule.as_target() if stats.is_target else rule

    def _numbers(self, stats: _NumberStats) -> Rule:
        path, spec = stats.path, self.specs[stats.path]
        if not stats.count.all():
            warn(
                f"{self.options.step} finds no value for {'part of ' if spec.shape else ''}"
                f"{field_name(path)} in {stats.rows:,} rows, so it will be 0 in every row.\n"
                f"  Remove it with drop={list(path[:1])!r}."
            )
        is_whole = spec.dtype.kind in "iu" and not spec.shape and not stats.binary.all()
        if is_whole and not stats.is_target and path and _IDENTIFIER.search(str(path[-1])):
            warn(
                f"{self.options.step} scales {field_name(path)} as a quantity, but it is named "
                f"like an identifier.\n  Pass drop={list(path[:1])!r}, or name it in categorical= "
                "or keep=."
            )
        center, scale = stats.center_and_scale(self.options.scale)
        how = self.fills.get(path, "mean")
        fill = stats.median() if how == "median" else stats.mean if how == "mean" else how
        return Numbers(
            path,
            next(name for name, kinds in DTYPE_KINDS.items() if kind_of(spec.dtype) in kinds),
            spec.shape,
            tuple(center.tolist()),
            tuple(scale.tolist()),
            None if stats.is_target else tuple(np.full(len(center), fill, np.float64).tolist()),
        )


class _NumberStats:
    """Running moments and extremes for each value of a field's rows, without the missing ones."""

    def __init__(self, path: Path, shape: tuple[int, ...], is_target: bool, median: bool) -> None:
        self.path, self.is_target, width = path, is_target, prod(shape)
        self.count, self.mean, self.squares = np.zeros((3, width))
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)
        self.binary = np.ones(width, bool)
        self.rows = 0
        self._sample = (np.empty(0, np.uint64), np.empty((0, width))) if median else None

    def add(self, values: Array) -> None:
        numbers = as_floats(values)
        if (huge := np.abs(numbers) > 1e150).any():
            why = "so it has no mean.\n  Replace it with NaN in a map, or leave out that row."
            raise first_unfit(self.path, values, huge, why)
        if self.is_target and (missing := np.isnan(numbers)).any():
            raise first_unfit(self.path, values, missing, NO_TARGET)
        numbers = numbers.reshape(len(values), len(self.count))
        present = ~np.isnan(numbers)
        count = present.sum(axis=0)
        mean = np.where(present, numbers, 0).sum(axis=0) / np.maximum(count, 1)
        squares = (np.where(present, numbers - mean, 0) ** 2).sum(axis=0)
        # Merging centred moments keeps the digits of a small spread round a large mean.
        share, shift = count / np.maximum(self.count + count, 1), mean - self.mean
        self.squares += squares + shift**2 * self.count * share
        self.mean += shift * share
        self.count += count
        self.low = np.fmin(self.low, np.fmin.reduce(numbers, axis=0))
        self.high = np.fmax(self.high, np.fmax.reduce(numbers, axis=0))
        self.binary &= ((numbers == 0) | (numbers == 1) | ~present).all(axis=0)
        self._draw(numbers)
        self.rows += len(numbers)

    def _draw(self, numbers: Array) -> None:
        if self._sample is not None:
            drawn = mix(np.arange(self.rows, self.rows + len(numbers), dtype=np.uint64))
            keys = np.concatenate([self._sample[0], drawn])
            kept = np.argsort(keys, kind="stable")[:_MEDIAN_SAMPLE]
            self._sample = keys[kept], np.concatenate([self._sample[1], numbers])[kept]

    def median(self) -> Array:
        assert self._sample is not None
        columns = (column[~np.isnan(column)] for column in self._sample[1].T)
        pairs = zip(columns, self.mean, strict=True)
        return np.array([np.median(column) if len(column) else mean for column, mean in pairs])

    def center_and_scale(self, method: str | None) -> tuple[Array, Array]:
        seen = self.count > 0
        center, scale = self.mean, np.sqrt(self.squares / np.maximum(self.count, 1))
        if method == "minmax":
            center, scale = self.low, self.high - self.low
        constant = (self.low == self.high) | (scale == 0)
        center, scale = np.where(constant, self.low, center), np.where(constant, 1, scale)
        as_it_is = self.binary | (method is None)
        return np.where(as_it_is, 0, center), np.where(as_it_is, 1, scale) * seen


class _CategoryStats:
    """The distinct values of one field."""

    def __init__(self, path: Path, is_target: bool, most: int) -> None:
        self.path, self.is_target, self.most = path, is_target, most
        self.seen: set[Any] = set()
        self.rows = 0

    def add(self, values: Array) -> None:
        words = as_words(values)
        if values.dtype.hasobject and not all(k.__hash__ for k in set(map(type, words))):
            mask = np.array([type(word).__hash__ is None for word in words])
            raise first_unfit(self.path, values, mask, _NO_CATEGORY)
        new = set(words) - self.seen
        wanted = str if values.dtype.hasobject else (int, float)
        odd = {w for w in new if w in (np.inf, -np.inf) or not (w is None or isinstance(w, wanted))}
        if odd:
            why = _NO_CATEGORY
            if any(hasattr(word, "year") for word in odd):
                why += " fl.from_table gives dates and periods as times, which can be scaled."
            raise first_unfit(self.path, values, np.array([w in odd for w in words]), why)
        if self.is_target and None in new:
            raise first_unfit(self.path, values, np.array([w is None for w in words]), NO_TARGET)
        self.seen |= new
        self.rows += len(words)

    def categories(self) -> tuple[Any, ...]:
        """Text keeps its spelling, unless training has it with both forms of an accent."""
        spellings: dict[Any, Any] = {}
        for word in self.seen - {None}:
            key = composed(word)
            spellings[key] = key if key in spellings else word
        return (*sorted(spellings.values()), *(self.seen & {None}))


def row_labels(plan: Node) -> frozenset[str]:
    """The fields of its sources that hold row labels, unless `select` has named them.

    pandas and R save those as a first column without a name.
    """
    nodes = list(walk(plan))
    sources = (node for node in nodes if not node.inputs and not node.spec_is_observed)
    selected = {name for node in nodes if isinstance(node, Select) for name in node.fields}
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


_Stats = _NumberStats | _CategoryStats
