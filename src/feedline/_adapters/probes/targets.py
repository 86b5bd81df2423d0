"""Tests one output against its targets and its loss."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import isclose

import numpy as np

from feedline._adapters.probes.clash import Clash, code_for, difference, quoted
from feedline._adapters.probes.fields import ValueRange
from feedline._adapters.probes.losses import ignores
from feedline._adapters.probes.outputs import OutputRange, output_clash
from feedline._adapters.probes.probe import CLASS_LOSSES, Head, LossKind, Probe
from feedline._core.structure import Array
from feedline._core.values import UnfitValue

_MANY_VALUES = 12
_USELESS = "so nothing can be learnt"


@dataclass
class HeadTrial:
    """Each private method gives a `Clash`, or None."""

    probe: Probe
    head: Head
    seen: ValueRange | None
    """All targets that are known, if they are numbers."""
    output_range: Callable[[], OutputRange | None]

    def first_clash(self) -> Clash | None:
        """The later ones would be its echoes."""
        if not self.head.is_dense:
            return self._loss_fails()
        return (
            self._swapped()
            or self._quantity()
            or self._degenerate()
            or self._not_probabilities()
            or self._labels_outside()
            or self._activation()
            or self._loss_fails()
            or self._spread()
            or self._shapes_differ()
        )

    @property
    def _regress(self) -> str:
        loss = self.probe.cure("squared error", keras='loss="mse"', torch="MSELoss")
        fix = f"use a regression loss such as {loss}, on one output for each value, without an "
        is_transformer = self.probe.config is not None
        return "set num_labels=1 for regression." if is_transformer else f"{fix}activation."

    def _swapped(self) -> Clash | None:
        """Fixed logits against learnt probabilities are no mistake, as in a reverse divergence."""
        head, target = self.head, self.head.target
        if not head.is_swapped or (target.dtype.kind == "f" and (abs(target - 0.5) > 0.5).any()):
            return None
        problem = f"is the first argument of {head.name}, and the model's output the second."
        fix = "Swap them: PyTorch's losses take the output first, and then the targets."
        return head.clash("degenerate-loss", bool((target % 1 == 0).all()), problem, fix)

    def _quantity(self) -> Clash | None:
        """Targets with many values that no class loss could take."""
        head, seen = self.head, self.seen
        if seen is None or head.kind not in CLASS_LOSSES:
            return None
        count = len(np.unique(seen.sample))
        if head.kind is LossKind.CLASSES and head.units > 1:
            is_one_hot = head.target.shape == head.output.shape
            is_unfit = seen.fraction is not None and not is_one_hot
        else:
            is_lone = head.units == 1 and head.kind is not LossKind.BINARY
            is_unfit = is_lone or seen.least < -0.01 or seen.greatest > 1.01
        if not is_unfit or count < _MANY_VALUES:
            return None
        problem = (
            f"runs from {seen.least:.4g} to {seen.greatest:.4g} in {count:,} or more values, as a "
            f"continuous quantity does, and {head.name} is a loss for classes."
        )
        fix = f"To predict a quantity, {self._regress}"
        if head.target.size > 16 * len(head.target) and head.kind is LossKind.BINARY:
            how = "y / 255" if seen.least >= 0 else "(y - y.min()) / (y.max() - y.min())"
            fix = f"Scale such targets to between 0 and 1, as with {how}. Or {self._regress}"
        elif seen.fraction is None:
            fix += " For classes, give the model one output for each, and number them from 0."
        return head.clash("label-range", True, problem, fix)

    def _degenerate(self) -> Clash | None:
        head = self.head
        fix = "For two classes, use one sigmoid unit with binary cross-entropy."
        if self.seen is not None and self.seen.greatest > 1:
            fix += f" For more, give each an output. For a quantity, {self._regress}"
        one_unit = head.output.ndim > 1 and head.units == 1
        message = None
        if one_unit and head.kind in (LossKind.CLASSES, LossKind.DISTRIBUTION):
            message = f"{head.name} over one unit is always 0, {_USELESS}."
        elif one_unit and self._is_always_one():
            message = "The model's one output is always 1, as a softmax over one unit is."
            if head.kind is LossKind.ELEMENTWISE:
                fix = "Remove the softmax."
        elif head.kind is LossKind.OTHER and head.output.dtype.kind == "f":
            target = head.target if head.target.any() else np.ones_like(head.target)
            if one_unit and head.classes and np.isnan(head.score(head.output, target)):
                target = np.zeros_like(target)  # The only class number that one unit has.
            values = [head.score(_random_like(head.output, n) * n, target) for n in (1, 2, 3)]
            if np.allclose(values, values[0], 0, 1e-6) and not self._is_masked(target):
                message = f"{head.name} is the same whatever the model gives, {_USELESS}."
                fix = fix if one_unit else "Check the loss on two different outputs."
        if message is None:
            return None
        message += f" The output is {head.output.shape}."
        return Clash("degenerate-loss", True, None, message, fix)

    def _is_masked(self, target: Array) -> bool:
        """Whether this batch merely has no target that counts."""
        values = np.unique(target)
        return len(values) == 1 and values[0] not in (0, 1) and ignores(self.head, values[0])

    def _is_always_one(self) -> bool:
        if self.head.output.dtype.kind != "f" or not np.allclose(self.head.output, 1, 0, 1e-6):
            return False
        found = self.output_range()
        return found is not None and found.is_constant

    def _not_probabilities(self) -> Clash | None:
        head, seen = self.head, self.seen
        if seen is None or head.kind not in (LossKind.BINARY, LossKind.DISTRIBUTION):
            return None
        is_masked = len(seen.negatives) == 1 and ignores(head, seen.least)
        if (seen.least >= -1e-6 or is_masked) and seen.greatest <= 1 + 1e-6:
            return None
        if head.kind is LossKind.DISTRIBUTION and head.target.shape != head.output.shape:
            return None
        problem = f"runs from {seen.least:g} to {seen.greatest:g}, and {head.name} takes 0 to 1."
        fix = "Map the two classes to 0 and 1."
        if len(np.unique(seen.sample)) > 2:
            fix = (
                "For more than two classes, give the model one output for each, and use a "
                f"cross-entropy for class numbers. For a quantity, {self._regress}"
            )
        if head.kind is LossKind.DISTRIBUTION or seen.fraction is not None:
            fix = "Scale or clip the targets to between 0 and 1."
        # Counts of several labels make a sound multinomial loss.
        is_certain = head.kind is LossKind.BINARY or seen.least < 0
        return head.clash("label-range", is_certain, problem, fix)

    def _labels_outside(self) -> Clash | None:
        head, seen, classes = self.head, self.seen, self.head.classes
        is_known = head.kind is LossKind.CLASSES
        if seen is None or classes is None or not (is_known or self._indexes(classes)):
            return None
        if seen.fraction is not None:
            problem = f"holds {seen.fraction:g}, and {head.name} takes whole class numbers."
            fix = "Were the labels scaled with the inputs? For a quantity, use a regression loss."
            return head.clash("label-range", True, problem, fix)
        large = {seen.greatest, *np.unique(seen.sample)[-2:].tolist()}
        outside = sorted((value for value in large if value >= classes), reverse=True)
        outside += [n for n in sorted(seen.negatives) if is_known or self._wraps(n, classes)]
        if not (outside := [value for value in outside if not ignores(head, value)]):
            return None
        problem = (
            f"holds the label {outside[0]:g}, and the model's {classes} classes are 0 to "
            f"{classes - 1}."
        )
        fix = self._cure_for_label(int(outside[0]), seen)
        return head.clash("label-range", head.kind is not LossKind.OTHER, problem, fix)

    def _cure_for_label(self, label: int, seen: ValueRange) -> str:
        config = self.probe.config
        if label < 0 and config is not None:
            return "Use -100 for the labels that the model is to ignore."
        if label < 0:
            ignore = self.probe.cure("", keras="ignore_class", torch="ignore_index")
            how = f", with {ignore}={label}" if ignore else ""
            return f"Number the classes from 0. Or have the loss ignore that label{how}."
        size = f"{label + 1} outputs"
        if config is not None:
            is_token = self.head.units == getattr(config, "vocab_size", None)
            size = f"{'vocab_size' if is_token else 'num_labels'}={label + 1}"
        fix = f"Number the classes from 0, or give the model {size}."
        is_varied = len(np.unique(seen.sample)) > max(_MANY_VALUES, 2 * self.head.units)
        return f"{fix} For a quantity, {self._regress}" if is_varied else fix

    def _indexes(self, classes: int) -> bool:
        """Whether an unknown loss, or none, takes the targets for class numbers."""
        head = self.head
        if classes < 2 or head.kind not in (LossKind.OTHER, LossKind.NONE):
            return False
        if head.loss is None:
            return bool(head.target.shape != head.output.shape)
        # Swapping two classes in the output and in the labels alike then changes nothing.
        output, zeros = _random_like(head.output, 0), np.zeros_like(head.target)
        swapped = np.take(output, [1, 0, *range(2, classes)], head.class_axis)
        plain = head.score(output, zeros)
        both, output_alone = head.score(swapped, zeros + 1), head.score(swapped, zeros)
        return _agree(plain, both) and not _agree(plain, output_alone)

    def _wraps(self, label: float, classes: int) -> bool:
        """Whether the loss counts a negative label from the end, rather than masking it."""
        output, zeros = _random_like(self.head.output, 0), np.zeros_like(self.head.target)
        scores = (self.head.score(output, zeros + int(n)) for n in (label, label + classes))
        return label >= -classes and _agree(*scores)

    def _activation(self) -> Clash | None:
        if self.seen is None or self.head.loss is None or self.probe.config is not None:
            return None
        found = self.output_range()
        return None if found is None else output_clash(self.probe, self.head, found, self.seen)

    def _loss_fails(self) -> Clash | None:
        head = self.head
        try:
            if head.loss is not None:
                head.loss(head.output, head.target)
        except Exception as error:
            is_text = isinstance(head.target, np.ndarray) and head.target.dtype == object
            code = "dtype-mismatch" if is_text or isinstance(error, UnfitValue) else code_for(error)
            cause = f"\n  {quoted(error)}"
            if code != "dtype-mismatch" and (clash := self._shapes_differ(cause)):
                return clash
            fix = "Give the loss what it asks for."
            if code == "dtype-mismatch" and head.is_dense and head.kind is not LossKind.OTHER:
                wanted = "int64" if head.kind is LossKind.CLASSES else head.output.dtype
                fix = f"Convert the targets to {wanted}{', numbered from 0' * is_text}."
            return head.clash(code, True, f"makes {head.name} fail.{cause}", fix)
        return None

    def _spread(self) -> Clash | None:
        head, (output, target) = self.head, (self.head.output, self.head.target)
        if head.loss is None or output.shape == target.shape or output.dtype.kind != "f":
            return None
        if (spread := _broadcast(output.shape, target.shape)) is None:
            return None
        if output.size == target.size:
            output = _random_like(output, 0)
            equal = output if target.dtype.kind == "f" else output.round()
            given = equal.reshape(target.shape)
            score, aligned = head.score(output, given), head.score(output, equal)
            # A loss that spreads cannot tell which row a target is in. One that squeezes can.
            is_blind = _agree(score, head.score(output, np.roll(given, 1, 0)))
            is_wrong = is_blind and not np.isnan(aligned) and not _agree(score, aligned)
        else:
            # A custom loss may spread on purpose, as one over several quantiles does.
            is_wrong = head.kind in (LossKind.ELEMENTWISE, LossKind.BINARY, LossKind.DISTRIBUTION)
        if not is_wrong:
            return None
        fix = "Give both one shape, as with y[:, None]."
        if target.size < output.size:
            fix = "Give the model one output for each target, or use a loss for class numbers."
        elif target.size > output.size:
            is_series = self.probe.framework == "keras" and target.ndim == 3
            how = ", as a recurrent layer does with return_sequences=True" * is_series
            fix = f"Give the model one output for each target{how}."
        problem = (
            f"is {target.shape} and the output is {output.shape}, so {head.name} silently "
            f"spreads them to {spread} and compares values that do not belong together."
        )
        return head.clash("silent-broadcast", True, problem, fix)

    def _shapes_differ(self, cause: str = "") -> Clash | None:
        """Without `cause` the loss has accepted them, or there is none to ask."""
        head = self.head
        if not head.is_dense:
            return None
        output, target = head.output.shape, head.target.shape
        is_aligned = (*target, 1) == output or (*output, 1) == target
        if not cause and (head.loss is not None or head.classes or is_aligned):
            return None
        if head.kind is LossKind.CLASSES and (len(target) < len(output) or target == output):
            axis = head.class_axis % len(output)
            output = output[:axis] + output[axis + 1 :]
        if (sizes := difference(target, output)) is None:
            return None
        fix = self._cure_for_shapes(is_aligned)
        if head.loss is None:
            fix += " If your loss takes these shapes, pass it as loss=."
        shapes = f"{target} against {head.output.shape}"
        other = "the model's output has" if output == head.output.shape else f"{head.name} takes"
        problem = f"has {sizes[0]}, where {other} {sizes[1]}: {shapes}.{cause}"
        is_certain = bool(cause) or (len(target) == len(output) and target[:-1] != output[:-1])
        return head.clash("shape-mismatch", is_certain, problem, fix)

    def _cure_for_shapes(self, is_aligned: bool) -> str:
        head = self.head
        output, target = head.output.shape, head.target.shape
        if head.kind is LossKind.CLASSES and target == output[:-1] and head.class_axis == 1:
            return "The loss takes the classes on axis 1. Move the axes: output.movedim(-1, 1)."
        if head.classes and head.kind is LossKind.CLASSES:
            return "Drop the last axis of the labels: y[..., 0]."
        if head.kind is LossKind.CLASSES and target == output:
            keras = 'Use loss="categorical_crossentropy" for one-hot rows.'
            return self.probe.cure("Make class numbers of one-hot rows: y.argmax(1).", keras=keras)
        if head.kind is LossKind.DISTRIBUTION and head.target.size * head.units == head.output.size:
            keras = 'Use loss="sparse_categorical_crossentropy" for class numbers.'
            return self.probe.cure("Give the loss one-hot rows.", keras=keras)
        if is_aligned:
            index = "None" if len(target) < len(output) else "0"
            return f"Give both one shape, as with y[..., {index}]."
        if len(output) == 3 and output[::2] == (*target, 1)[:2]:
            how = self.probe.cure("output[:, -1]", keras="return_sequences=False")
            fix = f"Keep the last, as with {how}, or pool."
            return f"The model gives an output for each step. {fix}"
        return "Make the model and that step agree. Cropping or padding would only hide the cause."


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Keras first drops a last axis of size 1 that the other lacks."""
    short, long = sorted(shapes, key=len)
    is_dropped = len(long) == len(short) + 1 > 2 and long[-1] == 1
    for other in (long[:-1], long) if is_dropped else (long,):
        with suppress(ValueError):
            return np.broadcast_shapes(short, other)
    return None


def _random_like(array: Array, seed: int) -> Array:
    return np.random.default_rng(seed).uniform(0.1, 0.9, array.shape)


def _agree(one: float, other: float) -> bool:
    return isclose(one, other, rel_tol=1e-4, abs_tol=1e-8)
