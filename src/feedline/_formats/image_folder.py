"""`read_image_folder`: a class a folder."""

import glob
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import flag
from feedline._core.digest import digest
from feedline._core.origin import here, warn
from feedline._core.row_mapping import FileRows
from feedline._dataset import Dataset
from feedline._formats.arrays import Arrays
from feedline._formats.image_classes import composed, found_classes
from feedline._formats.image_files import ImageFiles, ImagePaths
from feedline._formats.image_listing import Contents, contents_of, patterns_for
from feedline._storage.files import listed
from feedline._storage.listing import Listing, list_folder, reading
from feedline._storage.paths import resolve_paths
from feedline._storage.stored import InMemory, Stored
from feedline.errors import PlanError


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


def _row_names(listing: Listing, contents: Contents, labels: bool, step: str) -> list[str]:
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
    listing: Listing, contents: Contents, classes: tuple[str, ...] | None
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
