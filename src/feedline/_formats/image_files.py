"""Reads the files of an image folder. There may be millions, so none has an object."""

from __future__ import annotations

import os
import posixpath
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.blocks import claim_bytes
from feedline._core.cached import cached_property
from feedline._core.digest import digest, sample_rows
from feedline._core.positions import offsets_of, sizes_of
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._storage.files import Unavailable, reason_for, remote_stamp
from feedline._storage.listing import Listing
from feedline._storage.stored import PackedText, Stored

_CHANGED = "it has changed since the dataset was built"


class ImageFiles(Stored):
    """Each file's content, read when it is taken."""

    spec = Spec((), bytes)

    def __init__(self, listing: Listing, names: Sequence[str]) -> None:
        self.shown, self._root, self.filesystem = listing.shown, listing.root, listing.filesystem
        versions = (_version(listing, name) for name in names)
        self._versions = np.fromiter(versions, np.dtype((np.int64, 2)), len(names))
        """Each file's size, and a number that changes when it is written to."""
        encoded = [name.encode("utf-8", "surrogatepass") for name in names]
        content = np.frombuffer(b"".join(encoded), np.uint8)
        self.names = PackedText(content, offsets_of(sizes_of(encoded)))

    def __len__(self) -> int:
        return len(self.names)

    def _names(self, rows: Index) -> list[str]:
        return list(self.names.take(rows))

    def paths(self, rows: Index) -> list[str]:
        """As the user would write them."""
        prefix = posixpath.join(self.shown, "")
        return [prefix + name for name in self._names(rows)]

    def locations(self, rows: Index) -> list[str]:
        return [f"{self._root}/{name}" for name in self._names(rows)]

    def take(self, rows: Index) -> Array:
        claim_bytes(int(self._versions[rows, 0].sum()))
        paths, versions = self.locations(rows), self._versions[rows].tolist()
        try:
            if self.filesystem is None:
                return np.fromiter(map(_content_of, paths, versions), object, len(paths))
            return np.fromiter(self._fetch(paths, versions), object, len(paths))
        except OSError as error:
            name = str(error.filename or "").removeprefix(f"{self._root}/")
            raise Unavailable(
                f"{posixpath.join(self.shown, name)} cannot be read: {error.strerror or error}.\n"
                "  If the folder has changed, build the dataset again."
            ) from None

    def _fetch(self, paths: list[str], versions: list[list[int]]) -> Iterator[bytes]:
        # Unlike `cat`, this takes no name for a pattern. It too fetches many at once.
        ends = [None] * len(paths)
        contents = self.filesystem.cat_ranges(paths, ends, ends)
        for path, content, (size, _) in zip(paths, contents, versions, strict=True):
            if isinstance(content, Exception):
                raise OSError(
                    None, reason_for(content, self.filesystem.storage_options, path), path
                )
            if len(content) != size:
                raise OSError(None, _CHANGED, path)
            yield bytes(content)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """For saved states."""
        return {
            "number of files": len(self),
            "list of files": digest(self.names.data, self.names.offsets),
            "size in bytes": digest(self._versions[:, 0].copy()),
            "content": digest(self.take(sample_rows(len(self))[::5])),
        }


def _version(listing: Listing, name: str) -> tuple[int, int]:
    if listing.filesystem is None:
        status = os.stat(f"{listing.root}/{name}")
        return status.st_size, status.st_mtime_ns
    info = listing.infos[name]
    return info["size"], zlib.crc32(remote_stamp(info).encode())


def _content_of(path: str, version: list[int]) -> bytes:
    # Without a file object, which costs as much as reading a small image.
    handle = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        content = os.read(handle, size := version[0])
        while len(content) < size and (more := os.read(handle, size - len(content))):
            content += more
        status = os.fstat(handle)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(handle)
    if [status.st_size, status.st_mtime_ns] != version:
        raise OSError(None, _CHANGED, path)
    return content


@dataclass(eq=False)
class ImagePaths(Stored):
    files: ImageFiles

    spec = Spec((), str)

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: Index) -> Array:
        return np.fromiter(self.files.paths(rows), object, len(rows))
