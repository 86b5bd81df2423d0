"""What a cache on disk was made from: sources, steps, functions, and the files that they read."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline._core.digest import digest
from feedline._core.node import LoadsFiles, Node, walk
from feedline._core.opened_files import OpenedFiles, stamp_of, state_of
from feedline._core.positions import Positions
from feedline._core.structure import fields
from feedline._ops.caching.hashing import Hasher
from feedline._runtime.read_ahead import read_blocks
from feedline._runtime.run import Iteration
from feedline._storage.cache_folder import cache_root
from feedline.errors import PlanError

_NATIVE_READERS = frozenset(
    {"imread", "imreadmulti", "VideoCapture", "VideoReader", "read_image", "decode_image"}
    | {"h5py", "netCDF4", "open_dataset", "safe_open", "load_file", "from_file", "read_file"}
    | {"read_table", "read_parquet", "read_feather", "ParquetFile", "polars", "memory_map"}
    | {"soundfile", "librosa", "torchaudio", "av", "rasterio", "ReadImage", "subprocess"}
    | {"exists", "isfile", "is_file", "getsize", "getmtime", "stat"}
)
"""Names in code that opens or looks at files where Python does not see it."""

_SYSTEM = ("/proc/", "/sys/", "/dev/")


def _named_files(texts: Iterable[str], *, with_folders: bool) -> list[str]:
    """The files that these texts name; and `with_folders`, those whose names they may begin."""
    texts = {text for text in texts if "://" not in text and not text.startswith(_SYSTEM)}
    files = [text for text in texts if stamp_of(text)]
    if with_folders:
        beginnings = texts.difference(files)
        folders = {text if os.path.isdir(text) else os.path.dirname(text) for text in beginnings}
        working = Path.cwd().resolve()
        for folder in folders:
            if os.path.isdir(folder) and not working.is_relative_to(Path(folder).resolve()):
                files += _files_under(folder)
        endings = tuple(filter(None, (os.path.splitext(f"x{text}")[1] for text in beginnings)))
        files += [name for name in os.listdir() if name.endswith(endings) and name[-1] != "."]
    return files


def _files_under(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__", "feedline-v"))]
        yield from (os.path.join(parent, name) for name in names)


class Dependencies:
    """The files that the functions name, and those that they are seen to open during a filling.

    A file that they write, such as a log, is no input, even if they read it too.
    """

    def __init__(self, named: list[str], opened: list[OpenedFiles]) -> None:
        self._named = {path: state_of(path) for path in named}
        self._opened = opened

    def manifest(self) -> tuple[dict[str, list[str]], str]:
        """What is stored with the cache, and a digest of the files as the filling found them."""
        written = self._written()
        read = self._read(written)
        manifest = {"read": sorted(read), "written": sorted(written)}
        return manifest, self._digest(read, written)

    def digest_now(self, manifest: Any) -> str:
        """What `manifest` would give for the files as they are now."""
        read = {path: state_of(path) for path in manifest["read"]}
        return self._digest(read, set(manifest["written"]))

    def have_changed(self) -> bool:
        written = self._written()
        states = {**self._named, **self._read(written)}.items()
        return any(state_of(path) != state and _key(path) not in written for path, state in states)

    def _written(self) -> set[str]:
        return {_key(path) for files in self._opened for path in list(files.written)}

    def _read(self, written: set[str]) -> dict[str, str]:
        elsewhere = (*_SYSTEM, os.path.join(cache_root(), ""))
        return {
            path: state
            for files in self._opened
            for path, state in list(files.read.items())
            if not (path.startswith(elsewhere) or "://" in path or "feedline-v" in path)
            and "site-packages" not in path  # A library counts by its version.
            and not (written and _key(path) in written)
            # A file that has come and gone was a temporary one.
            and (not state or os.path.exists(path))
        }

    def _digest(self, read: dict[str, str], written: set[str]) -> str:
        named = {p: s for p, s in self._named.items() if not (written and _key(p) in written)}
        return hashlib.sha256(ascii(sorted({**read, **named}.items())).encode()).hexdigest()


def _key(path: str) -> str:
    return digest(os.path.abspath(path))


def fingerprint(
    plan: Node, step: str, version: str | None, *, thorough: bool
) -> tuple[str, list[str]]:
    """A digest, and if `thorough`, the files that the functions name.

    Raises `PlanError` if a change could go unnoticed, unless `version` vouches for the rest.
    """
    hasher = Hasher(thorough=thorough)
    hasher.add((version, plan))
    sources = [node for node in dict.fromkeys(walk(plan)) if not node.inputs]
    stamps = [stamp for node in sources for stamp in _stamps_of_listed_files(node, thorough)]
    hasher.add(np.array(stamps, np.int64))
    for node in dict.fromkeys(walk(plan)) if thorough else ():
        if node.inputs and isinstance(node, LoadsFiles):
            hasher.add(digest(*map(repr, node.file_versions())))
    result = hasher.hexdigest()
    if not stamps and (reader := _reader_in_function(hasher)):
        hasher.unknown.append(f"a function calls {reader}, on files that no source lists")
    if hasher.unknown and version is None:
        raise PlanError(
            f"{step} could not tell when its cache is out of date: {hasher.unknown[0]}.\n"
            "  Pass version='1', and change it whenever that changes. All else is still checked."
        )
    is_unseen = bool(hasher.words & _NATIVE_READERS)
    return result, _named_files(hasher.texts(), with_folders=is_unseen) if thorough else []


def _reader_in_function(hasher: Hasher) -> str | None:
    readers = (name for name in sys.modules["feedline"].__all__ if name.startswith("read_"))
    return next((name for name in readers if hasher.uses_feedline and name in hasher.words), None)


def _stamps_of_listed_files(source: Node, thorough: bool) -> list[tuple[int, int, int]]:
    """If the source's first row holds the path of a file, a later function reads those files."""
    plain = not source.calls_user_code or type(getattr(source, "items", None)) in (list, tuple)
    if not (source.indexed and plain and isinstance(source.length, int) and source.length):
        return []
    run = Iteration(only_looks=True)
    (first,) = source.read(Positions.of([0]), run)
    stamps = {path: stamp for path, leaf in fields(first) if (stamp := stamp_of(leaf))}
    if not (stamps and thorough):
        return list(stamps.values())
    if isinstance(first, dict):
        source = source.narrowed(frozenset(path[0] for path in stamps)) or source
    return [
        stamp_of(leaf) or (-1, -1, -1)
        for block in read_blocks(source, run, 0, 0)
        for row in block
        for path, leaf in fields(row)
        if path in stamps
    ]
