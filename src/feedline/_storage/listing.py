"""Lists a folder, on a disk or behind a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from feedline._storage.file_names import is_litter, is_litter_name
from feedline._storage.files import reason_for
from feedline._storage.ranges import hub_commits, with_defaults
from feedline._storage.tasks import concurrently, retried
from feedline.errors import PlanError, redacted

T = TypeVar("T")

URL = re.compile(r"(?!file://)[A-Za-z][A-Za-z0-9+.-]+(://|::)")


@dataclass
class Listing:
    """What a folder holds. Names are relative to it, with forward slashes, in no order."""

    shown: str
    """The folder as the user wrote it, without credentials."""
    root: str
    """An absolute path, or the path within `filesystem`."""
    filesystem: Any = None
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    litter: list[str] = field(default_factory=list)
    special: list[str] = field(default_factory=list)
    """Dead links, pipes and devices."""
    infos: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """What `filesystem` told about each file, such as its "size"."""


def list_folder(
    folder: str, step: str, storage_options: Mapping[str, Any] | None
) -> Listing | None:
    """Everything in a folder and its subfolders, or None if there is no such folder."""
    if (found := find_folder(folder, step, storage_options)) is None:
        return None
    with reading(folder, step, storage_options):
        return walk(*found)


def find_folder(
    folder: str, step: str, storage_options: Mapping[str, Any] | None
) -> tuple[str, str, Any] | None:
    """The arguments for `walk`, or None if there is no such folder. Nothing is listed."""
    with reading(folder, step, storage_options):
        if not URL.match(folder):
            path = local_path(folder)
            return (path, os.path.realpath(path), None) if os.path.isdir(path) else None
        filesystem, root = open_url(folder, step, storage_options)
        info = info_of(filesystem, root)
        is_folder = info is not None and info["type"] == "directory"
        return (redacted(folder), root, filesystem) if is_folder else None


@contextmanager
def reading(path: str, step: str, storage_options: Mapping[str, Any] | None) -> Iterator[None]:
    """Turns a store's own error, such as one for missing credentials, into a `PlanError`."""
    try:
        yield
    except (PlanError, Warning):
        raise
    except Exception as error:
        reason = reason_for(error, storage_options, path)
        cause = None if URL.match(path) else error  # A store's errors quote URLs and headers.
        raise PlanError(f"{step} cannot read {redacted(path)}: {reason}.") from cause


def asked(request: Callable[[], T]) -> T:
    """What a store answers while a dataset is built, after retries."""
    return retried(request, is_first_contact=True)


def local_path(given: str) -> str:
    path = given.removeprefix("file://")
    return path if os.path.lexists(path) else os.path.expanduser(path)


def open_url(url: str, step: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system, and the path within it."""
    import fsspec

    try:
        options = with_defaults(url, storage_options)
        filesystem, path = asked(lambda: fsspec.core.url_to_fs(url, **options))
    except (ImportError, ValueError) as error:
        reason = reason_for(error, storage_options, url)
        raise PlanError(f"{step} cannot open {redacted(url)}: {reason}") from None
    filesystem.invalidate_cache()
    hub_commits.clear()
    return filesystem, path


def info_of(filesystem: Any, path: str) -> Mapping[str, Any] | None:
    """None if nothing is there."""
    try:
        info: Mapping[str, Any] = asked(lambda: filesystem.info(path))
    except FileNotFoundError as error:
        # fsspec calls every failed HTTP request a missing file.
        cause = error.__cause__
        if type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", 0) != 404:
            raise
        return None
    return info


def walk(shown: str, root: str, filesystem: Any = None, *, deep: bool = True) -> Listing:
    listing = Listing(shown, root.rstrip("/") if filesystem else root, filesystem)
    if filesystem is None:
        _add_local(listing, "", (os.path.realpath(root),), deep)
    else:
        depth = None if deep else 1
        add_remote(listing, asked(lambda: filesystem.find(root, depth, not deep, detail=True)))
    return listing


def _add_local(listing: Listing, prefix: str, ancestors: tuple[str, ...], deep: bool) -> None:
    inner = []
    with os.scandir(ancestors[-1]) as entries:
        for entry in entries:
            if is_litter_name(entry.name):
                listing.litter.append(prefix + entry.name)
            elif entry.is_file():
                listing.files.append(prefix + entry.name)
            elif entry.is_dir():
                inner.append(entry)
            else:
                listing.special.append(prefix + entry.name)
    listing.folders += [prefix + entry.name for entry in inner]
    for entry in inner if deep else ():
        real = os.path.realpath(entry.path)
        if any(os.path.join(seen, "").startswith(os.path.join(real, "")) for seen in ancestors):
            raise OSError(f"{prefix}{entry.name} is a link to a folder that holds it")
        _add_local(listing, f"{prefix}{entry.name}/", (*ancestors, real), deep)


def add_remote(listing: Listing, infos: Mapping[str, Mapping[str, Any]]) -> None:
    """Adds what `find` or `glob` gave. The empty objects that stand for folders are no files."""
    prefix = f"{listing.root}/" if listing.root else ""
    named = {
        path.removeprefix(prefix): info
        for path, info in infos.items()
        if path.startswith(prefix) and path != prefix
    }
    folders = {name.rstrip("/") for name, info in named.items() if info["type"] == "directory"}
    for name in named:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    listing.folders += [name for name in folders if name and not is_litter(name)]
    for name, info in named.items():
        if is_litter(name):
            listing.litter.append(name)
        elif info["type"] != "directory" and (info.get("size") or name.rstrip("/") not in folders):
            listing.files.append(name)
            listing.infos[name] = info
    # A web server's list of files has only their names.
    unsized = [name for name, info in listing.infos.items() if info.get("size") is None]
    found = concurrently(lambda name: info_of(listing.filesystem, prefix + name), unsized)
    listing.infos |= {name: info for name, info in zip(unsized, found, strict=True) if info}
