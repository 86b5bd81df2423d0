"""What the origin of the rows says about a series: where it breaks, and if it is out of order."""

import posixpath
import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise
from typing import Any, Literal, cast

import numpy as np

from feedline._core.arguments import one_of
from feedline._core.node import Node, files_of, sources_of, walk
from feedline._core.positions import changes
from feedline._core.row_mapping import FileRows
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._ops.combining.tracing import Traced, neighbours, trace_rows
from feedline._ops.row_values import codes_of, row_values
from feedline._ops.subset import Subset
from feedline._ops.windowing.time_fields import (
    NAMES_A_TIME,
    Dates,
    date_fields,
    ordering_dates,
    usual_step,
)
from feedline._ops.windowing.times import GAP_OVER_USUAL_STEP
from feedline.errors import PlanError

_NUMBER = re.compile(r"([0-9]+)")
_YEAR = re.compile(r"(19|20)[0-9][0-9]")
_LETTERED = re.compile(r"(?:.*[^a-zA-Z])?x?[a-zA-Z]{1,2}")
_NAMES_A_SERIES = re.compile(r"(^|_)id$|series|store|shop|item|sensor|station|site|unit", re.I)
Order = Literal["as_is", "dates", "file_numbers"] | None

AS_IS = 'order="as_is"'
_SAMPLED = 4096
_EVEN = 0.95


class Step(Enum):
    """How a file's name relates to that of the file before it."""

    RISES = auto()
    FALLS = auto()
    UNRELATED = auto()


def step_between(path: str, following: str) -> Step:
    """It goes by the first folder or file name in which the two differ."""
    pairs = zip(path.split("/"), following.split("/"), strict=False)
    one, other = next(((a, b) for a, b in pairs if a != b), ("", ""))
    ours, theirs = _NUMBER.split(one), _NUMBER.split(other)
    at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
    if at % 2 == 0:
        stems = [posixpath.splitext(name)[0] for name in (one, other)]
        is_lettered = len(one) == len(other) and stems[0][:-2] == stems[1][:-2]
        return Step.RISES if is_lettered and _LETTERED.fullmatch(stems[0]) else Step.UNRELATED
    # Digits within a hash count nothing, and those before one do: part-00001-8f3a.parquet.
    after = ours[at + 1][:1]
    if ours[::2] != theirs[::2] and (after.isalpha() or after != theirs[at + 1][:1]):
        return Step.UNRELATED
    # In 02-2024 and 12-2023, the year decides.
    later = zip(ours[at + 2 :: 2], theirs[at + 2 :: 2], strict=False)
    if len(ours[at]) <= 2 and any(_YEAR.fullmatch(a) and a != b for a, b in later):
        return Step.UNRELATED
    return Step.RISES if int(ours[at]) <= int(theirs[at]) else Step.FALLS


def misordered(source: Node) -> tuple[str, str] | None:
    """Two files that sorting by name has put against their numbers, as part10 before part2."""
    files = files_of(source)
    pairs = () if files is None or files.is_listed else pairwise(files.paths())
    return next((pair for pair in pairs if step_between(*pair) is Step.FALLS), None)


def renumbered(source: Node, rows: Index) -> Index:
    """The numbers that these rows would have if the files were in the order of their numbers."""
    files = files_of(source)
    if files is None or files.is_listed:
        return rows
    keys = [
        [int(token) if at % 2 else token for at, token in enumerate(_NUMBER.split(path))]
        for path in files.paths()
    ]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    sizes, starts = np.diff(files.offsets)[order], np.empty_like(order)
    starts[order] = np.cumsum(sizes) - sizes
    shifts: Index = starts - files.offsets[:-1]
    return rows + shifts[files.file_of(rows)]


def checked_order(order: Any, name: str) -> Order:
    choices = "as_is", "dates", "file_numbers"
    return None if order is None else cast(Order, one_of(order, "order", name, *choices))


def reordered(plan: Node, count: int, order: Order, step: str) -> Index | None:
    """The plan's positions in the order that was asked for, unless they are to stay."""
    if order is None or order == "as_is":
        return None
    positions, is_found = np.arange(count, dtype=np.int64), order == "file_numbers"
    for source, places, rows, _ in trace_rows(plan, count):
        if order == "file_numbers":
            keys = renumbered(source, rows) if misordered(source) else None
        else:
            dates = ordering_dates(source, rows)
            keys = None if dates is None else dates.times
        if keys is not None:
            positions[places], is_found = places[np.argsort(keys, kind="stable")], True
    if not is_found:
        raise PlanError(
            f"{step} finds no column of dates to sort by.\n"
            "  Sort the rows yourself, with ds.subset(np.argsort(times))."
        )
    return positions if (np.diff(positions) < 0).any() else None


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


def spread_sample(plan: Node, count: int) -> Subset:
    """Some of its `count` rows, evenly spaced from the first to the last."""
    return Subset(plan, np.arange(0, count, -(-count // _SAMPLED), dtype=np.int64))


def refuse_disordered_dates(plan: Node, count: int, step: str) -> None:
    """For a split in order, which would train on the future. It looks at a sample of the rows."""
    if has_dates(plan):
        sample = spread_sample(plan, count)
        for traced in trace_rows(sample, len(sample.chosen)):
            dates = ordering_dates(traced.source, traced.rows)
            # Rows that were shuffled beforehand are a way to split at random.
            if dates is not None and (dates.is_in_order or dates.falls or dates.is_sorted_as_text):
                _refuse_disorder(traced, dates, step)


def refuse_mixed_series(plan: Node, count: int, step: str) -> None:
    """For windows over a table that has a row for each date and series. It looks at the start."""
    for source, _, rows, _ in trace_rows(plan, min(count, _SAMPLED)) if has_dates(plan) else ():
        dates = ordering_dates(source, rows)
        if dates is None or not dates.is_in_order or np.mean(dates.steps == 0) < 0.4:
            continue
        for name in _series_names(source):
            values = row_values(Subset(source, rows), name, "groups", step)
            codes, is_clock = codes_of(values), re.match(r"\d\d?[:.h]\d\d", str(values[0]))
            pairs = np.unique(np.stack([dates.times, codes]), axis=1).shape[1]
            if pairs == len(rows) and 1 < codes.max() + 1 <= len(rows) / 4 and not is_clock:
                raise PlanError(
                    f"{step} would mix several series: {source.label} has a row for each "
                    f"{dates.field!r} and {name!r}.\n  Pass groups={name!r}, time={dates.field!r}. "
                    f"If the rows are one series, pass {AS_IS}."
                )


def refuse_repeated_dates(plan: Node, order: Index, step: str) -> None:
    """For windows over rows in this order of their dates, which may mix two series or exports."""
    for source, places, rows, _ in trace_rows(Subset(plan, order), len(order)):
        dates = ordering_dates(source, rows)
        if dates is None:
            continue
        # Neighbours may share a day, and keep their order.
        is_tie = (np.diff(dates.times) == 0) & (np.diff(order[places]) != 1)
        for at in np.flatnonzero(is_tie)[:1]:
            raise PlanError(
                f"{step} cannot sort by {dates.field!r}: rows {rows[at]:,} and {rows[at + 1]:,} "
                f"of {source.label} lie apart, and have the same date.\n  If the rows hold several "
                "series, pass groups= and time=. If exports overlap, drop the repeated rows."
            )


def _series_names(source: Node) -> Iterator[str]:
    """The fields that may name a series: words, and numbers that are named as ids."""
    times = date_fields(source)
    for name, spec in source.spec.items() if isinstance(source.spec, dict) else ():
        if isinstance(spec, Spec) and not spec.shape and name not in times:
            is_id = spec.dtype.kind in "iu" and _NAMES_A_SERIES.search(str(name))
            if (is_id or spec.holds is str) and not NAMES_A_TIME.search(str(name)):
                yield name


def _refuse_disorder(traced: Traced, dates: Dates, step: str) -> None:
    if dates.is_in_order:
        how = _files_out_of_time(traced, dates)
    elif dates.is_sorted_as_text:
        how = "are sorted as text, and not by time"
    else:
        how = "fall: the newest row comes first" if dates.falls else "are shuffled"
    if how:
        raise PlanError(
            f"{step} takes later rows for later times, but the dates in {dates.field!r} of "
            f'{traced.source.label} {how}.\n  Pass order="dates" to sort the rows by them, or '
            f"{AS_IS} to keep their order."
        )


def _files_out_of_time(traced: Traced, dates: Dates) -> str | None:
    """Files that hold one period each, as Apr.csv and Feb.csv do. Those of stations overlap."""
    files = files_of(traced.source)
    if files is None or files.is_listed:
        return None
    numbers = files.file_of(traced.rows)
    starts = np.append(0, changes(numbers))
    first, last = (ends.reduceat(dates.times, starts) for ends in (np.fmin, np.fmax))
    order, back = np.argsort(first), starts[1:][dates.steps[starts[1:] - 1] < 0]
    if not len(back) or (last[order][:-1] > first[order][1:]).any():
        return None
    one, other = (files.paths()[number] for number in numbers[back[0] - 1 : back[0] + 1])
    return f"go back from {one} to {other}, since the files are sorted by name"


def origin_breaks(
    plan: Node, count: int, known: Index, order: Order, step: str
) -> Iterator[tuple[str, Index]]:
    """Each cause for which rows do not continue the one before them, and those rows.

    `known` are the breaks that need not be found.
    """
    has_subset = any(isinstance(node, Subset) for node in walk(plan))
    if not has_subset and not any(map(_has_files, sources_of(plan))) and not has_dates(plan):
        return
    continues = np.ones(count, bool)
    continues[known - 1] = False
    for traced in trace_rows(plan, count):
        source, places, rows, _ = traced
        joined = neighbours(traced, continues)
        dates = ordering_dates(source, rows, joined)
        found = {}
        if has_subset:
            numbers = renumbered(source, rows) if order == "file_numbers" else rows
            found["subset left rows out"] = _holes(np.diff(numbers), joined, dates)
        if dates is not None:
            found[f"the dates in {dates.field!r} go back"] = dates.steps < 0
            # Weekends and nights are steps of a less even series, and not gaps.
            if (usual := usual_step(dates.steps[joined], _EVEN)) is not None:
                found["even dates have a gap"] = dates.steps > GAP_OVER_USUAL_STEP * usual
        if (files := files_of(source)) is not None:
            numbers = files.file_of(rows)
            crosses = joined & (np.diff(numbers) != 0)
            restarts = np.zeros_like(crosses) if dates is None else crosses & (dates.steps < 0)
            # Where each file is a series of its own, or the dates bear the order out, any will do.
            if order is None and (crosses & ~restarts).any() and (dates is None or restarts.any()):
                _refuse_misordered(traced, step)
            found["a file does not continue the one before it"] = (
                _unrelated(files, numbers, crosses) if dates is None else _jumps(dates, crosses)
            )
        if dates is not None:
            _refuse_disorder(traced, dates, step)
        for cause, breaks in found.items():
            yield cause, places[1:][breaks]


def has_dates(plan: Node) -> bool:
    """In a source, or in a stream that was stored, beyond which rows cannot be traced."""
    ends = (
        node for node in walk(plan) if not all(n.indexed for n in node.inputs) or not node.inputs
    )
    return any(map(date_fields, ends))


def _has_files(source: Node) -> bool:
    files = files_of(source)
    return files is not None and len(files.offsets) > 2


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
