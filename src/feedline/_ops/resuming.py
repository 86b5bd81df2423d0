"""Loads a state, and carries its position over to a plan with another batch size or other weights.

The plan is first given the saved settings, so that all else is checked as strictly as ever. The
rest of the epoch then runs in a plan with `Changed` steps, which later states describe in turn.
Each acts in the epochs that its history names, as docs/formats.md defines. After a `repeat`, those
are single passes.

Throughout, `was` is a step in the plan of the loaded progress `old`, and `new` is that step with
the new settings. `step` is `was`, or the `Changed` step that follows it.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.blocks import Block, interleaved
from feedline._core.cached import cached_property
from feedline._core.node import Node, walk
from feedline._core.passes import rewrite
from feedline._core.positions import LONGEST, Length, Positions
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index
from feedline._ops.combining.concatenate import Concatenate
from feedline._ops.combining.joining import by_part
from feedline._ops.combining.mix import Mix
from feedline._ops.slicing import Skip, Take
from feedline._runtime import saved_state
from feedline._runtime.run import Iteration, Progress
from feedline._runtime.saved_state import Changed, changed_steps, is_within_epoch, links
from feedline.errors import StateError


def load(state: Any, plan: Node, *, strict: bool) -> tuple[Progress, int]:
    """As `saved_state.load`. The progress has `plan` itself, unless the epoch needs another."""
    state = saved_state.checked_form(state)
    seeds = [(node.seed, node.seed.value) for node in walk(plan) if node.seed is not None]
    try:
        try:
            saved_plan = _as_saved(plan, state["steps"], strict)
            _ = saved_plan.length
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise StateError(f"The state is damaged: a step does not fit ({error}).") from None
        progress, next_batch = saved_state.load(state, saved_plan)
        if not strict:
            progress = _carried_over(progress, plan)
    except BaseException:
        for seed, value in seeds:
            seed.value = value
        raise
    return progress, next_batch


def _changeable(settings: dict[str, Any]) -> dict[str, Any]:
    chosen = {key: settings[key] for key in saved_state.CHANGEABLE.intersection(settings)}
    return {key: tuple(v) if isinstance(v, list) else v for key, v in chosen.items()}


def _settings_of(node: Node) -> dict[str, Any]:
    return _changeable(node.settings()) if node.inputs else {}  # A source's would read its data.


def _as_saved(plan: Node, steps: list[dict[str, Any]], strict: bool) -> Node:
    """With the `Changed` steps of the state, and unless `strict`, with its settings."""
    saved = [
        (_changeable(step), following.get("history"))
        for step, following in zip(steps, [*steps[1:], {}], strict=True)
        if _changeable(step)
    ]
    if len(saved) != sum(bool(_settings_of(node)) for node in walk(plan)):
        return plan  # It is another pipeline, which loading will report.

    def restored(node: Node) -> Node:
        if not (own := _settings_of(node)):
            return node
        settings, history = saved.pop(0)
        if not strict and settings != own and settings.keys() == own.keys():
            node = _with_settings(node, settings)
        return _followed(node, history)

    return rewrite(plan, restored)


def _with_settings(node: Any, settings: dict[str, Any]) -> Any:
    if (weights := settings.get("weights")) is not None:
        return node.weighted(weights) if len(weights) == len(node.parts) else node
    if "batch_size" in settings:
        return replace(node, size=settings["batch_size"])
    sizes, budget = settings["bucket_batch_sizes"], settings["max_tokens"]
    return replace(node, rules=replace(node.rules, sizes=sizes, max_tokens=budget))


def _followed(node: Any, history: Any) -> Node:
    kind = Reweighted if "weights" in node.settings() else Realigned
    return node if history is None else kind(node, history, origin=node.origin)


def _carried_over(old: Progress, plan: Node) -> Progress:
    """The same place in `plan`, which differs from `old.plan` in changeable settings alone."""
    if not is_within_epoch(old):
        return Progress(plan, old.epoch)
    followers = {node.input: node for node in changed_steps(old.plan)}
    olds: Any = iter([node for node in walk(old.plan) if _settings_of(node)])
    position = old.position

    def changed(new: Any) -> Any:
        nonlocal position
        if not _settings_of(new):
            return new
        was = next(olds)
        step = followers.get(was, was)
        is_same = _settings_of(was) == _settings_of(new)
        if "weights" in was.settings():
            history = step.settings().get("history")
            return _followed(new, history) if is_same else _reweighted(old, step, was, new)
        if is_same and step is was:
            return new
        new, position = _realigned(old, step, was, new)
        return new

    plan = rewrite(plan, changed)
    if isinstance(plan.length, int):
        position = plan.length if old.position == old.plan.length else min(position, plan.length)
    return Progress(plan, old.epoch, position, old.stream)


def _refusal(step: Node, cause: str) -> StateError:
    return StateError(
        f"The settings of {step.label} cannot change within an epoch: {cause}.\n"
        "  Finish the epoch with the saved ones, or start afresh with set_epoch."
    )


def _later_steps(plan: Node, step: Node, new: Node, allows: Callable[[Node], Any]) -> list[Node]:
    """From the last of `plan` back to the one after `step`."""
    later = []
    while plan is not step:
        if len(plan.inputs) != 1 or not allows(plan):
            raise _refusal(new, f"{plan.label} follows it")
        later.append(plan)
        (plan,) = plan.inputs
    return later


def _keeps_positions(node: Node) -> bool:
    """Whether element `i` is made from element `i` of its input, or of a pass through that."""
    mapping = node.row_mapping
    is_one_to_one = mapping.kind is Kind.IDENTITY and not mapping.keeps_first_epoch
    return is_one_to_one or mapping.repeats_passes or mapping.keeps == "first"


def _traced(node: Node, at: Positions, is_goal: Callable[[Node], bool]) -> Iterator[Positions]:
    if is_goal(node):
        yield at
        return
    for source, rows in node.trace(at):
        yield from _traced(source, rows, is_goal)


def _realigned(old: Progress, step: Node, was: Any, new: Any) -> tuple[Node, int]:
    """The batching step that goes on from the first row that is still to come, and its position."""

    def allows(node: Node) -> bool:
        return _keeps_positions(node) and (node.indexed or not was.indexed)

    _later_steps(old.plan, step, new, allows)
    if "batch_size" not in was.settings():
        _require_same_buckets(was, new)
        return new, old.position
    before, count = (n.length if isinstance(n.length, int) else 0 for n in (was, new))
    passes, within = divmod(old.position, before or LONGEST)
    if not was.indexed:  # The state is that of the rows.
        return new, passes * count + within * was.size // new.size
    at = Positions.of([old.position], old.epoch)
    rows = next(_traced(old.plan, at, lambda node: node is was.input))
    if not len(rows) or old.position == old.plan.length:
        return new, passes * count
    epoch, row = int(rows.epochs[0]), int(rows.index[0])
    if row % new.size == 0:
        return new, passes * count + row // new.size
    new = Realigned(new, [epoch, row], origin=new.origin)
    return new, passes * count + new.first_position


def _require_same_buckets(was: Any, new: Any) -> None:
    """A state tells how far each bucket has been given, so each row must stay in its own."""
    budgets = was.rules.max_tokens, new.rules.max_tokens
    if budgets[0] == budgets[1]:
        return
    widths = was.chosen_widths if was.rules.boundaries is None else None
    all_fit = all(bucket.size for bucket in new.rules.buckets(widths))
    if None in budgets or new.options.truncate or not all_fit:
        raise _refusal(new, "with this max_tokens, rows would go to other buckets")


def _reweighted(old: Progress, step: Node, was: Mix, new: Mix) -> Node:
    """The mix that keeps the old weights as far as the steps after it have read."""

    def allows(node: Node) -> bool:
        mapping = node.row_mapping
        is_plain = mapping.kind in (Kind.GROUP, Kind.PERMUTATION) or mapping.by_content
        is_plain = is_plain and not mapping.cuts_windows
        return is_plain or mapping.keeps == "last" or _keeps_positions(node)

    later = _later_steps(old.plan, step, new, allows)
    is_permuted = any(n.indexed and n.row_mapping.kind is Kind.PERMUTATION for n in later)
    history, unchanged = [], [(LONGEST, was.weights)]
    for epoch, reached in _how_far_read(old, was, later).items():
        reached, start = LONGEST if is_permuted else reached, 0
        for until, weights in step.schedule(epoch) if isinstance(step, Reweighted) else unchanged:
            if start < reached:
                history.append([epoch, start := min(until, reached), list(weights)])
    if not history:
        return new
    changed = Reweighted(new, history, origin=new.origin)
    repeat = next((node for node in later if node.row_mapping.repeats_passes), None)
    lengths = {plan.length for plan in changed.plans.values()} if was.indexed else set()
    if repeat is not None and lengths - {was.length} | lengths - {new.length}:
        raise _refusal(new, f"they change the length of each pass of {repeat.label}")
    return changed


def _how_far_read(old: Progress, mix: Mix, later: list[Node]) -> dict[int, int]:
    """For each epoch of `mix` that the state draws on, the first position that it does not."""
    # Without the steps that read ahead, so that every rank finds the same.
    plan = rewrite(old.plan, lambda n: n.inputs[0] if _only_reads_ahead(n) else n)
    probe, state = _Probe(mix), old.position if plan.indexed else old.stream
    with closing(probe), closing(probe.open(plan, old.epoch, state)) as stage:
        # A step that holds rows back, as `pack` does, reads them again before its next element.
        if any(not node.indexed and not links(node) for node in later):
            stage.read(1)
    reached: dict[int, int] = {}
    for node, epoch, start, read in probe.opened:
        if not node.indexed:
            reached[epoch] = read.next_position
            continue
        stop = read.state()
        is_over = stop == node.length
        before = Positions.between(min(start, stop - is_over), stop, epoch)
        for at in _traced(node, before, probe.is_mix) if len(before) else ():
            reached |= dict.fromkeys(at.epochs.tolist(), LONGEST)
        if not is_over:
            at = next(_traced(node, Positions.of([stop], epoch), probe.is_mix))
            reached[int(at.epochs[0])] = int(at.index[0])
    return reached


def _only_reads_ahead(node: Node) -> bool:
    return node.row_mapping.passes_through and not node.decides_order


class _Probe(Iteration):
    """Notes the stages that read a mix, which give one element at a time and so no more."""

    def __init__(self, mix: Mix) -> None:
        super().__init__(only_looks=True)
        self.mix, self.opened = mix, list[tuple[Node, int, int, Any]]()

    def is_mix(self, node: Node) -> bool:
        """A step may read a copy of its input, which has the same seed."""
        return (node.input if isinstance(node, Reweighted) else node).seed is self.mix.seed

    def open(self, node: Node, epoch: int, state: State) -> Stage:
        stage = super().open(node, epoch, state)
        if not any(map(self.is_mix, walk(node) if node.indexed else [node])):
            return stage
        self.opened.append((node, epoch, state or 0, stage))
        return _OneAtATime(stage)


class _OneAtATime(UnaryStage):
    """How much a step reads at once must not show in what the probe finds."""

    def __init__(self, upstream: Stage) -> None:
        self.upstream = upstream

    def read(self, count: int) -> Chunk | None:
        return self.upstream.read(1)


def _skip(node: Node, count: int) -> Node:
    return Skip(node, count, 1, None, str(count), origin=node.origin)


def _require_counts(*values: Any) -> None:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("its history has other values than whole numbers")


class _ByEpoch(Changed):
    """Reads other plans than its input in some epochs."""

    @cached_property
    def plans(self) -> dict[int, Node]:
        raise NotImplementedError

    def positions_in(self, plan: Node, at: Positions) -> Positions:
        return at

    def _locate(self, at: Positions) -> tuple[Index, list[tuple[Node, Positions]]]:
        which, plans = np.zeros(len(at), np.int64), [self.input, *self.plans.values()]
        for number, epoch in enumerate(self.plans, 1):
            which[np.broadcast_to(at.epochs == np.uint64(epoch), len(at))] = number
        parts = by_part(at, which) or [(0, at)]
        return which, [(plans[n], self.positions_in(plans[n], rows)) for n, rows in parts]

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return self._locate(at)[1]

    def read(self, at: Positions, run: Run) -> Block:
        which, wanted = self._locate(at)
        return interleaved([plan.read(rows, run) for plan, rows in wanted], which)


@dataclass(frozen=True, eq=False, repr=False)
class Realigned(_ByEpoch):
    """Follows an indexed batching step. Its history is an epoch, and the first row still to come.

    The batches from that row on take the last positions of the epoch, so that its length stays.
    """

    def __post_init__(self) -> None:
        epoch, row = self.history
        _require_counts(epoch, row)

    @cached_property
    def plans(self) -> dict[int, Node]:
        epoch, row = self.history
        return {epoch: self.input.with_inputs([_skip(self.input.inputs[0], row)])}

    @cached_property
    def first_position(self) -> int:
        (rest,), count = self.plans.values(), self.length
        if isinstance(count, int) and isinstance(rest.length, int):
            return count - rest.length
        return int(self.history[1] // self.input.settings()["batch_size"])

    def positions_in(self, plan: Node, at: Positions) -> Positions:
        first = 0 if plan is self.input else self.first_position
        return at.moved(np.maximum(at.index - first, 0))

    @property
    def row_mapping(self) -> RowMapping:
        # `distribute` must not work out the size of a last batch from the step before this one.
        may_be_short = isinstance(self.length, int) and not self.input.settings()["drop_remainder"]
        is_plain = bool(self.input.row_mapping.batch_size)
        return RowMapping(Kind.IDENTITY, passes_through=not (may_be_short and is_plain))


@dataclass(frozen=True, eq=False, repr=False)
class Reweighted(_ByEpoch):
    """Follows a `mix`. Its history lists an epoch, a position, and the weights up to there."""

    input: Mix
    row_mapping = RowMapping(Kind.IDENTITY, passes_through=True)

    def __post_init__(self) -> None:
        for epoch, until, weights in self.history or [()]:
            _require_counts(epoch, until, len(weights) - len(self.input.parts))

    def schedule(self, epoch: int) -> list[tuple[int, Any]]:
        earlier = [(until, weights) for at, until, weights in self.history if at == epoch]
        return [*earlier, (LONGEST, self.input.weights)]

    def _with_all_parts(self, epoch: int) -> Mix:
        return self.input.weighted(np.max([weights for _, weights in self.schedule(epoch)], axis=0))

    @cached_property
    def plans(self) -> dict[int, Node]:
        return {epoch: self._stretches(epoch) for epoch, _, _ in self.history}

    def _stretches(self, epoch: int) -> Node:
        """For each weights, a mix of what the earlier ones have left."""
        mix, stretches, start = self._with_all_parts(epoch), list[Node](), 0
        for until, weights in self.schedule(epoch):
            left = tuple(w * (part.length != 0) for w, part in zip(weights, mix.parts, strict=True))
            if not any(left) or (mix.stop == "first" and left != tuple(weights)):
                break
            mix = replace(mix, weights=left)
            if until == LONGEST:
                stretches.append(mix)
                break
            stretches.append(Take(mix, 0, 1, until - start, str(until - start)))
            rest = map(_skip, mix.parts, mix.given_before(until - start, epoch))
            mix, start = replace(mix, parts=tuple(rest)), until
        return Concatenate(tuple(stretches), origin=self.origin)

    @cached_property
    def length(self) -> Length:
        if not self.indexed and not isinstance(self.input.length, int):
            return self.input.length
        return self.plans[self.history[-1][0]].length

    def positions_in(self, plan: Node, at: Positions) -> Positions:
        if plan.length != self.length:
            raise StateError(
                f"{self.input.label} has another length in the epoch in which its weights changed."
                "\n  Finish that epoch in a loop of your own."
            )
        return at

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return self._with_all_parts(epoch).stage(self.schedule(epoch), run, epoch, state)
