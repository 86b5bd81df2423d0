"""Tries whether a model keeps the examples of a pack apart."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._core.structure import leaves

_EXAMPLE = 4
"""The length of each of the two examples that are tried."""
_LEAST_EFFECT = 1e-4
"""On the second example, as a part of the effect on the first."""

PAD_INSTEAD = (
    "Use padded_batch or bucket_by_sequence_length in place of pack, or a model that takes a "
    "restart of position_ids for a new example, as Llama and GPT-2 do."
)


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
