"""Tries a batch on the model, and its output on the loss. Both are run, and nothing is assumed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._adapters.probes.probe import Head, LossKind, Probe
from feedline._checks.context import Context, Part, declare, each_part, once
from feedline._checks.findings import ReportBuilder, plain_text, quoted
from feedline._checks.scan import Sample, input_fields, inputs_and_targets, targets_path
from feedline._checks.shapes import FORM_CODES, difference, maker_of
from feedline._checks.values import Targets
from feedline._core.spec import describe
from feedline._core.stacking import stack
from feedline._core.structure import Array, Path, field_name, map_leaves
from feedline._core.values import UnfitValue, own

_SHAPE_WORDS = re.compile(r"shape|size|dimension|\bdims?\b|axis|rank|broadcast|channels", re.I)
_DTYPE_WORDS = re.compile(r"dtype|scalar type|\b(Long|Double|Byte)\b|\bdouble\b|weight type")
_ROWS = 5


@declare(once)
def note_missing_model(context: Context) -> None:
    if context.probe is None:
        context.report.not_checked.append("The model and the loss: no model= was given.")


@declare(
    each_part,
    finds=FORM_CODES,
    reads=[Sample, Targets],
    silenced_by=["shape-mismatch"],
    silences_later_parts=FORM_CODES,
)
def check_model(context: Context, part: Part) -> None:
    """Where it is unclear what a batch is, one reading that works is enough."""
    probe, report = context.probe, context.report
    if probe is None or part.scan.first is None:
        return
    if probe.unusable is not None:
        return report.not_checked.append(f"The model and the loss: {probe.unusable}.")
    trials = []
    for batch in _batches(part, probe):
        trial = ReportBuilder()
        is_taken = _try_batch(part, batch, probe, trial)
        if not trial.findings:
            return report.extend(trial)
        trials.append((is_taken, trial))
        if is_taken and not (part.may_hold_batches or part.has_own_batches):
            break
    report.extend(next((trial for is_taken, trial in trials if is_taken), trials[0][1]))


def _try_batch(part: Part, batch: Any, probe: Probe, report: ReportBuilder) -> bool:
    """Returns whether the model takes its inputs."""
    if not _inputs_fit(part, batch, probe, report):
        return False
    try:
        outputs = probe.forward(inputs_and_targets(own(batch))[0])
    except Exception as error:
        _report_failure(part, batch, probe, error, report)
        return False
    report.sampled.append(f"The model takes a batch of {part.name}.")
    _check_targets(part, batch, outputs, probe, report)
    return True


def _batches(part: Part, probe: Probe) -> list[Any]:
    """Without a `batch` step, elements are rows, or batches that the source made itself."""
    first = part.scan.first
    if part.has_own_batches:
        return [first, stack([first], frozenset(), part.name)]
    if part.is_batched:
        return [first]
    stacked = map_leaves(lambda column: column[:_ROWS], max(part.scan[Sample].runs, key=_size))
    if part.is_loaded_by_others:
        return [stacked]
    if declared := probe.declared_inputs(inputs_and_targets(first)[0]):
        has_batch_axis = np.ndim(input_fields(first)[0][1]) == len(declared[0].shape) > 1
        return [first if has_batch_axis else stacked]
    return [first, stacked] if part.may_hold_batches else [stacked, first]


def _size(rows: Any) -> int:
    return len(input_fields(rows)[0][1])


def _inputs_fit(part: Part, batch: Any, probe: Probe, report: ReportBuilder) -> bool:
    named = input_fields(batch)
    declared = probe.declared_inputs(inputs_and_targets(batch)[0])
    for position, (path, value) in enumerate(named):
        try:
            probe.convert(value)
        except UnfitValue as error:
            _report(part, path, "dtype-mismatch", f"cannot go to the model: {error}", report)
            return False
        if len(declared) != len(named):
            continue
        wanted, shape = declared[position], np.shape(value)
        # Keras adds or removes a last axis of size 1 by itself.
        is_aligned = (*shape[1:], 1) == wanted.shape[1:] or shape[1:] == (*wanted.shape[1:], 1)
        if not is_aligned and (sizes := difference(shape[1:], wanted.shape[1:], 1)) is not None:
            shapes = f"{shape} against {wanted.shape}"
            problem = f"has {sizes[0]}, where the model takes {sizes[1]}: {shapes}"
            _report(part, path, "shape-mismatch", problem, report)
            return False
        if (damage := _damage(value, wanted.dtype)) is not None:
            problem = f"is {value.dtype}, and the model's input turns {damage} in silence"
            _report(part, path, "dtype-mismatch", problem, report)
    return True


def _damage(values: Any, dtype: np.dtype[Any]) -> str | None:
    if values.dtype.kind not in "iuf" or dtype.kind not in "iuf":
        return None
    values = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    rounds = values.dtype.kind == dtype.kind == "f"
    lost = ~np.isfinite(cast) if rounds else cast.astype(values.dtype) != values
    return f"{values[lost][0]} into the {dtype} {cast[lost][0]}" if lost.any() else None


def _report(part: Part, path: Path, code: str, problem: str, report: ReportBuilder) -> None:
    message = (
        f"In {part.name}, {field_name(path)} {problem}.\n  It comes from {maker_of(part, path)}."
    )
    report.add(code, True, message, "Change that step, or the model's input.")


def _report_failure(
    part: Part, batch: Any, probe: Probe, error: Exception, report: ReportBuilder
) -> None:
    path, code = input_fields(batch)[0][0], _code_for(error) or "model-failed"
    fix = "Compare the inputs with what the model's first layer takes."
    if code == "dtype-mismatch":
        fix += ' To convert: map(lambda x, y: (x.astype("float32"), y)).'
    if advice := probe.advice(inputs_and_targets(batch)[0], error):
        fix += f"\n  {advice}"
    message = (
        f"The model fails on the inputs of {part.name}, {describe(inputs_and_targets(batch)[0])}, "
        f"from {maker_of(part, path)}.\n  {quoted(error)}"
    )
    report.add(code, True, message, fix)


def _code_for(error: Exception) -> str | None:
    text = plain_text(error)
    if _DTYPE_WORDS.search(text) and "incompatible with the layer" not in text:
        return "dtype-mismatch"
    return "shape-mismatch" if _SHAPE_WORDS.search(text) else None


def _check_targets(
    part: Part, batch: Any, outputs: Any, probe: Probe, report: ReportBuilder
) -> None:
    inputs, targets = inputs_and_targets(batch)
    where = targets_path(batch)
    if where is None:
        report.not_checked.append(f"The loss: {part.name} has no targets to be seen.")
        return
    heads = probe.heads(outputs, targets)
    if not heads:
        report.not_checked.append("The loss: the model's outputs could not be paired with targets.")
    for head in heads:
        trial = _LossTrial(part, (*where, *head.path), head, report)
        if trial.is_sound(lambda: probe.forward(map_leaves(np.zeros_like, inputs))):
            what = "The loss takes the targets" if head.loss else "The output fits the targets"
            report.sampled.append(f"{what} of {part.name}, {field_name(trial.path)}.")


@dataclass
class _LossTrial:
    """Tests one output against its targets and its loss."""

    part: Part
    path: Path
    head: Head
    report: ReportBuilder

    def is_sound(self, outputs_for_zeros: Callable[[], Any]) -> bool:
        """Reports the first fault alone, since the later ones would be its echoes."""
        head = self.head
        if not (isinstance(head.target, np.ndarray) and isinstance(head.output, np.ndarray)):
            return not self._loss_fails()
        return not (
            self._is_degenerate(outputs_for_zeros)
            or self._labels_are_outside()
            or self._loss_fails()
            or self._is_spread()
            or self._shapes_differ()
        )

    def _report(self, code: str, is_certain: bool, problem: str, fix: str) -> bool:
        message = f"In {self.part.name}, {field_name(self.path)} {problem}"
        message += f"\n  It comes from {maker_of(self.part, self.path)}."
        self.report.add(code, is_certain, message, fix)
        return True

    def _try(self, output: Array, target: Array) -> Array | None:
        try:
            return None if self.head.loss is None else self.head.loss(output, target)
        except Exception:
            return None

    def _random_like(self, array: Array, seed: int) -> Array:
        return np.random.default_rng(seed).uniform(0.1, 0.9, array.shape).astype(array.dtype)

    @property
    def _classes(self) -> int | None:
        """How many there are, if the targets have the shape of class numbers."""
        output, target = self.head.output, self.head.target
        if output.ndim < 2:
            return None
        axis = self.head.class_axis % output.ndim
        rest = output.shape[:axis] + output.shape[axis + 1 :]
        is_sparse = self.head.kind is LossKind.CLASSES or target.dtype.kind in "iu"
        return int(output.shape[axis]) if is_sparse and target.shape in (rest, (*rest, 1)) else None

    def _is_degenerate(self, outputs_for_zeros: Callable[[], Any]) -> bool:
        head, fix = self.head, "For two classes, use one sigmoid unit with binary cross-entropy."
        one_unit = head.output.ndim > 1 and head.output.shape[head.class_axis] == 1
        message = None
        if one_unit and head.kind in (LossKind.CLASSES, LossKind.DISTRIBUTION):
            message = f"{head.name} over one unit is always 0, so nothing can be learnt."
        elif one_unit and _all_ones(head.output) and _all_ones(outputs_for_zeros()):
            message = "The model's one output is always 1, as a softmax over one unit is."
        elif head.kind is LossKind.OTHER and head.output.dtype.kind == "f":
            target = head.target if head.target.any() else np.ones_like(head.target)
            if one_unit and self._classes and target.ndim == 1:
                target = np.zeros_like(target)  # The only class number that one unit has.
            values = [self._try(self._random_like(head.output, n) * n, target) for n in (1, 2, 3)]
            found = [value for value in values if value is not None]
            if len(found) == len(values) and np.allclose(found, found[0], 0, 1e-6):
                message = (
                    f"{head.name} is the same whatever the model gives, so nothing can be learnt."
                )
                fix = fix if one_unit else "Check the loss on two different outputs."
        if message is not None:
            message += f" The output is {head.output.shape}."
            self.report.add("degenerate-loss", True, message, fix)
        return message is not None

    def _labels_are_outside(self) -> bool:
        head, seen = self.head, self.part.scan[Targets].ranges.get(self.path)
        if seen is None:
            return False
        if head.kind is LossKind.BINARY and not 0 <= seen.least <= seen.greatest <= 1:
            problem = (
                f"runs from {seen.least:g} to {seen.greatest:g}, and {head.name} takes 0 to 1."
            )
            return self._report("label-range", True, problem, "Map the two classes to 0 and 1.")
        classes = self._classes
        if classes is None or not (head.kind is LossKind.CLASSES or self._indexes(classes)):
            return False
        if seen.fraction is not None:
            problem = f"holds {seen.fraction:g}, and {head.name} takes whole class numbers."
            fix = "Were the labels scaled with the inputs? For a quantity, use a regression loss."
            return self._report("label-range", True, problem, fix)
        outside = [seen.greatest] if seen.greatest >= classes else []
        outside += [
            value
            for value in sorted(seen.negatives)
            if head.kind is LossKind.CLASSES or self._wraps(value, classes)
        ]
        if outside := [value for value in outside if value != head.ignored]:
            fix = f"Number the classes from 0, or give the model {int(seen.greatest) + 1} outputs."
            if outside[0] < 0:
                fix = "Drop those rows, or have the loss ignore that label."
            known = f"the model's {classes} classes are 0 to {classes - 1}"
            problem = f"holds the label {outside[0]:g}, and {known}."
            return self._report("label-range", head.kind is not LossKind.OTHER, problem, fix)
        return False

    def _indexes(self, classes: int) -> bool:
        """Whether an unknown loss, or none, takes the targets for class numbers."""
        head = self.head
        if classes < 2 or head.kind not in (LossKind.OTHER, LossKind.NONE):
            return False
        if head.loss is None:
            return bool(head.target.shape != head.output.shape)
        # Swapping two classes in the output and in the labels alike then changes nothing.
        output, zeros = self._random_like(head.output, 0), np.zeros_like(head.target)
        swapped = np.take(output, [1, 0, *range(2, classes)], head.class_axis)
        one, two, other = (
            self._try(output, zeros),
            self._try(swapped, zeros + 1),
            self._try(swapped, zeros),
        )
        return _agree(one, two) and not _agree(one, other)

    def _wraps(self, label: float, classes: int) -> bool:
        """Whether the loss counts a negative label from the end, rather than masking it."""
        output, zeros = self._random_like(self.head.output, 0), np.zeros_like(self.head.target)
        return label >= -classes and _agree(
            *(self._try(output, zeros + int(n)) for n in (label, label + classes))
        )

    def _loss_fails(self) -> bool:
        head = self.head
        try:
            if head.loss is not None:
                head.loss(head.output, head.target)
        except Exception as error:
            is_text = isinstance(head.target, np.ndarray) and head.target.dtype == object
            code = (
                "dtype-mismatch" if is_text or isinstance(error, UnfitValue) else _code_for(error)
            )
            if code != "dtype-mismatch" and self._shapes_differ(cause=f"\n  {quoted(error)}"):
                return True
            problem = f"makes {head.name} fail.\n  {quoted(error)}"
            return self._report(
                code or "model-failed", True, problem, "Give the loss what it asks for."
            )
        return False

    def _is_spread(self) -> bool:
        head, (output, target) = self.head, (self.head.output, self.head.target)
        if head.loss is None or output.shape == target.shape or output.dtype.kind != "f":
            return False
        try:
            spread = np.broadcast_shapes(output.shape, target.shape)
        except ValueError:
            return False
        output = self._random_like(output, 0)
        target = (
            self._random_like(target, 1)
            if target.dtype.kind == "f"
            else np.arange(target.size).reshape(target.shape).astype(target.dtype) % 2
        )
        found = self._try(output, target)
        if output.size == target.size:
            paired = self._try(output, target.reshape(output.shape))
            wrong = paired is not None and found is not None and not _agree(found, paired)
        else:
            # A custom loss may spread on purpose, as one over several quantiles does.
            wrong = head.kind in (LossKind.ELEMENTWISE, LossKind.BINARY, LossKind.DISTRIBUTION)
        return wrong and self._report(
            "silent-broadcast",
            True,
            f"is {target.shape} and the output is {output.shape}. {head.name} accepts that, but "
            f"spreads them to {spread} and compares values that do not belong together.",
            "Give both one shape, as with y[:, None]."
            if output.size == target.size
            else "Give the model one output for each target, or use a loss for class numbers.",
        )

    def _shapes_differ(self, cause: str = "") -> bool:
        """Without `cause` the loss has accepted them, or there is none to ask."""
        head = self.head
        output, target = np.shape(head.output), np.shape(head.target)
        if not isinstance(head.output, np.ndarray) or not isinstance(head.target, np.ndarray):
            return False
        if not cause and (
            head.loss is not None
            or self._classes
            or (*target, 1) == output
            or (*output, 1) == target
        ):
            return False
        if head.kind is LossKind.CLASSES and (len(target) < len(output) or target == output):
            axis = head.class_axis % len(output)
            output = output[:axis] + output[axis + 1 :]
        if (sizes := difference(target, output)) is None:
            return False
        fix = "Make the model and that step agree. Cropping or padding would only hide the cause."
        if (head.kind is LossKind.CLASSES and target == head.output.shape) or (
            head.kind is LossKind.DISTRIBUTION and len(target) < len(output)
        ):
            fix = "Use sparse cross-entropy for class numbers, and the plain one for one-hot rows."
        if head.loss is None:
            fix += " If your loss takes these shapes, pass it as loss=."
        shapes = f"{target} against {head.output.shape}"
        problem = f"has {sizes[0]}, where the model's output has {sizes[1]}: {shapes}.{cause}"
        is_certain = bool(cause) or (len(target) == len(output) and target[:-1] != output[:-1])
        return self._report("shape-mismatch", is_certain, problem, fix)


def _agree(one: Array | None, other: Array | None) -> bool:
    return (
        one is not None and other is not None and bool(np.isclose(one.mean(), other.mean(), 1e-4))
    )


def _all_ones(outputs: Any) -> bool:
    return isinstance(outputs, np.ndarray) and bool(np.allclose(outputs, 1, 0, 1e-6))
