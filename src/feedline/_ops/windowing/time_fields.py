"""The fields that hold each row's time: those that the user names, and those that are found."""

import re
from collections.abc import Callable
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np

from feedline._core.node import Node
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, fields
from feedline._core.values import UnfitValue
from feedline._ops.encoding.encode import unencoded
from feedline._ops.field_choice import is_field
from feedline._ops.row_values import row_values
from feedline._ops.subset import Subset
from feedline._ops.windowing.times import calendar_times
from feedline.errors import PlanError

# For each of year, month, day, hour, minute and second: its unit, its lowest and its highest.
_PARTS = ("Y", 1000, 9999), ("M", 1, 12), ("D", 1, 31), ("h", 0, 24), ("m", 0, 59), ("s", 0, 60)
_OTHER_PART = re.compile("quarter|week|season", re.IGNORECASE)
_IN_ORDER = "Give the fields as year, month, day, hour, minute, second, as far as there are any."
_NAME_OF_A_TIME = re.compile(r"date_?(time)?|time_?stamp|year", re.IGNORECASE)
_NO_TIME_OF_THE_ROW = re.compile("birth|born|^dob$|expir", re.IGNORECASE)
_MAY_BE_A_DATE = re.compile(r"(?=.{5,40}$)(?!\d{1,7}$).*\d\d")
NAMES_A_TIME = re.compile(
    r"date|time|year|quarter|month|week|day|hour|minute|period|step|^t$", re.I
)
_MAY_NAME_DATES = re.compile(r"date|time|year|month|week|day|period|ymd|^(ds|dt|ts)$", re.I)
_SAMPLED = 32
_FEWEST_STEPS = 4
# A column is ordered if this share of its steps go one way.
_ORDERED = 0.75


def given_times(plan: Node, time: Any, step: str) -> Array:
    """A field or an array, a day and a time of day as text, or a year and its parts as numbers."""
    is_list = isinstance(time, (list, tuple)) and 0 < len(time) <= len(_PARTS)
    if not is_list or not all(map(is_field, time)) or not _names_fields(plan, time):
        return row_values(unencoded(plan, time), time, "time", step)
    columns = [row_values(unencoded(plan, name), name, "time", step) for name in time]
    if len(columns) == 1:
        return columns[0]
    if all(column.ndim == 1 and column.dtype.kind in "iuf" for column in columns):
        return _from_parts(time, columns, step)
    days, hours = columns[0].tolist(), columns[1].tolist()
    if len(time) > 2 or not set(map(type, days + hours)) <= {str, type(None)}:
        raise PlanError(
            f"{step} can join time={time!r} only if both fields are text, or all are numbers.\n"
            f"  {_IN_ORDER}"
        )
    joined = (day and hour and f"{day} {hour}" for day, hour in zip(days, hours, strict=True))
    return np.fromiter(joined, object, len(days))


def agreed(readings: list[Array], outcome: Callable[[Array], Array], step: str) -> Array:
    """The first reading, if it makes no difference whether the day or the month comes first."""
    if any((outcome(readings[0]) != outcome(other)).any() for other in readings[1:]):
        raise PlanError(
            f"{step} cannot tell whether the dates have the day or the month first.\n"
            "  Pass them as an array of numpy.datetime64, such as "
            'pandas.to_datetime(dates, format="%d/%m/%Y").to_numpy().'
        )
    return readings[0]


def time_order(times: Array) -> Array:
    return np.argsort(times, kind="stable")


def calendar_fields(spec: Any) -> list[Any]:
    """The fields that are named year, month, day and so on, as far as there are any."""
    names = {str(key).lower(): key for key in spec} if isinstance(spec, dict) else {}
    parts = takewhile(names.__contains__, ("year", "month", "day", "hour", "minute", "second"))
    return [names[part] for part in parts]


def _names_fields(plan: Node, names: Any) -> bool:
    """A list as long as the plan may be its times."""
    if len(names) != plan.length:
        return True
    return isinstance(plan.spec, dict) and all(name in plan.spec for name in names)


def _from_parts(names: Any, columns: list[Array], step: str) -> Array:
    times = np.zeros(len(columns[0]), "datetime64[Y]")
    for name, values, (unit, low, high) in zip(names, columns, _PARTS, strict=False):
        fits = (values >= low) & (values <= high) & (values == values.round())
        steps = np.where(fits, values, low).astype(np.int64) - (1970 if unit == "Y" else low)
        finer = times + steps.astype(f"timedelta64[{unit}]")
        if unit == "D":
            fits &= finer.astype(times.dtype) == times
        if not fits.all() or _OTHER_PART.search(str(name)):
            row = int(fits.argmin())
            found = ", ".join(f"{n}={c[row]}" for n, c in zip(names, columns, strict=True))
            raise PlanError(f"{step} finds no date in row {row:,}: {found}.\n  {_IN_ORDER}")
        times = finer
    return times


class Dates(NamedTuple):
    """A column of dates as numbers, with NaN where one is missing."""

    field: Any
    times: Array
    steps: Array
    """From each row to the next, or zero where that is unknown or of no interest."""
    is_sorted_as_text: bool = False
    """Whether they go back as their text rises, as from 01/12/2024 to 02/01/2024."""

    @property
    def rising(self) -> float:
        """The share of its steps that go forward."""
        return float(np.mean(self.steps[self.steps != 0] > 0))

    @property
    def is_in_order(self) -> bool:
        return self.rising >= _ORDERED and not self.is_sorted_as_text

    @property
    def falls(self) -> bool:
        return self.rising <= 1 - _ORDERED


def usual_step(steps: Array, share: float) -> Any:
    """The median, if that share of the steps are near it, as the lengths of months are."""
    usual = np.median(steps) if len(steps) else 0
    return usual if usual > 0 and np.mean(np.abs(steps / usual - 1) < 0.25) >= share else None


def is_data(source: Node) -> bool:
    """Whether it has rows that can be looked at without calling a function of the user's."""
    is_plain = source.row_mapping.is_stored or not (source.inputs or source.calls_user_code)
    return is_plain and source.indexed and bool(source.length)


def date_fields(source: Node) -> list[Any]:
    """The fields that start like dates."""
    if not is_data(source):
        return []
    assert isinstance(source.length, int)
    start = Subset(source, np.arange(min(source.length, _SAMPLED), dtype=np.int64))
    return [
        path[0]
        for path, spec in fields(source.spec)
        if len(path) == 1 and not spec.shape and _may_hold_dates(path[0], spec)
        if _readings(path[0], row_values(start, path[0], "time", source.label))
    ]


def ordering_dates(source: Node, rows: Index, continues: Array | bool = True) -> Dates | None:
    """The field that most nearly rises over these rows; else one that falls, or a shuffled grid."""
    found = []
    for name in date_fields(source):
        values = row_values(Subset(source, rows), name, "time", source.label)
        for times in _readings(name, values):
            steps = np.nan_to_num(np.diff(times)) * continues
            if np.count_nonzero(steps) >= _FEWEST_STEPS:
                found.append(Dates(name, times, steps, _is_sorted_as_text(values, steps)))
    found.sort(key=lambda dates: dates.rising)
    ordered = [d for d in reversed(found) if d.is_in_order] + [d for d in found if d.falls]
    grids = (d for d in found if d.is_sorted_as_text or _is_grid(d.times))
    return next(chain(ordered, grids), None)


def _is_sorted_as_text(values: Array, steps: Array) -> bool:
    if values.dtype != object or np.sum(steps < 0) < _FEWEST_STEPS:
        return False
    at = np.flatnonzero(steps)
    return bool((values[at] < values[at + 1]).all())


def _is_grid(times: Array) -> bool:
    """Whether they are evenly spaced once sorted. Several series each have the same ones."""
    steps = np.diff(np.unique(times))
    return len(steps) >= _FEWEST_STEPS and usual_step(steps, _ORDERED) is not None


def _may_hold_dates(name: Any, spec: Spec) -> bool:
    if _NO_TIME_OF_THE_ROW.search(str(name)):
        return False
    is_named = spec.dtype.kind in "iuf" and _MAY_NAME_DATES.search(str(name))
    return spec.dtype.kind == "M" or spec.holds is str or bool(is_named)


def _readings(name: Any, values: Array) -> list[Array]:
    """Each way in which the values are times, as floats with NaN where one is missing."""
    if values.dtype.kind in "iuf":
        times = calendar_times(values)
        if times is None and _NAME_OF_A_TIME.fullmatch(str(name)):
            return [values.astype(np.float64)]
        ways = [] if times is None else [times]
    else:
        ways = [values] if values.dtype.kind == "M" else _spelt_dates(values)
    return [np.where(np.isnat(times), np.nan, times.astype(np.int64)) for times in ways]


def _spelt_dates(texts: Array) -> list[Array]:
    if not _MAY_BE_A_DATE.match(next((text for text in texts if text), "")):
        return []
    from feedline._ops.windowing.dates import readings

    try:
        return [one.times for one in readings(texts) if one.times.dtype.kind == "M"]
    except UnfitValue:
        return []
