"""Parts that are cut at a time, in whatever order the rows and their series come."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._core.node import Node, walk
from feedline._core.positions import NO_ROWS
from feedline._core.structure import Array, Index
from feedline._ops.combining.tracing import trace_rows
from feedline._ops.row_values import row_values
from feedline._ops.splitting.parts import Title, ranges_part
from feedline._ops.subset import Subset
from feedline._ops.windowing.time_fields import given_times, time_readings
from feedline._ops.windowing.times import date_fields, ordering_dates
from feedline._ops.windowing.windows import as_windows
from feedline.errors import PlanError

Spans = tuple[Array, Array]
"""The first and the last time of each element."""
_BY_POSITION = (
    "Say when each row was, with time=. If the rows are one series in the order of time, pass "
    'order="as_is".'
)


@dataclass(frozen=True, eq=False, repr=False)
class TimePart(Subset):
    """The elements of a period. As in a subset, a series goes on across the others' rows."""

    title: Title = field(kw_only=True, metadata={"affects_results": False})

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.title.step

    def arguments(self) -> str:
        return f"{self.title.part}, {self.title.how}"

    def notes(self) -> list[str]:
        return list(self.title.notes)


def time_part(plan: Node, title: Title, mask: Array) -> Node:
    rows = np.flatnonzero(mask)
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
        return ranges_part(plan, title, rows[:1], rows[-1:] + 1)
    return TimePart(plan, rows, title=title)


def spans(plan: Node, total: int, times_of: Callable[[Node], Array], step: str) -> Spans:
    """`times_of` gives the times of the plan's rows or, for a `windows` step, of its input's."""
    if not plan.series.footprints:
        return (times_of(plan),) * 2
    pieces = []
    for source, at, index, _ in trace_rows(plan, total):
        if (node := as_windows(source)) is None or node.input.series.footprints:
            raise PlanError(
                f"{step} cannot tell which times the elements cover, because of {source.label}.\n"
                "  Split the rows first, and then make the windows of each part."
            )
        times, first = times_of(node), node.layout.starts(index)
        last, falls = first + node.shape.span - 1, np.append(0, np.cumsum(times[1:] < times[:-1]))
        if (falls[first] != falls[last]).any():
            raise PlanError(
                f"{step} needs time to rise within each window, but it goes back in {node.label}."
                "\n  Pass the same field as time= to windows."
            )
        pieces.append((at, times[first], times[last]))
    # Zipped windows cover the times of them all.
    places, firsts, lasts = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(places, kind="stable")
    starts = np.searchsorted(places[order], np.arange(total))
    return np.minimum.reduceat(firsts[order], starts), np.maximum.reduceat(lasts[order], starts)


def readings_of(node: Node, given: Any, step: str, *, numbers_are_dates: bool) -> list[Array]:
    """Each way to read a field, or an array with a value for each row of the series."""
    if (windows := as_windows(node)) is not None:
        order, node = windows.layout.series, windows.input
        if isinstance(order, np.ndarray) and np.shape(given) == order.shape:
            given = row_values(node, given, "time", step)[order]
    return time_readings(given_times(node, given, step), step, numbers_are_dates)


def agreed(readings: list[Array], outcome: Callable[[Array], Array], step: str) -> Array:
    """The first reading, if it makes no difference whether the day or the month comes first."""
    if any((outcome(readings[0]) != outcome(other)).any() for other in readings[1:]):
        raise PlanError(
            f"{step} cannot tell whether the dates have the day or the month first.\n"
            "  Pass them as an array of numpy.datetime64, such as "
            'pandas.to_datetime(dates, format="%d/%m/%Y").to_numpy().'
        )
    return readings[0]


def known_spans(plan: Node, total: int, time: Any, step: str) -> Spans | None:
    """By `time`, by that of `windows`, or by a column of dates. None if the rows have no time."""

    def read(node: Node, given: Any) -> Array:
        readings = readings_of(node, given, step, numbers_are_dates=False)
        return agreed(readings, lambda times: np.argsort(times, kind="stable"), step)

    def times_of(node: Node) -> Array:
        if time is not None:
            return read(node, time)
        if (windows := as_windows(node)) is None:
            return _found_times(node, read, step)
        times = windows.layout.times
        return _found_times(windows.input, read, step) if times is None else times

    nodes = list(walk(plan))
    is_timed = any(w and w.layout.times is not None for w in map(as_windows, nodes))
    if time is None and not is_timed and not any(map(date_fields, nodes)):
        return None
    return spans(plan, total, times_of, step)


def _found_times(plan: Node, read: Callable[[Node, Any], Array], step: str) -> Array:
    """From the column of dates that the rows follow, also where a later step has left it out."""
    assert isinstance(plan.length, int)
    found = []
    for source, places, rows, _ in trace_rows(plan, plan.length):
        with suppress(PlanError):  # Given as time=, the field gets an error of its own.
            columns = [read(Subset(source, rows), name) for name in date_fields(source)]
            # Of several, the one that rises best may be no time of the row, as a shop's opening.
            is_sorted = bool(columns) and all((c[1:] >= c[:-1]).all() for c in columns)
            joined = np.ones(len(rows) - 1, bool)
            if is_sorted or (len(columns) == 1 and ordering_dates(source, rows, joined)):
                found.append((places, max(columns, key=lambda column: len(np.unique(column)))))
    at, first = np.unique(np.concatenate([NO_ROWS, *(p for p, _ in found)]), return_index=True)
    if len(at) < plan.length:
        raise PlanError(
            f"{step} must not train on the future, and the rows have dates, but no one column "
            f"that they clearly follow.\n  {_BY_POSITION}"
        )
    return np.concatenate([times for _, times in found]).take(first)


def expanding_masks(times: Spans, k: int, gap: int, step: str) -> Callable[[int], dict[str, Array]]:
    """Each fold validates on as many distinct times, so that no time is in two parts."""
    first, last = times
    moments = np.unique(first)
    if not (size := len(moments) // (k + 1)):
        raise PlanError(
            f"{step} needs {k + 1:,} distinct times for {k:,} expanding folds, and finds "
            f"{len(moments):,}.\n  {_BY_POSITION}"
        )
    ticks: Index = np.searchsorted(moments, first)

    def masks(number: int) -> dict[str, Array]:
        start = len(moments) - (k - number) * size
        is_past = last < moments[start]
        is_past &= ticks <= int(ticks.max(where=is_past, initial=0)) - min(gap, len(moments))
        return {"train": is_past, "validation": (ticks >= start) & (ticks < start + size)}

    return masks
