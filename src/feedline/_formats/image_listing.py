"""Tells a folder's images from its other files."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from feedline._ops.images.headers import format_of
from feedline._storage.file_names import is_set_aside
from feedline._storage.listing import Listing
from feedline._storage.stores import heads_of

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
