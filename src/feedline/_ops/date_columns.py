"""Finds the column of dates by which a table is ordered, for steps that were given no `time=`."""

import re
from typing import Any, NamedTuple

import numpy as np

from feedline._core.node import Node
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, fields
from feedline._ops.row_values import row_values
from feedline._ops.series_breaks import calendar_times
from feedline._ops.subset import Subset

_NAME_OF_A_TIME = re.compile(r"date_?(time)?|time_?stamp|year", re.IGNORECASE)
_MAY_BE_A_DATE = re.compile(r"(?=.{5,40}$)(?!\d{1,7}$).*\d\d")
_SAMPLED = 32
_FEWEST_STEPS = 4
# A column is ordered if this share of its steps go one way.
_ORDERED = 0.75


class Dates(NamedTuple):
    """A column's steps from each row to the next: positive, negative, or zero where unknown."""

    field: Any
    steps: Array
    rising: float
    """The share of its steps that go forward."""

    @property
    def falls(self) -> bool:
        return self.rising < 0.5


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


def ordering_dates(source: Node, names: list[Any], rows: Index, continues: Array) -> Dates | None:
    """The field that most nearly rises over these rows, or else the one that most nearly falls."""
    found = []
    for name in names:
        for times in _readings(name, row_values(Subset(source, rows), name, "time", "")):
            steps = np.nan_to_num(np.diff(times)) * continues
            if (moves := np.count_nonzero(steps)) >= _FEWEST_STEPS:
                found.append(Dates(name, steps, np.count_nonzero(steps > 0) / moves))
    found.sort(key=lambda dates: dates.rising)
    if found and found[-1].rising >= _ORDERED:
        return found[-1]
    return found[0] if found and found[0].rising <= 1 - _ORDERED else None


def _may_hold_dates(name: Any, spec: Spec) -> bool:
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
        ways = [values] if values.dtype.kind == "M" else _parsed(values)
    return [np.where(np.isnat(times), np.nan, times.astype(np.int64)) for times in ways]


def _parsed(texts: Array) -> list[Array]:
    if not _MAY_BE_A_DATE.match(next((text for text in texts if text), "")):
        return []
    from feedline._ops.dates import UnreadableDate, readings

    try:
        return [one.times for one in readings(texts) if one.times.dtype.kind == "M"]
    except UnreadableDate:
        return []
