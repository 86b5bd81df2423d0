"""Sends one iteration's tasks to Ray, waits for them, and has lost ones done again."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import cloudpickle

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Columns, Items
from feedline._core.opened_files import report
from feedline._core.origin import warn
from feedline._core.parallelism import Abandoned, stop_if_abandoned
from feedline._core.positions import Positions
from feedline._ops.on_ray.capacity import slots_in_own_group, slots_on_nodes
from feedline._ops.on_ray.cluster import connect, current_node, environment_for
from feedline._ops.on_ray.parcels import Packed, parcel_of
from feedline._ops.on_ray.replies import elements_of
from feedline._ops.on_ray.target import Memory, Target
from feedline._ops.on_ray.work import Work
from feedline._ops.on_ray.worker import Reply, run_task
from feedline._runtime.executors.task import Failure
from feedline._runtime.limits import stall_seconds
from feedline._runtime.metering import Meter
from feedline._runtime.threads import SharedResources, ThreadGroup
from feedline.errors import FeedlineError, PlanError

_TRIES = 3
_CENSUS_SECONDS = 30.0
_WORTH_CANCELLING_SECONDS = 2.0


@dataclass(eq=False)
class Order:
    """The elements that one task is to make."""

    at: Positions
    given: Block | None
    locate: Locate
    reference: Any = None
    losses: int = 0

    @property
    def may_be_repeated(self) -> bool:
        """Many rows are tried twice, and then one by one."""
        return self.losses < (2 if len(self.at) > 1 else _TRIES)

    def row(self, row: int) -> Order:
        given = None if self.given is None else self.given.slice(row, row + 1)
        return Order(self.at.pick([row]), given, lambda _: self.locate(row))


class _Lost(Exception):
    """A task's worker, node or result is gone."""


@cache
def _remote_function() -> Any:
    import ray

    # Ray's own retries have no end for a task that runs out of memory, and name no row.
    return ray.remote(max_retries=0)(run_task)


class Dispatcher(ThreadGroup):
    """It has no thread, but shares the end and the memory budget of those that have."""

    def __init__(
        self, target: Target, memory: Memory, work: Callable[[], Work], resources: SharedResources
    ):
        super().__init__()
        self.target, self.memory, self.step = target, memory, target.step
        self.slots = 0
        """How many tasks the cluster can run at once."""
        self._slots_in_group = 0
        self._work = work
        self._function: Any = None
        self._parcels: list[Any] = []
        self._meters: list[Meter] = []
        self._steps: set[str] = set()
        self._pending: dict[Order, Any] = {}
        self._node: Any = None
        self._counted = self._longest_wait = 0.0
        self._failure: Exception | None = None
        self._starting = threading.Lock()
        resources.add(self)

    @property
    def side_by_side(self) -> int:
        return max(1, min(self.slots, self.target.max_tasks or self.slots))

    def prepare(self) -> None:
        """A failure is kept: a step that works ahead asks again for every row."""
        self.refuse_if_inherited(self.step)
        with self._starting:
            if self._function is None and self._failure is None:
                try:
                    self._start()
                except Exception as error:
                    self._failure = error
        if self._function is None and self._failure is not None:
            raise self._failure
        if current_node() is not self._node:
            raise FeedlineError(
                f"{self.step} cannot go on: Ray was shut down in mid-epoch.\n"
                "  Start a new iteration; load_state_dict picks up where this one stood."
            )
        if time.monotonic() > self._counted + _CENSUS_SECONDS:
            self._count_slots()

    def _start(self) -> None:
        target, packed = self.target, self._packed()
        connection = connect(target.address, target.timeout, self.step, target)
        self._node = current_node()
        self._meters, self._steps = packed.meters, packed.steps
        try:
            function = _remote_function().options(**target.task_options)
        except (TypeError, ValueError) as error:
            raise PlanError(f"{self.step} got task_options that Ray refuses: {error}") from None
        environment = environment_for(packed.scan.words, packed.scan.texts, target.task_options)
        contents = packed.contents(environment)
        self.memory.parcels = [parcel_of(parts, connection) for parts in contents]
        self._parcels = [parcel.reference for parcel in self.memory.parcels]
        self._count_slots()
        if target.task_options.get("scheduling_strategy") is None:
            # Left alone, a task stays in the caller's placement group, whose cores are taken.
            self._slots_in_group = 0 if self.slots else slots_in_own_group(target)
            if self._slots_in_group:
                self._count_slots()
            else:
                options = {**target.task_options, "scheduling_strategy": "DEFAULT"}
                function = _remote_function().options(**options)
        self._function = function

    def _packed(self) -> Packed:
        work = self._work()
        try:
            return Packed(work)
        except Exception as error:
            raise PlanError(
                f"{self.step} cannot pickle the steps before it: {error}.\n  Open files, locks and "
                "connections inside the function that uses them, or move that step after on_ray."
            ) from error

    def _count_slots(self) -> None:
        self.slots = self._slots_in_group or slots_on_nodes(self.target)
        self._counted = time.monotonic()

    def submit(self, order: Order) -> Order:
        given = None if order.given is None else cloudpickle.dumps(order.given, protocol=5)
        order.reference = self._function.remote(self.memory.name, self._parcels, order.at, given)
        self._pending[order] = order.reference
        return order

    def forget(self, order: Order) -> None:
        self._pending.pop(order, None)
        order.reference = None

    def is_done(self, order: Order, within: float = 0) -> bool:
        import ray

        # In a profile, waiting for the cluster is no work of the step that waits.
        return bool(Meter().timed(lambda: ray.wait([order.reference], timeout=within)[0]))

    def result(self, order: Order) -> Columns | Items:
        """Its elements, with a `Failure` for each that has an error. It never raises one."""
        made: list[Any] = []
        try:
            if self._failure is not None:
                raise self._failure
            try:
                return self._received(order)
            except _Lost:
                if len(order.at) == 1:
                    raise
            # One at a time, to deliver the rows before the one that ends its worker.
            for row in range(len(order.at)):
                made += self._received(self.submit(order.row(row)))
        except _Lost as lost:
            self._failure = FeedlineError(
                f"{self.step} lost its worker {_TRIES} times on {order.locate(len(made))}. "
                f"Ray says: {lost}\n  A function that crashes, exits or runs out of memory on "
                "that row does this. Try the row without on_ray, or ask for more memory with "
                "task_options."
            )
        except Exception as error:
            self._failure = error
        if self._failure is not None:
            made += [Failure(self._failure)] * (len(order.at) - len(made))
        return Items(made)

    def _received(self, order: Order) -> Columns | Items:
        while True:
            try:
                return self._elements(order)
            except _Lost:
                order.losses += 1
                if not order.may_be_repeated:
                    raise
            time.sleep(0.25 * order.losses)  # Until Ray has noticed that a node is gone.
            self._count_slots()
            self.submit(order)
            self._repeat_other_lost()

    def _repeat_other_lost(self) -> None:
        """A node takes many tasks with it, and they need not be done again one after another."""
        for order in list(self._pending):
            if not order.losses and self.is_done(order):
                try:
                    self._fetched(order)
                except _Lost:
                    order.losses = 1
                    self.submit(order)

    def _elements(self, order: Order) -> Columns | Items:
        self._wait(order)
        reply = self._fetched(order)
        self.forget(order)
        report(self._steps, reply.opened)
        block = elements_of(reply, order.locate, self.step)
        size = block.nbytes() + (0 if order.given is None else order.given.nbytes())
        self.memory.learn(len(block), reply.seconds, size)
        for meter, (seconds, elements) in zip(self._meters, reply.readings, strict=True):
            meter.add_remote(seconds / self.side_by_side, elements)
        return block

    def _fetched(self, order: Order) -> Reply:
        import ray
        from ray import exceptions

        try:
            reply: Reply = ray.get(order.reference)
        except (
            exceptions.WorkerCrashedError,
            exceptions.NodeDiedError,
            exceptions.OutOfMemoryError,
            exceptions.ObjectLostError,
        ) as error:
            raise _Lost(str(error).strip().partition("\n")[0]) from error
        except exceptions.RayError as error:
            raise FeedlineError(
                f"{self.step} could not run a task: {str(error).strip().splitlines()[-1]}\n"
                "  Check that every node has Feedline and the driver's other packages."
            ) from error
        return reply

    def _wait(self, order: Order) -> None:
        began = possible = time.monotonic()
        patience = stall_seconds()
        while not self.is_done(order, 0.1):
            stop_if_abandoned()
            if self.halt.requested:
                raise Abandoned
            now = time.monotonic()
            self._longest_wait = max(self._longest_wait, now - began)
            if now - max(began, self._counted) > 1:
                self._count_slots()
            possible = now if self.slots else possible
            if now - possible > self.target.timeout:
                raise FeedlineError(self._no_room())
            if now - began > patience:
                patience = float("inf")
                warn(
                    f"{self.step} has waited {now - began:.0f} s for the task that starts at "
                    f"{order.locate(0)}. A function is stuck, or others hold the cluster's cores: "
                    "see `ray status`.\n  Feedline goes on waiting. If a task may take so long, "
                    "raise FEEDLINE_STALL_SECONDS."
                )

    def _no_room(self) -> str:
        needs = [f"{amount:g} {name}" for name, amount in self.target.needs.items()]
        if labels := self.target.task_options.get("label_selector"):
            needs.append(f"the labels {labels}")
        return (
            f"{self.step} has waited {self.target.timeout:g} s for a node with {', '.join(needs)}, "
            "and the cluster has none outside its placement groups.\n  Add one with `ray start "
            "--address`, or raise timeout= if an autoscaler is bringing one. If trials hold every "
            "core, task_options={'num_cpus': 0} shares theirs."
        )

    def release(self) -> None:
        """Short tasks are left to finish: cancelling interrupts a worker, even in an import."""
        pending = list(self._pending.values())
        is_slow = max(self.memory.row_seconds, self._longest_wait) > _WORTH_CANCELLING_SECONDS
        if pending and (is_slow or not self.slots) and current_node() is self._node:
            import ray

            for reference in pending:
                ray.cancel(reference)
