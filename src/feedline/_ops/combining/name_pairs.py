"""Zipped sources whose files belong together by name, as 17.png and 17_mask.png do."""

import posixpath
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from feedline._core.node import Node, files_of, sources_of
from feedline._core.positions import expand_runs
from feedline._core.row_mapping import Kind, RowMapping
from feedline._ops.combining.tracing import Traced, trace_rows
from feedline._ops.requirements import finite_length
from feedline._ops.subset import Subset
from feedline.errors import PlanError


class PairedByName(Subset):
    """All of its input, in the order that makes it match another."""

    name = "pair_by_name"
    row_mapping = RowMapping(Kind.SUBSET, keeps="matching")


def refuse_mispaired(parts: Sequence[Node], step: str) -> None:
    """Where most names have a partner, but position pairs some with another file."""
    sides = [side for side in map(_side, _with_files(parts)) if side is not None]
    for other in sides[1:]:
        one, count = sides[0], min(len(sides[0].rows), len(other.rows))
        if not np.array_equal(one.rows[:count], other.rows[:count]):
            continue  # The user has paired them in a way of their own.
        (ours, our_keys), (theirs, their_keys) = _names(one), _names(other)
        if 2 * len(set(our_keys) & set(their_keys)) <= min(len(ours), len(theirs)):
            continue
        for at, (our_key, their_key) in enumerate(zip(our_keys, their_keys, strict=False)):
            if our_key != their_key:
                raise PlanError(
                    f"{step} would pair {ours[at]} with {theirs[at]}, but by their names they "
                    'belong to other files.\n  Pass pair_by="name" to pair the files by name, or '
                    'pair_by="position" to keep this pairing.'
                )


def paired_by_name(parts: Sequence[Node], step: str) -> list[Node]:
    """The parts, with their files in the order of the first part's."""
    ours, our_keys = _names(_whole_side(parts[0], step))
    paired = [parts[0]]
    for part in parts[1:]:
        side = _whole_side(part, step)
        theirs, their_keys = _names(side)
        numbers = {key: number for number, key in enumerate(their_keys)}
        for paths, keys, others in ((ours, our_keys, numbers), (theirs, their_keys, set(our_keys))):
            unmatched = set(others)
            for path, key in zip(paths, keys, strict=True):
                if key not in unmatched:
                    raise PlanError(
                        f"{step} finds no partner for {path} by its name.\n"
                        '  Add it, or pass pair_by="position".'
                    )
                unmatched.remove(key)
        files = files_of(side.source)
        assert files is not None
        offsets, order = files.offsets, [numbers[key] for key in our_keys]
        paired.append(PairedByName(part, expand_runs(offsets[order], np.diff(offsets)[order])))
    return paired


def _with_files(parts: Sequence[Node]) -> list[Node]:
    """Those with one source of several files that are sorted by name, if there are two or more."""
    found = []
    for part in parts:
        source, *others = sources_of(part)
        files = None if others else source.file_rows
        if files is not None and len(files.offsets) > 2:
            found.append(part)
    return found if len(found) > 1 else []


def _side(part: Node) -> Traced | None:
    """Its rows, before any batching, if they can be traced to its files."""
    while part.batch_depth and part.inputs:
        part = part.inputs[0]
    if not (part.indexed and isinstance(part.length, int) and part.length):
        return _side(part.inputs[0]) if len(part.inputs) == 1 else None
    traced = next(trace_rows(part, part.length))
    return traced if files_of(traced.source) is not None else None


def _whole_side(part: Node, step: str) -> Traced:
    side, *others = trace_rows(part, finite_length(part, step))
    is_whole = side.source.length == len(side.rows) and np.array_equal(side.rows, side.places)
    if others or files_of(side.source) is None or not is_whole:
        raise PlanError(
            f"{step} can pair by name only all the rows of readers of files, unlike those of "
            f"{part.label}.\n  Zip first, and then split, shuffle and batch."
        )
    return side


def _names(side: Traced) -> tuple[Sequence[str], list[str]]:
    """The files' paths, and their keys."""
    files = files_of(side.source)
    assert files is not None
    return (paths := files.paths()), name_keys(paths)


def name_keys(paths: Sequence[str]) -> list[str]:
    """The paths without the start and the end that all of their names share."""
    folders, names = zip(*map(posixpath.split, paths), strict=True)
    stems = [posixpath.splitext(name)[0] for name in names]
    root, start = _shared_start(list(folders)), _shared_start(stems)
    end = _shared_start([stem[start:][::-1] for stem in stems])
    keys = (stem[start : len(stem) - end].lstrip("0") for stem in stems)
    return [f"{folder[root:]}/{key}" for folder, key in zip(folders, keys, strict=True)]


def _shared_start(texts: list[str]) -> int:
    """It stops before a number that goes on differently."""
    pairs = zip(min(texts), max(texts), strict=False)
    shared = "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return len(shared.rstrip("0123456789"))
