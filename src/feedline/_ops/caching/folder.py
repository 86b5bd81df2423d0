"""The folder of a cache on disk, which may also hold files that are not ours.

An entry is a subfolder named feedline-v2-SLOT-FINGERPRINT. It is written elsewhere, and gets that
name when it is whole. Processes that fill the same cache never wait for each other, since each
may be the rank that the other is training with. Whoever reads an entry holds a lock in it.
"""

from __future__ import annotations

import gc
import os
import re
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline._ops.caching.dependencies import Dependencies
from feedline._ops.caching.stored_rows import VERSION, StoredRows, open_rows
from feedline._storage.leases import acquired, host
from feedline.errors import DataError

_PREFIX = f"feedline-v{VERSION}-"
_ANY_PREFIX = f"feedline-v[1-{VERSION}]-"
_ENTRY = re.compile(_ANY_PREFIX + r"(?P<slot>[0-9a-f]{16})-[0-9a-f]{32}")
_WORKSHOP = re.compile(_ANY_PREFIX + r"(?P<host>[0-9a-f]{16})-[0-9a-f]{16}\.part")
_READER = re.compile(r"(?P<host>[0-9a-f]{16})-(?P<process>\d+)-[0-9a-f]{8}\.lock")
_OUR_FILE = re.compile(rf"(\d+|shared)\.bin|columns\.json|(new-)?lock|{_READER.pattern}")
_PLAN_DIGITS, _FILES_DIGITS = 20, 12
_UNVERIFIED_SECONDS = 14 * 24 * 60 * 60


class Entry:
    """Its fingerprint has two parts: of the plan, and of the files that the functions read."""

    def __init__(self, home: Path, slot: str, fingerprint: str, dependencies: Dependencies) -> None:
        self.home, self.slot, self.dependencies = home, slot, dependencies
        self._stem = f"{_PREFIX}{slot}-{fingerprint[:_PLAN_DIGITS]}"

    def find(self) -> StoredRows | None:
        """None also for an entry that is damaged. Publishing replaces it."""
        for folder, _ in _named(self.home, _ENTRY):
            if folder.name.startswith(self._stem) and (rows := _opened(folder)) is not None:
                state = self.dependencies.digest_now(rows.store.metadata["files"])
                if folder == self._folder(state):
                    return rows
        return None

    def _folder(self, state: str) -> Path:
        return self.home / f"{self._stem}{state[:_FILES_DIGITS]}"

    def publish(self, written: StoredRows, state: str) -> StoredRows:
        """Gives the finished store its name, and removes what it replaces."""
        source, folder = written.store.folder, self._folder(state)
        assert source is not None
        for path in source.iterdir():  # After a power cut, a file may have its size and no content.
            with open(path, "r+b") as stream:
                os.fsync(stream.fileno())
        if sys.platform == "win32":  # A folder of mapped files cannot be renamed there.
            vars(written).clear()
        for retry in (False, True):
            try:
                source.rename(folder)
                break
            except OSError:
                if (found := _opened(folder)) is not None:  # Another process was first.
                    return found
                if retry:
                    raise
                _remove(folder)
        found = _opened(folder)
        for path, match in _named(self.home, _ENTRY):
            if match["slot"] == self.slot and path != folder and not _is_in_use(path):
                _remove(path)
        # Another process may have replaced it already. Our maps outlive their files.
        return written if found is None else found


def _opened(folder: Path) -> StoredRows | None:
    """The entry's rows, which nobody removes while they exist."""
    path, lock = folder / f"{host()}-{os.getpid()}-{os.urandom(4).hex()}.lock", None
    if folder.is_dir() and os.access(folder, os.W_OK):
        with suppress(TimeoutError):  # Somebody is looking whether it is held.
            lock = acquired(path, wait=False)
    try:
        rows = open_rows(folder)
    except DataError:
        rows = None
    if rows is None or not isinstance(rows.store.metadata.get("files"), dict):
        _release(lock, path, os.getpid())
        return None
    weakref.finalize(rows, _release, lock, path, os.getpid())
    return rows


def _release(lock: Any, path: Path, process: int) -> None:
    if process == os.getpid():  # A forked child leaves its parent's.
        with suppress(OSError):
            path.unlink()
        if lock is not None:
            lock.release()


def _is_in_use(folder: Path) -> bool:
    if any(int(match["process"]) == os.getpid() for _, match in _named(folder, _READER)):
        gc.collect()  # The reader may be a dataset that has been dropped.
    for path, match in _named(folder, _READER):
        with suppress(FileNotFoundError):
            is_recent = time.time() - path.stat().st_mtime < _UNVERIFIED_SECONDS
            is_held = _is_held(path)
            # Another machine's lock may not be visible from here.
            if is_held or (is_recent and (is_held is None or match["host"] != host())):
                return True
    return False


def _is_held(path: Path) -> bool | None:
    """None if that cannot be told. The system frees the lock of a process that dies."""
    try:
        lock = acquired(path, wait=False) if path.exists() else None
    except TimeoutError:
        return True
    if lock is None:
        return None
    lock.release()
    return False


class Workshop:
    """Where one filling writes. It goes with this object, or with the next one after a kill."""

    def __init__(self, home: Path) -> None:
        for path, match in _named(home, _WORKSHOP):
            if match["host"] == host() and _is_held(path / "lock") is False:
                _remove(path)
        self.folder = home / f"{_PREFIX}{host()}-{os.urandom(8).hex()}.part"
        self.folder.mkdir(parents=True)
        self._made = 0
        lock = acquired(self.folder / "new-lock", wait=False)
        self.close = weakref.finalize(self, _leave, self.folder, lock, os.getpid())
        # Locked before it has its name, so that nobody finds it free in between.
        with suppress(PermissionError):  # Windows renames no open file.
            if lock is not None:
                (self.folder / "new-lock").rename(self.folder / "lock")

    def new_folder(self) -> Path:
        self._made += 1
        folder = self.folder / str(self._made)
        folder.mkdir()
        return folder


def _leave(folder: Path, lock: Any, process: int) -> None:
    if process == os.getpid():
        if lock is not None:
            lock.release()
        _remove(folder)


def _named(home: Path, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
    names = os.listdir(home) if home.is_dir() else []
    return [(home / name, match) for name in names if (match := pattern.fullmatch(name))]


def _remove(folder: Path) -> None:
    """Deletes the files that we write, and then the folder if nobody else has put any there."""
    if folder.is_symlink():
        return
    with suppress(OSError):
        # The lock goes last, so that a kill in between leaves a workshop that is still swept.
        for path in sorted(folder.iterdir()):
            if path.name.isdecimal():
                _remove(path)
            elif _OUR_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        folder.rmdir()
