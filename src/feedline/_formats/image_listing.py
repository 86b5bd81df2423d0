"""Lists a folder, and tells its images from its other files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline._ops.images.headers import format_of
from feedline._storage.paths import is_litter, resolve_paths
from feedline.errors import PlanError

_IMAGE_ENDINGS = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2")
) | {"ppm", "pgm", "pbm", "pnm"}
_NOTE_ENDINGS = frozenset(
    ("txt", "json", "jsonl", "xml", "xmp", "csv", "tsv", "md", "yaml", "yml", "ipynb", "py")
)
_MORE_LITTER = frozenset(("@eaDir", "$RECYCLE.BIN", "System Volume Information", "Icon\r"))
_SIGNATURE_BYTES = 16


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
