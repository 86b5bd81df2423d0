"""Finds out which values an output can take, and whether they suit its loss and its targets.

The model is run with very large weights, which drive any activation to its bounds.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from math import exp, prod
from time import monotonic
from typing import Any

import numpy as np

from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import (
    ValueRange,
    few_rows,
    input_fields,
    is_numeric,
    with_fields,
)
from feedline._adapters.probes.losses import Wants, ignores, scores_the_label_alone, wants_of
from feedline._adapters.probes.probe import (
    CLASS_LOSSES,
    BeyondEmbedding,
    Calls,
    Head,
    LossKind,
    Probe,
    Weights,
)
from feedline._core.structure import Array, leaves

_DRAWS, _LEAST_DRAWS, _SECONDS = 4, 2, 2.0
# Enough to saturate any activation, and little enough that four layers stay within float32.
_GAIN, _LAYERS = 300, 4
_SMALL = 1 << 17
_CLOSE, _TANH_OF_1 = 2e-3, 0.76
_MARGIN, _SOME, _MANY = 0.05, 0.02, 0.1


@dataclass(frozen=True)
class OutputRange:
    """What was seen of one output."""

    least: float
    greatest: float
    floor: float | None
    """A bound that holds whatever the weights are."""
    ceiling: float | None
    sum_axis: int | None
    """Along which it sums to 1, as after a softmax."""
    log_axis: int | None
    """The same for its exponential."""
    is_varied: bool
    """Whether the weights were varied, so that `least` and `greatest` show what they can do."""
    is_constant: bool
    """Whether very different passes all gave one value."""

    def is_between(self, floor: float, ceiling: float) -> bool:
        return _is_near(self.floor, floor) and _is_near(self.ceiling, ceiling)


def _is_near(bound: float | None, value: float) -> bool:
    return bound is not None and abs(bound - value) <= _CLOSE * max(1, abs(value))


def output_ranges(probe: Probe, batch: Any, calls: Calls) -> list[OutputRange | None]:
    """One for each head, where `calls` is of a pass on this batch. Empty if nothing is known."""
    batch = few_rows(batch)
    if not (real := _heads(probe, batch, [])):
        return []
    is_varied = bool(probe.trainable())
    changes = _large_weights(probe, batch, calls) if is_varied else _large_inputs(batch)
    draws, began = [], monotonic()
    for passes in changes:
        if all(pair := [_heads(probe, *given) for given in passes]):
            draws.append(pair)
        if len(draws) >= _LEAST_DRAWS and monotonic() - began > _SECONDS:
            break
    return [
        range_of(head, [[heads[number].output for heads in pair] for pair in draws], is_varied)
        for number, head in enumerate(real)
    ]


def all_outputs(probe: Probe, batch: Any, calls: Calls | None = None) -> Array:
    """Every number that the model gives, to see whether a change to its inputs has an effect."""
    found = [a.output if isinstance(a, Head) else a for a in leaves(probe.forward(batch, calls))]
    return np.concatenate([array.ravel() for array in found if is_numeric(array)], dtype=float)


def _heads(probe: Probe, batch: Any, weights: Weights) -> list[Head]:
    with suppress(Exception, BeyondEmbedding):
        return probe.heads(probe.forward(batch, weights=weights), batch)
    return []


def _large_weights(probe: Probe, batch: Any, calls: Calls) -> Iterator[list[tuple[Any, Weights]]]:
    """Pairs of passes that differ in the sign of one last layer, and so reach both bounds."""
    by_first = {id(call.trained[0]): call.trained for call in calls.made if call.trained}
    seen = {id(variable) for layer in by_first.values() for variable in layer}
    unseen = [v for v in probe.trainable() if id(v) not in seen and prod(v.shape) <= _SMALL]
    layers = list(by_first.values())[-_LAYERS:] or [unseen[-2:]]
    variables = {id(v): v for v in chain(unseen[-2 * _LAYERS :], *layers)}.values()
    rng = np.random.default_rng(0)
    for draw in range(_DRAWS):
        # The very last may only add a bias.
        flipped = set(map(id, layers[-1 - draw % min(2, len(layers))]))
        drawn = [(v, _GAIN * _noise(rng, tuple(v.shape))) for v in variables]
        opposite = [(v, -values if id(v) in flipped else values) for v, values in drawn]
        yield [(batch, drawn), (batch, opposite)]


def _large_inputs(batch: Any) -> Iterator[list[tuple[Any, Weights]]]:
    """For a function, whose weights are out of reach."""
    rng = np.random.default_rng(0)
    floats = [(p, x) for p, x in input_fields(batch) if is_numeric(x) and x.dtype.kind == "f"]
    for _ in range(_DRAWS if floats else 0):
        drawn = {path: (_GAIN**2 * _noise(rng, x.shape)).astype(x.dtype) for path, x in floats}
        both = drawn, {path: -values for path, values in drawn.items()}
        yield [(with_fields(batch, inputs), []) for inputs in both]


def _noise(rng: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    return np.resize(rng.standard_normal(min(prod(shape), _SMALL - 1), np.float32), shape)


def range_of(head: Head, draws: list[list[Array]], is_varied: bool = False) -> OutputRange | None:
    """From the real output, and from pairs of others."""
    real = head.output
    if not is_numeric(real) or real.dtype.kind != "f" or not real.ndim or np.isnan(real).any():
        return None
    pairs = [np.stack(pair) for pair in draws if all(np.shape(one) == real.shape for one in pair)]
    pairs = [pair for pair in pairs if not np.isnan(pair).any()]
    every = np.concatenate([real[None], *pairs], dtype=np.float32)
    seen = every if is_varied else real
    floor, ceiling = _bound(-every, [-pair for pair in pairs]), _bound(every, pairs)
    floor = None if floor is None else 0 - floor
    if is_varied and floor is ceiling is None and _is_like_a_gated_tanh(every, pairs):
        floor, ceiling = -1.0, 1.0
    if not is_varied:  # Fixed weights set bounds of their own, which training would move.
        floor = floor if _is_near(floor, 0) or _is_near(floor, -1) else None
        ceiling = ceiling if _is_near(ceiling, 1) else None
    axes = _sum_axis(every, head.class_axis), _sum_axis(np.exp(every), head.class_axis)
    extremes = float(seen.min()), float(seen.max())
    is_constant = bool(pairs and np.ptp(every) < 1e-6)
    return OutputRange(*extremes, floor, ceiling, *axes, is_varied and bool(pairs), is_constant)


def _bound(every: Array, pairs: list[Array]) -> float | None:
    """The greatest value, if several draws and most rows came to that same one."""
    top = float(every.max())
    if not np.isfinite(top) or _is_near(float(every.min()), top):
        return None
    draws = sum(_is_near(float(pair.max()), top) for pair in pairs)
    by_row = every.swapaxes(0, 1).reshape(every.shape[1], -1).max(axis=1)
    return round(top, 4) if draws >= 2 and _is_near(float(np.median(by_row)), top) else None


def _is_like_a_gated_tanh(every: Array, pairs: list[Array]) -> bool:
    """An LSTM's cell moves by 1 a step at most, so its output stops short of its bounds."""
    reaches = [float(abs(pair).max()) > _TANH_OF_1 for pair in pairs]
    return sum(reaches) >= 2 and bool(every.min() < 0 < every.max() and abs(every).max() <= 1)


def _sum_axis(every: Array, class_axis: int) -> int | None:
    """Axis 0 of `every` is that of the passes."""
    axes = range(every.ndim - 1)
    for axis in (axes[class_axis % len(axes)], *axes) if every.min() >= 0 else ():
        if every.shape[axis + 1] > 1 and np.allclose(every.sum(axis + 1), 1, 0, 0.01):
            return axis
    return None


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


def _wrong_activation(head: Head, problem: str, fix: str, is_certain: bool = True) -> Clash:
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
        cause = ", as after a ReLU or its kin" if found.floor == 0 else ""
        return f"is never below {found.floor:.3g}{cause}"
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
    return _wrong_activation(head, problem, f"Take the softmax over axis {wanted}.")


def _against_logits(probe: Probe, head: Head, found: OutputRange) -> Clash | None:
    is_categorical, is_known = _is_categorical(head), head.kind in CLASS_LOSSES
    is_squashed = found.sum_axis is not None or found.is_between(0, 1)
    # A softmax cares only for differences, so a ReLU or a log-softmax before it does no harm.
    is_one_sided = not is_categorical and (found.floor == 0 or found.log_axis is not None)
    is_narrow = found.is_between(-1, 1) and is_known
    if not (is_squashed or is_one_sided or is_narrow):
        return None
    own = "softmax" if is_categorical else "sigmoid"
    problem = f"The model's output {_described(found)}, and {head.name} takes logits"
    problem += f": it applies a {own} itself" * is_known
    fix = "Remove the model's last activation."
    if is_squashed and (found.sum_axis is not None) == is_categorical:
        problem += f", so the {own} is applied twice" * is_known
        fix = probe.cure(
            f"Remove the {own} from the model, and apply it only to predictions.",
            keras=f"Remove the {own} from the model's last layer"
            + (", or set from_logits=False." if is_known else "."),
        )
        if probe.recovers_logits and is_known:
            problem += " on any backend but TensorFlow, where Keras makes up for it."
            return _wrong_activation(head, problem, fix, is_certain=False)
    problem += ". The model can never become sure."
    return _wrong_activation(head, problem, fix, is_certain=not is_narrow)


def _against_probabilities(probe: Probe, head: Head, found: OutputRange) -> Clash | None:
    is_categorical = _is_categorical(head) or scores_the_label_alone(head)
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
        return _wrong_activation(head, f"{problem}.", fix)
    one_only = probe.cure(f"End the model with one {needed} alone.", keras=keras_fix)
    if found.sum_axis is None and is_categorical and found.is_between(0, 1):
        fix = f"{one_only} If a row can have several labels, use binary cross-entropy."
        if _labels_in_a_row(head) > 1:
            fix = "A row has several labels, so use binary cross-entropy."
        return _wrong_activation(head, f"{problem} that sum to 1.", fix, is_certain=False)
    # What a second softmax or sigmoid gets differs by at most 1, or by 2 after a tanh.
    is_flat = found.is_varied and 0 < found.least < found.greatest < exp(2.01) * found.least
    if is_flat if found.sum_axis is not None else (found.floor or 0) > 0.25:
        problem = (
            f"The model's probabilities stay between {found.least:.2g} and {found.greatest:.2g} "
            f"whatever its weights are, as when a {needed} is applied twice, or after another "
            "activation."
        )
        return _wrong_activation(head, problem, one_only)
    return None


def _against_logarithms(probe: Probe, head: Head, found: OutputRange) -> Clash | None:
    if found.greatest <= 1e-3:
        return None
    problem = f"The model's output {_described(found)}, and {head.name} takes log-probabilities."
    fix = "End the model with a log_softmax over the classes, in place of any other activation."
    return _wrong_activation(head, problem, fix)


def _labels_in_a_row(head: Head) -> int:
    target = head.target
    is_hot = target.shape == head.output.shape and np.isin(target, (0, 1)).all()
    return int(target.sum(head.class_axis).max()) if is_hot and head.units > 1 else 1


def _unfit_softmax(head: Head, found: OutputRange) -> Clash | None:
    count = _labels_in_a_row(head)
    is_one_hot = count == 1 and head.units > 2 and np.isin(head.target, (0, 1)).all()
    if is_one_hot and found.sum_axis is not None and head.kind is LossKind.BINARY:
        problem = (
            f"The model's output {_described(found)}, and {head.name} scores each of its "
            f"{head.units} classes as a question of its own."
        )
        return _wrong_activation(head, problem, "Use categorical cross-entropy.", is_certain=False)
    if count <= 1 or (found.sum_axis is None and head.kind is not LossKind.DISTRIBUTION):
        return None
    problem = f"has up to {count} labels in a row, which a softmax cannot reach: it sums to 1."
    fix = "Use a sigmoid for each label, with binary cross-entropy."
    return head.clash("unreachable-targets", False, problem, fix)


def _negative_rate(head: Head, found: OutputRange) -> Clash | None:
    """A loss that takes the logarithm of the output, as Poisson's does."""
    ones = np.ones(head.output.shape), np.ones(head.target.shape)
    is_nan_below_0 = found.least < 0 and np.isnan(head.score(-ones[0], ones[1]))
    if not is_nan_below_0 or np.isnan(head.score(*ones)):
        return None
    problem = f"The model's output can be negative, and {head.name} is then not a number."
    return _wrong_activation(head, problem, "End the model with a softplus or an exponential.")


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
    share, described = len(outside) / len(values), _described(found)
    if share > _SOME:
        problem = (
            f"runs from {seen.least:.4g} to {seen.greatest:.4g}, and the model's output "
            f"{described}. {share:.0%} of the targets are out of its reach."
        )
        fix = "Remove the model's last activation, or scale the targets into that range."
        is_certain = share > _MANY and head.kind is LossKind.ELEMENTWISE
        return head.clash("unreachable-targets", is_certain, problem, fix)
    if found.sum_axis is not None and head.target.shape == head.output.shape:
        sums = head.target.sum(found.sum_axis)
        if np.mean(abs(sums - 1) > 0.2) > 0.5 and np.mean(sums == 0) < 0.2 and seen.least >= 0:
            problem = f"sums to about {sums.mean():.3g} in a row, and the output {described}."
            fix = "Remove the softmax, which cannot reach such targets."
            return head.clash("unreachable-targets", False, problem, fix)
    return None
