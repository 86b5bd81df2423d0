"""Tells a folder's images from its other files, and whether its subfolders are the classes."""

from __future__ import annotations

import fnmatch
import glob
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from feedline._core.origin import warn
from feedline._ops.images.headers import format_of
from feedline._storage.file_names import is_set_aside
from feedline._storage.files import listed
from feedline._storage.listing import Listing, walk
from feedline._storage.stores import heads_of
from feedline.errors import PlanError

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
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation|ate)?)?|dev|eval(uation)?|hold_?out)"
    r"(?:[-_ ]?set)?(?![a-z])"
)


@dataclass
class FolderContents:
    """A folder's files by what they are. Names are relative to it, and each list is sorted."""

    images: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """Images of a format that is not decoded, of which there is no converted copy."""
    broken: list[str] = field(default_factory=list)
    """Dead links and pipes that may stand for images, or for folders of them."""
    copies: list[str] = field(default_factory=list)
    """Backups of images, and the originals of converted ones."""
    others: list[str] = field(default_factory=list)


def contents_of(listing: Listing, include: Sequence[str], exclude: Sequence[str]) -> FolderContents:
    """Sorts the files by their endings, and by their first bytes where the ending tells nothing."""
    found, unsure = FolderContents(), list[str]()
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


def patterns_for(names: Sequence[str]) -> list[str]:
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


def composed(name: str) -> str:
    """macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def found_classes(listing: Listing, contents: FolderContents, step: str) -> tuple[str, ...]:
    """The folders directly in it. Raises where they may not be the classes that are meant."""
    classes = tuple(sorted(_top_folders(listing), key=composed))
    sizes = Counter(name.partition("/")[0] for name in contents.images if "/" in name)
    _check_level(listing, contents.images, sizes, step)
    loose = [name for name in contents.images if "/" not in name]
    if len(loose) >= max(2, min(sizes.values())):
        raise PlanError(
            f"{step} found {len(loose):,} images in {listing.shown} that are in no class folder, "
            f"enough for a class: {listed(loose)}.\n  Move them into one, or pass labels=False to "
            f"read every image. To leave them out, pass {_naming(classes)}."
        )
    holding = {name.partition("/")[0] for name in contents.others + contents.copies}
    if strays := [name for name in classes if name in holding and name not in sizes]:
        raise PlanError(
            f"{step} cannot tell whether {listed(strays)} in {listing.shown} is a class: it holds "
            f"files, but no images.\n  Pass {_naming(c for c in classes if c not in strays)}, or "
            "all the folders' names if it is one."
        )
    if empty := [name for name in classes if name not in sizes]:
        warn(
            f"{step} counts folders without images as classes: {listed(empty)}.\n"
            "  Pass class_names to say which classes there are."
        )
    _check_siblings(listing, classes, step)
    return classes


def _top_folders(listing: Listing) -> list[str]:
    return [name for name in listing.folders if "/" not in name]


def _naming(classes: Iterable[str]) -> str:
    names = list(classes)
    return f"class_names={names!r}" if len(names) <= 20 else "class_names= with their names"


def _split_of(name: str) -> tuple[str, str] | None:
    """For "seg_train" or "val2017": the split's word, and the rest of the name."""
    match = _SPLIT.search(lower := name.lower())
    return match and (match[1], lower[: match.start()] + lower[match.end() :])


def _check_level(listing: Listing, images: list[str], filled: Collection[str], step: str) -> None:
    splits = {name: split[1] for name in filled if (split := _split_of(name))}
    rests = Counter(splits.values())
    if parts := [name for name, rest in splits.items() if rests[rest] > 1]:
        problem = "they look like the splits of a data set"
    elif len(filled) == 1 and len({n.split("/")[1] for n in images if n.count("/") > 1}) > 1:
        parts, problem = list(filled), "every image would get one label, whatever its subfolder"
    else:
        return
    inner = posixpath.join(listing.shown, max(parts, key=lambda name: "train" in name.lower()))
    raise PlanError(
        f"{step} would take {listed(parts)} in {listing.shown} for classes, but {problem}.\n"
        f"  Read the folder that holds the classes, such as {inner!r}. Or pass labels=False, or "
        f"{_naming(sorted(_top_folders(listing), key=composed))}."
    )


def _check_siblings(listing: Listing, classes: tuple[str, ...], step: str) -> None:
    ours = list(map(composed, classes))
    for name, theirs in _other_splits(listing):
        if set(ours) < set(theirs) and ours != theirs[: len(ours)]:
            lacking = [label for label in theirs if label not in set(ours)]
            raise PlanError(
                f"{step} found no {listed(lacking)} in {listing.shown}, so its labels would differ "
                f"from those of {name}, which lies beside it.\n  For the same labels, pass "
                f"{_naming(theirs)}: the class_names of the dataset that reads {name}. For labels "
                f"of its own, pass {_naming(classes)}."
            )


def _other_splits(listing: Listing) -> list[tuple[str, list[str]]]:
    """The folders beside this one that are named as splits of its data, each with its classes."""
    place = listing.root if listing.filesystem else os.path.abspath(listing.shown)
    parent, own = os.path.split(place)
    rests, found = {"", (_split_of(own) or ("", ""))[1]}, []
    with suppress(Exception):  # A store may refuse to list the parent, with any kind of error.
        beside = walk(parent, parent, listing.filesystem, deep=False).folders if parent else []
        for name in sorted(beside):
            if name != own and (split := _split_of(name)) and split[1] in rests:
                other = walk(name, f"{parent}/{name}", listing.filesystem, deep=False)
                found.append((name, sorted(map(composed, _top_folders(other)))))
    return found
