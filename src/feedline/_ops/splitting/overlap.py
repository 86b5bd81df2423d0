"""Finds ready-made sliding windows by their values, so that a random split does not leak them.

In windows, row `i + distance` repeats row `i`, moved by `shift` steps. Equal values in a sample of
neighbouring rows vote for such a pair of numbers, and the winner is then tested column by column.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.row_mapping import Kind
from feedline._core.structure import Array, Index, Path, field_name, fields
from feedline._kernels.hashing import combine_each
from feedline._runtime.looking import looked_at
from feedline.errors import DataError, PlanError

_LEAST_ROWS, _MOST_ROWS = 24, 1024
_SAMPLED_VALUES = 1 << 15
_WIDEST_ROW = 1 << 20
_MOST_CHANNELS = 4
_LEAST_STEPS = 3
_LEAST_MATCHES = 8
# One-hot days of the week move one column a row too, but hold only two values.
_LEAST_VALUES = 4
# So many equal values in a row are rare by chance, even among tokens.
_LONG_RUN = 6
_RATIO_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _Overlap:
    """How the windows of one field overlap."""

    distance: int
    """The rows from one window to the next of its series."""
    depth: int
    """How many windows hold the same step."""


def refuse_overlapping_windows(plan: Node, step: str, cure: str, escape: str) -> None:
    """Raises if the rows are overlapping windows. `cure` has a place for the gap."""
    for node in _plain_steps(plan):
        sample = _sample(node)
        for name, rows in sample.items():
            if (overlap := _overlap(rows)) is not None:
                others = [other for other in sample.values() if other is not rows]
                fix = cure.format(_gap(overlap, rows, others))
            elif _are_shuffled_windows(rows):
                fix = "They are out of order. Make them in the order of time. " + cure.format("n")
                fix += ", where n is the steps that a window and its targets span"
            else:
                continue
            raise PlanError(
                f"{step} would leak: the rows of {node.label} are overlapping windows of a series, "
                f"in {name}, and a random split puts the same steps in different parts.\n"
                f"  {fix}. To hold out whole series, pass groups=.\n"
                f"  For a random split all the same, pass {escape}."
            )


def _plain_steps(node: Node) -> Iterator[Node]:
    """The plan or, since building a step calls no function, the data that its functions get."""
    if _is_plain(node):
        yield node
    elif node.row_mapping.kind in (Kind.IDENTITY, Kind.JOIN):
        for source in node.inputs:
            yield from _plain_steps(source)


def _is_plain(node: Node) -> bool:
    """Whether reading it only fetches stored rows."""
    mapping = node.row_mapping
    if mapping.is_stored:
        return True
    computes = node.calls_user_code or mapping.keeps_first_epoch or node.spec_is_observed
    return node.indexed and not computes and all(map(_is_plain, node.inputs))


def _sample(node: Node) -> dict[str, Array]:
    """Two runs of rows of each numeric field, by name. Single numbers count as one field."""
    count, sizes = node.length, _sizes(node.spec)
    if not isinstance(count, int) or count <= _LEAST_MATCHES or not _has_numbers(node):
        return {}
    if not _LEAST_STEPS <= (width := sum(sizes.values())) <= _WIDEST_ROW:
        return {}
    run = min(max(_SAMPLED_VALUES // width, _LEAST_ROWS), _MOST_ROWS, count) // 2
    # Away from the ends, where a series is often padded.
    starts = (count - 2 * run) // 3, count - run - (count - 2 * run) // 3
    chosen = np.concatenate([np.arange(start, start + run, dtype=np.int64) for start in starts])
    with suppress(DataError):  # Damage is reported when the rows are read for training.
        columns = dict(fields(looked_at(node, Positions.of(chosen))))
        sample = {field_name(path): columns[path] for path, size in sizes.items() if size > 1}
        if single := [columns[path].reshape(-1) for path, size in sizes.items() if size == 1]:
            sample["its columns"] = np.stack(single, axis=1, dtype=np.float64)
        return sample
    return {}


def _has_numbers(node: Node) -> bool:
    """False for files of images, which only decoding turns into arrays."""
    if node.row_mapping.is_stored or not node.inputs:
        return sum(_sizes(node.spec).values()) >= _LEAST_STEPS
    return len(node.inputs) > 1 or any(map(_has_numbers, node.inputs))


def _sizes(spec: Any) -> dict[Path, int]:
    return {
        path: prod(leaf.shape)
        for path, leaf in fields(spec)
        if leaf.dtype.kind in "biuf" and all(leaf.shape)
    }


def _along_time(rows: Array) -> Iterator[Array]:
    """The rows as `(row, channel, step)`, with their first axis as time, and with their last."""
    rows = rows.reshape(len(rows), *(size for size in rows.shape[1:] if size > 1))
    for axis in dict.fromkeys((1, rows.ndim - 1)) if rows.ndim > 1 else ():
        if (steps := rows.shape[axis]) < _LEAST_STEPS:
            continue
        channels = np.moveaxis(rows, axis, -1).reshape(len(rows), -1, steps)
        count = channels.shape[1]
        chosen = np.linspace(0, count - 1, min(count, _MOST_CHANNELS)).astype(np.int64)
        series = channels[:, chosen].astype(np.float64)
        if count > _MOST_CHANNELS and np.array_equal(series, series != 0):  # One-hot steps.
            series = channels.argmax(axis=1, keepdims=True).astype(np.float64)
        yield series


def _overlap(rows: Array) -> _Overlap | None:
    with np.errstate(all="ignore"):
        for series in _along_time(rows):
            found = (
                _voted_overlap(series, 2, 0)
                or _voted_overlap(series, _LONG_RUN, 0)
                # Each column was scaled by itself, or else each window.
                or _voted_overlap(_ratios(series, 0), 2, _RATIO_TOLERANCE)
                or _voted_overlap(_ratios(series, 2), 2, _RATIO_TOLERANCE)
            )
            if found:
                return found
    return None


def _ratios(series: Array, axis: int) -> Array:
    """Each change over its sum with the next, which no scale or offset along `axis` alters."""
    changes = np.diff(series, axis=axis, append=np.nan)
    ratios: Array = changes / (abs(changes) + abs(np.roll(changes, -1, axis)))
    return ratios


def _equal_runs(series: Array, size: int) -> tuple[Index, Index, Index]:
    """For each run of `size` steps that recurs: its row, and the rows and steps it has moved."""
    series = series[: max(2, _SAMPLED_VALUES // series[0].size)] + 0.0  # Without -0.0.
    if size >= series.shape[2]:
        return (np.empty(0, np.int64),) * 3
    runs = sliding_window_view(series, size, axis=2)
    keys = np.arange(series.shape[1], dtype=np.uint64)[:, None]
    for place in range(size):
        keys = combine_each(keys, runs[..., place].view(np.uint64))
    row, channel, start = np.nonzero(abs(runs[..., 0] - runs[..., -1]) > 0)
    keys = keys[row, channel, start]
    order = np.argsort(keys, kind="stable")
    row, distance, shift = row[order], np.diff(row[order]), -np.diff(start[order])
    recurs = (np.diff(keys[order]) == 0) & (distance > 0) & (shift != 0)
    return row[:-1][recurs], distance[recurs], shift[recurs]


def _voted_overlap(series: Array, size: int, tolerance: float) -> _Overlap | None:
    _, distances, shifts = _equal_runs((series / tolerance).round() if tolerance else series, size)
    if not len(shifts):
        return None
    pairs = distances * 2 * series.shape[2] + shifts
    _, firsts, votes = np.unique(pairs, return_index=True, return_counts=True)
    distance, shift = int(distances[firsts[votes.argmax()]]), int(shifts[firsts[votes.argmax()]])
    # Columns of lags often begin with the latest.
    series, shift = (series, shift) if shift > 0 else (series[..., ::-1], -shift)
    repeated = _repeated_steps(series, distance, shift, tolerance)
    chains = np.zeros(repeated.shape[1] + shift, np.int64)
    for place in np.flatnonzero(repeated.any(axis=0)):
        chains[place + shift] = chains[place] + 1
    # A few columns that recur once may be a trip's end and the next one's start.
    count = repeated.any(axis=0).sum()
    if chains.max() < 2 and count < max(_LEAST_VALUES, repeated.shape[1] / 2):
        return None
    # Steps that are never known, as a window's last two ratios, hide that much of the overlap.
    unknown = np.isnan(series).all(axis=(0, 1)).sum()
    return _Overlap(distance, int(chains.max() + 1 + ceil(unknown / shift)))


def _repeated_steps(series: Array, distance: int, shift: int, tolerance: float) -> Any:
    """For each channel and step, whether it repeats a later step of an earlier row."""
    earlier, later = series[:-distance, :, shift:], series[distance:, :, :-shift]
    differs = abs(earlier - later) > tolerance
    # A value that also stays in its column or its row, as padding does, shows nothing.
    telling = np.isfinite(later)
    for same in (series[distance:, :, shift:], series[:-distance, :, :-shift]):
        telling &= abs(earlier - same) > 3 * tolerance
    matches = (telling & ~differs).sum(axis=0)
    values = 1 + (np.diff(np.sort(later, axis=0), axis=0) > 0).sum(axis=0)
    repeated = (matches >= np.maximum(_LEAST_MATCHES, 0.6 * telling.sum(axis=0))) & (
        values >= _LEAST_VALUES
    )
    # Features of the calendar move along their columns too, but soon come round again.
    agreeing = later[:, repeated][~differs[:, repeated].any(axis=1)]
    return repeated & (len({row.tobytes() for row in agreeing}) >= len(series) / 3)


def _are_shuffled_windows(rows: Array) -> bool:
    """Whether many rows go on where some other row ends. Only measured values can show that."""
    with np.errstate(all="ignore"):
        for series in _along_time(rows) if rows.dtype.kind == "f" else ():
            continued = set()
            pairs = dict.fromkeys(zip(*_equal_runs(series, _LONG_RUN), strict=True))
            for row, distance, shift in list(pairs)[:_MOST_ROWS]:
                first, second = series[row], series[row + distance]
                first, second = (first, second) if shift > 0 else (second, first)
                shared = first[:, abs(shift) :]
                is_measured = len(np.unique(shared[shared % 1 > 0])) >= _LONG_RUN
                if is_measured and np.array_equal(shared, second[:, : -abs(shift)]):
                    continued.add(first.tobytes())
                if len(continued) >= _LEAST_MATCHES:
                    return True
    return False


def _gap(overlap: _Overlap, rows: Array, others: list[Array]) -> int:
    """The rows to leave out. The other fields are taken for targets, which follow the window."""
    depths = (found.depth if (found := _overlap(other)) else 1 for other in others)
    gap = overlap.distance * (overlap.depth + max(depths, default=0) - 1)
    return max([gap, *(_reach(other.reshape(len(other), -1)[:, -1], rows) for other in others)])


def _reach(targets: Array, rows: Array) -> int:
    """How many rows later a target is still among the inputs, if it lies further ahead."""
    flat, half_run = rows.reshape(len(rows), -1), len(rows) // 4
    tried = np.linspace(0, half_run, 2 * _LEAST_MATCHES).astype(np.int64)
    holds = np.stack([(flat[row : row + half_run] == targets[row]).any(axis=1) for row in tried])
    reached = np.flatnonzero(holds.all(axis=0))
    # A class label is in every row, as a number, and says nothing.
    return int(reached[-1]) if 0 < len(reached) < half_run / 2 else 0
