"""Sends one iteration's tasks to Ray, waits for them, and has lost ones done again."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakSet

import cloudpickle
import numpy as np

from feedline._core.blocks import Block, Columns, Items
from feedline._core.opened_files import report
from feedline._core.origin import warn
from feedline._core.parallelism import Abandoned, stop_if_abandoned
from feedline._core.structure import Array
from feedline._core.user_code import Skipped
from feedline._runtime.executors import ray_cluster
from feedline._runtime.executors.base import Executor, Failure, Rows, Task, Window, outcomes
from feedline._runtime.executors.ray_cluster import RayOptions, current_node
from feedline._runtime.executors.ray_worker import Envelope, RayPacker, Work, run_task
from feedline._runtime.limits import stall_seconds
from feedline._runtime.metering import Meter
from feedline._runtime.threads import POLL_SECONDS, SharedResources, ThreadGroup
from feedline._storage.cache_folder import cache_root
from feedline._storage.files import Unavailable
from feedline.errors import DataError, FeedlineError, PlanError, printable

# A task costs some milliseconds of its own. The first are short, so that results come soon.
_TASK_SECONDS, _LONG_TASK_SECONDS = 0.05, 0.5
# The driver must keep up with all workers, so a large cluster gets longer tasks still.
_SECONDS_PER_SLOT = 0.01
_TASK_BYTES, _TASK_ROWS = 8 << 20, 1 << 16
_FIRST_TASKS = 8
_TRIES = 3
_RECOUNT_SECONDS = 30.0
_WORTH_CANCELLING_SECONDS = 2.0
_COMPARED_AT_ONCE = 1 << 20
_SHARE_FILES = (
    "Every node needs the files at the same absolute path, with the same size and time: use a "
    "shared file system, or copy them with rsync -a."
)


@dataclass(eq=False)
class TaskHistory:
    """What the tasks of one part of a plan have cost, kept from one epoch to the next."""

    name: str = field(default_factory=lambda: os.urandom(8).hex())
    row_seconds: float = 0
    row_bytes: float = 0
    largest_task: int = 0
    objects: list[_StoredObject] = field(default_factory=list)
    """Keeps what was shipped in the object store."""

    def learn(self, rows: int, seconds: float, size: int) -> None:
        weight = 0.25 if self.largest_task > 1 else 1  # A first call pays for cold caches.
        self.row_seconds += weight * (seconds / rows - self.row_seconds)
        # A large row is remembered for a while: too small a guess would break the budget.
        self.row_bytes = max(size / rows, 0.9 * self.row_bytes, 1)
        self.largest_task = max(self.largest_task, rows)


class _WaitClock:
    """The times of the wait for one attempt at a task."""

    def __init__(self) -> None:
        self.began = self.had_room = time.monotonic()
        self.patience, self.has_ended = stall_seconds(), False


class RayTask(Task):
    """Consecutive elements for one worker."""

    def __init__(self, rows: Rows, inputs: Block, start: int) -> None:
        super().__init__(outcomes(inputs), start)
        self.at = rows.at.pick(slice(start, self.stop))
        self.locate: Callable[[int], str] = lambda i: rows.locate(start + i)
        self.reference: Any = None
        self.clock: _WaitClock | None = None
        self.losses = 0
        self.columns: Columns | None = None
        """All results, if they came by column."""

    @property
    def ready(self) -> int:
        return super().ready if self.columns is None else self.stop

    def hand_over(self, start: int, stop: int) -> Block:
        if self.columns is None:
            return super().hand_over(start, stop)
        return self.columns.slice(start - self.start, stop - self.start)

    def row(self, row: int) -> RayTask:
        """A task for one of its rows."""
        return RayTask(Rows(self.at, self.locate), self.inputs.slice(row, row + 1), row)


class _Lost(Exception):
    """A task's worker, node or result is gone."""


class RayExecutor(Executor[Rows, RayTask], ThreadGroup):
    """Runs one part of a plan as Ray tasks.

    It has no thread, but shares the end and the memory budget of the groups that have.
    """

    def __init__(
        self,
        resources: SharedResources,
        target: RayOptions,
        history: TaskHistory,
        work: Callable[[], Work],
    ) -> None:
        Executor.__init__(self, resources)
        ThreadGroup.__init__(self)
        self.target, self.history, self.step = target, history, target.step
        self.slots = 0
        """How many tasks the cluster can run at once."""
        self._slots_in_group = 0
        self._work, self._key = work, (history.name, os.urandom(8).hex())
        self._function: Any = None
        self._objects: list[Any] = []
        self._meters: list[Meter] = []
        self._steps: set[str] = set()
        self._pending: dict[RayTask, Any] = {}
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
        if time.monotonic() > self._counted + _RECOUNT_SECONDS:
            self._count_slots()

    def _start(self) -> None:
        target, packed = self.target, self._packed()
        connection = ray_cluster.connect(target)
        self._node = current_node()
        self._meters, self._steps = packed.meters, packed.steps
        try:
            function = _remote_function().options(**target.task_options)
        except (TypeError, ValueError) as error:
            raise PlanError(f"{self.step} got task_options that Ray refuses: {error}") from None
        words, texts = packed.scan.words, packed.scan.texts
        contents = packed.contents(ray_cluster.environment_for(words, texts, target.task_options))
        self.history.objects = [_stored(parts, connection) for parts in contents]
        self._objects = [stored.reference for stored in self.history.objects]
        self._count_slots()
        if target.task_options.get("scheduling_strategy") is None:
            # Left alone, a task stays in the caller's placement group, whose cores are taken.
            self._slots_in_group = 0 if self.slots else ray_cluster.slots_in_own_group(target)
            if self._slots_in_group:
                self._count_slots()
            else:
                options = {**target.task_options, "scheduling_strategy": "DEFAULT"}
                function = _remote_function().options(**options)
        self._function = function

    def _packed(self) -> RayPacker:
        work = self._work()
        try:
            return RayPacker(work)
        except Exception as error:
            raise PlanError(
                f"{self.step} cannot pickle the steps before it: {error}.\n  Open files, locks and "
                "connections inside the function that uses them, or move that step after on_ray."
            ) from error

    def _count_slots(self) -> None:
        self.slots = self._slots_in_group or ray_cluster.slots_on_nodes(self.target)
        self._counted = time.monotonic()

    def task(self, work: Rows, inputs: Block, start: int) -> RayTask:
        return RayTask(work, inputs, start)

    def submit(self, task: RayTask) -> None:
        given = cloudpickle.dumps(task.inputs_to_send(), protocol=5)
        task.reference = self._function.remote(self._key, self._objects, task.at, given)
        task.clock, self._pending[task] = None, task.reference

    def cancel(self, task: RayTask) -> None:
        """Ray drops a result that nobody refers to. See `release` for why the task may go on."""
        self._pending.pop(task, None)
        task.reference = None

    def task_size(self, window: Window) -> int:
        history, most, slots = self.history, self.target.max_tasks, self.side_by_side
        count = len(window.tasks) - window.first_is_collected
        if most is not None and count >= most:
            return 0
        if not history.largest_task:  # Nothing is known of a result's size yet.
            return int(count < min(slots, _FIRST_TASKS))
        enough, budget = 3 * slots, self.budget
        if count >= enough and (window.rows >= window.wanted_rows or count >= 64 * slots):
            return 0
        longest = self._rows_in(max(_LONG_TASK_SECONDS, slots * _SECONDS_PER_SLOT))
        by_time = min(max(self._rows_in(_TASK_SECONDS), window.rows_submitted / slots / 2), longest)
        by_size = min(_TASK_BYTES, budget / enough) / history.row_bytes
        rows = max(1, int(min(by_time, by_size, 8 * history.largest_task, _TASK_ROWS)))
        return 0 if count and (window.rows + rows) * history.row_bytes > budget else rows

    def tapered(self, rows: int, left: Iterator[int]) -> int:
        share = sum(left) / (2 * self.side_by_side)
        return max(1, int(min(rows, max(share, self._rows_in(_TASK_SECONDS)))))

    def _rows_in(self, seconds: float) -> float:
        return seconds / max(self.history.row_seconds, 1e-9)

    def wait(self, task: RayTask, seconds: float) -> bool:
        """A failure is kept for `collect`, which gives it the place of the task's rows."""
        try:
            if self._failure is None:
                return self._has_ended(task, seconds)
        except Exception as error:
            self._failure = error
        return True

    def collect(self, task: RayTask, waited: float) -> int:
        if isinstance(made := self._result(task), Columns):
            task.columns = made
        else:
            task.receive(made.items)
        task.finish()
        return len(task)

    def _result(self, task: RayTask) -> Columns | Items:
        """Its elements, with a `Failure` for each that has an error. It never raises one."""
        made: list[Any] = []
        try:
            if self._failure is not None:
                raise self._failure
            try:
                return self._received(task)
            except _Lost:
                if len(task) == 1:
                    raise
            # One at a time, to deliver the rows before the one that ends its worker.
            for row in range(len(task)):
                self.submit(single := task.row(row))
                made += self._received(single)
        except _Lost as lost:
            self._failure = FeedlineError(
                f"{self.step} lost its worker {_TRIES} times on {task.locate(len(made))}. "
                f"Ray says: {lost}\n  A function that crashes, exits or runs out of memory on "
                "that row does this. Try the row without on_ray, or ask for more memory with "
                "task_options."
            )
        except Exception as error:
            self._failure = error
        if self._failure is not None:
            made += [Failure(self._failure)] * (len(task) - len(made))
        return Items(made)

    def _received(self, task: RayTask) -> Columns | Items:
        while True:
            try:
                return self._elements(task)
            except _Lost:
                task.losses += 1
                # Many rows are tried twice, and then one by one.
                if task.losses >= (2 if len(task) > 1 else _TRIES):
                    raise
            time.sleep(0.25 * task.losses)  # Until Ray has noticed that a node is gone.
            self._count_slots()
            self.submit(task)
            self._repeat_other_lost()

    def _repeat_other_lost(self) -> None:
        """A node takes many tasks with it, and they need not be done again one after another."""
        for task in list(self._pending):
            if not task.losses and _is_done(task, 0):
                try:
                    self._fetched(task)
                except _Lost:
                    task.losses = 1
                    self.submit(task)

    def _elements(self, task: RayTask) -> Columns | Items:
        # A task that is sent again is not waited for by the window.
        while not self._has_ended(task, POLL_SECONDS):
            stop_if_abandoned()
        envelope = self._fetched(task)
        self.cancel(task)
        reply = envelope.reply()
        report(self._steps, reply.opened)
        if reply.refusal is not None:
            raise _refusal(reply.refusal.unpacked(), envelope.node, self.step)
        if not isinstance(block := reply.block, Columns):
            made = reply.outcomes(task.locate, self.step)
            block = Items([_with_file_advice(row, envelope.node, self.step) for row in made])
        self.history.learn(len(block), reply.seconds, block.nbytes() + task.inputs.nbytes())
        for meter, (seconds, elements) in zip(self._meters, reply.readings, strict=True):
            meter.add_remote(seconds / self.side_by_side, elements)
        return block

    def _fetched(self, task: RayTask) -> Envelope:
        import ray
        from ray import exceptions

        try:
            envelope: Envelope = ray.get(task.reference)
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
        return envelope

    def _has_ended(self, task: RayTask, within: float) -> bool:
        """Raises if no node has had room for too long, and warns once if the task is slow."""
        clock = task.clock = task.clock or _WaitClock()
        if clock.has_ended or _is_done(task, within):
            clock.has_ended = True
            return True
        if self.halt.requested:
            raise Abandoned
        now = time.monotonic()
        self._longest_wait = max(self._longest_wait, waited := now - clock.began)
        if now - max(clock.began, self._counted) > 1:
            self._count_slots()
        if self.slots:
            clock.had_room = now
        if now - clock.had_room > self.target.timeout:
            raise FeedlineError(self._no_room())
        if waited > clock.patience:
            clock.patience = math.inf
            warn(
                f"{self.step} has waited {waited:.0f} s for the task that starts at "
                f"{task.locate(0)}. A function is stuck, or others hold the cluster's cores: "
                "see `ray status`.\n  Feedline goes on waiting. If a task may take so long, "
                "raise FEEDLINE_STALL_SECONDS."
            )
        return False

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
        is_slow = max(self.history.row_seconds, self._longest_wait) > _WORTH_CANCELLING_SECONDS
        if pending and (is_slow or not self.slots) and current_node() is self._node:
            import ray

            for reference in pending:
                ray.cancel(reference)


def _with_file_advice(outcome: Any, node: str, step: str) -> Any:
    """A file that the node cannot see is no fault of the row, so that is never skipped."""
    error = outcome.error if type(outcome) in (Failure, Skipped) else None
    if error is not None and (isinstance(error, Unavailable) or _exists_here(error)):
        return Failure(_unseen(error, node, step))
    return outcome


def _exists_here(error: BaseException) -> bool:
    name = error.filename if isinstance(error, FileNotFoundError) else None
    return isinstance(name, (str, bytes, os.PathLike)) and os.path.exists(name)


def _unseen(error: BaseException, node: str, step: str) -> BaseException:
    advice = _SHARE_FILES
    if str(cache_root()) in str(error):
        advice = (
            "It is in the driver's cache folder. Set FEEDLINE_CACHE_DIR to a folder that all "
            "nodes share, before you build the dataset."
        )
    if isinstance(error, DataError):
        unseen = Unavailable(
            f"{step} cannot use a file on the Ray node {node}: "
            f"{str(error).splitlines()[0]}\n  {advice}"
        )
        unseen.__cause__ = error.__cause__
        return unseen
    note = f"The driver sees this file, and the Ray node {node} does not. {advice}"
    error.add_note(printable(note))
    return error


def _refusal(error: BaseException, node: str, step: str) -> BaseException:
    if isinstance(error, DataError) or _exists_here(error):
        return _unseen(error, node, step)
    refusal = PlanError(
        f"{step} cannot load the pipeline on the Ray node {node}: {error}.\n"
        "  Every node needs the driver's packages. Send modules of your own with "
        "ray.init(runtime_env={'py_modules': [...]}), which also keeps later edits from them."
    )
    refusal.__cause__ = error.__cause__
    return refusal


@cache
def _remote_function() -> Any:
    import ray

    # Ray's own retries have no end for a task that runs out of memory, and name no row.
    return ray.remote(max_retries=0)(run_task)


def _is_done(task: RayTask, within: float) -> bool:
    import ray

    # In a profile, waiting for the cluster is no work of the step that waits.
    return bool(Meter().timed(lambda: ray.wait([task.reference], timeout=within)[0]))


@dataclass(eq=False)
class _StoredObject:
    """Arrays in Ray's object store, of which each node's workers share one copy."""

    connection: str
    sizes: list[int]
    reference: Any


_in_store: WeakSet[_StoredObject] = WeakSet()
_storing = threading.Lock()


def _stored(parts: list[Array], connection: str) -> _StoredObject:
    """Only bytes that differ from those in the store are put again, also across datasets."""
    import ray

    sizes = list(map(len, parts))
    with _storing:
        for stored in list(_in_store):
            is_alike = (stored.connection, stored.sizes) == (connection, sizes)
            if is_alike and all(map(_same, parts, ray.get(stored.reference))):
                return stored
        stored = _StoredObject(connection, sizes, ray.put(parts))
        _in_store.add(stored)
    return stored


def _same(ours: Array, theirs: Array) -> bool:
    pieces = (slice(at, at + _COMPARED_AT_ONCE) for at in range(0, len(ours), _COMPARED_AT_ONCE))
    return all(np.array_equal(ours[piece], theirs[piece]) for piece in pieces)
