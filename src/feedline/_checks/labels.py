"""Labels from which little can be learnt: constant, missing from a part, rare or padded."""

from typing import Any

import numpy as np

from feedline._adapters.probes.fields import is_numeric, target_fields
from feedline._adapters.probes.losses import is_unweighted
from feedline._adapters.probes.probe import CLASS_LOSSES, Head, LossKind, Probe
from feedline._checks.amounts import check_sampler
from feedline._checks.context import Context, Part, declare, each_part, train_only, train_with_each
from feedline._checks.encodings import check_meanings
from feedline._checks.findings import share
from feedline._checks.scan import Sample, Targets
from feedline._core.structure import Array, field_name, fields
from feedline._ops.row_values import codes_of

_FEW_ROWS = 10
_IGNORED = -100
_RARE, _MOST_CLASSES = 0.01, 20
_EXPECTED_ROWS = 5
_STRATIFY = "Split at random and by class: split(validation=0.2, stratify=labels)"
_BY_CLASS = (
    "Shuffle the rows before they are split, or split by class, as train_test_split(x, y, "
    "stratify=y) does. Keras's validation_split takes the last rows, unshuffled."
)
# Windows cannot be split at random.
_MOVE_BORDER = "Move the border in time, or hold out whole series with split(groups=...)."


@declare(
    train_only,
    finds=["constant-labels"],
    reads=[Targets],
    silenced_by=["constant-inputs", "shape-mismatch", check_sampler],
)
def check_constant(context: Context, train: Part) -> None:
    scan, probe = train.scan, context.probe
    # The start of a stream may be sorted, and a loss of one's own may need no targets.
    if scan.rows < _FEW_ROWS or not (scan.is_whole or _has_passed_over_all(train)):
        return
    if probe is not None and (train.trial is None or probe.may_mask_targets):
        return
    for path, _ in target_fields(scan.spec):
        head, seen = train.head_of(path), scan[Targets].ranges.get(path)
        labels = scan[Targets].labels(path)
        if probe is not None and (head is None or head.loss is None):
            continue
        if labels is not None and (labels == labels[0]).all():
            value = labels[:1].tolist()[0]
        elif seen and head and head.kind in CLASS_LOSSES and seen.least == seen.greatest:
            value = seen.least
        else:
            continue
        shown = f"{value:g}" if isinstance(value, float) else repr(value)
        problem = (
            f"is constant: the label is {shown} in all {scan.rows_read}, so nothing can be learnt."
        )
        fix = (
            "Check how the labels are made: a cast to integers, an argmax over one column, a "
            "comparison that never holds, or a cut of sorted rows."
        )
        return context.warn_of_field("constant-labels", train, path, problem, fix)


@declare(train_only, finds=["constant-labels"], reads=[Sample], silenced_by=[check_constant])
def check_ignored(context: Context, train: Part) -> None:
    """Labels for each token, of which none counts in a whole batch."""
    for path, spec in target_fields(train.scan.spec):
        runs = [dict(fields(run))[path] for run in train.scan[Sample].runs]
        if not (spec.shape and spec.dtype.kind == "i" and all(map(is_numeric, runs))):
            continue
        blank = np.concatenate([(run == _IGNORED).reshape(len(run), -1).all(1) for run in runs])
        size = min(train.scan.rows_per_step, len(blank)) if train.is_batched else len(blank)
        batches = blank[: len(blank) // size * size].reshape(-1, size).all(axis=1)
        if batches.any():
            problem = (
                f"is {_IGNORED} throughout in {blank.sum():,} of {len(blank):,} rows, and in whole "
                "batches of them. Those have nothing to learn from, and their mean loss is NaN."
            )
            fix = "Allow longer rows, if truncating cuts off the labels. Or drop those examples."
            return context.warn_of_field("constant-labels", train, path, problem, fix)


def _has_passed_over_all(part: Part) -> bool:
    """An indexed plan is read from all over."""
    return part.plan.indexed and part.scan.rows >= 1000


@declare(
    train_with_each,
    finds=["missing-class"],
    reads=[Targets],
    silenced_by=[check_meanings, "label-range"],
)
def check_classes(context: Context, train: Part, held: Part) -> None:
    report = context.report
    # None where no loss tells classes from counts.
    kinds = {head.kind for head in train.trial.heads} if train.trial else set()
    classifies = (
        False if kinds == {LossKind.ELEMENTWISE} else not kinds.isdisjoint(CLASS_LOSSES) or None
    )
    for path, ours in train.scan[Targets].classes.items() if classifies is not False else ():
        theirs = held.scan[Targets].labels(path)
        if theirs is None:
            continue
        if not (train.scan.is_whole and held.scan.is_whole):
            report.not_checked.append(
                f"missing-class: not every label of {held.name} and train was read."
            )
            continue
        both = np.concatenate([ours, theirs[theirs == theirs]])
        codes = codes_of(both)
        names = both[np.unique(codes, return_index=True)[1]]
        fitted, tested = (
            np.bincount(c, minlength=len(names)) for c in np.split(codes, [len(ours)])
        )
        # Without a loss, a rare value that one part lacks may just be a large count.
        unlearnt = (fitted == 0) & (tested >= (1 if classifies else max(3, 0.01 * len(theirs))))
        untested = (tested == 0) & (
            fitted / len(ours) * len(theirs) >= _EXPECTED_ROWS + np.log(len(names))
        )
        for missing, has, lacks, counts in (
            (unlearnt, held, train, tested),
            (untested, train, held, fitted),
        ):
            if missing.any():
                report.warn(
                    "missing-class",
                    f"{lacks.name} has no row of {_listed(names[missing].tolist())} in "
                    f"{field_name(path)}, of which {has.name} has {counts[missing].sum():,}.",
                    _MOVE_BORDER
                    if train.plan.series.footprints
                    else held.cure(_BY_CLASS, feedline=_STRATIFY),
                )
                break
        else:
            report.proved.append(
                f"missing-class: train and {held.name} have the same classes, or nearly."
            )


def _listed(values: list[Any]) -> str:
    ordered = sorted(values, key=lambda v: (type(v).__name__, v))
    shown = ", ".join(f"{v:g}" if isinstance(v, float) else repr(v) for v in ordered[:8])
    more = f" and {len(values) - 8:,} more" if len(values) > 8 else ""
    return f"{'classes' if len(values) > 1 else 'class'} {shown}{more}"


@declare(
    train_only,
    finds=["rare-class"],
    reads=[Targets],
    silenced_by=["label-range", "constant-labels", "missing-class", "wrong-activation"],
)
def check_balance(context: Context, train: Part) -> None:
    scan, probe = train.scan, context.probe
    has_weights = isinstance(scan.spec, tuple) and len(scan.spec) > 2
    if probe is None or has_weights or context.class_weight:
        return
    for path, labels in scan[Targets].classes.items():
        head = train.head_of(path)
        if head is None or labels.dtype.kind not in "biuf":
            continue
        names, counts = np.unique(
            labels[(labels >= 0) & (labels < max(2, head.units))], return_counts=True
        )
        if not 2 <= len(names) <= _MOST_CLASSES:
            continue
        rare, common = int(names[counts.argmin()]), int(names[counts.argmax()])
        is_rare = counts.min() / counts.sum() < min(_RARE, 5 * _RARE / len(names))
        # The start of a stream tells, if the class turns up all through it.
        is_spread = all((third == rare).any() for third in np.array_split(labels, 3))
        is_rare &= scan.is_whole or _has_passed_over_all(train) or is_spread
        if is_rare and rare != head.ignored and is_unweighted(head, rare, common):
            problem = (
                f"has class {rare} in only {counts.min():,} of {counts.sum():,} rows "
                f"({counts.min() / counts.sum():.2%}), and {head.name} has no weights. A model "
                "that never predicts this rare class will look good."
            )
            fix = _weighting(probe, head, names.astype(int), counts)
            return context.warn_of_field("rare-class", train, path, problem, fix)


def _weighting(probe: Probe, head: Head, names: Array, counts: Array) -> str:
    weights = np.ones(max(2, head.units))
    weights[names] = counts.sum() / (len(names) * counts)
    rounded = [float(f"{weight:.3g}") for weight in weights]
    torch = f"give the loss weight=torch.tensor({rounded})"
    if head.units == 1:
        torch = f"use BCEWithLogitsLoss(pos_weight=torch.tensor({counts[0] / counts[1]:.3g}))"
        torch += ", on an output without a sigmoid" * ("logits" not in head.name.lower())
    if probe.config is not None:
        torch = f"compute the loss from the logits yourself, and {torch}"
    how = probe.cure(
        f"multiply each row's loss by that of its class, {rounded}",
        keras=f"pass class_weight={dict(enumerate(rounded))} to fit, or give each row its weight "
        "as a third field",
        torch=torch,
    )
    return f"Weight the classes: {how}. Or draw the rare rows more often."


@declare(
    each_part,
    finds=["padded-labels"],
    reads=[Sample],
    silenced_by=["label-range"],
    silences_later_parts=["padded-labels"],
)
def check_padding(context: Context, part: Part) -> None:
    """Labels for each token, which count where there is only padding."""
    if context.probe is None:
        return
    for path, _ in target_fields(part.scan.spec):
        head = part.head_of(path)
        if head is None or head.kind is not LossKind.CLASSES or head.has_weights:
            continue
        padded, total = np.zeros(0), 0
        for run in (dict(fields(run)) for run in part.scan[Sample].runs):
            if isinstance(labels := run[path], np.ndarray) and labels.ndim > 1:
                counts = labels != head.ignored
                is_pad = counts & _padding(
                    labels, run.get(("attention_mask",)), context.probe.config
                )
                # The first pad token may be there to end the text.
                padded = np.append(padded, labels[is_pad & (is_pad.sum(-1, keepdims=True) > 1)])
                total += int(counts.sum())
        if len(padded) > 0.005 * total:
            problem = (
                f"holds {padded[0]:g} where its rows are padded, so {share(len(padded), total)} "
                f"of what {head.name} learns from is padding."
            )
            fix = f"Pad the labels with {head.ignored}, which the loss ignores."
            if head.ignored is None:
                fix = "Pad the labels with -100, and give the loss ignore_class=-100."
            return context.warn_of_field("padded-labels", part, path, problem, fix)


def _padding(labels: Array, mask: Any, config: Any) -> Array:
    """By the mask, unless that belongs to an encoder's inputs; or else by a run of pad tokens."""
    if np.shape(mask) == labels.shape and not getattr(config, "is_encoder_decoder", False):
        return np.asarray(mask == 0)
    are_tokens = config is not None and labels.max() >= getattr(config, "num_labels", 0)
    is_pad = (labels == getattr(config, "pad_token_id", None)) & are_tokens
    return np.asarray(np.logical_and.accumulate(is_pad[..., ::-1], axis=-1)[..., ::-1])
