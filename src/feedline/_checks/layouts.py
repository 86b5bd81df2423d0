"""Batches that a model takes, and still cannot train on: `single-row-batch` and `swapped-axes`."""

from contextlib import suppress
from math import prod

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import (
    first_rows,
    input_fields,
    rows_in,
)
from feedline._adapters.probes.layers import BeyondEmbedding, Call, Calls, Role
from feedline._adapters.probes.probe import Probe
from feedline._adapters.probes.trial import Trial, try_batch
from feedline._checks.context import Context, Part, declare, train_only
from feedline._checks.models import report_clash
from feedline._core.positions import Endless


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
        "Drop it: batch(size, drop_remainder=True).",
        "Leave out the last batch.",
        tf="Drop it: batch(size, drop_remainder=True).",
        torch="Drop it: DataLoader(..., drop_last=True).",
    )
    fix = "Use larger batches, or a layer normalisation." if is_always else fix
    report_clash(context, train, Clash("single-row-batch", True, None, message, fix))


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
    scan = part.scan
    count = part.plan.length if isinstance(part.plan.length, int) else scan.elements
    return scan.is_whole and count is not None and scan.rows == (count - 1) * scan.rows_per_step + 1


@declare(train_only, finds=["swapped-axes"], needs_rows=True, silenced_by=["shape-mismatch"])
def check_axes(context: Context, train: Part) -> None:
    probe, trial = context.probe, train.trial
    if probe is None or trial is None:
        return
    path = input_fields(trial.batch)[0][0]
    if found := _channels_as_height(probe, trial) or _rows_as_steps(probe, trial):
        report_clash(context, train, Clash("swapped-axes", False, path, *found))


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
