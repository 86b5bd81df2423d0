"""What a cache on disk was made from: sources, steps, and functions with all that they use."""

import sys

import numpy as np

from feedline._core.node import Node, walk
from feedline._core.opened_files import stamp_of
from feedline._core.positions import Positions
from feedline._core.structure import fields
from feedline._ops.caching.dependencies import NATIVE_READERS, named_files
from feedline._ops.caching.hashing import Hasher
from feedline._runtime.read_ahead import read_blocks
from feedline._runtime.run import Iteration
from feedline.errors import PlanError


def fingerprint(
    plan: Node, step: str, version: str | None, *, thorough: bool
) -> tuple[str, list[str]]:
    """A digest, and if `thorough`, the files that the functions name.

    Raises `PlanError` if a change could go unnoticed, unless `version` vouches for the rest.
    """
    hasher = Hasher(thorough=thorough)
    hasher.add((version, plan))
    sources = [node for node in dict.fromkeys(walk(plan)) if not node.inputs]
    stamps = [stamp for node in sources for stamp in _stamps_of_listed_files(node, thorough)]
    hasher.add(np.array(stamps, np.int64))
    result = hasher.hexdigest()
    if not stamps and (reader := _reader_in_function(hasher)):
        hasher.unknown.append(f"a function calls {reader}, on files that no source lists")
    if hasher.unknown and version is None:
        raise PlanError(
            f"{step} could not tell when its cache is out of date: {hasher.unknown[0]}.\n"
            "  Pass version='1', and change it whenever that changes. All else is still checked."
        )
    is_unseen = bool(hasher.words & NATIVE_READERS)
    return result, named_files(hasher.texts(), with_folders=is_unseen) if thorough else []


def _reader_in_function(hasher: Hasher) -> str | None:
    readers = (name for name in sys.modules["feedline"].__all__ if name.startswith("read_"))
    return next((name for name in readers if hasher.uses_feedline and name in hasher.words), None)


def _stamps_of_listed_files(source: Node, thorough: bool) -> list[tuple[int, int, int]]:
    """If the source's first row holds the path of a file, a later function reads those files."""
    plain = not source.calls_user_code or type(getattr(source, "items", None)) in (list, tuple)
    if not (source.indexed and plain and isinstance(source.length, int) and source.length):
        return []
    run = Iteration(only_looks=True)
    (first,) = source.read(Positions.of([0]), run)
    stamps = {path: stamp for path, leaf in fields(first) if (stamp := stamp_of(leaf))}
    if not (stamps and thorough):
        return list(stamps.values())
    if isinstance(first, dict):
        source = source.narrowed(frozenset(path[0] for path in stamps)) or source
    return [
        stamp_of(leaf) or (-1, -1, -1)
        for block in read_blocks(source, run, 0, 0)
        for row in block
        for path, leaf in fields(row)
        if path in stamps
    ]
