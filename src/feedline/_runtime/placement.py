"""Says where each step of a plan runs."""

from feedline._core.node import Node, walk
from feedline._runtime.executors.tuner import Tuner

ON_RAY = "Ray tasks"


def is_prefetch(node: Node) -> bool:
    return bool(getattr(node, "runs_input_in_background", False))


def is_sender(node: Node) -> bool:
    """Whether it has steps before it run on a cluster. Its `remote_steps` are those."""
    return hasattr(type(node), "remote_steps")


def tuner_of(node: Node) -> Tuner | None:
    """What picks the workers for a step's function, if it has any."""
    return None if is_prefetch(node) else getattr(node, "tuner", None)


def places(plan: Node) -> dict[Node, str]:
    prefetched = {step for node in walk(plan) if is_prefetch(node) for step in walk(node)}
    remote = {step for node in walk(plan) for step in getattr(node, "remote_steps", ())}
    return {n: ON_RAY if n in remote else _place(n, n in prefetched) for n in walk(plan)}


def _place(node: Node, prefetched: bool) -> str:
    if (tuner := tuner_of(node)) is not None:
        return str(tuner)
    if node.indexed and not any(step.calls_user_code or is_sender(step) for step in walk(node)):
        return "read ahead"
    return "background thread" if prefetched else "calling thread"
