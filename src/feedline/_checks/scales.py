"""Values of a size that harms training: markers such as -999, and inputs on a wrong scale."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._adapters.probes.fields import (
    few_rows,
    input_fields,
    is_numeric,
    target_fields,
    with_fields,
)
from feedline._adapters.probes.losses import Wants, ignores, wants_of
from feedline._adapters.probes.outputs import all_outputs
from feedline._adapters.probes.probe import BeyondEmbedding, Calls, Probe, Role
from feedline._adapters.probes.trial import Trial
from feedline._checks.context import Context, Part, declare, each_part, train_only, train_with_each
from feedline._checks.findings import share
from feedline._checks.scan import Extremes, Sample, Targets, as_table, rounded_share
from feedline._core.structure import Array, Path, fields

_FEW_ROWS = 16
_LARGE, _LARGE_THROUGHOUT, _LARGE_COUNT, _UNEVEN = 100, 50, 300, 1000
_TINY_RANGE, _TINY_SPREAD = 0.02, 0.005
_TIMES, _TIMES_IN_A_SERIES = 8, 30
_CAUSES = ("missing-marker", "non-finite")
# All nines, the ends of 16-bit integers, and the huge fill values of netCDF and rasters.
_USUAL = re.compile(r"-?99+(\.9+)?|-32768|-?32767|65535|-?[\d.]+e\+(19|[23]\d)")
_MOST_COLUMNS, _FEW_FOR_MARKERS = 2000, 20
Advice = tuple[str, str] | None
"""A problem and its fix."""


@declare(
    each_part,
    finds=["missing-marker"],
    reads=[Sample, Extremes],
    silenced_by=["non-finite"],
    silences_later_parts=["missing-marker"],
)
def check_markers(context: Context, part: Part) -> None:
    sample, extremes = part.scan[Sample].columns, part.scan[Extremes]
    inputs, targets = dict(input_fields(part.scan.spec)), dict(target_fields(part.scan.spec))
    for path in filter(sample.__contains__, {**inputs, **targets}):
        table = as_table(sample[path])
        bounds = extremes.lows.get(path), extremes.highs.get(path)
        if (found := next(_markers_in(table, bounds), None)) is None:
            continue
        column, marker = found
        if path in inputs and _is_an_input(context.probe, part, path, column, marker):
            fix = _marker_cure(part, sample[path], marker)
        elif path in targets and _is_a_target(part, path, marker):
            fix = "Drop those rows."
        else:
            continue
        others = table[table[:, column] != marker, column]
        problem = (
            f"holds {marker:.6g}{f' in column {column}' * (table.shape[1] > 1)}, for "
            f"{share(max(len(table) - len(others), 1e-9), len(table))} of its values, while the "
            f"others run from {others.min():.3g} to {others.max():.3g}. It looks like a marker "
            "for a missing value, and the model learns from it as from a number."
        )
        return context.warn_of_field("missing-marker", part, path, problem, fix)


def _marker_cure(part: Part, values: Array, marker: float) -> str:
    if _is_padding(values, marker):
        return f"Mask those steps, as Keras's Masking({marker:.6g}) does, or pad with 0."
    fill = "Replace those values by the mean of their column, before any scaling"
    how = "make them NaN, as a reader's missing= does, and fl.Encoder fills them"
    return part.cure(f"{fill}.", feedline=f"{fill}: {how}.")


def _markers_in(
    table: Array, bounds: tuple[Array | None, Array | None] = (None, None)
) -> Iterator[tuple[int, float]]:
    """Each column whose extreme lies far from all its other values, and recurs or is a usual one.

    `bounds` has the least and the greatest row of all the data, of which `table` is a sample.
    """
    if table.shape[1] > _MOST_COLUMNS or len(table) < _FEW_FOR_MARKERS:
        return
    for sign, bound in zip((-1, 1), bounds, strict=True):
        signed = sign * table
        extreme = signed.max(axis=0)
        if bound is not None and bound.shape[-1:] == table.shape[1:]:
            unseen = (sign * as_table(bound[None])).max(axis=0)
            extreme = np.where([_is_usual(sign * value) for value in unseen], unseen, extreme)
        is_other = signed != extreme
        nearest = np.max(signed, axis=0, where=is_other, initial=-np.inf)
        span = nearest - np.min(signed, axis=0, where=is_other, initial=np.inf)
        for column in np.flatnonzero((span > 0) & (extreme - nearest > 0.2 * span)):
            marker = float(sign * extreme[column])
            if _is_marker(marker, table[:, column], (extreme - nearest)[column] / span[column]):
                yield int(column), marker


def _is_marker(value: float, column: Array, spans: float) -> bool:
    """`spans` is its distance from the other values, in units of their range."""
    others = column[column != value]
    count = len(column) - len(others)
    if _is_usual(value):
        # A count with a long tail may reach 99 once.
        is_lone_negative = value < 0 <= others.min()
        return bool(is_lone_negative or spans > (3 if count >= 3 or value < 0 else 30))
    is_round = abs(value) >= 100 and value % 100 == 0
    recurs = 3 <= count < len(column) / 2 and len(np.unique(others)) >= 10
    return recurs and spans > (3 if is_round else 20)


def _is_usual(value: float) -> bool:
    return _USUAL.fullmatch(f"{value:.7g}") is not None


def _is_padding(values: Array, marker: float) -> bool:
    """Whether it fills whole steps at an end of sequences."""
    if values.ndim < 2:
        return False
    marked = (values == marker).reshape(len(values), values.shape[1], -1)
    steps, from_start = marked.all(axis=2), np.logical_and.accumulate
    ends = from_start(steps, axis=1) | from_start(steps[:, ::-1], axis=1)[:, ::-1]
    return bool((marked == ends[..., None]).all() and steps.sum(axis=1).max() > 1)


def _is_a_target(part: Part, path: Path, marker: float) -> bool:
    head = part.head_of(path)
    return head is not None and wants_of(head) is Wants.TARGETS and not ignores(head, marker)


def _is_an_input(probe: Probe | None, part: Part, path: Path, column: int, marker: float) -> bool:
    """Whether the model neither masks it nor looks it up. Without a model, padding passes."""
    values = part.scan[Sample].columns[path]
    if probe is None:
        return not _is_padding(values, marker) and values.dtype.kind == "f"
    if part.trial is None:
        return False
    batch = few_rows(part.scan[Sample].batch(64))
    given = dict(fields(batch))[path].copy()
    if not (given == marker).any():
        given.reshape(-1, as_table(given).shape[1])[-1, column] = marker

    def outputs_with(value: float, calls: Calls | None = None) -> Array:
        changed = np.where(given == marker, value, given).astype(given.dtype)
        return all_outputs(probe, with_fields(batch, {path: changed}), calls)

    with suppress(Exception, BeyondEmbedding):
        exact = outputs_with(marker, calls := Calls(keeps_values=True))
        if calls.made and all(call.role is Role.EMBEDDING for call in calls.given(marker)):
            return False
        # A mask by length hides any value, and one by value stops working next to the marker.
        effect = abs(exact - outputs_with(np.median(given[given != marker]))).max()
        jump = abs(exact - outputs_with(marker * (1 + 1e-4))).max()
        starts_at_zero = bool(calls.made) and not exact.std()
        return starts_at_zero or bool(effect > 1e-6 and jump < 0.05 * effect)
    return False


@declare(train_only, finds=["unscaled-inputs"], reads=[Sample, Extremes], silenced_by=_CAUSES)
def check_scale(context: Context, train: Part) -> None:
    """Only where the model is known, since it may scale its inputs itself."""
    if (trial := train.trial) is None:
        return
    sample, extremes = train.scan[Sample].columns, train.scan[Extremes]
    for path, given in input_fields(trial.batch):
        if path not in sample or not is_numeric(given):
            continue
        values, given = sample[path].astype(np.float64), given.astype(np.float64)
        # A marker that is left is one that the model masks.
        for marker in {marker for _, marker in _markers_in(as_table(values))}:
            values[values == marker], given[given == marker] = 0, 0
        reach = float(np.subtract(extremes.highs[path], extremes.lows[path], dtype=float).max())
        found = (
            _large_pixels(values, given, trial)
            if _is_pixels(values)
            else _large_columns(train, values, given, trial)
        )
        found = found or _tiny(values, given, reach, trial) or _scaled_again(values, given, trial)
        if found is not None:
            return context.warn_of_field("unscaled-inputs", train, path, *found)
    if rows := max(map(len, sample.values()), default=0):
        context.report.sampled.append(f"unscaled-inputs: none in {rows:,} rows of train.")


def _range(values: Array) -> str:
    return f"runs from {values.min():.4g} to {values.max():.4g}"


def _is_pixels(values: Array) -> bool:
    """A table that happens to end near 255 has few columns that come close."""
    is_in_range = values[0].size >= 16 and values.min() >= 0 and 200 <= values.max() <= 255
    return bool(is_in_range and np.mean(values.max(axis=0) > 100) > 0.3 and values.std() > 20)


def _large_pixels(values: Array, given: Array, trial: Trial) -> Advice:
    if (layer := _layer_given(given, trial, is_even=True)) is None:
        return None
    fix = "Scale pixels to between 0 and 1, in every part: x / 255."
    return f"{_range(values)}, and reaches {layer} unscaled.", fix


def _large_columns(part: Part, values: Array, given: Array, trial: Trial) -> Advice:
    # Pretrained networks such as VGG take pixels from which only the mean was taken.
    if values.ndim == 4 and -128 <= values.min() < -50 and values.max() <= 160:
        return None
    table, batch = as_table(values), as_table(given)
    sizes, spreads = _sizes(table), table.std(axis=0)
    is_measured = (table % 1 != 0).any(axis=0)
    are_counts = len(sizes) >= 4 and not is_measured.any() and table.min() >= 0
    limit = _LARGE_THROUGHOUT if np.median(sizes) > _LARGE_THROUGHOUT else _LARGE
    finest = spreads[is_measured & (spreads > 0) & (sizes > 0)].min(initial=np.inf)
    is_large = sizes > (_LARGE_COUNT if are_counts else limit)
    is_large |= (sizes > 10) & (spreads > _UNEVEN * finest)
    is_even = bool(sizes.max() < 10 * sizes.min())
    for column in sorted(np.flatnonzero(is_large), key=lambda at: -sizes[at])[:8]:
        own = batch[:, column] if batch.shape[1] == table.shape[1] else batch
        if (layer := _layer_given(own, trial, is_even)) is None:
            continue
        means = abs(table).mean(axis=0)
        uneven = (
            f"is about {means[column]:.3g} in column {column}, and about {means.min():.3g} in "
            f"column {means.argmin()}"
        )
        how = part.cure("(x - mean) / std", feedline="fl.Encoder.fit(train), and encode")
        fix = f"Standardise each column with the statistics of train: {how}."
        return f"{_range(values) if is_even else uneven}, and reaches {layer} unscaled.", fix
    return None


def _sizes(table: Array) -> Array:
    """The usual magnitude in each column, which a few outliers do not move."""
    return np.asarray(np.quantile(abs(table[:: 1 + len(table) // 20_000]), 0.75, axis=0))


def _layer_given(given: Array, trial: Trial, is_even: bool) -> str | None:
    """The layer whose weights must learn from these very values."""
    calls = trial.calls
    if not calls.made:  # The layers of a function are hidden, but large inputs show in its output.
        pairs = [(h.output, h.target) for h in trial.heads if is_numeric(h.output)]
        sizes = [[np.abs(a).mean() for a in pair] for pair in pairs if is_numeric(pair[1])]
        return "the model" if any(out > 10 * max(1, target) for out, target in sizes) else None
    largest = given.flat[abs(given).argmax()]
    for call in calls.given(largest) if abs(largest) > 10 else ():
        # A normalisation undoes a scale that all columns share.
        is_undone = is_even and calls.is_normalised(call)
        if call.role is Role.WEIGHTS and call.trained and not is_undone:
            return call.name
    return None


def _is_tiny(values: Array | None, reach: float = 0) -> bool:
    """Whether rows differ, and by very little. `reach` is by how much others are known to."""
    if values is None:
        return False
    axis = 0 if len(values) >= 4 else None
    reach = max(reach, np.ptp(values.astype(np.float64), axis).max())
    is_narrow = values.std(axis, np.float64).max() < _TINY_SPREAD
    return bool(0 < reach < _TINY_RANGE * (2 if is_narrow else 1))


def _tiny(values: Array, given: Array, reach: float, trial: Trial) -> Advice:
    if not (_is_tiny(values, reach) and abs(values).max() <= 3 and _seems_divided(values)):
        return None
    are_shares = np.allclose(values.reshape(len(values), -1).sum(axis=1), 1, 0, 1e-3)
    for call in () if are_shares else trial.calls.given(given.flat[abs(given).argmax()]):
        if call.role is Role.WEIGHTS and _is_tiny(call.values):
            fix = (
                "Was it scaled twice, as by x / 255 after a step that had done so? Scale it once. "
                "If it is this small by nature, standardise it."
            )
            return f"{_range(values)}, so its rows hardly differ when they reach {call.name}.", fix
    return None


def _seems_divided(values: Array) -> bool:
    """Whether they look scaled once before a division by 255. Returns, say, are tiny by nature."""
    undone = 255 * values
    is_unit = 0.98 < abs(undone).max() < 1.0001 or _is_pixels(255 * undone)
    is_standard = abs(undone.std() - 1) < 0.05 and abs(undone.mean()) < 0.1
    is_coloured = values.ndim == 4 and 3 in (values.shape[1], values.shape[-1])
    has_lost_a_mean = values.max() < -0.1  # That of pixels which were scaled only once.
    return bool(is_unit or is_standard or is_coloured or has_lost_a_mean)


def _scaled_again(values: Array, given: Array, trial: Trial) -> Advice:
    first = next(iter(trial.calls.made), None)
    if first is None or first.role is not Role.WEIGHTS or len(input_fields(trial.batch)) > 1:
        return None
    is_scaled = abs(values).max() < 6 and np.ptp(given, 0 if len(given) >= 4 else None).max() > 0.5
    # A model that takes a few columns alone may have found quiet ones.
    is_whole = first.values is not None and first.values.size >= given.size / 4
    if not (is_scaled and is_whole and _is_tiny(first.values)):
        return None
    problem = (
        f"{_range(values)}, and the model scales it again: its rows hardly differ when they reach "
        f"{first.name}. It is scaled twice."
    )
    return problem, "Scale it once: give this model the raw values, or remove its own scaling."


@declare(
    train_with_each,
    finds=["scale-mismatch"],
    reads=[Sample, Extremes, Targets],
    silenced_by=["encoding-mismatch", "shape-mismatch", "dtype-mismatch", *_CAUSES],
)
def check_scaled_alike(context: Context, train: Part, held: Part) -> None:
    ours, theirs = train.scan[Sample].columns, held.scan[Sample].columns
    for path, _ in (*input_fields(train.scan.spec), *target_fields(train.scan.spec)):
        # A part without targets is a bare array.
        held_path = path if path in theirs or path != (0,) else ()
        one, other = ours.get(path), theirs.get(held_path)
        if one is None or other is None or min(len(one), len(other)) < _FEW_ROWS:
            continue
        if train.is_mixed_up(path):
            continue
        levels = [rows.reshape(len(rows), -1).mean(axis=1, dtype=float) for rows in (one, other)]
        if train.plan.series.footprints or any(map(_drifts, levels)):
            # The level of a series may change a lot, and the samples show only its start.
            small, large = sorted([_largest(train, path), _largest(held, held_path)])
            is_other = large > _TIMES * small and _differ_in_size(one, other, _TIMES_IN_A_SERIES)
        else:
            steady = _without_trends(one, other)
            is_other = _differ_in_size(*steady, _TIMES) or _differ_in_centre(*steady)
        if is_other or _differ_in_units(one, other):
            problem = (
                f"is on another scale than in train: it {_range(other)} with a mean of "
                f"{other.mean():.3g}. In train it {_range(one)} with a mean of {one.mean():.3g}."
            )
            fix = f"Give {held.name} the same scaling as train, with the statistics of train."
            return context.warn_of_field("scale-mismatch", held, held_path, problem, fix)


def _largest(part: Part, path: Path) -> float:
    if (seen := part.scan[Targets].ranges.get(path)) is not None:
        return max(-seen.least, seen.greatest)
    extremes = part.scan[Extremes]
    return max(-float(extremes.lows[path].min()), float(extremes.highs[path].max()))


def _drifts(values: Array) -> Any:
    """For each column, whether rows are like their neighbours, as in a series or sorted data."""
    return np.diff(values, axis=0).std(axis=0) < 0.7 * values.std(axis=0)


def _without_trends(one: Array, other: Array) -> tuple[Array, Array]:
    """In tables, a column such as the date moves on from one part to the next."""
    if one.ndim != 2 or one.shape[1:] != other.shape[1:]:
        return one, other
    steady = ~(_drifts(as_table(one)) | _drifts(as_table(other)))
    return (one[:, steady], other[:, steady]) if steady.any() else (one, other)


def _comparable(one: Array, other: Array) -> tuple[Array, Array]:
    """Ids and counts may differ by any amount, and scaling leaves fractions on one side."""
    ours, theirs = as_table(one), as_table(other)
    if ours.shape[1] != theirs.shape[1]:
        ours, theirs = ours.reshape(-1, 1), theirs.reshape(-1, 1)
    is_measured = (ours % 1 != 0).any(axis=0) | (theirs % 1 != 0).any(axis=0)
    kept = is_measured & (ours.std(axis=0) > 0) & (theirs.std(axis=0) > 0)
    return ours[:, kept], theirs[:, kept]


def _differ_in_size(one: Array, other: Array, times: float) -> bool:
    """In half of the columns, by the values that are not 0."""
    tables = [abs(table[:: 1 + len(table) // 20_000]) for table in _comparable(one, other)]
    kept = tables[0].any(axis=0) & tables[1].any(axis=0)
    if not kept.any():
        return False
    small, large = np.sort([np.nanmedian(np.where(t, t, np.nan)[:, kept], 0) for t in tables], 0)
    return bool(np.mean(large > times * small) >= 0.5)


def _differ_in_units(one: Array, other: Array) -> bool:
    """Whether columns are rounded as they were recorded in one, and not so in the other."""
    ours, theirs = _comparable(one, other)
    rounded = rounded_share(ours), rounded_share(theirs)
    is_recomputed = (np.maximum(*rounded) == 1) & (np.minimum(*rounded) < 0.5)
    # Noise that is added to train undoes the rounding too, but leaves the scale alone.
    narrow, wide = np.sort([ours.std(axis=0), theirs.std(axis=0)], axis=0)
    has_moved = (abs(ours.mean(axis=0) - theirs.mean(axis=0)) > 1.5 * wide) | (wide > 4 * narrow)
    return bool(np.sum(is_recomputed & has_moved) >= max(2, ours.shape[1] / 3))


def _differ_in_centre(one: Array, other: Array) -> bool:
    """Whether one is standardised or centred, and the other is not."""
    ours, theirs = _comparable(one, other)
    for scaled, plain in ((ours, theirs), (theirs, ours)) if ours.size else ():
        spans_unit = plain.size >= 200 and 0 <= plain.min() < 0.05 and 0.9 < plain.max() <= 1
        if spans_unit and np.mean(scaled < -0.1) > 0.2:
            return True
        is_standard = scaled.shape[1] > 1 and np.allclose(scaled.std(axis=0), 1, 0.2)
        shifts = abs(plain.mean(axis=0) - scaled.mean(axis=0)) / np.fmax(1, plain.std(axis=0))
        if is_standard and np.mean(shifts > 2.5) >= 0.5:
            return True
    return False
