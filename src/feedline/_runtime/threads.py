"""Threads that belong to one iteration and end with it, and the watch for those that stall.

Those that run a user's code are asked to stop, and never waited for without limit: a function
may not return.
"""

import atexit
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary, ref

from feedline._core.origin import warn
from feedline._core.parallelism import Abandoned, StopFlag, stop_if_abandoned, this_thread
from feedline._core.user_code import WATCHED, innermost_watched
from feedline._runtime.limits import in_flight_bytes, stall_seconds
from feedline.errors import FeedlineError

T = TypeVar("T")

_GRACE_SECONDS = 0.5
POLL_SECONDS = 0.1
"""How soon a thread that waits sees that it has been told to stop."""
_STEPS_KEPT = 32
_RETIRE = object()
"""In a queue of jobs, ends the one thread that takes it."""


class ThreadGroup:
    """Threads that are started, stopped and waited for together."""

    holds_elements = True

    def __init__(self) -> None:
        self.halt = StopFlag()
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()
        _open.add(self)

    @property
    def inherited(self) -> bool:
        """True in a forked child, which has none of the threads."""
        return self._process != os.getpid()

    def refuse_if_inherited(self, step: str) -> None:
        if self.inherited:
            raise FeedlineError(
                f"{step} cannot go on in a forked process: its workers stayed in the parent.\n"
                "  Start a new iteration after the fork; load_state_dict picks up where this stood."
            )

    def spawn(self, target: Callable[[], None], name: str) -> bool:
        """False if the system has no thread to give."""
        arguments = (target, self.halt)
        thread = threading.Thread(target=_run, args=arguments, name=f"feedline-{name}", daemon=True)
        self._threads.append(thread)  # First, since Ctrl-C may come while `start` waits for it.
        try:
            thread.start()
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # It upset a lock within `start`.
                raise error.__context__ from None
            self._threads.remove(thread)
            return False
        return True

    def wake(self) -> None:
        """Makes idle threads see `halt`. It may be called twice."""

    def release(self) -> None:
        """Lets go of what the threads used, once they have ended or have been given up."""

    def join(self, deadline: float) -> None:
        for thread in self._others():
            thread.join(max(0, deadline - monotonic()))

    def _others(self) -> list[threading.Thread]:
        # The garbage collector may close an iterator on one of its own threads.
        this = threading.current_thread()
        return [thread for thread in self._threads if thread is not this and thread.is_alive()]

    def close(self) -> None:
        close_together([self])


def _run(target: Callable[[], None], halt: StopFlag) -> None:
    this_thread.halt = halt
    with suppress(Abandoned):
        target()


def close_together(groups: Iterable[ThreadGroup]) -> None:
    running = [group for group in groups if not group.halt.requested and not group.inherited]
    try:
        _stop(running)
        deadline = monotonic() + _GRACE_SECONDS
        for group in running:
            group.join(deadline)
    except KeyboardInterrupt:
        _stop(running)  # Nobody else will: a group that has been asked to halt counts as closed.
        raise
    finally:
        for group in running:
            group.release()


def _stop(groups: list[ThreadGroup]) -> None:
    for group in groups:
        group.halt.requested = True
    for group in groups:
        group.wake()


class SharedResources:
    """What the parallel steps of one iteration share: their end, the memory and the cores."""

    def __init__(self) -> None:
        self.closed = False
        self.among = 1
        """How many iterations share the memory."""
        self.loads: dict[int, float] = {}
        """The cores that each step has lately kept busy."""
        self._groups: WeakSet[ThreadGroup] = WeakSet()
        self._steps: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        # `interleave` may open steps without number, and the older ones must end.
        self._recent: deque[Any] = deque(maxlen=_STEPS_KEPT)
        self._lock = threading.RLock()

    def add(self, group: ThreadGroup) -> None:
        """The group will be closed with the iteration."""
        with self._lock:
            self._groups.add(group)
        if self.closed:
            group.close()

    def one_for(self, step: Any, make: Callable[[], T]) -> T:
        """What all readers of `step` share, made when the first one asks."""
        with self._lock:
            made: T | None = self._steps.get(step)
            if made is None:
                made = self._steps[step] = make()
                self._recent.append(made)
            return made

    def bytes_each(self) -> int:
        with self._lock:
            holders = sum(g.holds_elements and not g.halt.requested for g in self._groups)
        return in_flight_bytes() // (max(1, holders) * self.among)

    def close(self) -> None:
        self.closed = True
        with self._lock:
            groups = list(self._groups) if self._groups else None
        if groups:
            close_together(groups)
        self._recent.clear()


_open: WeakSet[ThreadGroup] = WeakSet()


@atexit.register
def _close_all() -> None:
    close_together(list(_open))


class PlainFuture(Future[T]):
    """A future on plain locks, without callbacks.

    Ctrl-C can leave the condition of the usual one locked, and its worker then waits for ever.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._value: T
        self._error: BaseException | None = None
        self._is_cancelled = self._is_done = False
        self._claim, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        if self._claim.acquire(blocking=False) and self._work is not None:
            try:
                self._value = self._work()
            except BaseException as error:
                self._error = error
            self._work, self._is_done = None, True
            self._unfinished.release()

    def cancel(self) -> bool:
        if self._claim.acquire(blocking=False):
            self._work, self._error = None, CancelledError()
            self._is_cancelled = self._is_done = True
            self._unfinished.release()
        return self._is_cancelled

    def done(self) -> bool:
        return self._is_done

    def wait(self, seconds: float) -> bool:
        """Whether it is done within that time."""
        if not self._is_done and self._unfinished.acquire(timeout=seconds):
            self._unfinished.release()
        return self._is_done

    def exception(self, timeout: float | None = None) -> BaseException | None:
        # Never in one long wait. Ctrl-C may leave another thread's `run`, `cancel` or `wait` with
        # a lock taken, and closing would then wait for this thread for ever.
        while not self.wait(POLL_SECONDS if timeout is None else timeout):
            if timeout is not None:
                raise TimeoutError
            stop_if_abandoned()
        return self._error

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            del self  # The traceback holds this frame, which would close a cycle.


class Workers(ThreadGroup):
    """A pool of up to `count` threads, which start as work comes.

    Unlike `ThreadPoolExecutor`, it still takes work after the main thread has ended.
    """

    role = "read"

    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[object] = SimpleQueue()
        self._count, self._serving = count, 0
        # Re-entrant, since the garbage collector may close an iterator at any point.
        self._lock = threading.RLock()
        super().__init__()

    @property
    def usable(self) -> bool:
        """False once closed, and in a forked child, which has none of the threads."""
        return not self.halt.requested and not self.inherited

    @property
    def running(self) -> bool:
        return self.usable and bool(self._threads)

    def resize(self, count: int) -> None:
        """Threads that are too many end after the work that is queued now."""
        with self._lock:
            self._count = count
            if self._serving > count:
                self._threads = [thread for thread in self._threads if thread.is_alive()]
            while self._serving > count:
                self._tasks.put(_RETIRE)
                self._serving -= 1

    def submit(self, work: Callable[[], T]) -> PlainFuture[T]:
        """Queues `work`. If no thread can start, it waits for the caller to cancel and do it."""
        job = PlainFuture(work)
        with self._lock:
            if not self.halt.requested:
                self._tasks.put(job)
                if self._serving < self._count:
                    self._add_thread()
        return job

    def _add_thread(self) -> None:
        # Should Ctrl-C keep `close` from running, dropping the workers ends their threads.
        owner = ref(self, self._tasks.put)
        if self.spawn(partial(_serve, self._tasks, owner), self.role):
            self._serving += 1
        else:
            self._count = self._serving

    def wake(self) -> None:
        with self._lock:
            self._tasks.put(None)

    def join(self, deadline: float) -> None:
        """Gives up only on a user's function. Our own code ends, and must be waited for: a
        thread that leaves it while the interpreter shuts down aborts the process."""
        if threading.current_thread().name == "feedline-read":
            # The garbage collector closes us on a helper, for whose piece our threads may wait.
            super().join(deadline)
            return
        for thread in self._others():
            thread.join(max(0, deadline - monotonic()))
            while thread.is_alive() and not _is_in_users_code(thread):
                thread.join(0.05)


def _is_in_users_code(thread: threading.Thread) -> bool:
    return innermost_watched(_top_frames().get(thread.ident or 0)) is not None


def _top_frames() -> dict[int, FrameType]:
    """Python 3.11 may collect garbage while it holds its lock on the threads, and deadlock."""
    collects = gc.isenabled()
    try:
        gc.disable()
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()


def _serve(tasks: SimpleQueue[object], _owner: object) -> None:
    """Anything but a job is the mark to stop, which each thread passes on to the next.

    So it also reaches a thread that Ctrl-C has kept from being counted.
    """
    while isinstance(job := tasks.get(), PlainFuture):
        job.run()
        del job  # An idle thread must not keep its last block alive.
    if job is not _RETIRE:
        tasks.put(None)


_Call = tuple[FrameType, int]
_reported: dict[_Call, object] = {}
"""Every iteration's monitor sees every thread, and only one may speak."""


class StallMonitor(ThreadGroup):
    """Warns of each call of a user's function that takes longer than `stall_seconds`.

    Its thread looks at the others' stacks now and then, so the calls themselves pay nothing.
    """

    holds_elements = False

    def __init__(self) -> None:
        super().__init__()
        self._patience = stall_seconds()
        self._woken: SimpleQueue[None] = SimpleQueue()

    def start(self) -> None:
        self.spawn(self._watch, "watch")

    def wake(self) -> None:
        self._woken.put(None)

    def _watch(self) -> None:
        since: dict[_Call, float] = {}
        try:
            while not self.halt.requested:
                try:
                    self._woken.get(timeout=min(self._patience / 4, threading.TIMEOUT_MAX / 2))
                except Empty:
                    since = self._look(since)
        finally:
            for call in since:
                _reported.pop(call, None)

    def _look(self, since: dict[_Call, float]) -> dict[_Call, float]:
        now, calls = monotonic(), _calls_in_progress()
        for call in since.keys() - calls.keys():
            _reported.pop(call, None)
        since = {call: since.get(call, now) for call in calls}
        late = [call for call in calls if now - since[call] >= self._patience]
        new = [call for call in late if call not in _reported]
        # When a server hangs, hundreds of threads do, and one warning is enough.
        if new and all(_reported.setdefault(call, self) is self for call in new):
            first = min(new, key=lambda call: (since[call], call[1]))
            describe, place = calls[first]
            step, source = describe()
            others = f" So have {len(new) - 1:,} more calls." if len(new) > 1 else ""
            warn(
                f"{step} has been on {source} for {now - since[first]:.3g} s, "
                f"{place}.{others}\n  Feedline goes on waiting. If a call may take "
                "so long, raise FEEDLINE_STALL_SECONDS."
            )
        return since


def _calls_in_progress() -> dict[_Call, tuple[Callable[[], tuple[str, str]], str]]:
    """For each thread's innermost call: what gives its step and row, and where it stands."""
    calls: dict[_Call, Any] = {}
    for top in _top_frames().values():
        if (frame := innermost_watched(top)) is None:
            continue
        mark, at = WATCHED[frame.f_code], SimpleNamespace(**frame.f_locals)
        try:
            row = mark.row(at)
        except AttributeError:  # It has not come to its first call.
            continue
        if row is not None:
            here = f"now in {top.f_code.co_name} at {top.f_code.co_filename}:{top.f_lineno}"
            calls[frame, row] = partial(mark.describe, at), mark.place or here
    return calls
