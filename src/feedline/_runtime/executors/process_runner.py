"""Runs one step's tasks in worker processes, for one iteration."""

import math
import pickle
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import cloudpickle
import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._core.opened_files import is_recorded, report
from feedline._core.parallelism import Abandoned, stop_if_abandoned
from feedline._core.ragged import Ragged
from feedline._core.structure import fields, leaves
from feedline._core.user_code import Calls
from feedline._core.values import UnfitValue, own
from feedline._runtime.executors.base import Failure, among_failures, sound_rows
from feedline._runtime.executors.local import LocalTask
from feedline._runtime.executors.module_state import own_module
from feedline._runtime.executors.packing import Packer, TooLarge
from feedline._runtime.executors.processes import (
    CANCEL,
    ROW,
    Process,
    SharedPickle,
    borrow,
    why_no_processes,
)
from feedline._runtime.executors.tuner import Tuner
from feedline._runtime.executors.worker import PackedError, Reply, Unpicklable
from feedline.errors import FeedlineError, PlanError

# What the tuner will send unasked. Each worker gets its own copy of the first.
_MOST_PICKLED, _MOST_SHARED = 32 << 20, 1 << 30
_WARM_START_SECONDS = 0.05
_CHECKED_SECONDS = 0.001
_DIFFERS = (
    "it gave another result in a worker process, so it is random or depends on state that was set "
    "at run time"
)


class _Unsuited(Exception):
    """The function cannot run in processes. The text says why."""


class ProcessRunner:
    """Borrows worker processes for a step, and has them run the tasks of the threads that call it.

    Where the tuner chose processes, any trouble but a death sends the work back to threads.
    """

    def __init__(self, tuner: Tuner) -> None:
        self._tuner, self._forced = tuner, tuner.kind is not None
        self._shared: SharedPickle | None = None
        self._ready: list[Process] = []
        self._loading: list[Process] = []
        self._patient_until = monotonic() + _WARM_START_SECONDS
        self._agrees: bool | None = True if self._forced else None
        self._refusal: _Unsuited | None = None
        self._closed = False
        self._preparing, self._choosing = threading.Lock(), threading.RLock()
        self._checking = threading.Lock()

    def run(self, task: LocalTask, count: int) -> bool:
        """False leaves the task, untouched, to the calling thread."""
        calls = task.calls
        assert calls is not None
        try:
            with self._preparing:
                if self._refusal is not None:
                    raise self._refusal
                if not self._prepared(task, calls, count):
                    return False
            results, reply = self._results(task, calls, count)
            self._check(task, calls, results)
            task.results += results
            task.seconds, task.cpu_seconds = reply.seconds, reply.cpu_seconds
        except _Unsuited as unsuited:
            if not self._forced:
                self._refusal = unsuited
                self._tuner.bar_processes(str(unsuited))
                return False
            raise PlanError(
                f"{calls.step} cannot run in worker processes: {unsuited}.\n  Use "
                'workers="threads", or have the function open its files and connections itself.'
            ) from unsuited.__cause__
        return True

    def _prepared(self, task: LocalTask, calls: Calls, count: int) -> bool:
        """Starts the workers. The tuner does not wait for them: threads can work meanwhile."""
        self._shared = self._shared or self._packed(calls, task.inputs)
        while len(self._ready) < count:
            stop_if_abandoned()
            while len(self._ready) + len(self._loading) < count:
                self._recruit()
            patience = math.inf if self._forced else self._patient_until - monotonic()
            if not calls.awaiting(partial(self._heard_within, patience), lambda: task.ready):
                return False
        return True

    def _packed(self, calls: Calls, inputs: Block) -> SharedPickle:
        if reason := why_no_processes():
            raise _Unsuited(reason)
        # The function may call methods of its input, which use their module's variables.
        kinds = dict.fromkeys(type(leaf) for row in inputs.slice(0, 1) for leaf in leaves(row))
        classes = [kind for kind in kinds if own_module(kind.__module__)]
        try:
            shared = self._shared_pickle((calls.function, calls.spec, classes))
        except TooLarge as error:
            raise _Unsuited(str(error)) from None
        except Exception as error:
            raise _Unsuited(f"it cannot be pickled ({_brief(error)})") from error
        self._tuner.shared_pickle = shared
        return shared

    def _shared_pickle(self, work: Any) -> SharedPickle:
        """`work` as it is now: that of the last epoch, if it has not changed since then."""
        parts = Packer(math.inf if self._forced else _MOST_PICKLED).parts(work)
        if (size := sum(map(len, parts[1:]))) > _MOST_SHARED and not self._forced:
            raise TooLarge(f"it holds {size / 2**20:,.0f} MB of arrays, which would be copied once")
        earlier: SharedPickle | None = self._tuner.shared_pickle
        return earlier if earlier is not None and earlier.holds(parts) else SharedPickle(parts)

    def _recruit(self) -> None:
        assert self._shared is not None
        try:
            process = borrow()
        except OSError as error:
            raise _Unsuited(f"no process could be started ({_brief(error)})") from error
        with self._choosing:
            if self._closed:
                process.rest()
                raise Abandoned
            self._loading.append(process)
            process.load(self._shared)

    def _heard_within(self, seconds: float) -> bool:
        process, deadline = self._loading[0], monotonic() + seconds
        while not process.has_answered(min(0.02, max(0, deadline - monotonic()))):
            stop_if_abandoned()
            if monotonic() > deadline:
                return False
        try:
            error = process.load_error()
        except (EOFError, OSError):
            fate = process.fate()
            self._loading.pop(0).kill()
            # One that has waited since an earlier epoch may have retired.
            if process.is_new:
                raise _Unsuited(f"a worker process {fate} while it loaded the function") from None
            return True
        if not process.loads_unanswered:
            self._ready.append(self._loading.pop(0))
            if error is not None:
                reason = f"a worker process cannot load it ({error.summary})"
                raise _Unsuited(reason) from error.unpacked()
        return True

    def _check(self, task: LocalTask, calls: Calls, theirs: list[Any]) -> None:
        """A worker imports libraries afresh, and misses what this process has since set in them.

        No result is passed on until the first to come back has been compared with our own.
        """
        with self._checking:
            if self._agrees is None:
                rows = int(_CHECKED_SECONDS / max(self._tuner.row_seconds, 1e-6))
                inputs = task.inputs_left.slice(0, max(1, min(rows, len(theirs))))
                ours = LocalTask(calls, inputs, task.ready)
                # On a copy, since the function may change its input.
                ours.inputs = pickle.loads(_dumps(ours.inputs))
                ours.run_here()
                self._agrees = all(map(_same, theirs, ours.results))
        if not self._agrees:
            raise _Unsuited(_DIFFERS)

    def _results(self, task: LocalTask, calls: Calls, count: int) -> tuple[list[Any], Reply]:
        inputs, start = task.inputs_left, task.ready
        rows = list(range(start, task.stop))
        keys = None if calls.keys is None else calls.keys[start : task.stop]
        if (sound := sound_rows(inputs)) is not None:
            rows, inputs = [start + row for row in sound], inputs.take(np.array(sound, np.int64))
            keys = None if keys is None else [calls.keys[row] for row in rows]
        order = pickle.dumps(("run", _dumps((inputs, keys)), is_recorded([calls.step])), protocol=5)
        reply = self._exchange(order, calls, rows or [start], count)
        if len(reply.block) < len(rows) and self._closed:  # If not closed, it has only paused.
            raise Abandoned
        if isinstance(reply.block, Columns):
            # Each row gets memory of its own, so that keeping one does not keep them all.
            made = list(map(own, reply.block))
        else:
            made = reply.block.items
            if not self._forced and Unpicklable in map(type, made):
                raise _Unsuited("its results cannot be pickled")
            for i, outcome in enumerate(made):
                if type(outcome) in (PackedError, Unpicklable):
                    made[i] = _settled(outcome, calls, rows[i])
        return made if sound is None else among_failures(task.inputs_left, made), reply

    def _exchange(self, order: bytes, calls: Calls, rows: list[int], count: int) -> Reply:
        with self._choosing:
            if self._closed:
                raise Abandoned
            process = min(self._ready[:count], key=lambda process: process.tasks)
            process.tasks += 1

        def row() -> int:
            return rows[min(process.status[ROW], len(rows) - 1)]

        def awaiting(receive: Callable[[], Any]) -> Any:
            try:
                return calls.awaiting(receive, row)
            except (EOFError, OSError):
                stop_if_abandoned()
                raise self._death(process, calls, row()) from None

        answer = process.ask(order, awaiting)
        with self._choosing:
            process.tasks -= 1  # Never after a death: `close` kills what still has tasks.
        try:
            reply: Reply = pickle.loads(answer)
        except Exception as error:
            raise _Unsuited(f"its results cannot be unpickled ({_brief(error)})") from error
        if reply.refusal is not None:
            reason = f"a worker process cannot unpickle its input ({reply.refusal.summary})"
            raise _Unsuited(reason) from reply.refusal.unpacked()
        report([calls.step], reply.opened)
        return reply

    def _death(self, process: Process, calls: Calls, row: int) -> FeedlineError:
        # Only the first task that waits for it is the one that it was on.
        process.last_words = process.last_words or (
            f"A worker process of {calls.step} {process.fate()}, on {calls.locate(row)}.\n"
            "  SIGKILL often means that memory ran out; SIGSEGV, a fault in native code. To debug "
            "the function, leave out num_parallel_calls and workers."
        )
        return FeedlineError(process.last_words)

    def interrupt(self) -> None:
        """Has the workers drop the rows that they have not begun."""
        with self._choosing:
            self._closed = True
            for process in self._ready:
                process.status[CANCEL] = 1

    def close(self) -> None:
        with self._choosing:
            processes, self._ready, self._loading = self._ready + self._loading, [], []
        for process in processes:
            if process.tasks or self._preparing.locked():
                process.kill()
            else:
                process.rest()


def _dumps(inputs: Any) -> bytes:
    try:
        data: bytes = cloudpickle.dumps(inputs, protocol=5)
    except Exception as error:
        raise _Unsuited(f"its input cannot be pickled ({_brief(error)})") from error
    return data


def _settled(outcome: PackedError | Unpicklable, calls: Calls, row: int) -> Any:
    """What the error would have led to on this side."""
    if isinstance(outcome, PackedError):
        error = outcome.unpacked()
    else:
        error = UnfitValue(f"it cannot be pickled to leave its worker process ({outcome.reason})")
    if not isinstance(error, Exception):
        return Failure(error)
    try:
        return calls.failed(error, row)
    except Exception as raised:
        return Failure(raised)


def _same(theirs: Any, ours: Any) -> bool:
    pairs = [list(fields(theirs)), list(fields(ours))]
    return len(pairs[0]) == len(pairs[1]) and all(
        path == other and _content(a) == _content(b)
        for (path, a), (other, b) in zip(*pairs, strict=True)
    )


def _content(leaf: Any) -> Any:
    if isinstance(leaf, Ragged):
        return _content(leaf.values), leaf.offsets.tolist()
    if isinstance(leaf, (np.ndarray, np.generic)):
        values = list(map(_content, leaf.flat)) if leaf.dtype == object else leaf.tobytes()
        return leaf.dtype, leaf.shape, values
    # Errors and other objects have no telling equality.
    return leaf if isinstance(leaf, (str, bytes, int)) else type(leaf).__name__


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
