"""What the names of a source's files say about their order."""

import posixpath
import re
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from feedline._core.node import Node, files_of
from feedline._core.structure import Index

_NUMBER = re.compile(r"([0-9]+)")
_YEAR = re.compile(r"(19|20)[0-9][0-9]")
_LETTERED = re.compile(r"(?:.*[^a-zA-Z])?x?[a-zA-Z]{1,2}")


class Step(Enum):
    """How a file's name relates to that of the file before it."""

    RISES = auto()
    FALLS = auto()
    UNRELATED = auto()


def step_between(path: str, following: str) -> Step:
    """It goes by the first folder or file name in which the two differ."""
    pairs = zip(path.split("/"), following.split("/"), strict=False)
    one, other = next(((a, b) for a, b in pairs if a != b), ("", ""))
    ours, theirs = _NUMBER.split(one), _NUMBER.split(other)
    at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
    if at % 2 == 0:
        stems = [posixpath.splitext(name)[0] for name in (one, other)]
        is_lettered = len(one) == len(other) and stems[0][:-2] == stems[1][:-2]
        return Step.RISES if is_lettered and _LETTERED.fullmatch(stems[0]) else Step.UNRELATED
    # Digits within a hash count nothing, and those before one do: part-00001-8f3a.parquet.
    after = ours[at + 1][:1]
    if ours[::2] != theirs[::2] and (after.isalpha() or after != theirs[at + 1][:1]):
        return Step.UNRELATED
    # In 02-2024 and 12-2023, the year decides.
    later = zip(ours[at + 2 :: 2], theirs[at + 2 :: 2], strict=False)
    if len(ours[at]) <= 2 and any(_YEAR.fullmatch(a) and a != b for a, b in later):
        return Step.UNRELATED
    return Step.RISES if int(ours[at]) <= int(theirs[at]) else Step.FALLS


def misordered(source: Node) -> tuple[str, str] | None:
    """Two files that sorting by name has put against their numbers, as part10 before part2."""
    files = files_of(source)
    pairs = () if files is None or files.is_listed else pairwise(files.paths())
    return next((pair for pair in pairs if step_between(*pair) is Step.FALLS), None)


def renumbered(source: Node, rows: Index) -> Index:
    """The numbers that these rows would have if the files were in the order of their numbers."""
    files = files_of(source)
    if files is None or files.is_listed:
        return rows
    keys = [
        [int(token) if at % 2 else token for at, token in enumerate(_NUMBER.split(path))]
        for path in files.paths()
    ]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    sizes, starts = np.diff(files.offsets)[order], np.empty_like(order)
    starts[order] = np.cumsum(sizes) - sizes
    shifts: Index = starts - files.offsets[:-1]
    return rows + shifts[files.file_of(rows)]
