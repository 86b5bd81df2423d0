"""Tells a path's format by its content, and chooses the reader and the arguments for it."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.lib.format import MAGIC_PREFIX

from feedline._dataset import Dataset
from feedline._formats import media_files
from feedline._formats.array_files import is_idx, read_idx, read_numpy
from feedline._formats.coco import read_coco
from feedline._formats.files import read_files
from feedline._formats.image_folder import read_image_folder
from feedline._formats.tables import read_jsonl, read_parquet
from feedline._formats.tar_samples import is_tar
from feedline._formats.text_tables.csv import read_csv, read_matrix
from feedline._formats.tfrecord.read import read_tfrecord
from feedline._formats.tfrecord.scan import is_tfrecord
from feedline._formats.webdataset import read_webdataset
from feedline._ops.images.headers import format_of
from feedline._storage.compression import HEAD_BYTES, UntilDamage, compression_in, open_unpacked
from feedline._storage.file_names import Kind, has_suffix, suffix_of
from feedline._storage.files import File, Files
from feedline._storage.listing import find_folder
from feedline._storage.paths import resolve_paths
from feedline.errors import DataError, PlanError, redacted

READERS: dict[str, Callable[..., Dataset]] = {
    "audio": read_files,
    "coco": read_coco,
    "csv": read_csv,
    "idx": read_idx,
    "images": read_image_folder,
    "jsonl": read_jsonl,
    "matrix": read_matrix,
    "npy": read_numpy,
    "npz": read_numpy,
    "parquet": read_parquet,
    "tfrecord": read_tfrecord,
    "video": read_files,
    "webdataset": read_webdataset,
}
KINDS: dict[str, Kind] = {
    "csv": "csv",
    "idx": "idx",
    "jsonl": "jsonl",
    "matrix": "csv",
    "npy": "numpy",
    "npz": "numpy",
    "parquet": "parquet",
    "tfrecord": "tfrecord",
    "webdataset": "tar",
}
"""The other formats have a file for each row."""

_FILES_TRIED = 8
_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")


@dataclass(frozen=True)
class ReaderChoice:
    """The reader that a path needs, with the arguments to call it with."""

    path: str | list[str]
    files: Files
    format: str
    reader: Callable[..., Dataset]
    compression: str | None
    options: dict[str, Any]

    def read(self, **more: Any) -> Dataset:
        return self.reader(self.path, **{**self.options, **more})

    def given(self, **more: Any) -> ReaderChoice:
        return replace(self, options={**self.options, **more})

    def listed(self, files: Sequence[File]) -> ReaderChoice:
        """Of just these files, whatever else their folder holds."""
        return replace(self, path=[file.url or file.path for file in files], files=Files(files))

    def python(self) -> str:
        arguments = [redacted(json.dumps(self.path, ensure_ascii=False))]
        for name, value in self.options.items():
            # Storage options may hold a password.
            arguments.append(f"{name}={'...' if name == 'storage_options' else repr(value)}")
        return f"fl.{self.reader.__name__}({', '.join(arguments)})"


def source_at(paths: list[str], chosen_format: str | None, options: dict[str, Any]) -> ReaderChoice:
    storage = options.get("storage_options")
    resolve = partial(resolve_paths, paths, "feedline", storage_options=storage, recursive=True)
    files = resolve()
    # A folder's notes and listings are smaller than its data.
    tried = sorted(files, key=lambda file: -file.size)[:_FILES_TRIED]
    # A COCO file stands for the images beside it.
    listings = [file for file in files if file.name.endswith(".json")][:_FILES_TRIED]
    coco = next((file for file in listings if _by_content(file)[0] == "coco"), None)
    tried = tried if coco is None else [coco]
    guesses = (_by_content(file) for file in tried)
    found, compression = next((guess for guess in guesses if guess[0]), (None, None))
    named = _by_name(tried[0].name)
    if found is None and named is None and not files.size:
        named = "tfrecord"  # The only format in which no bytes are a whole file.
    if (name := chosen_format or found or named) is None:
        raise DataError(
            f"{tried[0].path} is in no format that Feedline knows, or its start is damaged: it "
            f"starts with {tried[0].head(12)!r}.\n  If you know its format, pass --format."
        )
    reader = READERS[name]
    if name == "images" and (len(paths) > 1 or find_folder(paths[0], "feedline", storage) is None):
        reader = read_files
    known = list(inspect.signature(reader).parameters)[1:]
    if unknown := [option for option in options if option not in known]:
        raise PlanError(
            f"{reader.__name__} has no argument {unknown[0]!r}. It takes {', '.join(known)}."
        )
    searched = paths
    if name in KINDS:
        files = resolve(kind=KINDS[name], joins_splits=True)
    elif name == "coco":
        paths = paths if len(files) == 1 else [tried[0].url or tried[0].path]
        options = {"root": options.get("root") or media_files.coco_root(tried[0]), **options}
    elif reader is read_files:
        paths = media_files.without_side_files(paths, files, name)
    elif not any("/" in file.name for file in files):  # There are no class folders.
        options = {"labels": False, **options}
    if paths != searched:
        files = resolve_paths(paths, "feedline", storage_options=storage, recursive=True)
    path = paths[0] if len(paths) == 1 else paths
    source = ReaderChoice(path, files, name, reader, compression, options)
    if name == "tfrecord" and "parse" not in options and not _holds_examples(source):
        return source.given(parse=False)
    if reader is read_files and "labels" not in options:
        with suppress(PlanError):  # The subfolders are no classes, or there are none.
            if len(source.read(labels=True).class_names) > 1:
                return source.given(labels=True)
    return source


def _by_name(name: str) -> str | None:
    """For a file that is empty, or damaged at its very start."""
    if suffix_of(name) == ".npz":
        return "npz"
    named = (key for key, kind in KINDS.items() if has_suffix(name, kind))
    return next(named, None) or media_files.named_media_format(name)


def _by_content(file: File) -> tuple[str | None, str | None]:
    """The format and the compression."""
    if is_tfrecord(stored := file.head(HEAD_BYTES)):
        return "tfrecord", None
    if (compression := compression_in(stored)) == "zip" and b".npy" in stored[30:300]:
        return "npz", None
    with open_unpacked(file, compression=compression) as stream:
        source = UntilDamage(stream)
        head = source.read(HEAD_BYTES)
    if source.failure and not head and compression == "zip":
        raise source.failure
    return _format_of(head), compression


def _format_of(head: bytes) -> str | None:
    if is_tfrecord(head):
        return "tfrecord"
    if head.startswith(MAGIC_PREFIX):
        return "npy"
    if is_tar(head) or head[257:263] in (b"ustar\0", b"ustar "):
        return "webdataset"
    if is_idx(head):
        return "idx"
    if format_of(head) not in (None, "PPM"):  # A table may start with "P1 ".
        return "images"
    if media := media_files.media_format(head):
        return media
    if head.startswith(b"PAR1") and head[4:5] not in b"\t ,;_0123456789\r\n":
        return "parquet"
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    is_wide = head.startswith(_BYTE_ORDER_MARKS) or head[:32].count(0) == len(head[:32]) // 2
    if not text or (not is_wide and re.search(rb"[\0-\x06\x0e-\x19]", head[:256])):
        return None
    return "jsonl" if re.match(rb'\{\s*["}]|\[\s*[{[]', text) else "csv"


def _holds_examples(source: ReaderChoice) -> bool:
    """False if the reader itself advises to take the records as they are."""
    try:
        source.listed(source.files).read(streaming=True, on_error="skip")
    except DataError as error:
        return "parse=False" not in str(error)
    return True
