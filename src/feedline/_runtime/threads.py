"""Threads for built-in work, which belong to one iterator and end with it."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import TypeVar
from weakref import ref

from feedline._core.user_code import innermost_watched
from feedline._runtime.team import Threads

T = TypeVar("T")


class _Job(Future[T]):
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

    def exception(self, timeout: float | None = None) -> BaseException | None:
        patience = -1 if timeout is None else timeout
        if not self._is_done and self._unfinished.acquire(timeout=patience):
            self._unfinished.release()
        if not self._is_done:
            raise TimeoutError
        return self._error

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            del self  # The traceback holds this frame, which would close a cycle.


class Workers(Threads):
    """Unlike `ThreadPoolExecutor`, still takes work after the main thread has ended."""

    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[object] = SimpleQueue()
        self._count = count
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

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queues `work`. If no thread can start, it waits for the caller to cancel and do it."""
        job = _Job(work)
        with self._lock:
            if not self.halt.requested:
                self._tasks.put(job)
                if len(self._threads) < self._count:
                    self._add_thread()
        return job

    def _add_thread(self) -> None:
        # Should Ctrl-C keep `close` from running, dropping the workers ends their threads.
        owner = ref(self, self._tasks.put)
        if not self.spawn(partial(_serve, self._tasks, owner), "read"):
            self._count = len(self._threads)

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
    return innermost_watched(sys._current_frames().get(thread.ident or 0)) is not None


def _serve(tasks: SimpleQueue[object], _owner: object) -> None:
    """Anything but a job is the mark to stop, which each thread passes on to the next."""
    while isinstance(job := tasks.get(), _Job):
        job.run()
        del job  # An idle thread must not keep its last block alive.
    tasks.put(None)
