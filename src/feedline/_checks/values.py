"""Checks on the values of rows: `non-finite`, and the labels of one part against another's."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._adapters.probes.fields import ValueRange, target_fields, targets_path
from feedline._adapters.probes.probe import CLASS_LOSSES, LossKind
from feedline._checks.context import Context, Part, declare, each_part, train_with_each
from feedline._checks.guarded import OutOfTime
from feedline._checks.scan import Accumulator, Rows
from feedline._core.cached import cached_property
from feedline._core.node import walk
from feedline._core.ragged import Ragged
from feedline._core.structure import Array, Path, field_name, fields
from feedline._ops.combining.meanings import SAME_NAMES, label_conflict
from feedline._ops.encoding.supervised import Supervised
from feedline._ops.row_values import codes_of

_EXPECTED_ROWS = 5
_STRATIFY = (
    "Split at random and by class: split(validation=0.2, stratify=labels)",
    "Shuffle the rows before they are split, or split by class, as train_test_split(x, y, "
    "stratify=y) does. Keras's validation_split takes the last rows, unshuffled.",
)
# Windows cannot be split at random.
_MOVE_BORDER = "Move the border in time, or hold out whole series with split(groups=...)."


@dataclass
class _BadValues:
    """The first value of a field that is not finite, and how many rows have one."""

    value: Any
    where: str
    rows: int = 0


class NonFinite(Accumulator):
    """The fields that hold a NaN or an infinity."""

    def __init__(self) -> None:
        self.found: dict[Path, _BadValues] = {}

    def add(self, rows: Rows) -> None:
        for path, values in fields(rows.columns):
            levels = []
            while isinstance(values, Ragged):
                levels.append(values.offsets)
                values = values.values
            if values.dtype.kind not in "fc" or np.isfinite(values).all():
                continue
            bad = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))
            value = values[bad[0]][~np.isfinite(values[bad[0]])].flat[0]
            for offsets in reversed(levels):
                bad = np.unique(np.searchsorted(offsets, bad, "right") - 1)
            if path not in self.found:
                self.found[path] = _BadValues(value, rows.locate(int(bad[0])))
            self.found[path].rows += len(bad)


@declare(each_part, finds=["non-finite"], reads=[NonFinite])
def check_finite(context: Context, part: Part) -> None:
    report, scan, targets = context.report, part.scan, targets_path(part.scan.spec)
    fill = part.cure("with fl.Encoder", "with the mean of their column")
    for path, found in list(scan[NonFinite].found.items())[:3]:
        is_target = path[:1] == targets
        if is_target and context.probe is not None and context.probe.may_mask_targets:
            continue
        report.add(
            "non-finite",
            True,
            f"In {part.name}, {field_name(path)} is not finite in {found.rows:,} of "
            f"{scan.rows:,} rows{'' if scan.is_whole else ' that were read'}. The first is "
            f"{found.value}, from {found.where}.",
            part.cure("Drop those rows with subset or filter", "Drop those rows")
            + ("." if is_target else f", or fill the gaps {fill}."),
        )
    if not scan[NonFinite].found:
        report.cover(scan.is_whole, f"non-finite: none in {scan.rows:,} rows of {part.name}.")


class Targets(Accumulator):
    """The range of each target, and each row's label where it has one value or is one-hot."""

    def __init__(self) -> None:
        self.ranges: dict[Path, ValueRange] = {}
        self._labels: dict[Path, list[Array]] = {}
        self._rows = 0

    def add(self, rows: Rows) -> None:
        for path, column in target_fields(rows.columns):
            if not isinstance(column, np.ndarray) or column.size == 0:
                continue
            is_numeric = column.dtype.kind in "biuf"
            if is_numeric:
                self.ranges.setdefault(path, ValueRange()).add(column)
            if column.size == len(column):
                self._labels.setdefault(path, []).append(column.reshape(-1).copy())
            elif is_numeric and column.ndim == 2 and _is_one_hot(column):
                self._labels.setdefault(path, []).append(column.argmax(axis=1))
        self._rows += rows.count

    def labels(self, path: Path) -> Array | None:
        """None unless every row that was read gave one."""
        runs = self._labels.get(path, [])
        return np.concatenate(runs) if runs and sum(map(len, runs)) == self._rows else None

    @cached_property
    def classes(self) -> dict[Path, Array]:
        """The labels that look like classes: whole numbers or text, each many times."""
        found = {}
        for path in self._labels:
            labels, seen = self.labels(path), self.ranges.get(path)
            if labels is None or (seen is not None and seen.fraction is not None):
                continue
            if len(set(labels[:100_000].tolist())) <= max(2, min(len(labels), 100_000) // 5):
                found[path] = labels[labels == labels] if labels.dtype.kind == "f" else labels
        return found


def _is_one_hot(column: Array) -> bool:
    return bool(
        column[0].sum() == 1
        and ((column == 0) | (column == 1)).all()
        and (column.sum(axis=1) == 1).all()
    )


@declare(train_with_each, finds=["missing-class", "shape-mismatch"], needs_rows=True)
def check_meanings(context: Context, train: Part, held: Part) -> None:
    """Parts that are alike in form, but whose columns or labels stand for different things."""
    if conflict := label_conflict([train.plan, held.plan]):
        # A function may number them anew.
        is_certain = not any(step.calls_user_code for step in train.steps + held.steps)
        message = f"The labels of train and {held.name} mean different things: {conflict}."
        context.report.add("missing-class", is_certain, message, SAME_NAMES)
    with suppress(OutOfTime):  # The keys may come from a spec that is observed.
        for ours, theirs in zip(_supervising(train), _supervising(held), strict=False):
            wanted, found = ours.feature_keys, theirs.feature_keys
            if wanted != found and set(wanted) == set(found):
                at = next(i for i, key in enumerate(wanted) if key != found[i])
                context.report.add(
                    "shape-mismatch",
                    True,
                    f"The features of {held.name} are in another order: {theirs.label} puts "
                    f"{found[at]!r} where train has {wanted[at]!r}.",
                    "Give both parts the same features=, or encode both with one encoder.",
                )


def _supervising(part: Part) -> list[Supervised]:
    return [step for step in walk(part.readable()) if isinstance(step, Supervised)]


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
                report.add(
                    "missing-class",
                    False,
                    f"{lacks.name} has no row of {_listed(names[missing].tolist())} in "
                    f"{field_name(path)}, of which {has.name} has {counts[missing].sum():,}.",
                    _MOVE_BORDER if train.plan.series.footprints else held.cure(*_STRATIFY),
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
