"""`concatenate`."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from feedline._core.chainable import Chainable, D
from feedline._core.footprint import Cover, Footprint
from feedline._core.indexing import NO_ROWS, offsets_of
from feedline._core.length import LONGEST, Endless, Length
from feedline._core.node import Node
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage, resumed
from feedline._core.structure import Index
from feedline._ops.joining import Joined, by_part
from feedline.errors import PlanError


def concatenate(self: D, dataset: Chainable) -> D:
    """This dataset's elements, and then those of `dataset`.

    Both need the same fields and dtypes. Sizes may differ.

    >>> fl.range(2).concatenate(fl.range(5, 7)).to_numpy()
    array([0, 1, 5, 6])
    """
    step = here("concatenate")
    if not isinstance(dataset, Chainable):
        raise PlanError(
            f"{step} needs a dataset, not {type(dataset).__name__}.\n"
            "  Wrap arrays in fl.from_arrays."
        )
    first, second = self._plan, dataset._plan
    if isinstance(first.length, Endless):
        raise PlanError(
            f"{step} would never reach its second dataset: {first.length.step} makes the first "
            "endless.\n  Repeat after concatenating."
        )
    # Kept flat, so that joining many datasets in a loop builds no deep plan.
    sides = (side.parts if isinstance(side, Concatenate) else (side,) for side in (first, second))
    node = Concatenate(tuple(chain.from_iterable(sides)))
    node.check("concatenating")
    if isinstance(node.length, int) and node.length > LONGEST:
        raise PlanError(f"{step} gives more than 2**63 elements.")
    return self._then(node)


class Concatenate(Joined):
    name = "concatenate"
    row_mapping = RowMapping(Kind.JOIN)

    @cached_property
    def length(self) -> Length:
        lengths = [part.length for part in self.parts]
        open_ended = [length for length in lengths if not isinstance(length, int)]
        if open_ended:
            return open_ended[-1] if isinstance(open_ended[-1], Endless) else open_ended[0]
        return sum(length for length in lengths if isinstance(length, int))

    @cached_property
    def _starts(self) -> Index:
        return offsets_of(np.array([part.length for part in self.parts[:-1]], np.int64))

    def _locate(self, at: Positions) -> tuple[Index, list[tuple[int, Positions]]]:
        which = np.searchsorted(self._starts, at.index, side="right") - 1
        return which, by_part(at.moved(at.index - self._starts[which]), which)

    @property
    def scrambled_by(self) -> Node | None:
        return next(filter(None, (part.scrambled_by for part in self.parts)), None)

    def seams(self, stop: int) -> Index:
        found = [NO_ROWS]
        for part, start in zip(self.parts, self._starts.tolist(), strict=True):
            if start < stop:
                count = part.length if isinstance(part.length, int) else stop
                found += [np.array([start]), start + part.seams(min(count, stop - start))]
        seams = np.unique(np.concatenate(found))
        return seams[seams > 0]

    @property
    def footprints(self) -> tuple[Footprint, ...]:
        if not self.indexed or not isinstance(self.length, int):
            return super().footprints
        return tuple(
            replace(mark, cover=partial(_cover_of_part, mark, start, part.length), series=None)
            if mark.cover is not None
            else mark
            for part, start in zip(self.parts, self._starts.tolist(), strict=True)
            for mark in part.footprints
            if part.length
        )

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _ConcatenateStage(self, run, epoch, state)


def _cover_of_part(mark: Footprint, start: int, count: Any, index: Index) -> Cover:
    """Outside its own part, each position covers a row that no other does, in no group."""
    assert mark.cover is not None
    inside = np.clip(index - start, 0, count - 1)
    beyond = index - start - inside
    first, last, group = mark.cover(inside)
    alone = np.where(beyond < 0, first, last) + beyond
    outside = beyond != 0
    return Cover(
        np.where(outside, alone, first), np.where(outside, alone, last), group + np.sign(beyond)
    )


class _ConcatenateStage(UnaryStage):
    def __init__(self, node: Concatenate, run: Run, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.number, inner = resumed(state, 0, None)
        self.upstream = run.open(node.parts[self.number], epoch, inner)

    def read(self, count: int) -> Chunk | None:
        while (chunk := self.upstream.read(count)) is None:
            if self.number == len(self.node.parts) - 1:
                return None
            self.upstream.close()
            self.number += 1
            self.upstream = self.run.open(self.node.parts[self.number], self.epoch, None)
        return Chunk(self.node.watches[self.number](chunk.block), chunk.origins)

    def state(self) -> State:
        return (self.number, self.upstream.state())
