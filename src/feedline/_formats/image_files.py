"""Reads the files of an image folder. There may be millions, so none has an object."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline._core.digest import digest, sample_rows
from feedline._core.indexing import offsets_of, sizes_of
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._formats.image_listing import Listing
from feedline._storage.files import Unavailable
from feedline._storage.stored import PackedText, Stored

_NAMES_AT_ONCE = 1 << 16


class ImageFiles(Stored):
    """Each file's content, read when it is taken."""

    spec = Spec((), bytes)

    def __init__(self, listing: Listing, names: Sequence[str]) -> None:
        self.shown, self._root, self.filesystem = listing.shown, listing.root, listing.filesystem
        self._remote_sizes = [listing.remote_sizes[name] for name in names if self.filesystem]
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
        paths = self.locations(rows)
        try:
            contents = map(_content_of, paths) if self.filesystem is None else self._fetch(paths)
            return np.fromiter(contents, object, len(paths))
        except OSError as error:
            raise self._gone(error) from error

    def _fetch(self, paths: list[str]) -> Iterator[bytes]:
        # Unlike `cat`, this takes no name for a pattern. It too fetches many at once.
        ends = [None] * len(paths)
        for path, content in zip(paths, self.filesystem.cat_ranges(paths, ends, ends), strict=True):
            if isinstance(content, Exception):
                raise OSError(None, repr(content), path) from content
            yield bytes(content)

    def _gone(self, error: OSError) -> Unavailable:
        name = str(error.filename or "").removeprefix(f"{self._root}/")
        return Unavailable(
            f"{posixpath.join(self.shown, name)} cannot be read: {error.strerror or error}.\n"
            "  If the folder has changed, build the dataset again."
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """For saved states. It asks for every file's size, so it waits until one is saved."""
        return {
            "number of files": len(self),
            "list of files": digest(self.names.data, self.names.offsets),
            "size in bytes": digest(np.array(self._remote_sizes or self._sizes(), np.int64)),
            "content": digest(self.take(sample_rows(len(self))[::5])),
        }

    def _sizes(self) -> list[int]:
        sizes = []
        try:
            for start in range(0, len(self), _NAMES_AT_ONCE):
                rows = np.arange(start, min(start + _NAMES_AT_ONCE, len(self)), dtype=np.int64)
                sizes += [os.stat(f"{self._root}/{name}").st_size for name in self._names(rows)]
        except OSError as error:
            raise self._gone(error) from error
        return sizes


def _content_of(path: str) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        return stream.readall()


@dataclass(eq=False)
class ImagePaths(Stored):
    files: ImageFiles

    spec = Spec((), str)

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: Index) -> Array:
        return np.fromiter(self.files.paths(rows), object, len(rows))
