"""Converts a position between a plan and one that has more steps at its end.

That is possible through the steps that give their input's rows in order, and hold none back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feedline._core.node import Node, Unary, walk
from feedline._core.row_mapping import Kind
from feedline._core.stage import State
from feedline._runtime.run import Progress


@dataclass(frozen=True, eq=False, repr=False)
class Changed(Unary):
    """Follows a step whose settings were changed within an epoch, and fits its elements to that."""

    history: Any
    """JSON values."""

    name = "load_state_dict"

    def settings(self) -> dict[str, Any]:
        return {"history": self.history}


def changed_steps(plan: Node) -> list[Changed]:
    if "changed_steps" not in vars(plan):  # It is asked in each epoch.
        vars(plan)["changed_steps"] = [node for node in walk(plan) if isinstance(node, Changed)]
    found: list[Changed] = vars(plan)["changed_steps"]
    return found


def is_within_epoch(place: Progress) -> bool:
    """After a change to a larger batch size, rows may have been given though the position is 0."""
    return bool(place.position) or place.stream is not None or bool(changed_steps(place.plan))


class Place(NamedTuple):
    """A `Progress` that keeps no ordinary plan alive."""

    epoch: int
    position: int
    stream: State
    exhausted: bool
    changed: Node | None = None
    """The plan, if the epoch goes on in one that `load_state_dict(strict=False)` has changed."""

    @classmethod
    def of(cls, progress: Progress) -> "Place":
        changed = progress.plan if changed_steps(progress.plan) else None
        return cls(progress.epoch, progress.position, progress.stream, progress.exhausted, changed)


class Link(NamedTuple):
    """How a step's position follows from its input's."""

    group: int
    """How many elements of the input make one of its own."""
    input_length: int | None
    is_take: bool
    starts_stream: bool
    """Whether it reads an indexed input as a stream, so that its state is that input's position."""


def links(plan: Node) -> list[Link]:
    """Those of the plan's last steps through which a position converts, the last step first."""
    found = []
    while (link := _link(plan)) is not None:
        found.append(link)
        plan = plan.inputs[0]
    return found


def _link(node: Node) -> Link | None:
    if len(node.inputs) != 1 or isinstance(node, Changed):
        return None
    (source,) = node.inputs
    length = source.length if isinstance(source.length, int) else None
    mapping = node.row_mapping
    link = Link(1, length, mapping.keeps == "first", source.indexed and not node.indexed)
    if mapping.predicate is not None:
        return link if source.indexed or length is None else None
    if link.starts_stream:
        return None
    if mapping.kind is Kind.GROUP and not mapping.by_content and "batch_size" in node.settings():
        return link._replace(group=node.settings()["batch_size"])
    keeps_state = not node.decides_order or (node.indexed and mapping.transforms_rows)
    return link if keeps_state or link.is_take else None


def before(place: Place, last_steps: Sequence[Link]) -> Place:
    """The same place, in the plan without those steps."""
    epoch, position, stream, exhausted, changed = place
    for link in last_steps:
        changed = changed and changed.inputs[0]
        position *= link.group
        if link.is_take:
            stream, exhausted = stream and stream[1], False
        if link.starts_stream:
            position, stream = stream or 0, None
        if link.input_length is not None:
            position = min(position, link.input_length)
    return Place(epoch, position, stream, exhausted, changed)


def after(place: Place, plan: Node, added: int | None) -> Progress | None:
    """The same place in `plan`, which has `added` more steps. None if there is no such place."""
    if added == 0:
        return Progress(place.changed or plan, place.epoch, place.position, place.stream)
    if added is None or (link := _link(plan)) is None:
        return None
    if (inner := after(place, plan.inputs[0], added - 1)) is None:
        return None
    position, stream = inner.position, inner.stream
    step: Any = plan if inner.plan is plan.inputs[0] else plan.with_inputs([inner.plan])
    if link.starts_stream:
        stream = position
    if link.is_take:
        # It counts from the loaded position, as `islice` would.
        stream = None if plan.indexed else (position, stream)
        if step.limit is not None:
            step = replace(step, limit=step.limit + position, written=str(step.limit + position))
    # Only a stream of unknown length can start a batch at any row.
    is_counted = inner.plan.indexed or isinstance(inner.plan.length, int)
    if position % link.group and is_counted and position != inner.plan.length:
        return None
    position = -(-position // link.group)
    if isinstance(step.length, int):
        position = min(position, step.length)
    return Progress(step, place.epoch, position, stream)
