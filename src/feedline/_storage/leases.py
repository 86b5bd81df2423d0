"""Lets a job mark the cache entries that it uses, so that no other job removes them.

A lease is an empty file in the entry, named after its process. Each process holds one lock beside
the entries, which the system frees when it dies, so thousands of leases need one open file.
"""

from __future__ import annotations

import os
import platform
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline._core.digest import digest

SUFFIX = ".lease"
_UNVERIFIED_SECONDS = 14 * 24 * 60 * 60
_own_locks: dict[tuple[int, Path], Any] = {}


def host() -> str:
    return digest(platform.node())


def acquired(path: Path, *, wait: bool) -> Any:
    """The lock, or None on a file system without locks. `TimeoutError` if it is taken."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise
    except (OSError, NotImplementedError):
        return None
    return lock


class Lease:
    """Lasts as long as `holder` does, in whichever folder it was last put."""

    def __init__(self, holder: object) -> None:
        self._holder, self._paths = holder, list[Path]()
        self._name = ""

    def put_in(self, folder: Path) -> None:
        with suppress(OSError):  # There is no such entry, or nobody may change the cache.
            if folder.is_dir():
                if not self._name:
                    self._name = f"{_own_name(folder.parent)}.{os.urandom(4).hex()}{SUFFIX}"
                    weakref.finalize(self._holder, _remove, self._paths, os.getpid())
                self._paths.append(folder / self._name)
                self._paths[-1].touch()


def _remove(paths: list[Path], owner: int) -> None:
    for path in paths if os.getpid() == owner else ():  # A forked child leaves its parent's.
        with suppress(OSError):
            path.unlink()


def _own_name(home: Path) -> str:
    path, _ = _own_locks.get((os.getpid(), home), (None, None))
    if path is None or not path.exists():
        path = home / f"{host()}-{os.urandom(6).hex()}.lock"
        _own_locks[os.getpid(), home] = path, acquired(path, wait=False)
        weakref.finalize(_own_name, _remove, [path], os.getpid())  # At exit.
    return str(path.stem)


def is_leased(folder: Path) -> bool:
    return any(map(_is_alive, folder.glob(f"*{SUFFIX}")))


def _is_alive(lease: Path) -> bool:
    path = lease.parent.parent / f"{lease.name.partition('.')[0]}.lock"
    try:
        lock = acquired(path, wait=False)
    except TimeoutError:
        return True
    if lock is not None:
        lock.release()
        if path.name.startswith(host()):  # On a shared folder, locks may hold in one machine only.
            path.unlink(missing_ok=True)
            return False
    return time.time() - lease.stat().st_mtime < _UNVERIFIED_SECONDS
