"""The targets against the model's output and its loss. The loss is tried, not assumed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._adapters.probes.probe import Head, Kind, Probe
from feedline._checks.failures import code_for, quoted
from feedline._checks.forms import difference, maker_of
from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._checks.roles import inputs_and_targets, targets_path
from feedline._core.structure import Array, Path, field_name, map_leaves
from feedline._core.values import UnfitValue


def check_targets(part: Part, batch: Any, outputs: Any, probe: Probe, ledger: Ledger) -> None:
    inputs, targets = inputs_and_targets(batch)
    where = targets_path(batch)
    if where is None:
        ledger.not_checked.append(f"The loss: {part.name} has no targets to be seen.")
        return
    heads = probe.heads(outputs, targets)
    if not heads:
        ledger.not_checked.append("The loss: the model's outputs could not be paired with targets.")
    for head in heads:
        trial = _Trial(part, (*where, *head.path), head, ledger)
        if trial.is_sound(lambda: probe.forward(map_leaves(np.zeros_like, inputs))):
            what = "The loss takes the targets" if head.loss else "The output fits the targets"
            ledger.sampled.append(f"{what} of {part.name}, {field_name(trial.path)}.")


@dataclass
class _Trial:
    part: Part
    path: Path
    head: Head
    ledger: Ledger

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
        self.ledger.add(code, is_certain, message, fix)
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
        is_sparse = self.head.kind is Kind.CLASSES or target.dtype.kind in "iu"
        return int(output.shape[axis]) if is_sparse and target.shape in (rest, (*rest, 1)) else None

    def _is_degenerate(self, outputs_for_zeros: Callable[[], Any]) -> bool:
        head, fix = self.head, "For two classes, use one sigmoid unit with binary cross-entropy."
        one_unit = head.output.ndim > 1 and head.output.shape[head.class_axis] == 1
        message = None
        if one_unit and head.kind in (Kind.CLASSES, Kind.DISTRIBUTION):
            message = f"{head.name} over one unit is always 0, so nothing can be learnt."
        elif one_unit and _all_ones(head.output) and _all_ones(outputs_for_zeros()):
            message = "The model's one output is always 1, as a softmax over one unit is."
        elif head.kind is Kind.OTHER and head.output.dtype.kind == "f":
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
            self.ledger.add("degenerate-loss", True, message, fix)
        return message is not None

    def _labels_are_outside(self) -> bool:
        head, seen = self.head, self.part.scan.extremes.get(self.path)
        if seen is None:
            return False
        if head.kind is Kind.BINARY and not 0 <= seen.least <= seen.greatest <= 1:
            problem = (
                f"runs from {seen.least:g} to {seen.greatest:g}, and {head.name} takes 0 to 1."
            )
            return self._report("label-range", True, problem, "Map the two classes to 0 and 1.")
        classes = self._classes
        if classes is None or not (head.kind is Kind.CLASSES or self._indexes(classes)):
            return False
        if seen.fraction is not None:
            problem = f"holds {seen.fraction:g}, and {head.name} takes whole class numbers."
            fix = "Were the labels scaled with the inputs? For a quantity, use a regression loss."
            return self._report("label-range", True, problem, fix)
        outside = [seen.greatest] if seen.greatest >= classes else []
        outside += [
            value
            for value in sorted(seen.negatives)
            if head.kind is Kind.CLASSES or self._wraps(value, classes)
        ]
        if outside := [value for value in outside if value != head.ignored]:
            fix = f"Number the classes from 0, or give the model {int(seen.greatest) + 1} outputs."
            if outside[0] < 0:
                fix = "Drop those rows, or have the loss ignore that label."
            known = f"the model's {classes} classes are 0 to {classes - 1}"
            problem = f"holds the label {outside[0]:g}, and {known}."
            return self._report("label-range", head.kind is not Kind.OTHER, problem, fix)
        return False

    def _indexes(self, classes: int) -> bool:
        """Whether an unknown loss, or none, takes the targets for class numbers."""
        head = self.head
        if classes < 2 or head.kind not in (Kind.OTHER, Kind.NONE):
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
            code = "dtype-mismatch" if is_text or isinstance(error, UnfitValue) else code_for(error)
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
            wrong = head.kind in (Kind.ELEMENTWISE, Kind.BINARY, Kind.DISTRIBUTION)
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
        if head.kind is Kind.CLASSES and (len(target) < len(output) or target == output):
            axis = head.class_axis % len(output)
            output = output[:axis] + output[axis + 1 :]
        if (sizes := difference(target, output)) is None:
            return False
        fix = "Make the model and that step agree. Cropping or padding would only hide the cause."
        if (head.kind is Kind.CLASSES and target == head.output.shape) or (
            head.kind is Kind.DISTRIBUTION and len(target) < len(output)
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
