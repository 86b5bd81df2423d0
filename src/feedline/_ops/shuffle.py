"""`shuffle`: a permutation of an indexed plan, or a buffer on a stream."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.length import LONGEST
from feedline._core.node import Node, Source, earlier_alike, walk
from feedline._core.origin import here
from feedline._core.positions import Passes, Positions
from feedline._core.remap import Remap
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.seeds import FileOrder, Purpose, Seed
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Index
from feedline._kernels.hashing import combine_each
from feedline._kernels.permutation import permute
from feedline._ops.shuffle_buffer import BufferStage
from feedline.errors import PlanError


def shuffle(
    self: D,
    buffer_size: int | None = None,
    *,
    seed: int | None = None,
    reshuffle_each_iteration: bool = True,
) -> D:
    """Gives the elements in a random order, a new one in each epoch.

    An indexed dataset is permuted as a whole in constant memory, whatever `buffer_size` says.
    A stream goes through a buffer of `buffer_size` elements. After `repeat`, each pass is
    shuffled on its own. Without a `seed` one is drawn now, which `explain()` shows.

    >>> sorted(fl.range(4).shuffle(seed=0).to_numpy().tolist())
    [0, 1, 2, 3]
    """
    plan = self._plan
    if buffer_size is not None:
        buffer_size = whole_number(buffer_size, "buffer_size", "shuffle")
    reshuffle = flag(reshuffle_each_iteration, "reshuffle_each_iteration", "shuffle")
    node = Shuffle(plan, buffer_size, reshuffle, seed=Seed.of(seed, "shuffle"))
    if buffer_size is None and not node.indexed:
        stream = next((step for step in walk(plan) if not step.indexed), None)
        cause = f"{stream.label} makes a stream" if stream else "its input is endless"
        raise PlanError(
            f"{here('shuffle()')} needs a buffer_size, because {cause}.\n"
            "  Give one, as in shuffle(10_000), or shuffle earlier to permute all rows."
        )
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Remap):
    buffer_size: int | None
    reshuffle: bool

    name = "shuffle"
    purpose: ClassVar[Purpose] = Purpose.SHUFFLE

    def arguments(self) -> str:
        size = "" if self.buffer_size is None else f"{self.buffer_size}, "
        return f"{size}{self.seed}{'' if self.reshuffle else ', reshuffle_each_iteration=False'}"

    def notes(self) -> list[str]:
        if not self.indexed or (self.buffer_size is None and self.passes is None):
            return []
        return [f"Permutes {'each pass' if self.passes else 'the whole epoch'}, with no buffer."]

    def settings(self) -> dict[str, Any]:
        buffer = {} if self.indexed else {"buffer_size": self.buffer_size}
        return {**buffer, "reshuffle_each_iteration": self.reshuffle}

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.PERMUTATION, by_epoch=self.reshuffle)

    @cached_property
    def indexed(self) -> bool:
        return self.input.indexed and (isinstance(self.length, int) or self.passes is not None)

    @cached_property
    def passes(self) -> Passes | None:
        return self.input.passes

    def _key(self, purpose: Purpose, part: int) -> int:
        assert self.seed is not None
        return self.seed.key(purpose, earlier_alike(self), part)

    def _permute(self, at: Positions, size: int) -> Index:
        return permute(at.index, size, combine_each(self._key(Purpose.SHUFFLE, size), at.epochs))

    def input_positions(self, at: Positions) -> Positions:
        keyed = at if self.reshuffle else Positions.of(at.index, 0)
        end = self.length if isinstance(self.length, int) else LONGEST
        if self.passes is None:
            return at.moved(self._permute(keyed, end))
        _, within = self.passes.locate(keyed)
        # `take` and `skip` may have cut the first and the last pass short.
        starts = np.maximum(at.index - within.index, 0)
        sizes = at.index + np.minimum(self.passes.length - within.index, end - at.index) - starts
        within = within.moved(at.index - starts)
        done = np.zeros(len(at), bool)
        while not done.all():
            size = int(sizes[done.argmin()])
            same = sizes == size
            starts[same] += self._permute(within.pick(same), size)
            done |= same
        return at.moved(starts)

    @cached_property
    def _stream(self) -> Node:
        order = FileOrder(self._key(Purpose.FILES, 0), self.reshuffle)
        return _with_file_order(self.input, order)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        assert self.buffer_size is not None
        key = self._key(Purpose.BUFFER, epoch if self.reshuffle else 0)
        return BufferStage(partial(run.open, self._stream, epoch), self.buffer_size, key, state)


def _with_file_order(node: Node, order: FileOrder) -> Node:
    """The same elements, with the files of its streams in a random order where that is possible."""
    if isinstance(node, Source):
        return node.with_file_order(order) or node
    inputs = [
        _with_file_order(n, order) if node.row_mapping.ignores_order else n for n in node.inputs
    ]
    return node if inputs == list(node.inputs) else node.with_inputs(inputs)
