"""Where the series of a cached stream breaks: at its source's seams, and at each dropped row."""

import base64
import zlib

import numpy as np

from feedline._core.node import Node
from feedline._core.row_mapping import Kind
from feedline._core.structure import Index


def seams_of_rows(rows: Index, theirs: Index) -> Index:
    """For these rising rows of a source whose own seams are `theirs`."""
    stretch = np.searchsorted(theirs, rows, side="right")
    return np.flatnonzero((np.diff(rows) != 1) | (np.diff(stretch) != 0)) + 1


def stream_start(plan: Node) -> Node:
    """The step before the last ones of a stream that only change or drop its rows.

    The stream's chunks count the rows of that step, if it is indexed, a source or a cache.
    """
    while _keeps_order(plan) and not plan.indexed and not hasattr(plan, "keeper"):
        plan = plan.inputs[0]
    return plan


def _keeps_order(step: Node) -> bool:
    return len(step.inputs) == 1 and step.row_mapping.kind in (Kind.IDENTITY, Kind.SUBSET)


def seams_to_json(seams: Index) -> str:
    steps = np.diff(seams, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(steps.tobytes(), 1)).decode()


def seams_from_json(text: str) -> Index:
    return np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8"), dtype=np.int64)
