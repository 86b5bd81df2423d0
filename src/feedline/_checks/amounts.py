"""`empty-dataset`, `endless-epoch`, `runs-out-of-data` and `unused-data`."""

import numpy as np

from feedline._checks.part import Part
from feedline._checks.reach import Reach
from feedline._checks.report import Ledger, share
from feedline._core.emptiness import SPLIT_FIRST, rows_before_batching, why_empty
from feedline._core.length import Endless, length_text
from feedline._core.node import Node, walk
from feedline._ops.distribution.distribute import Distribute
from feedline._ops.repeat import Repeat
from feedline._ops.slicing import Shard, Take
from feedline._ops.splitting.parts import Part as SplitPart
from feedline._ops.subset import Subset

_MUCH = 0.5


def report_empty(part: Part, ledger: Ledger) -> None:
    ledger.add("empty-dataset", True, *why_empty(part.plan, part.name))


def check_counts(part: Part, ledger: Ledger) -> None:
    """A `take` on batches whose count only makes sense in rows."""
    for step in part.steps(Take):
        count, rows = step.input.length, rows_before_batching(step)
        counted = step.row_mapping.counted
        if not (step.batch_depth and isinstance(count, int) and rows and counted):
            continue
        if 2 * count < counted < rows:
            ledger.add(
                "empty-dataset",
                False,
                f"{step.label} in {part.name} takes batches, and there are only {count:,}, so it "
                f"leaves none for another part.\n  {counted:,} is "
                f"{share(counted, rows)} of the {rows:,} rows, so it was probably meant "
                "in rows.",
                SPLIT_FIRST.format(f"{counted / rows:.2g}"),
            )


def check_ends(part: Part, steps_per_epoch: int | None, ledger: Ledger) -> None:
    length = part.plan.length
    if not isinstance(length, Endless) or (part.is_train and steps_per_epoch is not None):
        return
    fix = "Leave out repeat(), so that each row is evaluated once."
    if part.is_train:
        fix = "Leave out repeat(): each iteration is an epoch already. Or give steps_per_epoch."
    message = f"An epoch of {part.name} never ends: {length.step} makes it endless."
    ledger.add("endless-epoch", True, message, fix)


def _elements(part: Part) -> int | None:
    return part.plan.length if isinstance(part.plan.length, int) else part.scan.elements


def check_steps(train: Part, epochs: int | None, steps: int | None, ledger: Ledger) -> None:
    if steps is None or train.is_loaded_by_others or isinstance(train.plan.length, Endless):
        return
    count = _elements(train)
    if count is None:
        ledger.not_checked.append("runs-out-of-data: the length of train is unknown.")
        return
    has = f"train has {length_text(count, train.unit)}"
    repeats = train.steps(Repeat)
    fix = (
        "Leave out steps_per_epoch, and an epoch is all of the data. Or end the plan with repeat()."
    )
    if steps > count:
        message = f"steps_per_epoch={steps:,} asks for more than there is: {has}."
        rows = rows_before_batching(train.plan)
        if train.plan.batch_depth and steps == rows:
            message += f"\n  {steps:,} is the number of rows, and steps are batches."
        ledger.add("runs-out-of-data", True, message, fix)
    elif steps * (epochs or 1) > count and count != steps and (repeats or count % steps):
        message = (
            f"{epochs:,} epochs of {steps:,} steps ask for {steps * (epochs or 1):,}, and {has}"
        )
        message += (
            f" after {repeats[-1].label}." if repeats else f", which {steps:,} does not divide."
        )
        message += "\n  Keras cuts short the epoch in which they run out."
        ledger.add("runs-out-of-data", bool(repeats) and count % steps > 0, message, fix)
    else:
        ledger.proved.append(f"runs-out-of-data: {has}, enough for {steps:,} steps an epoch.")


def check_dropped(held: Part, ledger: Ledger) -> None:
    for step in held.steps(Distribute):
        sizes = (step.batching.size, step.batching.short)
        is_sure = step.indexed and sizes[0] is not None and not step.batching.may_be_resized
        trims = any(rows % step.world.size for rows in sizes if rows)
        if step.share.remainder == "drop" and step.world.size > 1 and (trims or not is_sure):
            ledger.add(
                "unused-data",
                False,
                f"{held.name} {'never evaluates' if trims else 'may not evaluate'} some rows: "
                f"{step.label} trims each batch that does not divide.",
                "Use remainder='pad' when evaluating, and count the rows of the mask.",
            )
    for step in held.steps(Node):
        if not getattr(step, "drop_remainder", False):
            continue
        rows, size = step.inputs[0].length, getattr(step, "size", None)
        if isinstance(rows, int) and isinstance(size, int):
            if not rows % size:
                continue
            what = f"{rows % size:,} of its {rows:,} rows"
        elif isinstance(rows, Endless):
            continue
        else:
            what = "the rows of its last batch"
        message = f"{held.name} never evaluates {what}: {step.label} drops them."
        ledger.add("unused-data", False, message, "Keep the remainder when evaluating.")


def check_reached(
    train: Part, reaches: list[Reach], epochs: int | None, steps: int | None, ledger: Ledger
) -> None:
    """`reaches` begins with train's."""
    ours, count = reaches[0], train.plan.length
    if not (ours.is_whole and ours.is_exact and ours.count) or train.is_loaded_by_others:
        return
    if epochs and steps and train.scan.first is not None:
        seen = epochs * steps * train.scan.rows_per_step
        if seen < _MUCH * ours.count and not (isinstance(count, int) and epochs * steps >= count):
            ledger.add(
                "unused-data",
                False,
                f"Training sees at most {seen:,} of train's {ours.count:,} rows "
                f"({share(seen, ours.count)}): {epochs:,} epochs of {length_text(steps, 'steps')}.",
                "Leave out steps_per_epoch, and an epoch is all of the data.",
            )
            return
    cuts = [step for step in train.steps(Take) if step.length != step.input.length]
    reshuffled = any(node.row_mapping.by_epoch for cut in cuts for node in walk(cut.input))
    if not cuts or reshuffled or train.steps((SplitPart, Shard, Subset)):
        return
    total = used = 0
    for key, reached in ours.found.items():
        masks = [reach.found[key].mask for reach in reaches if key in reach.found]
        total, used = total + len(reached.mask), used + int(np.any(masks, axis=0).sum())
    if used < _MUCH * total:
        ledger.add(
            "unused-data",
            False,
            f"{total - used:,} of the {total:,} rows ({share(total - used, total)}) are never "
            f"read: {cuts[-1].label} stops before them in every epoch.",
            "Remove take. For shorter epochs, shuffle before it.",
        )
