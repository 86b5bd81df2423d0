"""Each row's time, from one field or from several."""

import re
from typing import Any

import numpy as np

from feedline._core.node import Node
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._ops.encoding.encode import unencoded
from feedline._ops.field_choice import is_field
from feedline._ops.row_values import row_values
from feedline._ops.windowing.times import as_text, as_times, calendar_times
from feedline.errors import PlanError

# For each of year, month, day, hour, minute and second: its unit, its lowest and its highest.
_PARTS = ("Y", 1000, 9999), ("M", 1, 12), ("D", 1, 31), ("h", 0, 24), ("m", 0, 59), ("s", 0, 60)
_OTHER_PART = re.compile("quarter|week|season", re.IGNORECASE)
_IN_ORDER = "Give the fields as year, month, day, hour, minute, second, as far as there are any."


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


def time_readings(values: Array, step: str, numbers_are_dates: bool) -> list[Array]:
    """Each way to read the values as numbers or datetime64. None of them may be missing."""
    if (texts := as_text(values)) is not None:
        from feedline._ops.windowing.dates import readings

        try:
            found = [one.times for one in readings(texts)]
        except UnfitValue as error:
            raise PlanError(
                f"{step} cannot read the times as dates: {texts[error.row]!r} in row "
                f"{error.row:,} {error.reason}.\n"
                "  Mend it, or pass an array of numbers or of numpy.datetime64."
            ) from None
    else:
        dates = calendar_times(values) if numbers_are_dates else None
        found = [as_times(values if dates is None else dates, step)]
    if (missing := found[0] != found[0]).any():
        raise PlanError(f"{step} finds no time in row {missing.argmax():,}.\n  Drop or fill it.")
    return found
