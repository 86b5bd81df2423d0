"""Tries a batch on the model, and its output on the loss. Both are run, and nothing is assumed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import permutations
from typing import Any

import numpy as np

from feedline._adapters.probes.clash import Clash, code_for, difference, quoted
from feedline._adapters.probes.fields import (
    ValueRange,
    few_rows,
    input_fields,
    inputs_and_targets,
    is_numeric,
    rows_in,
    with_fields,
)
from feedline._adapters.probes.outputs import OutputRange, output_ranges, range_of
from feedline._adapters.probes.probe import BeyondEmbedding, Calls, Head, Probe, Role
from feedline._adapters.probes.targets import HeadTrial
from feedline._core.spec import describe
from feedline._core.structure import Array, Path, leaves, map_leaves
from feedline._core.values import UnfitValue

_EXAMPLE = 4
"""The length of each of the two examples that are tried in a pack."""
_LEAST_EFFECT = 1e-4
"""On the second example, as a part of the effect on the first."""

PAD_INSTEAD = (
    "Use padded_batch or bucket_by_sequence_length in place of pack, or a model that takes a "
    "restart of position_ids for a new example, as Llama and GPT-2 do."
)


@dataclass
class Trial:
    """What came of one batch."""

    batch: Any
    clashes: list[Clash] = field(default_factory=list)
    is_taken: bool = False
    """Whether the model takes its inputs."""
    heads: list[Head] = field(default_factory=list)
    calls: Calls = field(default_factory=Calls)
    error: Exception | None = None


def try_batch(
    probe: Probe, batch: Any, ranges: Mapping[Path, ValueRange] | None = None, quick: bool = False
) -> Trial:
    """`ranges` has all the targets that are known, by field. With `quick`, a model that takes the
    batch runs once, so the bounds of its output stay unknown.
    """
    trial = _forward(probe, batch, Calls(keeps_values=not quick))
    if not trial.is_taken:
        trial.clashes = [_with_cure(probe, trial, clash) for clash in trial.clashes]
        return trial
    measured = cache(partial(output_ranges, probe, batch, trial.calls))

    def output_range(number: int) -> OutputRange | None:
        if quick and not np.allclose(trial.heads[number].output, 1):
            return range_of(trial.heads[number], [])
        return measured()[number] if len(measured()) == len(trial.heads) else None

    for number, head in sorted(enumerate(trial.heads), key=lambda pair: not pair[1].is_inner):
        if trial.clashes and any(other.is_inner for other in trial.heads):
            break  # The outer loss would only echo it.
        seen = None if ranges is None or head.path is None else ranges.get(head.path)
        if seen is None and is_numeric(head.target):
            seen = ValueRange().add(head.target)
        if clash := HeadTrial(probe, head, seen, partial(output_range, number)).first_clash():
            trial.clashes.append(clash)
    return trial


def _forward(probe: Probe, batch: Any, calls: Calls) -> Trial:
    trial = Trial(batch, calls=calls)
    if clash := _unfit_input(probe, batch):
        trial.clashes.append(clash)
        return trial
    try:
        outputs = probe.forward(batch, calls)
    except BeyondEmbedding as beyond:
        trial.clashes.append(_beyond_embedding(probe, batch, beyond))
    except Exception as error:
        trial.error, inputs = error, describe(inputs_and_targets(batch)[0])
        problem = f"makes the model fail. Its inputs are {inputs}.\n  {quoted(error)}"
        fix = "Compare the inputs with what the model's first layer takes." + probe.advice(error)
        clash = Clash(code_for(error), True, input_fields(batch)[0][0], problem, fix)
        trial.clashes.append(_too_long(probe, batch) or clash)
    else:
        trial.is_taken, trial.heads = True, probe.heads(outputs, batch)
    return trial


def id_clash(probe: Probe, batch: Any) -> Clash | None:
    """For a batch that may be unfit in other ways: only an id or a length beyond the model."""
    clashes = _forward(probe, batch, Calls()).clashes
    return next((clash for clash in clashes if clash.code in ("id-range", "too-long")), None)


def _unfit_input(probe: Probe, batch: Any) -> Clash | None:
    named, fix = input_fields(batch), "Change that step, or the model's input."
    declared = probe.declared_inputs(inputs_and_targets(batch)[0])
    for position, (path, value) in enumerate(named):
        try:
            probe.convert(value)
        except UnfitValue as error:
            return Clash("dtype-mismatch", True, path, f"cannot go to the model: {error}.", fix)
        if len(declared) != len(named):
            continue
        wanted, shape = declared[position], np.shape(value)
        # Keras adds or removes a last axis of size 1 by itself.
        is_aligned = (*shape[1:], 1) == wanted.shape[1:] or shape[1:] == (*wanted.shape[1:], 1)
        if not is_aligned and (sizes := difference(shape[1:], wanted.shape[1:], 1)) is not None:
            shapes = f"{shape} against {wanted.shape}"
            problem = f"has {sizes[0]}, where the model takes {sizes[1]}: {shapes}."
            return Clash("shape-mismatch", True, path, problem, fix)
        if (damage := _damage(value, wanted.dtype)) is not None:
            problem = f"is {value.dtype}, and the model's input turns {damage} in silence."
            return Clash("dtype-mismatch", True, path, problem, fix)
    return None


def _damage(values: Any, dtype: np.dtype[Any]) -> str | None:
    if values.dtype.kind not in "iuf" or dtype.kind not in "iuf":
        return None
    values = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    rounds = values.dtype.kind == dtype.kind == "f"
    lost = ~np.isfinite(cast) if rounds else cast.astype(values.dtype) != values
    return f"{values[lost][0]} into the {dtype} {cast[lost][0]}" if lost.any() else None


def _beyond_embedding(probe: Probe, batch: Any, beyond: BeyondEmbedding) -> Clash:
    call, found, size = beyond.call, int(beyond.found), beyond.call.table_size
    named = [(path, values) for path, values in input_fields(batch) if is_numeric(values)]
    assert call.values is not None
    holders = [path for path, values in named if np.array_equal(values, call.values)]
    holders += [path for path, values in named if (np.trunc(values + 0) == found).any()]
    counts_up = call.values.size > 1 and (np.diff(call.values, axis=-1) == 1).all()
    if found >= 0 and (counts_up or not holders) and (clash := _too_long(probe, batch, size)):
        return clash
    setting = probe.cure("size", keras="input_dim", torch="num_embeddings")
    fix = f"Give it {setting}={found + 1}, which is the largest id plus 1, or number the ids anew."
    if found < 0:
        fix = "Number the ids from 0, and give padding or a missing id a number of its own."
    elif size == getattr(probe.config, "vocab_size", None):
        fix = (
            "Use the tokenizer of this model. If you added tokens to its vocabulary, call "
            f"model.resize_token_embeddings({found + 1})."
        )
    problem = f"the id {found:,}, beyond the embedding: {call.name} has 0 to {size - 1:,}."
    path, subject = (holders[0], "holds") if holders else (None, "The model looks up")
    return Clash("id-range", True, path, f"{subject} {problem}", fix)


def _too_long(probe: Probe, batch: Any, positions: int | None = None) -> Clash | None:
    """If the model takes the same sequences once they are cut to its positions."""
    positions = positions or getattr(probe.config, "max_position_embeddings", None)
    named = [(p, v) for p, v in input_fields(batch) if is_numeric(v) and v.ndim > 1]
    if not positions or not named:
        return None
    path, length = max(((p, v.shape[1]) for p, v in named), key=lambda pair: pair[1])
    # Some models keep their first two positions for themselves.
    for most in (n for n in (positions, positions - 1, positions - 2) if 0 < n < length):
        cut = map_leaves(partial(_truncated, length, most), few_rows(batch))
        with suppress(Exception, BeyondEmbedding):
            probe.forward(cut)
            return _length_clash(probe, path, length, most, is_certain=True)
    return None


def beyond_positions(probe: Probe, batch: Any) -> Clash | None:
    """A model with rotary positions takes any length, but was trained up to one."""
    most = getattr(probe.config, "max_position_embeddings", None) or 0
    rope = getattr(probe.config, "rope_parameters", None) or {}
    # Packed rows bring their own positions, which start anew with each text.
    is_plain = isinstance(batch, dict) and "input_ids" in batch and "position_ids" not in batch
    if not (most > 0 and is_plain and rope.get("rope_type") == "default"):
        return None
    length = np.shape(batch["input_ids"])[-1]
    return _length_clash(probe, ("input_ids",), length, most, False) if length > most else None


def _length_clash(probe: Probe, path: Path, length: int, most: int, is_certain: bool) -> Clash:
    problem = f"has sequences of {length:,}, longer than the model's {most:,} positions."
    how = f", with truncation=True, max_length={most}" * (probe.config is not None)
    fix = f"Truncate them to {most:,}{how}, or give the model more positions."
    return Clash("too-long", is_certain, path, problem, fix)


def _truncated(length: int, most: int, values: Any) -> Any:
    return values[:, :most] if np.shape(values)[1:2] == (length,) else values


def _with_cure(probe: Probe, trial: Trial, clash: Clash) -> Clash:
    """Tries the usual changes to the inputs, and names the first that the model then takes."""
    if clash.code not in ("shape-mismatch", "dtype-mismatch", "model-failed"):
        return clash
    batch = few_rows(trial.batch)
    for changed, fix in _changes(probe, batch, trial):
        path, tried = next(iter(changed)), _forward(probe, with_fields(batch, changed), Calls())
        is_converted = changed[path].dtype != dict(input_fields(batch))[path].dtype
        if tried.is_taken and (is_converted or all(_fits(probe, head) for head in tried.heads)):
            code = "dtype-mismatch" if is_converted else "shape-mismatch"
            return Clash(code, True, path, clash.problem, fix)
    return clash


def _fits(probe: Probe, head: Head) -> bool:
    clash = HeadTrial(probe, head, None, lambda: None).first_clash()
    return clash is None or head.loss is None or clash.code != "shape-mismatch"


def _changes(probe: Probe, batch: Any, trial: Trial) -> Iterator[tuple[dict[Path, Array], str]]:
    """Fields with other values, and the advice that leads to them."""
    named = [(path, x) for path, x in input_fields(batch) if is_numeric(x)]
    is_lookup = any(call.role is Role.EMBEDDING for call in trial.calls.made[-1:])
    dtype, method = ("int64", "long") if is_lookup else ("float32", "float")
    unlike = {
        path: x.astype(dtype)
        for path, x in named
        if x.dtype != dtype and (not is_lookup or (x == x.astype(dtype)).all())
    }
    ending = probe.cure(".", torch=f", or {method}() on a tensor.")
    fix = f'Convert it with astype("{dtype}"){ending}'
    if trial.error is not None and unlike:
        yield from (({path: x}, fix) for path, x in unlike.items())
        yield unlike, fix
    for path, x in named if rows_in(batch) else ():
        for code, moved, why in _other_layouts(x, probe.cure("transpose", torch="permute")):
            yield {path: moved}, f"{why} The model takes {code}."


def _other_layouts(x: Array, method: str) -> Iterator[tuple[str, Array, str]]:
    axes = list(range(1, x.ndim))
    # The channels from last to first, or back, are the likeliest.
    orders = [(*axes[-1:], *axes[:-1]), (*axes[1:], *axes[:1]), *permutations(axes[:3])]
    for order in dict.fromkeys(order for order in orders if len(order) == len(axes)):
        if (moved := x.transpose(0, *order)).shape != x.shape:
            yield f"x.{method}{(0, *order)}", moved, "Its axes are in another order."
    if x.ndim < 5:
        yield "x[:, None]", x[:, None], "It lacks an axis, as for one channel."
        yield "x[..., None]", x[..., None], "It lacks an axis, as for one channel."
    if x.ndim > 2:
        yield "x.reshape(len(x), -1)", x.reshape(len(x), -1), "Its rows are not flat."


def small_packs(batch: Any) -> dict[str, Any] | None:
    """Up to two rows of two short examples, in the form of `batch`. None unless it is packed."""
    if not isinstance(batch, dict) or _tokens_key(batch) is None:
        return None
    width, positions = batch[_tokens_key(batch)].shape[1], batch.get("position_ids", ())
    restarts = np.ndim(positions) == 2 and ((positions == 1).sum(axis=1) > 1).any()
    is_packed = restarts or {"use_cache", "position_ids"} <= set(batch)
    if not (is_packed or {"segment_ids", "positions"} <= set(batch)) or width < 2:
        return None
    if any(np.ndim(value) > 2 for value in batch.values()):  # Such as a mask of the user's own.
        return None
    number, position = np.divmod(np.arange(min(width, 2 * _EXAMPLE)), min(width // 2, _EXAMPLE))
    remade = {"position_ids": position, "positions": position, "segment_ids": number + 1}
    small = {key: value for key, value in batch.items() if key != "labels"}
    for key, value in small.items():
        if np.ndim(value):
            small[key] = value[(slice(2), slice(len(number)))[: value.ndim]].copy()
            small[key][...] = remade.get(key, small[key])
    return small


def _tokens_key(batch: dict[str, Any]) -> str | None:
    return next((key for key in ("input_ids", "tokens") if np.ndim(batch.get(key, ())) == 2), None)


def attends_across(forward: Callable[[Any], Any], packs: dict[str, Any]) -> bool | None:
    """Whether changing the first example of `small_packs` changes the outputs for the second.

    `forward` gives NumPy arrays. None if that cannot be told, as of a model that is not causal.
    """
    key: Any = _tokens_key(packs)
    tokens = packs[key]
    is_first = np.arange(tokens.shape[1]) < min(tokens.shape[1] // 2, _EXAMPLE)

    def outputs(changed: Any) -> Any:
        given = np.where(changed, np.where(tokens > 0, tokens - 1, 1), tokens).astype(tokens.dtype)
        found = leaves(forward({**packs, key: given}))
        return next((a for a in found if getattr(a, "shape", ())[:2] == tokens.shape), None)

    if (plain := outputs(False)) is None:
        return None
    of_first, of_second = (np.abs(outputs(changed) - plain) for changed in (is_first, ~is_first))
    own, across = of_first[:, is_first].max(), of_first[:, ~is_first].max()
    if own > 0 and across <= _LEAST_EFFECT * own:
        return False
    # A causal model's earlier outputs change by rounding alone, as where experts share tokens.
    return True if across > 10 * of_second[:, is_first].max() else None
