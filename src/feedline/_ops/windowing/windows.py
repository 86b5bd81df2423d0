"""`windows`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.blocks import Block, Columns, mapped, zipped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.digest import digest
from feedline._core.node import Node, Unary
from feedline._core.origin import here, warn
from feedline._core.passes import optimised
from feedline._core.positions import Length, Positions
from feedline._core.row_mapping import Cover, Footprint, Kind, RowMapping, Series
from feedline._core.spec import Spec, reshaped, with_leading_axis
from feedline._core.stage import Run
from feedline._core.structure import Index, Path
from feedline._ops.encoding.encode import filled_fields, unencoded
from feedline._ops.encoding.supervised import Supervised
from feedline._ops.field_choice import Field, choose, is_field, resolve, resolve_column
from feedline._ops.requirements import finite_length, require_rows
from feedline._ops.row_values import FieldOrValues, row_values
from feedline._ops.windowing.layout import WindowStarts, lay_out
from feedline._ops.windowing.order import Order, checked_order
from feedline.errors import PlanError

_MOST_CALLS_A_ROW = 4


def windows(
    self: D,
    length: int,
    *,
    step: int = 1,
    dilation: int = 1,
    horizon: int = 0,
    target_offset: int | None = None,
    target: Field | Sequence[Field] | None = None,
    features: Sequence[Field] | None = None,
    future: Field | Sequence[Field] | None = None,
    groups: FieldOrValues | None = None,
    time: FieldOrValues | Sequence[Field] | None = None,
    max_gap: Any = None,
    order: Order = None,
) -> D:
    """Sliding windows over a series. They are cut when they are read, and never stored.

    A window is `length` rows that are `dilation` apart, and one starts every `step` rows.

    With a `horizon`, elements are `(inputs, targets)`. The targets are `horizon` consecutive
    rows, from `target_offset` rows after the window's first row: by default, just after its
    last. `target` limits them to a field or column, or a list of those. `features` makes the
    inputs one float32 matrix of the listed fields or columns, as `as_supervised` does.

    `future` lists what is known in advance, such as prices or the calendar. Elements are then
    `((past, future), targets)`, where `future` is a float32 matrix over the targets' rows.

    No window crosses from one of `groups` to the next, a gap in `time`, or a seam left by
    `concatenate`, `repeat` or a fold. Both are a field, a column or an array. `groups` may also
    be a list of fields, and `time` two fields of text, a day and a time of day, or fields of
    numbers: year, month, day, hour and so on. Named fields are read as they were before `encode`.
    A gap is a step longer than `max_gap`, which by default is 1.5 times the median step.

    Without `time`, windows also stop where `subset` left rows out, where a column of dates goes
    back or has a gap, and between files that do not continue each other. `order="as_is"` crosses
    all of those. `"dates"` sorts the rows by `time` or by their column of dates, and
    `"file_numbers"` puts those of part2.csv before those of part10.csv.

    >>> inputs, targets = fl.range(5).windows(3, horizon=1).to_numpy()
    >>> inputs.tolist(), targets.tolist()
    ([[0, 1, 2], [1, 2, 3]], [[3], [4]])
    """
    where = here("windows")
    length = whole_number(length, "length", "windows")
    step = whole_number(step, "step", "windows")
    dilation = whole_number(dilation, "dilation", "windows")
    horizon = whole_number(horizon, "horizon", "windows", least=0)
    if not horizon and (target is not None or target_offset is not None or future is not None):
        raise PlanError(f"{where} has no targets without a horizon.\n  Add horizon=1, or more.")
    if max_gap is not None and time is None:
        raise PlanError(f"{where} needs time= to measure max_gap against.")
    reach = (length - 1) * dilation + 1
    offset = reach
    if target_offset is not None:
        offset = whole_number(target_offset, "target_offset", "windows", least=0)
    shape = _Shape(length, dilation, horizon, offset, max(reach, offset + horizon))

    plan = self._plan
    # The windows of an endless repeat are those of one pass, repeated.
    is_endless = plan.row_mapping.repeats_passes and plan.settings()["count"] is None
    series = plan.inputs[0] if is_endless else plan
    count = _series_length(series, groups is not None and time is not None, where)
    series, layout = lay_out(
        series,
        count,
        span=shape.span,
        step=step,
        groups=groups,
        time=time,
        max_gap=max_gap,
        order=checked_order(order, "windows"),
        where=where,
    )
    chosen = _as_target(target, where), _as_features(features, "features", where)
    known = _as_features([future] if is_field(future) else future, "future", where)
    node = Windows(series, shape, layout, *chosen, groups is not None, known)
    if not series.spec_is_observed:
        _ = node.spec  # A wrong target is reported at this line.
    _refuse_filled_targets(node, where)
    _warn_of_repeated_work(series, (length + horizon) // step, where)
    return self._then(plan.with_inputs([node]) if is_endless else node)


def _series_length(plan: Node, is_gathered: bool, where: str) -> int:
    require_rows(plan, where)
    count = finite_length(plan, where)
    cause = plan.series.scrambled_by
    if cause is not None and not (is_gathered and plan.series.only_lacks_rows):
        raise PlanError(
            f"{where} needs rows in the order of their series, and after {cause} "
            "neighbouring rows are no longer neighbours in time.\n"
            "  Make the windows first: ds.windows(...).split(...), and then shuffle."
        )
    return count


def _refuse_filled_targets(node: "Windows", where: str) -> None:
    """An encoder that was not told the target would put the mean into its gaps."""
    shape = node.shape
    for name in filled_fields(node.input).intersection(node.target_names):
        if (raw := unencoded(node.input, name)) is node.input or raw.spec_is_observed:
            continue
        values = row_values(raw, name, "target", where)
        gaps = np.flatnonzero((values != values).reshape(len(values), -1).any(axis=1))
        first = node.layout.starts(np.arange(node.layout.offsets[-1])) + shape.target_offset
        if (np.searchsorted(gaps, first) < np.searchsorted(gaps, first + shape.horizon)).any():
            raise PlanError(
                f"{where} takes its targets from {name!r}, whose missing values the encoder fills "
                "in, so a model would learn made-up targets.\n"
                "  Leave out those rows with subset, or fill them yourself before you encode."
            )


def _warn_of_repeated_work(series: Node, uses: int, where: str) -> None:
    """Each row is in `uses` windows. Keeping a random function's results would change them."""
    steps, waiting = [], [series]
    while waiting:
        steps.append(waiting.pop())
        waiting += () if steps[-1].row_mapping.keeps_first_epoch else steps[-1].inputs
    functions = [node for node in steps if node.calls_user_code and node.inputs]
    if uses > _MOST_CALLS_A_ROW and functions and not any(n.row_mapping.by_epoch for n in steps):
        warn(
            f"{where} runs {functions[0].label} about {uses:,} times for each row, once in each "
            "window that holds it.\n  Add materialize() or cache() before windows, to run it once."
        )


def _lists_fields(given: Any) -> bool:
    return isinstance(given, (list, tuple, range)) and len(given) > 0 and all(map(is_field, given))


def _as_target(target: Any, where: str) -> Any:
    if target is None or is_field(target):
        return target
    if _lists_fields(target):
        return tuple(target)
    raise PlanError(
        f"{where} needs target= to be a field or column, or a list of them, not "
        f"{type(target).__name__}.\n  For targets in another array: "
        "fl.from_arrays(x, y).windows(..., target=1)."
    )


def _as_features(features: Any, name: str, where: str) -> tuple[Field, ...] | None:
    if features is None:
        return None
    if _lists_fields(features):
        return tuple(features)
    raise PlanError(f"{where} needs {name}= to be a list of fields or columns, not {features!r}.")


class _Features(Supervised):
    """Its errors name the call that the user wrote."""

    @property
    def label(self) -> str:
        return f"windows at {self.origin}"


@dataclass(frozen=True)
class _Shape:
    """Which rows, counted from its first, a window's inputs and targets are."""

    length: int
    dilation: int
    horizon: int
    target_offset: int
    span: int
    """From the first row to the last, the targets' included."""


@dataclass(frozen=True, eq=False, repr=False)
class Windows(Unary):
    """Cuts each window from its input when it is read."""

    shape: _Shape
    layout: WindowStarts
    target: Any
    features: tuple[Field, ...] | None
    grouped: bool
    future: tuple[Field, ...] | None = None
    reads_targets: bool = True
    """False to predict, where they may be missing. An empty array then stands in their place."""

    name = "windows"
    row_mapping = RowMapping(Kind.GROUP, cuts_windows=True)

    def arguments(self) -> str:
        options = (
            ("step", self.layout.step, 1),
            ("dilation", self.shape.dilation, 1),
            ("horizon", self.shape.horizon, 0),
        )
        given = [f"{name}={value}" for name, value, default in options if value != default]
        return ", ".join([str(self.shape.length), *given])

    def notes(self) -> list[str]:
        return list(self.layout.notes)

    def settings(self) -> dict[str, Any]:
        shape, layout = self.shape, self.layout
        return {
            "arguments": self.arguments(),
            "target_offset": shape.target_offset,
            "content": digest(layout.first_rows, layout.offsets),
        }

    @cached_property
    def length(self) -> Length:
        return int(self.layout.offsets[-1])

    @cached_property
    def spec(self) -> Any:
        row = self.input.spec
        inputs = with_leading_axis(self._input_rows.spec, self.shape.length)
        if not self.shape.horizon:
            return inputs
        if self._future_rows is not None:
            inputs = inputs, with_leading_axis(self._future_rows.spec, self.shape.horizon)
        if not self.reads_targets:
            return inputs, Spec((0,), np.float32)
        if isinstance(row, Spec) and self.target is not None:
            columns = self._columns(row)
            row = reshaped(row, (*np.shape(columns), *row.shape[1:]))
        else:
            row = self._fields(row)
        return inputs, with_leading_axis(row, self.shape.horizon)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset()  # Such a field is a Ragged in each window already, and stacks as one.

    @property
    def target_names(self) -> tuple[Any, ...]:
        return self.target if isinstance(self.target, tuple) else (self.target,)

    @property
    def feature_keys(self) -> tuple[Any, ...]:
        return (self.features or ()) + (self.future or ())

    def _columns(self, row: Spec) -> int | list[int]:
        if isinstance(self.target, tuple):
            return [resolve_column(column, row, self.label) for column in self.target]
        return resolve_column(self.target, row, self.label)

    def _fields(self, holder: Any) -> Any:
        if self.target is None:
            return holder
        if isinstance(self.target, tuple):
            return choose(holder, self.target, self.label)
        return holder[resolve(self.target, holder, self.label)]

    def _targets(self, data: Any, leading_axes: int) -> Any:
        if not isinstance(data, np.ndarray):
            return self._fields(data)
        return data.take(self._columns(Spec(data.shape[leading_axes:], data.dtype)), leading_axes)

    @cached_property
    def _input_rows(self) -> Node:
        if self.features is None:
            return self.input
        return optimised(_Features(self.input, None, self.features, None, origin=self.origin))

    @cached_property
    def _future_rows(self) -> Node | None:
        if self.future is None:
            return None
        row = self.input.spec
        key = resolve_column if isinstance(row, Spec) else resolve
        known = {key(name, row, self.label) for name in self.future}
        if self.target is None or known & {key(n, row, self.label) for n in self.target_names}:
            raise PlanError(
                f"{self.label} has a target in future=, so a model would be handed the answer.\n"
                "  Name the targets in target=, and only what is known in advance in future=."
            )
        return optimised(_Features(self.input, None, self.future, None, origin=self.origin))

    @cached_property
    def _target_rows(self) -> Node:
        names = self.target_names
        by_name = all(isinstance(name, str) for name in names)
        return (self.input.narrowed(frozenset(names)) if by_name else None) or self.input

    def read(self, at: Positions, run: Run) -> Block:
        shape, starts = self.shape, self.layout.starts(at.index)
        inputs = self._input_rows.read_spans(at.moved(starts), shape.length, shape.dilation, run)
        if not shape.horizon:
            return inputs
        later = at.moved(starts + shape.target_offset)
        if self._future_rows is not None:
            inputs = zipped((inputs, self._future_rows.read_spans(later, shape.horizon, 1, run)))
        if not self.reads_targets:
            return zipped((inputs, Columns(np.empty((len(at), 0), np.float32), len(at))))
        targets = self._target_rows.read_spans(later, shape.horizon, 1, run)
        if self.target is not None and isinstance(targets, Columns):
            targets = Columns(self._targets(targets.data, 2), len(at))
        elif self.target is not None:
            targets = mapped(targets, lambda window, _: self._targets(window, 1))
        return zipped((inputs, targets))

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        shape = self.shape
        inputs = np.arange(shape.length) * shape.dilation
        within = np.union1d(inputs, shape.target_offset + np.arange(shape.horizon))
        rows = self.layout.starts(at.index)[:, None] + within
        return [(self.input, at.expanded(rows.reshape(-1), len(within)))]

    def _cover(self, index: Index) -> Cover:
        first = self.layout.starts(index)
        return Cover(
            first, first + self.shape.span - 1, self.layout.groups[self.layout.stretch_of(index)]
        )

    @property
    def series(self) -> Series:
        overlapping = self.shape.span > self.layout.step
        mark = Footprint(self.label, self._cover, overlapping, self.grouped, self.layout.series)
        return Series(self.label, footprints=(mark,))


def as_windows(node: Node) -> Windows | None:
    """The step, if it is `windows`, for those that need its shape or its times."""
    return node if isinstance(node, Windows) else None
