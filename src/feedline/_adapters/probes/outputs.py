"""Finds out which values a model's output can take, by running it with very large weights."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from math import prod
from time import monotonic
from typing import Any

import numpy as np

from feedline._adapters.probes.fields import few_rows, input_fields, is_numeric, with_fields
from feedline._adapters.probes.layers import BeyondEmbedding, Calls
from feedline._adapters.probes.probe import Head, Probe
from feedline._core.structure import Array, leaves

_DRAWS, _LEAST_DRAWS, _SECONDS = 4, 2, 2.0
# Enough to saturate any activation, and little enough that four layers stay within float32.
_GAIN, _LAYERS = 300, 4
_SMALL = 1 << 17
_CLOSE = 2e-3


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
    pairs = (
        _with_large_weights(probe, batch, calls) if is_varied else _on_large_inputs(probe, batch)
    )
    draws, began = [], monotonic()
    for pair in pairs:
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


def _heads(probe: Probe, batch: Any, weights: Any) -> list[Head]:
    with suppress(Exception, BeyondEmbedding):
        return probe.heads(probe.forward(batch, weights=weights), batch)
    return []


def _with_large_weights(probe: Probe, batch: Any, calls: Calls) -> Iterator[list[list[Head]]]:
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
        if all(pair := [_heads(probe, batch, weights) for weights in (drawn, opposite)]):
            yield pair


def _on_large_inputs(probe: Probe, batch: Any) -> Iterator[list[list[Head]]]:
    """For a function, whose weights are out of reach."""
    rng = np.random.default_rng(0)
    floats = [(p, x) for p, x in input_fields(batch) if is_numeric(x) and x.dtype.kind == "f"]
    for _ in range(_DRAWS if floats else 0):
        drawn = {path: (_GAIN**2 * _noise(rng, x.shape)).astype(x.dtype) for path, x in floats}
        both = drawn, {path: -values for path, values in drawn.items()}
        if all(pair := [_heads(probe, with_fields(batch, inputs), []) for inputs in both]):
            yield pair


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


def _sum_axis(every: Array, class_axis: int) -> int | None:
    """Axis 0 of `every` is that of the passes."""
    axes = range(every.ndim - 1)
    for axis in (axes[class_axis % len(axes)], *axes) if every.min() >= 0 else ():
        if every.shape[axis + 1] > 1 and np.allclose(every.sum(axis + 1), 1, 0, 0.01):
            return axis
    return None
