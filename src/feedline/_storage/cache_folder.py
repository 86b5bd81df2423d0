"""The cache folder: disposable entries that are derived from source files.

An entry is a folder named KIND-SLOT-STATE. The slot says which files and options it is for, and
the state which content they had. One process builds it, and the others wait for the result.
"""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from feedline._core.digest import digest
from feedline._storage.atomic_folder import (
    DAY,
    LEASE_FILE,
    Lease,
    StagingDir,
    acquired,
    host,
    is_abandoned,
    is_leased,
    publish,
)
from feedline._storage.files import File, Files, local_file
from feedline.errors import DataError

VERSION = 2
_MANIFEST = "entry.json"
_OURS = re.compile(r"[\w.]+(-[0-9a-f]{16}){2}(\.[0-9a-f]+\.part)?")
_KEPT_UNUSED = 30 * DAY
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_next_sweep: dict[Path, tuple[int, float]] = {}
"""After how many more builds, or at what time, so that thousands of shards take linear time."""


def cache_root() -> Path:
    from platformdirs import user_cache_path

    chosen = os.environ.get("FEEDLINE_CACHE_DIR") or user_cache_path(
        "feedline", False, opinion=False
    )
    return Path(chosen).expanduser().absolute()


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
    """One entry of the cache folder. Leaving the `with` block removes what was not published.

    No job removes the entry for as long as the first of `files` is referred to in this process.
    """

    def __init__(self, files: Sequence[File], kind: str, options: Any) -> None:
        self.files = files if isinstance(files, Files) else Files(files)
        user = os.getuid() if hasattr(os, "getuid") else 0
        self.home = cache_root() / f"entries-v{VERSION}-{user}"
        self._purpose = digest(kind, repr(options))
        places = digest(self._purpose, *(file.identity for file in files))
        self.slot = re.sub(r"\W", "_", kind) + "-" + places
        # Times are coarse. An ETag is a digest already, and saves requests.
        sample = "" if all(f.stamp.startswith("ETag") for f in files) else self.files.sample
        self.folder = self.home / f"{self.slot}-{digest(*map(_state_of, files), sample)}"
        self._staging: StagingDir | None = None
        self._lease, self._held = Lease(), ExitStack()

    def __enter__(self) -> Entry:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._lease.tie_to(self.files[0])
        self._held.close()
        if isinstance(error, OSError) and error.errno in _FULL:
            raise self._no_room(error) from error

    def is_whole(self) -> bool:
        self._lease.put_in(self.folder)
        try:
            sizes = json.loads((self.folder / _MANIFEST).read_bytes())["sizes"]
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return False

    def start(self) -> Path | None:
        """An empty folder to fill, or None if another process built the entry while we waited."""
        try:
            for folder in (self.home.parent, self.home):  # Entries are copies of private files.
                folder.mkdir(0o700, parents=True, exist_ok=True)
            # Where there are no locks, each process builds, and one result is kept.
            if lock := acquired(self.home / f"{self.slot}.lock", wait=True):
                self._held.callback(lock.release)
            existed = self.folder.exists()
            if self.is_whole():
                return None
            if existed:
                self.discard()
            self._staging = StagingDir(Path(f"{self.folder}.{os.urandom(6).hex()}.part"), _remove)
            self._held.callback(self._staging.close)
            self._write_manifest(self._staging.folder)
            _sweep(self.home, self._staging.folder)
        except OSError as error:
            raise self._no_room(error) from error
        return self._staging.folder

    def publish(self) -> None:
        assert self._staging is not None
        for file in self.files:
            file.check_unchanged()
        written = self._staging.folder
        sizes = {
            str(path.relative_to(written)): path.stat().st_size
            for path in written.rglob("*")
            if path.is_file() and path.name != _MANIFEST and not LEASE_FILE.fullmatch(path.name)
        }
        self._write_manifest(written, sizes=sizes)
        publish(written, self.folder, self.is_whole, _remove)
        self._lease.put_in(self.folder)
        self._staging.lease.put_in(self.folder)  # It has moved there with the folder.

    def discard(self) -> None:
        """For a caller that finds the content damaged."""
        _remove(self.folder)

    def _write_manifest(self, folder: Path, **more: Any) -> None:
        # A URL is kept as a digest, for any part of it may be secret.
        local = {file.location: _state_of(file) for file in self.files if file.is_local}
        remote = [digest(file.identity) for file in self.files if not file.is_local]
        manifest = {"version": VERSION, "host": host(), "started": time.time()}
        manifest |= {"purpose": self._purpose, "local": local, "remote": remote, **more}
        (folder / _MANIFEST).write_text(json.dumps(manifest))

    def _no_room(self, error: OSError) -> DataError:
        return DataError(
            f"The cache folder {cache_root()} cannot take what was read from "
            f"{self.files[0].path}: {error.strerror}. Nothing was kept.\n"
            "  Make room, set FEEDLINE_CACHE_DIR to another folder, or read with streaming=True."
        )


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _state_of(file: File) -> str:
    return f"{file.size} {file.stamp} {file.touched} {file.nonce}"


@dataclass
class _Manifest:
    """What an entry's entry.json says about where it came from."""

    folder: Path
    host: str = ""
    started: float = 0
    purpose: str = ""
    local: Any = ()
    sources: frozenset[str] = frozenset()

    @classmethod
    def at(cls, folder: Path) -> _Manifest:
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            host, started, purpose = (manifest[key] for key in ("host", "started", "purpose"))
            local = dict(manifest["local"])
            sources = frozenset([*local, *manifest["remote"]])
            return cls(folder, host, float(started), str(purpose), local, sources)
        except (OSError, ValueError, LookupError, TypeError):
            return cls(folder)


def _sweep(home: Path, building: Path) -> None:
    """Removes the entries that are of no more use, unless a job still has them."""
    builds, due = _next_sweep.get(home, (0, 0))
    if builds > 1 and time.monotonic() < due:
        _next_sweep[home] = builds - 1, due
        return
    entries = [_Manifest.at(home / name) for name in os.listdir(home) if _OURS.fullmatch(name)]
    _next_sweep[home] = len(entries) // 8, time.monotonic() + 60
    holders = defaultdict[tuple[str, str], list[_Manifest]](list)
    for entry in entries:
        if entry.folder == building or entry.folder.suffix != ".part":
            for source in entry.sources:
                holders[entry.purpose, source].append(entry)

    @cache
    def state_now(location: str) -> str | None:
        with suppress(OSError):
            return _state_of(local_file("", "", location))
        return None

    def is_outdated(entry: _Manifest) -> bool:
        """Whether it was abandoned, a later one has all of its files, or they have changed."""
        if entry.folder.suffix == ".part":
            return is_abandoned(entry.folder)
        if not entry.sources:
            return True
        others = holders[entry.purpose, min(entry.sources)]
        if any(o.started > entry.started and o.sources >= entry.sources for o in others):
            return True
        is_ours = entry.host == host()
        return is_ours and any(state_now(path) != state for path, state in entry.local.items())

    for entry in entries:
        if entry.folder == building or building.name.startswith(f"{entry.folder.name}."):
            continue  # Where there are no locks, another process may just have built ours.
        # Another machine may have its own copy of the files, under the same paths.
        grace = 0 if entry.host == host() else DAY
        _remove_if_idle(entry.folder, grace if is_outdated(entry) else _KEPT_UNUSED)
    for folder in home.parent.glob("entries-v1/*-*"):  # These have no leases.
        _remove_if_idle(folder, DAY)


def _remove_if_idle(folder: Path, seconds: float) -> None:
    """A folder's time changes whenever a lease comes or goes."""
    with suppress(OSError):
        is_idle = not seconds or time.time() - folder.stat().st_mtime > seconds
        if is_idle and _OURS.fullmatch(folder.name) and not is_leased(folder):
            shutil.rmtree(folder)
