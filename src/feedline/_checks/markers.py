"""`missing-marker`: a number such as -999 that stands for a gap, and is learnt from as it is."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import few_rows, input_fields, target_fields, with_fields
from feedline._adapters.probes.layers import BeyondEmbedding, Calls, Role
from feedline._adapters.probes.losses import Wants, ignores, wants_of
from feedline._adapters.probes.outputs import all_outputs
from feedline._adapters.probes.probe import Probe
from feedline._checks.context import Context, Part, declare, each_part
from feedline._checks.extremes import Extremes
from feedline._checks.findings import share
from feedline._checks.models import head_of, report_clash
from feedline._checks.scan import Sample, as_table
from feedline._core.structure import Array, Path, fields

_CODE = "missing-marker"
# All nines, the ends of 16-bit integers, and the huge fill values of netCDF and rasters.
_USUAL = re.compile(r"-?99+(\.9+)?|-32768|-?32767|65535|-?[\d.]+e\+(19|[23]\d)")
_MOST_COLUMNS, _FEW_ROWS = 2000, 20


@declare(
    each_part,
    finds=[_CODE],
    reads=[Sample, Extremes],
    silenced_by=["non-finite"],
    silences_later_parts=[_CODE],
)
def check_markers(context: Context, part: Part) -> None:
    sample, extremes = part.scan[Sample].columns, part.scan[Extremes]
    inputs, targets = dict(input_fields(part.scan.spec)), dict(target_fields(part.scan.spec))
    for path in filter(sample.__contains__, {**inputs, **targets}):
        table = as_table(sample[path])
        found = next(markers_in(table, [extremes.lows.get(path), extremes.highs.get(path)]), None)
        if found is None:
            continue
        column, marker = found
        if path in inputs and _is_an_input(context.probe, part, path, column, marker):
            fix = _cure(part, sample[path], marker)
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
        return report_clash(context, part, Clash(_CODE, False, path, problem, fix))


def _cure(part: Part, values: Array, marker: float) -> str:
    if _is_padding(values, marker):
        return f"Mask those steps, as Keras's Masking({marker:.6g}) does, or pad with 0."
    fill = "Replace those values by the mean of their column, before any scaling"
    how = "make them NaN, as a reader's missing= does, and fl.Encoder fills them"
    return part.cure(f"{fill}: {how}.", f"{fill}.")


def markers_in(
    table: Array, bounds: Sequence[Array | None] = (None, None)
) -> Iterator[tuple[int, float]]:
    """Each column whose extreme lies far from all its other values, and recurs or is a usual one.

    `bounds` has the least and the greatest row of all the data, of which `table` is a sample.
    """
    if table.shape[1] > _MOST_COLUMNS or len(table) < _FEW_ROWS:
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
    head = head_of(part, path)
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
