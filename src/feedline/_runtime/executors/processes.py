"""Worker processes. They are lent to one step at a time, and kept for the next epoch.

Each is a fresh interpreter that never imports the user's script, so it needs no `__main__` guard
and inherits no thread or lock. It has a session of its own, so Ctrl-C reaches only the parent.
"""

import atexit
import itertools
import json
import mmap
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from feedline._core.introspection import is_library_file

ROW, CANCEL = 0, 1
"""The numbers in a worker's status page: the row that it is on, and whether it should stop."""
_STATUS_BYTES = 16
_LENGTH = struct.Struct("<Q")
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


def why_no_processes() -> str | None:
    if os.name != "posix":
        return "worker processes need Linux or macOS"
    if getattr(sys, "frozen", False) or not sys.executable:
        return "this program has no Python executable to start"
    return None


class SharedPickle:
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


class Process:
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

    def load(self, shared: SharedPickle) -> None:
        """Does not wait: `load_error` does. That is also where a dead worker shows."""
        world = os.getcwd(), list(sys.path), {**os.environ, **_ENVIRONMENT}, set(self.imports)
        order = pickle.dumps(("load", shared.number, shared.spans, world))
        self.status[CANCEL] = 0
        self.loads_unanswered += 1
        if shared.number not in _live_pickles:
            _live_pickles.add(shared.number)
            weakref.finalize(shared, _forget, shared.number).atexit = False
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
        try:
            # A worker that is still starting reads nothing, and must not make us wait.
            if self.loads_unanswered < 8:
                send(self.link, pickle.dumps(("rest", set(_live_pickles))))
                self.is_new = False
                _spare.append(self)
                return
        except OSError:
            pass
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


_all: set[Process] = set()
# A deque needs no lock, which a finalizer could not safely take.
_spare: deque[Process] = deque()
_live_pickles: set[int] = set()


def borrow() -> Process:
    """A spare worker, unless it may hold a module that has been reloaded here since."""
    imports = _imports()
    while True:
        try:
            process = _spare.pop()
        except IndexError:
            process = Process()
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


def _forget(number: int) -> None:
    _live_pickles.discard(number)
    for _ in range(len(_spare)):
        with suppress(IndexError):
            _spare.popleft().rest()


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


def send(link: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    header = _LENGTH.pack(len(message))
    if descriptors:
        socket.send_fds(link, [header], descriptors)
        link.sendall(message)
    elif len(message) < 1 << 16:
        link.sendall(header + message)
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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
