"""The program of a worker process."""

import fcntl
import importlib
import mmap
import os
import pickle
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from feedline._core.blocks import Items
from feedline._core.introspection import is_library_file
from feedline._core.user_code import Calls
from feedline._runtime.executors.local import HEAVY_BYTES, WEIGHED_EVERY
from feedline._runtime.executors.packing import Unpacked
from feedline._runtime.executors.processes import CANCEL, ROW, receive, send
from feedline._runtime.executors.worker import (
    Reply,
    activate,
    answer,
    packed_error,
    pickled,
    refusal,
)

_SPARE_SECONDS = 600


def serve(link: int, lifeline: int, status: int, started: float) -> None:
    for descriptor in (link, lifeline, status):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    worker = _Worker(
        socket.socket(fileno=link), memoryview(mmap.mmap(status, 0)).cast("q"), started
    )
    # A child of the function's must not hide this process's death from the parent.
    os.register_at_fork(after_in_child=worker.link.close)
    with suppress(EOFError, ConnectionError, TimeoutError):
        worker.serve()
    os._exit(0)  # Threads that the function started must not keep the process.


def _die_with_parent(lifeline: int) -> None:
    """Nothing is ever written to the pipe, and it closes when the parent ends in whatever way."""
    # On Linux the signal ends even a function that never lets go of the GIL.
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


class _BareCalls(Calls):
    """Calls whose errors gain no context: the parent knows the step, the row and what to skip."""

    def failed(self, error: Exception, i: int) -> NoReturn:
        raise error


class _Worker:
    """Obeys the parent's orders, each of which names one of `load`, `rest` and `run`."""

    def __init__(self, link: socket.socket, status: memoryview, started: float) -> None:
        self.link, self.status, self.started = link, status, started
        self.loaded: dict[int, Unpacked] = {}
        self.current: Unpacked | None = None
        self.is_fresh = True

    def serve(self) -> None:
        while True:
            message, descriptors = receive(self.link)
            self.link.settimeout(None)
            order, *arguments = pickle.loads(message)
            try:
                reply = getattr(self, order)(*arguments, *descriptors)
            except Exception as error:
                reply = refusal(error, self.current)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            if reply is not None:
                send(self.link, reply)

    def load(self, number: int, spans: Any, world: Any, descriptor: int) -> bytes:
        try:
            folder, sys.path[:], environment, imported = world
            if self._has_outdated_code(imported):
                os._exit(0)  # The parent starts another.
            os.chdir(folder)
            if dict(os.environ) != environment:
                os.environ.clear()
                os.environ.update(environment)
                time.tzset()
            if is_new := number not in self.loaded:
                importlib.invalidate_caches()
                memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
                self.loaded[number] = Unpacked([memory[start:stop] for start, stop in spans])
                self.is_fresh = False
        finally:
            os.close(descriptor)
        activate(self.loaded[number], is_new)
        self.current = self.loaded[number]
        return pickle.dumps(Reply())

    def _has_outdated_code(self, imported: set[str]) -> bool:
        """Whether the user has edited a module that came here, and that the parent would now read.

        Of those that it has `imported`, the parent knows itself when it has reloaded one.
        """
        if self.is_fresh:
            return False
        for name, module in list(sys.modules.items()):
            path = None if name in imported else getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and not is_library_file(path):
                with suppress(OSError):
                    if self.started < os.path.getmtime(path) <= time.time():
                        return True
        return False

    def rest(self, wanted: set[int]) -> None:
        """Waits for the next epoch, with the functions of the datasets that still exist."""
        self.loaded = {number: work for number, work in self.loaded.items() if number in wanted}
        self.current, self.is_fresh = None, False
        self.link.settimeout(_SPARE_SECONDS)

    def run(self, task: bytes, records_files: bool) -> bytes:
        work = self.current
        assert work is not None
        return pickled(answer(work, partial(self._results, work, task), records_files), work)

    def _results(self, work: Unpacked, task: bytes) -> Items:
        (function, spec, _), status = work.work, self.status
        inputs, keys = pickle.loads(task)
        calls, results = _BareCalls(function, spec, keys, "", str), list[Any]()
        weight = 0
        for row, element in enumerate(inputs):
            if row and not row % WEIGHED_EVERY:
                weight += Items(results[-1:]).nbytes() * WEIGHED_EVERY
            if status[CANCEL] or weight > HEAVY_BYTES:
                break
            status[ROW] = row
            try:
                results.append(calls.result(element, row))
            except BaseException as error:
                results.append(packed_error(error, work.dumps))
        status[ROW] = 0
        return Items(results)
