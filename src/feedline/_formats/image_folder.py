"""`read_image_folder`: a class a folder, and a row for each image file."""

from __future__ import annotations

import glob
import os
import posixpath
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import flag
from feedline._core.blocks import claim_bytes
from feedline._core.cached import cached_property
from feedline._core.digest import digest, sample_rows
from feedline._core.origin import here, warn
from feedline._core.positions import offsets_of, sizes_of
from feedline._core.row_mapping import FileRows
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._dataset import Dataset
from feedline._formats.arrays import Arrays
from feedline._formats.image_listing import (
    FolderContents,
    composed,
    contents_of,
    found_classes,
    patterns_for,
)
from feedline._storage.column_store import InMemory, PackedText, Stored
from feedline._storage.files import Unavailable, listed, reason_for
from feedline._storage.listing import Listing, list_folder, reading
from feedline._storage.paths import resolve_paths
from feedline._storage.stores import heads_of, remote_stamp
from feedline.errors import PlanError

_CHANGED = "it has changed since the dataset was built"


def read_image_folder(
    path: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    labels: bool = True,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """`{"image": bytes, "label": int64, "path": str}` for each image under a folder or a URL.

    Each folder in it is a class, and labels count their names in sorted order. Give a second
    folder the first one's `ds.class_names`, so that a missing class shifts no label.
    `labels=False` reads every image and gives no label. Follow with `decode_image("image")`.

    Files are read when they are needed. Hidden files, backups and files that are no images are
    left out. Images that `decode_image` cannot read, such as HEIC, are an error. Patterns settle
    it: `include="*.heic"` makes rows of them, and `exclude="*.heic"` leaves them out.
    """
    step = here("read_image_folder")
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise PlanError(
            f"{step} needs one folder, but got {repr(path)[:80]}.\n"
            "  To join several, read each with the same class_names, and use concatenate."
        )
    if not flag(labels, "labels", "read_image_folder") and class_names is not None:
        raise PlanError(f"{step} has no use for class_names with labels=False.")
    classes = None if class_names is None else _checked_names(class_names, step)
    patterns = (
        _checked_patterns(include, "include", step),
        _checked_patterns(exclude, "exclude", step),
    )
    folder = os.fsdecode(path)
    if (listing := list_folder(folder, step, storage_options)) is None:
        resolve_paths(folder, step, storage_options=storage_options)  # Names what is missing.
        raise PlanError(
            f"{step} needs one folder, with a folder for each class in it, not {folder!r}.\n"
            "  For chosen files, map over their paths to read the bytes, then use decode_image."
        )
    with reading(folder, step, storage_options):
        contents = contents_of(listing, *patterns)
        names = _row_names(listing, contents, labels, step)
        if labels and classes is None:
            classes = found_classes(listing, contents, step)
        files = ImageFiles(listing, names)
    columns: dict[str, Stored] = {"image": files}
    if classes is not None:
        columns["label"] = InMemory(_labels(names, classes, listing, step))
    columns["path"] = ImagePaths(files)
    if len(names) < len(contents.images):
        loose = [name for name in contents.images if "/" not in name]
        warn(
            f"{step} leaves out images in {listing.shown} that are in no class folder: "
            f"{listed(loose)}.\n  If they are no data, name them in exclude=."
        )
    return Dataset(ImageFolder(columns, files, classes, _remarks(listing, contents, classes)))


def _checked_patterns(given: Any, name: str, step: str) -> list[str]:
    patterns = list(given) if isinstance(given, (list, tuple, set)) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise PlanError(
            f'{step} needs {name} to be a pattern such as "*.heic", or a list of them, not '
            f"{repr(given)[:80]}."
        )
    return patterns


def _checked_names(given: Any, step: str) -> tuple[str, ...]:
    ordered = isinstance(given, Iterable) and not isinstance(given, (str, set, frozenset, Mapping))
    names = tuple(given) if ordered else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise PlanError(
            f"{step} needs class_names to be a list of folder names, in the order of their "
            f"labels, not {repr(given)[:80]}."
        )
    if len(set(map(composed, names))) < len(names):
        raise PlanError(f"{step} got class_names with a name twice: {listed(names, 20)}.")
    return tuple(map(str, names))


def _row_names(listing: Listing, contents: FolderContents, labels: bool, step: str) -> list[str]:
    """Raises if there are none, or if an image would be lost."""
    folder = listing.shown
    names = [name for name in contents.images if not labels or "/" in name]
    if foreign := [name for name in contents.foreign if not labels or "/" in name]:
        patterns = patterns_for(foreign)
        raise PlanError(
            f"{step} found images in {folder} of a format that decode_image does not read: "
            f"{listed(foreign)}.\n  Save a JPEG or PNG of the same name beside each. Or pass "
            f"include={patterns!r} and decode them in a map, or exclude={patterns!r}."
        )
    if contents.broken:
        raise PlanError(
            f"{step} found dead links or pipes in {folder}: {listed(contents.broken)}.\n  Fetch "
            f"what they stand for, or pass exclude={[*map(glob.escape, contents.broken[:20])]!r}."
        )
    if contents.images and not names:
        raise PlanError(
            f"{step} found images in {folder}, but none in a class folder.\n"
            "  Pass the folder that holds a folder for each class, or labels=False."
        )
    if not names:
        held = sorted(listing.files + listing.litter or listing.folders)
        raise PlanError(
            f"{step} found no images in {folder}, which holds "
            f"{f'only {listed(held)}' if held else 'nothing'}."
        )
    return names


def _labels(names: list[str], classes: tuple[str, ...], listing: Listing, step: str) -> Any:
    folders = [name.partition("/")[0] for name in names]
    known = {composed(name): label for label, name in enumerate(classes)}
    label_of = {folder: known.get(composed(folder)) for folder in set(folders)}
    if unknown := sorted(folder for folder, label in label_of.items() if label is None):
        raise PlanError(
            f"{step} found classes in {listing.shown} that class_names lacks: {listed(unknown)}. "
            f"It has {listed(classes, 10)}.\n"
            "  Add them at the end of class_names, which shifts no label."
        )
    return np.fromiter(map(label_of.__getitem__, folders), np.int64, len(folders))


def _remarks(
    listing: Listing, contents: FolderContents, classes: tuple[str, ...] | None
) -> tuple[str, ...]:
    remarks = []
    if classes:
        remarks.append(f"Labels, from 0: {listed(classes, 12)}.")
        if all(map(str.isdecimal, classes)) and [*map(int, classes)] != [*range(len(classes))]:
            remarks.append("The labels are not the numbers in the folders' names.")
    if left_out := sorted(listing.litter + contents.others):
        remarks.append(f"Left out, as not images: {listed(left_out)}.")
    if copies := contents.copies:
        remarks.append(
            f"Left out, as copies: {listed(copies)}. See include={patterns_for(copies)}."
        )
    if listing.filesystem is not None:
        remarks.append("Each image is downloaded whenever it is read. cache() keeps them.")
    return tuple(remarks)


class ImageFiles(Stored):
    """Each file's content, read when it is taken. There may be millions, so none has an object."""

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
        contents = heads_of(self.filesystem, paths, [None] * len(paths))
        for path, (size, _) in zip(paths, versions, strict=True):
            try:
                content = next(contents)
            except Exception as error:  # Each file system has error types of its own.
                reason = reason_for(error, self.filesystem.storage_options, path)
                raise OSError(None, reason, path) from None
            if len(content) != size:
                raise OSError(None, _CHANGED, path)
            yield content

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
    """Each file's path, as the user would write it."""

    files: ImageFiles

    spec = Spec((), str)

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: Index) -> Array:
        return np.fromiter(self.files.paths(rows), object, len(rows))


@dataclass(frozen=True, eq=False, repr=False)
class ImageFolder(Arrays):
    """The source of `read_image_folder`: a row for each file."""

    files: ImageFiles
    classes: tuple[str, ...] | None
    remarks: tuple[str, ...]

    name = "read_image_folder"

    def arguments(self) -> str:
        return repr(os.path.basename(self.files.shown.rstrip("/\\")))

    def notes(self) -> list[str]:
        return list(self.remarks)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.classes

    def settings(self) -> dict[str, Any]:
        names = [composed(name) for name in self.classes or ()]
        return {**self.files.settings, "class_names": f"{listed(names)} (digest {digest(*names)})"}

    @property
    def file_rows(self) -> FileRows:
        offsets = np.arange(len(self.files) + 1, dtype=np.int64)
        files, rows = self.files, offsets[:-1]
        return FileRows(lambda: files.paths(rows), lambda: files.locations(rows), offsets)

    @property
    def identity(self) -> Hashable:
        return self.name, self.files.shown, digest(self.files.names.data)

    def row_name(self, row: int) -> str:
        return self.files.paths(np.array([row], np.int64))[0]
