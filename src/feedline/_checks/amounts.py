"""How many elements an epoch has, whether it ends, and which rows it reaches how often."""

from math import e, exp

import numpy as np

from feedline._checks.context import (
    UNTIL_SOUND,
    Context,
    Part,
    declare,
    each_held_out,
    each_part,
    train_only,
)
from feedline._checks.findings import share
from feedline._checks.leaks import split_first
from feedline._checks.plans import is_generator
from feedline._checks.reading import distribute_steps
from feedline._checks.scan import RowHashes, content_fields
from feedline._core.emptiness import emptied_by, rows_before_batching, why_empty
from feedline._core.node import Node, unit_of, walk
from feedline._core.positions import Endless, length_text
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Purpose

_MUCH = 0.5
_ALL_OF_IT = "Leave out steps_per_epoch, and an epoch is all of the data."
_FEW, _FEW_MISSED = 0.1, 0.02
_LEAST_REPEATS = 200


def report_empty_parts(context: Context) -> bool:
    """Returns whether there are any, by their length or by what was read."""
    empty = [part for part in context.parts if part.length == 0 or part.scan.elements == 0]
    for part in empty:
        cause, fix = why_empty(part.plan, part.name)
        is_cut = emptied_by(part.plan).row_mapping.counted is not None
        general = split_first(part) if is_cut else "Look at what goes into that step."
        names_feedline = is_cut or "explain" in fix
        context.report.add(
            "empty-dataset",
            True,
            cause,
            part.cure(general, feedline=fix) if names_feedline else fix,
        )
    if empty:
        context.report.not_checked.append("Everything else, until no part is empty.")
    return bool(empty)


def _takes(part: Part) -> list[Node]:
    return [step for step in part.steps if step.row_mapping.keeps == "first"]


@declare(each_part, finds=["empty-dataset"])
def check_counts(context: Context, part: Part) -> None:
    """A `take` on batches whose count only makes sense in rows."""
    for step in _takes(part) if len(context.parts) > 1 else ():
        count, rows = step.inputs[0].length, rows_before_batching(step)
        counted = step.row_mapping.counted
        if not (step.batch_depth and isinstance(count, int) and rows and counted):
            continue
        if 2 * count < counted < rows:
            context.report.warn(
                "empty-dataset",
                f"{step.label} in {part.name} takes batches, and there are only {count:,}, so it "
                f"leaves none for another part.\n  {counted:,} is "
                f"{share(counted, rows)} of the {rows:,} rows, so it was probably meant "
                "in rows.",
                split_first(part, f"{counted / rows:.2g}"),
            )


@declare(each_part, finds=["endless-epoch"])
def check_ends(context: Context, part: Part) -> None:
    length = part.plan.length
    steps, argument = _steps_of(context, part)
    if not isinstance(length, Endless) or steps is not None:
        return
    fix = "Leave out repeat(), so that each row is evaluated once."
    if part.is_train:
        fix = "Leave out repeat(): each iteration is an epoch already. Or give steps_per_epoch."
    if part.library == "plain":
        fix = f"Give {argument}: the number of rows divided by the batch size."
    message = f"An epoch of {part.name} never ends: {length.step} makes it endless."
    context.report.add("endless-epoch", True, message, fix)


@declare(train_only, finds=["runs-out-of-data"])
def check_steps(context: Context, train: Part) -> None:
    report, epochs, steps = context.report, context.epochs, context.steps_per_epoch
    is_endless = isinstance(train.plan.length, Endless)
    if steps is None or is_endless or train.is_loaded_by_others or train.is_one_shot:
        return
    if (count := train.length) is None:
        return report.not_checked.append("runs-out-of-data: the length of train is unknown.")
    unit = "batches" if train.has_own_batches else unit_of(train.plan)
    has = f"train has {length_text(count, unit)}"
    repeats = [step for step in train.steps if step.row_mapping.repeats_passes]
    fix = _ALL_OF_IT + train.cure("", feedline=" Or end the plan with repeat().")
    if steps > count:
        message = f"steps_per_epoch={steps:,} asks for more than there is: {has}."
        rows = rows_before_batching(train.plan)
        if train.plan.batch_depth and steps == rows:
            message += f"\n  {steps:,} is the number of rows, and steps are batches."
        report.add("runs-out-of-data", True, message, fix)
    elif steps * (epochs or 1) > count and count != steps and (repeats or count % steps):
        why = f" after {repeats[-1].label}" if repeats else f", which {steps:,} does not divide"
        message = (
            f"{epochs:,} epochs of {steps:,} steps ask for {steps * (epochs or 1):,}, and {has}"
            f"{why}.\n  Keras cuts short the epoch in which they run out."
        )
        report.add("runs-out-of-data", bool(repeats) and count % steps > 0, message, fix)
    else:
        report.proved.append(f"runs-out-of-data: {has}, enough for {steps:,} steps an epoch.")


@declare(each_part, finds=["runs-out-of-data"])
def check_iterator(context: Context, part: Part) -> None:
    """A generator that was given to `fit` is not called anew for each epoch."""
    steps, argument = _steps_of(context, part)
    count = part.scan.elements
    if part.is_one_shot and count and count < (wanted := (context.epochs or 1) * (steps or count)):
        context.report.add(
            "runs-out-of-data",
            part.is_train,  # Validation may be asked for only once.
            f"In {part.name}, {part.plan.label} ends after {length_text(count, 'batches')} and "
            f"does not start again, and the epochs ask for {wanted:,}.",
            f"Put its loop within `while True:`, and give {argument}={count}.",
        )


def _steps_of(context: Context, part: Part) -> tuple[int | None, str]:
    """How many an epoch of this part has, and the argument that says so."""
    if part.is_train:
        return context.steps_per_epoch, "steps_per_epoch"
    return context.validation_steps, "validation_steps"


@declare(each_held_out, finds=["unused-data"], **UNTIL_SOUND)
def check_dropped(context: Context, held: Part) -> None:
    report = context.report
    for cut in distribute_steps(held.plan):
        sizes = (cut.batching.size, cut.batching.short)
        is_sure = cut.indexed and sizes[0] is not None and not cut.batching.may_be_resized
        trims = any(rows % cut.world.size for rows in sizes if rows)
        if cut.share.remainder == "drop" and cut.world.size > 1 and (trims or not is_sure):
            report.warn(
                "unused-data",
                f"{held.name} {'never evaluates' if trims else 'may not evaluate'} some rows: "
                f"{cut.label} trims each batch that does not divide.",
                "Use remainder='pad' when evaluating, and count the rows of the mask.",
            )
    for step in held.steps:
        settings = step.settings() if step.row_mapping.kind is Kind.GROUP else {}
        if not settings.get("drop_remainder"):
            continue
        rows, size = step.inputs[0].length, settings.get("batch_size")
        if isinstance(rows, int) and isinstance(size, int):
            if not rows % size:
                continue
            what = f"{rows % size:,} of its {rows:,} rows"
        elif isinstance(rows, Endless):
            continue
        else:
            what = "the rows of its last batch"
        message = f"{held.name} never evaluates {what}: {step.label} drops them."
        fix = "Keep the remainder when evaluating" + held.cure(".", torch=": drop_last=False.")
        report.warn("unused-data", message, fix)


@declare(train_only, finds=["unused-data"], **UNTIL_SOUND)
def check_reached(context: Context, train: Part) -> None:
    report, epochs, steps = context.report, context.epochs, context.steps_per_epoch
    ours, count, scan = train.trace, train.plan.length, train.scan
    is_traced = ours.is_whole and ours.is_exact and ours.count > 0
    has_read_a_pass = scan.is_whole and not train.is_one_shot
    if train.is_loaded_by_others:
        return
    if epochs and steps and scan.first is not None:
        rows = ours.count if is_traced else scan.rows * has_read_a_pass
        if isinstance(count, int) and not rows:
            rows = count * scan.rows_per_step
        seen = epochs * steps * scan.rows_per_step
        if seen < _MUCH * rows and not (isinstance(count, int) and epochs * steps >= count):
            return report.warn(
                "unused-data",
                f"Training sees at most {seen:,} of train's {rows:,} rows ({share(seen, rows)}): "
                f"{length_text(epochs, 'epochs')} of {length_text(steps, 'steps')}.",
                f"Give steps_per_epoch={-(-rows // scan.rows_per_step)}."
                if isinstance(count, Endless)
                else _ALL_OF_IT,
            )
    if not is_traced:
        return
    cuts = [step for step in _takes(train) if step.length != step.inputs[0].length]
    reshuffled = any(node.row_mapping.by_epoch for cut in cuts for node in walk(cut.inputs[0]))
    is_chosen = any(step.row_mapping.keeps in ("chosen", "matching") for step in train.steps)
    if not cuts or reshuffled or is_chosen:
        return
    total = used = 0
    for key, reached in ours.found.items():
        masks = [part.trace.found[key].mask for part in context.parts if key in part.trace.found]
        total, used = total + len(reached.mask), used + int(np.any(masks, axis=0).sum())
    if used < _MUCH * total:
        report.warn(
            "unused-data",
            f"{total - used:,} of the {total:,} rows ({share(total - used, total)}) are never "
            f"read: {cuts[-1].label} stops before them in every epoch.",
            "Remove take. For shorter epochs, shuffle before it.",
        )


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
        context.report.warn(
            "unused-data",
            f"{sampler} reaches {found.distinct:,} distinct rows of {found.rows:,} in "
            f"{found.draws:,} draws.",
            "Give the rows weights that are less far apart, such as 1 / the size of their class.",
        )


@declare(train_only, finds=["steps-in-rows"], reads=[RowHashes])
def check_steps_are_batches(context: Context, train: Part) -> None:
    """On a dataset with an end, the same mistake runs out of data."""
    steps, scan = context.steps_per_epoch, train.scan
    if not (steps and isinstance(train.plan.length, Endless) and scan.rows_per_step > 1):
        return
    has_read_a_pass = train.one_pass is not None and scan.is_whole
    rows = scan.rows if has_read_a_pass else rows_before_batching(train.plan)
    if is_generator(train.plan) and 2 * (distinct := scan[RowHashes].distinct) <= scan.rows:
        # It has come round to the same rows, perhaps without those of a last, short batch.
        rows = steps if distinct == steps - steps % scan.rows_per_step else distinct
    if steps == rows:
        context.report.warn(
            "steps-in-rows",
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
        context.report.warn(
            "unused-data",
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
        return context.report.warn(
            "mixed-epochs",
            f"{step.label} comes after {repeat.label}, so it mixes one pass with the next: "
            f"the first epoch misses {missed}, and has others twice.",
            "Shuffle before repeat.",
        )
