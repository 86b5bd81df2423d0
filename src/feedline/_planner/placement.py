"""Says where each step of a plan runs."""

from feedline._core.node import Node
from feedline._runtime.parallel.tuner import Tuner


def is_prefetch(node: Node) -> bool:
    return bool(getattr(node, "runs_input_in_background", False))


def tuner_of(node: Node) -> Tuner | None:
    """What picks the workers for a step's function, if it has any."""
    return None if is_prefetch(node) else getattr(node, "tuner", None)


def places(plan: Node) -> dict[Node, str]:
    prefetched = {step for node in plan.walk() if is_prefetch(node) for step in node.walk()}
    return {node: _place(node, node in prefetched) for node in plan.walk()}


def _place(node: Node, prefetched: bool) -> str:
    if (tuner := tuner_of(node)) is not None:
        return str(tuner)
    if node.indexed and not any(step.calls_user_code for step in node.walk()):
        return "read ahead"
    return "background thread" if prefetched else "calling thread"
