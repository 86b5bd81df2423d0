"""The program of a worker process, and the messages on its link to the parent."""

import importlib
import mmap
import os
import pickle
import socket
import struct
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from feedline._core.blocks import Items, Lazy
from feedline._core.introspection import is_library_file
from feedline._core.parallelism import Abandoned
from feedline._core.user_code import Calls
from feedline._runtime.executors.base import in_groups, raising, until_heavy
from feedline._runtime.executors.packing import Unpacked
from feedline._runtime.executors.worker import Reply, answer, pickled, refusal, unnamed, unpack

ROW, CANCEL = 0, 1
"""The numbers in a worker's status page: the row that it is on, and whether it should stop."""
_LENGTH = struct.Struct("<Q")
_SPARE_SECONDS = 600


def serve(link: int, lifeline: int, status: int, started: float) -> None:
    for descriptor in (link, lifeline, status):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    page = memoryview(mmap.mmap(status, 0)).cast("q")
    worker = _Worker(socket.socket(fileno=link), page, started)
    # A child of the function's must not hide this process's death from the parent.
    os.register_at_fork(after_in_child=worker.link.close)
    with suppress(EOFError, ConnectionError, TimeoutError):
        worker.serve()
    os._exit(0)  # Threads that the function started must not keep the process.


def _die_with_parent(lifeline: int) -> None:
    """Nothing is ever written to the pipe, and it closes when the parent ends in whatever way."""
    import fcntl  # The parent imports this module on Windows too.

    # On Linux the signal ends even a function that never lets go of the GIL.
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


class _Worker:
    """Obeys the parent's orders, each of which names one of `load`, `rest` and `run`."""

    def __init__(self, link: socket.socket, status: memoryview, started: float) -> None:
        self.link, self.status, self.started = link, status, started
        self.work: Unpacked | None = None
        self.is_fresh = True

    def serve(self) -> None:
        while True:
            message, descriptors = receive(self.link)
            self.link.settimeout(None)
            order, *arguments = pickle.loads(message)
            try:
                reply = getattr(self, order)(*arguments, *descriptors)
            except Exception as error:
                reply = refusal(error, self.work)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            if reply is not None:
                send(self.link, reply)

    def load(self, number: int, spans: Any, surroundings: Any, descriptor: int) -> bytes:
        try:
            folder, sys.path[:], environment, imported = surroundings
            if self._has_outdated_code(imported):
                os._exit(0)  # The parent starts another.
            os.chdir(folder)
            if dict(os.environ) != environment:
                os.environ.clear()
                os.environ.update(environment)
                time.tzset()
            memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
        finally:
            os.close(descriptor)
        importlib.invalidate_caches()
        self.work = unpack([memory[start:stop] for start, stop in spans], number)
        self.is_fresh = False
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

    def rest(self) -> None:
        """Waits for the next epoch."""
        self.work, self.is_fresh = None, False
        self.link.settimeout(_SPARE_SECONDS)

    def run(self, task: bytes, records_files: bool) -> bytes:
        work = self.work
        assert work is not None
        return pickled(answer(work, partial(self._results, work, task), records_files), work)

    def _results(self, work: Unpacked, task: bytes) -> Items:
        (function, spec, _), status = work.work, self.status
        inputs, keys, step, skips = pickle.loads(task)
        results = Calls(function, spec, keys, step, unnamed, skips).results

        def begin(row: int) -> int:
            if status[CANCEL]:
                raise Abandoned
            status[ROW] = row
            return row

        count = len(inputs)
        block = Lazy(
            raising(inputs), range(count), lambda given, at: results(given, map(begin, at))
        )
        try:
            return Items(until_heavy(in_groups(block), count))
        except Abandoned:
            return Items([])
        finally:
            status[ROW] = 0


def send(link: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    header = _LENGTH.pack(len(message))
    if descriptors:
        socket.send_fds(link, [header], descriptors)
    else:
        link.sendall(header)
    link.sendall(message)


def receive(link: socket.socket) -> tuple[bytearray, list[int]]:
    """Raises `EOFError` if the other side has gone."""
    header, descriptors, _, _ = socket.recv_fds(link, _LENGTH.size, 1)
    (length,) = _LENGTH.unpack(header + _exactly(link, _LENGTH.size - len(header)))
    return _exactly(link, length), descriptors


def _exactly(link: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (got := link.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[got:]
    return data
