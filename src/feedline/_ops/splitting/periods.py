"""Finds a split in order of one series whose periods were joined out of order, or overlap.

Dates also go back where a table holds several series, of which the last may rightly be held out.
"""

import re
from collections.abc import Iterable

import numpy as np

from feedline._core.node import Node, source_of, walk
from feedline._core.positions import NO_ROWS, Positions, changes
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._ops.combining.tracing import trace_positions, trace_rows
from feedline._ops.requirements import finite_length
from feedline._ops.row_values import codes_of, row_values
from feedline._ops.subset import Subset
from feedline._ops.windowing.order import AS_IS, has_dates
from feedline._ops.windowing.time_fields import is_data, ordering_dates
from feedline._ops.windowing.times import GAP_OVER_USUAL_STEP
from feedline._ops.windowing.windows import as_windows
from feedline.errors import PlanError

_SAMPLED, _MOST_PAIRS, _FEWEST_ROWS = 4096, 64, 4
_NAMES_A_SERIES = re.compile(r"(^|_)id$|subject|patient|participant|user|session|station", re.I)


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
        sample = Subset(series, np.arange(0, count, -(-count // _SAMPLED), dtype=np.int64))
        if not has_dates(series) or not _goes_back(_dates_of(sample), NO_ROWS):
            return
        times = _dates_of(series)
    if times is None or not _goes_back(times, starts):
        return
    groups = np.searchsorted(starts, np.arange(count), side="right")
    order = np.lexsort((times, groups))
    # For each row in the order of time: whether it is in train, and whether it is held out.
    ours, theirs = (_covered(parts, series, count)[order] for parts in ([train], held))
    used = np.flatnonzero(ours | theirs)
    one, other = used[:-1], used[1:]
    in_group = groups[order[one]] == groups[order[other]]
    pairs = np.stack([order[one], order[other]])
    is_copy = in_group & (ours[one] != ours[other]) & (times[pairs[0]] == times[pairs[1]])
    if _are_equal(series, pairs[:, is_copy], step):
        raise PlanError(
            f"{step} would put the same rows in two parts, as where two exports overlap: "
            f"{_both(series, pairs[:, is_copy], 'is also')}.\n"
            "  Drop the repeated rows. If the parts may share rows, pass allow_overlap=True."
        )
    is_later = in_group & theirs[one] & ours[other]
    is_one_series = is_later.any() and _join_up(times[order], groups[order], order)
    if is_one_series and not _have_other_names(series, pairs[:, is_later], step):
        raise PlanError(
            f"{step} would train on the future, since the periods of the series are not in the "
            f"order of time: {_both(series, pairs[:, is_later], 'is held out, and comes before')}."
            f'\n  Join them in that order, or sort one table by passing order="dates"{whose}. '
            f"{AS_IS} keeps their order."
        )


def _dates_of(plan: Node) -> Array | None:
    """Each row's, from the column that its source follows. None unless all rows have one."""
    assert isinstance(plan.length, int)
    times = np.full(plan.length, np.nan)
    for source, places, rows, _ in trace_rows(plan, plan.length):
        if (dates := ordering_dates(source, rows, np.ones(len(rows) - 1, bool))) is not None:
            times[places] = dates.times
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


def _join_up(times: Array, groups: Index, rows: Index) -> bool:
    """Whether these rows, sorted by time, are long runs that mostly continue each other."""
    steps, in_group = np.diff(times), np.diff(groups) == 0
    is_join = in_group & (np.diff(rows) != 1)
    joins, within = steps[is_join], steps[in_group & ~is_join]
    if _FEWEST_ROWS * len(joins) > len(rows) or not joins.all():
        return False
    return bool(np.mean(joins <= GAP_OVER_USUAL_STEP * within.max(initial=0)) >= 0.5)


def _have_other_names(series: Node, pairs: Index, step: str) -> bool:
    """Whether the rows of each pair are of two series, such as subjects who took turns."""
    for source, places, rows, _ in trace_rows(series, finite_length(series, step)):
        is_whole = is_data(source) and len(places) == series.length
        for name, spec in source.spec.items() if is_whole and isinstance(source.spec, dict) else ():
            if isinstance(spec, Spec) and not spec.shape and _NAMES_A_SERIES.search(str(name)):
                codes = codes_of(row_values(Subset(source, rows), name, "groups", step))
                is_steady = _FEWEST_ROWS * len(changes(codes)) < len(codes)
                if is_steady and (codes[pairs[0]] != codes[pairs[1]]).all():
                    return True
    return False


def _are_equal(series: Node, pairs: Index, step: str) -> bool:
    """Whether the rows of each pair agree, in a table where more than the time changes."""
    if pairs.shape[1] < _FEWEST_ROWS or any(node.calls_user_code for node in walk(series)):
        return False
    specs = series.spec if isinstance(series.spec, dict) else {}
    if not all(isinstance(spec, Spec) and all(spec.shape) for spec in specs.values()):
        return False
    rows = Subset(series, pairs[:, :: -(-pairs.shape[1] // _MOST_PAIRS)].reshape(-1))
    columns = [codes_of(row_values(rows, name, "time", step)).reshape(2, -1) for name in specs]
    return all((a == b).all() for a, b in columns) and len([c for c in columns if c.any()]) > 1


def _both(series: Node, pairs: Index, verb: str) -> str:
    one, other = (source_of(series, Positions.of(rows[:1])) for rows in pairs)
    return f"{one} {verb} {other}"
