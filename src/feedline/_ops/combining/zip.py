"""`fl.zip`."""

import builtins
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

import numpy as np

from feedline._core.arguments import flag, one_of
from feedline._core.bases import Pick
from feedline._core.blocks import Block, zipped
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable, D
from feedline._core.node import Node, call_of, unit_of, walk
from feedline._core.origin import here, warn
from feedline._core.positions import Endless, Length, Positions, Unknown, length_text
from feedline._core.row_mapping import Cover, Footprint, Kind, RowMapping, Series, first_scrambled
from feedline._core.seeds import Purpose
from feedline._core.stage import Chunk, Run, Stage, State, resumed
from feedline._core.structure import Index, Path, fields, leaves, map_leaves
from feedline._ops.combining.name_pairs import paired_by_name, refuse_mispaired
from feedline._ops.subset import Subset
from feedline._ops.windowing.windows import Windows
from feedline.errors import DataError, PlanError

Span = Callable[[Index, Index], tuple[Index, Index]]
"""From the first and last of some elements, the first and last row of a series that they hold."""

_SAMPLED = 4096
_ADVICE = "Rows may no longer be paired rightly. To stop at the shortest, pass strict=False."


def joint_footprints(zipped: Node, count: int) -> Iterator[Footprint]:
    """One for each series of which several inputs of `zipped` hold the same rows."""
    by_series: dict[Node, list[Span]] = {}
    for series, span in _spans(zipped, lambda first, last: (first, last)):
        by_series.setdefault(series, []).append(span)
    for spans in by_series.values():
        if len(spans) > 1 and (meeting := _meeting(spans, count)):
            cover = partial(_cover, meeting)
            first, last, _ = cover(np.arange(min(count, _SAMPLED), dtype=np.int64))
            yield Footprint(zipped.label, cover, bool((last[:-1] >= first[1:]).any()), False)


def _spans(node: Node, span: Span) -> Iterator[tuple[Node, Span]]:
    """Follows the steps that keep the order, back to the series that they start from."""
    mapping = node.row_mapping
    if isinstance(node, (Windows, Pick)) and not (
        isinstance(node, Subset) and not node.keeps_order
    ):
        yield from _spans(node.input, partial(_through, node, span))
    elif mapping.transforms_rows or mapping.pairs_inputs:
        for source in node.inputs:
            yield from _spans(source, span)
    else:
        yield node, span


def _through(node: Windows | Pick, span: Span, first: Index, last: Index) -> tuple[Index, Index]:
    first, last = span(first, last)
    if isinstance(node, Pick):
        return node.rows(first), node.rows(last)
    return node.layout.starts(first), node.layout.starts(last) + node.shape.span - 1


def _meeting(spans: list[Span], count: int) -> list[Span]:
    """Those that come upon another's rows, unlike two halves of a series."""
    ends = np.array([0], np.int64), np.array([count - 1], np.int64)
    low, high = np.array([span(*ends) for span in spans])[:, :, 0].T
    met = ((low[:, None] <= high) & (high[:, None] >= low)).sum(axis=1)
    return [span for span, others in builtins.zip(spans, met - 1, strict=True) if others]


def _cover(spans: list[Span], index: Index) -> Cover:
    firsts, lasts = builtins.zip(*(span(index, index) for span in spans), strict=True)
    return Cover(np.min(firsts, axis=0), np.max(lasts, axis=0), np.zeros_like(index))


@overload
def zip(*datasets: D, strict: bool = True, pair_by: str | None = None) -> D: ...
@overload
def zip(
    datasets: tuple[D, ...] | dict[str, D], /, *, strict: bool = True, pair_by: str | None = None
) -> D: ...
def zip(*datasets: Any, strict: bool = True, pair_by: str | None = None) -> Any:
    """Pairs the datasets' elements into tuples; given a dict of datasets, into dicts.

    Unequal lengths are an error, unless `strict=False` stops at the shortest.

    Elements are paired by position. Where the names of the files show that this is wrong, as for
    17.png and 1_mask.png, it is an error until you pass `pair_by="name"` or `"position"`.

    >>> fl.zip(fl.range(3), fl.range(10, 13)).to_numpy()
    (array([0, 1, 2]), array([10, 11, 12]))
    """
    nested = len(datasets) == 1 and isinstance(datasets[0], (tuple, dict))
    structure = datasets[0] if nested else datasets
    members = leaves(structure)
    if not members or not all(isinstance(member, Chainable) for member in members):
        found = ", ".join(type(member).__name__ for member in members) or "nothing"
        raise PlanError(
            f"{here('zip')} needs datasets, but got {found}.\n"
            "  Spread a list of datasets: fl.zip(*datasets). For arrays, use fl.from_arrays(x, y)."
        )
    node = Zip(map_leaves(lambda member: member._plan, structure), flag(strict, "strict", "zip"))
    if pair_by is None:
        refuse_mispaired(node.inputs, here("zip"))
    elif one_of(pair_by, "pair_by", "zip", "name", "position") == "name":
        node = replace(node, parts=node.arranged(paired_by_name(node.inputs, here("zip"))))
    _warn_of_equal_draws(node)
    known = [part for part in node.inputs if not isinstance(part.length, Unknown)]
    counts = {part.length if isinstance(part.length, int) else None for part in known}
    if strict and len(counts) > 1:
        given = (f"{part.label} gives {length_text(part.length, unit_of(part))}" for part in known)
        raise PlanError(f"{here('zip')} got unequal lengths: {', and '.join(given)}.\n  {_ADVICE}")
    return members[0]._then(node, *members[1:])


def _warn_of_equal_draws(node: Node) -> None:
    """Two views for contrastive learning should differ, and an autoencoder's should not."""
    seen = set()
    for part in node.inputs:
        steps = list(walk(part))
        draws = [step for step in steps if step.purpose is Purpose.DRAWS]
        if draws and (key := (*draws, *(call_of(step) for step in steps))) in seen:
            return warn(
                f"{node.label} pairs {draws[0].label} with itself, so both sides are the same.\n"
                f"  For two draws, call {draws[0].name} once for each side, with different seeds. "
                "For the same one twice, use map(lambda x: (x, x))."
            )
        seen.add(key if draws else ())


@dataclass(frozen=True, eq=False, repr=False)
class Zip(Node):
    """Pairs the elements at the same position of its inputs."""

    parts: Any
    strict: bool

    name = "zip"
    row_mapping = RowMapping(Kind.IDENTITY, pairs_inputs=True)

    def arguments(self) -> str:
        return "" if self.strict else "strict=False"

    def settings(self) -> dict[str, Any]:
        return {"inputs": len(self.inputs)}

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(leaves(self.parts))

    def arranged(self, items: Sequence[Any]) -> Any:
        """One item for each input, in the structure that the inputs came in."""
        remaining = iter(items)
        return map_leaves(lambda _: next(remaining), self.parts)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return replace(self, parts=self.arranged(inputs))

    @cached_property
    def length(self) -> Length:
        lengths = [part.length for part in self.inputs]
        counts = [length for length in lengths if isinstance(length, int)]
        unknown = [length for length in lengths if isinstance(length, Unknown)]
        if counts and (self.strict or not unknown):
            return min(counts)
        return unknown[0] if unknown else next(n for n in lengths if isinstance(n, Endless))

    @cached_property
    def spec(self) -> Any:
        return map_leaves(lambda part: part.spec, self.parts)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset(
            (*outer, *inner) for outer, part in fields(self.parts) for inner in part.ragged_fields
        )

    def read(self, at: Positions, run: Run) -> Block:
        return zipped(map_leaves(lambda part: part.read(at, run), self.parts))

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        return zipped(map_leaves(lambda part: part.read_spans(at, size, stride, run), self.parts))

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(part, at) for part in self.inputs]

    @property
    def series(self) -> Series:
        parts = [part.series for part in self.inputs]
        marks = tuple(mark for part in parts for mark in part.footprints)
        if marks and self.indexed and isinstance(self.length, int) and self.length:
            marks += tuple(joint_footprints(self, self.length))
        return Series(first_scrambled(parts), self._seams, marks)

    def _seams(self, stop: int) -> Index:
        return np.unique(np.concatenate([part.series.seams(stop) for part in self.inputs]))

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _ZipStage(self, run, epoch, state)


class _ZipStage(Stage):
    """Reads its inputs in step, where some are streams."""

    def __init__(self, node: Zip, run: Run, epoch: int, state: State) -> None:
        self.node = node
        self.given, states = resumed(state, 0, [None] * len(node.inputs))
        pairs = builtins.zip(node.inputs, states, strict=True)
        self.stages = [run.open(part, epoch, inner) for part, inner in pairs]

    def read(self, count: int) -> Chunk | None:
        leader = self.stages[0].read(count)
        if leader is None and not self.node.strict:
            return None
        # Once the first input has ended, the others are asked for one more, to prove the same.
        wanted = 1 if leader is None else len(leader)
        chunks = [leader, *(stage.read_fully(wanted) for stage in self.stages[1:])]
        sizes = [0 if chunk is None else len(chunk) for chunk in chunks]
        size = min(sizes)
        if self.node.strict and size != max(sizes):
            short, long = (self.node.inputs[sizes.index(n)] for n in (size, max(sizes)))
            raise DataError(
                f"{self.node.label} got unequal lengths: {short.label} ended after "
                f"{length_text(self.given + size, unit_of(short))}, and {long.label} has more.\n"
                f"  {_ADVICE}"
            )
        if leader is None or size == 0:
            return None
        self.given += size
        blocks = [chunk.slice(0, size).block for chunk in chunks if chunk is not None]
        return Chunk(zipped(self.node.arranged(blocks)), leader.origins[:size])

    def state(self) -> State:
        return (self.given, tuple(stage.state() for stage in self.stages))

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
