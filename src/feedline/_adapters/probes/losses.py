"""Finds out what a loss wants of an output, by running it on outputs that are right and wrong."""

from dataclasses import dataclass, replace
from enum import Enum
from math import isclose, isfinite, log

import numpy as np

from feedline._adapters.probes.probe import Head, LossKind
from feedline._core.structure import Array

_MOST_VALUES = 1 << 20


class Wants(Enum):
    """What a loss takes an output to be."""

    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    TARGETS = "the targets themselves"


@dataclass
class _Labels:
    """Labels that are made up for a head."""

    head: Head
    target: Array
    hot: Array
    """Has the output's shape: 1 for the right class, and 0 for the others."""

    def score(self, right: float | Array, wrong: float | Array) -> float:
        return self.head.score(np.where(self.hot, right, wrong), self.target)

    def at_logit(self, size: float) -> float:
        return self.score(size, -size)

    def at_probability(self, right: float | Array, wants: Wants = Wants.PROBABILITIES) -> float:
        pair = np.asarray(right), (1 - np.asarray(right)) / max(1, self.head.units - 1)
        if wants is Wants.PROBABILITIES:
            return self.score(*pair)
        is_binary = self.head.units == 1 or self.head.kind is LossKind.BINARY
        return self.score(*(np.log(p / (1 - p) if is_binary else p) for p in pair))


def _small(head: Head) -> Head:
    if head.output.size <= _MOST_VALUES or head.output.shape[:1] != head.target.shape[:1]:
        return head
    return replace(head, output=head.output[:2], target=head.target[:2])


def _labels(head: Head, one: int = 0, other: int = 1) -> _Labels | None:
    """Of two classes in turn. None if the targets fit the output in neither form."""
    head = _small(head)
    output, units = head.output, head.units
    count = output.size // units
    if head.target.size not in (count, output.size):
        return None
    numbers = np.resize([one, other], count)
    if units == 1:
        return _Labels(head, numbers.reshape(head.target.shape), numbers.reshape(output.shape))
    last = np.moveaxis(output, head.class_axis, -1).shape
    hot = np.moveaxis((numbers[:, None] == np.arange(units)).reshape(last), -1, head.class_axis)
    target = numbers if head.target.size == count else hot
    return _Labels(head, target.reshape(head.target.shape), hot)


def wants_of(head: Head) -> Wants | None:
    """None for a loss that behaves like none of them."""
    if head.loss is None or head.output.dtype.kind != "f" or head.target.dtype.kind not in "biuf":
        return None
    if head.kind is LossKind.ELEMENTWISE or (head.kind is LossKind.OTHER and _is_distance(head)):
        return Wants.TARGETS
    if not head.output.size or (labels := _labels(head)) is None:
        return None
    unsure, perfect = labels.score(0, 0), labels.score(1, 0)
    if head.units > 1 and abs(unsure) < 1e-6 and perfect < 0:
        is_linear = all(isclose(labels.score(n, 0), n * perfect, rel_tol=1e-3) for n in (-20, 20))
        return Wants.LOG_PROBABILITIES if is_linear else None
    # A probability can do no better than 1 against 0, and a logit can.
    worst, bad, best = map(labels.at_logit, (-8, -2, 8))
    good = min(labels.at_logit(1), labels.at_logit(2))  # Smoothed labels prefer the first.
    is_falling = worst >= bad > unsure > perfect > good + 0.05 * unsure
    if is_falling and min(good, best) >= 0:
        return Wants.LOGITS
    return Wants.PROBABILITIES if _needs_probabilities(labels, perfect) else None


def _is_distance(head: Head) -> bool:
    """Whether it is least where the output equals the targets, whatever they are."""
    head = _small(head)
    if head.output.size != head.target.size:
        return False
    target = np.random.default_rng(0).integers(2, 6, head.target.shape)
    output = target.reshape(head.output.shape)
    exact = head.score(output, target)
    # The factors near 1 show a loss that first stretches the output a little.
    least_rises = {0.5: 1e-3, 2: 1e-3, 0.95: 0, 1.05: 0}
    return all(head.score(n * output, target) >= exact + rise for n, rise in least_rises.items())


def _needs_probabilities(labels: _Labels, perfect: float) -> bool:
    """It rewards a higher probability, and breaks, clips or can be cheated outside 0 to 1."""
    right, wrong, hopeless = map(labels.at_probability, (0.9, 1e-2, 1e-6))
    if not right < wrong:
        return False
    near, far = labels.at_logit(-2), labels.at_logit(-4)
    takes_logarithm = hopeless - right > 2 * (wrong - right)
    if takes_logarithm and (not isfinite(near) or isclose(near, far, rel_tol=1e-4)):
        return True
    # An overlap, such as Dice's, falls below that of a perfect output.
    return abs(perfect) < 1e-3 and labels.score(1, -0.1 / labels.head.units) < -0.01


def scores_the_label_alone(head: Head) -> bool:
    """Whether an output of 1 for every class satisfies it, so that the output must sum to 1."""
    if head.kind is not LossKind.OTHER or head.units < 2 or (labels := _labels(head)) is None:
        return False
    return isclose(labels.score(0.5, 0.1), labels.score(0.5, 0.9), rel_tol=1e-3)


def ignores(head: Head, value: float) -> bool:
    """Whether the loss leaves out the targets that have this value."""
    if value == head.ignored or (head.has_weights and head.ignored is None and value < 0):
        return True
    head = _small(head)
    rows = len(head.target) if head.target.ndim else 0
    if head.kind is not LossKind.OTHER or rows < 2 or head.output.shape[:1] != (rows,):
        return False
    target = np.ones(head.target.shape)
    target[: rows // 2] = value
    output, other = np.random.default_rng(0).uniform(0.1, 0.9, (2, *head.output.shape))
    other[rows // 2 :] = output[rows // 2 :]
    return isclose(head.score(output, target), head.score(other, target), rel_tol=1e-7)


def is_unweighted(head: Head, rare: int, common: int) -> bool:
    """Whether it is a cross-entropy that counts a mistake on either class alike."""
    wants, labels = wants_of(head), _labels(head, rare, common)
    if head.has_weights or wants is None or wants is Wants.TARGETS or labels is None:
        return False
    # One row of each class, since a batch may hold more of one.
    rows = np.arange(len(labels.hot)).reshape(-1, *[1] * (labels.hot.ndim - 1))
    one, other = (labels.at_probability(np.where(rows == n, 0.1, 0.9), wants) for n in (0, 1))
    # A focal loss all but leaves out the rows that are easy.
    ease = labels.at_probability(0.9, wants) / labels.at_probability(0.5, wants)
    return isclose(one, other, rel_tol=1e-3) and ease > log(0.93) / log(0.5)
