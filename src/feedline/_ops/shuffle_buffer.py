"""The buffer that shuffles a stream. Its order is a stored format: see docs/formats.md.

Each round fills the buffer, permutes it and gives out a quarter, so rows move a block at a time.
Which slot holds which element follows from the round alone. The state therefore needs no rows,
only the input's state from the round in which the oldest buffered element came in.
"""

from collections.abc import Callable

import numpy as np

from feedline._core.indexing import NO_ROWS
from feedline._core.stage import (
    MOST_AT_ONCE,
    Chunk,
    Stage,
    State,
    UnaryStage,
    joined_chunks,
    resumed,
)
from feedline._kernels.hashing import combine
from feedline._kernels.permutation import permute
from feedline.errors import StateError

_LOST = -1


class BufferStage(UnaryStage):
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
