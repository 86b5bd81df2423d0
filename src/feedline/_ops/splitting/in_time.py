"""Parts that are cut at a time, in whatever order the rows and their series come."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._core.node import Node, files_of, sources_of, unit_of, walk
from feedline._core.positions import NO_ROWS, Positions, changes
from feedline._core.structure import Array, Index, field_name, fields
from feedline._ops.combining.tracing import trace_rows
from feedline._ops.row_values import codes_of, row_values
from feedline._ops.splitting.parts import Title, ranges_part
from feedline._ops.subset import Subset
from feedline._ops.windowing.time_fields import (
    NAMES_A_TIME,
    agreed,
    calendar_fields,
    date_fields,
    given_times,
    is_data,
    ordering_dates,
    time_order,
)
from feedline._ops.windowing.times import calendar_times, time_readings, utc_offsets
from feedline._ops.windowing.windows import as_windows
from feedline._runtime.looking import looked_at
from feedline.errors import PlanError

Spans = tuple[Array, Array]
"""The first and the last time of each element."""
_BY_POSITION = (
    "Say when each row was, with time=. If the rows are one series in the order of time, pass "
    'order="as_is".'
)
_ZONED = re.compile(r"\d:\d\d.*(z|utc|gmt|[-+]\d)", re.I)
_COMES_ROUND = re.compile(r"hour|^hr$|minute|second|day.?of|weekday", re.I)
_COUNTS_STEPS = re.compile(r"t|step|time_?(step|idx|index)", re.I)
_TIME_ALONE = re.compile(rf"{_COUNTS_STEPS.pattern}|time|day|week|month|period", re.I)
_SAMPLED_ROWS, _MOST_COLUMNS, _SHORTEST_SERIES = 4096, 256, 4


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


def _values_of(node: Node, given: Any, step: str) -> Array:
    """Of a field, or of an array with a value for each row of the series."""
    if (windows := as_windows(node)) is not None:
        order, node = windows.layout.series, windows.input
        if isinstance(order, np.ndarray) and np.shape(given) == order.shape:
            given = row_values(node, given, "time", step)[order]
    return given_times(node, given, step)


def _zone_of(plan: Node, given: Any) -> str | None:
    """That of a field, or of a Polars series. Their values are in UTC, and do not show it."""
    if not isinstance(given, str):
        return getattr(getattr(given, "dtype", None), "time_zone", None)
    return next((source.zones[given] for source in sources_of(plan) if given in source.zones), None)


def parts_at(
    plan: Node, total: int, field: Any, asked: dict[str, Any], step: str
) -> dict[str, Node]:
    """The parts of `split_at`."""
    borders = {name: _border(at, name, step) for name, at in asked.items() if at is not None}
    if not borders:
        raise PlanError(f'{step} was asked for no part.\n  For example: validation="2024-06-01".')
    for one, other in pairwise(borders.values()):
        if _is_date(one) != _is_date(other) or not one < other:
            raise PlanError(f"{step} needs validation={one} to come before test={other}.")
    are_dates = _is_date(next(iter(borders.values())))

    starts, clocks = dict(borders), []

    def part_numbers(times: Array) -> Array:
        if _is_date(times) != are_dates or times.dtype.kind == "m":
            wanted = 'dates such as "2024-06-01"' if _is_date(times) else "numbers"
            raise PlanError(f"{step} needs borders that are {wanted}, as the field has {times[0]}.")
        return np.asarray(sum(times >= border for border in starts.values()))

    def times_of(node: Node) -> Array:
        values = _values_of(node, field, step)
        times = agreed(time_readings(values, step, are_dates), part_numbers, step)
        if _is_date(times):
            clocks.append((times, times + utc_offsets(values, times, _zone_of(plan, field))))
        return times

    first, last = spans(plan, total, times_of, step)
    for name, border in borders.items():
        # A part starts when the first clock shows its date, so that no later row is in train.
        if are_dates and clocks and not _ZONED.search(str(asked[name])):
            utc, local = map(np.concatenate, zip(*clocks, strict=True))
            starts[name] = utc.min(where=local >= border, initial=utc.max() + 1)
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
    return parts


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


def known_spans(plan: Node, total: int, time: Any, step: str) -> Spans | None:
    """By `time`, by that of `windows`, or by a column of dates. None if the rows have no time."""

    def read(node: Node, given: Any) -> Array:
        return agreed(time_readings(_values_of(node, given, step), step, False), time_order, step)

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
            with suppress(PlanError):  # Beside a year, a "day" may be that of the week.
                if len(parts := calendar_fields(source.spec)) > 1 and columns:
                    finer = read(Subset(source, rows), parts)
                    columns += [finer] * bool((finer[1:] >= finer[:-1]).all())
            # Of several, the one that rises best may be no time of the row, as a shop's opening.
            is_sorted = bool(columns) and all((c[1:] >= c[:-1]).all() for c in columns)
            if is_sorted or (len(columns) == 1 and ordering_dates(source, rows)):
                found.append((places, max(columns, key=lambda column: len(np.unique(column)))))
    at, first = np.unique(np.concatenate([NO_ROWS, *(p for p, _ in found)]), return_index=True)
    if len(at) < plan.length:
        raise PlanError(
            f"{step} must not train on the future, and the rows have dates, but no one column "
            f"that they clearly follow.\n  {_BY_POSITION}"
        )
    return np.concatenate([times for _, times in found]).take(first)


def refuse_other_orders(plan: Node, step: str) -> None:
    """For a plan without dates, whose later elements are about to count as later in time."""
    assert isinstance(plan.length, int)
    # The start shows short series, and a sample of the whole shows long ones.
    for stride in {1, -(-plan.length // _SAMPLED_ROWS)}:
        sample = np.arange(0, min(plan.length, stride * _SAMPLED_ROWS), stride, dtype=np.int64)
        for source, _, rows, _ in trace_rows(Subset(plan, sample), len(sample)):
            windows = as_windows(source) if stride == 1 else None
            if windows is not None and not windows.grouped:  # Groups are each cut by themselves.
                refuse_other_orders(windows.input, step)
            for sign in _other_orders(source, rows) if is_data(source) else ():
                raise PlanError(
                    f"{step} would take later rows for later times, and so train on the future: "
                    f"in {source.label}, {sign}.\n  {_BY_POSITION}"
                )


def _other_orders(source: Node, rows: Index) -> Iterator[str]:
    """The signs that these rows are several series, one after another, or one that is reversed."""
    columns = dict(_flat_columns(source, rows)) if len(rows) >= 2 * _SHORTEST_SERIES else {}
    steps = {
        name: np.diff(values.astype(np.float64))
        for name, values in columns.items()
        if values.dtype.kind in "iuf" and not _COMES_ROUND.search(name)
    }
    for name, step in steps.items():
        is_dated = calendar_times(columns[name]) is not None and columns[name].min() > 1e7
        if (step <= 0).all() and step.any() and (is_dated or _TIME_ALONE.fullmatch(name)):
            yield f"{name!r} falls"
        elif (is_dated or _COUNTS_STEPS.fullmatch(name)) and 0 < np.mean(step < 0) <= 0.25:
            yield f"{name!r} starts again"
    # An hour starts again with each day, so no field that is named as a time tells series apart.
    keys = {repr(name): values for name, values in columns.items() if not NAMES_A_TIME.search(name)}
    if (files := files_of(source)) is not None:
        keys["file"] = files.file_of(rows)
    for key, values in keys.items():
        codes = codes_of(values)
        sizes, ends = np.bincount(codes), changes(codes) - 1
        if len(sizes) != len(ends) + 1 or not len(ends) or np.median(sizes) < _SHORTEST_SERIES:
            continue
        for name, step in steps.items():
            within = np.delete(step, ends)
            if np.mean(within > 0) > 0.95 and np.mean(step[ends] < 0) >= 0.5:
                yield f"{name!r} starts again with each new {key}"
        if values.dtype.hasobject and np.ptp(sizes) <= 1:
            yield f"each {key} has as many rows, one after another"


def _flat_columns(source: Node, rows: Index) -> Iterator[tuple[str, Array]]:
    """The fields that hold one number or word a row, and the columns of narrow matrices."""
    flat = [
        path
        for path, spec in fields(source.spec)
        if spec.dtype.kind in "iuf" or (spec.holds is str and not spec.shape)
        if len(spec.shape) < 2 and all(size and size <= _MOST_COLUMNS for size in spec.shape)
    ]
    if flat and isinstance(source.spec, dict):
        source = source.narrowed(frozenset(path[0] for path in flat)) or source
    columns = dict(fields(looked_at(source, Positions.of(rows)))) if flat else {}
    for path in flat:
        name = path[-1] if path and isinstance(path[-1], str) else field_name(path)
        if columns[path].ndim == 1:
            yield name, columns[path]
        else:
            yield from ((f"column {n} of {name}", one) for n, one in enumerate(columns[path].T))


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
