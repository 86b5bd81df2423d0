"""Finds where in an epoch a step's new settings can take effect.

In each function, `was` is the step in the plan of `old`, and `new` is that step with the new
settings. `step` is `was`, or the `Changed` step that follows it.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from feedline._core.node import Node, walk
from feedline._core.passes import rewrite
from feedline._core.positions import LONGEST, Positions
from feedline._core.row_mapping import Kind
from feedline._core.stage import Chunk, Stage, State, UnaryStage
from feedline._ops.combining.mix import Mix
from feedline._ops.resuming.changed_steps import Realigned, Reweighted
from feedline._runtime.conversion import links
from feedline._runtime.run import Iteration, Progress
from feedline.errors import StateError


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


def realigned(old: Progress, step: Node, was: Any, new: Any) -> tuple[Node, int]:
    """The batching step that goes on from the first row that is still to come, and its position."""
    allows = (
        (lambda node: node.indexed and _keeps_positions(node)) if was.indexed else _keeps_positions
    )
    _later_steps(old.plan, step, new, allows)
    if "batch_size" not in was.settings():
        _require_same_buckets(was, new)
        return new, old.position
    before, count = (n.length if isinstance(n.length, int) else 0 for n in (was, new))
    passes, within = divmod(old.position, before or LONGEST)
    if not was.indexed:  # The state is that of the rows.
        return new, passes * count + within * was.size // new.size
    rows = next(
        _traced(old.plan, Positions.of([old.position], old.epoch), lambda n: n is was.input)
    )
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


def reweighted(old: Progress, step: Node, was: Mix, new: Mix) -> Node:
    """The mix that keeps the old weights as far as the steps after it have read."""

    def allows(node: Node) -> bool:
        mapping = node.row_mapping
        is_plain = mapping.kind in (Kind.GROUP, Kind.PERMUTATION) or mapping.by_content
        return (
            (is_plain and not mapping.cuts_windows)
            or mapping.keeps == "last"
            or _keeps_positions(node)
        )

    later = _later_steps(old.plan, step, new, allows)
    is_permuted = any(n.indexed and n.row_mapping.kind is Kind.PERMUTATION for n in later)
    history = []
    for epoch, reached in _how_far_read(old, was, later).items():
        schedule = (
            step.schedule(epoch) if isinstance(step, Reweighted) else [(LONGEST, was.weights)]
        )
        reached, start = LONGEST if is_permuted else reached, 0
        for until, weights in schedule:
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
