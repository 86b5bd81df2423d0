"""Where each window starts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._core.node import Node
from feedline._core.origin import warn
from feedline._core.positions import NO_ROWS, changes, offsets_of
from feedline._core.structure import Array, Index
from feedline._ops.encoding.encode import unencoded
from feedline._ops.row_values import FieldOrValues, codes_of, row_values
from feedline._ops.subset import Subset
from feedline._ops.windowing.order import (
    AS_IS,
    Order,
    origin_breaks,
    refuse_disordered_dates,
    refuse_misordered_files,
    refuse_mixed_series,
    refuse_repeated_dates,
    reordered,
)
from feedline._ops.windowing.time_fields import agreed, given_times, time_order, usual_step
from feedline._ops.windowing.times import time_breaks, time_readings
from feedline.errors import PlanError


@dataclass(frozen=True, eq=False)
class WindowStarts:
    """The unbroken stretches of a series that hold a window, and their windows' positions."""

    first_rows: Index
    groups: Index
    offsets: Index
    step: int
    series: Index | range
    notes: tuple[str, ...]
    times: Array | None = field(metadata={"affects_results": False})
    """Each row's, if they were given, for parts that must not train on the future."""
    group_starts: Index = field(metadata={"affects_results": False})
    order: Order = field(metadata={"affects_results": False})

    def stretch_of(self, index: Index) -> Index:
        return np.searchsorted(self.offsets, index, side="right") - 1

    def starts(self, index: Index) -> Index:
        if len(self.first_rows) == 1:
            first = int(self.first_rows[0])
            return index if (first, self.step) == (0, 1) else first + index * self.step
        stretch = self.stretch_of(index)
        return self.first_rows[stretch] + (index - self.offsets[stretch]) * self.step


def lay_out(
    plan: Node,
    count: int,
    *,
    span: int,
    step: int,
    groups: FieldOrValues | None,
    time: FieldOrValues | None,
    max_gap: Any,
    order: Order,
    where: str,
) -> tuple[Node, WindowStarts]:
    """Windows of `span` rows. The plan comes back reordered if its groups or files need it."""
    codes = None
    if groups is not None:
        codes = codes_of(row_values(unencoded(plan, groups), groups, "groups", where))
    times = None if time is None else given_times(plan, time, where)
    if order == "dates" and times is not None:
        rows: Index | None = time_order(
            agreed(time_readings(times, where, False), time_order, where)
        )
    else:
        rows = reordered(plan, count, order, where)
        if rows is not None and order == "dates" and codes is None:
            refuse_repeated_dates(plan, rows, where)
    # What is missing between the rows of series that take turns shows in the times of each.
    ignores_seams = plan.series.only_lacks_rows and plan.series.scrambled_by is not None
    if codes is not None:
        in_order = codes if rows is None else codes_of(codes[rows])
        if (np.diff(in_order) < 0).any() and times is None:
            _refuse_turns(in_order, span, where)
        elif (np.diff(in_order) < 0).any():
            gathered = np.argsort(in_order, kind="stable")
            rows = gathered if rows is None else rows[gathered]
            ignores_seams |= plan.series.only_lacks_rows
    written, series = plan, range(count) if rows is None else rows
    if rows is not None:
        plan = Subset(plan, rows)
        codes, times = (None if values is None else values[rows] for values in (codes, times))
    seams = NO_ROWS if ignores_seams else plan.series.seams(count)
    group_starts = NO_ROWS if codes is None else changes(codes)
    bounds = certain = np.unique(np.concatenate([[0, count], seams, group_starts]))
    notes: list[str] = []
    if times is not None:
        try:
            gaps = time_breaks(times, codes, seams, series, max_gap, where)
        except PlanError:
            if order is None:  # That is the likelier cause of times that go back.
                refuse_misordered_files(written, count, where)
                refuse_disordered_dates(written, count, where)
            raise
        times = gaps.times
        bounds, notes = np.union1d(bounds, gaps.rows), [gaps.note] * bool(gaps.note)
        loss = None
        if gaps.guess and _loses_most(certain, bounds, span, gaps.is_uneven):
            loss = _loss(certain, bounds, span, step)
        elif gaps.guess and (row := _slower_series(times, certain, bounds, span)) is not None:
            loss = f"gives no window of the series from row {series[row]:,}, whose steps are longer"
        if loss:
            raise PlanError(
                f"{where} {loss}. {gaps.note}\n"
                "  Pass the longest step that a window may cross as max_gap=. The guess was "
                f"max_gap={gaps.guess}."
            )
    elif order != "as_is" and span > 1:
        if codes is None:
            refuse_mixed_series(plan, count, where)
        bounds, notes = _with_origin_breaks(plan, certain, span, step, order, where)

    sizes = np.diff(bounds)
    fits = sizes >= span
    if not fits.any():
        raise PlanError(_no_window(where, span, sizes, notes if times is not None else []))
    if unused := int(sizes[~fits].sum()):
        notes.append(
            f"Leaves out {unused:,} of {count:,} rows, in {int((~fits).sum()):,} stretches "
            f"shorter than the {span:,} rows that a window spans."
        )
        if 2 * unused > count:
            warn(f"{where}: {' '.join(notes)}")
    first_rows = bounds[:-1][fits]
    return plan, WindowStarts(
        first_rows,
        np.searchsorted(group_starts, first_rows, side="right"),
        offsets_of((sizes[fits] - span) // step + 1),
        step,
        series,
        tuple(notes),
        times,
        group_starts,
        order,
    )


def _with_origin_breaks(
    plan: Node, certain: Index, span: int, step: int, order: Order, where: str
) -> tuple[Index, list[str]]:
    """The bounds of the stretches, with those that the rows' origin shows, and a note on them."""
    found = [
        (cause, rows)
        for cause, rows in origin_breaks(plan, int(certain[-1]), certain[1:-1], order, where)
        if len(rows)
    ]
    if not found:
        return certain, []
    bounds = np.unique(np.concatenate([certain, *(rows for _, rows in found)]))
    causes = " or ".join(dict.fromkeys(cause for cause, _ in found))
    places = f"{len(bounds) - len(certain):,} places where {causes}"
    if _loses_most(certain, bounds, span, False):
        raise PlanError(
            f"{where} {_loss(certain, bounds, span, step)}, by stopping at the {places}.\n"
            "  Pass time= and max_gap= to say which steps a window may cross, or "
            f"{AS_IS} to cross them all."
        )
    return bounds, [f"Windows stop at the {places}. To cross those, pass {AS_IS}."]


def _loses_most(certain: Index, bounds: Index, span: int, is_uneven: bool) -> bool:
    """Whether breaks that were only inferred cost too much to go unmentioned."""
    before, after = (sizes[sizes >= span] for sizes in map(np.diff, (certain, bounds)))
    if is_uneven:
        return bool((after - span + 1).sum() < 0.9 * (before - span + 1).sum())
    return bool(2 * after.sum() < before.sum())


def _slower_series(times: Array, certain: Index, bounds: Index, span: int) -> int | None:
    """The first row of an even series of which each step is a gap, as weeks are among days."""
    sizes = np.diff(certain)
    is_cut_up = (np.diff(np.searchsorted(bounds, certain)) == sizes) & (sizes >= max(span, 4))
    for start, size in zip(certain[:-1][is_cut_up], sizes[is_cut_up], strict=True):
        if span > 1 and usual_step(np.diff(times[start : start + size]).astype(float), 0.75):
            return int(start)
    return None


def _loss(certain: Index, bounds: Index, span: int, step: int) -> str:
    before, after = (
        int(((sizes[sizes >= span] - span) // step + 1).sum())
        for sizes in map(np.diff, (certain, bounds))
    )
    if after:
        return f"would keep only {after:,} of {before:,} windows"
    return f"gives no window of {span:,} rows"


def _refuse_turns(codes: Index, span: int, where: str) -> None:
    """Without times, a group that comes back is a new series, unless groups clearly take turns."""
    sizes = np.diff(np.concatenate([[0], changes(codes), [len(codes)]]))
    if 2 * sizes[sizes < span].sum() > len(codes):
        raise PlanError(
            f"{where} got groups that take turns from row to row, so their rows are not "
            "consecutive.\n  Sort the rows by group, or pass time= as well, to have each "
            "group's rows gathered."
        )


def _no_window(where: str, span: int, sizes: Index, notes: list[str]) -> str:
    found = f"the series has only {int(sizes.sum()):,}"
    if len(sizes) > 1:
        found = f"the longest of the {len(sizes):,} unbroken stretches has {int(sizes.max()):,}"
    fix = f"{notes[0]} Allow longer ones with max_gap=." if notes and len(sizes) > 1 else ""
    return (
        f"{where} gives no window: each spans {span:,} rows, its targets included, and {found}.\n"
        f"  {fix or 'Shorten the window, or check that time runs along the first axis.'}"
    )
