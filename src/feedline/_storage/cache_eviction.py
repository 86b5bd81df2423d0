"""Removes entries of the cache folder: the outdated, and the least recently used over its limit."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from feedline._core.origin import warn
from feedline._storage.atomic_folder import DAY, host, is_abandoned, is_leased
from feedline._storage.files import File, local_file
from feedline._storage.limits import cache_bytes

MANIFEST = "entry.json"
_OURS = re.compile(r"[\w.]+(-[0-9a-f]{16}){2}(\.[0-9a-f]+\.part)?")
_KEPT_UNUSED = 30 * DAY


def state_of(file: File) -> str:
    return f"{file.size} {file.stamp} {file.touched} {file.nonce}"


@dataclass
class _Manifest:
    """What an entry's entry.json says about its origin and size."""

    folder: Path
    host: str = ""
    started: float = 0
    purpose: str = ""
    local: Any = ()
    sources: frozenset[str] = frozenset()
    size: int = 0

    @classmethod
    def at(cls, folder: Path) -> _Manifest:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            host, started, purpose = (manifest[key] for key in ("host", "started", "purpose"))
            local = dict(manifest["local"])
            sources = frozenset([*local, *manifest["remote"]])
            size = sum(dict(manifest.get("sizes", {})).values())
            return cls(folder, host, float(started), str(purpose), local, sources, size)
        except (OSError, ValueError, LookupError, TypeError):
            return cls(folder)


class Evictor:
    """Keeps one user's entries within the limit. `evictor_of` gives this process's.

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
        names = filter(_OURS.fullmatch, os.listdir(self._home))
        entries = [_Manifest.at(self._home / name) for name in names]
        _remove_outdated(entries, current)
        self._calls_left, self._due = len(entries) // 8, time.monotonic() + 60
        times = {entry.folder: _last_used(entry.folder) for entry in entries}
        self._sizes = {entry.folder: entry.size for entry in entries if times[entry.folder]}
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


evictor_of = cache(Evictor)


def _remove_outdated(entries: list[_Manifest], current: Path) -> None:
    """Removes the entries that are of no more use, unless a job still has them."""
    holders = defaultdict[tuple[str, str], list[_Manifest]](list)
    for entry in entries:
        if entry.folder == current or entry.folder.suffix != ".part":
            for source in entry.sources:
                holders[entry.purpose, source].append(entry)

    @cache
    def state_now(location: str) -> str | None:
        with suppress(OSError):
            return state_of(local_file("", "", location))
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
        if entry.folder == current or current.name.startswith(f"{entry.folder.name}."):
            continue  # Where there are no locks, another process may just have built ours.
        # Another machine may have its own copy of the files, under the same paths.
        grace = 0 if entry.host == host() else DAY
        _remove_if_idle(entry.folder, grace if is_outdated(entry) else _KEPT_UNUSED)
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
        manifest, hidden = folder / MANIFEST, folder / f"{MANIFEST}.removed"
        with suppress(FileNotFoundError):
            manifest.rename(hidden)
        if is_leased(folder):
            hidden.rename(manifest)
        else:
            shutil.rmtree(folder)
