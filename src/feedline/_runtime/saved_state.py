"""An iteration's state: its stored form, and its counterpart in a plan with more steps.

docs/formats.md defines the form. A position carries over through the steps that give their
input's rows in order, and hold none back.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from feedline._core.digest import fits
from feedline._core.node import Node, Unary, walk
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Seed
from feedline._core.stage import State
from feedline._kernels.hashing import MASK
from feedline._runtime.run import Iteration, Progress, checked_position
from feedline._storage.files import without_credentials
from feedline.errors import StateError

VERSION = 1
CHANGEABLE = frozenset({"batch_size", "bucket_batch_sizes", "max_tokens", "weights"})
"""The settings that may differ with `strict=False`."""
_FORMAT = "feedline-state"
_ADVICE = "Build the pipeline as it was when the state was saved, or start afresh with set_epoch."


def save(progress: Progress, next_batch: int) -> dict[str, Any]:
    state = {
        "format": _FORMAT,
        "version": VERSION,
        "epoch": progress.epoch,
        "position": progress.position,
        "stream": progress.stream,
        "next_batch": next_batch,
        "steps": [_describe(node) for node in _deciding_steps(progress.plan)],
    }
    plain: dict[str, Any] = json.loads(json.dumps(state))
    return plain


def load(state: Any, plan: Node) -> tuple[Progress, int]:
    """Checks `state` against `plan`, and only then adopts its seeds."""
    state = checked_form(state)
    seeds = _matching_seeds(state["steps"], _deciding_steps(plan))
    position = checked_position(state["position"], _last_to_decide(plan))
    end = plan.length if isinstance(plan.length, int) else position
    progress = Progress(plan, state["epoch"], min(position, end))
    if not plan.indexed:
        progress.stream = state["stream"]
        _check_stream(progress)
    for seed, value in seeds.items():
        seed.value = value
    return progress, state["next_batch"]


def _last_to_decide(plan: Node) -> Node:
    """A position counts this step's elements. A later step may at most leave out the last."""
    while not plan.decides_order:
        (plan,) = plan.inputs
    return plan


def _deciding_steps(plan: Node) -> list[Node]:
    steps = walk(_last_to_decide(plan))
    return [node for node in steps if node.decides_order or node.length != node.inputs[0].length]


def _describe(node: Node) -> dict[str, Any]:
    step = {"step": node.name, **node.settings()}
    if node.seed is not None:
        step["seed"] = node.seed.value
    if isinstance(node.length, int):
        step["length"] = node.length
    if node.world is not None and node.batch_depth < node.inputs[0].batch_depth:
        step["world_size"] = node.world.size  # From here on, positions count a rank's own rows.
    return step


def checked_form(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        hint = " Decode JSON text with json.loads first." if isinstance(state, str) else ""
        raise StateError(f"This is not a state from Feedline's state_dict().{hint}")
    if state.get("version") != VERSION:
        raise StateError(
            f"The state has version {state.get('version')!r}, and this release of Feedline reads "
            f"version {VERSION}.\n  Upgrade Feedline."
        )
    try:
        # Checkpoint libraries hand numbers back as arrays of their own.
        plain: dict[str, Any] = json.loads(json.dumps(dict(state), default=lambda v: v.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged: it is not JSON ({error}).") from None
    for key in ("epoch", "position", "next_batch"):
        if not _is_count(plain.get(key)):
            raise StateError(f"The state is damaged: its {key} is {plain.get(key)!r}.")
    steps = plain.get("steps")
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise StateError("The state is damaged: its list of steps is missing.")
    plain.setdefault("stream", None)
    return plain


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MASK


def _matching_seeds(saved: list[dict[str, Any]], nodes: list[Node]) -> dict[Seed, int]:
    theirs, ours = [str(step.get("step")) for step in saved], [node.name for node in nodes]
    if theirs != ours:
        odd = next(i for i, (a, b) in enumerate(zip_longest(theirs, ours)) if a != b)
        where = f" They part at {nodes[odd].label}." if odd < len(nodes) else ""
        raise StateError(
            f"The state is from another pipeline: it was saved from {' > '.join(theirs)}, "
            f"and this one is {' > '.join(ours)}.{where}\n  {_ADVICE}"
        )
    seeds: dict[Seed, int] = {}
    for step, node in zip(saved, nodes, strict=True):
        described = _describe(node)
        now = json.loads(json.dumps(described))
        may_adopt = node.row_mapping.adopts_seed and _is_count(step.get("seed"))
        if node.seed and node.seed.drawn and may_adopt:
            now["seed"] = seeds.setdefault(node.seed, step["seed"])
        step = without_credentials(step, now)
        keys = [key for key in {**now, **step} if step.get(key) != now.get(key)]
        keys = [key for key in keys if not fits(step.get(key), described.get(key))]
        if keys:
            differences = "; ".join(_difference(key, step.get(key), now.get(key)) for key in keys)
            lines = [f"The state does not fit {node.label}: {differences}.", *node.notes(), _ADVICE]
            if CHANGEABLE.intersection(keys):
                lines.append("To go on with the new setting, pass strict=False.")
            raise StateError("\n  ".join(lines))
    return seeds


def _difference(key: str, saved: Any, now: Any) -> str:
    if key == "content":
        return "its content differs"
    saved, now = (
        f"{value:,}" if key == "length" and type(value) is int else value for value in (saved, now)
    )
    return f"its {key} was {saved} and is now {now}"


def _check_stream(progress: Progress) -> None:
    if progress.position and progress.stream is None:
        raise StateError("The state is damaged: it has no position for this stream.")
    try:
        with closing(Iteration().open(progress.plan, progress.epoch, progress.stream)):
            pass
    except (TypeError, ValueError, LookupError) as error:
        raise StateError(f"The state is damaged: its stream does not fit ({error}).") from None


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


def place_before(place: Place, last_steps: Sequence[Link]) -> Place:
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


def place_after(place: Place, plan: Node, added: int | None) -> Progress | None:
    """The same place in `plan`, which has `added` more steps. None if there is no such place."""
    if added == 0:
        return Progress(place.changed or plan, place.epoch, place.position, place.stream)
    if added is None or (link := _link(plan)) is None:
        return None
    if (inner := place_after(place, plan.inputs[0], added - 1)) is None:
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
