"""`read_image_folder`: a class a folder."""

import os
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import flag
from feedline._core.digest import digest
from feedline._core.file_rows import FileRows
from feedline._core.origin import here, warn
from feedline._dataset import Dataset
from feedline._formats.arrays import Arrays
from feedline._formats.image_files import ImageFiles, ImagePaths
from feedline._formats.image_listing import Listing, list_folder
from feedline._storage.files import listed
from feedline._storage.stored import InMemory, Stored
from feedline.errors import PlanError

_PART_NAMES = frozenset(("train", "training", "val", "valid", "validation", "test", "testing"))


def read_image_folder(
    path: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    labels: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """`{"image": bytes, "label": int64, "path": str}` for each image under a folder or a URL.

    Each folder in it is a class, and labels count their names in sorted order. Give a second
    folder the first one's `ds.class_names`, so that a missing class shifts no label.
    `labels=False` reads every image and gives no label. Follow with `decode_image("image")`.

    Files are read when they are needed. Hidden files and folders, and the litter of operating
    systems and notebooks, are left out.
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
    listing = list_folder(os.fsdecode(path), step, storage_options)
    names = sorted(name for name in listing.images if not labels or "/" in name)
    _check_found(listing, names, step)
    files = ImageFiles(listing, names)
    columns: dict[str, Stored] = {"image": files}
    if labels:
        folders = [name.partition("/")[0] for name in names]
        classes = classes or _found_classes(listing, names, set(folders), step)
        columns["label"] = InMemory(_labels(folders, classes, listing, step))
    columns["path"] = ImagePaths(files)
    return Dataset(ImageFolder(columns, files, classes, _remarks(listing, classes)))


def _checked_names(given: Any, step: str) -> tuple[str, ...]:
    ordered = isinstance(given, Iterable) and not isinstance(given, (str, set, frozenset, Mapping))
    names = tuple(given) if ordered else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise PlanError(
            f"{step} needs class_names to be a list of folder names, in the order of their "
            f"labels, not {repr(given)[:80]}."
        )
    if len(set(map(_composed, names))) < len(names):
        raise PlanError(f"{step} got class_names with a name twice: {listed(names, 20)}.")
    return tuple(map(str, names))


def _composed(name: str) -> str:
    """macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _check_found(listing: Listing, names: list[str], step: str) -> None:
    folder = listing.shown
    if listing.images and not names:
        raise PlanError(
            f"{step} found images in {folder}, but none in a class folder.\n"
            "  Pass the folder that holds a folder for each class, or labels=False."
        )
    if not names:
        held = sorted(listing.others + listing.notes or listing.folders)
        raise PlanError(
            f"{step} found no images in {folder}, which holds "
            f"{f'only {listed(held)}' if held else 'nothing'}."
        )
    if len(names) < len(listing.images):
        loose = sorted(name for name in listing.images if "/" not in name)
        warn(f"{step} leaves out images in {folder} that are in no class folder: {listed(loose)}.")
    if listing.others:
        warn(
            f"{step} leaves out files in {folder} that are no images of a known format: "
            f"{listed(sorted(listing.others))}."
        )


def _found_classes(
    listing: Listing, names: list[str], filled: set[str], step: str
) -> tuple[str, ...]:
    classes = tuple(sorted(listing.folders, key=_composed))
    if empty := [name for name in classes if name not in filled]:
        warn(
            f"{step} counts folders without images as classes: {listed(empty)}.\n"
            "  Pass class_names to say which classes there are."
        )
    parts = [name for name in classes if name.lower() in _PART_NAMES]
    if parts and (len(parts) > 1 or len(filled) == 1):
        warn(
            f"{step} takes {listed(parts)} for classes, though they look like parts of a data "
            f"set, as in {names[0]}.\n"
            f"  Read each part on its own, as {os.path.join(listing.shown, parts[0])!r}, or pass "
            "class_names if they are classes."
        )
    return classes


def _labels(folders: list[str], classes: tuple[str, ...], listing: Listing, step: str) -> Any:
    known = {_composed(name): label for label, name in enumerate(classes)}
    label_of = {folder: known.get(_composed(folder)) for folder in set(folders)}
    if unknown := sorted(folder for folder, label in label_of.items() if label is None):
        raise PlanError(
            f"{step} found classes in {listing.shown} that class_names lacks: {listed(unknown)}. "
            f"It has {listed(classes, 10)}.\n"
            "  Add them at the end of class_names, which shifts no label."
        )
    return np.fromiter(map(label_of.__getitem__, folders), np.int64, len(folders))


def _remarks(listing: Listing, classes: tuple[str, ...] | None) -> tuple[str, ...]:
    remarks = []
    if classes:
        remarks.append(f"Labels, from 0: {listed(classes, 12)}.")
        if all(map(str.isdecimal, classes)) and [*map(int, classes)] != [*range(len(classes))]:
            remarks.append("The labels are not the numbers in the folders' names.")
    if left_out := sorted(listing.notes + listing.others):
        remarks.append(f"Left out, as not images: {listed(left_out)}.")
    if listing.filesystem is not None:
        remarks.append("Each image is downloaded whenever it is read. cache() keeps them.")
    return tuple(remarks)


@dataclass(frozen=True, eq=False, repr=False)
class ImageFolder(Arrays):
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
        names = [_composed(name) for name in self.classes or ()]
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
