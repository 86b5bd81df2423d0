"""`missing-class`."""

from typing import Any

import numpy as np

from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._core.structure import Array, Path, field_name
from feedline._ops.row_values import codes_of

_EXPECTED_ROWS = 5
_STRATIFY = "Split at random and by class: split(validation=0.2, stratify=labels)"
# Windows cannot be split at random.
_MOVE_BORDER = "Move the border in time, or hold out whole series with split(groups=...)."


def class_labels(part: Part) -> dict[Path, Array]:
    """The targets that look like classes: whole numbers or text, each many times."""
    found = {}
    for path in part.scan.labels:
        labels, extremes = part.scan.labels_of(path), part.scan.extremes.get(path)
        if labels is None or (extremes is not None and extremes.fraction is not None):
            continue
        if len(set(labels[:100_000].tolist())) <= max(2, min(len(labels), 100_000) // 5):
            found[path] = labels[labels == labels] if labels.dtype.kind == "f" else labels
    return found


def _listed(values: list[Any]) -> str:
    ordered = sorted(values, key=lambda v: (type(v).__name__, v))
    shown = ", ".join(f"{v:g}" if isinstance(v, float) else repr(v) for v in ordered[:8])
    more = f" and {len(values) - 8:,} more" if len(values) > 8 else ""
    return f"{'classes' if len(values) > 1 else 'class'} {shown}{more}"


def check_classes(train: Part, held: Part, classifies: bool | None, ledger: Ledger) -> None:
    """`classifies` is None where no loss tells classes from counts."""
    for path, ours in class_labels(train).items() if classifies is not False else ():
        theirs = held.scan.labels_of(path)
        if theirs is None:
            continue
        if not (train.scan.is_whole and held.scan.is_whole):
            ledger.not_checked.append(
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
                ledger.add(
                    "missing-class",
                    False,
                    f"{lacks.name} has no row of {_listed(names[missing].tolist())} in "
                    f"{field_name(path)}, of which {has.name} has {counts[missing].sum():,}.",
                    _MOVE_BORDER if train.plan.series.footprints else _STRATIFY,
                )
                break
        else:
            ledger.proved.append(
                f"missing-class: train and {held.name} have the same classes, or nearly."
            )
