"""Which examples of a window share a pack. This is a stored format: see docs/formats.md."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from feedline._core.positions import offsets_of
from feedline._core.structure import Index


class Segments(NamedTuple):
    """Runs of a window's tokens, pack by pack."""

    starts: Index
    sizes: Index
    packs: Index


def whole_examples(sizes: Index, length: int) -> Segments:
    """Longest first, each into the fullest pack that has room."""
    order = np.argsort(-sizes, kind="stable")
    rooms: list[tuple[int, int]] = []
    chosen, opened = [], 0
    for size in sizes[order].tolist():
        at = bisect_left(rooms, (size, 0))
        if at < len(rooms):
            room, pack = rooms.pop(at)
        else:
            room, pack, opened = length, opened, opened + 1
        chosen.append(pack)
        if room > size:
            insort(rooms, (room - size, pack))
    packs = np.empty(len(sizes), np.int64)
    packs[order] = chosen
    # In the order of their first examples, or every window would run from long ones to short.
    firsts = np.unique(packs, return_index=True)[1]
    packs = np.argsort(np.argsort(firsts))[packs]
    order = np.argsort(packs, kind="stable")
    return Segments(offsets_of(sizes)[order], sizes[order], packs[order])


def cut_examples(sizes: Index, length: int) -> Segments:
    """In order, and cut wherever a pack ends."""
    offsets = offsets_of(sizes)
    bounds = np.union1d(offsets, np.arange(0, offsets[-1], length))
    return Segments(bounds[:-1], np.diff(bounds), bounds[:-1] // length)
