"""`shuffle`: a permutation of an indexed plan, or a buffer on a stream.

Both orders are stored formats: see docs/formats.md.

Each round fills the buffer, permutes it and gives out a quarter, so rows move a block at a time.
Which slot holds which element follows from the round alone. The state therefore needs no rows,
only the input's state from the round in which the oldest buffered element came in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.bases import Remap
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, Source, earlier_alike, walk
from feedline._core.origin import here
from feedline._core.positions import LONGEST, NO_ROWS, Passes, Positions, changes
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.seeds import FileOrder, Purpose, Seed
from feedline._core.stage import (
    MOST_AT_ONCE,
    Chunk,
    Run,
    Stage,
    State,
    UnaryStage,
    joined_chunks,
    resumed,
)
from feedline._core.structure import Index
from feedline._kernels.hashing import combine, combine_each, permute
from feedline._ops.chunking.shuffle_chunks import refuse_scattering
from feedline.errors import PlanError, StateError

_LOST = -1


class BufferStage(UnaryStage):
    """Shuffles a stream within a buffer, a round at a time."""

    def __init__(
        self, open_input: Callable[[State], Stage], size: int, key: int, state: State
    ) -> None:
        self.size, self.turnover, self.key = size, -(-size // 4), key
        self.oldest, self.oldest_mark, self.round, self.given = resumed(state, 0, None, 0, 0)
        self.upstream = open_input(self.oldest_mark)
        self.marks: dict[int, State] = {}
        self.held: Chunk | None = None
        self.entered = NO_ROWS
        self.out: Chunk | None = None
        self.next_pass: tuple[State, Chunk] | None = None
        self.started = False

    def read(self, count: int) -> Chunk | None:
        if not self.started:
            self._catch_up()
        while self.out is not None and self.given >= len(self.out):
            if not self._play(0 if self.held is None else self.round + 1):
                return None
            self.given = 0
        if self.out is None:
            return None
        start, self.given = self.given, min(self.given + count, len(self.out))
        return self.out.slice(start, self.given)

    def _catch_up(self) -> None:
        """Replays the rounds since the oldest element that is still to come."""
        self.started = True
        oldest, goal = self.oldest, self.round
        for number in range(oldest, goal + 1):
            if not self._play(number) or (number < goal and self.held is None):
                self.oldest = _LOST if self.given else oldest
                break
        if self.oldest != oldest:
            raise StateError("The stream is shorter than it was when the state was saved.")

    def _play(self, number: int) -> bool:
        """Round `number` of the current pass. False if there is nothing left to give."""
        resumes = number > 0 and self.held is None
        kept = self.size - self.turnover if resumes else len(self.entered)
        if number == 0:
            self.marks.clear()
        self.marks[number], incoming = self._fill(self.size - kept)
        if resumes and incoming:
            # What came in before has left by the round that we resume in: any rows will do.
            self.held = incoming[0].take(np.zeros(kept, np.int64))
            self.entered = np.full(kept, _LOST, np.int64)
        parts = ([] if self.held is None else [self.held]) + incoming
        if not sum(map(len, parts)):
            # With nothing held back, a pass can end exactly between two rounds.
            self.held = None
            return self.next_pass is not None and self._play(0)
        pool = joined_chunks(parts)
        entered = np.append(self.entered, np.full(len(pool) - len(self.entered), number))
        key = np.array([combine(combine(self.key, pool.pass_id), number)], np.uint64)
        order = permute(np.arange(len(pool), dtype=np.int64), len(pool), key)
        leaving = self.turnover if len(pool) == self.size else len(pool)
        self.out = _settled(pool.take(order[:leaving]))
        self.held = _settled(pool.take(order[leaving:])) if len(pool) == self.size else None
        self.entered = entered[order[leaving:]]
        self.round, self.oldest = number, int(entered.min())
        self.marks = {n: mark for n, mark in self.marks.items() if n >= self.oldest}
        self.oldest_mark = self.marks.get(self.oldest)
        return True

    def _fill(self, wanted: int) -> tuple[State, list[Chunk]]:
        """The input's state, and the elements that follow it, up to the end of their pass."""
        mark, chunks = self.upstream.state(), []
        if self.next_pass is not None:
            (mark, first), self.next_pass = self.next_pass, None
            chunks, wanted = [first], wanted - len(first)
        while wanted:
            before = self.upstream.state()
            if (chunk := self.upstream.read(min(wanted, MOST_AT_ONCE))) is None:
                break
            current = chunks[0] if chunks else self.held
            if current is not None and chunk.pass_id != current.pass_id:
                self.next_pass = before, _settled(chunk)
                break
            chunks.append(_settled(chunk))
            wanted -= len(chunk)
        return mark, chunks

    def state(self) -> State:
        return (self.oldest, self.oldest_mark, self.round, self.given)


def _settled(chunk: Chunk) -> Chunk:
    """With its functions run, so that it keeps no block alive but its own."""
    return chunk.holding(chunk.block.computed())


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
    if node.indexed:
        refuse_scattering(plan, here("shuffle"))
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Remap):
    """Permutes an indexed input, or puts a stream through a buffer."""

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
        key = self._key(Purpose.SHUFFLE, size)
        if len(at.epochs) <= 1:
            return permute(at.index, size, combine_each(key, at.epochs))
        bounds = np.concatenate([[0], changes(at.epochs), [len(at)]])
        keys = combine_each(key, at.epochs[bounds[:-1]])
        return permute(at.index, size, np.repeat(keys, np.diff(bounds)))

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
