"""`read_coco`: images with their boxes, from a COCO annotation file."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import flag
from feedline._core.digest import digest
from feedline._core.origin import here
from feedline._core.positions import offsets_of
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._core.values import UnfitValue
from feedline._dataset import Dataset
from feedline._formats.arrays import columns_of
from feedline._formats.file_rows import FileContents, FilePaths, RowPerFile
from feedline._formats.files import given_classes, label_numbers
from feedline._ops.images.headers import layout_of, turned
from feedline._storage.column_store import InMemory, PackedRagged, Stored
from feedline._storage.compression import open_unpacked
from feedline._storage.file_names import composed
from feedline._storage.files import listed
from feedline._storage.listing import Listing, list_folder, reading
from feedline._storage.paths import resolve_paths
from feedline.errors import DataError, PlanError, redacted

_USED = frozenset(
    ("id", "image_id", "category_id", "bbox", "iscrowd", "file_name", "name", "height", "width")
)


def read_coco(
    path: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str],
    class_names: Sequence[str] | None = None,
    check_sizes: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A row for each image of a COCO JSON file, whose file names start at the folder `root`.

    `"image"` is the file's bytes, read when needed. `"boxes"` is float32 of shape (n, 4) as COCO
    writes them, which is `box_format="xywh"`, and n may be 0. For each box, `"labels"` counts the
    categories from 0 in the order of their ids, as `ds.class_names` does, and `"crowd"` is its
    `iscrowd`. `"image_id"` and `"path"` tell which image it is. Give a second file the first
    one's `class_names`, so that a missing category shifts no label.

    An image whose upright size is not the one that the file states is a `DataError`, since its
    boxes would miss their objects, unless `check_sizes=False`.
    """
    step = here(reader := "read_coco")
    check_sizes = flag(check_sizes, "check_sizes", reader)
    file, *more = resolve_paths(path, step, storage_options=storage_options)
    if more:
        raise PlanError(f"{step} needs one JSON file, but got {1 + len(more):,} files.")
    is_path = isinstance(root, (str, os.PathLike))
    listing = list_folder(os.fsdecode(root) or ".", step, storage_options) if is_path else None
    if listing is None:
        raise PlanError(f"{step} needs root to be the images' folder, not {redacted(repr(root))}.")
    try:
        with open_unpacked(file) as stream:
            document = json.load(stream, object_hook=_without_unused)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.path} is not JSON, or is cut short: {error}.") from None
    try:
        images, categories = _listed(document, "images"), _listed(document, "categories")
        by_id = _by_id(categories, "category")
        order = sorted(by_id, key=int if all(str(key).isdecimal() for key in by_id) else None)
        classes = tuple(str(_value(by_id[key], "name", "category")) for key in order)
        ids = list(_by_id(images, "image"))
        names = [str(_value(image, "file_name", "image")) for image in images]
        # A test set has none.
        annotations = _listed(document, "annotations") if "annotations" in document else []
        offsets, per_box = _boxes(annotations, ids, order)
    except UnfitValue as unfit:
        raise DataError(f"{file.path} is not a COCO file of boxes: {unfit.reason}.") from None
    if not images:
        raise DataError(f"{file.path} lists no images.")
    # The file's own names may hold one twice, where a group is named after its only class.
    is_own = isinstance(class_names, (list, tuple)) and tuple(class_names) == classes
    if given := given_classes(None if is_own else class_names, True, reader):
        per_box["labels"] = label_numbers(list(classes), given, file.path, step)[per_box["labels"]]
    with reading(listing.shown, step, storage_options):
        files = FileContents(listing, _found(names, listing, step))
    columns = {
        "image": _SizedImages(files, _sizes(images, offsets)) if check_sizes else files,
        **{key: PackedRagged(InMemory(values), offsets) for key, values in per_box.items()},
        "image_id": columns_of(ids, step),
        "path": FilePaths(files),
    }
    beside = {"annotations": digest(offsets, *per_box.values())}
    return Dataset(RowPerFile(columns, reader, files, given or classes, (), beside))


@dataclass(eq=False)
class _SizedImages(Stored):
    """The files' contents, each checked against the size for which its boxes were drawn."""

    files: FileContents
    sizes: Array

    spec = Spec((), bytes)

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: Index) -> Array:
        contents = self.files.take(rows)
        for i, (content, told) in enumerate(zip(contents, self.sizes[rows].tolist(), strict=True)):
            stored, orientation = layout_of(content) if all(told) else (None, 1)
            if stored and (found := turned(stored, orientation)) != tuple(told):
                how = " once its EXIF has turned it" * (found != stored)
                raise DataError(
                    f"{self.files.paths(rows)[i]} is {found[0]} high and {found[1]} wide{how}, "
                    f"but its boxes are for an image of {told[0]} by {told[1]}.\n  Use the "
                    "images that were annotated. If only the stated sizes are wrong, pass "
                    "check_sizes=False to read_coco."
                )
        return contents


def _sizes(images: list[dict[str, Any]], offsets: Array) -> Array:
    """Each image's height and width. 0 where it is not stated, or no box depends on it."""
    sides = (
        str(image.get(key)).removesuffix(".0") for image in images for key in ("height", "width")
    )
    sizes = np.array([int(side) if side.isdecimal() and len(side) < 10 else 0 for side in sides])
    return np.where(np.diff(offsets)[:, None] > 0, sizes.reshape(-1, 2), 0)


def _without_unused(record: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a file, so they go as soon as they are parsed."""
    if "images" in record:
        return record
    return {key: _whole(record[key]) for key in _USED & record.keys()}


def _whole(value: Any) -> Any:
    """Ids that have been through a data frame may be written as 7.0."""
    return int(value) if type(value) is float and value.is_integer() and value < 2**53 else value


def _listed(document: Any, key: str) -> list[dict[str, Any]]:
    records = document.get(key) if isinstance(document, dict) else None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UnfitValue(f'it has no list of "{key}"')
    return records


def _value(record: dict[str, Any], key: str, noun: str) -> Any:
    if record.get(key) is None:
        raise UnfitValue(f'the {noun} with the id {record.get("id")!r} has no "{key}"')
    return record[key]


def _by_id(records: list[dict[str, Any]], noun: str) -> dict[Any, dict[str, Any]]:
    ids = [_value(record, "id", noun) for record in records]
    if {*map(type, ids)} not in ({int}, {str}, set()):
        raise UnfitValue(f"the ids of each {noun} must be all whole numbers, or all text")
    if twice := [key for key, count in Counter(ids).items() if count > 1]:
        raise UnfitValue(f"more than one {noun} has the id {twice[0]!r}")
    return dict(zip(ids, records, strict=True))


def _boxes(
    annotations: list[dict[str, Any]], image_ids: list[Any], category_ids: list[Any]
) -> tuple[Array, dict[str, Array]]:
    """Each image's first box, and the columns of all boxes, image by image."""
    rows = _numbers(annotations, "image_id", image_ids)
    columns = {
        "boxes": np.fromiter(map(_box, annotations), np.dtype((np.float32, 4)), len(annotations)),
        "labels": _numbers(annotations, "category_id", category_ids),
        "crowd": np.array([a.get("iscrowd") in (1, "1") for a in annotations], bool),
    }
    order = np.argsort(rows, kind="stable")
    offsets = offsets_of(np.bincount(rows, minlength=len(image_ids)))
    return offsets, {key: values[order] for key, values in columns.items()}


def _box(annotation: dict[str, Any]) -> list[float]:
    """Converters from XML may leave the numbers as text."""
    box = _value(annotation, "bbox", "annotation")
    with suppress(ValueError, OverflowError):
        if isinstance(box, list) and len(box) == 4 and {*map(type, box)} <= {int, float, str}:
            sides = list(map(float, box))
            if all(abs(side) < 1e30 for side in sides):
                return sides
    raise UnfitValue(
        f"the annotation with the id {annotation.get('id')!r} has the bbox "
        f"{repr(box)[:80]}, where x, y, width and height are needed"
    )


def _numbers(annotations: list[dict[str, Any]], key: str, ids: list[Any]) -> Array:
    """Where each annotation's `key` is among `ids`. Some programs write the same id as text."""
    known = {str(value): number for number, value in enumerate(ids)}
    numbers = [known.get(str(_value(annotation, key, "annotation"))) for annotation in annotations]
    if None in numbers:
        annotation = annotations[numbers.index(None)]
        raise UnfitValue(
            f"the annotation with the id {annotation.get('id')!r} has the {key} "
            f"{annotation[key]!r}, which is not listed"
        )
    return np.array(numbers, np.int64)


def _found(names: list[str], listing: Listing, step: str) -> list[str]:
    """The names as the folder spells them. Tools on Windows write them with backslashes."""
    spelling = {composed(name): name for name in listing.files + listing.litter}
    roots = [f"{composed(root)}/" for root in (os.path.abspath(listing.shown), listing.root)]

    def spelt(name: str) -> str:
        """It may also be absolute, or lead out of the folder and back."""
        within = (posixpath.normpath(posixpath.join(r, name)).removeprefix(r) for r in roots)
        return spelling.get(name) or next(filter(None, map(spelling.get, within)), "")

    found = [spelt(composed(name).replace("\\", "/").removeprefix("./")) for name in names]
    if missing := [name for name, file in zip(names, found, strict=True) if not file]:
        raise PlanError(
            f"{step} found no {listed(missing)} in {listing.shown}, which holds "
            f"{listed(sorted(listing.files)) or 'no files'}.\n"
            "  Pass as root= the folder from which the file names start."
        )
    return found
