"""Finds a split in order of one series whose periods were joined out of order, or overlap.

Dates also go back where a table holds several series, of which the last may rightly be held out.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline._core.node import Node, source_of, walk
from feedline._core.positions import NO_ROWS, Positions, changes
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._ops.combining.tracing import trace_positions, trace_rows
from feedline._ops.encoding.fitting import row_labels
from feedline._ops.requirements import finite_length
from feedline._ops.row_values import codes_of, row_values
from feedline._ops.subset import Subset
from feedline._ops.windowing.order import AS_IS, has_dates, spread_sample
from feedline._ops.windowing.time_fields import NAMES_A_TIME, is_data, ordering_dates
from feedline._ops.windowing.times import GAP_OVER_USUAL_STEP
from feedline._ops.windowing.windows import as_windows
from feedline.errors import PlanError

_HELD_ROWS, _MOST_COMPARED, _FEWEST = 32, 20_000, 4
# Below this share of the held-out rows, they are events that arrived late.
_EARLY = 0.05
_NAMES_A_PERIOD = re.compile(r"file|path|source|export|batch|part$|chunk|season", re.I)


def refuse_mixed_periods(plan: Node, train: Node, held: Iterable[Node], step: str) -> None:
    """The parts are of `plan`, which gives rows, or the windows of one series."""
    series, times, starts, whose = plan, None, NO_ROWS, ""
    if plan.series.footprints:
        found = list(filter(None, map(as_windows, walk(plan))))
        if len(found) != 1 or found[0].layout.order == "as_is":
            return
        series, layout, whose = found[0].input, found[0].layout, " to windows"
        times, starts = layout.times, layout.group_starts
    count = finite_length(series, step)
    if times is None:
        sample = spread_sample(series, count)
        if not has_dates(series) or not _goes_back(_dates_of(sample, step), NO_ROWS):
            return
        times = _dates_of(series, step)
    if times is None or not _goes_back(times, starts):
        return
    # From here on, each array has the rows of each group in the order of time.
    groups = np.searchsorted(starts, np.arange(count), side="right")
    rows = np.lexsort((times, groups))
    ours, theirs = (_covered(parts, series, count)[rows] for parts in ([train], held))
    steps, in_group = np.diff(times[rows]), np.diff(groups) == 0
    moments = np.append(0, np.cumsum(steps.astype(bool) | ~in_group))
    if copy := _copy_across(series, rows, moments, ours, theirs & ~ours, step):
        raise PlanError(
            f"{step} would put the same rows in two parts, as where two exports overlap: "
            f"{_name(series, copy[0])} is also {_name(series, copy[1])}.\n"
            "  Drop the repeated rows. If the parts may share rows, pass allow_overlap=True."
        )
    latest = np.zeros(len(starts) + 1, np.int64)
    np.maximum.at(latest, groups[ours], np.flatnonzero(ours))
    early = np.flatnonzero(theirs & (moments < moments[latest[groups]]))
    if len(early) < max(_FEWEST, _EARLY * theirs.sum()):
        return
    is_join = in_group & (np.diff(rows) != 1)
    longest = GAP_OVER_USUAL_STEP * steps[in_group & ~is_join].max(initial=0)
    # Periods are few, and mostly start where another ends. Series side by side take turns.
    if _FEWEST * is_join.sum() > moments[-1] or np.mean(steps[is_join] <= longest) < 0.5:
        return
    pair = rows[[early[0], latest[groups[early[0]]]]]
    if not _have_other_names(series, pair, step):
        raise PlanError(
            f"{step} would train on the future, since the periods of the series are not in the "
            f"order of time: {_name(series, pair[0])} is held out, and comes before "
            f"{_name(series, pair[1])}.\n  Join them in that order, or sort one table by passing "
            f'order="dates"{whose}. {AS_IS} keeps their order.'
        )


def _dates_of(plan: Node, step: str) -> Array | None:
    """Each row's, from the column that its source follows. A missing one is the one before it."""
    times = np.full(finite_length(plan, step), np.nan)
    for source, places, rows, _ in trace_rows(plan, len(times)):
        if (dates := ordering_dates(source, rows)) is not None:
            known = np.flatnonzero(~np.isnan(dates.times))
            before = np.searchsorted(known, np.arange(len(rows)), side="right") - 1
            times[places] = dates.times[known[before.clip(0)]]
    return None if np.isnan(times).any() else times


def _goes_back(times: Array | None, starts: Index) -> bool:
    falls = NO_ROWS if times is None else np.flatnonzero(times[1:] < times[:-1]) + 1
    return not np.isin(falls, starts).all()


def _covered(parts: Iterable[Node], series: Node, count: int) -> Array:
    """A mask of the rows of `series` that the parts give, or that their windows end with."""
    mask = np.zeros(count, bool)
    for part in parts:
        assert isinstance(part.length, int)
        at = Positions.between(0, part.length)
        for source, _, rows, _ in trace_positions(part, at, lambda node: node is series):
            if source is series:
                mask[rows] = True
            elif (windows := as_windows(source)) is not None:
                mask[windows.layout.starts(rows) + windows.shape.span - 1] = True
    return mask


def _copy_across(
    series: Node, rows: Index, moments: Index, ours: Array, theirs: Array, step: str
) -> tuple[int, int] | None:
    """A row of train and its held-out copy, if nearly all rows at their shared times have one."""
    held = np.flatnonzero(theirs & np.isin(moments, moments[ours]))
    held = held[:: 1 + len(held) // _HELD_ROWS]
    others = np.flatnonzero(ours & np.isin(moments, moments[held]))
    if len(held) < _FEWEST or len(others) > _MOST_COMPARED:
        return None
    chosen = np.append(others, held)
    columns = [codes for _, codes in _columns(Subset(series, rows[chosen]), step, names_only=False)]
    # Series of a few coarse values agree by chance. One column that varies is the time.
    if sum(len(set(codes[len(others) :])) >= len(held) / 2 for codes in columns) < 2:
        return None
    ids = codes_of(np.stack([moments[chosen], *columns], axis=1))
    firsts = np.unique(ids, return_index=True)[1][ids[len(others) :]]
    if np.mean(is_copy := firsts < len(others)) < 0.9:
        return None
    return int(rows[others[firsts[is_copy][0]]]), int(rows[held[is_copy][0]])


def _have_other_names(series: Node, pair: Index, step: str) -> bool:
    """Whether the two rows are of two series, such as subjects who were recorded in turn."""
    for name, codes in _columns(series, step, names_only=True):
        count = len(changes(codes))
        is_name = count == codes.max() and _FEWEST * count < len(codes)
        is_period = NAMES_A_TIME.search(name) or _NAMES_A_PERIOD.search(name)
        if is_name and not is_period and codes[pair[0]] != codes[pair[1]]:
            return True
    return False


def _columns(plan: Node, step: str, names_only: bool) -> Iterator[tuple[str, Index]]:
    """Codes for the values of each field that all of its sources have, as they are stored.

    Names are words and whole numbers. Without `names_only`, one nested field leaves none.
    """
    count, found = finite_length(plan, step), defaultdict[Any, list[tuple[Index, Array]]](list)
    for source, places, rows, _ in trace_rows(plan, count):
        specs = source.spec if is_data(source) and isinstance(source.spec, dict) else {}
        for name in specs.keys() - row_labels(source):
            is_flat = isinstance(spec := specs[name], Spec) and not spec.shape
            if is_flat and (not names_only or spec.holds is str or spec.dtype.kind in "iu"):
                found[name].append((places, row_values(Subset(source, rows), name, "time", step)))
            elif not names_only:
                return
    for name, pieces in found.items():
        if sum(len(places) for places, _ in pieces) == count:
            values = np.empty(count, pieces[0][1].dtype if len(pieces) == 1 else object)
            for places, piece in pieces:
                values[places] = piece
            yield str(name), codes_of(values)


def _name(series: Node, row: int) -> str:
    return source_of(series, Positions.of(np.array([row], np.int64)))
