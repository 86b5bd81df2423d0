"""`fl.mix`, of indexed datasets and of streams, which give the same order."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import one_of
from feedline._core.blocks import interleaved
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable, D
from feedline._core.emptiness import emptied_by
from feedline._core.node import Node, earlier_alike, most_at_once, unit_of
from feedline._core.origin import here
from feedline._core.positions import LONGEST, NO_ROWS, Endless, Length, Positions, Unknown
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.seeds import Purpose, Seed
from feedline._core.stage import MOST_AT_ONCE, Chunk, Run, Stage, State, resumed
from feedline._core.structure import Index
from feedline._kernels.hashing import combine, combine_each
from feedline._ops.combining.joining import Joined, by_part
from feedline._ops.combining.mix_order import WINDOW, AllPhases, Phases, Shares
from feedline._ops.repeat import Repeat
from feedline._ops.streams import BufferedInput
from feedline.errors import PlanError

# Keeps the arithmetic on positions within the processor's cache.
_LOCATED_AT_ONCE = 8192
Schedule = Sequence[tuple[int, Sequence[float]]]
"""Weights, each with the position in the epoch up to which they hold."""


def mix(
    datasets: Iterable[D],
    weights: Iterable[float] | None = None,
    *,
    seed: int | None = None,
    stop: str = "all",
    check_names: bool = True,
) -> D:
    """Draws each element from one of the datasets, in proportion to `weights` (by default equal).

    Each dataset keeps its own order. The result is indexed if they all are. `stop` says when an
    epoch ends:

    - `"all"`: when all have ended. One that ends drops out, so every element comes exactly once.
    - `"first"`: when the first one ends, so the weights hold throughout.
    - `"never"`: one that ends starts its next pass, as with `repeat()`.

    `check_names` is as in `concatenate`.

    >>> rare, common = fl.from_arrays([1, 1]), fl.from_arrays([0] * 6)
    >>> sorted(fl.mix([rare.repeat(), common], stop="first", seed=0).to_numpy().tolist())
    [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1]
    """
    step = here("mix")
    members = _checked_datasets(datasets, step)
    shares = _checked_weights(weights, len(members), step)
    stop = one_of(stop, "stop", "mix", "all", "first", "never")
    parts = [member._plan for member in members]
    for number, part in enumerate(parts):
        if part.length == 0 and shares[number]:
            raise empty_source(step, number, f"{emptied_by(part).label} gives nothing")
    node = Mix(tuple(parts), shares, stop, seed=Seed.of(seed, "mix")).weighted(shares)
    node.check("mixing", check_names)
    if isinstance(node.length, int) and node.length >= LONGEST:
        raise PlanError(f"{step} gives more than 2**63 elements. Use stop='never'.")
    return members[0]._then(node, *members[1:])


def _listed(values: Any) -> list[Any] | None:
    """None for what has no order of its own, or is no collection."""
    if isinstance(values, (Chainable, Mapping, Set, str, bytes)) or getattr(values, "ndim", 1) != 1:
        return None
    return list(values) if isinstance(values, Iterable) else None


def _checked_datasets(datasets: Iterable[D], step: str) -> list[D]:
    members = _listed(datasets)
    if members and all(isinstance(member, Chainable) for member in members):
        return members
    found = type(datasets).__name__
    if members is not None:
        kinds = ", ".join(dict.fromkeys(type(member).__name__ for member in members))
        found = f"a list of {kinds or 'nothing'}"
    raise PlanError(
        f"{step} needs a list of datasets, but got {found}.\n"
        "  For example fl.mix([a, b], [0.7, 0.3]). Wrap arrays in fl.from_arrays."
    )


def _checked_weights(weights: Any, count: int, step: str) -> tuple[float, ...]:
    values = [1.0] * count if weights is None else _listed(weights)
    if values is None or not all(isinstance(value, Real) for value in values):
        raise PlanError(f"{step} needs weights to be a list of numbers, not {weights!r}.")
    if len(values) != count:
        raise PlanError(
            f"{step} got {len(values):,} weights for {count:,} datasets.\n  Give one for each."
        )
    shares = tuple(map(float, values))
    for number, share in enumerate(shares):
        if not 0 <= share < float("inf"):
            raise PlanError(
                f"{step} needs weights that are finite and not negative, but weight {number} is "
                f"{share:g}."
            )
    if not any(shares):
        raise PlanError(f"{step} has nothing to draw from: every weight is zero.")
    if min(filter(None, shares)) < max(shares) * 2.0**-32:
        raise PlanError(
            f"{step} cannot keep weights as far apart as {min(filter(None, shares)):g} and "
            f"{max(shares):g}.\n  Give the weight 0 to a dataset that is to be left out."
        )
    return shares


class _Restart(Repeat):
    """The `repeat` that `stop="never"` stands for."""

    @property
    def label(self) -> str:
        return f"mix(stop='never') at {self.origin}"


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Joined):
    """Draws each element from one of its parts, in proportion to their weights."""

    weights: tuple[float, ...]
    stop: str

    name = "mix"
    purpose: ClassVar[Purpose] = Purpose.MIX

    def arguments(self) -> str:
        shown = ", ".join(f"{weight:g}" for weight in self.weights[:6])
        return f"[{shown}{', ...' * (len(self.weights) > 6)}], {self.seed}, stop={self.stop!r}"

    def notes(self) -> list[str]:
        sizes, total = self._sizes, self.length
        if self.stop == "first" and isinstance(total, int):
            counts = self._shares.counts(total)
            unread = sum(size - int(counts[number]) for number, size in sizes.items())
            return [f"Leaves out the last {unread:,} {unit_of(self)} of the others."] * bool(unread)
        if self.stop == "all" and sizes and not self._unknown:
            first = self._shares.end(sizes)
            if not isinstance(total, int) or first < 0.99 * total:
                return [
                    f"The weights hold for {first:,} {unit_of(self)}; then a dataset has ended."
                ]
        return []

    def settings(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "stop": self.stop}

    def weighted(self, weights: Sequence[float]) -> "Mix":
        """The same datasets with these weights. With `stop="never"`, those that have one repeat."""
        parts = [part.input if isinstance(part, _Restart) else part for part in self.parts]
        for number, part in enumerate(parts):
            if self.stop == "never" and weights[number] and not isinstance(part.length, Endless):
                parts[number] = _Restart(part, None, origin=self.origin)
        return replace(self, parts=tuple(parts), weights=tuple(weights))

    def given_before(self, position: int, epoch: int) -> list[int]:
        """How many of the elements before `position` each indexed part gives."""
        phases = self._phases.up_to(max(position - 1, 0))
        start, counts = phases.window_before(position)
        which, _ = self._locate(Positions.between(start, position, epoch))
        given: list[int] = (counts + np.bincount(which, minlength=len(counts))).tolist()
        return given

    @cached_property
    def giving(self) -> dict[int, Node]:
        return {number: part for number, part in enumerate(self.parts) if self.weights[number]}

    @cached_property
    def _sizes(self) -> dict[int, int]:
        return {i: part.length for i, part in self.giving.items() if isinstance(part.length, int)}

    @property
    def _unknown(self) -> list[Unknown]:
        return [part.length for part in self.giving.values() if isinstance(part.length, Unknown)]

    @cached_property
    def _shares(self) -> Shares:
        return Shares(np.array(self.weights))

    @cached_property
    def length(self) -> Length:
        endless = [p.length for p in self.giving.values() if isinstance(p.length, Endless)]
        if endless and (self.stop != "first" or len(endless) == len(self.giving)):
            return endless[0]
        if self._unknown:
            return self._unknown[0]
        return self._shares.end(self._sizes) if self.stop == "first" else sum(self._sizes.values())

    @cached_property
    def _phases(self) -> AllPhases:
        return AllPhases(self.weights, self._sizes)

    @property
    def key(self) -> int:
        assert self.seed is not None
        return self.seed.key(Purpose.MIX, earlier_alike(self))

    def _locate(self, at: Positions) -> tuple[Index, list[tuple[int, Positions]]]:
        which, rows = np.empty(len(at), np.int64), np.empty(len(at), np.int64)
        phases = self._phases.up_to(int(at.index.max(initial=0)))
        for start in range(0, len(at), _LOCATED_AT_ONCE):
            cut = slice(start, start + _LOCATED_AT_ONCE)
            some = at.pick(cut)
            keys = combine_each(self.key, some.epochs)
            which[cut], rows[cut] = phases.locate(some.index, keys)
        # NumPy sorts integers of up to 16 bits by radix, which is several times faster.
        which = which.astype(np.min_scalar_type(len(self.parts)))
        return which, by_part(at.moved(rows), which)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return self.stage([(LONGEST, self.weights)], run, epoch, state)

    def stage(self, schedule: Schedule, run: Run, epoch: int, state: State) -> Stage:
        return MixStage(self, schedule, run, epoch, state)

    @property
    def row_mapping(self) -> RowMapping:
        # If it stops at the first end, another order would leave out other rows.
        return RowMapping(Kind.PERMUTATION, by_epoch=True, ignores_order=self.stop != "first")


def empty_source(step: str, number: int, cause: str) -> PlanError:
    return PlanError(
        f"{step} cannot draw from dataset {number}, which is empty: {cause}.\n"
        "  Leave it out, or give it the weight 0. explain() shows what leaves each step."
    )


class MixStage(Stage):
    """Gathers a span of whole windows at a time.

    Its state is where the span starts, in the phase and in each source, and what is given of it.
    """

    def __init__(self, node: Mix, schedule: Schedule, run: Run, epoch: int, state: State) -> None:
        self.node, self.keys = node, np.array([combine(node.key, epoch)], np.uint64)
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
        is_over = self.node.stop == "first" and bool(ended)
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
        if held > count:
            return
        if not held + self.counts[number]:
            cause = f"{self.node.inputs[number].label} gave nothing"
            raise empty_source(self.node.label, number, cause)
        if (end := self.shares.end_of(number, self.counts[number] + held)) < self.size:
            self.size, self.turns = end, NO_ROWS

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
