"""`on_ray`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline._core.arguments import positive_seconds, whole_number
from feedline._core.bases import RowByRow
from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.row_mapping import PASS_THROUGH
from feedline._core.stage import Run, Stage, State
from feedline._ops.on_ray.placing import placed, remote_steps
from feedline._ops.on_ray.target import Target
from feedline.errors import PlanError

_SET_BY_US = ("max_retries", "num_returns", "retry_exceptions")


def on_ray(
    self: D,
    address: str | None = None,
    *,
    max_tasks: int | None = None,
    task_options: Mapping[str, Any] | None = None,
    timeout: float = 30.0,
) -> D:
    """Runs the steps before it as tasks on a Ray cluster. It needs the `ray` extra.

    It changes no element, no error's place and no saved state. Nothing starts until the first
    element is asked for. Streams and caches stay on this machine, and the `map`, `filter` and
    image steps after them run on Ray: `explain()` says which is which.

    Without an `address`, it uses the cluster of an earlier `ray.init`, of `RAY_ADDRESS` or of a
    `ray start` on this machine, and otherwise starts a local one, which ends with the dataset.
    `"host:port"` and `"auto"` only join, and `"local"` does not look for a running cluster.

    `max_tasks` bounds the tasks in flight. `task_options` are Ray's, for each task, such as
    `{"num_cpus": 2}`. `timeout` is how many seconds to wait for a cluster that does not answer,
    or that has no node which could run a task.

    >>> len(fl.range(100).map(lambda x: x * x).batch(10).on_ray())
    10
    """
    from feedline._ops.on_ray.cluster import host_and_port, require_ray

    step = here("on_ray")
    is_named = isinstance(address, str) and (address in ("auto", "local") or host_and_port(address))
    if address is not None and not is_named:
        raise PlanError(
            f"{step} needs address to be 'host:port', 'auto' or 'local', not {address!r}.\n"
            "  `ray start --head` prints it. Run this program on a node of the cluster."
        )
    if max_tasks is not None:
        max_tasks = whole_number(max_tasks, "max_tasks", "on_ray")
    timeout = positive_seconds(timeout, "timeout", "on_ray")
    options = {} if task_options is None else task_options
    if not isinstance(options, Mapping) or any(name in options for name in _SET_BY_US):
        raise PlanError(
            f"{step} needs task_options to be a dict such as {{'num_cpus': 2}}, without "
            f"{', '.join(_SET_BY_US)}, which it sets itself. It got {options!r}."
        )
    require_ray(step)
    node = OnRay(self._plan, Target(step, address, max_tasks, dict(options), timeout))
    if not node.remote_steps:
        raise PlanError(
            f"{step} has nothing to run on Ray: after a stream or a cache only map, random_map, "
            f"filter and image steps go there, and {self._plan.label} has none of them."
            "\n  Do the costly work in a map, or put on_ray earlier, where the plan is indexed."
        )
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class OnRay(RowByRow):
    target: Target = field(metadata={"affects_results": False})

    name = "on_ray"
    row_mapping = PASS_THROUGH

    def arguments(self) -> str:
        return "" if self.target.address is None else repr(self.target.address)

    def notes(self) -> list[str]:
        kept = [
            step.label
            for step in dict.fromkeys(walk(self.input))
            if (step.calls_user_code or step.row_mapping.by_content)
            and step not in self.remote_steps
        ]
        return [f"Not on Ray: {', '.join(kept)}."] if kept else []

    @cached_property
    def remote_steps(self) -> set[Node]:
        return remote_steps(self.input)

    @cached_property
    def _placed(self) -> Node:
        return placed(self.input, self.target)

    def read(self, at: Positions, run: Run) -> Block:
        return self._placed.read(at, run)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return run.open(self._placed, epoch, state)

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        fewer = self.input.narrowed(keys)
        return fewer and self.with_inputs([fewer])
