"""The stream of a `mix` whose datasets are not all indexed."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from feedline._core.blocks import interleaved
from feedline._core.node import most_at_once
from feedline._core.positions import LONGEST, NO_ROWS
from feedline._core.stage import MOST_AT_ONCE, Chunk, Run, Stage, State, resumed
from feedline._core.structure import Index
from feedline._ops.combining.joining import Joined
from feedline._ops.combining.mix_order import WINDOW, Phases, Shares
from feedline._ops.streams import BufferedInput
from feedline.errors import PlanError

Schedule = Sequence[tuple[int, Sequence[float]]]
"""Weights, each with the position in the epoch up to which they hold."""


def empty_source(step: str, number: int, cause: str) -> PlanError:
    return PlanError(
        f"{step} cannot draw from dataset {number}, which is empty: {cause}.\n"
        "  Leave it out, or give it the weight 0. explain() shows what leaves each step."
    )


class MixStage(Stage):
    """Gathers a span of whole windows at a time.

    Its state is where the span starts, in the phase and in each source, and what is given of it.
    """

    def __init__(
        self,
        node: Joined,
        schedule: Schedule,
        stops_at_first: bool,
        key: int,
        run: Run,
        epoch: int,
        state: State,
    ) -> None:
        self.node, self.stops_at_first, self.keys = node, stops_at_first, np.array([key], np.uint64)
        start = (0, 0, [(None, 0) if weight else None for weight in schedule[0][1]])
        self.mark, self.given = resumed(state, start, 0)
        self.phase_start, self.position, states = self.mark
        self.states, self.schedule = list(states), schedule
        self.opens = [partial(run.open, part, epoch) for part in node.inputs]
        self.sources: dict[int, BufferedInput] = {}
        self.out: Chunk | None = None
        self.most = most_at_once(node)
        self._open_sources()
        self._start_phase()

    @property
    def next_position(self) -> int:
        """In the epoch."""
        return int(self.mark[0] + self.mark[1] + self.given)

    def _open_sources(self) -> None:
        """Those that have a weight now. One that has lost its weight keeps its state."""
        self.close()
        self.until, weights = next(pair for pair in self.schedule if pair[0] > self.phase_start)
        self.weights = np.array(weights, np.float64)
        self.sources = {
            number: BufferedInput(open_part, inner)
            for number, (open_part, inner) in enumerate(zip(self.opens, self.states, strict=True))
            if inner is not None and weights[number]
        }

    def _change_weights(self) -> None:
        past = [weights for until, weights in self.schedule if until <= self.until]
        for number, weights in enumerate(zip(*past, strict=True)):
            if not any(weights):
                self.states[number] = (None, 0)
        self._open_sources()

    def _start_phase(self) -> None:
        self.size, self.turns, self.turns_start = LONGEST, NO_ROWS, self.position
        self.sizes: dict[int, int] = {}
        self.unseen = list(self.sources)
        if self.sources:
            self.shares = Shares(self.weights * [state is not None for state in self.states])
            self.counts = self.shares.counts(self.position).tolist()

    def read(self, count: int) -> Chunk | None:
        while self.out is None or self.given >= len(self.out):
            if self.position >= min(self.size, self.until - self.phase_start):
                self._end_phase()
            if not self.sources:
                return None
            mark = (self.phase_start, self.position, tuple(self.states))
            out = self._gather(min(-(-count // WINDOW) * WINDOW, self.most))
            self.given -= 0 if self.out is None else len(self.out)
            self.mark, self.out = mark, out
        start, self.given = self.given, min(self.given + count, len(self.out))
        return self.out.slice(start, self.given)

    def _end_phase(self) -> None:
        ended = [n for n, source in self.sources.items() if source.ended and not source.held]
        is_over = self.stops_at_first and bool(ended)
        for number in list(self.sources) if is_over else ended:
            self.sources.pop(number).close()
            self.states[number] = None
        self.phase_start, self.position = self.phase_start + self.position, 0
        if self.phase_start == self.until and not is_over:
            self._change_weights()
        self._start_phase()

    def _gather(self, span: int) -> Chunk:
        while self.unseen:
            self._look_ahead(self.unseen.pop(0), 0)
        turns = self._turns(span)
        for number, count in _tally(turns):
            self._look_ahead(number, count)
        if not len(self.turns):  # A source's end came into view.
            turns = self._turns(span)
        turns = turns[: self.until - self.phase_start - self.position]
        chunks = []
        for number, count in _tally(turns):
            chunk = self.sources[number].take(count)
            chunks.append(chunk.holding(self.node.spec_checks[number](chunk.block)))
            self.states[number] = self.sources[number].state()
            self.counts[number] += count
        self.position += len(turns)
        origins = np.empty((len(turns), *chunks[0].origins.shape[1:]), np.int64)
        origins[np.argsort(turns, kind="stable")] = np.concatenate([c.origins for c in chunks])
        return Chunk(interleaved([chunk.block for chunk in chunks], turns), origins)

    def _look_ahead(self, number: int, count: int) -> None:
        """One more than is needed, so that an end is seen before the window that it changes."""
        held = self.sources[number].fill(count + 1)
        if held > count or number in self.sizes:
            return
        if not held + self.counts[number]:
            cause = f"{self.node.inputs[number].label} gave nothing"
            raise empty_source(self.node.label, number, cause)
        self.sizes[number] = self.counts[number] + held
        self.size, self.turns = self.shares.end(self.sizes), NO_ROWS

    def _turns(self, span: int) -> Index:
        """The source of each of the next elements, which is worked out for many spans at once."""
        stop = min(self.position + span, self.size)
        if stop > self.turns_start + len(self.turns):
            index = np.arange(self.position, min(self.position + MOST_AT_ONCE, self.size))
            phase = Phases.single(self.shares, self.phase_start, self.size)
            self.turns = phase.locate(self.phase_start + index, self.keys)[0]
            self.turns_start = self.position
        return self.turns[self.position - self.turns_start : stop - self.turns_start]

    def state(self) -> State:
        return (self.mark, self.given)

    def close(self) -> None:
        for source in self.sources.values():
            source.close()


def _tally(turns: Index) -> list[tuple[int, int]]:
    counts = np.bincount(turns)
    used = np.flatnonzero(counts)
    return list(zip(used.tolist(), counts[used].tolist(), strict=True))
