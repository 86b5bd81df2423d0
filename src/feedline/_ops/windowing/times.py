"""Reads values as times, and finds the gaps in them."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np

from feedline._core.positions import changes
from feedline._core.structure import Array, Index
from feedline._core.values import UnfitValue
from feedline.errors import PlanError

# Wide enough for months of 28 to 31 days, and narrow enough to notice one missing row.
GAP_OVER_USUAL_STEP = 1.5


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
        values = calendar
        how = " The numbers were read as dates, which a number as max_gap prevents."
    if (texts := as_text(values)) is not None:
        values, how = _dates(texts, continues, rows, step)
    times = as_times(values, step)
    _refuse_missing(times, rows, step)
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


def time_readings(values: Array, step: str, numbers_are_dates: bool) -> list[Array]:
    """Each way to read the values as numbers or datetime64. None of them may be missing."""
    rows = range(len(values))
    if (texts := as_text(values)) is not None:
        found = [one.times for one in _spellings(texts, rows, step)]
    else:
        dates = calendar_times(values) if numbers_are_dates else None
        found = [as_times(values if dates is None else dates, step)]
    _refuse_missing(found[0], rows, step)
    return found


def utc_offsets(values: Array, times: Array, zone: str | None) -> Array:
    """How far the clock of each value is ahead of its reading in `times`."""
    if values.dtype.kind == "O" and getattr(values[0], "tzinfo", None):
        return np.array([value.utcoffset() or 0 for value in values], "timedelta64[s]")
    texts = None if times.dtype == "datetime64[D]" else as_text(values)
    if texts is None and not (zone and values.dtype.kind == "M"):
        return times - times
    from feedline._ops.windowing import dates

    return dates.offsets_in(str(zone), times) if texts is None else dates.spelt_offsets(texts)


def _refuse_missing(times: Array, rows: Index | range, step: str) -> None:
    for at in np.flatnonzero(times != times)[:1]:
        raise PlanError(f"{step} finds no time in row {rows[at]:,}.\n  Drop or fill it.")


def _spellings(texts: Array, rows: Index | range, step: str) -> list[Any]:
    from feedline._ops.windowing.dates import readings

    try:
        return readings(texts)
    except UnfitValue as error:
        raise PlanError(
            f"{step} cannot read time= as dates: {texts[error.row]!r} in row "
            f"{rows[error.row]:,} {error.reason}.\n"
            "  Mend it, or pass an array of numbers or of numpy.datetime64."
        ) from None


def _dates(texts: Array, continues: Array, rows: Index | range, step: str) -> tuple[Array, str]:
    """Where the calendar allows both 01/02 and 02/01, the times must rise, and rise evenly."""
    found = _spellings(texts, rows, step)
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
        unit = np.datetime_data(np.timedelta64(max_gap).dtype)[0] if is_duration else "generic"
        if unit not in ("Y", "M", "generic"):
            return np.timedelta64(max_gap)
        wanted = 'a duration such as np.timedelta64(3, "D"), since the times are dates'
    elif not is_duration and isinstance(max_gap, (int, float, np.number)) and max_gap > 0:
        return max_gap
    else:
        wanted = "a positive number, since the times are numbers"
    raise PlanError(f"{step} needs max_gap to be {wanted}, not {max_gap!r}.")
