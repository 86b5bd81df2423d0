"""`read_files`, and the rules for class folders, which `read_image_folder` shares."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._core.arguments import flag
from feedline._core.origin import here, warn
from feedline._core.structure import Index
from feedline._dataset import Dataset
from feedline._formats.file_rows import FileContents, FilePaths, RowPerFile
from feedline._storage.column_store import InMemory, Stored
from feedline._storage.file_names import composed, is_set_aside, suffix_of
from feedline._storage.files import File, listed
from feedline._storage.listing import Listing, list_folder, reading, walk
from feedline._storage.paths import Paths, place_of, resolve_paths
from feedline.errors import PlanError

_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation|ate)?)?|dev|eval(uation)?|hold_?out)"
    r"(?:[-_ ]?set)?(?![a-z])"
)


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
        names = sorted(name for name in listing.files if not is_set_aside(posixpath.basename(name)))
        cure = "a pattern that leaves them out"
        require_files(listing, names, listing.special, "file", step, cure)
        left_out = sorted({*listing.files, *listing.litter}.difference(names))
    if labels:
        left_out += [name for name in names if "/" not in name]
        # A README beside the classes needs no word.
        kinds = {suffix_of(name) for name in names if "/" in name}
        names = [name for name in names if suffix_of(name) in kinds]
        names, classes = in_class_folders(listing, names, [], classes, "file", step)
    with reading(listing.shown, step, storage_options):
        contents = FileContents(listing, names)
    columns: dict[str, Stored] = {"data": contents}
    if classes is not None:
        columns["label"] = InMemory(labels_of(names, classes, listing, step))
    columns["path"] = FilePaths(contents)
    remarks = (f"Left out: {listed(left_out)}.",) if left_out else ()
    return Dataset(RowPerFile(columns, reader, contents, classes, remarks))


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


def given_classes(given: Any, labels: Any, reader: str) -> tuple[str, ...] | None:
    """A reader's `class_names=`, checked together with its `labels=`."""
    step = here(reader)
    if not flag(labels, "labels", reader) and given is not None:
        raise PlanError(f"{step} has no use for class_names with labels=False.")
    if given is None:
        return None
    ordered = isinstance(given, Iterable) and not isinstance(given, (str, set, frozenset, Mapping))
    names = tuple(given) if ordered else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise PlanError(
            f"{step} needs class_names to be a list of names, in the order of their "
            f"labels, not {repr(given)[:80]}."
        )
    if len(set(map(composed, names))) < len(names):
        raise PlanError(f"{step} got class_names with a name twice: {listed(names, 20)}.")
    return tuple(map(str, names))


def require_files(
    listing: Listing, names: list[str], broken: list[str], noun: str, step: str, cure: str
) -> None:
    """Raises if there are no `names`, or if `broken` ones may stand for some."""
    if broken:
        raise PlanError(
            f"{step} found dead links or pipes in {listing.shown}: {listed(broken)}.\n"
            f"  Fetch what they stand for, or pass {cure}."
        )
    if not names:
        held = sorted(listing.files + listing.litter or listing.folders)
        raise PlanError(
            f"{step} found no {noun}s in {listing.shown}, which holds "
            f"{f'only {listed(held)}' if held else 'nothing'}."
        )


def in_class_folders(
    listing: Listing,
    names: list[str],
    others: list[str],
    classes: tuple[str, ...] | None,
    noun: str,
    step: str,
) -> tuple[list[str], tuple[str, ...]]:
    """The `names` that get a label, and the classes: those given, or the folders directly in it.

    `names` are the files that would be rows, each a `noun`, and `others` the rest.
    """
    rows, loose = [n for n in names if "/" in n], [n for n in names if "/" not in n]
    if not rows:
        raise PlanError(
            f"{step} found {noun}s in {listing.shown}, but none in a class folder.\n"
            "  Pass the folder that holds a folder for each class, or labels=False."
        )
    classes = classes or _found_classes(listing, rows, loose, others, noun, step)
    if loose:
        cure = "name them in exclude=" if noun == "image" else "pass a pattern that ends in '*/*'"
        warn(
            f"{step} leaves out {noun}s in {listing.shown} that are in no class folder: "
            f"{listed(loose)}.\n  If they are no data, {cure}."
        )
    return rows, classes


def labels_of(names: list[str], classes: tuple[str, ...], listing: Listing, step: str) -> Index:
    return label_numbers([name.partition("/")[0] for name in names], classes, listing.shown, step)


def label_numbers(found: list[str], classes: tuple[str, ...], place: str, step: str) -> Index:
    known = {composed(name): label for label, name in enumerate(classes)}
    label_of = {name: known.get(composed(name)) for name in set(found)}
    if unknown := sorted(name for name, label in label_of.items() if label is None):
        raise PlanError(
            f"{step} found classes in {place} that class_names lacks: {listed(unknown)}. "
            f"It has {listed(classes, 10)}.\n"
            "  Add them at the end of class_names, which shifts no label."
        )
    return np.fromiter(map(label_of.__getitem__, found), np.int64, len(found))


def _found_classes(
    listing: Listing, rows: list[str], loose: list[str], others: list[str], noun: str, step: str
) -> tuple[str, ...]:
    """Raises where the folders may not be the classes that are meant."""
    classes = _top_folders(listing)
    sizes = Counter(name.partition("/")[0] for name in rows)
    _check_level(listing, rows, sizes, noun, step)
    if len(loose) >= max(2, min(sizes.values())):
        raise PlanError(
            f"{step} found {len(loose):,} {noun}s in {listing.shown} that are in no class folder, "
            f"enough for a class: {listed(loose)}.\n  Move them into one, or pass labels=False to "
            f"read every {noun}. To leave them out, pass {_naming(classes)}."
        )
    holding = {name.partition("/")[0] for name in others}
    if strays := [name for name in classes if name in holding and name not in sizes]:
        raise PlanError(
            f"{step} cannot tell whether {listed(strays)} in {listing.shown} is a class: it holds "
            f"files, but no {noun}s.\n  Pass {_naming(c for c in classes if c not in strays)}, or "
            "all the folders' names if it is one."
        )
    if empty := [name for name in classes if name not in sizes]:
        warn(
            f"{step} counts folders without {noun}s as classes: {listed(empty)}.\n"
            "  Pass class_names to say which classes there are."
        )
    _check_siblings(listing, classes, step)
    return classes


def _top_folders(listing: Listing) -> tuple[str, ...]:
    return tuple(sorted((name for name in listing.folders if "/" not in name), key=composed))


def _naming(classes: Iterable[str]) -> str:
    names = list(classes)
    return f"class_names={names!r}" if len(names) <= 20 else "class_names= with their names"


def _split_of(name: str) -> tuple[str, str] | None:
    """For "seg_train" or "val2017": the split's word, and the rest of the name."""
    match = _SPLIT.search(lower := name.lower())
    return match and (match[1], lower[: match.start()] + lower[match.end() :])


def _check_level(
    listing: Listing, rows: list[str], filled: Collection[str], noun: str, step: str
) -> None:
    splits = {name: split[1] for name in filled if (split := _split_of(name))}
    rests = Counter(splits.values())
    if parts := [name for name, rest in splits.items() if rests[rest] > 1]:
        problem = "they look like the splits of a data set"
    elif len(filled) == 1 and len({n.split("/")[1] for n in rows if n.count("/") > 1}) > 1:
        parts, problem = list(filled), f"every {noun} would get one label, whatever its subfolder"
    else:
        return
    inner = posixpath.join(listing.shown, max(parts, key=lambda name: "train" in name.lower()))
    raise PlanError(
        f"{step} would take {listed(parts)} in {listing.shown} for classes, but {problem}.\n"
        f"  Read the folder that holds the classes, such as {inner!r}. Or pass labels=False, or "
        f"{_naming(_top_folders(listing))}."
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
    rests, found = {"", (_split_of(own) or ("", ""))[1]}, list[tuple[str, list[str]]]()
    if "://" in parent:  # No guess over HTTP.
        return []
    with suppress(Exception):  # A store may refuse to list the parent, with any kind of error.
        beside = walk(parent, parent, listing.filesystem, deep=False).folders if parent else []
        for name in sorted(beside):
            if name != own and (split := _split_of(name)) and split[1] in rests:
                other = walk(name, f"{parent}/{name}", listing.filesystem, deep=False)
                found.append((name, list(map(composed, _top_folders(other)))))
    return found
