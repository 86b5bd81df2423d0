"""One value for each row, given as a field or as an array: for `stratify`, `groups` and `time`."""

import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, mapped
from feedline._core.cached import cached_property
from feedline._core.node import Node, unit_of
from feedline._core.passes import optimised
from feedline._core.positions import Positions
from feedline._core.spec import Spec, kind_of, reshaped
from feedline._core.structure import Array, Index, Path, render
from feedline._core.values import UnfitValue, as_array, is_instance, is_missing, plain
from feedline._ops.field_choice import Field, is_field, resolve, resolve_column
from feedline._ops.requirements import finite_length
from feedline._runtime.looking import whole_epoch
from feedline.errors import PlanError

FieldOrValues = Field | ArrayLike
_INTERVAL = ("left", "right")
"""The fields that a table has for an interval of pandas, such as a bin of `cut`."""


def row_values(plan: Node, given: FieldOrValues, name: str, step: str) -> Array:
    """The values, with a first axis as long as the plan, which is finite and indexed."""
    if names := _several_names(plan, given):
        return np.stack([codes_of(row_values(plan, one, name, step)) for one in names], axis=1)
    if is_field(given):
        try:
            field = _locate(plan, given, f"{name}= of {step}")
        except PlanError as error:
            hint = "\n  For a field that the windows leave out, pass an array of its values."
            raise PlanError(f"{error}{hint if plan.series.footprints else ''}") from None
        values = whole_epoch(optimised(field), 0)
    else:
        values = _from_array(plan, given, name, step)
    if isinstance(values, dict):
        values = np.stack([values[bound] for bound in _INTERVAL], axis=-1)
    if not isinstance(values, np.ndarray):
        raise PlanError(f"{step} needs {name}= to be one field of fixed size, unlike {given!r}.")
    if 0 in values.shape[1:]:
        raise PlanError(
            f"{step} needs {name}= to have a value in each row, but its rows are empty."
        )
    if kind_of(values.dtype) != values.dtype.kind:
        values = values.astype(np.float64)  # NumPy misplaces the NaN of bfloat16 when it sorts.
    if values.dtype == object:
        _require_single_values(values, f"{step} needs {name}=")
    return np.asarray(values[:, 0] if values.shape[1:] == (1,) else values)


def _several_names(plan: Node, given: Any) -> list[str]:
    """As in ["store", "item"]. A list as long as the plan holds the values themselves."""
    is_list = isinstance(given, (list, tuple)) and 0 < len(given) != plan.length
    known = plan.spec if is_list and isinstance(plan.spec, dict) else ()
    return list(given) if known and all(isinstance(n, str) and n in known for n in given) else []


def _require_single_values(values: Array, needs: str) -> None:
    for position, value in enumerate(values.flat):
        try:
            hash(value)
        except TypeError:
            raise PlanError(
                f"{needs} to be numbers, text or dates, but row {position // values[0:1].size:,} "
                f"holds the {type(value).__name__} {reprlib.repr(value)}.\n"
                "  Give each row one such value, for example str(value)."
            ) from None


def _from_array(plan: Node, given: Any, name: str, step: str) -> Array:
    if is_instance(getattr(given, "dtype", None), "pandas", "PeriodDtype"):
        given = getattr(given, "array", given).to_timestamp()
    try:
        values = plain(as_array(given, long_integers_as_objects=True))
    except UnfitValue as error:
        raise PlanError(f"{step} cannot use {name}=: {error}.") from None
    if values.ndim and len(values) == plan.length:
        return values
    for mark in plan.series.footprints if values.ndim else ():
        # One value for each row of the series: a window has that of its first row.
        if mark.cover and mark.series is not None and len(mark.series) == len(values):
            first = mark.cover(np.arange(finite_length(plan, step), dtype=np.int64)).first
            return values.take(first if isinstance(mark.series, range) else mark.series[first], 0)
    found = f"{len(values):,} values" if values.ndim else repr(given)
    raise PlanError(
        f"{step} needs {name}= to be a field, or one value for each of the {plan.length:,} "
        f"{unit_of(plan)}, but got {found}."
    )


def _locate(plan: Node, field: Any, step: str) -> Node:
    spec = plan.spec
    if isinstance(spec, Spec):
        # In a window over a matrix, the first axis is time.
        axis = int(len(spec.shape) == 2 and bool(plan.series.footprints))
        row = reshaped(spec, spec.shape[axis:])
        return _OneField(plan, (), resolve_column(field, row, step), axis)
    if isinstance(spec, tuple) and isinstance(field, str):
        # As in (inputs, targets), where the inputs are a dict.
        for position, part in enumerate(spec):
            if isinstance(part, dict) and field in part:
                return _OneField(plan, (position, field), None)
    key = resolve(field, spec, step)
    is_interval = isinstance(spec[key], dict) and tuple(spec[key]) == _INTERVAL
    if not isinstance(spec[key], Spec) and not is_interval:
        raise PlanError(f"{step} needs a single field, but {field!r} is {render(spec[key])}.")
    return _OneField(plan, (key,), None)


@dataclass(frozen=True, eq=False, repr=False)
class _OneField(RowByRow):
    """One field of each element, or one column of that field."""

    path: Path
    column: int | None
    axis: int = 0

    name = "field"
    ragged_fields = frozenset()

    def _follow(self, holder: Any) -> Any:
        for key in self.path:
            holder = holder[key]
        return holder

    @cached_property
    def spec(self) -> Any:
        spec = self._follow(self.input.spec)
        if self.column is None:
            return spec
        return reshaped(spec, spec.shape[: self.axis] + spec.shape[self.axis + 1 :])

    @property
    def fields_needed(self) -> frozenset[str] | None:
        return frozenset(self.path[:1]) if isinstance(self.input.spec, dict) else None

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        column, axis = self.column, self.axis
        if isinstance(block, Columns):
            data = self._follow(block.data)
            return Columns(data if column is None else data.take(column, axis + 1), len(block))
        if column is None:
            return mapped(block, lambda element, _: self._follow(element))
        return mapped(block, lambda element, _: element.take(column, axis))


def codes_of(values: Array) -> Index:
    """Numbers the distinct values in order of first appearance, so their type does not matter."""
    if values.ndim > 1:
        columns = [codes_of(column) for column in values.reshape(len(values), -1).T]
        values = np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)[1].reshape(-1)
    if values.dtype == object:
        seen: dict[Any, int] = {}
        missing = (v if type(v) is str or not is_missing(v) else None for v in values)
        return np.fromiter((seen.setdefault(value, len(seen)) for value in missing), np.int64)
    _, first, codes = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first)).astype(np.int64)[codes]
