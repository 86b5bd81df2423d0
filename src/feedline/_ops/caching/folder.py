"""The folder of a cache on disk, which may also hold files that are not ours.

An entry is a subfolder named feedline-v1-SLOT-FINGERPRINT. It is written elsewhere, and gets that
name when it is whole. Processes that fill the same cache never wait for each other, since each
may be the rank that the other is training with.
"""

from __future__ import annotations

import os
import platform
import re
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from feedline._core.digest import digest
from feedline._ops.caching.stored_rows import VERSION, StoredRows, open_rows
from feedline.errors import DataError

_PREFIX = f"feedline-v{VERSION}-"
_ENTRY = re.compile(_PREFIX + r"(?P<slot>[0-9a-f]{16})-[0-9a-f]{32}")
_WORKSHOP = re.compile(_PREFIX + r"(?P<host>[0-9a-f]{16})-[0-9a-f]{16}\.part")
_OUR_FILE = re.compile(r"(\d+|shared)\.bin|columns\.json|(new-)?lock")


class Entry:
    def __init__(self, home: Path, slot: str, fingerprint: str) -> None:
        self.home, self.slot = home, slot
        self.folder = home / f"{_PREFIX}{slot}-{fingerprint}"

    def find(self) -> StoredRows | None:
        """None also for an entry that is damaged. Publishing replaces it."""
        try:
            return open_rows(self.folder)
        except DataError:
            return None

    def publish(self, written: StoredRows) -> StoredRows:
        """Gives the finished store its name, and removes what it replaces."""
        source = written.store.folder
        assert source is not None
        for path in source.iterdir():  # After a power cut, a file may have its size and no content.
            with open(path, "r+b") as stream:
                os.fsync(stream.fileno())
        if sys.platform == "win32":  # A folder of mapped files cannot be renamed there.
            vars(written).clear()
        for retry in (False, True):
            try:
                source.rename(self.folder)
                break
            except OSError:
                if found := self.find():  # Another process was first.
                    return found
                if retry:
                    raise
                _remove(self.folder)
        for path, match in _named(self.home, _ENTRY):
            if match["slot"] == self.slot and path != self.folder:
                _remove(path)
        # Another process may have replaced it already. Our maps outlive their files.
        return self.find() or written


class Workshop:
    """Where one filling writes. It goes with this object, or with the next one after a kill."""

    def __init__(self, home: Path) -> None:
        host = digest(platform.node())
        for path, match in _named(home, _WORKSHOP):
            # Another machine's lock may not be visible from here.
            if match["host"] == host and _is_deserted(path):
                _remove(path)
        self.folder = home / f"{_PREFIX}{host}-{os.urandom(8).hex()}.part"
        self.folder.mkdir(parents=True)
        self._made = 0
        handles: list[IO[bytes]] = []
        self.close = weakref.finalize(self, _leave, self.folder, handles, os.getpid())
        # Locked before it has its name, so that nobody finds it free in between.
        handles.append(open(self.folder / "new-lock", "wb"))  # noqa: SIM115
        if _lock(handles[0]):
            (self.folder / "new-lock").rename(self.folder / "lock")

    def new_folder(self) -> Path:
        self._made += 1
        folder = self.folder / str(self._made)
        folder.mkdir()
        return folder


def _leave(folder: Path, handles: list[IO[bytes]], process: int) -> None:
    for handle in handles:
        handle.close()
    if process == os.getpid():
        _remove(folder)


def _lock(handle: IO[bytes]) -> bool:
    """Whether we got it. The system frees the lock of a process that dies."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _is_deserted(workshop: Path) -> bool:
    with suppress(OSError), open(workshop / "lock", "r+b") as handle:
        return _lock(handle)
    return False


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
