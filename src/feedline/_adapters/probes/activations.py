"""Compares what an output can be with what its loss wants, and with its targets."""

from dataclasses import replace
from math import exp

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import ValueRange
from feedline._adapters.probes.losses import Wants, ignores, wants_of
from feedline._adapters.probes.outputs import OutputRange
from feedline._adapters.probes.probe import CLASS_LOSSES, Head, LossKind, Probe

_MARGIN, _SOME, _MANY = 0.05, 0.02, 0.1


def output_clash(probe: Probe, head: Head, found: OutputRange, seen: ValueRange) -> Clash | None:
    axis = found.sum_axis or found.log_axis
    if axis and head.kind in (LossKind.BINARY, LossKind.OTHER):  # They name no axis themselves.
        head = replace(head, class_axis=axis)
    wants = wants_of(head)
    if wants is None:
        return None
    if wants is Wants.TARGETS:
        return _unreachable(head, found, seen) or _negative_rate(head, found)
    is_label = head.target.size < head.output.size or -1 <= seen.least <= seen.greatest <= 1
    is_dense = head.kind in (LossKind.DISTRIBUTION, LossKind.BINARY)
    if not is_label or (is_dense and head.target.size != head.output.size):
        return None
    compare = {
        Wants.LOGITS: _against_logits,
        Wants.PROBABILITIES: _against_probabilities,
        Wants.LOG_PROBABILITIES: _against_logarithms,
    }[wants]
    return _wrong_axis(head, found) or compare(probe, head, found) or _unfit_softmax(head, found)


def _clash(head: Head, problem: str, fix: str, is_certain: bool = True) -> Clash:
    """A loss of the user's own is known only from a few outputs, so it gives a warning."""
    return Clash("wrong-activation", is_certain and head.kind in CLASS_LOSSES, None, problem, fix)


def _described(found: OutputRange) -> str:
    if found.sum_axis is not None:
        return "sums to 1, as after a softmax"
    if found.log_axis is not None:
        return "holds log-probabilities, as after a log-softmax"
    if found.is_between(0, 1):
        return "stays between 0 and 1, as after a sigmoid"
    if found.is_between(-1, 1):
        return "stays between -1 and 1, as after a tanh"
    if found.floor is not None and found.ceiling is not None:
        return f"stays between {found.floor:.3g} and {found.ceiling:.3g}"
    if found.floor is not None:
        return f"is never below {found.floor:.3g}" + ", as after a ReLU or its kin" * (
            found.floor == 0
        )
    if found.ceiling is not None:
        return f"is never above {found.ceiling:.3g}"
    return "holds logits that can lie outside 0 to 1"


def _is_categorical(head: Head) -> bool:
    """Whether the units of the output are rivals for one label."""
    is_sparse = head.target.size < head.output.size
    return head.units > 1 and (is_sparse or head.kind is LossKind.DISTRIBUTION)


def _wrong_axis(head: Head, found: OutputRange) -> Clash | None:
    axis = found.log_axis if found.sum_axis is None else found.sum_axis
    wanted = head.class_axis % head.output.ndim
    if axis is None or axis == wanted or not (axis == 0 or _is_categorical(head)):
        return None
    problem = (
        f"The model takes its softmax over axis {axis} of {head.output.shape}, and {head.name} "
        f"has the classes on axis {wanted}."
    )
    return _clash(head, problem, f"Take the softmax over axis {wanted}.")


def _against_logits(probe: Probe, head: Head, found: OutputRange) -> Clash | None:
    is_categorical = _is_categorical(head)
    is_squashed = found.sum_axis is not None or found.is_between(0, 1)
    # A softmax cares only for differences, so a ReLU or a log-softmax before it does no harm.
    is_one_sided = not is_categorical and (found.floor == 0 or found.log_axis is not None)
    is_narrow = found.is_between(-1, 1) and head.kind in CLASS_LOSSES
    if not (is_squashed or is_one_sided or is_narrow):
        return None
    own = "softmax" if is_categorical else "sigmoid"
    problem = f"The model's output {_described(found)}, and {head.name} takes logits"
    if head.kind in CLASS_LOSSES:
        problem += f": it applies a {own} itself"
    fix = "Remove the model's last activation."
    if is_squashed and (found.sum_axis is not None) == is_categorical:
        problem += f", so the {own} is applied twice" * (head.kind in CLASS_LOSSES)
        fix = probe.cure(
            f"Remove the {own} from the model, and apply it only to predictions.",
            keras=f"Remove the {own} from the model's last layer"
            + (", or set from_logits=False." if head.kind in CLASS_LOSSES else "."),
        )
        if probe.recovers_logits and head.kind in CLASS_LOSSES:
            problem += " on any backend but TensorFlow, where Keras makes up for it."
            return _clash(head, problem, fix, is_certain=False)
    return _clash(head, f"{problem}. The model can never become sure.", fix, not is_narrow)


def _against_probabilities(probe: Probe, head: Head, found: OutputRange) -> Clash | None:
    is_categorical = _is_categorical(head)
    needed = "softmax" if is_categorical else "sigmoid"
    problem = f"The model's output {_described(found)}, and {head.name} takes probabilities"
    keras_fix = f'Give the last layer activation="{needed}", and no activation or dropout after it.'
    if found.least < -1e-3 or found.greatest > 1 + 1e-3:
        is_plain = found.floor is None and found.ceiling is None and head.kind in CLASS_LOSSES
        fix = probe.cure(
            f"End the model with a {needed}, in place of any other activation.",
            keras=keras_fix + " Or give the loss from_logits=True." * is_plain,
            torch="Use BCEWithLogitsLoss, on an output without an activation."
            * (head.kind is LossKind.BINARY),
        )
        return _clash(head, f"{problem}.", fix)
    one_only = probe.cure(f"End the model with one {needed} alone.", keras=keras_fix)
    if found.sum_axis is None and is_categorical and found.is_between(0, 1):
        fix = f"{one_only} If a row can have several labels, use binary cross-entropy."
        if _labels_in_a_row(head) > 1:
            fix = "A row has several labels, so use binary cross-entropy."
        return _clash(head, f"{problem} that sum to 1.", fix, is_certain=False)
    # What a second softmax or sigmoid gets differs by at most 1, or by 2 after a tanh.
    is_flat = found.is_varied and 0 < found.least < found.greatest < exp(2.01) * found.least
    if is_flat if found.sum_axis is not None else (found.floor or 0) > 0.25:
        problem = (
            f"The model's probabilities stay between {found.least:.2g} and {found.greatest:.2g} "
            f"whatever its weights are, as when a {needed} is applied twice, or after another "
            "activation."
        )
        return _clash(head, problem, one_only)
    return None


def _against_logarithms(probe: Probe, head: Head, found: OutputRange) -> Clash | None:
    if found.greatest <= 1e-3:
        return None
    problem = f"The model's output {_described(found)}, and {head.name} takes log-probabilities."
    fix = "End the model with a log_softmax over the classes, in place of any other activation."
    return _clash(head, problem, fix)


def _labels_in_a_row(head: Head) -> int:
    target = head.target
    is_hot = target.shape == head.output.shape and np.isin(target, (0, 1)).all()
    return int(target.sum(head.class_axis).max()) if is_hot and head.units > 1 else 1


def _unfit_softmax(head: Head, found: OutputRange) -> Clash | None:
    count = _labels_in_a_row(head)
    is_one_hot = count == 1 and np.isin(head.target, (0, 1)).all()
    if (
        is_one_hot
        and found.sum_axis is not None
        and head.kind is LossKind.BINARY
        and head.units > 2
    ):
        problem = (
            f"The model's output {_described(found)}, and {head.name} scores each of its "
            f"{head.units} classes as a question of its own."
        )
        return _clash(head, problem, "Use categorical cross-entropy.", is_certain=False)
    if count <= 1 or (found.sum_axis is None and head.kind is not LossKind.DISTRIBUTION):
        return None
    problem = f"has up to {count} labels in a row, which a softmax cannot reach: it sums to 1."
    fix = "Use a sigmoid for each label, with binary cross-entropy."
    return Clash("unreachable-targets", False, head.path, problem, fix)


def _negative_rate(head: Head, found: OutputRange) -> Clash | None:
    """A loss that takes the logarithm of the output, as Poisson's does."""
    ones = np.ones(head.output.shape), np.ones(head.target.shape)
    if found.least >= 0 or not np.isnan(head.score(-ones[0], ones[1])):
        return None
    if np.isnan(head.score(*ones)):
        return None
    problem = f"The model's output can be negative, and {head.name} is then not a number."
    return _clash(head, problem, "End the model with a softplus or an exponential.")


def _unreachable(head: Head, found: OutputRange, seen: ValueRange) -> Clash | None:
    floor, ceiling = (0.0, 1.0) if found.sum_axis is not None else (found.floor, found.ceiling)
    if not len(values := seen.sample):
        return None
    span = values.std() if floor is None or ceiling is None else ceiling - floor
    low = -np.inf if floor is None else floor - _MARGIN * span
    high = np.inf if ceiling is None else ceiling + _MARGIN * span
    outside = values[(values < low) | (values > high)]
    for extreme in {seen.least, seen.greatest} & set(outside.tolist()):
        outside = outside[outside != extreme] if ignores(head, extreme) else outside
    problem = f"runs from {seen.least:.4g} to {seen.greatest:.4g}"
    share = len(outside) / len(values)
    if share > _SOME:
        problem += f", and the model's output {_described(found)}. "
        problem += f"{share:.0%} of the targets are out of its reach."
        fix = "Remove the model's last activation, or scale the targets into that range."
        is_certain = share > _MANY and head.kind is LossKind.ELEMENTWISE
        return Clash("unreachable-targets", is_certain, head.path, problem, fix)
    if found.sum_axis is not None and head.target.shape == head.output.shape:
        sums = head.target.sum(found.sum_axis)
        if np.mean(abs(sums - 1) > 0.2) > 0.5 and np.mean(sums == 0) < 0.2 and seen.least >= 0:
            problem = (
                f"sums to about {sums.mean():.3g} in a row, and the output {_described(found)}."
            )
            fix = "Remove the softmax, which cannot reach such targets."
            return Clash("unreachable-targets", False, head.path, problem, fix)
    return None
