"""What the origin of the rows says about a series: where it breaks, and if it runs backwards."""

from collections.abc import Iterator
from typing import Any, Literal, cast

import numpy as np

from feedline._core.file_rows import FileRows
from feedline._core.node import Node
from feedline._core.structure import Array, Index
from feedline._ops.date_columns import Dates, date_fields, ordering_dates
from feedline._ops.file_names import Step, misordered, renumbered, step_between
from feedline._ops.series_breaks import GAP_OVER_USUAL_STEP
from feedline._ops.subset import Subset
from feedline._ops.tracing import Traced, neighbours, sources_of, trace_rows
from feedline.errors import PlanError

Order = Literal["as_is", "file_numbers"] | None

AS_IS = 'order="as_is"'
_SAMPLED = 4096


def checked_order(order: Any, step: str) -> Order:
    if order is not None and not (isinstance(order, str) and order in ("as_is", "file_numbers")):
        raise PlanError(f'{step} needs order to be "as_is", "file_numbers" or None, not {order!r}.')
    return cast(Order, order)


def by_file_numbers(plan: Node, count: int) -> Index | None:
    """The plan's positions in the order of its files' numbers, unless that is their order."""
    if not any(map(misordered, sources_of(plan))):
        return None
    order = np.arange(count, dtype=np.int64)
    for source, places, rows, _ in trace_rows(plan, count):
        if misordered(source):
            order[places] = places[np.argsort(renumbered(source, rows), kind="stable")]
    return order


def refuse_misordered_files(plan: Node, count: int, step: str) -> None:
    if any(map(misordered, sources_of(plan))):
        for traced in trace_rows(plan, count):
            _refuse_misordered(traced, step)


def _refuse_misordered(traced: Traced, step: str) -> None:
    """Rows that the user has put in another order are left alone."""
    source, _, rows, _ = traced
    pair = misordered(source) if (np.diff(rows) >= 0).all() else None
    if pair and (np.diff(renumbered(source, rows)) < 0).any():
        raise PlanError(
            f"{step} goes by the order of the rows, and {source.label} sorts its files by name, "
            f"which puts {pair[0]} before {pair[1]}.\n"
            f'  Pass order="file_numbers" to go by their numbers, or {AS_IS} to keep this order.'
        )


def refuse_falling_dates(plan: Node, count: int, step: str) -> None:
    """For a split in order, which would train on the future. It looks at a sample of the rows."""
    if not any(map(date_fields, sources_of(plan))):
        return
    sample = np.arange(0, count, -(-count // _SAMPLED), dtype=np.int64)
    for traced in trace_rows(Subset(plan, sample), len(sample)):
        _rising_dates(traced, np.ones(len(traced.rows) - 1, bool), step)


def _rising_dates(traced: Traced, joined: Array, step: str) -> Dates | None:
    dates = ordering_dates(traced.source, date_fields(traced.source), traced.rows, joined)
    if dates is not None and dates.falls:
        raise PlanError(
            f"{step} takes later rows for later times, but the dates in {dates.field!r} of "
            f"{traced.source.label} fall: the newest row comes first.\n"
            "  Turn the rows round first, with ds.subset(np.arange(len(ds))[::-1]), or pass "
            f"{AS_IS} to keep their order."
        )
    return dates


def origin_breaks(
    plan: Node, count: int, known: Index, order: Order, step: str
) -> Iterator[tuple[str, Index]]:
    """Each cause for which rows do not continue the one before them, and those rows.

    `known` are the breaks that need not be found.
    """
    has_subset = any(isinstance(node, Subset) for node in plan.walk())
    if not has_subset and not any(_has_files(s) or date_fields(s) for s in sources_of(plan)):
        return
    continues = np.ones(count, bool)
    continues[known - 1] = False
    for traced in trace_rows(plan, count):
        source, places, rows, _ = traced
        joined = neighbours(traced, continues)
        dates = _rising_dates(traced, joined, step)
        found = {}
        if has_subset:
            numbers = renumbered(source, rows) if order == "file_numbers" else rows
            found["subset left rows out"] = _holes(np.diff(numbers), joined, dates)
        if dates is not None:
            found[f"the dates in {dates.field!r} go back"] = dates.steps < 0
        if (files := source.file_rows) is not None:
            numbers = files.file_of(rows)
            crosses = joined & (np.diff(numbers) != 0)
            restarts = np.zeros_like(crosses) if dates is None else crosses & (dates.steps < 0)
            # Where each file is a series of its own, or the dates bear the order out, any will do.
            if order is None and (crosses & ~restarts).any() and (dates is None or restarts.any()):
                _refuse_misordered(traced, step)
            found["a file does not continue the one before it"] = (
                _unrelated(files, numbers, crosses) if dates is None else _jumps(dates, crosses)
            )
        for cause, breaks in found.items():
            yield cause, places[1:][breaks]


def _has_files(source: Node) -> bool:
    return source.file_rows is not None and len(source.file_rows.offsets) > 2


def _holes(steps: Index, joined: Array, dates: Dates | None) -> Array:
    """Every n-th row is still a series, and rows that were sorted anew show nothing."""
    if not joined.any() or not ((steps[joined] >= 0).all() or (steps[joined] <= 0).all()):
        return np.zeros_like(joined)
    usual = max(1, _lower_median(np.abs(steps[joined])))
    holes: Array = joined & (np.abs(steps) > GAP_OVER_USUAL_STEP * usual)
    if dates is not None and (dates.steps[joined] > 0).all():
        # One of several series that take turns is unevenly spaced in the table, but not in time.
        usual_time = _lower_median(dates.steps[joined])
        holes &= (dates.steps != usual_time) | (np.mean(dates.steps[joined] == usual_time) < 0.5)
    return holes


def _lower_median(values: Array) -> Any:
    return np.partition(values, (len(values) - 1) // 2)[(len(values) - 1) // 2]


def _jumps(dates: Dates, crosses: Array) -> Array:
    """As where a month's file is missing, but not a night or a weekend between daily files."""
    within = dates.steps[~crosses].max(initial=0) or np.inf
    between = _lower_median(dates.steps[crosses]) if crosses.sum() > 2 else 0
    jumps: Array = crosses & (dates.steps > max(GAP_OVER_USUAL_STEP * within, 5 * between))
    return jumps


def _unrelated(files: FileRows, numbers: Index, crosses: Array) -> Array:
    """The alphabet says nothing of time: feb.csv does not lead to jan.csv, nor ely to hove."""
    breaks = np.zeros_like(crosses)
    paths = [] if files.is_listed or not crosses.any() else files.paths()
    for at in np.flatnonzero(crosses).tolist() if paths else ():
        one, other = numbers[at], numbers[at + 1]
        is_next = other == one + 1  # Otherwise the user has chosen their order.
        breaks[at] = is_next and step_between(paths[one], paths[other]) is Step.UNRELATED
    return breaks
