"""`flat_map` and `interleave`.

For each open inner dataset, the state holds the input's state from just before the element that
made it, and the inner dataset's own state. Resuming calls the function again for those elements.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import flag, function, function_name, whole_number
from feedline._core.bases import ByContent
from feedline._core.blocks import Block, interleaved
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable, D
from feedline._core.digest import digest
from feedline._core.node import Node, most_at_once, walk
from feedline._core.parallelism import AUTOTUNE, is_autotune, parallel_calls
from feedline._core.passes import optimised, rewrite
from feedline._core.positions import LONGEST
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.seeds import Seed
from feedline._core.stage import MOST_AT_ONCE, Chunk, Run, Stage, State, resumed
from feedline._core.structure import Index, Path
from feedline._core.user_code import raise_with_context, watched
from feedline._core.values import own
from feedline._kernels.hashing import combine
from feedline._ops.combining.joining import CommonSpec, SpecCheck
from feedline._ops.no_progress import NoProgressGuard
from feedline._ops.streams import BufferedInput, InnerRun, stream_is_shorter
from feedline._runtime.background import BackgroundStage
from feedline._runtime.limits import usable_cores
from feedline._runtime.looking import first_elements, observed_spec
from feedline._runtime.threads import Workers
from feedline.errors import PlanError, StateError, printable

_CYCLE_LENGTH = 4
"""The default decides the order, so it is the same on every machine and in every release."""
_MOST_IN_CYCLE = 1 << 16
_OBSERVED, _SEARCHED = 2, 64


class InnerPlans:
    """Calls the user's function for an element, and makes the dataset that it returns resumable."""

    def __init__(self, fn: Callable[..., Any], step: str) -> None:
        self.fn, self.step = fn, step
        self._drawn_inside: set[str] = set()

    def of(self, element: Any, number: int, source: Callable[[], str]) -> Node:
        """The plan for input element `number`: the same one in every process."""
        # The function may change its argument in place, and may have to be called twice.
        spare = own(element)
        plan = self._call(element, source)
        unseeded = _unseeded(plan)
        if not unseeded:
            return plan
        # A second call tells the seeds that the function draws from those that it shares.
        origins = {node.origin for node in unseeded.values()}
        again = {} if origins <= self._drawn_inside else _unseeded(self._call(spare, source))
        for seed, node in unseeded.items():
            if seed in again or not node.row_mapping.adopts_seed:
                raise PlanError(
                    f"{self.step} got a dataset from its function in which {node.name} at "
                    f"{node.origin} has no seed. Another process would draw another, so resuming "
                    f"would repeat some rows and miss others.\n  Give it one: {node.name}(seed=0)."
                )
        self._drawn_inside |= origins
        seeds = {seed: Seed(combine(number, i), drawn=False) for i, seed in enumerate(unseeded)}
        return rewrite(plan, lambda n: replace(n, seed=seeds[n.seed]) if n.seed in seeds else n)

    @watched(lambda at: (at.self.step, at.source()))
    def _call(self, element: Any, source: Callable[[], str]) -> Node:
        try:
            result = self.fn(*element) if isinstance(element, tuple) else self.fn(element)
        except Exception as error:
            raise_with_context(error, self.step, source())
        if not isinstance(result, Chainable):
            raise PlanError(
                f"{self.step} needs its function to return a dataset, but it returned "
                f"{type(result).__name__} for {source()}.\n"
                "  Wrap an array in fl.from_arrays, or a list in fl.from_sequence."
            )
        return result._plan


def _unseeded(plan: Node) -> dict[Seed, Node]:
    return {node.seed: node for node in walk(plan) if node.seed is not None and node.seed.drawn}


def signature(plan: Node) -> str:
    """What a saved state keeps of an inner dataset, to notice that it has changed."""
    steps = [
        (node.name, node.settings(), node.seed and node.seed.value, _known_length(node))
        for node in walk(plan)
        if node.decides_order
    ]
    return digest(json.dumps(steps, sort_keys=True))


def _known_length(node: Node) -> int | None:
    return node.length if isinstance(node.length, int) else None


@dataclass
class _Coming:
    """An input element whose dataset is not open yet."""

    number: int
    mark: State
    origin: Index
    pass_id: int
    make: Callable[[], Node]
    future: Future[Node] | None = None


class _Inner:
    """An open inner dataset."""

    def __init__(self, stage: InterleaveStage, coming: _Coming, plan: Node, state: State) -> None:
        self.number, self.mark, self.origin = coming.number, coming.mark, coming.origin
        self.signature, self.run = signature(plan), InnerRun(stage.run, len(stage.slots))
        self.step, self.source = stage.node.label, partial(stage.run.source_of, self.origin)
        opener = partial(self._open, optimised(plan), stage.epoch, bool(stage.calls))
        self.rows, self.most = BufferedInput(opener, state), most_at_once(plan)
        source = self.source  # A closure over `self` would be a cycle.
        self.watch = SpecCheck(stage.common, lambda: f"the one made from {source()}")

    def _open(self, plan: Node, epoch: int, parallel: bool, state: State) -> Stage:
        if not parallel or (plan.indexed and not any(n.calls_user_code for n in walk(plan))):
            return self.run.open(plan, epoch, state)  # It reads ahead by itself.
        ahead = 2 if plan.batch_depth else 256
        stage = BackgroundStage(self.run, plan, epoch, state, ahead=ahead)
        stage.start()
        return stage

    def fill(self, count: int) -> int:
        try:
            return self.rows.fill(count)
        except Exception as error:
            error.add_note(printable(f"In the dataset that {self.step} made from {self.source()}."))
            raise

    def take(self, count: int) -> Block:
        return self.watch(self.rows.take(count).block)

    def state(self) -> State:
        return (self.number, self.mark, self.signature, self.rows.state())

    def close(self) -> None:
        self.run.close()
        self.rows.close()


class InterleaveStage(Stage):
    """Keeps several inner datasets open, and takes a block from each in turn."""

    def __init__(self, node: Interleave, run: Run, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.plans, cycle_length = InnerPlans(node.fn, node.label), node.cycle_length
        self.block_length = node.block_length
        self.calls = usable_cores() if node.calls == AUTOTUNE else node.calls or 0
        self.common = CommonSpec(node.label)
        start = (0, None, 0, 0, [None] * cycle_length)
        self.number, self.mark, self.turn, self.used, slots = resumed(state, *start)
        self.states: list[State] = [None if slot is None else tuple(slot) for slot in slots]
        if len(slots) != cycle_length or self.turn not in range(cycle_length):
            raise StateError(f"The state is damaged: {node.label} has no position {state!r}.")
        self.slots: list[_Inner | None] = [None] * cycle_length
        self.upstream = run.open(node.input, epoch, self.mark)
        self.coming: deque[_Coming] = deque()
        self.workers = Workers(self.calls)
        self.failure: Exception | None = None
        self.started = self.input_ended = False

    def read(self, count: int) -> Chunk | None:
        if not self.started:
            self.started = True
            self._reopen()
        if (chunk := self._whole_rounds(count)) is not None:
            return chunk
        empty = NoProgressGuard(self.node.input, self.run, costly=True)
        while True:
            inner = self.slots[self.turn]
            if inner is None and (coming := self._next_element()) is not None:
                fix = "Check the function, or repeat afterwards."
                empty.check(self.node, "got {} empty datasets", fix)
                inner = self.slots[self.turn] = _Inner(self, coming, self._plan_of(coming), None)
                empty.note(1, coming.pass_id, coming.origin)
            if inner is None and not any(self.slots):
                return None
            if inner is not None:
                wanted = min(count, self.block_length - self.used, inner.most)
                if size := min(wanted, inner.fill(wanted)):
                    return self._from_one(inner, size)
                inner.close()
                self.slots[self.turn] = self.states[self.turn] = None
            self._pass_the_turn()

    def _from_one(self, inner: _Inner, size: int) -> Chunk:
        chunk = Chunk(inner.take(size), inner.origin[None].repeat(size, axis=0))
        self.states[self.turn] = inner.state()
        self.used += size
        if self.used == self.block_length:
            self._pass_the_turn()
        return chunk

    def _pass_the_turn(self) -> None:
        self.turn, self.used = (self.turn + 1) % len(self.slots), 0

    def _whole_rounds(self, count: int) -> Chunk | None:
        """Many turns at once, for as long as no dataset ends."""
        if self.used or count <= self.block_length:
            return None
        turns = [*range(self.turn, len(self.slots)), *range(self.turn)]
        inners = {turn: inner for turn in turns if (inner := self.slots[turn]) is not None}
        if not inners or (len(inners) < len(turns) and (self.coming or not self.input_ended)):
            return None
        count = min(count, *(inner.most for inner in inners.values()))
        size = count // (len(inners) * self.block_length) * self.block_length
        for inner in inners.values():
            size = min(size, inner.fill(size) // self.block_length * self.block_length)
        if not size:
            return None
        blocks = [inner.take(size) for inner in inners.values()]
        for turn, inner in inners.items():
            self.states[turn] = inner.state()
        which = np.arange(size * len(inners)) // self.block_length % len(inners)
        origins = np.array([inner.origin for inner in inners.values()])[which]
        return Chunk(interleaved(blocks, which), origins)

    def _next_element(self) -> _Coming | None:
        """With parallel calls, also starts the function on the elements after it."""
        while len(self.coming) <= self.calls and not self.input_ended and self.failure is None:
            try:
                coming = self._read_element(self.upstream, self.number)
            except Exception as error:
                self.failure = error
                break
            self.input_ended = coming is None
            if coming is not None:
                self.number, self.mark = self.number + 1, self.upstream.state()
                if self.calls and self.workers.usable:
                    coming.future = self.workers.submit(coming.make)
                self.coming.append(coming)
        if not self.coming and self.failure is not None:
            raise self.failure
        return self.coming.popleft() if self.coming else None

    def _read_element(self, stage: Stage, number: int) -> _Coming | None:
        mark, chunk = stage.state(), stage.read(1)
        if chunk is None:
            return None
        (element,), origin = chunk.block, chunk.origins[0]
        make = partial(self.plans.of, element, number, partial(self.run.source_of, origin))
        return _Coming(number, mark, origin, chunk.pass_id, make)

    def _plan_of(self, coming: _Coming) -> Node:
        if coming.future is not None and self.workers.running:
            return coming.future.result()
        return coming.make()

    def _reopen(self) -> None:
        """Finds the elements of the datasets that were open, in one reading where they are near."""
        saved = sorted((slot[0], turn) for turn, slot in enumerate(self.states) if slot is not None)
        stage: Any = None
        position = 0
        with ExitStack() as opened:
            for number, turn in saved:
                _, mark, expected, state = self.states[turn]
                if stage is None or number - position > MOST_AT_ONCE:
                    opened.close()
                    stage = self.run.open(self.node.input, self.epoch, mark)
                    opened.enter_context(closing(stage))
                    position = number
                stage.read_fully(number - position)
                coming, position = self._read_element(stage, number), number + 1
                if coming is None:
                    raise stream_is_shorter()
                if signature(plan := coming.make()) != expected:
                    raise StateError(
                        f"The state does not fit {self.node.label}: for "
                        f"{self.run.source_of(coming.origin)}, its function gives other steps or "
                        "data than when the state was saved.\n  The function must give the same "
                        "dataset each time. If the data has changed, start afresh with set_epoch."
                    )
                self.slots[turn] = _Inner(self, coming, plan, state)

    def state(self) -> State:
        head = self.coming[0] if self.coming else self
        return (head.number, head.mark, self.turn, self.used, tuple(self.states))

    def close(self) -> None:
        for coming in self.coming:
            if coming.future is not None and self.workers.usable:
                coming.future.cancel()
        self.workers.close()
        for inner in filter(None, self.slots):
            inner.close()
        self.upstream.close()


def flat_map(self: D, fn: Callable[..., Chainable]) -> D:
    """Makes a dataset of each element, and gives their elements one dataset after another.

    A tuple is unpacked into arguments. The result is a stream of unknown length. `fn` must
    give the same dataset whenever it gets the same element.

    >>> fl.range(1, 4).flat_map(fl.range).to_numpy()
    array([0, 0, 1, 0, 1, 2])
    """
    return self._then(FlatMap(self._plan, function(fn, "flat_map"), 1, LONGEST))


def interleave(
    self: D,
    fn: Callable[..., Chainable],
    cycle_length: int | None = None,
    block_length: int | None = None,
    num_parallel_calls: int | None = None,
    deterministic: bool | None = None,
) -> D:
    """As `flat_map`, but `cycle_length` datasets (4) take turns to give `block_length` (1) each.

    With `num_parallel_calls`, a number or `fl.AUTOTUNE`, threads call `fn` and read its
    datasets ahead. The order is that of tf.data, and never depends on timing, whatever
    `deterministic` says.

    >>> fl.range(3).interleave(lambda i: fl.from_arrays([i] * 3), 2, 2).to_numpy()
    array([0, 0, 1, 1, 0, 1, 2, 2, 2])
    """
    function(fn, "interleave")
    if cycle_length is None or is_autotune(cycle_length):
        cycle_length = _CYCLE_LENGTH
    cycle = whole_number(cycle_length, "cycle_length", "interleave", most=_MOST_IN_CYCLE)
    block = whole_number(1 if block_length is None else block_length, "block_length", "interleave")
    if deterministic is not None:
        flag(deterministic, "deterministic", "interleave")
    calls = parallel_calls(num_parallel_calls, "interleave")
    return self._then(Interleave(self._plan, fn, cycle, block, calls))


@dataclass(frozen=True, eq=False, repr=False)
class Interleave(ByContent):
    """Makes a dataset of each element, and gives their elements in turns."""

    fn: Callable[..., Any]
    cycle_length: int
    block_length: int
    calls: int | None = field(default=None, metadata={"affects_results": False})

    name = "interleave"
    spec_is_observed = True
    row_mapping = RowMapping(Kind.UNKNOWN, by_content=True, ignores_order=True)
    calls_user_code: ClassVar[bool] = True

    def arguments(self) -> str:
        return f"{function_name(self.fn)}, {self.cycle_length}, {self.block_length}"

    def settings(self) -> dict[str, Any]:
        return {"cycle_length": self.cycle_length, "block_length": self.block_length}

    @cached_property
    def _examples(self) -> list[Node]:
        """The first inner plans. Empty ones may have any spec, so they are the last resort."""
        plans, empty, found = InnerPlans(self.fn, self.label), list[Node](), list[Node]()
        for count in (_OBSERVED, _SEARCHED):
            elements = first_elements(self.input, count)
            for number in range(len(empty) + len(found), len(elements)):
                source = f"element {number} of {self.input.label}"
                plan = plans.of(elements[number], number, source.__str__)
                (found if first_elements(plan, 1) else empty).append(plan)
            if found:
                break
        return found or empty

    @cached_property
    def _traits(self) -> tuple[int, frozenset[Path]]:
        try:
            depth = max((plan.batch_depth for plan in self._examples), default=0)
            return depth, frozenset().union(*(plan.ragged_fields for plan in self._examples))
        except Exception:  # Reading raises it again, in its place among the elements.
            return 0, frozenset()

    @cached_property
    def spec(self) -> Any:
        if not self._examples:
            raise PlanError(f"{self.label} gets no element, so what it gives cannot be observed.")
        return observed_spec(self, [plan.spec for plan in self._examples])

    @property
    def batch_depth(self) -> int:
        return self._traits[0]

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return self._traits[1]

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return InterleaveStage(self, run, epoch, state)


class FlatMap(Interleave):
    """An `Interleave` that reads one inner dataset at a time."""

    name = "flat_map"

    def arguments(self) -> str:
        return function_name(self.fn)

    def settings(self) -> dict[str, Any]:
        return {}
