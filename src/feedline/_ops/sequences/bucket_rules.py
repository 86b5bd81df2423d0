"""Which bucket a row belongs in, and how many rows make a batch there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from feedline._core.arguments import whole_number
from feedline._core.origin import here
from feedline.errors import PlanError

STEP = "bucket_by_sequence_length"
LONGEST_ROW = 2**48


@dataclass(frozen=True)
class Bucket:
    longest: int
    """It takes the rows up to this length that no earlier bucket takes."""
    size: int
    width: int | None
    """What its rows are padded to. None is the longest row of each batch."""


@dataclass(frozen=True)
class Rules:
    boundaries: tuple[int, ...] | None
    sizes: int | tuple[int, ...] | None
    max_tokens: int | None
    num_buckets: int | None
    to_boundary: bool
    multiple: int
    max_wait: int

    def buckets(self, chosen: list[int] | None) -> list[Bucket]:
        """From the boundaries, or from the widths that were `chosen` in their place."""
        limits = [b - 1 for b in self.boundaries] if self.boundaries is not None else chosen or []
        own = len(limits)
        budget = self.widest
        if self.boundaries is None or not self.to_boundary:
            # Past the last limit, a bucket needs an upper end if a budget or a width rests on it.
            limits, needs_ends = list(limits), self.to_boundary or self.max_tokens is not None
            while not limits or limits[-1] < budget:
                doubled = max(1, 2 * limits[-1]) if limits else 1
                limits.append(min(doubled, budget) if needs_ends else budget)
        buckets = []
        for number, limit in enumerate(limits):
            width = -(-limit // self.multiple) * self.multiple
            size = self.sizes[min(number, own)] if isinstance(self.sizes, tuple) else self.sizes
            size = size or self.max_wait
            if self.max_tokens is not None:
                size = min(size, self.max_tokens // max(1, width))
            buckets.append(Bucket(limit, size, width if self.to_boundary else None))
        return buckets

    @property
    def widest(self) -> int:
        """The longest row that the budget allows."""
        return (self.max_tokens or LONGEST_ROW) // self.multiple * self.multiple


def checked_rules(
    boundaries: Any,
    sizes: Any,
    max_tokens: Any,
    num_buckets: Any,
    to_boundary: bool,
    multiple: int,
    max_wait: Any,
) -> Rules:
    max_wait = whole_number(max_wait, "max_wait", STEP)
    if max_tokens is not None:
        max_tokens = whole_number(max_tokens, "max_tokens", STEP, least=multiple, most=LONGEST_ROW)
    if boundaries is None:
        num_buckets = whole_number(8 if num_buckets is None else num_buckets, "num_buckets", STEP)
    elif num_buckets is not None:
        raise PlanError(
            f"{here(STEP)} got both bucket_boundaries and num_buckets.\n"
            "  Give boundaries, or num_buckets to have them chosen from the data."
        )
    else:
        boundaries = _boundaries(boundaries, to_boundary)
    if sizes is None and max_tokens is None:
        raise PlanError(
            f"{here(STEP)} needs to know how large a batch is.\n"
            "  Give bucket_batch_sizes=32 for rows a batch, or max_tokens=4096 for a budget."
        )
    sizes = None if sizes is None else _sizes(sizes, boundaries, max_wait)
    rules = Rules(boundaries, sizes, max_tokens, num_buckets, to_boundary, multiple, max_wait)
    if boundaries and boundaries[-1] - 1 > rules.widest:
        raise PlanError(
            f"{here(STEP)} has a bucket for rows of up to {boundaries[-1] - 1:,}, and not one such "
            f"row fits max_tokens={max_tokens}.\n  Raise max_tokens, or lower the boundaries."
        )
    return rules


def _is_list(value: Any) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )


def _boundaries(given: Any, to_boundary: bool) -> tuple[int, ...]:
    if not _is_list(given):
        raise PlanError(
            f"{here(STEP)} needs bucket_boundaries to be a list of lengths, not {given!r}.\n"
            "  To have them chosen from the data, give num_buckets= instead."
        )
    name = "each of bucket_boundaries"
    boundaries = tuple(whole_number(item, name, STEP, most=LONGEST_ROW) for item in given)
    if any(a >= b for a, b in pairwise(boundaries)):
        raise PlanError(f"{here(STEP)} needs bucket_boundaries that rise, not {list(boundaries)}.")
    if to_boundary and not boundaries:
        raise PlanError(f"{here(STEP)} got pad_to_bucket_boundary=True, and no boundary to pad to.")
    return boundaries


def _sizes(given: Any, boundaries: tuple[int, ...] | None, max_wait: int) -> int | tuple[int, ...]:
    name, is_list = "bucket_batch_sizes", _is_list(given)
    sizes = tuple(whole_number(item, name, STEP) for item in (given if is_list else [given]))
    if is_list and boundaries is None:
        raise PlanError(
            f"{here(STEP)} got a list for {name}, and no bucket_boundaries that it could go with.\n"
            "  Give boundaries, or one batch size for all buckets."
        )
    if is_list and boundaries is not None and len(sizes) != len(boundaries) + 1:
        raise PlanError(
            f"{here(STEP)} got {len(sizes)} {name}, but {len(boundaries)} boundaries make "
            f"{len(boundaries) + 1} buckets.\n  Give one size for each, or one number for all."
        )
    if max(sizes) > max_wait:
        raise PlanError(
            f"{here(STEP)} could never fill a batch of {max(sizes):,} rows within "
            f"max_wait={max_wait}.\n  Raise max_wait."
        )
    return sizes if is_list else sizes[0]
