"""Lists and reads the files of an image folder. There may be millions, so none has an object."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from feedline._core.digest import digest, sample_rows
from feedline._core.indexing import offsets_of, sizes_of
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._ops.images.any_format import format_of
from feedline._storage.files import Unavailable
from feedline._storage.paths import is_litter, resolve_paths
from feedline._storage.stored import PackedText, Stored
from feedline.errors import PlanError

_IMAGE_ENDINGS = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2")
) | {"ppm", "pgm", "pbm", "pnm"}
_NOTE_ENDINGS = frozenset(
    ("txt", "json", "jsonl", "xml", "xmp", "csv", "tsv", "md", "yaml", "yml", "ipynb", "py")
)
_MORE_LITTER = frozenset(("@eaDir", "$RECYCLE.BIN", "System Volume Information", "Icon\r"))
_SIGNATURE_BYTES = 16
_NAMES_AT_ONCE = 1 << 16


@dataclass
class Listing:
    """What a folder holds. Names are relative to it, with forward slashes."""

    shown: str
    """The folder as the user wrote it."""
    root: str
    filesystem: Any = None
    folders: list[str] = field(default_factory=list)
    """Those directly in it."""
    images: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Litter, and files whose names tell that they are text."""
    others: list[str] = field(default_factory=list)
    remote_sizes: dict[str, int] = field(default_factory=dict)

    def add(self, name: str) -> None:
        ending = name.rpartition(".")[2].lower()
        if ending in _IMAGE_ENDINGS:
            self.images.append(name)
        elif ending in _NOTE_ENDINGS:
            self.notes.append(name)
        else:
            (self.images if format_of(self._head(name)) else self.others).append(name)

    def _head(self, name: str) -> bytes:
        path = f"{self.root}/{name}"
        if self.filesystem is not None:
            size = min(self.remote_sizes[name], _SIGNATURE_BYTES)
            return bytes(self.filesystem.cat_file(path, 0, size)) if size else b""
        with open(path, "rb") as stream:
            return stream.read(_SIGNATURE_BYTES)


def list_folder(folder: str, step: str, storage_options: Mapping[str, Any] | None) -> Listing:
    local = folder.removeprefix("file://")
    local = local if os.path.lexists(local) else os.path.expanduser(local)
    try:
        if os.path.isdir(local):
            listing = Listing(local, os.path.realpath(local))
            _walk(listing, "", (listing.root,))
            return listing
        return _remote_listing(folder, step, storage_options)
    except OSError as error:
        raise PlanError(f"{step} cannot read {folder}: {error}.") from error


def _is_litter(name: str) -> bool:
    # The quick test first: this runs for every file.
    is_plain = name[0] not in ".~" and name.endswith((".jpg", ".JPEG", ".jpeg", ".png"))
    return not is_plain and (name in _MORE_LITTER or is_litter(name))


def _walk(listing: Listing, prefix: str, ancestors: tuple[str, ...]) -> None:
    with os.scandir(ancestors[-1]) as entries:
        inner = []
        for entry in entries:
            if _is_litter(entry.name):
                listing.notes.append(prefix + entry.name)
            elif entry.is_file():
                listing.add(prefix + entry.name)
            elif entry.is_dir():
                inner.append(entry)
            else:  # A dead link, or a pipe, whose opening would wait for ever.
                listing.others.append(prefix + entry.name)
    for entry in inner:
        real = os.path.realpath(entry.path)
        if any(os.path.join(seen, "").startswith(os.path.join(real, "")) for seen in ancestors):
            raise OSError(f"{prefix}{entry.name} is a link to a folder that holds it")
        if not prefix:
            listing.folders.append(entry.name)
        _walk(listing, f"{prefix}{entry.name}/", (*ancestors, real))


def _remote_listing(url: str, step: str, storage_options: Mapping[str, Any] | None) -> Listing:
    files = resolve_paths(url, step, storage_options=storage_options, recursive=True)
    filesystem = files[0].filesystem
    root = filesystem._strip_protocol(url).rstrip("/") if filesystem else ""
    if filesystem is None or not files[0].location.startswith(f"{root}/"):
        raise PlanError(
            f"{step} needs one folder, with a folder for each class in it, not {url!r}.\n"
            "  For chosen files, map over their paths to read the bytes, then use decode_image."
        )
    listing = Listing(url, root, filesystem, notes=list(files.left_out))
    for file in files:
        name = file.location[len(root) + 1 :]
        listing.remote_sizes[name] = file.size
        if _MORE_LITTER.intersection(name.split("/")):
            listing.notes.append(name)
        else:
            listing.add(name)
            listing.folders += name.split("/")[:-1][:1]
    listing.folders = list(set(listing.folders))
    return listing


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

    def take(self, rows: Index) -> Array:
        paths = [f"{self._root}/{name}" for name in self._names(rows)]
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
