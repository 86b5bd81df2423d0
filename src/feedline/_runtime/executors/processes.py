"""Worker processes. They are lent to one step at a time, and kept for the next epoch.

Each is a fresh interpreter that never imports the user's script, so it needs no `__main__` guard
and inherits no thread or lock. It has a session of its own, so Ctrl-C reaches only the parent.
"""

from __future__ import annotations

import atexit
import itertools
import json
import math
import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._core.introspection import is_library_file
from feedline._core.opened_files import is_recorded, report
from feedline._core.parallelism import Abandoned, stop_if_abandoned
from feedline._core.ragged import Ragged
from feedline._core.structure import fields, leaves
from feedline._core.user_code import Calls
from feedline._core.values import own
from feedline._runtime.executors.local import LocalTask
from feedline._runtime.executors.packing import Packer, TooLarge, own_module
from feedline._runtime.executors.process_worker import CANCEL, ROW, receive, send
from feedline._runtime.executors.tuner import Tuner
from feedline._runtime.executors.worker import Reply, Unpicklable
from feedline.errors import FeedlineError, PlanError

# What the tuner will send unasked. Each worker gets its own copy of the first.
_MOST_PICKLED, _MOST_SHARED = 32 << 20, 1 << 30
_WARM_START_SECONDS = 0.05
_CHECKED_SECONDS = 0.001
_DIFFERS = (
    "it gave another result in a worker process, so it is random or depends on state that was set "
    "at run time"
)
_STATUS_BYTES = 16
_ALIGNMENT = 64
_COMPARED_AT_ONCE = 4 << 20
_numbers = itertools.count()

_PROGRAM = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv.pop());"
    "from feedline._runtime.executors.process_worker import serve; serve(*arguments)"
)
_INNER_POOLS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"),
    *("POLARS_MAX_THREADS", "OPENCV_FOR_THREADS_NUM"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
)
# A framework that found a GPU would reserve its memory in every worker.
_ENVIRONMENT = dict.fromkeys(_INNER_POOLS, "1") | {
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
# So that all workers at least agree with each other on the hash of a text.
_HASH_SEED = {"PYTHONHASHSEED": str(int.from_bytes(os.urandom(4)))}


class _Unsuited(Exception):
    """The function cannot run in processes. The text says why."""


class ProcessRunner:
    """Borrows worker processes for a step, and has them run the tasks of the threads that call it.

    Where the tuner chose processes, any trouble but a death sends the work back to threads.
    """

    def __init__(self, tuner: Tuner) -> None:
        self._tuner, self._forced = tuner, tuner.kind is not None
        self._shared: _SharedPickle | None = None
        self._ready: list[_Process] = []
        self._loading: list[_Process] = []
        self._patient_until = time.monotonic() + _WARM_START_SECONDS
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
            reply = self._exchange(task, calls, count)
            results = self._results(reply, task, calls)
            self._check(task, calls, results)
            task.receive(results)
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
            patience = math.inf if self._forced else self._patient_until - time.monotonic()
            if not calls.awaiting(partial(self._heard_within, patience), lambda: task.ready):
                return False
        return True

    def _packed(self, calls: Calls, inputs: Block) -> _SharedPickle:
        if os.name != "posix":
            raise _Unsuited("worker processes need Linux or macOS")
        if getattr(sys, "frozen", False) or not sys.executable:
            raise _Unsuited("this program has no Python executable to start")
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

    def _shared_pickle(self, work: Any) -> _SharedPickle:
        """`work` as it is now: that of the last epoch, if it has not changed since then."""
        parts = Packer(math.inf if self._forced else _MOST_PICKLED).parts(work)
        if (size := sum(map(len, parts[1:]))) > _MOST_SHARED and not self._forced:
            raise TooLarge(f"it holds {size / 2**20:,.0f} MB of arrays, which would be copied once")
        earlier: _SharedPickle | None = self._tuner.shared_pickle
        return earlier if earlier is not None and earlier.holds(parts) else _SharedPickle(parts)

    def _recruit(self) -> None:
        assert self._shared is not None
        try:
            process = _borrow()
        except OSError as error:
            raise _Unsuited(f"no process could be started ({_brief(error)})") from error
        with self._choosing:
            if self._closed:
                process.rest()
                raise Abandoned
            self._loading.append(process)
            process.load(self._shared)

    def _heard_within(self, seconds: float) -> bool:
        process, deadline = self._loading[0], time.monotonic() + seconds
        while not process.has_answered(min(0.02, max(0, deadline - time.monotonic()))):
            stop_if_abandoned()
            if time.monotonic() > deadline:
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
                inputs = task.inputs_to_send().slice(0, max(1, min(rows, len(theirs))))
                # On a copy, since the function may change its input.
                ours = LocalTask(calls, pickle.loads(_dumps(inputs)), task.ready)
                ours.run_here()
                self._agrees = all(map(_same, theirs, ours.results))
        if not self._agrees:
            raise _Unsuited(_DIFFERS)

    def _results(self, reply: Reply, task: LocalTask, calls: Calls) -> list[Any]:
        if isinstance(reply.block, Columns):
            # Each row gets memory of its own, so that keeping one does not keep them all.
            return list(map(own, reply.block))
        if not self._forced and Unpicklable in map(type, reply.block):
            raise _Unsuited("its results cannot be pickled")
        return reply.outcomes(lambda row: calls.locate(task.ready + row), calls.step)

    def _exchange(self, task: LocalTask, calls: Calls, count: int) -> Reply:
        start, stop = task.ready, task.stop
        keys = None if calls.keys is None else calls.keys[start:stop]
        given = _dumps((task.inputs_to_send(), keys, calls.step, calls.skips))
        order = pickle.dumps(("run", given, is_recorded([calls.step])), protocol=5)
        with self._choosing:
            if self._closed:
                raise Abandoned
            process = min(self._ready[:count], key=lambda process: process.tasks)
            process.tasks += 1

        def row() -> int:
            return min(start + process.status[ROW], stop - 1)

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
        if self._closed:  # The worker may have dropped the rows.
            raise Abandoned
        return reply

    def _death(self, process: _Process, calls: Calls, row: int) -> FeedlineError:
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


class _SharedPickle:
    """A pickle and every array in it, in one file in memory.

    Workers map it copy-on-write, so they share its arrays, and one that writes disturbs nobody.
    """

    def __init__(self, parts: list[Any]) -> None:
        self.number = next(_numbers)
        self.spans, size = [], 0
        for part in parts:
            self.spans.append((size, size + len(part)))
            size += -(-len(part) // _ALIGNMENT) * _ALIGNMENT
        self.descriptor = _nameless_file(size)
        weakref.finalize(self, os.close, self.descriptor)
        with open(self.descriptor, "wb", closefd=False) as file:
            for (start, _), part in zip(self.spans, parts, strict=True):
                file.seek(start)
                file.write(part)

    def holds(self, parts: list[Any]) -> bool:
        if [stop - start for start, stop in self.spans] != list(map(len, parts)):
            return False
        for (start, _), part in zip(self.spans, parts, strict=True):
            for at in range(0, len(part), _COMPARED_AT_ONCE):
                piece = bytes(part[at : at + _COMPARED_AT_ONCE])
                if os.pread(self.descriptor, len(piece), start + at) != piece:
                    return False
        return True


class _Process:
    """One worker process, and the link to it."""

    def __init__(self) -> None:
        self.link, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        page = _nameless_file(_STATUS_BYTES)
        try:
            for end in (self.link, theirs):
                end.settimeout(None)
            self.status = memoryview(mmap.mmap(page, 0)).cast("q")
            given = (theirs.fileno(), lifeline, page)
            arguments = json.dumps([list(map(str, sys.path)), [*given, time.time()]])
            flags = vars(subprocess)["_args_from_interpreter_flags"]()  # As multiprocessing does.
            self._child = subprocess.Popen(
                [sys.executable, *flags, "-c", _PROGRAM, arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=given,
                env={**_HASH_SEED, **os.environ, **_ENVIRONMENT},
                start_new_session=True,
            )
        except BaseException:
            self._let_go()
            raise
        finally:
            theirs.close()
            os.close(lifeline)
            os.close(page)
        self.is_new, self.last_words = True, ""
        self.loads_unanswered = self.tasks = 0
        self.imports: dict[str, Any] = {}
        """The parent's modules as of the last `load`, each by the spec that a reload replaces."""
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        _all.add(self)

    def load(self, shared: _SharedPickle) -> None:
        """Does not wait: `load_error` does. That is also where a dead worker shows."""
        environment = {**os.environ, **_ENVIRONMENT}
        surroundings = os.getcwd(), list(sys.path), environment, set(self.imports)
        order = pickle.dumps(("load", shared.number, shared.spans, surroundings))
        self.status[CANCEL] = 0
        self.loads_unanswered += 1
        with suppress(OSError):
            send(self.link, order, [shared.descriptor])

    def has_answered(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self.link, select.POLLIN)
        return bool(poller.poll(1000 * seconds))

    def load_error(self) -> Any:
        """The answer to the oldest `load`: None, or a `PackedError`."""
        answer = pickle.loads(receive(self.link)[0]).refusal
        self.loads_unanswered -= 1
        return answer

    def ask(self, order: bytes, awaiting: Callable[[Callable[[], Any]], Any]) -> Any:
        """One thread may send its task while another still waits for its reply."""
        with self._sending:
            with suppress(OSError):  # Receiving tells why.
                send(self.link, order)
            self._receiving.acquire()
        try:
            return awaiting(lambda: receive(self.link)[0])
        finally:
            self._receiving.release()

    def fate(self) -> str:
        """How it ended, after its link has closed."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        code = self._child.returncode
        if code is None or code >= 0:
            return "closed its connection" if code is None else f"exited with code {code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def rest(self) -> None:
        # A worker that is still starting reads nothing, and must not make us wait.
        if self.loads_unanswered < 8:
            with suppress(OSError):
                send(self.link, pickle.dumps(("rest",)))
                self.is_new = False
                _spare.append(self)
                return
        self.kill()

    def kill(self) -> None:
        try:
            _all.remove(self)
        except KeyError:
            return
        if self._child.poll() is None:
            with suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)
        self._let_go()

    def _let_go(self) -> None:
        self.link.close()
        os.close(self._lifeline)


_all: set[_Process] = set()
# A deque needs no lock, which a finalizer could not safely take.
_spare: deque[_Process] = deque()


def _borrow() -> _Process:
    """A spare worker, unless it may hold a module that has been reloaded here since."""
    imports = _imports()
    while True:
        try:
            process = _spare.pop()
        except IndexError:
            process = _Process()
        if all(imports.get(name) is spec for name, spec in process.imports.items()):
            process.imports = imports
            return process
        process.kill()


def _imports() -> dict[str, Any]:
    """The spec of each module of the user's."""
    specs = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            known = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy one.
            if isinstance(path := known.get("__file__"), str) and not is_library_file(path):
                specs[name] = known.get("__spec__")
    return specs


@atexit.register
def end_all() -> None:
    _spare.clear()
    for process in list(_all):
        process.kill()


def _disown_all() -> None:
    """A forked child must neither use its parent's workers nor keep them alive."""
    _spare.clear()
    while _all:
        _all.pop()._let_go()


def _nameless_file(size: int) -> int:
    """A file that has no name, so that nothing is left however its holders end."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("feedline")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
