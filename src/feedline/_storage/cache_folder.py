"""The cache folder: disposable entries that are derived from source files.

An entry is a folder named KIND-SLOT-STATE. The slot says which files and options it is for, and
the state which content they had. One process builds it, and the others wait for the result.
Entries are removed when they are outdated, and the least recently used when there are too many.
"""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.origin import warn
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
from feedline._storage.limits import cache_bytes
from feedline.errors import DataError

VERSION = 2
_MANIFEST = "entry.json"
_OURS = re.compile(r"[\w.]+(-[0-9a-f]{16}){2}(\.[0-9a-f]+\.part)?")
_KEPT_UNUSED = 30 * DAY
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_root() -> Path:
    from platformdirs import user_cache_dir

    chosen = os.environ.get("FEEDLINE_CACHE_DIR") or user_cache_dir(
        "feedline", False, opinion=False
    )
    return Path(os.path.expanduser(chosen)).absolute()


def _state_of(file: File) -> str:
    return f"{file.size} {file.stamp} {file.touched} {file.nonce}"


@dataclass
class _Manifest:
    """An entry's entry.json. It has no sources if that cannot be read."""

    host: str = ""
    started: float = 0
    purpose: str = ""
    local: dict[str, str] = field(default_factory=dict)
    """The state of each local source."""
    remote: list[str] = field(default_factory=list)
    """A digest of each URL, for any part of it may be secret."""
    sizes: dict[str, int] | None = None
    """Of the entry's files, once it is whole."""

    @classmethod
    def at(cls, folder: Path) -> _Manifest:
        try:
            with open(f"{folder}/{_MANIFEST}", "rb", buffering=0) as stream:
                saved = json.load(stream)
            origin = saved["host"], float(saved["started"]), str(saved["purpose"])
            sizes = saved.get("sizes") and {
                name: int(n) for name, n in dict(saved["sizes"]).items()
            }
            return cls(*origin, dict(saved["local"]), list(saved["remote"]), sizes)
        except (OSError, ValueError, LookupError, TypeError):
            return cls()

    @cached_property
    def sources(self) -> frozenset[str]:
        return frozenset([*self.local, *self.remote])

    @property
    def size(self) -> int:
        return sum((self.sizes or {}).values())


class Entry:
    """One entry of the cache folder. Leaving the `with` block removes what was not published.

    `kind` names the reader and its layout, such as "csv1". `options` holds everything else that
    the result depends on, as values with a stable `repr`.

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
        self._size: int | None = None
        self._has_chosen_limit = cache_bytes() is not None

    def __enter__(self) -> Entry:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        weakref.finalize(self.files[0], _release, self._lease, self.folder)
        self._held.close()
        if isinstance(error, OSError) and error.errno in _FULL:
            raise self._no_room(error) from error
        # Under the default limit, a run that adds nothing need not list the folder.
        if not error and self._size is not None and (self._staging or self._has_chosen_limit):
            _evictor_of(self.home).after_opening(self.folder, self._size, self.files[0])

    def is_whole(self) -> bool:
        self._lease.put_in(self.folder)
        manifest, self._size = _Manifest.at(self.folder), None
        with suppress(OSError):
            found = {
                name: os.stat(f"{self.folder}/{name}").st_size for name in manifest.sizes or ()
            }
            self._size = manifest.size if found == manifest.sizes else None
        return self._size is not None

    def start(self, expected_bytes: int = 0) -> Path | None:
        """An empty folder to fill, or None if another process built the entry while we waited.

        Room for `expected_bytes` is made now, and for the rest when the entry is whole.
        """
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
            _evictor_of(self.home).before_building(self._staging.folder, expected_bytes)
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
        self._write_manifest(written, sizes)
        publish(written, self.folder, self.is_whole, _remove)
        self._size = sum(sizes.values())
        self._lease.put_in(self.folder)
        self._staging.lease.put_in(self.folder)  # It has moved there with the folder.

    def discard(self) -> None:
        """For a caller that finds the content damaged."""
        self._size = None
        _remove(self.folder)

    def _write_manifest(self, folder: Path, sizes: dict[str, int] | None = None) -> None:
        local = {file.location: _state_of(file) for file in self.files if file.is_local}
        remote = [digest(file.identity) for file in self.files if not file.is_local]
        manifest = _Manifest(host(), time.time(), self._purpose, local, remote, sizes)
        (folder / _MANIFEST).write_text(json.dumps({"version": VERSION, **vars(manifest)}))

    def _no_room(self, error: OSError) -> DataError:
        return DataError(
            f"The cache folder {cache_root()} cannot take what was read from "
            f"{self.files[0].path}: {error.strerror}. Nothing was kept.\n"
            "  Make room, set FEEDLINE_CACHE_DIR to another folder, or read with streaming=True."
        )


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _release(lease: Lease, folder: Path) -> None:
    lease.release()
    _evictor_of(folder.parent).after_releasing(folder)


class _Evictor:
    """Keeps one user's entries within the limit. `_evictor_of` gives this process's.

    It lists the folder again only after an eighth as many calls as there are entries, or a minute,
    so that thousands of shards take linear time.
    """

    def __init__(self, home: Path) -> None:
        self._home = home
        self._sizes: dict[Path, int] = {}
        self._used = self._default_limit = self._calls_left = 0
        self._due = 0.0
        self._newest_first: list[tuple[float, Path]] = []
        self._chosen_limit: int | None = None
        self._has_warned = False

    def before_building(self, staging: Path, expected_bytes: int) -> None:
        self._calls_left -= 1
        self._list_if_due(staging)
        self._make_room(expected_bytes)

    def after_opening(self, folder: Path, size: int, source: File) -> None:
        """Counts an entry that was just built or found, and is leased."""
        self._used += size - self._sizes.get(folder, 0)
        self._sizes[folder] = size
        self._list_if_due(folder)
        self._make_room(0)
        if self._is_over_chosen_limit() and not self._has_warned:
            self._list(folder)  # Jobs may have ended since the last listing.
            self._make_room(0)
        if self._is_over_chosen_limit() and not self._has_warned:
            self._has_warned = True
            warn(
                f"With {source.path}, running jobs use {self._used:,} bytes of the cache folder, "
                f"and FEEDLINE_CACHE_BYTES is {self._chosen_limit:,}. The excess is removed when "
                "they end, so the next run reads it again.\n"
                "  Raise the limit, or read with streaming=True."
            )

    def after_releasing(self, folder: Path) -> None:
        # Under the default limit, data that fills most of the disk stays for the next run.
        if self._is_over_chosen_limit():
            self._evict(folder)

    def _is_over_chosen_limit(self) -> bool:
        return self._chosen_limit is not None and self._used > self._chosen_limit

    def _list_if_due(self, current: Path) -> None:
        if self._calls_left <= 0 or time.monotonic() >= self._due:
            self._list(current)

    def _list(self, current: Path) -> None:
        folders = [self._home / name for name in os.listdir(self._home) if _OURS.fullmatch(name)]
        entries = {folder: _Manifest.at(folder) for folder in folders}
        _remove_outdated(entries, current)
        self._calls_left, self._due = len(entries) // 8, time.monotonic() + 60
        times = {folder: _last_used(folder) for folder in folders}
        self._sizes = {folder: entries[folder].size for folder in folders if times[folder]}
        self._used = sum(self._sizes.values())
        self._default_limit = (self._used + shutil.disk_usage(self._home).free) // 2
        whole = (folder for folder in self._sizes if folder.suffix != ".part")
        self._newest_first = sorted(((times[folder], folder) for folder in whole), reverse=True)

    def _make_room(self, wanted: int) -> None:
        self._chosen_limit = cache_bytes()
        limit = self._default_limit if self._chosen_limit is None else self._chosen_limit
        with suppress(IndexError):  # All that is left is in use.
            while self._used + wanted > limit:
                last_used, folder = self._newest_first.pop()
                if _last_used(folder) <= last_used:
                    self._evict(folder)

    def _evict(self, folder: Path) -> None:
        _remove_if_idle(folder, 0)
        if not folder.exists():
            self._used -= self._sizes.pop(folder, 0)


_evictor_of = cache(_Evictor)


def _remove_outdated(entries: dict[Path, _Manifest], current: Path) -> None:
    """Removes the entries that are of no more use, unless a job still has them."""
    holders = defaultdict[tuple[str, str], list[_Manifest]](list)
    for folder, entry in entries.items():
        if folder == current or folder.suffix != ".part":
            for source in entry.sources:
                holders[entry.purpose, source].append(entry)

    @cache
    def state_now(location: str) -> str | None:
        with suppress(OSError):
            return _state_of(local_file("", "", location))
        return None

    def is_outdated(folder: Path, entry: _Manifest) -> bool:
        """Whether it was abandoned, a later one has all of its files, or they have changed."""
        if folder.suffix == ".part":
            return is_abandoned(folder)
        if not entry.sources:
            return True
        others = holders[entry.purpose, min(entry.sources)]
        if any(o.started > entry.started and o.sources >= entry.sources for o in others):
            return True
        is_ours = entry.host == host()
        return is_ours and any(state_now(path) != state for path, state in entry.local.items())

    for folder, entry in entries.items():
        if folder == current or current.name.startswith(f"{folder.name}."):
            continue  # Where there are no locks, another process may just have built ours.
        # Another machine may have its own copy of the files, under the same paths.
        grace = 0 if entry.host == host() else DAY
        _remove_if_idle(folder, grace if is_outdated(folder, entry) else _KEPT_UNUSED)
    for folder in current.parents[1].glob("entries-v1/*-*"):  # These have no leases.
        _remove_if_idle(folder, DAY)


def _last_used(folder: Path) -> float:
    """A folder's time changes whenever a lease comes or goes. 0 if the folder is gone."""
    with suppress(OSError):
        return folder.stat().st_mtime
    return 0


def _remove_if_idle(folder: Path, seconds: float) -> None:
    if seconds and time.time() - _last_used(folder) <= seconds:
        return
    with suppress(OSError):
        if not _OURS.fullmatch(folder.name) or is_leased(folder):
            return
        # A reader takes its lease and then reads the manifest. So one that comes just now either
        # finds no entry, or is seen by the second look.
        manifest, hidden = folder / _MANIFEST, folder / f"{_MANIFEST}.removed"
        with suppress(FileNotFoundError):
            manifest.rename(hidden)
        if is_leased(folder):
            hidden.rename(manifest)
        else:
            shutil.rmtree(folder)
