"""Which rows training draws, how often, and whether a test set keeps its order."""

from math import e, exp

import numpy as np

from feedline._checks.context import UNTIL_SOUND, Context, Part, declare, each_held_out, train_only
from feedline._checks.duplicates import RowHashes
from feedline._checks.plans import is_generator
from feedline._checks.scan import content_fields
from feedline._core.emptiness import rows_before_batching
from feedline._core.node import walk
from feedline._core.positions import Endless
from feedline._core.seeds import Purpose

_FEW, _FEW_MISSED = 0.1, 0.02
_LEAST_REPEATS = 200


@declare(train_only, finds=["unused-data"])
def check_sampler(context: Context, train: Part) -> None:
    if (found := train.sampling) is None or found.weights is None:
        return
    sampler = f"The {found.sampler} of {found.loader}"
    if found.weights < found.rows:
        context.report.add(
            "unused-data",
            found.weights < _FEW * found.rows,
            f"{sampler} has {found.weights:,} weights for {found.rows:,} rows, so it never reaches "
            f"a row after the first {found.weights:,}.",
            "Give it one weight for each row, not for each class: class_weights[labels].",
        )
    elif found.distinct < _FEW * min(found.draws, found.rows):
        context.report.add(
            "unused-data",
            False,
            f"{sampler} reaches {found.distinct:,} distinct rows of {found.rows:,} in "
            f"{found.draws:,} draws.",
            "Give the rows weights that are less far apart, such as 1 / the size of their class.",
        )


@declare(train_only, finds=["steps-in-rows"], needs_rows=True)
def check_steps_are_batches(context: Context, train: Part) -> None:
    """On a dataset with an end, the same mistake runs out of data."""
    steps, scan = context.steps_per_epoch, train.scan
    if not (steps and isinstance(train.plan.length, Endless) and scan.rows_per_step > 1):
        return
    has_read_a_pass = train.one_pass is not None and scan.is_whole
    if steps == (scan.rows if has_read_a_pass else rows_before_batching(train.plan)):
        context.report.add(
            "steps-in-rows",
            False,
            f"steps_per_epoch={steps:,} is the number of rows of train, and steps are batches: "
            f"each epoch goes {scan.rows_per_step:,} times through the data.",
            f"Give steps_per_epoch={-(-steps // scan.rows_per_step)}.",
        )


@declare(train_only, finds=["unused-data"], reads=[RowHashes], **UNTIL_SOUND)
def check_replacement(context: Context, train: Part) -> None:
    """A generator that picks each batch afresh gives some rows often, and others never."""
    epochs, steps, scan = context.epochs, context.steps_per_epoch, train.scan
    if not (epochs and steps and is_generator(train.plan) and train.is_batched):
        return
    # Whole numbers may well repeat without being the same row.
    if not any(spec.dtype.kind == "f" and spec.shape for _, spec in content_fields(scan.spec)):
        return
    draws = epochs * steps * scan.rows_per_step
    rows = _rows_drawn_from(scan[RowHashes].in_order()[:draws])
    if rows is not None and (missed := exp(-draws / rows)) >= _FEW:
        context.report.add(
            "unused-data",
            False,
            f"{train.plan.label} picks each batch afresh from about {float(f'{rows:.2g}'):,.0f} "
            f"rows, so {epochs * steps:,} steps repeat some and never see {missed:.0%} of them.",
            "Shuffle the row numbers once for each pass, and take each batch from that order.",
        )


def _rows_drawn_from(hashes: np.ndarray) -> float | None:
    """How many rows there are, if new ones become rarer just as with draws at random."""
    firsts, count = np.unique(hashes, return_index=True)[1], len(hashes)
    if count - len(firsts) < max(_LEAST_REPEATS, _FEW * count):
        return None
    sizes = len(firsts) * np.geomspace(1, 10, 2000)
    rows = sizes[np.argmin(abs(sizes * -np.expm1(-count / sizes) - len(firsts)))]
    for drawn in (count // 4, count // 2):
        repeats = drawn - np.count_nonzero(firsts < drawn)
        if not 0.7 < repeats / (drawn + rows * np.expm1(-drawn / rows)) < 1.3:
            return None
    return float(rows)


@declare(train_only, finds=["mixed-epochs"], **UNTIL_SOUND)
def check_passes(context: Context, train: Part) -> None:
    """Feedline's own `shuffle` keeps the passes of a `repeat` apart, and tf.data's does not."""
    # Without steps an epoch has every pass, so it misses nothing.
    if train.library != "tf" or not (context.steps_per_epoch or train.one_pass):
        return
    for step in train.steps:
        if step.purpose is not Purpose.SHUFFLE or step.batch_depth:
            continue
        repeat = step.inputs[0]
        while repeat.row_mapping.transforms_rows:
            repeat = repeat.inputs[0]
        if not repeat.row_mapping.repeats_passes:
            continue
        rows, size = repeat.inputs[0].length, step.settings()["buffer_size"]
        if train.one_pass is not None and train.scan.is_whole:
            rows = train.scan.rows
        # Of the rows in the buffer when a pass has been read, 1 / e are still there a pass later.
        missed = f"about {size / e:,.0f} rows"
        if isinstance(rows, int):
            missed = f"about {min(size, rows) / e / rows:.0%} of the {rows:,} rows"
            if size / e < _FEW_MISSED * rows or rows == 1:
                continue
        return context.report.add(
            "mixed-epochs",
            False,
            f"{step.label} comes after {repeat.label}, so it mixes one pass with the next: "
            f"the first epoch misses {missed}, and has others twice.",
            "Shuffle before repeat.",
        )


@declare(each_held_out, finds=["shuffled-test"], **UNTIL_SOUND)
def check_order(context: Context, held: Part) -> None:
    if held.name != "test":
        return
    # A shuffle before the last cut only decides which rows the part has.
    cuts = [step for step in held.steps if step.row_mapping.keeps or step.row_mapping.stride]
    earlier = {step for cut in cuts for step in walk(cut)} | set(context.train.steps)
    shuffles = [s.label for s in held.steps if s.purpose is Purpose.SHUFFLE and s not in earlier]
    if culprit := held.sampling.loader if held.sampling else next(iter(shuffles), None):
        context.report.add(
            "shuffled-test",
            False,
            f"test is shuffled by {culprit}, so its predictions do not line up with its rows.",
            held.cure(
                "Leave that shuffle out.",
                "Leave that shuffle out.",
                torch="Read it in order: shuffle=False, and a Subset in place of a sampler.",
            ),
        )
