"""What the sources share that give a row for each file."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from typing import Any

import numpy as np

from feedline._core.blocks import claim_bytes
from feedline._core.cached import cached_property
from feedline._core.digest import digest, sample_rows
from feedline._core.node import Node
from feedline._core.positions import Positions, offsets_of, sizes_of
from feedline._core.row_mapping import FileRows
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._formats.arrays import Arrays
from feedline._ops.decoding.decoder import UnreadFile
from feedline._ops.images.augment import ImageFields
from feedline._storage.column_store import PackedText, Stored
from feedline._storage.file_names import composed
from feedline._storage.files import File, Unavailable, listed
from feedline._storage.listing import Listing
from feedline._storage.random_access import Read, read_all, read_local, remote_contents
from feedline._storage.ranges import remote_stamp


def _packed(texts: Sequence[str]) -> PackedText:
    encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
    return PackedText(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(sizes_of(encoded)))


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class FileContents(Stored):
    """Each file's content, read when it is taken. There may be millions, so none has an object."""

    spec = Spec((), bytes)

    def __init__(self, listing: Listing, names: Sequence[str]) -> None:
        self.shown, self._root, self.filesystem = listing.shown, listing.root, listing.filesystem
        self.names = _packed(names)
        if self.filesystem is None:
            versions = (_version(os.stat(f"{self._root}/{name}")) for name in names)
            self._sizes, self._times = np.fromiter(versions, np.dtype((np.int64, 2)), len(names)).T
        else:
            infos = [listing.infos[name] for name in names]
            self._sizes = np.array([info["size"] for info in infos], np.int64)
            self._stamps = _packed([info.get("stamp") or remote_stamp(info) for info in infos])
            # A signed URL has more than its name. Its query may hold credentials.
            self._locations = _packed([info.get("location", "") for info in infos])

    def __len__(self) -> int:
        return len(self.names)

    def paths(self, rows: Index) -> list[str]:
        """As the user would write them."""
        prefix = posixpath.join(self.shown, "")
        return [prefix + name for name in self.names.take(rows)]

    def locations(self, rows: Index) -> list[str]:
        return [f"{self._root}/{name}" for name in self.names.take(rows)]

    def take(self, rows: Index) -> Array:
        claim_bytes(int(self._sizes[rows].sum()))
        contents = self._remote(rows) if self.filesystem else map(call, self.local_readers(rows))
        return np.fromiter(contents, object, len(rows))

    def local_readers(self, rows: Index) -> Iterator[Callable[..., Any]]:
        """For each row, a function that reads its file, with `read_all` or the given `Read`."""
        columns = self.names.take(rows), self._sizes[rows].tolist(), self._times[rows].tolist()
        return (partial(self._local, *file) for file in zip(*columns, strict=True))

    def _local(self, name: str, size: int, time: int, read: Read[Any] = read_all) -> Any:
        path, reason = f"{self._root}/{name}", "it has changed since the dataset was built"
        try:
            try:
                content, status = read_local(path, read)
            except Exception:  # A change may be the cause.
                if _version(os.stat(path)) == (size, time):
                    raise
            else:
                if _version(status) == (size, time):
                    return content
        except OSError as error:
            reason = str(error.strerror or error)
        raise Unavailable(
            f"{posixpath.join(self.shown, name)} cannot be read: {reason}.\n"
            "  If the folder has changed, build the dataset again."
        )

    def _remote(self, rows: Index) -> Iterator[bytes]:
        pairs = zip(self._locations.take(rows), self.locations(rows), strict=True)
        locations = [signed or plain for signed, plain in pairs]
        columns = self.paths(rows), self._sizes[rows].tolist(), self._stamps.take(rows), locations
        return remote_contents(
            [
                File(path, "", size, stamp, location, filesystem=self.filesystem, url=location)
                for path, size, stamp, location in zip(*columns, strict=True)
            ]
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """For saved states."""
        return {
            "number of files": len(self),
            "list of files": digest(self.names.data, self.names.offsets),
            "size in bytes": digest(self._sizes.copy()),
            "content": digest(self.take(sample_rows(len(self))[::5])),
        }


@dataclass(eq=False)
class FilePaths(Stored):
    """Each file's path, as the user would write it."""

    files: FileContents

    spec = Spec((), str)

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: Index) -> Array:
        return np.fromiter(self.files.paths(rows), object, len(rows))


@dataclass(eq=False)
class _UnreadContents(Stored):
    """Each file as an `UnreadFile`."""

    contents: FileContents

    spec = Spec((), bytes)

    def __len__(self) -> int:
        return len(self.contents)

    def take(self, rows: Index) -> Array:
        return np.fromiter(map(UnreadFile, self.contents.local_readers(rows)), object, len(rows))


@dataclass(frozen=True, eq=False, repr=False)
class RowPerFile(Arrays):
    """An indexed source with a row for each of `files`."""

    reader: str
    files: FileContents
    classes: tuple[str, ...] | None
    remarks: tuple[str, ...]
    beside: dict[str, Any] = field(default_factory=dict)
    """By name, what else a saved state depends on: other `FileContents`, or digests."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reader

    def arguments(self) -> str:
        return repr(os.path.basename(self.files.shown.rstrip("/\\")))

    def notes(self) -> list[str]:
        notes = [f"Labels, from 0: {listed(self.classes, 12)}."] if self.classes else []
        is_numbered = self.classes and all(map(str.isdecimal, self.classes))
        if is_numbered and any(int(name) != i for i, name in enumerate(self.classes or ())):
            notes.append("The labels are not the numbers in the folders' names.")
        notes += self.remarks
        if self.files.filesystem is not None:
            notes.append("Each file is downloaded whenever it is read. cache() keeps them.")
        return notes

    def leaving_unread(self, key: Any) -> Node | None:
        files = self.columns.get(key)
        if not isinstance(files, FileContents) or files.filesystem is not None:
            return None  # Remote files are fetched many at a time.
        return replace(self, columns={**self.columns, key: _UnreadContents(files)})

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.classes

    def settings(self) -> dict[str, Any]:
        names = [composed(name) for name in self.classes or ()]
        classes = f"{listed(names)} (digest {digest(*names)})"
        beside = {
            name: digest(repr(item.settings)) if isinstance(item, FileContents) else item
            for name, item in self.beside.items()
        }
        return {**self.files.settings, "class_names": classes, **beside}

    @property
    def file_rows(self) -> FileRows:
        offsets = np.arange(len(self.files) + 1, dtype=np.int64)
        files, rows = self.files, offsets[:-1]
        return FileRows(lambda: files.paths(rows), lambda: files.locations(rows), offsets)

    @property
    def identity(self) -> Hashable:
        return self.name, self.files.shown, digest(self.files.names.data)

    def image_fields(self) -> ImageFields | None:
        if "boxes" in self.columns:
            return ImageFields((("image",), ("boxes",)), "xywh")
        return ImageFields((("image",), ("mask",)), "") if "mask" in self.columns else None

    def files_at(self, at: Positions) -> list[str]:
        return self.files.paths(at.index)

    def file_versions(self) -> Iterable[object]:
        return ()  # Its listing has them.

    def row_name(self, row: int) -> str:
        return self.files_at(Positions.of([row]))[0]
