"""Finds the column of dates by which a table is ordered, for steps that were given no `time=`."""

import re
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from feedline._core.node import Node
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, fields
from feedline._ops.row_values import row_values
from feedline._ops.series_breaks import calendar_times
from feedline._ops.subset import Subset

_NAME_OF_A_TIME = re.compile(r"date_?(time)?|time_?stamp|year", re.IGNORECASE)
_NO_TIME_OF_THE_ROW = re.compile("birth|born|^dob$|expir", re.IGNORECASE)
_MAY_BE_A_DATE = re.compile(r"(?=.{5,40}$)(?!\d{1,7}$).*\d\d")
_SAMPLED = 32
_FEWEST_STEPS = 4
# A column is ordered if this share of its steps go one way.
_ORDERED = 0.75


class Dates(NamedTuple):
    """A column of dates as numbers, with NaN where one is missing."""

    field: Any
    times: Array
    steps: Array
    """From each row to the next, or zero where that is unknown or of no interest."""

    @property
    def rising(self) -> float:
        """The share of its steps that go forward."""
        return float(np.mean(self.steps[self.steps != 0] > 0))

    @property
    def is_in_order(self) -> bool:
        return self.rising >= _ORDERED

    @property
    def falls(self) -> bool:
        return self.rising <= 1 - _ORDERED


def usual_step(steps: Array, share: float) -> Any:
    """The median, if that share of the steps are near it, as the lengths of months are."""
    usual = np.median(steps) if len(steps) else 0
    return usual if usual > 0 and np.mean(np.abs(steps / usual - 1) < 0.25) >= share else None


def date_fields(source: Node) -> list[Any]:
    """The fields that start like dates. Looking for them calls no function of the user's."""
    if source.inputs or source.calls_user_code or not (source.indexed and source.length):
        return []
    assert isinstance(source.length, int)
    start = Subset(source, np.arange(min(source.length, _SAMPLED), dtype=np.int64))
    return [
        path[0]
        for path, spec in fields(source.spec)
        if len(path) == 1 and not spec.shape and _may_hold_dates(path[0], spec)
        if _readings(path[0], row_values(start, path[0], "time", source.label))
    ]


def ordering_dates(source: Node, rows: Index, continues: Array) -> Dates | None:
    """The field that most nearly rises over these rows; else one that falls, or a shuffled grid."""
    found = []
    for name in date_fields(source):
        for times in _readings(name, row_values(Subset(source, rows), name, "time", source.label)):
            steps = np.nan_to_num(np.diff(times)) * continues
            if np.count_nonzero(steps) >= _FEWEST_STEPS:
                found.append(Dates(name, times, steps))
    found.sort(key=lambda dates: dates.rising)
    ordered = [d for d in reversed(found) if d.is_in_order] + [d for d in found if d.falls]
    grids = (d for d in found if usual_step(np.diff(np.sort(d.times)), _ORDERED) is not None)
    return next(chain(ordered, grids), None)


def _may_hold_dates(name: Any, spec: Spec) -> bool:
    if _NO_TIME_OF_THE_ROW.search(str(name)):
        return False
    is_named = re.search("date|time|year|month|day|period", str(name), re.IGNORECASE)
    return (
        spec.dtype.kind == "M" or spec.holds is str or bool(spec.dtype.kind in "iuf" and is_named)
    )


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
    from feedline._ops.dates import UnreadableDate, readings

    try:
        return [one.times for one in readings(texts) if one.times.dtype.kind == "M"]
    except UnreadableDate:
        return []
