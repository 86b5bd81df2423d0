"""Worker threads that belong to one iterator and end with it."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from feedline._runtime.cores import usable_cores

__all__ = ["Workers", "usable_cores"]

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]


class Workers:
    """Unlike `ThreadPoolExecutor`, still takes work after the main thread has ended."""

    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._count = count
        self._process = os.getpid()
        self._closed = False
        # Re-entrant, since the garbage collector may close an iterator at any point.
        self._lock = threading.RLock()
        _open.add(self)

    @property
    def usable(self) -> bool:
        """False once closed, and in a forked child, which has none of the threads."""
        return not self._closed and self._process == os.getpid()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queues `work`. If no thread can start, it waits for the caller to cancel and do it."""
        future: Future[T] = Future()
        with self._lock:
            if not self._closed:
                self._tasks.put((future, work))
                if len(self._threads) < self._count:
                    self._start_thread()
        return future

    def _start_thread(self) -> None:
        thread = threading.Thread(
            target=_serve, args=(self._tasks,), name="feedline-read", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            self._count = len(self._threads)
        else:
            self._threads.append(thread)

    @property
    def running(self) -> bool:
        return self.usable and bool(self._threads)

    def close(self) -> None:
        if not self.usable:
            return
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        # The garbage collector may close an iterator on one of its own workers.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while (task := tasks.get()) is not None:
        future, work = task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        # An idle thread must not keep its last block alive.
        del task, future, work


_open: weakref.WeakSet[Workers] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A thread that leaves native code while the interpreter shuts down aborts the process.
    for workers in list(_open):
        workers.close()
