"""`read_image_folder`: tells a folder's images from its other files, and pairs them with masks."""

from __future__ import annotations

import fnmatch
import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from string import digits
from typing import Any

from feedline._core.origin import here
from feedline._dataset import Dataset
from feedline._formats.file_rows import FileContents, FilePaths, RowPerFile
from feedline._formats.files import given_classes, in_class_folders, labels_of, require_files
from feedline._ops.combining.name_pairs import name_keys
from feedline._ops.images.headers import format_of
from feedline._storage.column_store import InMemory, Stored
from feedline._storage.file_names import composed, is_set_aside
from feedline._storage.files import listed
from feedline._storage.listing import Listing, list_folder, reading
from feedline._storage.paths import resolve_paths
from feedline._storage.ranges import heads_of
from feedline.errors import PlanError, redacted

_IMAGE_ENDINGS = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2")
) | {"ppm", "pgm", "pbm", "pnm"}
_TEXT_ENDINGS = frozenset(
    ("txt", "json", "jsonl", "xml", "xmp", "csv", "tsv", "md", "yaml", "yml", "ipynb", "py")
)
# Images that `decode_image` does not read. Many raw formats begin as a TIFF does.
_RAW_ENDINGS = frozenset(("dng", "cr2", "nef", "nrw", "arw", "sr2", "pef", "srw", "3fr", "iiq"))
_FOREIGN_NAME = re.compile(
    r"\.(hei[cf]s?|hif|jx[lr]|wdp|psd|xcf|svgz?|eps|[ew]mf|ico|icns|tga|pcx|dds|dib|qoi|sgi|rgba?"
    r"|bw|ras|sr|pam|pfm|hdr|exr|xbm|xpm|msp|blp|im|raw|cr[3w]|raf|orf|rw2|x3f|mrw|dcm|dicom|fits?"
    r"|nii|mha|nrrd|czi|nd2|(nii|jpe?g|png|tiff?|bmp|p[bgp]m)\.(gz|bz2|xz|zst))$",
    re.IGNORECASE,
)
_FOREIGN_HEAD = re.compile(
    rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1|crx )|\xff\x0a|....JXL |8BPS|v/1\x01|qoif|P[7Ff]\n"
    rb"|#\?(RADIANCE|RGBE)|.{128}DICM",
    re.DOTALL,
)
_HEAD_BYTES = 132
_ROLE = re.compile("im(g|age|$)|photo|rgb|input|mask|seg|label|lbl|gt|truth|manual|ann|target")
_MASK_SUFFIX = re.compile(r"[-_. ](masks?|seg|segmentation|labels?|gt)$")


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
    patterns = _patterns(include, "include", step), _patterns(exclude, "exclude", step)
    listing = _listing_of(path, step, storage_options)
    of_masks = None if masks is None else _listing_of(masks, f"masks= of {step}", storage_options)
    if of_masks is not None:
        _set_masks_apart(listing, of_masks)
    with reading(os.fsdecode(path), step, storage_options):
        contents = _contents_of(listing, *patterns)
        _refuse_foreign([n for n in contents.foreign if not labels or "/" in n], listing, step)
        names, cure = contents.images, f"exclude={[*map(glob.escape, contents.broken[:20])]!r}"
        require_files(listing, names, contents.broken, "image", step, cure)
        if labels:
            others = contents.others + contents.copies
            names, classes = in_class_folders(listing, names, others, classes, "image", step)
        files = FileContents(listing, names)
    columns: dict[str, Stored] = {"image": files}
    beside: dict[str, Any] = {}
    if masks is not None and of_masks is not None:
        with reading(os.fsdecode(masks), step, storage_options):
            found = _contents_of(of_masks, *patterns).images
            partners = FileContents(of_masks, _paired_masks(names, found, listing, of_masks, step))
        columns["mask"] = beside["masks"] = partners
    if classes is not None:
        columns["label"] = InMemory(labels_of(names, classes, listing, step))
    columns["path"] = FilePaths(files)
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


def _patterns(given: Any, name: str, step: str) -> list[str]:
    patterns = list(given) if isinstance(given, (list, tuple, set)) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise PlanError(
            f'{step} needs {name} to be a pattern such as "*.heic", or a list of them, not '
            f"{repr(given)[:80]}."
        )
    return patterns


def _refuse_foreign(foreign: list[str], listing: Listing, step: str) -> None:
    if patterns := _patterns_for(foreign):
        raise PlanError(
            f"{step} found images in {listing.shown} of a format that decode_image does not read: "
            f"{listed(foreign)}.\n  Save a JPEG or PNG of the same name beside each. Or pass "
            f"include={patterns!r} and decode them in a map, or exclude={patterns!r}."
        )


def _remarks(listing: Listing, contents: _FolderContents) -> tuple[str, ...]:
    remarks = []
    if left_out := sorted(listing.litter + contents.others):
        remarks.append(f"Left out, as not images: {listed(left_out)}.")
    if copies := contents.copies:
        remarks.append(
            f"Left out, as copies: {listed(copies)}. See include={_patterns_for(copies)}."
        )
    return tuple(remarks)


@dataclass
class _FolderContents:
    """A folder's files by what they are. Names are relative to it, and each list is sorted."""

    images: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """Images of a format that is not decoded, of which there is no converted copy."""
    broken: list[str] = field(default_factory=list)
    """Dead links and pipes that may stand for images, or for folders of them."""
    copies: list[str] = field(default_factory=list)
    """Backups of images, and the originals of converted ones."""
    others: list[str] = field(default_factory=list)


def _contents_of(
    listing: Listing, include: Sequence[str], exclude: Sequence[str]
) -> _FolderContents:
    """Sorts the files by their endings, and by their first bytes where the ending tells nothing."""
    found, unsure = _FolderContents(), list[str]()
    is_included, is_excluded = _matcher(include), _matcher(exclude)
    for name in listing.files:
        ending = _ending_of(name)
        if exclude and is_excluded(name):
            found.others.append(name)
        elif ending in _IMAGE_ENDINGS or (include and is_included(name)):
            found.images.append(name)
        else:
            (found.others if ending in _TEXT_ENDINGS else unsure).append(name)
    for name, head in zip(unsure, _heads(listing, unsure), strict=True):
        is_backup = is_set_aside(name.rpartition("/")[2])
        is_raw = _ending_of(name) in _RAW_ENDINGS
        if format_of(head) and not is_raw:
            (found.copies if is_backup else found.images).append(name)
        elif not is_backup and (is_raw or _FOREIGN_NAME.search(name) or _FOREIGN_HEAD.match(head)):
            found.foreign.append(name)
        else:
            found.others.append(name)
    for name in listing.special:
        may_be_image = _ending_of(name) in {"", *_IMAGE_ENDINGS} and not is_excluded(name)
        (found.broken if may_be_image else found.others).append(name)
    if found.foreign:
        stems = {name.rpartition(".")[0] for name in found.images if _ending_of(name)}
        converted = {name for name in found.foreign if {name, name.rpartition(".")[0]} & stems}
        found.foreign = [name for name in found.foreign if name not in converted]
        found.copies += converted
    for names in vars(found).values():
        names.sort()
    return found


def _ending_of(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return ending.lower() if dot and "/" not in ending else ""


def _patterns_for(names: Sequence[str]) -> list[str]:
    """For `include=` or `exclude=`: a pattern for each ending, and names that have none."""
    suffixes = (name.rpartition("/")[2].partition(".")[2] for name in names)
    patterns = (
        glob.escape(name) if not suffix else f"*.{glob.escape(_last_endings(suffix))}"
        for name, suffix in zip(names, suffixes, strict=True)
    )
    return sorted(set(patterns))[:20]


def _last_endings(suffix: str) -> str:
    """The last one, after an image's if that precedes it, as in png.bak."""
    *_, before, last = ["", *suffix.lower().split(".")]
    return f"{before}.{last}" if before in _IMAGE_ENDINGS else last


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)", re.IGNORECASE).match


def _heads(listing: Listing, names: list[str]) -> Iterator[bytes]:
    paths = [f"{listing.root}/{name}" for name in names]
    if listing.filesystem is None:
        for path in paths:
            with open(path, "rb") as stream:
                yield stream.read(_HEAD_BYTES)
        return
    # A store refuses any range of an empty object.
    ends = [min(listing.infos[name]["size"], _HEAD_BYTES) or None for name in names]
    yield from heads_of(listing.filesystem, paths, ends)


def _stem(name: str) -> str:
    return composed(posixpath.splitext(name)[0])


def _set_masks_apart(images: Listing, masks: Listing) -> None:
    """Where one folder lies in the other, or is the other, leaves each file in one listing."""
    if images.filesystem is not masks.filesystem:
        return
    if images.root == masks.root:
        masks.files = [name for name in masks.files if _MASK_SUFFIX.search(_stem(name).lower())]
        images.files = sorted(set(images.files).difference(masks.files))
    for outer, inner in ((images, masks), (masks, images)):
        if inner.root.startswith(f"{outer.root}/"):
            prefix = f"{inner.root.removeprefix(f'{outer.root}/')}/"
            outer.files = [name for name in outer.files if not name.startswith(prefix)]
            outer.folders = [name for name in outer.folders if not f"{name}/".startswith(prefix)]


def _differ_by_role(names: list[str], mask_names: list[str]) -> bool:
    """As img_17 and seg_17 do. Names such as train_17 and val_17 are of different pictures."""
    ours, theirs = _shared_words(names), _shared_words(mask_names)
    are_roles = (all(map(_ROLE.search, words)) for words in (ours - theirs, theirs - ours))
    return min(len(names), len(mask_names)) > 1 and any(are_roles)


def _shared_words(names: list[str]) -> set[str]:
    """Those at the start and at the end of every name."""
    stems = [_stem(posixpath.basename(name)).lower() for name in names]
    ends = stems, [stem[::-1] for stem in stems]
    start, end = (os.path.commonprefix(texts).rstrip(digits) for texts in ends)  # noqa: RUF071
    return set(re.findall(r"[^\W_]+", f"{start} {end[::-1]}"))


def _paired_masks(
    names: list[str], mask_names: list[str], images: Listing, masks: Listing, step: str
) -> list[str]:
    """The mask of each image. Masks lie in the same subfolders as their images, or in none."""
    is_flat = not any("/" in name for name in mask_names)
    exact, by_key = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    stems = [_stem(posixpath.basename(name) if is_flat else name) for name in names]
    keys = {stem.lower() for stem in stems}
    for name in mask_names:
        stem = _stem(name)
        # Where an image is itself called "cat_mask", so is its mask.
        suffix = None if stem.lower() in keys else _MASK_SUFFIX.search(stem.lower())
        stem = stem[: -len(suffix[0])] if suffix else stem
        exact[stem].append(name)
        by_key[stem.lower()].append(name)
    found = [exact.get(stem) or by_key.get(stem.lower(), []) for stem in stems]
    if not any(found) and _differ_by_role(names, mask_names):
        for name, key in zip(mask_names, name_keys(mask_names), strict=True):
            by_key[key].append(name)
        found = [by_key.get(key, []) for key in name_keys(names)]
    if alone := [name for name, partners in zip(names, found, strict=True) if not partners]:
        stem = posixpath.splitext(alone[0])[0]
        raise PlanError(
            f"{step} found no mask in {masks.shown} for {listed(alone)}. It looked for a name "
            f"such as {stem}.png or {stem}_mask.png, among {listed(mask_names) or 'no images'}.\n"
            "  Add the masks, or leave out their images with exclude=. If they are named in "
            "another way, list the pairs in a table, and use load_files."
        )
    image_of: dict[str, str] = {}
    for name, (mask, *more) in zip(names, found, strict=True):
        if more or image_of.setdefault(mask, name) != name:
            doubt = f"{mask} or {more[0]} is the mask of {name}" if more else ""
            raise PlanError(
                f"{step} cannot tell whether "
                f"{doubt or f'{mask} is the mask of {image_of[mask]} or of {name}'}.\n"
                "  Remove one, or leave it out with exclude=."
            )
    if unused := [name for name in mask_names if name not in image_of]:
        raise PlanError(
            f"{step} found no image in {images.shown} for the masks {listed(unused)}.\n"
            "  Add the images, or leave out the masks with exclude=. To take only some of the "
            "masks, list the pairs in a table, and use load_files."
        )
    return list(image_of)
