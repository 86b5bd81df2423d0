"""Says where each step of a plan runs."""

from typing import Protocol, runtime_checkable

from feedline._core.cached import cached_property
from feedline._core.node import Node, walk
from feedline._runtime.executors.tuner import Tuner

ON_RAY = "Ray tasks"


class RunsInBackground:
    """A base for a step that has its input computed on a thread of its own."""


class RunsOnCluster:
    """A base for a step that has steps before it run on a cluster."""

    @cached_property
    def remote_steps(self) -> set[Node]:
        raise NotImplementedError


@runtime_checkable
class Tuned(Protocol):
    """A step whose function may run on workers."""

    @property
    def tuner(self) -> Tuner | None: ...


def is_prefetch(node: Node) -> bool:
    return isinstance(node, RunsInBackground)


def is_sender(node: Node) -> bool:
    return isinstance(node, RunsOnCluster)


def tuner_of(node: Node) -> Tuner | None:
    """What picks the workers for a step's function, if it has any."""
    return node.tuner if isinstance(node, Tuned) and not is_prefetch(node) else None


def places(plan: Node) -> dict[Node, str]:
    prefetched = {step for node in walk(plan) if is_prefetch(node) for step in walk(node)}
    remote = {step for n in walk(plan) if isinstance(n, RunsOnCluster) for step in n.remote_steps}
    return {n: ON_RAY if n in remote else _place(n, n in prefetched) for n in walk(plan)}


def _place(node: Node, prefetched: bool) -> str:
    if (tuner := tuner_of(node)) is not None:
        return str(tuner)
    if node.indexed and not any(step.calls_user_code or is_sender(step) for step in walk(node)):
        return "read ahead"
    return "background thread" if prefetched else "calling thread"
