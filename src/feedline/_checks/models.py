"""Tries each part on the model and its loss, and reports how they clash."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import (
    few_rows,
    first_rows,
    input_fields,
    inputs_and_targets,
    is_numeric,
    rows_in,
    targets_path,
    with_fields,
)
from feedline._adapters.probes.probe import Head, Probe
from feedline._adapters.probes.trial import Trial, beyond_positions, id_clash, try_batch
from feedline._checks.context import Context, Part, declare, each_part, once
from feedline._checks.extremes import Extremes
from feedline._checks.scan import Sample
from feedline._checks.shapes import FORM_CODES, maker_of
from feedline._checks.values import Targets
from feedline._core.stacking import stack
from feedline._core.structure import Array, Path, field_name, leaves, map_leaves

_ROWS = 5
_SHAPE_CODES = ("shape-mismatch", "model-failed", "silent-broadcast")
MODEL_CODES = (*FORM_CODES, "id-range", "too-long", "wrong-activation", "unreachable-targets")


@declare(once)
def note_missing_model(context: Context) -> None:
    if context.probe is None:
        context.report.not_checked.append("The model and the loss: no model= was given.")


@declare(
    each_part,
    finds=MODEL_CODES,
    reads=[Sample, Targets, Extremes],
    silenced_by=["shape-mismatch"],
    silences_later_parts=MODEL_CODES,
)
def check_model(context: Context, part: Part) -> None:
    probe, report = context.probe, context.report
    if probe is None or part.scan.first is None:
        return
    if probe.unusable is not None:
        return report.not_checked.append(f"The model and the loss: {probe.unusable}.")
    trial = _best_trial(part, probe)
    if trial.error is not None and (reason := probe.excuse(trial.error)) is not None:
        return report.not_checked.append(f"The model and the loss: {reason}.")
    clashes = [_as_nested(part, probe, trial, clash) for clash in trial.clashes]
    if trial.is_taken and not part.is_train:  # A model may add a softmax in evaluation alone.
        clashes = [clash for clash in clashes if clash.code != "wrong-activation"]
    # The cure has to suit the largest id and the longest row, wherever they are.
    may_go_beyond = trial.is_taken or clashes[0].code in ("id-range", "too-long")
    if may_go_beyond and (extreme := _extreme_clash(part, probe, trial.batch)) is not None:
        clashes = [extreme] if extreme.is_certain else [*clashes, extreme]
    for clash in clashes:
        report_clash(context, part, clash)
    if trial.is_taken:
        part.trial = trial
        _note_coverage(context, part, trial)


def head_of(part: Part, path: Path) -> Head | None:
    """The output and loss that these targets met when the model was tried."""
    heads = [] if part.trial is None else part.trial.heads
    return next((head for head in heads if head.path == path and head.is_dense), None)


def report_clash(context: Context, part: Part, clash: Clash) -> None:
    message = clash.message(part.name)
    if clash.path is not None:
        message += f"\n  It comes from {maker_of(part, clash.path)}."
    elif context.model_line is not None:
        message += f"\n  The model comes from {context.model_line}."
    context.report.add(clash.code, clash.is_certain, message, clash.fix)


def _note_coverage(context: Context, part: Part, trial: Trial) -> None:
    report = context.report
    report.sampled.append(f"The model takes a batch of {part.name}.")
    if not trial.heads and targets_path(trial.batch) is None:
        report.not_checked.append(f"The loss: {part.name} has no targets to be seen.")
    elif not trial.heads:
        report.not_checked.append("The loss: the model's outputs could not be paired with targets.")
    for head in () if trial.clashes else (head for head in trial.heads if not head.is_inner):
        what = "The loss takes the targets" if head.loss else "The output fits the targets"
        field = "" if head.path is None else f", {field_name(head.path)}"
        report.sampled.append(f"{what} of {part.name}{field}.")


def _best_trial(part: Part, probe: Probe) -> Trial:
    """Where it is unclear what a batch is, one reading that works is enough."""
    trials = []
    for batch in _batches(part, probe):
        trial = try_batch(probe, batch, part.scan[Targets].ranges, quick=not part.is_train)
        if trial.is_taken and not any(clash.code in FORM_CODES for clash in trial.clashes):
            return trial
        trials.append(trial)
        if trial.is_taken and not (part.may_hold_batches or part.has_own_batches):
            break
    return next((trial for trial in trials if trial.is_taken), trials[0])


def _batches(part: Part, probe: Probe) -> list[Any]:
    """Without a `batch` step, elements are rows, or batches that the source made itself."""
    first = part.scan.first
    if part.has_own_batches:
        return [first, stack([first], frozenset(), part.name)]
    if part.is_batched:
        return [first]
    declared = probe.declared_inputs(inputs_and_targets(first)[0])
    # A stateful model takes one size of batch alone.
    stacked = part.scan[Sample].batch(next((s.shape[0] for s in declared if s.shape[0]), _ROWS))
    if part.is_loaded_by_others:
        return [stacked]
    if declared:
        has_batch_axis = np.ndim(input_fields(first)[0][1]) == len(declared[0].shape) > 1
        return [first if has_batch_axis else stacked]
    return [first, stacked] if part.may_hold_batches else [stacked, first]


def _as_nested(part: Part, probe: Probe, trial: Trial, clash: Clash) -> Clash:
    """Names a second batching as the cause, if each row of the batch would do as a batch."""
    if clash.code not in _SHAPE_CODES or not rows_in(trial.batch):
        return clash
    inner = map_leaves(lambda leaf: leaf[0] if np.ndim(leaf) else leaf, trial.batch)
    if not rows_in(inner):
        return clash
    tried = try_batch(probe, inner, quick=True)
    if not tried.is_taken or any(other.code in _SHAPE_CODES for other in tried.clashes):
        return clash
    steps = [s for s in part.steps if s.inputs and s.batch_depth > s.inputs[0].batch_depth]
    fix = part.cure(
        "Batch once: remove the last batch step.",
        "Batch once: hand the batches on as they are.",
        tf="Batch once: remove the last batch(). Keras's loaders give batches already.",
        torch="Batch once: give the DataLoader batch_size=None, if its dataset gives batches.",
    )
    # Labelled sequences have the same shapes, and a model would take those.
    if len(steps) < 2 and trial.is_taken:
        is_users = any(step.calls_user_code for step in part.steps if not step.inputs)
        return replace(clash, fix=clash.fix + f"\n  Or is it batched twice? {fix}" * is_users)
    cause = (
        f"{steps[-1].label} batches what {steps[-2].label} has already batched" if steps[1:] else ""
    )
    problem = (
        f"{part.name} has batches of batches: {cause or 'it seems to be batched twice'}. The model "
        f"takes {leaves(inner)[0].shape}, and gets {leaves(trial.batch)[0].shape}."
    )
    return Clash("shape-mismatch", True, None, problem, fix)


def _extreme_clash(part: Part, probe: Probe, batch: Any) -> Clash | None:
    """Tries the longest rows, and the largest and smallest values of each column."""
    extremes = part.scan[Extremes]
    widest = extremes.widest or part.scan[Sample].runs[0]
    # A batch whose fields share no first axis has been read as one row.
    if len(leaves(widest)[0].shape) > len(getattr(leaves(batch)[0], "shape", ())):
        widest = map_leaves(lambda leaf: leaf[0], widest)
    clash = None if extremes.widest is None else id_clash(probe, widest)
    if clash is not None and clash.code == "too-long":
        return clash
    # JAX compiles anew for each size of batch, and a transformer takes long over each row.
    batch = few_rows(batch) if probe.config is None else first_rows(batch, 1)
    for side in (extremes.highs, extremes.lows) if extremes.may_hold_ids else ():
        changed = {
            path: _with_first_row(values, side[path], side is extremes.highs)
            for path, values in input_fields(batch)
            if path in side and is_numeric(values) and values.ndim
        }
        if (clash := id_clash(probe, with_fields(batch, changed))) is not None:
            return clash
    return beyond_positions(probe, widest)


def _with_first_row(values: Array, row: Array, is_high: bool) -> Array:
    changed = values.copy()
    with suppress(ValueError):
        reduce = np.max if is_high else np.min
        changed[0] = reduce(row, axis=0) if row.ndim == values.ndim else row
    return changed
