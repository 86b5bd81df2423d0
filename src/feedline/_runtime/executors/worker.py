"""The program of a worker process."""

import fcntl
import importlib
import io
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

import cloudpickle

from feedline._core.blocks import Columns, Items
from feedline._core.introspection import is_library_file
from feedline._core.opened_files import recorded
from feedline._core.stacking import stack_alike
from feedline._core.user_code import Calls
from feedline._core.values import UnfitValue
from feedline._runtime.executors.channel import CANCEL, ROW, receive, send
from feedline._runtime.executors.remote_errors import packed_error
from feedline._runtime.executors.reseeding import Reseeder
from feedline._runtime.executors.shipping import Unpacked, mapped_parts, original_class
from feedline._runtime.executors.task import HEAVY_BYTES, WEIGHED_EVERY

_SPARE_SECONDS = 600
_SMALL_ROW_BYTES = 8 << 10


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


def compact(results: list[Any]) -> list[Any] | Columns:
    """Small rows by column, since pickling costs microseconds for each array or NumPy number."""
    if results and Items(results[:1]).nbytes() < _SMALL_ROW_BYTES:
        columns = stack_alike(results)
        if columns is not None:
            return Columns(columns, len(results))
    return results


class Replier(cloudpickle.Pickler):  # type: ignore[misc]
    classes: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.classes:
            return original_class, (self.classes[id(value)],)
        return super().reducer_override(value)


class _BareCalls(Calls):
    def failed(self, error: Exception, i: int) -> NoReturn:
        raise error  # The parent knows the step and the row, and whether to skip it.


class _Worker:
    def __init__(self, link: socket.socket, status: memoryview, started: float) -> None:
        self.link, self.status, self.started = link, status, started
        self.shipments: dict[int, Unpacked] = {}
        self.reseeder = Reseeder()
        self.work: Any = None
        self.classes: dict[int, int] = {}

    def serve(self) -> None:
        while True:
            message, descriptors = receive(self.link)
            self.link.settimeout(None)
            order, *arguments = pickle.loads(message)
            try:
                reply = getattr(self, order)(*arguments, *descriptors)
            except Exception as error:
                reply = self._dumps(packed_error(error, self._dumps))
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            if reply is not None:
                send(self.link, reply)

    def _dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        pickler = Replier(file, protocol=5)
        pickler.classes = self.classes
        pickler.dump(value)
        return file.getvalue()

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
            if is_new := number not in self.shipments:
                importlib.invalidate_caches()
                self.shipments[number] = Unpacked(mapped_parts(descriptor, spans))
        finally:
            os.close(descriptor)
        shipment = self.shipments[number]
        if is_new or shipment.restore_settings():
            self.reseeder.start()
        self.work, self.classes = shipment.work, shipment.classes
        return self._dumps(None)

    def _has_outdated_code(self, imported: set[str]) -> bool:
        """Whether the user has edited a module that came here, and that the parent would now read.

        Of those that it has `imported`, the parent knows itself when it has reloaded one.
        """
        if not self.shipments and self.work is None:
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
        self.shipments = {n: held for n, held in self.shipments.items() if n in wanted}
        self.work, self.classes = (), {}
        self.link.settimeout(_SPARE_SECONDS)

    def run(self, task: bytes, records_files: bool) -> bytes:
        with recorded(records_files) as opened:
            results, cost = self.reseeder.run(partial(self._results, task))
        try:
            return self._dumps((compact(results), True, cost, opened))
        except Exception:
            return self._dumps((list(map(self._sendable, results)), False, cost, opened))

    def _results(self, task: bytes) -> tuple[list[Any], tuple[float, float]]:
        began, cpu = time.perf_counter(), time.thread_time()
        (function, spec, _), status = self.work, self.status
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
                results.append(packed_error(error, self._dumps))
        status[ROW] = 0
        return results, (time.perf_counter() - began, time.thread_time() - cpu)

    def _sendable(self, result: Any) -> Any:
        try:
            self._dumps(result)
        except Exception as error:
            unfit = UnfitValue(f"it cannot be pickled to leave its worker process ({error})")
            return packed_error(unfit, self._dumps)
        return result
