"""Learns an encoder's rules in one pass over a plan."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from math import isfinite, prod
from numbers import Real
from typing import Any

import numpy as np

from feedline._core.blocks import Columns
from feedline._core.chainable import Chainable
from feedline._core.length import Endless
from feedline._core.node import Node
from feedline._core.origin import warn
from feedline._core.passes import optimised
from feedline._core.spec import Spec, kind_of
from feedline._core.stacking import stack
from feedline._core.structure import Path, field_name, fields
from feedline._ops.encoding.columnwise import RefusedValue, as_column
from feedline._ops.encoding.row_labels import row_labels
from feedline._ops.encoding.rules import (
    DTYPE_KINDS,
    Categories,
    Dropped,
    Numbers,
    PlainTarget,
    Rule,
)
from feedline._ops.encoding.tallies import CategoryTally, NumberTally
from feedline._ops.field_choice import is_field, resolve
from feedline._ops.unbatch import unbatch
from feedline._runtime.run import Iteration
from feedline._runtime.skips import Skips
from feedline.errors import PlanError

# Sums depend on how rows are grouped, so the groups are fixed by the schema alone.
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 16_384, 1 << 20
_MOST_CLASSES = 1_000_000
_IDENTIFIER = re.compile(r"(?i:(^|[_ ])id$)|[a-z]I[dD]$")

Tally = NumberTally | CategoryTally


@dataclass(frozen=True)
class Request:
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


def fit_rules(plan: Node, request: Request) -> list[Rule]:
    plan = _rows_of(plan, request.step)
    fitting = _Fitting(plan.spec, row_labels(plan), request)
    tallies = {path: fitting.tally(path, spec) for path, spec in fields(plan.spec)}
    active = [tally for tally in tallies.values() if tally is not None]
    if not active:
        raise PlanError(
            f"{request.step} finds nothing to learn: it encodes text, numbers, times and flat "
            "rows of numbers, and no such field is left."
        )
    if isinstance(plan.spec, dict):
        plan = plan.narrowed(frozenset(tally.path[0] for tally in active)) or plan
    _count(optimised(plan), active, request)
    if not active[0].rows:
        raise PlanError(f"{request.step} got a dataset without rows.\n  See train.explain().")
    return [fitting.rule(path, tally) for path, tally in tallies.items()]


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


def _count(plan: Node, tallies: list[Tally], request: Request) -> None:
    width = sum(prod(size or 256 for size in spec.shape) for _, spec in fields(plan.spec))
    size = max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // max(1, width)))
    skips = Skips()
    with closing(Iteration(skips)) as run, closing(run.open(plan, 0, None)) as stage:
        while (chunk := stage.read_fully(size)) is not None:
            if isinstance(chunk.block, Columns):
                columns = dict(fields(chunk.block.data))
            else:
                rows = [dict(fields(row)) for row in chunk.block]
                wanted = [{t.path: row.get(t.path) for t in tallies} for row in rows]
                columns = stack(wanted, frozenset(), request.step)
            try:
                for tally in tallies:
                    tally.add(as_column(columns[tally.path]))
                    _check_size(tally, request.step)
            except RefusedValue as refused:
                where = run.source_of(chunk.origins[refused.index[0]])
                raise refused.located(request.step, where) from None
    skips.report()


def _check_size(tally: Tally, step: str) -> None:
    if isinstance(tally, CategoryTally) and len(tally.seen) > tally.most:
        raise PlanError(
            f"{step} finds more than {tally.most:,} categories in {field_name(tally.path)}: "
            f"{len(tally.seen):,} in its first {tally.rows:,} rows.\n"
            f"  If it holds names or free text, pass drop={list(tally.path[:1])!r}, or keep= to "
            'leave it as it is.\n  Otherwise raise max_categories=, with categories_as="index".'
        )


class _Fitting:
    """Decides what becomes of each field."""

    def __init__(self, spec: Any, labels: frozenset[str], request: Request) -> None:
        self.spec, self.request, self.specs = spec, request, dict(fields(spec))
        self.targets, self.categorical, self.kept, self.dropped = (
            self._named(name, getattr(request, name))
            for name in ("target", "categorical", "keep", "drop")
        )
        if isinstance(spec, tuple):
            if self.dropped:
                raise PlanError(f"{request.step} cannot drop= from a tuple. Use select first.")
            if request.target is None:  # As in (x, y) and (x, y, weight).
                self.targets = {p for p in self.specs if p[0] == 1} - self.kept
                self.kept |= {p for p in self.specs if p[0] > 1}
        used = self.targets | self.categorical
        if both := (used & (self.kept | self.dropped)) | (self.kept & self.dropped):
            raise PlanError(
                f"{request.step} is told two things about {field_name(min(both))}.\n"
                "  A field in keep= or drop= can be in no other argument."
            )
        self.dropped |= ({(name,) for name in labels} & self.specs.keys()) - used - self.kept
        if request.scale_target and (not self.targets or request.scale is None):
            raise PlanError(f"{request.step} needs a target= and a scale= for scale_target=True.")
        self.fills = dict(self._fills())

    def _named(self, argument: str, given: Any) -> set[Path]:
        if given is None:
            return set()
        step = f"{argument}= of {self.request.step}"
        names = [given] if is_field(given) or not hasattr(given, "__iter__") else list(given)
        if names and isinstance(self.spec, Spec):
            raise PlanError(
                f"{step} names a field, but the rows are single arrays.\n"
                "  Part the target from the features first, with as_supervised, and fit on that."
            )
        keys = {resolve(name, self.spec, step) for name in names}
        return {path for path in self.specs if path and path[0] in keys}

    def _fills(self) -> Iterator[tuple[Path, Any]]:
        given = self.request.fill
        by_field = isinstance(given, Mapping)
        for name, fill in given.items() if by_field else [(None, given)]:
            is_number = isinstance(fill, Real) and isfinite(fill)
            if not is_number and not (isinstance(fill, str) and fill in ("mean", "median")):
                raise PlanError(
                    f'{self.request.step} needs fill= to be "mean", "median", a number, or a dict '
                    f"of these by field, not {fill!r}."
                )
            for path in self._named("fill", name) if by_field else self.specs:
                yield path, fill

    def tally(self, path: Path, spec: Spec) -> Tally | None:
        request, is_target = self.request, path in self.targets
        if path in self.kept or path in self.dropped:
            return None
        kind = kind_of(spec.dtype)
        is_text = kind == "O" and spec.holds is not bytes
        if not spec.shape and (is_text or (path in self.categorical and kind in "biuf")):
            most = max(_MOST_CLASSES * is_target, request.max_categories)
            return CategoryTally(path, is_target, most)
        if path in self.categorical:
            raise PlanError(
                f"categorical= of {request.step} needs one word or number a row, but "
                f"{field_name(path)} is {spec}."
            )
        kinds = "biuf" if is_target else "biufmM"
        if kind in kinds and len(spec.shape) <= 1 and all(spec.shape):
            shape = tuple(size or 0 for size in spec.shape)
            return NumberTally(path, shape, is_target, self.fills.get(path) == "median")
        if is_target and request.scale_target:
            raise PlanError(f"{request.step} cannot scale {field_name(path)}, which is {spec}.")
        return None

    def rule(self, path: Path, tally: Tally | None) -> Rule:
        if tally is None:
            return Dropped(path) if path in self.dropped else Rule(path)
        if isinstance(tally, CategoryTally):
            return self._categories(tally)
        if tally.is_target and not self.request.scale_target:
            return PlainTarget(path)
        return self._numbers(tally)

    def _categories(self, tally: CategoryTally) -> Rule:
        request = self.request
        rule = Categories(tally.path, tally.categories(), request.categories_as, request.unseen)
        if len(tally.seen) > max(20, 0.5 * tally.rows):
            warn(
                f"{request.step} finds {len(tally.seen):,} categories in the {tally.rows:,} rows "
                f"of {field_name(tally.path)}, so a model can only learn them by heart.\n"
                f"  If it holds names or free text, pass drop={list(tally.path[:1])!r}."
            )
        return rule.as_target() if tally.is_target else rule

    def _numbers(self, tally: NumberTally) -> Rule:
        path, spec = tally.path, self.specs[tally.path]
        if not tally.count.all():
            warn(
                f"{self.request.step} finds no value for {'part of ' if spec.shape else ''}"
                f"{field_name(path)} in {tally.rows:,} rows, so it will be 0 in every row.\n"
                f"  Remove it with drop={list(path[:1])!r}."
            )
        is_whole = spec.dtype.kind in "iu" and not spec.shape and not tally.binary.all()
        if is_whole and not tally.is_target and path and _IDENTIFIER.search(str(path[-1])):
            warn(
                f"{self.request.step} scales {field_name(path)} as a quantity, but it is named "
                f"like an identifier.\n  Pass drop={list(path[:1])!r}, or name it in categorical= "
                "or keep=."
            )
        center, scale = tally.center_and_scale(self.request.scale)
        how = self.fills.get(path, "mean")
        fill = tally.median() if how == "median" else tally.mean if how == "mean" else how
        return Numbers(
            path,
            next(name for name, kinds in DTYPE_KINDS.items() if kind_of(spec.dtype) in kinds),
            spec.shape,
            tuple(center.tolist()),
            tuple(scale.tolist()),
            None if tally.is_target else tuple(np.full(len(center), fill, np.float64).tolist()),
        )
