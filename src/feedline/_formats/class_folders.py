"""Labels from folders: which subfolders are the classes, and which class each file is in."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from feedline._core.arguments import flag
from feedline._core.origin import here, warn
from feedline._storage.files import listed
from feedline._storage.listing import Listing, walk
from feedline.errors import PlanError

_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation|ate)?)?|dev|eval(uation)?|hold_?out)"
    r"(?:[-_ ]?set)?(?![a-z])"
)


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
            f"{step} needs class_names to be a list of folder names, in the order of their "
            f"labels, not {repr(given)[:80]}."
        )
    if len(set(map(composed, names))) < len(names):
        raise PlanError(f"{step} got class_names with a name twice: {listed(names, 20)}.")
    return tuple(map(str, names))


def labels_of(names: list[str], classes: tuple[str, ...], listing: Listing, step: str) -> Any:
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


def composed(name: str) -> str:
    """macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def found_classes(
    listing: Listing, rows: list[str], others: list[str], noun: str, step: str
) -> tuple[str, ...]:
    """The folders directly in it. Raises where they may not be the classes that are meant.

    `rows` are the files that would be rows, each a `noun`, and `others` the rest.
    """
    classes = tuple(sorted(_top_folders(listing), key=composed))
    sizes = Counter(name.partition("/")[0] for name in rows if "/" in name)
    _check_level(listing, rows, sizes, noun, step)
    loose = [name for name in rows if "/" not in name]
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


def _top_folders(listing: Listing) -> list[str]:
    return [name for name in listing.folders if "/" not in name]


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
    rests, found = {"", (_split_of(own) or ("", ""))[1]}, list[tuple[str, list[str]]]()
    if "://" in parent:  # No guess over HTTP.
        return []
    with suppress(Exception):  # A store may refuse to list the parent, with any kind of error.
        beside = walk(parent, parent, listing.filesystem, deep=False).folders if parent else []
        for name in sorted(beside):
            if name != own and (split := _split_of(name)) and split[1] in rests:
                other = walk(name, f"{parent}/{name}", listing.filesystem, deep=False)
                found.append((name, sorted(map(composed, _top_folders(other)))))
    return found
