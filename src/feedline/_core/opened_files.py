"""Records the files that users' functions open, from Python's audit events."""

from __future__ import annotations

import os
import stat
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any

from feedline._core.digest import digest
from feedline._core.user_code import WATCHED

Access = tuple[str, bool]
"""A path as the function gave it, and whether it was opened to be written."""

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_READ_CODE = ("importlib._bootstrap", "_frozen_importlib", "linecache")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_recording: dict[int, weakref.ref[OpenedFiles]] = {}


def stamp_of(path: Any) -> tuple[int, int, int] | None:
    """What changes when the file does; None if `path` names no file."""
    if isinstance(path, (str, bytes, os.PathLike)):
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


def state_of(path: str) -> str:
    """Of a file, its stamp; of a folder, the names in it; and "" where there is neither."""
    if stamp := stamp_of(path):
        # SQLite keeps recent changes in a log beside the file. Merely reading makes an empty one.
        log = stamp_of(f"{path}-wal")
        return str(stamp + log[:2] if log and log[0] else stamp)
    with suppress(OSError, ValueError):
        return digest("/".join(sorted(os.listdir(path))))
    return ""


class OpenedFiles:
    """What the functions of these steps open. Without `steps`, what this whole process opens."""

    def __init__(self, steps: Collection[str] | None = None) -> None:
        self.steps = steps
        self.read: dict[str, str] = {}
        """Each path's state when it was first opened."""
        self.written: set[str] = set()

    def start(self) -> None:
        if self.steps is None or self.steps:
            _install_hook()
            key = id(self)
            _recording[key] = weakref.ref(self, lambda _: _recording.pop(key, None))

    def stop(self) -> None:
        _recording.pop(id(self), None)

    def add(self, path: str, is_written: bool) -> None:
        if is_written:
            self.written.add(path)
        elif path not in self.read:
            self.read[path] = "" if self.steps is None else state_of(path)


@contextmanager
def recorded(is_wanted: bool) -> Iterator[list[Access]]:
    """In a worker: a list that ends up with all that was opened."""
    files, accesses = OpenedFiles(), list[Access]()
    if is_wanted:
        files.start()
    try:
        yield accesses
    finally:
        files.stop()
        accesses += [(path, path in files.written) for path in (*files.read, *files.written)]


def _recorders() -> list[OpenedFiles]:
    return [files for reference in list(_recording.values()) if (files := reference()) is not None]


def is_recorded(steps: Collection[str]) -> bool:
    return any(step in (files.steps or ()) for files in _recorders() for step in steps)


def report(steps: Collection[str], accesses: Iterable[Access]) -> None:
    """Passes on what a worker has opened for these steps."""
    for files in _recorders():
        if files.steps is None or any(step in files.steps for step in steps):
            for access in accesses:
                files.add(*access)


@cache
def _install_hook() -> None:
    """It cannot be removed, and returns at once while nothing records."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _recording:
        # An error here would fail the user's own call. A file descriptor is no path.
        with suppress(Exception):
            path = "." if arguments[0] is None else os.fsdecode(arguments[0])
            if (steps := _running_steps(sys._getframe(1))) is not None:
                report(steps, [(path, event == "open" and bool(arguments[2] & _WRITING))])


def _running_steps(frame: FrameType | None) -> list[str] | None:
    """The steps whose functions this thread is in. None where Python reads code for them."""
    steps: list[str] = []
    while frame is not None:
        code = frame.f_code
        reads_code = frame.f_globals.get("__name__") in _READ_CODE
        if (reads_code and not steps) or code is state_of.__code__:
            return None
        if code in WATCHED:
            caller = frame.f_locals["self"]
            steps.append(caller.step if hasattr(caller, "step") else caller.node.label)
        frame = frame.f_back
    return steps
