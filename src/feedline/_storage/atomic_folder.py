"""Folders that many processes share: each appears whole, and stays for as long as it is in use.

Both caches stand on this: that of the readers, and that of `Dataset.cache`. A folder is written in
a `StagingDir` and gets its name by `publish`. Whoever uses it has a `Lease` in it. Nothing here
waits for another process.

A lease is an empty file, OWNER.RANDOM.lease. Its process holds OWNER.lock, which the system frees
when the process dies. That lock lies beside the folder, so that thousands of leases need one open
file, or with `lock_inside` in it, where the parent folder is the user's and must stay clean.
"""

from __future__ import annotations

import os
import platform
import re
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from feedline._core.digest import digest

LEASE_FILE = re.compile(r"[0-9a-f]{16}-\d+-[0-9a-f]{8}(\.lock|\.[0-9a-f]{8}\.lease)")
DAY = 24 * 60 * 60
_KEPT_UNVERIFIED = 14 * DAY
_shared_locks: dict[tuple[int, str], _OwnerLock] = {}

Remove = Callable[[Path], object]
"""Deletes a folder, and raises nothing if it cannot."""


class StagingDir:
    """A new folder to write in. It is removed by `close`, or with this object."""

    def __init__(self, folder: Path, remove: Remove, *, lock_inside: bool = False) -> None:
        folder.mkdir(parents=True)
        self.folder, self.lease = folder, Lease(lock_inside=lock_inside)
        self.close = weakref.finalize(self, _close, folder, self.lease, remove, os.getpid())
        self.lease.put_in(folder)
        self._numbers = count(1)

    def new_folder(self) -> Path:
        """An empty, numbered folder within it."""
        (folder := self.folder / str(next(self._numbers))).mkdir()
        return folder


def _close(folder: Path, lease: Lease, remove: Remove, process: int) -> None:
    if process == os.getpid():  # A forked child leaves its parent's.
        lease.release()
        remove(folder)


def is_abandoned(staging: Path) -> bool:
    """Whether the process that made this `StagingDir` was killed."""
    with suppress(OSError):
        if any(staging.glob("*.lease")):
            return not is_leased(staging)
        return time.time() - staging.stat().st_mtime > DAY  # Its lease may be about to come.
    return False


def publish(written: Path, folder: Path, is_whole: Callable[[], bool], remove: Remove) -> None:
    """Renames `written` to `folder`, unless another process was first and that one `is_whole`."""
    for path in written.rglob("*"):  # After a power cut, a file may have its size and no content.
        if path.is_file() and not LEASE_FILE.fullmatch(path.name):
            with open(path, "r+b") as stream:
                os.fsync(stream.fileno())
    for is_last_try in (False, True):
        try:
            written.rename(folder)
            return
        except OSError:
            if is_whole():
                return
            if is_last_try:
                raise
            remove(folder)


class Lease:
    """Tells other processes that folders are in use, until it is released or its process dies."""

    def __init__(self, *, lock_inside: bool = False) -> None:
        self._lock_inside, self._process = lock_inside, os.getpid()
        self._locks, self._paths = list[_OwnerLock](), set[str]()
        self._random = os.urandom(4).hex()

    def put_in(self, folder: Path) -> None:
        """Does nothing if there is no such folder, or if it cannot be written to."""
        with suppress(OSError):
            if not folder.is_dir():
                return
            if self._lock_inside:
                self._locks.append(lock := _OwnerLock(folder))
            else:
                lock = _shared_lock(os.path.dirname(folder))
            # The lock is held by now, so nobody can find the lease and take it for a dead one.
            self._paths.add(path := f"{folder}/{lock.name}.{self._random}.lease")
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))

    def tie_to(self, holder: object) -> None:
        """Releases it once `holder` is no longer referred to, or at exit."""
        weakref.finalize(holder, self.release)

    def release(self) -> None:
        if self._process != os.getpid():  # A forked child leaves its parent's.
            return
        while self._paths:
            with suppress(OSError):
                os.unlink(self._paths.pop())
        while self._locks:
            self._locks.pop().release()


def is_leased(folder: Path) -> bool:
    return any(map(_is_alive, folder.glob("*.lease")))


def _is_alive(lease: Path) -> bool:
    name = f"{lease.name.partition('.')[0]}.lock"
    found = [path for path in (lease.parent / name, lease.parents[1] / name) if path.exists()]
    try:
        lock = acquired(found[0], wait=False) if found else None
    except TimeoutError:
        return True
    if lock is not None:
        lock.release()
    # On a shared folder, locks may hold within one machine only.
    if name.startswith(host()) and (lock is not None or not found):
        for path in found:
            with suppress(OSError):
                path.unlink()
        return False
    with suppress(FileNotFoundError):
        return time.time() - lease.stat().st_mtime < _KEPT_UNVERIFIED
    return False


class _OwnerLock:
    """A lock that shows that this process lives. Without file locks, it is only a file."""

    def __init__(self, folder: Path) -> None:
        self.name = f"{host()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.path = folder / f"{self.name}.lock"
        self._lock, self._process = acquired(self.path, wait=False), os.getpid()
        self.path.touch()

    def release(self) -> None:
        if self._process == os.getpid():
            if self._lock is not None:
                self._lock.release()
            with suppress(OSError):
                self.path.unlink()


def _shared_lock(home: str) -> _OwnerLock:
    lock = _shared_locks.get((os.getpid(), home))
    if lock is None or not lock.path.exists():
        lock = _shared_locks[os.getpid(), home] = _OwnerLock(Path(home))
        weakref.finalize(_shared_lock, lock.release)  # At exit.
    return lock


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
