"""`on_ray`, and which steps it sends to Ray.

A part of the plan that any process can read at any position goes whole. What keeps state, which
is a stream, a cache or a buffer of chunks, stays on the driver, and the costly row-by-row steps
after it are sent its elements.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from feedline._core.arguments import function_name, positive_seconds, whole_number
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, Items, mapped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, source_of, walk
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.row_mapping import PASS_THROUGH
from feedline._core.stage import Run, Stage, State
from feedline._core.user_code import raise_with_context
from feedline._core.values import own
from feedline._ops.field_step import FieldStep
from feedline._ops.filter import Filter
from feedline._ops.map import Map
from feedline._ops.streams import SkippingStage
from feedline._runtime.executors.base import Executor, Rows
from feedline._runtime.metering import meter_of, with_meter
from feedline._runtime.placement import RunsOnCluster
from feedline._runtime.run import iteration_of
from feedline._runtime.scheduler import ScheduledStage, scheduled
from feedline.errors import PlanError

if TYPE_CHECKING:
    from feedline._runtime.executors.ray_cluster import RayOptions

Place = tuple[int, ...]
"""Which input to follow at each step, from `on_ray` back to a part of its plan."""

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
    from feedline._runtime.executors.ray_cluster import RayOptions, host_and_port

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
    if find_spec("ray") is None:
        raise ImportError(f"{step} needs Ray, which is the `ray` extra.\n  pip install ray")
    node = OnRay(self._plan, RayOptions(step, address, max_tasks, dict(options), timeout))
    if not node.remote_steps:
        raise PlanError(
            f"{step} has nothing to run on Ray: after a stream, a cache or shuffle_chunks only "
            f"map, random_map, filter and image steps go there, and {self._plan.label} has none "
            "of them.\n  Do the costly work in a map, or put on_ray earlier, where the plan is "
            "indexed."
        )
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class OnRay(RowByRow, RunsOnCluster):
    """Reads a copy of its input's plan in which a `Sent` follows each part that runs on Ray."""

    target: "RayOptions" = field(metadata={"affects_results": False})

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
        return _remote_steps(self.input)

    @cached_property
    def _placed(self) -> Node:
        return _placed(self.input, self.target)

    def read(self, at: Positions, run: Run) -> Block:
        return self._placed.read(at, run)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return run.open(self._placed, epoch, state)

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        fewer = self.input.narrowed(keys)
        return fewer and self.with_inputs([fewer])


def _is_portable(node: Node) -> bool:
    return node.indexed and not any(
        step.row_mapping.keeps_first_epoch or step.row_mapping.by_chunks or isinstance(step, OnRay)
        for step in walk(node)
    )


def _goes_whole(node: Node, place: Place) -> bool:
    """Rows that are only read are not worth the trip, unless that is all that was asked for."""
    is_costly = any(n.calls_user_code or isinstance(n, FieldStep) for n in walk(node))
    return _is_portable(node) and (is_costly or not place)


def _is_sent_elements(node: Node) -> bool:
    return isinstance(node, (Map, FieldStep, WithVerdicts)) and not node.row_mapping.by_content


def _skips(node: Node) -> bool:
    mapping = node.row_mapping
    return node.calls_user_code and mapping.transforms_rows and mapping.by_content


def _remote_steps(node: Node, place: Place = ()) -> set[Node]:
    if _goes_whole(node, place):
        return set(walk(node))
    if node.row_mapping.is_stored or isinstance(node, OnRay):
        return set()
    leaves_out = _skips(node) or node.row_mapping.predicate is not None
    if leaves_out and _is_portable(node.inputs[0]):
        return set(walk(node))
    below = (_remote_steps(source, (*place, i)) for i, source in enumerate(node.inputs))
    return ({node} if _is_sent_elements(node) or leaves_out else set()).union(*below)


def _placed(node: Node, target: "RayOptions", place: Place = ()) -> Node:
    """The same elements and states, with a `Sent` after each part that runs on Ray."""
    if _goes_whole(node, place):
        return Sent(node, target, place, 0)
    if _skips(node):
        return _SentSkipping(node, target, place, 0)
    if isinstance(node, Filter):
        verdicts = WithVerdicts(node.input, node.predicate, node.label, origin=node.origin)
        return _by_verdicts(node, _placed(_metered_as(node, verdicts), target, place))
    if node.row_mapping.is_stored or isinstance(node, OnRay):
        return node
    inputs = [_placed(source, target, (*place, i)) for i, source in enumerate(node.inputs)]
    if not _is_sent_elements(node):
        return node if inputs == list(node.inputs) else node.with_inputs(inputs)
    below = inputs[0]
    if isinstance(below, Sent) and below.count:
        return Sent(node.with_inputs([below.input]), target, place, below.count + 1)
    return Sent(node.with_inputs(inputs), target, place, 1)


def _metered_as(step: Node, stand_in: Node) -> Node:
    meter = meter_of(step)
    return stand_in if meter is None else with_meter(stand_in, meter)


@dataclass(frozen=True, eq=False, repr=False)
class Sent(RowByRow):
    """Gives the elements of its input, which Ray tasks compute."""

    target: "RayOptions" = field(metadata={"affects_results": False})
    place: Place
    count: int
    """How many of the steps before it are sent their elements. With 0, tasks read them all."""

    name = "on_ray"
    row_mapping = PASS_THROUGH

    @cached_property
    def _steps(self) -> list[Any]:
        steps: list[Any] = [self]
        for _ in range(self.count):
            steps.append(steps[-1].input)
        return steps[:0:-1]

    def _executor(self, run: Run) -> Executor[Any, Any]:
        from feedline._runtime.executors.ray_executor import RayExecutor, TaskHistory
        from feedline._runtime.executors.ray_worker import Work, detached

        def work() -> Work:
            return list(map(detached, self._steps)) if self.count else self.input

        resources, target = iteration_of(run).resources, self.target
        history = target.histories.setdefault(self.place, TaskHistory())
        return resources.one_for(self, lambda: RayExecutor(resources, target, history, work))

    def read(self, at: Positions, run: Run) -> Block:
        if iteration_of(run).only_looks:
            return self.input.read(at, run)

        def inputs(rows: slice) -> Block:
            chosen = at.pick(rows)
            if not self.count:  # Tasks need only positions, so these rows are empty.
                return Columns(np.empty((len(chosen), 0)), len(chosen))
            below: Node = self._steps[0].input
            return below.read(chosen, run)

        rows = Rows(at, lambda i: source_of(self, at.pick([i])))
        return scheduled(self._executor(run), rows, inputs(slice(None)), inputs)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        if iteration_of(run).only_looks:
            return run.open(self.input, epoch, state)

        return ScheduledStage(self._steps, self._executor(run), Rows, run, epoch, state)


class _SentSkipping(Sent):
    """For a step that skips: tasks mark the rows that fail, and the driver leaves them out."""

    @cached_property
    def _marking(self) -> Node:
        marking = self.input._marking  # type: ignore[attr-defined]
        return _placed(_metered_as(self.input, marking), self.target, self.place)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return SkippingStage(self.input, run, run.open(self._marking, epoch, state))


@dataclass(frozen=True, eq=False, repr=False)
class WithVerdicts(RowByRow):
    """The part of a `filter` that can run on Ray. It gives `(verdict, element)`.

    The filter, on the driver, sees to verdicts that are not plain truth values.
    """

    predicate: Callable[..., Any]
    step: str

    name = "filter"
    calls_user_code: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return self.step

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        def with_verdict(element: Any, i: int) -> tuple[Any, Any]:
            try:
                copy = own(element)
                verdict = self.predicate(*copy) if isinstance(copy, tuple) else self.predicate(copy)
            except Exception as error:
                raise_with_context(error, self.step, locate(i))
            is_rejected = isinstance(verdict, (bool, np.bool_)) and not verdict
            return verdict, None if is_rejected else element

        return mapped(block, with_verdict)


class _WithoutVerdicts(RowByRow):
    """Takes the elements out of the pairs that `WithVerdicts` made."""

    name = "filter"

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return Items([element for _, element in block])


def _by_verdicts(step: Filter, verdicts: Node) -> Node:
    """The elements and states of `step`, from a plan that gives what `WithVerdicts` does."""

    def verdict(verdict: Any, _: Any) -> Any:
        return verdict

    verdict.__name__ = function_name(step.predicate)  # For the filter's messages.
    return _WithoutVerdicts(replace(step, input=verdicts, predicate=verdict))
