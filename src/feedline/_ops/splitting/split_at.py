"""`split_at`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._core.chainable import D
from feedline._core.node import Node, unit_of
from feedline._core.origin import here
from feedline._core.structure import Array
from feedline._ops.field_choice import Field
from feedline._ops.requirements import finite_length
from feedline._ops.row_values import FieldOrValues
from feedline._ops.splitting.in_time import agreed, readings_of, spans, time_part
from feedline._ops.splitting.parts import Title
from feedline._ops.splitting.request import refuse_late_split
from feedline._ops.splitting.split import Splits
from feedline._ops.windowing.time_fields import time_readings
from feedline.errors import PlanError


def split_at(
    self: D, field: FieldOrValues | Sequence[Field], *, validation: Any = None, test: Any = None
) -> Splits[D]:
    """Divides the rows at dates or values of `field`, which is as `time` in `windows`.

    Each part starts at its date or value, and train has all that is earlier. The rows may be in
    any order, and hold several series. Each part keeps their order. A window belongs to the part
    that has all of its rows, so those that cross a border are left out.

    >>> days = fl.from_arrays({"day": ["2024-03-01", "2024-01-31", "2024-02-01"]})
    >>> train, test = days.split_at("day", test="2024-02")
    >>> train.to_numpy()["day"].tolist(), len(test)
    (['2024-01-31'], 2)
    """
    step, plan = here("split_at"), self._plan
    refuse_late_split(plan, step)
    total = finite_length(plan, step)
    asked = {"validation": validation, "test": test}
    borders = {name: _border(at, name, step) for name, at in asked.items() if at is not None}
    if not borders:
        raise PlanError(f'{step} was asked for no part.\n  For example: validation="2024-06-01".')
    if not total:
        raise PlanError(f"{step} has no rows to split.\n  ds.explain() shows where they went.")
    for one, other in pairwise(borders.values()):
        if _is_date(one) != _is_date(other) or not one < other:
            raise PlanError(f"{step} needs validation={one} to come before test={other}.")
    are_dates = _is_date(next(iter(borders.values())))

    def part_numbers(times: Array) -> Array:
        if _is_date(times) != are_dates or times.dtype.kind == "m":
            wanted = 'dates such as "2024-06-01"' if _is_date(times) else "numbers"
            raise PlanError(f"{step} needs borders that are {wanted}, as the field has {times[0]}.")
        return np.asarray(sum(times >= border for border in borders.values()))

    def times_of(node: Node) -> Array:
        readings = readings_of(node, field, step, numbers_are_dates=are_dates)
        return agreed(readings, part_numbers, step)

    first, last = spans(plan, total, times_of, step)
    numbers = np.where(part_numbers(first) == part_numbers(last), part_numbers(first), -1)
    crossing = int((numbers < 0).sum())
    note = f"{crossing:,} of {total:,} windows cross a border, and are in no part."
    hows = {"train": f"before {min(borders.values())}"}
    hows |= {name: f"from {border}" for name, border in borders.items()}
    parts = {}
    for number, (name, how) in enumerate(hows.items()):
        title = Title("split_at", name, how, (note,) * bool(crossing))
        parts[name] = time_part(plan, title, numbers == number)
        if not parts[name].length:
            raise PlanError(
                f"{step} leaves {name} empty: it is {how}, and the {unit_of(plan)} run from "
                f"{first.min()} to {last.max()}. {' '.join(title.notes)}".rstrip()
            )
    return Splits({name: self._then(node) for name, node in parts.items()})


def _is_date(value: Any) -> bool:
    return np.asarray(value).dtype.kind == "M"


def _border(given: Any, name: str, step: str) -> Any:
    if isinstance(given, (int, float, np.integer, np.floating)) and not isinstance(given, bool):
        return given
    try:
        (times,) = time_readings(np.fromiter([given], object), step, True)
        if _is_date(times):
            return times[0]
    except (PlanError, ValueError):  # It is no date, or can be read in two ways.
        pass
    raise PlanError(
        f'{step} needs {name} to be a number or a date such as "2024-06-01", not {given!r}.'
    )
