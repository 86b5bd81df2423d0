"""`read_files`: a row for each file, whatever it holds."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from feedline._core.origin import here, warn
from feedline._dataset import Dataset
from feedline._formats.class_folders import found_classes, given_classes, labels_of
from feedline._formats.file_rows import FileContents, FilePaths, RowPerFile
from feedline._storage.column_store import InMemory, Stored
from feedline._storage.file_names import is_set_aside, suffix_of
from feedline._storage.files import File, listed
from feedline._storage.listing import Listing, list_folder, reading
from feedline._storage.paths import Paths, place_of, resolve_paths
from feedline.errors import PlanError


def read_files(
    paths: Paths,
    *,
    labels: bool = False,
    class_names: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """`{"data": bytes, "path": str}` for each file of a folder, a pattern, a URL or a list.

    Files are read when they are needed. A folder gives those of its subfolders too, without
    hidden files and backups. Follow with a decoder, such as `decode_audio("data")`.

    `labels=True` adds `"label"`: each subfolder of the folder that the files share is a class, and
    labels count their names in sorted order. Give a second dataset the first one's
    `ds.class_names`, so that a missing class shifts no label.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.bin").write_bytes(b"abc")
    ...     fl.read_files(folder).peek()["data"]
    b'abc'
    """
    step = here(reader := "read_files")
    classes = given_classes(class_names, labels, reader)
    folder = os.fsdecode(paths) if isinstance(paths, (str, os.PathLike)) else ""
    listing = list_folder(folder, step, storage_options) if folder else None
    if listing is None:
        files = resolve_paths(paths, step, storage_options=storage_options, recursive=True)
        listing = _listing_of(files, labels, step)
        names, left_out = listing.files, list(files.left_out)
    else:
        names = _data_in(listing, step)
        left_out = sorted({*listing.files, *listing.litter}.difference(names))
    with reading(listing.shown, step, storage_options):
        rows = names
        if labels:
            rows = _in_class_folders(names, listing, step)
            left_out += [name for name in names if "/" not in name]
            kinds = set(map(suffix_of, rows))  # A README beside the classes needs no word.
            loose = [name for name in names if "/" not in name and suffix_of(name) in kinds]
            classes = classes or found_classes(listing, rows + loose, [], "file", step)
            if loose:
                warn(
                    f"{step} leaves out files in {listing.shown} that are in no class folder: "
                    f"{listed(loose)}.\n  If they are no data, pass a pattern that ends in '*/*'."
                )
        contents = FileContents(listing, rows)
    columns: dict[str, Stored] = {"data": contents}
    if classes is not None:
        columns["label"] = InMemory(labels_of(rows, classes, listing, step))
    columns["path"] = FilePaths(contents)
    remarks = (f"Left out: {listed(left_out)}.",) if left_out else ()
    return Dataset(RowPerFile(columns, reader, contents, classes, remarks))


def _data_in(listing: Listing, step: str) -> list[str]:
    if listing.special:
        raise PlanError(
            f"{step} found dead links or pipes in {listing.shown}: {listed(listing.special)}.\n"
            "  Fetch what they stand for, or pass a pattern that leaves them out."
        )
    names = sorted(name for name in listing.files if not is_set_aside(posixpath.basename(name)))
    if not names:
        held = sorted(listing.files + listing.litter or listing.folders)
        raise PlanError(
            f"{step} found no files in {listing.shown}, which holds "
            f"{f'only {listed(held)}' if held else 'nothing'}."
        )
    return names


def _in_class_folders(names: list[str], listing: Listing, step: str) -> list[str]:
    if rows := [name for name in names if "/" in name]:
        return rows
    raise PlanError(
        f"{step} found files in {listing.shown}, but none in a class folder.\n"
        "  Pass the folder that holds a folder for each class, or labels=False."
    )


def _listing_of(files: Sequence[File], labels: bool, step: str) -> Listing:
    """Of the folder that chosen files share, as if it held only them, in their order."""
    first, names = files[0], [file.name for file in files]
    if any(file.filesystem is not first.filesystem for file in files):
        raise PlanError(
            f"{step} got files from several stores, or from a store and a disk.\n"
            "  Read each store apart, and use concatenate."
        )
    root = place_of(first).removesuffix(first.name).removesuffix("/")
    if labels and not any("/" in name for name in names):  # One class, whose folder they share.
        root, _, folder = root.rpartition("/")
        names = [f"{folder}/{name}" for name in names]
    prefixes = {file.path.removesuffix(name) for file, name in zip(files, names, strict=True)}
    is_one_spelling = len(prefixes) == 1 and first.path.endswith(names[0])
    listing = Listing(prefixes.pop() if is_one_spelling else f"{root}/", root, first.filesystem)
    listing.files = names
    listing.folders = sorted({name.partition("/")[0] for name in names if "/" in name})
    for file, name in zip(files, names, strict=True) if first.filesystem else ():
        listing.infos[name] = {"size": file.size, "stamp": file.stamp, "location": file.location}
    return listing
