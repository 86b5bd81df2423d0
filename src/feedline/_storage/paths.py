"""Turns a reader's `paths` argument into files."""

from __future__ import annotations

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from feedline._core.origin import warn
from feedline._storage.files import File, Files, listed, local_file, remote_stamp
from feedline.errors import PlanError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_PATTERN = re.compile(r"[*?[]")
_LITTER = re.compile(
    r"\..*|~\$.*|.*\.crc|.*_\$folder\$|_SUCCESS|_metadata|_common_metadata|_temporary"
    r"|_(started|committed)_\w+|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|lost\+found",
    re.DOTALL,
)


def resolve_paths(
    paths: Paths,
    step: str,
    *,
    storage_options: Mapping[str, Any] | None = None,
    recursive: bool = False,
    wanted: Callable[[str], bool] | None = None,
) -> Files:
    """The files behind a file, a folder, a glob, an fsspec URL or a list of those.

    `step` is `here("read_x")`. A list keeps its order, and matches are sorted. Litter is left out
    of folders and globs, as are the names in a folder that `wanted` refuses; `Files.notes` tells
    which. A folder's subfolders are read if `recursive`, and otherwise bring a warning.
    """
    search = _Search(step, storage_options or {}, recursive, wanted)
    found = [file for path in _spellings(paths, step) for file in search.files_at(path)]
    parents = [file.location.replace(os.sep, "/").split("/")[:-1] for file in found]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))))
    files = Files(
        replace(file, name="/".join(file.location.replace(os.sep, "/").split("/")[shared:]))
        for file in found
    )
    files.left_out = tuple(search.left_out)
    return files


def is_litter(relative_path: str) -> bool:
    """Whether a name, or a folder on the way to it, is hidden or is a tool's by-product."""
    parts = relative_path.replace(os.sep, "/").split("/")
    return any(part not in (".", "..") and _LITTER.fullmatch(part) for part in parts)


def _spellings(paths: Any, step: str) -> list[str]:
    several = isinstance(paths, Iterable) and not isinstance(paths, (str, bytes, os.PathLike))
    items = list(paths) if several and not hasattr(paths, "read") else [paths]
    for item in items:
        if not isinstance(item, (str, os.PathLike)) or not os.fspath(item):
            raise PlanError(
                f"{step} needs a file, a folder, a glob, a URL or a list of them, but got "
                f"{repr(item)[:80]}."
            )
    if not items:
        raise PlanError(f"{step} got an empty list of files. Did a glob match nothing?")
    names = [os.fsdecode(item) for item in items]
    # A set's order, and that of `Path.glob`, differs from one process or machine to the next.
    unordered = isinstance(paths, (set, frozenset)) or hasattr(paths, "__next__")
    return sorted(names) if unordered else names


@dataclass
class _Search:
    step: str
    storage_options: Mapping[str, Any]
    recursive: bool
    wanted: Callable[[str], bool] | None
    left_out: list[str] = field(default_factory=list)

    def files_at(self, path: str) -> list[File]:
        try:
            if path.startswith("file://"):
                return self._local(path.removeprefix("file://"))
            return self._remote(path) if _URL.match(path) else self._local(path)
        except (PlanError, Warning):
            raise
        except Exception as error:  # Such as a store's own error for missing credentials.
            raise PlanError(f"{self.step} cannot read {path}: {error}.") from error

    def _local(self, given: str) -> list[File]:
        path = given if os.path.lexists(given) else os.path.expanduser(given)
        if os.path.isdir(path):
            names = self._in_folder(given, _local_listing(path, self.recursive))
            matches = [os.path.join(path, name) for name in names]
        elif os.path.lexists(path):
            matches = [path]
        elif _PATTERN.search(path):
            literal = _literal_folder(path)
            pattern = glob.escape(literal) + path[len(literal) :]
            found = [p for p in glob.glob(pattern, recursive=True) if not os.path.isdir(p)]
            matches = self._matching(given, literal, found)
        else:
            raise self._missing(given, _near_miss(path))
        for match in matches:
            if os.path.exists(match) and not os.path.isfile(match):
                raise PlanError(
                    f"{self.step} needs a regular file, and {match} is a pipe or a device, "
                    "which cannot be read a second time.\n  Save its content to a file first."
                )
        return [local_file(match, "", _absolute(match)) for match in matches]

    def _remote(self, url: str) -> list[File]:
        import fsspec

        try:
            filesystem, path = fsspec.core.url_to_fs(url, **self.storage_options)
        except (ImportError, ValueError) as error:
            raise PlanError(f"{self.step} cannot open {url}: {error}") from error
        filesystem.invalidate_cache()
        try:
            infos = {path: filesystem.info(path)}
        except FileNotFoundError:
            if not _PATTERN.search(path):
                raise self._missing(url, "") from None
            matches = filesystem.glob(path, detail=True)
            infos = {p: info for p, info in matches.items() if info["type"] != "directory"}
            literal = _PATTERN.split(path)[0].rpartition("/")[0]
            chosen = self._matching(url, literal, list(infos))
        else:
            chosen = [path]
            if infos[path]["type"] == "directory":
                depth, prefix = None if self.recursive else 1, path.rstrip("/") + "/"
                infos = filesystem.find(path, depth, withdirs=not self.recursive, detail=True)
                entries = {
                    p.removeprefix(prefix).rstrip("/"): info["type"] == "directory"
                    for p, info in infos.items()
                    if p.startswith(prefix) and p != prefix
                }
                chosen = [prefix + name for name in self._in_folder(url, entries)]
        outer = "".join(url.partition("::")[1:]) if "://[" not in url else ""
        return [self._remote_file(filesystem, p, infos[p], outer) for p in chosen]

    def _remote_file(self, filesystem: Any, path: str, info: Mapping[str, Any], outer: str) -> File:
        """`outer` is the rest of a chained URL, such as the archive that holds the file."""
        url = filesystem.unstrip_protocol(path) + outer
        if info.get("size") is None:
            raise PlanError(
                f"{self.step} cannot tell the size of {url}, so a cut download would pass for "
                "the whole.\n  Download it first."
            )
        return File(url, "", int(info["size"]), remote_stamp(info), path, filesystem=filesystem)

    def _in_folder(self, folder: str, entries: dict[str, bool]) -> list[str]:
        """`entries` tells for each relative name whether it is a folder."""
        names, subfolders, others = [], [], list[str]()
        for name in sorted(entries):
            if is_litter(name):
                others.append(name)
            elif entries[name]:
                subfolders.append(name)
            elif self.wanted is None or self.wanted(name):
                names.append(name)
            else:
                others.append(name)
        advice = f"\n  To read subfolders too, pass {folder.rstrip('/') + '/**'!r}."
        if not names:
            held = f"only {listed(subfolders + others)}" if entries else "nothing"
            raise PlanError(
                f"{self.step} found no data files in {folder}, which holds {held}."
                + (advice if subfolders else "")
            )
        if subfolders:
            warn(
                f"{self.step} leaves out the subfolders of {folder}: {listed(subfolders)}.{advice}"
            )
        self.left_out += others
        return names

    def _matching(self, pattern: str, literal: str, found: list[str]) -> list[str]:
        litter = {path for path in found if is_litter(path[len(literal) :])}
        self.left_out += sorted(map(os.path.basename, litter))
        if len(litter) == len(found):
            where = "" if _URL.match(pattern) or os.path.isabs(pattern) else f" in {os.getcwd()}"
            raise PlanError(f"{self.step} found no file that matches {pattern!r}{where}.")
        return sorted(set(found) - litter)

    def _missing(self, path: str, hint: str) -> PlanError:
        return PlanError(f"{self.step} found no file or folder {path!r}.{hint}")


def _absolute(path: str) -> str:
    # `abspath` folds "link/.." as text, which may name another file.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def _local_listing(folder: str, recursive: bool) -> dict[str, bool]:
    entries = {}
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if recursive and os.path.isdir(path) and not is_litter(name):
            entries.update({f"{name}/{n}": d for n, d in _local_listing(path, True).items()})
        else:
            entries[name] = os.path.isdir(path)
    return entries


def _literal_folder(pattern: str) -> str:
    """The longest start of a pattern that is a folder as it stands, brackets and all."""
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder


def _near_miss(path: str) -> str:
    folder, name = os.path.split(path)
    siblings = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    if close := difflib.get_close_matches(name, siblings, 1):
        return f"\n  Did you mean {os.path.join(folder, close[0])!r}?"
    return "" if os.path.isabs(path) else f"\n  The working directory is {os.getcwd()}."
