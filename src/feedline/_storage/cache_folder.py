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
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from feedline._core.digest import digest
from feedline._storage.atomic_folder import LEASE_FILE, Lease, StagingDir, acquired, host, publish
from feedline._storage.cache_eviction import MANIFEST, evictor_of, state_of
from feedline._storage.files import File, Files
from feedline._storage.limits import cache_bytes
from feedline.errors import DataError

VERSION = 2
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
        self.folder = self.home / f"{self.slot}-{digest(*map(state_of, files), sample)}"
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
            evictor_of(self.home).after_opening(self.folder, self._size, self.files[0])

    def is_whole(self) -> bool:
        self._lease.put_in(self.folder)
        try:
            sizes = json.loads((self.folder / MANIFEST).read_bytes())["sizes"]
            whole = all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            whole = False
        self._size = sum(sizes.values()) if whole else None
        return whole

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
            evictor_of(self.home).before_building(self._staging.folder, expected_bytes)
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
            if path.is_file() and path.name != MANIFEST and not LEASE_FILE.fullmatch(path.name)
        }
        self._write_manifest(written, sizes=sizes)
        publish(written, self.folder, self.is_whole, _remove)
        self._size = sum(sizes.values())
        self._lease.put_in(self.folder)
        self._staging.lease.put_in(self.folder)  # It has moved there with the folder.

    def discard(self) -> None:
        """For a caller that finds the content damaged."""
        self._size = None
        _remove(self.folder)

    def _write_manifest(self, folder: Path, **more: Any) -> None:
        # A URL is kept as a digest, for any part of it may be secret.
        local = {file.location: state_of(file) for file in self.files if file.is_local}
        remote = [digest(file.identity) for file in self.files if not file.is_local]
        manifest = {"version": VERSION, "host": host(), "started": time.time()}
        manifest |= {"purpose": self._purpose, "local": local, "remote": remote, **more}
        (folder / MANIFEST).write_text(json.dumps(manifest))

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
    evictor_of(folder.parent).after_releasing(folder)
