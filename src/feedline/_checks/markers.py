"""`missing-marker`: a number such as -999 that stands for a gap, and is learnt from as it is."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import few_rows, input_fields, target_fields, with_fields
from feedline._adapters.probes.layers import BeyondEmbedding, Calls, Role
from feedline._adapters.probes.losses import Wants, ignores, wants_of
from feedline._adapters.probes.probe import Probe
from feedline._checks.context import Context, Part, declare, each_part
from feedline._checks.extremes import Extremes
from feedline._checks.findings import share
from feedline._checks.models import report_clash
from feedline._checks.scales import as_table
from feedline._checks.scan import Sample
from feedline._core.structure import Array, Path, fields, leaves

_CODE = "missing-marker"
_NINES = re.compile(r"-?99+(\.9+)?|-32768|-?32767|65535|-?[\d.]+e\+(19|[23]\d)")
_MOST_COLUMNS, _MOST_VALUES = 2000, 1 << 20


@declare(
    each_part,
    finds=[_CODE],
    reads=[Sample, Extremes],
    silenced_by=["non-finite"],
    silences_later_parts=[_CODE],
)
def check_markers(context: Context, part: Part) -> None:
    sample, extremes = part.scan[Sample].columns, part.scan[Extremes]
    inputs = dict(input_fields(part.scan.spec))
    for path in (
        path for path in (*inputs, *dict(target_fields(part.scan.spec))) if path in sample
    ):
        values = sample[path]
        table = as_table(values[: max(20, _MOST_VALUES // values[0].size)])
        bounds = [side.get(path) for side in (extremes.lows, extremes.highs)]
        for column, marker in _markers(table, bounds) if values.ndim < 4 else ():
            is_used = _is_learnt_from if path in inputs else _is_a_target
            if not is_used(context, part, path, column, marker):
                break
            count, others = int((table[:, column] == marker).sum()), table[:, column]
            others = others[others != marker]
            problem = (
                f"holds {marker:.8g}{f' in column {column}' * (table.shape[1] > 1)}, for "
                f"{share(max(count, 1e-9), len(table))} of its values, while the others run from "
                f"{others.min():.3g} to {others.max():.3g}. It looks like a marker for a missing "
                "value, and the model learns from it as from a number."
            )
            fix = _cure(part, values, marker) if path in inputs else "Drop those rows."
            return report_clash(context, part, Clash(_CODE, False, path, problem, fix))


def _cure(part: Part, values: Array, marker: float) -> str:
    if _is_padding(values, marker):
        return f"Mask those steps, as Keras's Masking({marker:.8g}) does, or pad with 0."
    fill = f"Replace {marker:.8g} by the mean of its column, before any scaling"
    return part.cure(
        f"{fill}: make it NaN, as a reader's missing= does, and fl.Encoder fills it.", f"{fill}."
    )


def _markers(table: Array, bounds: list[Array | None]) -> Iterator[tuple[int, float]]:
    """The columns whose extreme lies far from all their other values, and recurs or is all 9s."""
    if table.shape[1] > _MOST_COLUMNS or len(table) < 20:
        return
    for sign, bound in zip((-1, 1), bounds, strict=True):
        signed = sign * table
        extreme = signed.max(axis=0)
        if bound is not None and bound.shape[-1:] == table.shape[1:]:
            # A rare one may lie outside the sample.
            unseen = (sign * as_table(bound[None])).max(axis=0)
            extreme = np.where([_is_nines(sign * v) for v in unseen], unseen, extreme)
        is_other = signed != extreme
        counts = len(table) - is_other.sum(axis=0)
        nearest = np.max(signed, axis=0, where=is_other, initial=-np.inf)
        farthest = np.min(signed, axis=0, where=is_other, initial=np.inf)
        gap, span = extreme - nearest, nearest - farthest
        for column in np.flatnonzero((span > 0) & (gap > 0.2 * span)):
            marker, others = float(sign * extreme[column]), table[is_other[:, column], column]
            # No other value of a column that is positive by nature comes near a negative one.
            is_lone_negative = marker < 0 <= others.min()
            if _is_nines(marker):
                is_marker = gap[column] > 3 * span[column] or is_lone_negative
            elif 3 <= counts[column] < len(table) / 2 and len(np.unique(others)) >= 10:
                is_round = abs(marker) >= 100 and marker % 100 == 0
                is_marker = gap[column] > (3 if is_round else 20) * span[column]
            else:
                continue
            if is_marker:
                yield int(column), marker


def _is_nines(value: float) -> bool:
    return _NINES.fullmatch(f"{value:.7g}") is not None


def _is_padding(values: Array, marker: float) -> bool:
    """Whether it fills whole steps at an end of sequences."""
    if values.ndim < 2:
        return False
    marked = (values == marker).reshape(len(values), values.shape[1], -1)
    steps = marked.all(axis=2)
    ends = (
        np.logical_and.accumulate(steps, 1) | np.logical_and.accumulate(steps[:, ::-1], 1)[:, ::-1]
    )
    return bool(marked.any() and (marked == ends[..., None]).all() and steps.sum(1).max() > 1)


def _is_a_target(context: Context, part: Part, path: Path, column: int, marker: float) -> bool:
    heads = [head for head in part.trial.heads if head.path == path] if part.trial else []
    return any(wants_of(head) is Wants.TARGETS and not ignores(head, marker) for head in heads)


def _is_learnt_from(context: Context, part: Part, path: Path, column: int, marker: float) -> bool:
    """Whether the model neither masks it nor looks it up. Without a model, padding passes."""
    values, probe = part.scan[Sample].columns[path], context.probe
    if probe is None:
        return not _is_padding(values, marker) and values.dtype.kind == "f"
    if part.trial is None:
        return False
    batch = few_rows(part.scan[Sample].batch(64))
    given = dict(fields(batch))[path].copy()
    if not (given == marker).any():
        given.reshape(-1, as_table(given).shape[1])[-1, column] = marker
    with suppress(Exception, BeyondEmbedding):
        calls = Calls(keeps_values=True)
        exact = _outputs(probe, batch, {path: given}, calls)
        if calls.made and not any(call.role is not Role.EMBEDDING for call in calls.given(marker)):
            return False
        # A mask by value stops working next to the marker, and one by length hides any value.
        near, plain = (
            _outputs(
                probe, batch, {path: np.where(given == marker, other, given).astype(given.dtype)}
            )
            for other in (marker * (1 + 1e-4), np.median(given[given != marker]))
        )
        effect, jump = abs(exact - plain).max(), abs(exact - near).max()
        return bool(effect > 1e-6 and jump < 0.05 * effect) or (
            bool(calls.made) and not exact.std()
        )
    return False


def _outputs(
    probe: Probe, batch: Any, changed: dict[Path, Array], calls: Calls | None = None
) -> Array:
    outputs = probe.forward(with_fields(batch, changed), calls)
    arrays = [getattr(leaf, "output", leaf) for leaf in leaves(outputs)]
    return np.concatenate([np.ravel(a) for a in arrays if isinstance(a, np.ndarray)], dtype=float)
