"""Tries each part on the model and its loss, and reports how they clash."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import (
    few_rows,
    first_rows,
    ignored_mask,
    input_fields,
    inputs_and_targets,
    is_numeric,
    rows_in,
    targets_path,
    with_fields,
)
from feedline._adapters.probes.probe import BeyondEmbedding, Call, Calls, Probe, Role
from feedline._adapters.probes.trial import (
    PAD_INSTEAD,
    Trial,
    attends_across,
    beyond_positions,
    id_clash,
    small_packs,
    try_batch,
)
from feedline._checks.context import Context, Part, declare, each_part, once, train_only
from feedline._checks.layout import Layout, rows_on
from feedline._checks.scan import Extremes, Sample, Targets
from feedline._checks.shapes import FORM_CODES
from feedline._core.positions import Endless
from feedline._core.stacking import stack
from feedline._core.structure import Array, field_name, leaves, map_leaves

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
        context.report_clash(part, clash)
    if trial.is_taken:
        part.trial = trial
        _note_coverage(context, part, trial)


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
        "Batch once: hand the batches on as they are.",
        feedline="Batch once: remove the last batch step.",
        tf="Batch once: remove the last batch(). Keras's loaders give batches already.",
        torch="Batch once: give the DataLoader batch_size=None, if its dataset gives batches.",
    )
    # Labelled sequences have the same shapes, and a model would take those.
    if len(steps) < 2 and trial.is_taken:
        hint = f"\n  Or is it batched twice? {fix}" if part.has_own_source else ""
        return replace(clash, fix=clash.fix + hint)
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


@declare(each_part, finds=["packed-attention"], silenced_by=["packed-attention"])
def check_attention(context: Context, part: Part) -> None:
    probe, report = context.probe, context.report
    if probe is None or part.trial is None or (packs := small_packs(part.trial.batch)) is None:
        return
    try:
        verdict = attends_across(probe.forward, packs)
    except Exception:  # It may take rows of one length only.
        verdict = None
    subject = f"the examples in a pack of {part.name}"
    if verdict is None:
        report.not_checked.append(f"Whether the model keeps {subject} apart.")
    elif not verdict:
        report.sampled.append(f"The model keeps {subject} apart.")
    else:
        # Without position_ids, the user may mean documents to see each other, as in pretraining.
        is_meant_apart = "position_ids" in packs
        fix = "For a model of transformers, add as_causal_lm() after batch. In your own, mask "
        fix += "attention by segment_ids."
        if is_meant_apart:
            has_both = "use_cache" in packs and "attention_mask" not in packs
            by_hand = "Pass use_cache=False and no attention_mask, as as_causal_lm() does."
            fix = PAD_INSTEAD if has_both else by_hand
        report.add(
            "packed-attention",
            is_meant_apart,
            f"The model lets {subject} attend to each other: changing the tokens of one changes "
            "its outputs for the next.",
            fix,
        )


@declare(each_part, finds=["ignored-mask"], silences_later_parts=["ignored-mask"])
def check_mask(context: Context, part: Part) -> None:
    probe, trial = context.probe, part.trial
    if probe is not None and trial is not None and (key := ignored_mask(probe.model, trial.batch)):
        problem = (
            "is no argument of the model, so model(**batch) ignores it and attends to padding."
        )
        fix = "Rename it to 'attention_mask' in a map, or keep the tokeniser's own attention_mask."
        context.warn_of_field("ignored-mask", part, (key,), problem, fix)


@declare(train_only, finds=["single-row-batch"], needs_rows=True)
def check_single_row(context: Context, train: Part) -> None:
    probe, trial = context.probe, train.trial
    if probe is None or trial is None or not train.is_batched or not rows_in(trial.batch):
        return
    is_always = train.scan.rows_per_step == 1
    # Keras gets through a last batch of one row, where PyTorch raises an error.
    fails = probe.framework == "torch"
    if not (is_always or (fails and _ends_with_one_row(train))):
        return
    alone = try_batch(probe, first_rows(trial.batch, 1), quick=True)
    unfit = [
        clash for clash in alone.clashes if clash.code == "shape-mismatch" and clash.is_certain
    ]
    message = f"{'Each' if is_always else 'The last'} batch of {train.name} has one row, and "
    if (norm := next(filter(_has_one_value_each, alone.calls.made), None)) is not None:
        outcome = "fail on it in training" if fails else "give the same output for every row"
        message += f"BatchNorm needs more: {norm.name} will {outcome}."
    elif unfit and not trial.clashes:
        message += "the step fails on that, as after a squeeze() that names no axis.\n"
        message += f"  {unfit[0].message('that batch')}"
    else:
        return
    fix = train.cure(
        "Leave out the last batch.",
        feedline="Drop it: batch(size, drop_remainder=True).",
        tf="Drop it: batch(size, drop_remainder=True).",
        torch="Drop it: DataLoader(..., drop_last=True).",
    )
    fix = "Use larger batches, or a layer normalisation." if is_always else fix
    context.report_clash(train, Clash("single-row-batch", True, None, message, fix))


def _has_one_value_each(call: Call) -> bool:
    if call.role is not Role.BATCH_NORM or call.is_frozen or call.channel_axis is None:
        return False
    return prod(call.shape) == call.shape[call.channel_axis]


def _ends_with_one_row(part: Part) -> bool:
    """From the plan if that tells, and else from the count of what was read."""
    node = part.plan
    while len(node.inputs) == 1 and node.row_mapping.counted is None:
        size, rows = node.row_mapping.batch_size, node.inputs[0].length
        if size and isinstance(rows, (int, Endless)):
            return isinstance(rows, int) and rows % size == 1 and node.length == rows // size + 1
        node = node.inputs[0]
    scan, count = part.scan, part.length
    if not scan.is_whole or count is None or scan.layout is Layout.OTHER:
        return False
    return scan.rows == (count - 1) * scan.rows_per_step + 1


@declare(train_only, finds=["swapped-axes"], needs_rows=True, silenced_by=["shape-mismatch"])
def check_axes(context: Context, train: Part) -> None:
    probe, trial = context.probe, train.trial
    if probe is None or trial is None:
        return
    path, found = input_fields(trial.batch)[0][0], _channels_as_height(probe, trial)
    may_be_time_first = train.may_hold_batches and rows_on(1, train.scan.first)
    if not (found or may_be_time_first) and train.scan.layout is Layout.ROWS_FIRST:
        found = _rows_as_steps(probe, trial)
    if found:
        context.warn_of_field("swapped-axes", train, path, *found)


def _channels_as_height(probe: Probe, trial: Trial) -> tuple[str, str] | None:
    first, shape = next(iter(trial.calls.made), None), np.shape(input_fields(trial.batch)[0][1])
    if first is None or first.role is not Role.WEIGHTS or first.shape != shape or len(shape) != 4:
        return None
    if first.channel_axis is None:
        return None
    is_last = first.channel_axis == -1
    height, width, colours = (*shape[2:], shape[1]) if is_last else shape[1:]
    if colours not in (1, 3) or height != width or height < 16:
        return None
    problem = (
        f"has {shape[1:]} in a row, which looks like an image with its channels "
        f"{'first' if is_last else 'last'}. {first.name} takes it to have {height} channels."
    )
    method, order = (
        probe.cure("transpose", torch="permute"),
        (0, 2, 3, 1) if is_last else (0, 3, 1, 2),
    )
    return problem, f"Move the axes with x.{method}{order}, and give the model {colours} channels."


def _rows_as_steps(probe: Probe, trial: Trial) -> tuple[str, str] | None:
    """PyTorch's sequence layers take time first, unless they are told otherwise."""
    rows = rows_in(trial.batch)
    if not rows or rows < 3 or not any(call.is_time_first for call in trial.calls.made):
        return None
    # Two sizes of batch show which axis counts the rows, even if there are as many steps.
    calls = Calls()
    with suppress(Exception, BeyondEmbedding):
        probe.forward(first_rows(trial.batch, 2), calls)
    for full, short in zip(trial.calls.made, calls.made, strict=False):
        counts_rows = full.is_time_first and (full.shape[0], short.shape[0]) == (rows, 2)
        if counts_rows and full.shape[1] == short.shape[1] > 1:
            problem = (
                f"reaches {full.name} as {full.shape}, which takes axis 0 for time. It runs "
                f"across the {rows} rows of a batch, and not along each sequence."
            )
            return problem, "Give that layer batch_first=True, or swap the first two axes."
    return None
