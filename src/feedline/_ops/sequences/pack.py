"""`pack`.

The input is cut into windows of tokens, and each window is packed on its own. So the state needs
no tokens: only the input's state before the window, the count of tokens between the two, and the
count of the window's packs that have been given.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.bases import ByContent, Locate
from feedline._core.blocks import Columns
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.origin import here
from feedline._core.positions import expand_runs, offsets_of
from feedline._core.ragged import Ragged, as_ragged
from feedline._core.spec import Spec, describe, reshaped, spec_of
from feedline._core.stage import MOST_AT_ONCE, Chunk, Run, Stage, State, UnaryStage, resumed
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
from feedline._ops.no_progress import NoProgressGuard
from feedline._ops.requirements import require_rows
from feedline._ops.sequences.columns import (
    RowReader,
    Rows,
    columns_of,
    different_fields,
    extents,
    form_of,
    unlike_rows,
)
from feedline._ops.sequences.options import NO_SEQUENCE, PaddingValues, field_is_taken, side_to_cut
from feedline._ops.streams import locator, stream_is_shorter
from feedline.errors import DataError, PlanError

_HAS_TOKENS = (
    "Check that the data has tokens, and enough of them for a pack. Packing before repeat shows "
    "this at once."
)
ADDED = ("segment_ids", "positions")


def pack(
    self: D,
    length: int,
    *,
    whole: bool = True,
    padding_values: Any = None,
    truncate: bool | str = False,
    drop_remainder: bool = False,
    buffer_packs: int = 128,
) -> D:
    """Joins examples into rows of exactly `length` tokens. The result is a stream of dicts.

    A dict keeps its keys, and anything else goes under "tokens". "segment_ids" numbers the
    examples of a pack from 1, with 0 for padding, and "positions" counts from 0 in each of them.
    An example's fields must be equally long; a single number is repeated for each token.

    Examples stay whole, and are arranged among `buffer_packs` packs' worth of their neighbours so
    that little padding is left. One that is too long is an error, unless `truncate` is True or
    "right" (cut its end) or "left". With `whole=False` they are joined in order and cut where a
    pack ends. Only the last pack is then padded, or left out with `drop_remainder`.

    >>> rows = fl.from_sequence([[1, 1, 1], [2, 2], [3]])
    >>> packs = rows.pack(4).to_numpy()
    >>> packs["tokens"].tolist(), packs["segment_ids"].tolist()
    ([[1, 1, 1, 3], [2, 2, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])
    >>> rows.pack(4, whole=False).to_numpy()["tokens"].tolist()
    [[1, 1, 1, 2], [2, 3, 0, 0]]
    """
    require_rows(self._plan, here("pack"))
    node = Pack(
        self._plan,
        whole_number(length, "length", "pack", most=2**31 - 1),
        flag(whole, "whole", "pack"),
        padding_values,
        side_to_cut(truncate, "pack"),
        flag(drop_remainder, "drop_remainder", "pack"),
        whole_number(buffer_packs, "buffer_packs", "pack", most=2**31 - 1),
    )
    if node.whole and node.drop_remainder:
        raise PlanError(
            f"{here('pack')} got drop_remainder=True, but packs of whole examples have no "
            "remainder: any of them may hold padding.\n  Leave it out, or add whole=False."
        )
    if node.truncate and not node.whole:
        raise PlanError(
            f"{here('pack')} got truncate= with whole=False, where an example of any length goes "
            "on in the next pack.\n  Leave out one of the two."
        )
    if not node.input.spec_is_observed:
        node.fills.check(path for path, _ in fields(node.checked_input_spec()))
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class Pack(ByContent):
    """Joins examples into rows of `size` tokens, `window` packs at a time."""

    size: int
    whole: bool
    padding_values: Any
    truncate: str | None
    drop_remainder: bool
    window: int

    name = "pack"

    def arguments(self) -> str:
        return f"{self.size}{'' if self.whole else ', whole=False'}"

    def notes(self) -> list[str]:
        return ["Leaves out the last pack of each pass, unless it is full."] * self.drop_remainder

    def settings(self) -> dict[str, Any]:
        return {
            "pack_length": self.size,
            "whole": self.whole,
            "drop_remainder": self.drop_remainder,
            "window": self.window,
        }

    def checked_input_spec(self) -> Any:
        specs = dict(fields(self.input.spec))
        check_fields({p: (spec.dtype, len(spec.shape)) for p, spec in specs.items()}, self.label)
        return self.input.spec

    @cached_property
    def spec(self) -> Any:
        tokens = map_leaves(
            lambda spec: reshaped(spec, (self.size, *spec.shape[1:])), self.checked_input_spec()
        )
        return as_pack(tokens, *[Spec((self.size,), np.int32)] * 2)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset()

    @cached_property
    def fills(self) -> PaddingValues:
        return PaddingValues(self.input, self.padding_values, self.label)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _PackStage(self, run, epoch, state)


@dataclass(frozen=True, slots=True)
class _Held:
    """Examples that were read at once, less the first `used` tokens."""

    examples: Examples
    tokens: int
    used: int
    mark: State
    pass_id: int

    def after(self, count: int) -> _Held:
        examples = self.examples.cut(count, self.tokens)
        return replace(self, examples=examples, tokens=self.tokens - count, used=self.used + count)


class _PackStage(UnaryStage):
    """Reads a window of tokens, packs it, and hands out its packs."""

    def __init__(self, node: Pack, run: Run, epoch: int, state: State) -> None:
        self.node, self.run = node, run
        self.mark, skipped, given = resumed(state, None, 0, 0)
        self.skipped, self.given = int(skipped), int(given)
        self.upstream = run.open(node.input, epoch, self.mark)
        self.reader = RowReader(self.upstream)
        self.held: deque[_Held] = deque()
        self.packs: Chunk | None = None
        self.to_skip = self.skipped
        self.rows_seen = self.tokens_seen = 0

    def read(self, count: int) -> Chunk | None:
        no_packs = NoProgressGuard(self.node.input, costly=True)
        while self.packs is None or self.given >= len(self.packs):
            resumes = self.packs is None and self.given > 0
            packs = self._next_window()
            if resumes and (packs is None or len(packs) < self.given):
                raise stream_is_shorter()
            if packs is None:
                return None
            self.packs, self.given = packs, self.given if resumes else 0
            no_packs.note(1, packs.pass_id)
            if not len(packs):
                no_packs.check(self.node, "filled no pack in {} passes", _HAS_TOKENS)
        start, self.given = self.given, min(self.given + count, len(self.packs))
        return self.packs.slice(start, self.given)

    def _next_window(self) -> Chunk | None:
        node = self.node
        room, parts = node.size * node.window, list[_Held]()
        while room and (self.held or self._read_more(room)):
            held = self.held[0]
            if parts and held.pass_id != parts[0].pass_id:
                break
            taken = min(room, held.tokens)
            if node.whole and taken < held.tokens:
                ends = np.cumsum(held.examples.sizes)
                taken = int(ends[ends <= room].max(initial=0))
            if taken == held.tokens:
                parts.append(self.held.popleft())
                room -= taken
                continue
            if taken:
                parts.append(replace(held, examples=held.examples.cut(0, taken)))
                self.held[0] = held.after(taken)
            break
        if not parts:
            return None
        packs = self._packed([part.examples for part in parts])
        packs.pass_id = parts[0].pass_id
        self.mark, self.skipped = parts[0].mark, parts[0].used
        return packs

    def _packed(self, parts: list[Examples]) -> Chunk:
        node = self.node
        examples = joined_examples(parts, node.label, self.run.source_of)
        segments = (whole_examples if node.whole else cut_examples)(examples.sizes, node.size)
        data, origins = packs_of(examples, segments, node.size, node.fills)
        kept = int(examples.sizes.sum()) // node.size if node.drop_remainder else len(origins)
        return Chunk(Columns(data, len(origins)), origins).slice(0, kept)

    def _read_more(self, room: int) -> bool:
        """Holds at least one more token, unless the input has ended."""
        empty = NoProgressGuard(self.node.input, costly=True)
        while not self.held:
            # Examples may be single words or whole books, so those so far tell how many to read.
            wanted = (room + self.to_skip) * self.rows_seen // max(1, self.tokens_seen) + 1
            read = self.reader.read(min(wanted, 8 * self.rows_seen + 1, MOST_AT_ONCE))
            if read is None:
                return False
            mark, chunk = read
            filled = without_empty_rows(chunk)
            examples = self._examples(filled) if len(filled) else None
            tokens = 0 if examples is None else int(examples.sizes.sum())
            self.rows_seen += len(chunk)
            self.tokens_seen += max(tokens, len(chunk))
            if not tokens:
                empty.add(chunk)
                empty.check(self.node, "got {} empty examples", _HAS_TOKENS)
            skip = min(self.to_skip, tokens)
            self.to_skip -= skip
            if examples is not None and skip < tokens:
                held = _Held(examples, tokens, 0, mark, chunk.pass_id)
                self.held.append(held.after(skip) if skip else held)
        return True

    def _examples(self, chunk: Chunk) -> Examples:
        node, locate = self.node, locator(chunk, self.run)
        data = columns_of(chunk.block, node.label, locate)
        kept = sizes = sizes_in(data, node.label, locate)
        if node.whole and sizes.max() > node.size:
            row = int((sizes > node.size).argmax())
            if node.truncate is None:
                error = DataError(
                    f"{node.label} got an example of {sizes[row]:,} tokens from {locate(row)}, "
                    f"and a pack holds {node.size:,}.\n  Use a larger length, filter such "
                    "examples out, cut them with truncate=True, or let them go on in the next "
                    "pack with whole=False."
                )
                return self._examples(self.reader.up_to(error, chunk, row))
            kept = np.minimum(sizes, node.size)
        from_left = node.truncate == "left"
        return examples_of(data, sizes, kept, chunk.origins, from_left, node.label, locate)

    def state(self) -> State:
        return (self.mark, self.skipped, self.given)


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
