"""The cache folder: disposable entries that are derived from source files.

An entry is a folder named KIND-SLOT-STATE. The slot says which files and options it is for, and
the state which content they had. It is built under another name and renamed when it is whole.
"""

from __future__ import annotations

import errno
import json
import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from feedline._core.digest import digest
from feedline._storage.files import File, Files
from feedline.errors import DataError

VERSION = 1
_MANIFEST = "entry.json"
_OURS = re.compile(r"(?P<slot>[\w.]+-[0-9a-f]{16})-[0-9a-f]{16}(?P<unfinished>\.[0-9a-f]+\.part)?")
_FOREIGN_SECONDS = 24 * 60 * 60
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_root() -> Path:
    if chosen := os.environ.get("FEEDLINE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "feedline"
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache").absolute() / "feedline"


def cached_folder(
    files: Sequence[File], kind: str, options: Any, build: Callable[[Path], object]
) -> Path:
    """The folder that `build(folder)` fills with files, from the cache if it is there.

    `kind` names the reader and its layout, such as "csv1". `options` holds everything else that
    the result depends on, as values with a stable `repr`.
    """
    with Entry(files, kind, options) as entry:
        if not entry.is_whole() and (folder := entry.start()) is not None:
            build(folder)
            entry.publish()
        return entry.folder


class Entry:
    """One entry. Leaving the `with` block removes what was started and not published."""

    def __init__(self, files: Sequence[File], kind: str, options: Any) -> None:
        self.files = files if isinstance(files, Files) else Files(files)
        places = [file.location if file.filesystem is None else file.url for file in files]
        states = [(file.size, file.stamp, file.touched) for file in files]
        self.home = cache_root() / f"entries-v{VERSION}"
        self.slot = re.sub(r"\W", "_", kind) + "-" + digest(repr((places, options)))
        # Times are coarse and may be absent. An ETag is a digest already, and saves requests.
        sample = "" if all(f.stamp.startswith("ETag") for f in files) else self.files.sample
        self.folder = self.home / f"{self.slot}-{digest(repr(states), sample)}"
        self._unfinished: Path | None = None
        self._held = ExitStack()

    def __enter__(self) -> Entry:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._held:
            if self._unfinished is not None:
                shutil.rmtree(self._unfinished, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in _FULL:
            raise self._no_room(error) from error

    def is_whole(self) -> bool:
        try:
            sizes = json.loads((self.folder / _MANIFEST).read_bytes())["sizes"]
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return False

    def start(self) -> Path | None:
        """An empty folder to fill, or None if another process built the entry while we waited."""
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            locked = self._held.enter_context(_lock(self.home, self.slot, wait=True))
            if self.is_whole():
                return None
            self._sweep(locked)
            self._unfinished = Path(f"{self.folder}.{os.urandom(6).hex()}.part")
            self._unfinished.mkdir()
            (self._unfinished / _MANIFEST).write_text(json.dumps({"host": _host()}))
        except OSError as error:
            raise self._no_room(error) from error
        return self._unfinished

    def publish(self) -> None:
        assert self._unfinished is not None
        for file in self.files:
            file.check_unchanged()
        paths = [path for path in self._unfinished.rglob("*") if path.is_file()]
        paths.remove(self._unfinished / _MANIFEST)
        sizes = {str(path.relative_to(self._unfinished)): path.stat().st_size for path in paths}
        manifest = {"version": VERSION, "source": self.files[0].path, "sizes": sizes}
        manifest["host"] = _host()
        (self._unfinished / _MANIFEST).write_text(json.dumps(manifest))
        for path in paths:  # After a power cut, a file may have its size and not its content.
            with open(path, "r+b") as stream:
                os.fsync(stream.fileno())
        try:
            self._unfinished.rename(self.folder)
        except OSError:
            if not self.is_whole():  # Where there are no locks, another builder may have won.
                raise

    def discard(self) -> None:
        """For a caller that finds the content damaged."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def _sweep(self, locked: bool) -> None:
        """Removes this slot's outdated entries, and what killed builders left in any."""
        for name in os.listdir(self.home):
            is_near = name.startswith(self.slot) or name.endswith(".part")
            if not (match := is_near and _OURS.fullmatch(name)):
                continue
            if name == self.folder.name:
                if not self.is_whole():  # Where there are no locks, it may have come just now.
                    self.discard()
            elif match["slot"] != self.slot:  # A living builder holds its lock.
                with suppress(OSError), _lock(self.home, match["slot"], wait=False) as is_free:
                    if is_free:
                        _remove_unless_foreign(self.home / name)
            elif locked or not match["unfinished"]:
                _remove_unless_foreign(self.home / name)

    def _no_room(self, error: OSError) -> DataError:
        return DataError(
            f"The cache folder {cache_root()} cannot take what was read from "
            f"{self.files[0].path}: {error.strerror}. Nothing was kept.\n"
            "  Make room, set FEEDLINE_CACHE_DIR to another folder, or read with streaming=True."
        )


def _host() -> str:
    return digest(platform.node())


def _remove_unless_foreign(folder: Path) -> None:
    """Leaves what another machine has written lately.

    On a shared folder, locks may hold within each machine only, and an entry that looks outdated
    from here may be for that machine's own copy of the files.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads((folder / _MANIFEST).read_bytes())["host"] == _host():
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        written = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
        if time.time() - written > _FOREIGN_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _lock(home: Path, slot: str, *, wait: bool) -> Iterator[bool]:
    """Whether the slot is ours. The system frees the lock of a process that dies."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    with open(home / f"{slot}.lock", "ab") as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:  # Taken, or a file system without locks.
            locked = False
        else:
            locked = True
        try:
            yield locked
        finally:
            if locked:  # Closing is not enough if the process has forked meanwhile.
                fcntl.flock(handle, fcntl.LOCK_UN)
