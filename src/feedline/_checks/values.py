"""Rows that spoil training, or teach nothing: `non-finite`, `constant-inputs`, `target-leak`."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._adapters.probes.fields import (
    few_rows,
    input_fields,
    target_fields,
    targets_path,
    with_fields,
)
from feedline._adapters.probes.outputs import all_outputs
from feedline._adapters.probes.probe import BeyondEmbedding, Calls, Probe
from feedline._checks.context import Context, Part, declare, each_part, train_only
from feedline._checks.scan import (
    Accumulator,
    Extremes,
    RowHashes,
    Rows,
    Sample,
    is_one_hot,
    rounded_share,
)
from feedline._core.ragged import Ragged
from feedline._core.structure import Array, Path, field_name, fields

_FEW_ROWS, _FEW_BATCHES, _TRIED_ROWS = 20, 4, 2000
_FEW_CLASSES, _MOST_DUMMIES = 5, 20
_FEW_COLUMNS, _MOST_COLUMNS = 3, 4096


@dataclass
class _BadValues:
    """The first value of a field that is not finite, and how many rows have one."""

    value: Any
    where: str
    rows: int = 0
    kinds: set[str] = field(default_factory=set)
    """Which of NaN and the two infinities it holds."""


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
            self.found[path].kinds |= _kinds_in(values)


def _kinds_in(values: Array) -> set[str]:
    return set(map(str, np.unique(values[~np.isfinite(values)])))


@declare(each_part, finds=["non-finite"], reads=[NonFinite, Sample, Extremes])
def check_finite(context: Context, part: Part) -> None:
    report, scan, targets = context.report, part.scan, targets_path(part.scan.spec)
    fill = part.cure("with the mean of their column", feedline="with fl.Encoder")
    probe, left = context.probe, []
    for path, found in scan[NonFinite].found.items():
        if probe is not None and _is_dealt_with(probe, part, path, found.kinds):
            report.not_checked.append(
                f"The scale of {field_name(path)} in {part.name}: it has values that are not "
                "finite, which the model deals with."
            )
        elif not (path[:1] == targets and probe is not None and probe.may_mask_targets):
            left.append((path, found))
    for path, found in left[:3]:
        is_target = path[:1] == targets
        report.add(
            "non-finite",
            True,
            f"In {part.name}, {field_name(path)} is not finite in {found.rows:,} of "
            f"{scan.rows_read}. The first is {found.value}, from {found.where}.",
            part.cure("Drop those rows", feedline="Drop those rows with subset or filter")
            + ("." if is_target else f", or fill the gaps {fill}."),
        )
    if not scan[NonFinite].found:
        report.cover(scan.is_whole, f"non-finite: none in {scan.rows:,} rows of {part.name}.")


def _is_dealt_with(probe: Probe, part: Part, path: Path, kinds: set[str]) -> bool:
    """Whether the model uses this input, and no such value reaches its weights or its loss."""
    if probe.unusable is not None or path not in dict(input_fields(part.scan.spec)):
        return False
    with suppress(Exception, BeyondEmbedding):
        batch = few_rows(part.scan[Sample].batch(_TRIED_ROWS))
        given, calls = dict(fields(batch))[path], Calls(keeps_values=True)
        # The rows that are tried must show each kind of value, and each column that has one.
        extremes = part.scan[Extremes]
        is_finite = np.isfinite(extremes.lows[path]) & np.isfinite(extremes.highs[path])
        if _kinds_in(given) != kinds or (np.isfinite(given).all(axis=0) & ~is_finite).any():
            return False
        outputs = all_outputs(probe, batch, calls)
        met = [call.values for call in calls.made if call.values is not None]
        if np.isnan(outputs).any() or any(map(_kinds_in, met)):
            return False
        if np.isinf(outputs).any():  # Logits may be masked with it.
            heads = probe.heads(probe.forward(batch), batch)
            if not heads or not all(np.isfinite(h.score(h.output, h.target)) for h in heads):
                return False
        blank = with_fields(batch, {path: np.zeros_like(given)})
        return not np.array_equal(outputs, all_outputs(probe, blank))
    return False


@declare(
    train_only,
    finds=["constant-inputs"],
    reads=[RowHashes, Sample],
    silenced_by=["non-finite", "dtype-mismatch"],
)
def check_variety(context: Context, train: Part) -> None:
    scan, path = train.scan, input_fields(train.scan.spec)[0][0]
    distinct = scan[RowHashes].distinct
    # Repeating one row or one batch is a way to test a model.
    if scan.rows < _FEW_ROWS or any(step.row_mapping.repeats_passes for step in train.steps):
        return
    fix = "Check that each index gives its own row, and that no array is filled again and reused."
    if distinct == 1:
        problem = f"is identical in all {scan.rows_read}, so nothing can be learnt from it."
        values = scan[Sample].columns.get(path)
        if values is not None and not values.any():
            problem = f"is 0 throughout, the same in all {scan.rows_read}."
            fix = f"Was it cast to integers after scaling, or never filled? {fix}"
    elif _is_one_batch(train, distinct):
        problem = (
            f"has only {distinct:,} distinct rows in {scan.rows_read}: every batch is the same."
        )
        fix = "Check that each batch starts where the last one ended."
    else:
        return
    context.warn_of_field("constant-inputs", train, path, problem, fix)


def _is_one_batch(train: Part, distinct: int) -> bool:
    """Coarse features have few distinct rows too, but not in one order again and again."""
    size = train.scan.rows_per_step
    if not 1 < distinct <= size <= train.scan.rows // _FEW_BATCHES:
        return False
    columns = train.scan[Sample].columns
    inputs = [columns[path] for path, _ in input_fields(train.scan.spec) if path in columns]
    repeats = [len(x) > size and np.array_equal(x[size:], x[:-size]) for x in inputs]
    return bool(repeats) and all(repeats) and any(len(np.unique(x[:size])) > size for x in inputs)


@declare(train_only, finds=["target-leak"], reads=[Sample], silenced_by=["constant-inputs"])
def check_target_among_inputs(context: Context, train: Part) -> None:
    """Only for a model that takes these rows: a field after the inputs need not be a target."""
    sample = {} if train.trial is None else train.scan[Sample].columns
    sizes = {p: sample[p][0].size for p, _ in input_fields(train.scan.spec) if p in sample}
    # Outside a table of columns, a field that is the label is meant, as by a head with a margin.
    least = 1 if list(sizes.values()).count(1) >= _FEW_COLUMNS else 2
    for target_path, _ in target_fields(train.scan.spec):
        if target_path not in sample or (labels := _one_value_each(sample[target_path])) is None:
            continue
        for path in (path for path, size in sizes.items() if least <= size <= _MOST_COLUMNS):
            values = sample[path].reshape(len(sample[path]), *sample[path].shape[1:] or (1,))
            is_whole_copy = sizes[path] > 1 and np.array_equal(values, sample[target_path])
            if len(values) != len(labels) or is_whole_copy:
                continue
            table = values.reshape(len(values), -1)
            found = _copy_among(table, labels) or _dummies_among(table, labels)
            if found is not None and not _is_dropped(context, train, path, found[0]):
                place = np.unravel_index(found[0], values.shape[1:])
                where = f"column {found[0]}" if len(place) == 1 else str(list(map(int, place)))
                problem = (
                    f"gives the target away: {where} is {found[1]} {field_name(target_path)} in "
                    f"all {len(labels):,} rows that were compared."
                )
                fix = "Drop the target's column from the inputs."
                if len(place) > 1:
                    fix = "End each window before the step that it is to predict."
                return context.warn_of_field("target-leak", train, path, problem, fix)


def _is_dropped(context: Context, train: Part, path: Path, column: int) -> bool:
    """Whether the model's output varies, and not with that column."""
    assert context.probe is not None
    assert train.trial is not None
    batch = few_rows(train.trial.batch)
    given = dict(fields(batch))[path].copy()
    with suppress(Exception, BeyondEmbedding):
        table = given.reshape(len(given), -1)
        table[:, column] = np.where(table[:, column] == 0, 1, 0)
        both = batch, with_fields(batch, {path: given})
        one, other = (all_outputs(context.probe, inputs) for inputs in both)
        return bool(one.std() and np.array_equal(one, other))
    return False


def _one_value_each(target: Array) -> Array | None:
    """Larger targets may rightly be among the inputs, as an autoencoder's are."""
    if target.size == len(target):
        labels = target.reshape(-1)
    elif is_one_hot(target):
        labels = target.argmax(axis=1)
    else:
        return None
    commonest = np.unique(labels, return_counts=True)[1].max()
    is_telling = len(labels) >= _FEW_ROWS and len(labels) - commonest >= 8
    return labels.astype(np.float64) if is_telling and np.isfinite(labels).all() else None


def _copy_among(table: Array, labels: Array) -> tuple[int, str] | None:
    """The one column that is the labels, perhaps on another scale."""
    # Most columns are ruled out by a few rows.
    head = np.unique(np.append(np.arange(_FEW_ROWS), [labels.argmin(), labels.argmax()]))
    columns = np.flatnonzero(_follows(table[head], labels[head]))
    columns = columns[_follows(table[:, columns], labels)]
    equal = [column for column in columns if np.allclose(table[:, column], labels, 1e-6, 0)]
    # Where many follow them, the rows are a made-up line or pattern.
    if len(equal) == 1:
        return int(equal[0]), "equal to"
    if len(columns) == 1 and _is_scaled_from(labels, table[:, columns[0]].astype(np.float64)):
        return int(columns[0]), "a scaled copy of"
    return None


def _dummies_among(table: Array, labels: Array) -> tuple[int, str] | None:
    """The first of the columns that each stand for a class, beside other features."""
    classes = np.unique(labels)
    if not 2 < len(classes) <= min(_MOST_DUMMIES, table.shape[1] - 1):
        return None
    found = [np.flatnonzero(_follows(table, 1.0 * (labels == one))) for one in classes]
    # The first class often gets no column. A made-up pattern may have several for each.
    if len(found[0]) > 1 or any(len(columns) != 1 for columns in found[1:]):
        return None
    return int(min(np.concatenate(found))), "the first of the one-hot columns of"


def _is_scaled_from(labels: Array, column: Array) -> bool:
    """Whether the column was made from the labels. A reward may be made from a column instead."""
    if len(np.unique(labels)) <= _FEW_CLASSES:
        return True
    if column[labels.argmax()] < column[labels.argmin()]:
        return False
    is_in_units = any(np.allclose(column, labels * 10.0**n, 1e-5, 0) for n in range(-6, 7))
    is_standard = abs(column.mean()) < 1e-4 and abs(column.std() - 1) < 1 / len(column)
    spans_unit = np.allclose([column.min(), column.max()], [0, 1], 0, 1e-6)
    was_recorded = rounded_share(labels) == 1 > rounded_share(column)
    return bool(is_in_units or is_standard or spans_unit or was_recorded)


def _follows(table: Array, labels: Array) -> Array:
    table, labels = table - table.mean(axis=0, dtype=np.float64), labels - labels.mean()
    squares = np.square(table).sum(axis=0) * np.square(labels).sum()
    follows: Array = np.square(labels @ table) > (1 - 1e-9) * squares
    return follows
