"""`unscaled-inputs` and `scale-mismatch`: values of a size that harms training."""

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import (
    input_fields,
    is_numeric,
    target_fields,
)
from feedline._adapters.probes.layers import Call, Role
from feedline._adapters.probes.trial import Trial
from feedline._checks.context import Context, Part, declare, train_only, train_with_each
from feedline._checks.models import report_clash
from feedline._checks.scan import Sample
from feedline._core.structure import Array

_FEW_ROWS = 16
_LARGE_COLUMN, _LARGE_FIELD, _UNEVEN = 100, 50, 1000
_TINY_RANGE, _TINY_SPREAD = 0.04, 0.005
_TIMES, _TIMES_IN_A_SERIES = 8, 30


def as_table(values: Array) -> Array:
    """One column for each place on the last axis."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)


def _is_pixels(values: Array) -> bool:
    return bool(values[0].size >= 16 and values.min() >= 0 and 200 <= values.max() <= 255)


@declare(
    train_only,
    finds=["unscaled-inputs"],
    reads=[Sample],
    silenced_by=["missing-marker", "non-finite"],
)
def check_scale(context: Context, train: Part) -> None:
    """Only where the model is known, since it may scale its inputs itself."""
    if (trial := train.trial) is None:
        return
    sample = train.scan[Sample].columns
    for path, given in input_fields(trial.batch):
        if path in sample and is_numeric(given):
            values = sample[path]
            found = _too_large(train, values, given, trial) or _too_small(values, given, trial)
            if found is not None:
                return report_clash(context, train, Clash("unscaled-inputs", False, path, *found))


def _too_large(part: Part, values: Array, given: Array, trial: Trial) -> tuple[str, str] | None:
    standardise = part.cure(
        "Standardise each column with the statistics of train: fl.Encoder.fit(train), and encode.",
        "Standardise each column with the statistics of train: (x - mean) / std.",
    )
    whole = f"runs from {values.min():.4g} to {values.max():.4g}"
    size = float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
    if _is_pixels(values) and size > 20 and (values.ndim > 2 or _has_like_columns(values)):
        layer = _layer_given(given, trial, is_even=True)
        fix = "Scale pixels to between 0 and 1, in every part: x / 255."
        return None if layer is None else (f"{whole}, and reaches {layer} unscaled.", fix)
    # Pretrained networks such as VGG take pixels from which only the mean was taken.
    if values.ndim == 4 and -128 <= values.min() < -50 and values.max() <= 160:
        return None
    table, batch = as_table(values), as_table(given)
    sizes, spreads = np.quantile(abs(table[:20_000]), 0.75, axis=0), table.std(axis=0)
    is_measured = (table != np.floor(table)).any(axis=0)
    finest = spreads[is_measured & (spreads > 0) & (sizes > 0)].min(initial=np.inf)
    large = (sizes > _LARGE_COLUMN) | ((spreads > 10) & (spreads > _UNEVEN * finest))
    if is_measured.all() and size > _LARGE_FIELD:
        large |= sizes > _LARGE_FIELD
    is_even = bool(sizes.max() < 10 * sizes.min())
    for column in np.argsort(-sizes)[: min(8, int(large.sum()))]:
        own = batch[:, column] if batch.shape[1] == table.shape[1] else batch
        if (layer := _layer_given(own, trial, is_even)) is not None:
            means = abs(table).mean(axis=0)
            if not is_even:
                whole = (
                    f"is about {means[column]:.3g} in column {column}, and about "
                    f"{means.min():.3g} in column {means.argmin()}"
                )
            return f"{whole}, and reaches {layer} unscaled.", standardise
    return None


def _has_like_columns(values: Array) -> bool:
    """Flat images do, and a table that happens to end near 255 does not."""
    return values.ndim == 2 and bool(np.mean(values.max(axis=0) > 100) > 0.3)


def _layer_given(given: Array, trial: Trial, is_even: bool) -> str | None:
    """The layer whose weights must learn from these very values."""
    calls = trial.calls
    if not calls.made:  # The layers of a function are hidden, but large inputs show in its output.
        heads = [
            head for head in trial.heads if is_numeric(head.output) and is_numeric(head.target)
        ]
        is_large = any(abs(h.output).mean() > 10 * max(1, abs(h.target + 0).mean()) for h in heads)
        return "the model" if is_large else None
    largest = given.flat[abs(given.astype(np.float64)).argmax()]
    for call in calls.given(largest) if abs(float(largest)) > 10 else ():
        # A normalisation undoes a scale that all columns share.
        if _learns(call) and not (is_even and calls.is_normalised(call)):
            return call.name
    return None


def _learns(call: Call) -> bool:
    return call.role is Role.WEIGHTS and bool(call.trained)


def _is_tiny(values: Array) -> bool:
    """Whether rows differ, and by very little."""
    values = values.astype(np.float64)
    axis = 0 if len(values) >= 4 else None
    return bool(
        0 < np.ptp(values, axis).max() < _TINY_RANGE and values.std(axis).max() < _TINY_SPREAD
    )


def _too_small(values: Array, given: Array, trial: Trial) -> tuple[str, str] | None:
    whole = f"runs from {values.min():.3g} to {values.max():.3g}"
    first = next(iter(trial.calls.made), None)
    if values.dtype.kind == "f" and _is_tiny(values) and abs(values).max() < 3:
        are_shares = np.allclose(values.reshape(len(values), -1).sum(axis=1), 1, 0, 1e-3)
        largest = given.flat[abs(given).argmax()]
        receivers = [c.name for c in trial.calls.given(largest) if c.role is Role.WEIGHTS]
        if are_shares or not receivers:
            return None
        problem = f"{whole}, so its rows hardly differ when they reach {receivers[0]}."
        fix = "Was it scaled twice, as by x / 255 after a step that had done so? Scale it once."
        return problem, f"{fix} If it is this small by nature, standardise it."
    if first is None or first.role is not Role.WEIGHTS or first.values is None:
        return None
    is_only = len(input_fields(trial.batch)) == 1 and first.shape[:1] == given.shape[:1]
    if not (is_only and abs(values + 0).max() < 3 and _is_tiny(first.values)):
        return None
    if np.ptp(given.astype(np.float64), axis=0 if len(given) >= 4 else None).max() < 0.5:
        return None
    problem = (
        f"{whole}, and the model scales it again: its rows hardly differ when they reach "
        f"{first.name}. It is scaled twice."
    )
    return problem, "Scale it once: give this model the raw values, or remove its own scaling."


@declare(
    train_with_each,
    finds=["scale-mismatch"],
    reads=[Sample],
    silenced_by=[
        "encoding-mismatch",
        "shape-mismatch",
        "dtype-mismatch",
        "missing-marker",
        "non-finite",
    ],
)
def check_scaled_alike(context: Context, train: Part, held: Part) -> None:
    ours, theirs = train.scan[Sample].columns, held.scan[Sample].columns
    paths = [path for path, _ in (*input_fields(train.scan.spec), *target_fields(train.scan.spec))]
    for path in paths:
        # A part without targets is a bare array.
        one, other = ours.get(path), theirs.get(path, theirs.get(()) if path == (0,) else None)
        if one is None or other is None or min(len(one), len(other)) < _FEW_ROWS:
            continue
        if _is_scaled_otherwise(one, other, bool(train.plan.series.footprints)):
            problem = (
                f"is on another scale than in train: it runs from {other.min():.3g} to "
                f"{other.max():.3g} with a mean of {other.mean():.3g}, against {one.min():.3g} to "
                f"{one.max():.3g} and {one.mean():.3g}."
            )
            fix = f"Give {held.name} the same scaling as train, with the statistics of train."
            return report_clash(context, held, Clash("scale-mismatch", False, path, problem, fix))


def _is_scaled_otherwise(one: Array, other: Array, is_series: bool) -> bool:
    ours, theirs = as_table(one), as_table(other)
    if ours.shape[1] != theirs.shape[1]:
        ours, theirs = ours.reshape(-1, 1), theirs.reshape(-1, 1)
    # Ids and counts may differ by any amount, and scaling leaves fractions on one side.
    is_measured = (ours != np.floor(ours)).any(axis=0) | (theirs != np.floor(theirs)).any(axis=0)
    kept = is_measured & (ours.std(axis=0) > 0) & (theirs.std(axis=0) > 0)
    if not kept.any():
        return False
    ours, theirs = ours[:, kept], theirs[:, kept]
    # Of the values that are there, and by quantiles, which a few outliers do not move.
    sizes = [
        np.nanquantile(np.where(t, abs(t), np.nan)[:20_000], 0.75, axis=0) for t in (ours, theirs)
    ]
    times = np.nan_to_num(np.maximum(sizes[0] / sizes[1], sizes[1] / sizes[0]))
    if is_series or _drifts(one) or _drifts(other):
        return bool(np.mean(times > _TIMES_IN_A_SERIES) >= 0.5)
    spread = np.maximum(ours.std(axis=0), theirs.std(axis=0))
    is_apart = abs(ours.mean(axis=0) - theirs.mean(axis=0)) > 2.5 * spread
    is_standard = any(np.allclose(t.std(axis=0), 1, 0.2) for t in (ours, theirs))
    if np.mean((times > _TIMES) | (is_apart & is_standard & (len(spread) > 1))) >= 0.5:
        return True
    return any(
        _spans_unit(a) and np.mean(b < -0.1) > 0.2 for a, b in ((ours, theirs), (theirs, ours))
    )


def _spans_unit(table: Array) -> bool:
    return bool(table.size >= 200 and 0 <= table.min() < 0.05 and 0.9 < table.max() <= 1)


def _drifts(values: Array) -> bool:
    """Whether rows are like their neighbours, as in a series, whose level may change."""
    level = values.reshape(len(values), -1).mean(axis=1, dtype=np.float64)
    return bool(np.diff(level).std() < 0.7 * level.std())
