"""`concatenate`."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable, D
from feedline._core.origin import here
from feedline._core.positions import LONGEST, NO_ROWS, Endless, Length, Positions, offsets_of
from feedline._core.row_mapping import Cover, Footprint, Kind, RowMapping, Series, first_scrambled
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage, resumed
from feedline._core.structure import Index
from feedline._ops.combining.joining import Joined, by_part
from feedline.errors import PlanError

_AS_FOR_THE_PAIR = ("length", "indexed", "world", "known_specs", "meanings")


def concatenate(self: D, dataset: Chainable, *, check_names: bool = True) -> D:
    """This dataset's elements, and then those of `dataset`.

    Both need the same fields and dtypes. Sizes may differ. Their `class_names`, and the columns of
    an x from `as_supervised`, must be in the same order, unless `check_names` is false.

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
    node, pair = Concatenate(tuple(chain.from_iterable(sides))), Concatenate((first, second))
    try:
        pair.check("concatenating", check_names)
    except PlanError:
        pair = node
    if pair is node:
        node.check("concatenating", check_names)  # It numbers the datasets as the user would.
    # What the two sides know already is not worked out again from all of their parts.
    vars(node).update({name: getattr(pair, name) for name in _AS_FOR_THE_PAIR})
    if isinstance(node.length, int) and node.length > LONGEST:
        raise PlanError(f"{step} gives more than 2**63 elements.")
    return self._then(node, dataset)


class Concatenate(Joined):
    """The elements of each part in turn."""

    name = "concatenate"
    row_mapping = RowMapping(Kind.JOIN)

    @cached_property
    def length(self) -> Length:
        lengths = [part.length for part in self.parts]
        open_ended = [length for length in lengths if not isinstance(length, int)]
        if open_ended:
            return open_ended[-1] if isinstance(open_ended[-1], Endless) else open_ended[0]
        return sum(length for length in lengths if isinstance(length, int))

    @property
    def batch_depth(self) -> int:
        return self.parts[0].batch_depth

    @cached_property
    def _starts(self) -> Index:
        return offsets_of(np.array([part.length for part in self.parts[:-1]], np.int64))

    def _locate(self, at: Positions) -> tuple[Index, list[tuple[int, Positions]]]:
        which = np.searchsorted(self._starts, at.index, side="right") - 1
        return which, by_part(at.moved(at.index - self._starts[which]), which)

    @property
    def series(self) -> Series:
        return Series(self._scrambled_by, self._seams, self._footprints)

    @cached_property
    def _scrambled_by(self) -> str | None:
        return first_scrambled(part.series for part in self.parts)

    def _seams(self, stop: int) -> Index:
        found = [NO_ROWS]
        for part, start in zip(self.parts, self._starts.tolist(), strict=True):
            if start < stop:
                count = part.length if isinstance(part.length, int) else stop
                found += [np.array([start]), start + part.series.seams(min(count, stop - start))]
        seams = np.unique(np.concatenate(found))
        return seams[seams > 0]

    @cached_property
    def _footprints(self) -> tuple[Footprint, ...]:
        if not self.indexed or not isinstance(self.length, int):
            return super().series.footprints
        parts = [part for part in self.parts if part.length]
        marks = [part.series.footprints for part in parts]
        lost = [mark for own in marks for mark in own if mark.cover is None]
        # A part has several after `zip`. The first of each part are joined, then the second.
        layers = zip_longest(*([mark for mark in own if mark.cover] for own in marks))
        sizes = np.array([part.length for part in parts], np.int64)
        return (*lost, *(_joined_footprint(layer, sizes) for layer in layers))

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _ConcatenateStage(self, run, epoch, state)


def _joined_footprint(marks: Sequence[Footprint | None], sizes: Index) -> Footprint:
    """That of consecutive parts of these sizes, which cover different rows."""
    offsets, shifts = offsets_of(sizes), np.zeros((len(marks) + 1, 2), np.int64)
    for number, mark in enumerate(marks):
        end = _cover(mark, sizes[number : number + 1] - 1)
        starts_group = any(one and one.grouped for one in marks[number : number + 2])
        shifts[number + 1] = shifts[number] + (end.last[0] + 1, end.group[0] + starts_group)
    present = [mark for mark in marks if mark is not None]
    return Footprint(
        next((mark for mark in present if mark.overlapping), present[0]).step,
        partial(_joined_cover, marks, offsets, shifts),
        any(mark.overlapping for mark in present),
        any(mark.grouped for mark in present),
    )


def _joined_cover(
    marks: Sequence[Footprint | None], offsets: Index, shifts: Index, index: Index
) -> Cover:
    which = np.searchsorted(offsets[:-1], index, side="right") - 1
    cover = np.empty((3, len(index)), np.int64)
    for number, places in by_part(Positions.between(0, len(index)), which):
        cover[:, places.index] = _cover(marks[number], index[places.index] - offsets[number])
    return Cover(*(cover + shifts[which][:, [0, 0, 1]].T))


def _cover(mark: Footprint | None, index: Index) -> Cover:
    """Without windows, each element covers a row of its own."""
    return mark.cover(index) if mark and mark.cover else Cover(index, index, np.zeros_like(index))


class _ConcatenateStage(UnaryStage):
    """Reads one part after another, where some are streams."""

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
        return Chunk(self.node.spec_checks[self.number](chunk.block), chunk.origins)

    def state(self) -> State:
        return (self.number, self.upstream.state())
