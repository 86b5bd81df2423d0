"""Which bucket a row belongs in, and how many rows make a batch there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.blocks import Columns
from feedline._core.node import Node
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.ragged import Ragged
from feedline._core.spec import describe
from feedline._core.stage import Chunk, Run
from feedline._core.structure import Index, Path, field_name, fields
from feedline._core.user_code import as_element, raise_with_context, watched
from feedline._core.values import UnfitValue
from feedline._ops.chunking.shuffle_chunks import chunk_shuffles
from feedline._ops.sequences.columns import RowReader, extents
from feedline._ops.sequences.options import round_up
from feedline._runtime.run import Iteration
from feedline.errors import PlanError

STEP = "bucket_by_sequence_length"
LONGEST_ROW = 2**48
SAMPLED_ROWS = 4096
_MOST_CANDIDATES = 256
_NEVER = 2**61
_SAMPLED_AT_ONCE = 64


@dataclass(frozen=True)
class Bucket:
    """A range of lengths, and the size and width of the batches that are made from it."""

    longest: int
    """It takes the rows up to this length that no earlier bucket takes."""
    size: int
    width: int | None
    """What its rows are padded to. None is the longest row of each batch."""


@dataclass(frozen=True)
class BucketRules:
    """The checked arguments that decide the buckets."""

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
            width = round_up(limit, self.multiple)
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
) -> BucketRules:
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
    rules = BucketRules(boundaries, sizes, max_tokens, num_buckets, to_boundary, multiple, max_wait)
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


def best_widths(lengths: Index, count: int) -> list[int]:
    """At most `count` of these lengths, the longest among them, that leave the least padding.

    This choice is a stored format: see docs/formats.md.
    """
    lengths = np.sort(lengths)
    quantiles = -(-np.arange(1, _MOST_CANDIDATES + 1) * len(lengths) // _MOST_CANDIDATES) - 1
    widths = np.unique(lengths[quantiles])
    if len(widths) <= count:
        return [int(width) for width in widths]
    covered = np.searchsorted(lengths, widths, side="right")
    # cost[i, j]: the slots of the rows that are longer than widths[i], up to widths[j].
    cost = (covered[None, :] - covered[:, None]) * widths[None, :]
    cost[np.tril_indices(len(widths))] = _NEVER
    best, choices = covered * widths, []
    for _ in range(count - 1):
        totals = best[:, None] + cost
        choices.append(totals.argmin(axis=0))
        best = np.minimum(totals.min(axis=0), _NEVER)
    chosen = [len(widths) - 1]
    for previous in reversed(choices):
        chosen.append(int(previous[chosen[-1]]))
    return [int(widths[i]) for i in reversed(chosen)]


@dataclass(frozen=True)
class LengthMeasure:
    """Finds each row's length: by the user's function, or else as the longest of some axes."""

    fn: Callable[..., Any] | None
    axes: list[tuple[Path, int]]
    step: str

    def lengths(self, chunk: Chunk, run: Run) -> tuple[Index, Exception | None]:
        """The rows' lengths, as far as the first error."""
        block = chunk.block
        if self.fn is None and isinstance(block, Columns):
            columns = dict(fields(block.data))
            if all(len(getattr(columns.get(p), "shape", ())) > a + 1 for p, a in self.axes):
                each = [extents(columns[path])[:, axis] for path, axis in self.axes]
                return np.max(each, axis=0), None
        found: list[int] = []
        try:
            try:
                for row in block:
                    found.append(self._length(row))
            except Exception as error:
                raise_with_context(error, self.step, run.source_of(chunk.origins[len(found)]))
        except Exception as explained:
            return np.array(found, np.int64), explained
        return np.array(found, np.int64), None

    @watched(lambda at: (at.self.step, "one row"))
    def _length(self, row: Any) -> int:
        if self.fn is None:
            values = dict(fields(row))
            return max(_size(values.get(path), path, axis) for path, axis in self.axes)
        length = self.fn(*row) if isinstance(row, tuple) else self.fn(row)
        if type(length) is not int:
            value = as_element(length)
            if not isinstance(value, np.integer):
                raise UnfitValue(f"its length is {describe(value)}, where one integer is needed")
            length = int(value)
        if not 0 <= length <= LONGEST_ROW:
            raise UnfitValue(f"its length is {length:,}")
        return length

    def sample(self, source: Node) -> Index:
        """The lengths of some rows of epoch 0. Reading them counts towards no iteration."""
        found = [np.empty(0, np.int64)]
        with closing(Iteration()) as run:
            for chunk in _sampled(source, run):
                lengths, error = self.lengths(chunk, run)
                if error is not None:
                    raise error
                found.append(lengths)
        return np.concatenate(found)


def _size(value: Any, path: Path, axis: int) -> int:
    if not isinstance(value, (np.ndarray, Ragged)) or len(value.shape) <= axis:
        raise UnfitValue(f"{field_name(path)} has no axis {axis} to measure")
    return value.shape[axis] or (int(extents([value])[0, axis]) if len(value) else 0)


def _sampled(source: Node, run: Iteration) -> Iterator[Chunk]:
    total = source.length
    # After shuffle_chunks the first rows come from all over, and each jump would fetch a chunk.
    may_jump = source.indexed and not chunk_shuffles(source)
    if may_jump and isinstance(total, int) and total > SAMPLED_ROWS:
        rows = [(total - 1) * i // (SAMPLED_ROWS - 1) for i in range(SAMPLED_ROWS)]
        for start in range(0, SAMPLED_ROWS, _SAMPLED_AT_ONCE):
            some = rows[start : start + _SAMPLED_AT_ONCE]
            origins = np.concatenate([run.origins(source, 0, row, row + 1) for row in some])
            yield Chunk(source.read(Positions.of(some), run).computed(), origins)
        return
    with closing(run.open(source, 0, None)) as stage:
        reader, left = RowReader(stage), SAMPLED_ROWS
        while left and (read := reader.read(min(left, _SAMPLED_AT_ONCE))) is not None:
            left -= len(read[1])
            yield read[1]
