"""`read_image_folder`: a class a folder, and a row for each image file."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any

from feedline._core.origin import here, warn
from feedline._dataset import Dataset
from feedline._formats.class_folders import found_classes, given_classes, labels_of
from feedline._formats.file_rows import FileContents, FilePaths, RowPerFile
from feedline._formats.image_listing import FolderContents, contents_of, patterns_for
from feedline._formats.mask_pairs import paired_masks, set_masks_apart
from feedline._storage.column_store import InMemory, Stored
from feedline._storage.files import listed
from feedline._storage.listing import Listing, list_folder, reading
from feedline._storage.paths import resolve_paths
from feedline.errors import PlanError, redacted


def read_image_folder(
    path: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | None = None,
    labels: bool = True,
    masks: str | os.PathLike[str] | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """`{"image": bytes, "label": int64, "path": str}` for each image under a folder or a URL.

    Each folder in it is a class, and labels count their names in sorted order. Give a second
    folder the first one's `ds.class_names`, so that a missing class shifts no label.
    `labels=False` reads every image and gives no label. Follow with `decode_image("image")`.

    `masks` is a folder of masks, which adds `"mask"`. `17.jpg` pairs with `17.png` or
    `17_mask.png`, and an image or a mask without a partner is an error.

    Files are read when they are needed. Hidden files, backups and files that are no images are
    left out. Images that `decode_image` cannot read, such as HEIC, are an error. Patterns settle
    it: `include="*.heic"` makes rows of them, and `exclude="*.heic"` leaves them out.
    """
    step = here(reader := "read_image_folder")
    classes = given_classes(class_names, labels, reader)
    patterns = (
        _checked_patterns(include, "include", step),
        _checked_patterns(exclude, "exclude", step),
    )
    listing = _listing_of(path, step, storage_options)
    of_masks = None if masks is None else _listing_of(masks, f"masks= of {step}", storage_options)
    if of_masks is not None:
        set_masks_apart(listing, of_masks)
    with reading(os.fsdecode(path), step, storage_options):
        contents = contents_of(listing, *patterns)
        names = _row_names(listing, contents, labels, step)
        if labels and classes is None:
            others = contents.others + contents.copies
            classes = found_classes(listing, contents.images, others, "image", step)
        files = FileContents(listing, names)
    columns: dict[str, Stored] = {"image": files}
    beside: dict[str, Any] = {}
    if masks is not None and of_masks is not None:
        with reading(os.fsdecode(masks), step, storage_options):
            found = contents_of(of_masks, *patterns).images
            partners = FileContents(of_masks, paired_masks(names, found, listing, of_masks, step))
        columns["mask"] = beside["masks"] = partners
    if classes is not None:
        columns["label"] = InMemory(labels_of(names, classes, listing, step))
    columns["path"] = FilePaths(files)
    if len(names) < len(contents.images):
        loose = [name for name in contents.images if "/" not in name]
        warn(
            f"{step} leaves out images in {listing.shown} that are in no class folder: "
            f"{listed(loose)}.\n  If they are no data, name them in exclude=."
        )
    return Dataset(RowPerFile(columns, reader, files, classes, _remarks(listing, contents), beside))


def _listing_of(path: Any, step: str, storage_options: Mapping[str, Any] | None) -> Listing:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise PlanError(
            f"{step} needs one folder, but got {repr(path)[:80]}.\n"
            "  To join several, read each with the same class_names, and use concatenate."
        )
    folder = os.fsdecode(path)
    if (listing := list_folder(folder, step, storage_options)) is None:
        resolve_paths(folder, step, storage_options=storage_options)  # Names what is missing.
        raise PlanError(
            f"{step} needs one folder, not {redacted(folder)!r}.\n"
            "  For a pattern or a list of files, use read_files, and then decode_image."
        )
    return listing


def _checked_patterns(given: Any, name: str, step: str) -> list[str]:
    patterns = list(given) if isinstance(given, (list, tuple, set)) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise PlanError(
            f'{step} needs {name} to be a pattern such as "*.heic", or a list of them, not '
            f"{repr(given)[:80]}."
        )
    return patterns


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


def _remarks(listing: Listing, contents: FolderContents) -> tuple[str, ...]:
    remarks = []
    if left_out := sorted(listing.litter + contents.others):
        remarks.append(f"Left out, as not images: {listed(left_out)}.")
    if copies := contents.copies:
        remarks.append(
            f"Left out, as copies: {listed(copies)}. See include={patterns_for(copies)}."
        )
    return tuple(remarks)
