"""`mixed-series`: windows over a table in which several series take turns."""

import re
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from feedline._checks.clock import OutOfTime
from feedline._checks.glance import elements_of
from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._core.bases import RowByRow
from feedline._core.node import Node
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._ops.row_values import codes_of
from feedline._ops.select import Select
from feedline._ops.windowing.windows import Windows

_MOST_ROWS = 3000
_TIME_OF_DAY = re.compile(r"\d\d?[:.]\d\d([:.]\d\d)?")
_PART_OF_A_TIME = re.compile(
    r"(?<![a-z])(time(stamp)?|day|week|hour|hr|min(ute)?|sec(ond)?|period|slot|shift|step|tick)s?"
    r"(?![a-z])|^(h|hh|t)$"
)


def check_series(parts: list[Part], ledger: Ledger) -> None:
    owners = {step: part for part in parts if part.scan.rows for step in part.steps(Windows)}
    for step, part in owners.items():
        has_times = any("gaps in time" in note for note in step.notes())
        # A dilation can pick one series out of several.
        if step.grouped or has_times or step.shape.dilation > 1 or ledger.has("mixed-series"):
            continue
        try:
            found = _turns(_columns(part, step.input))
        except (OutOfTime, Exception):  # It reads fields that the part itself may not.
            ledger.not_checked.append(f"mixed-series: the rows under {step.label}.")
            continue
        if found is not None:
            date, key, count = found
            ledger.add(
                "mixed-series",
                False,
                f"{step.label} takes its rows for one series, but up to {count:,} in a row have "
                f"the same {date!r}, each with another {key!r}. So every window mixes them.",
                f"Pass groups={key!r}, time={date!r}.",
            )


def _columns(part: Part, rows: Node) -> dict[str, Array]:
    """The start of the fields that could be a time or name a series, before any step drops them."""
    while isinstance(rows, RowByRow) or rows.row_mapping.passes_through:
        rows = rows.inputs[0]
    spec = part.readable(rows).spec
    kinds = {
        name: field.dtype
        for name, field in (spec.items() if isinstance(spec, dict) else ())
        if isinstance(name, str) and isinstance(field, Spec) and not field.shape
        if field.dtype.kind in "iuMm" or field.holds is str
    }
    if not any(dtype.kind in "MO" for dtype in kinds.values()):
        return {}
    with closing(elements_of(part, Select(rows, tuple(kinds)))) as elements:
        table = list(islice(elements, _MOST_ROWS))
    return {name: np.array([row[name] for row in table], dtype) for name, dtype in kinds.items()}


def _turns(columns: dict[str, Array]) -> tuple[str, str, int] | None:
    """A date that repeats, a field that tells its rows apart, and the most rows of one time."""
    kinds = {name: _time_kind(values) for name, values in columns.items()}
    dates = [name for name, kind in kinds.items() if kind == "M"]
    if not dates:
        return None
    # A day repeats in one series too, if the hour has a column of its own.
    times = [name for name in columns if kinds[name] or _PART_OF_A_TIME.search(_in_words(name))]
    moves = np.any([columns[name][1:] != columns[name][:-1] for name in times], axis=0)
    if moves.sum() < 2 or moves.mean() > 2 / 3:
        return None
    moments: Index = np.concatenate([[0], np.cumsum(moves)])
    most = int(np.bincount(moments).max())
    for name in (name for name in columns if name not in times):
        codes = codes_of(columns[name])
        count = int(codes.max()) + 1
        if count <= 2 * most and len(np.unique(moments * count + codes)) == len(codes):
            return max(dates, key=lambda date: len(set(columns[date].tolist()))), name, most
    return None


def _in_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _time_kind(values: Any) -> str:
    """As a dtype has it: "M" for dates, "m" for times of day, and otherwise empty."""
    if values.dtype.kind != "O":
        return str(values.dtype.kind) if values.dtype.kind in "Mm" else ""
    texts = [text for text in values if text is not None]
    # Codes such as "07" and "1001" would pass for hours and years.
    if not texts or (texts[0].isdigit() and len(texts[0]) < 8):
        return ""
    from feedline._ops.windowing.dates import UnreadableDate, readings

    try:
        return str(readings(values)[0].times.dtype.kind)
    except UnreadableDate:  # 18.00.00 is spelt like a date, and refused as one.
        return "m" if all(map(_TIME_OF_DAY.fullmatch, texts)) else ""
