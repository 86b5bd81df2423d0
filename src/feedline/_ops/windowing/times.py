"""Finds the times of a series, and the gaps in them."""

import re
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from feedline._core.node import Node
from feedline._core.positions import changes
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, fields
from feedline._core.values import UnfitValue
from feedline._ops.row_values import row_values
from feedline._ops.subset import Subset
from feedline.errors import PlanError

# Wide enough for months of 28 to 31 days, and narrow enough to notice one missing row.
GAP_OVER_USUAL_STEP = 1.5
_NAME_OF_A_TIME = re.compile(r"date_?(time)?|time_?stamp|year", re.IGNORECASE)
_NO_TIME_OF_THE_ROW = re.compile("birth|born|^dob$|expir", re.IGNORECASE)
_MAY_BE_A_DATE = re.compile(r"(?=.{5,40}$)(?!\d{1,7}$).*\d\d")
_SAMPLED = 32
_FEWEST_STEPS = 4
# A column is ordered if this share of its steps go one way.
_ORDERED = 0.75


@dataclass(frozen=True)
class TimeBreaks:
    """The times as they were read, and the rows that follow a gap in them."""

    times: Array
    rows: Index
    note: str
    guess: str = ""
    """The `max_gap` that was assumed, as the user would write it."""
    is_uneven: bool = False
    """Whether most steps are far from the usual one, as between events."""


def time_breaks(
    values: Array, groups: Index | None, seams: Index, rows: Index | range, max_gap: Any, step: str
) -> TimeBreaks:
    """Where more than `max_gap` lies between neighbours. `rows` names them in messages."""
    continues = np.ones(max(len(values) - 1, 0), bool)
    continues[seams - 1] = False
    if groups is not None:
        continues[changes(groups) - 1] = False
    how = ""
    allows_dates = max_gap is None or isinstance(max_gap, (timedelta, np.timedelta64))
    if allows_dates and (calendar := calendar_times(values)) is not None:
        values, how = (
            calendar,
            " The numbers were read as dates, which a number as max_gap prevents.",
        )
    if (texts := as_text(values)) is not None:
        values, how = _dates(texts, continues, rows, step)
    times = as_times(values, step)
    missing = np.flatnonzero(times != times)
    if len(missing):
        raise PlanError(f"{step} finds no time in row {rows[missing[0]]:,}.\n  Drop or fill it.")
    backward = np.flatnonzero(continues & (times[1:] <= times[:-1]))
    if len(backward):
        at = int(backward[0])
        hint = ""
        if texts is not None and times[at] == times[at + 1]:
            hint = '\n  If the time of day has a column of its own, pass time=["day", "hour"].'
        raise PlanError(
            f"{step} needs time to rise, but row {rows[at]:,} is at {times[at]} and row "
            f"{rows[at + 1]:,} at {times[at + 1]}.\n"
            "  Sort the rows by time. If they hold several series, name those with groups=." + hint
        )
    steps = times[1:] - times[:-1]
    if not continues.any():
        return TimeBreaks(times, np.empty(0, np.int64), "")
    guess, is_uneven = "", False
    if max_gap is None:
        usual = np.sort(steps[continues])[(int(continues.sum()) - 1) // 2]
        is_gap, rule = steps / usual > GAP_OVER_USUAL_STEP, f"1.5 times the usual step of {usual}"
        guess = _as_argument(usual)
        is_uneven = bool(np.mean(np.abs(steps[continues] / usual - 1) < 0.25) < 0.5)
    else:
        limit = _as_duration(max_gap, steps, step)
        # In floats, 0.3 - 0.2 and 0.4 - 0.3 fall on different sides of 0.1.
        slack = 2 * np.spacing(np.abs(times[1:])) if times.dtype.kind == "f" else 0
        is_gap, rule = steps > limit + slack, f"max_gap={max_gap}"
    found = np.flatnonzero(continues & is_gap) + 1
    note = f"Found {len(found):,} gaps in time, longer than {rule}.{how}"
    return TimeBreaks(times, found, note, guess, is_uneven)


def _as_argument(usual: Any) -> str:
    """The longest step that is no gap beside this usual one."""
    if not isinstance(usual, np.timedelta64):
        return repr(GAP_OVER_USUAL_STEP * float(usual))
    unit, size = np.datetime_data(usual.dtype)
    return f'np.timedelta64({int(usual.astype(np.int64)) * size * 3 // 2}, "{unit}")'


def as_text(values: Array) -> Array | None:
    """The values as str and None, if they are dates that are spelt out."""
    if values.ndim != 1 or not len(values):
        return None
    if values.dtype.kind in "SU":
        return values.astype(str).astype(object)
    kinds = set(map(type, values)) - {type(None)} if values.dtype == object else set()
    if kinds == {bytes}:
        return np.array([value and value.decode(errors="replace") for value in values], object)
    return values if kinds and all(issubclass(kind, str) for kind in kinds) else None


def calendar_times(values: Array) -> Array | None:
    """The times that numbers such as 202412, 20241231 or 2024123123 spell, if they all do."""
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "iuf":
        return None
    if not (values.min() >= 180001 and values.max() < 1e14 and (values % 1 == 0).all()):
        return None
    numbers = values.astype(np.int64)
    pairs = (len(str(numbers[0])) - 4) // 2
    years = numbers // 100**pairs
    if years.min() < 1800 or years.max() > 2100:
        return None
    times: Array = (years - 1970).astype("datetime64[Y]")
    for done, unit in enumerate("MDhms"[:pairs], 1):
        within = numbers // 100 ** (pairs - done) % 100 - (unit in "MD")
        finer = times.astype(f"datetime64[{unit}]") + within
        if (finer.astype(times.dtype) != times).any():
            return None
        times = finer
    return times.astype("datetime64[D]") if pairs == 1 else times


def _dates(texts: Array, continues: Array, rows: Index | range, step: str) -> tuple[Array, str]:
    """Where the calendar allows both 01/02 and 02/01, the times must rise, and rise evenly."""
    from feedline._ops.windowing.dates import readings

    try:
        found = readings(texts)
    except UnfitValue as error:
        raise PlanError(
            f"{step} cannot read time= as dates: {texts[error.row]!r} in row "
            f"{rows[error.row]:,} {error.reason}.\n"
            "  Mend it, or pass an array of numbers or of numpy.datetime64."
        ) from None
    for is_likely in (_rises, _rises_evenly):
        found = [one for one in found if is_likely(np.diff(one.times)[continues])] or found
    one, other = found[0], found[-1]
    differ = np.flatnonzero((one.times != other.times) & (one.times == one.times))
    if len(differ) and _rises(np.diff(one.times)[continues]):
        at = int(differ[0])
        raise PlanError(
            f"{step} finds time= ambiguous: {texts[at]!r} in row {rows[at]:,} is {one.times[at]} "
            f"{one.order}, or {other.times[at]} {other.order}, and no other row settles it.\n"
            "  Pass time= as an array of numpy.datetime64, such as "
            'pandas.to_datetime(dates, format="%d/%m/%Y").to_numpy().'
        )
    return one.times, f" Dates were read {one.order}." if one.order else ""


def _rises(steps: Array) -> bool:
    return bool((steps > np.timedelta64(0)).all())


def _rises_evenly(steps: Array) -> bool:
    return _rises(steps) and (not len(steps) or steps.max() / steps.min() <= GAP_OVER_USUAL_STEP)


def as_times(values: Array, step: str) -> Array:
    if values.ndim == 1 and values.dtype == object:
        values = _parsed(values, step)
    if values.ndim != 1 or values.dtype.kind not in "iufMm":
        raise PlanError(
            f"{step} needs time= to be one number or date a row, not {values.dtype} of shape "
            f"{values.shape[1:]}."
        )
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
        return values.astype("datetime64[D]")
    return values


def _parsed(values: Array, step: str) -> Array:
    def instant(value: Any) -> Any:
        offset = value.utcoffset() if getattr(value, "tzinfo", None) else None
        return value if offset is None else value.replace(tzinfo=None) - offset

    try:
        return np.array([instant(value) for value in values], dtype="datetime64")
    except (ValueError, TypeError) as error:
        raise PlanError(
            f"{step} cannot read time= as dates: {error}.\n"
            "  Pass an array of numbers or of numpy.datetime64."
        ) from None


def _as_duration(max_gap: Any, steps: Array, step: str) -> Any:
    is_duration = isinstance(max_gap, (timedelta, np.timedelta64))
    if steps.dtype.kind == "m":
        if is_duration and np.datetime_data(np.timedelta64(max_gap).dtype)[0] not in (
            "Y",
            "M",
            "generic",
        ):
            return np.timedelta64(max_gap)
        wanted = 'a duration such as np.timedelta64(3, "D"), since the times are dates'
    elif not is_duration and isinstance(max_gap, (int, float, np.number)) and max_gap > 0:
        return max_gap
    else:
        wanted = "a positive number, since the times are numbers"
    raise PlanError(f"{step} needs max_gap to be {wanted}, not {max_gap!r}.")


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
    is_data = source.row_mapping.is_stored or not (source.inputs or source.calls_user_code)
    if not is_data or not (source.indexed and source.length):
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
    from feedline._ops.windowing.dates import readings

    try:
        return [one.times for one in readings(texts) if one.times.dtype.kind == "M"]
    except UnfitValue:
        return []
