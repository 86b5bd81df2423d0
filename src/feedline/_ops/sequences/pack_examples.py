"""Examples as runs of tokens, and the packs that are made of them."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import Columns
from feedline._core.positions import expand_runs, offsets_of
from feedline._core.ragged import Ragged, as_ragged
from feedline._core.spec import Spec, describe, spec_of
from feedline._core.stage import Chunk
from feedline._core.structure import (
    Array,
    Index,
    Path,
    StructureMismatch,
    field_name,
    fields,
    leaves,
    map_fields,
    map_leaves,
    merge_leaves,
    render,
)
from feedline._kernels.copying import pad_runs
from feedline._ops.sequences.columns import Rows, different_fields, extents, form_of, unlike_rows
from feedline._ops.sequences.options import NO_SEQUENCE, PaddingValues, field_is_taken
from feedline.errors import DataError, PlanError

ADDED = ("segment_ids", "positions")


@dataclass(frozen=True, slots=True)
class Examples:
    """Examples that are not empty, with their tokens end to end."""

    tokens: Any
    """An element's structure, with all the examples' tokens in one array at each leaf."""
    sizes: Index
    origins: Index

    def cut(self, start: int, stop: int) -> Examples:
        """These tokens. An example is cut if it lies across either end."""
        bounds = np.clip(offsets_of(self.sizes), start, stop)
        sizes = np.diff(bounds)
        tokens = map_leaves(lambda values: values[start:stop], self.tokens)
        return Examples(tokens, sizes[sizes > 0], self.origins[sizes > 0])


def check_fields(forms: dict[Path, tuple[np.dtype[Any], int]], step: str) -> None:
    """Refuses elements that cannot be packed, given each field's dtype and number of axes."""
    if not any(rank for _, rank in forms.values()):
        raise PlanError(f"{step} has nothing to pack, for {NO_SEQUENCE}")
    if texts := [path for path, (dtype, rank) in forms.items() if dtype.hasobject and not rank]:
        raise PlanError(
            f"{step} cannot pack {field_name(texts[0])}, which is one text for each example.\n"
            "  Turn it into tokens in a map, or leave it out with select."
        )
    if taken := [path[0] for path in forms if path and path[0] in ADDED]:
        raise field_is_taken(taken[0], step)


def without_empty_rows(chunk: Chunk) -> Chunk:
    """An empty list becomes an array of floats, which must not clash with the other rows."""
    if isinstance(chunk.block, Columns):
        return chunk
    kept = [i for i, row in enumerate(chunk.block) if not _is_empty(row)]
    return chunk if len(kept) == len(chunk) else chunk.take(np.array(kept, np.int64))


def _is_empty(row: Any) -> bool:
    first = next(iter(row.values())) if isinstance(row, dict) else row
    if isinstance(first, np.ndarray) and len(first):
        return False
    return {len(leaf) for leaf in leaves(row) if isinstance(leaf, (np.ndarray, Ragged))} == {0}


def sizes_in(data: Any, step: str, locate: Locate) -> Index:
    """The length of each example, on which its fields must agree."""
    forms = {path: form_of(rows) for path, rows in fields(data)}
    check_fields(forms, step)
    (first, sizes), *others = [
        (path, extents(rows)[:, 0]) for path, rows in fields(data) if forms[path][1]
    ]
    for path, other in others:
        if (other != sizes).any():
            row = int((other != sizes).argmax())
            raise DataError(
                f"{step} needs one length in all fields of an example, but in {locate(row)} "
                f"{field_name(first)} has {sizes[row]:,} and {field_name(path)} has "
                f"{other[row]:,}.\n  Join a prompt and its answer in a map, with a field that "
                "marks which is which, or leave a field out with select."
            )
    return sizes


def examples_of(
    data: Any, sizes: Index, kept: Index, origins: Index, from_left: bool, step: str, locate: Locate
) -> Examples:
    """`kept` tokens of each example. A field of one number is repeated for each token."""

    def tokens(path: Path, rows: Rows) -> Array:
        if isinstance(rows, np.ndarray) and rows.ndim == 1:
            return np.repeat(rows, kept)
        values = None if isinstance(rows, list) else as_ragged(rows).values
        if not isinstance(values, np.ndarray):
            tails = extents(rows)[:, 1:]
            odd = int((tails != tails[0]).any(axis=1).argmax())
            raise DataError(
                f"{step} joins examples along their first axis, but {field_name(path)} varies on "
                f"a later one: it is {describe(rows[odd])} in {locate(odd)}.\n"
                "  Bring the later axes to one size in a map."
            )
        if (kept == sizes).all():
            return values
        starts = offsets_of(sizes)[1:] - kept if from_left else offsets_of(sizes)[:-1]
        return values[expand_runs(starts, kept)]

    return Examples(map_fields(tokens, data), kept[kept > 0], origins[kept > 0])


def joined_examples(parts: Sequence[Examples], step: str, name: Callable[[Index], str]) -> Examples:
    """`name` tells where an origin is."""

    def join(path: Path, arrays: list[Array]) -> Array:
        specs = [Spec((None, *array.shape[1:]), array.dtype) for array in arrays]
        for spec, part in zip(specs, parts, strict=True):
            if spec != specs[0]:
                one, other = (specs[0], name(parts[0].origins[0])), (spec, name(part.origins[0]))
                raise unlike_rows(step, path, one, other)
        return np.concatenate(arrays)

    try:
        tokens = merge_leaves(join, [part.tokens for part in parts])
    except StructureMismatch as mismatch:
        one, other = (
            (render(spec_of(part.tokens), lambda spec: str(spec.dtype)), name(part.origins[0]))
            for part in (parts[0], parts[mismatch.position])
        )
        raise different_fields(step, one, other) from None
    sizes = np.concatenate([part.sizes for part in parts])
    return Examples(tokens, sizes, np.concatenate([part.origins for part in parts]))


class Segments(NamedTuple):
    """Runs of a window's tokens, pack by pack. Their order is stored: see docs/formats.md."""

    starts: Index
    sizes: Index
    packs: Index


def whole_examples(sizes: Index, length: int) -> Segments:
    """Longest first, each into the fullest pack that has room."""
    order = np.argsort(-sizes, kind="stable")
    rooms: list[tuple[int, int]] = []
    chosen, opened = [], 0
    for size in sizes[order].tolist():
        at = bisect_left(rooms, (size, 0))
        if at < len(rooms):
            room, pack = rooms.pop(at)
        else:
            room, pack, opened = length, opened, opened + 1
        chosen.append(pack)
        if room > size:
            insort(rooms, (room - size, pack))
    packs = np.empty(len(sizes), np.int64)
    packs[order] = chosen
    # In the order of their first examples, or every window would run from long ones to short.
    firsts = np.unique(packs, return_index=True)[1]
    packs = np.argsort(np.argsort(firsts))[packs]
    order = np.argsort(packs, kind="stable")
    return Segments(offsets_of(sizes)[order], sizes[order], packs[order])


def cut_examples(sizes: Index, length: int) -> Segments:
    """In order, and cut wherever a pack ends."""
    offsets = offsets_of(sizes)
    bounds = np.union1d(offsets, np.arange(0, offsets[-1], length))
    return Segments(bounds[:-1], np.diff(bounds), bounds[:-1] // length)


def packs_of(
    examples: Examples, segments: Segments, length: int, fills: PaddingValues
) -> tuple[dict[Any, Any], Index]:
    """The packs by column, and the origin of each one's first example."""
    starts, sizes, packs = segments
    count = int(packs[-1]) + 1
    firsts = np.searchsorted(packs, np.arange(count + 1))
    widths = sizes.copy()
    widths[firsts[1:] - 1] += length - np.add.reduceat(sizes, firsts[:-1])
    given = fills.given_for(examples.tokens)

    def packed(values: Array, starts: Index, fill: Array) -> Array:
        flat = pad_runs(values, starts, sizes, widths, fill)
        return flat.reshape(count, length, *values.shape[1:])

    tokens = map_fields(
        lambda path, values: packed(values, starts, fills.of(path, given.get(path), values)),
        examples.tokens,
    )
    numbers = (np.arange(len(packs)) - firsts[packs] + 1).astype(np.int32)
    zero, counting = np.zeros((), np.int32), np.arange(sizes.max(), dtype=np.int32)
    ids = packed(np.repeat(numbers, sizes), offsets_of(sizes)[:-1], zero)
    positions = packed(counting, np.zeros_like(starts), zero)
    rows = np.searchsorted(offsets_of(examples.sizes), starts[firsts[:-1]], side="right") - 1
    return as_pack(tokens, ids, positions), examples.origins[rows]


def as_pack(tokens: Any, *added: Any) -> dict[Any, Any]:
    own = tokens if isinstance(tokens, dict) else {"tokens": tokens}
    return {**own, **dict(zip(ADDED, added, strict=True))}
