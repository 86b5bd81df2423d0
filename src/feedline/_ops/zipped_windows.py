"""Windows that are zipped to other rows of their own series, such as targets from `skip`."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from feedline._core.footprint import Cover, Footprint
from feedline._core.node import Node
from feedline._core.remap import Pick
from feedline._core.rowwise import RowByRow
from feedline._core.structure import Index
from feedline._ops.subset import Subset
from feedline._ops.windows import Windows

Reach = Callable[[Index, Index], tuple[Index, Index]]
"""From the first and last of some elements, the first and last row of a series that they hold."""

_SAMPLED = 4096


def joint_footprints(zipped: Node, count: int) -> Iterator[Footprint]:
    """One for each series of which several inputs of `zipped` hold the same rows."""
    by_series: dict[Node, list[Reach]] = {}
    for series, reach in _reaches(zipped, type(zipped), lambda first, last: (first, last)):
        by_series.setdefault(series, []).append(reach)
    for reaches in by_series.values():
        if len(reaches) > 1 and (meeting := _meeting(reaches, count)):
            cover = partial(_cover, meeting)
            first, last, _ = cover(np.arange(min(count, _SAMPLED), dtype=np.int64))
            yield Footprint(zipped.label, cover, bool((last[:-1] >= first[1:]).any()), False)


def _reaches(node: Node, zip_type: type[Node], reach: Reach) -> Iterator[tuple[Node, Reach]]:
    """Follows the steps that keep the order, back to the series that they start from."""
    if isinstance(node, Windows) or (isinstance(node, Pick) and not _reorders(node)):
        yield from _reaches(node.input, zip_type, partial(_through, node, reach))
    elif isinstance(node, (RowByRow, zip_type)) or node.row_mapping.passes_through:
        for source in node.inputs:
            yield from _reaches(source, zip_type, reach)
    else:
        yield node, reach


def _reorders(node: Pick) -> bool:
    return isinstance(node, Subset) and not node.keeps_order


def _through(node: Windows | Pick, reach: Reach, first: Index, last: Index) -> tuple[Index, Index]:
    first, last = reach(first, last)
    if isinstance(node, Pick):
        return node.rows(first), node.rows(last)
    return node.layout.starts(first), node.layout.starts(last) + node.shape.span - 1


def _meeting(reaches: list[Reach], count: int) -> list[Reach]:
    """Those that come upon another's rows, unlike two halves of a series."""
    ends = np.array([0], np.int64), np.array([count - 1], np.int64)
    low, high = np.array([reach(*ends) for reach in reaches])[:, :, 0].T
    met = ((low[:, None] <= high) & (high[:, None] >= low)).sum(axis=1)
    return [reach for reach, others in zip(reaches, met - 1, strict=True) if others]


def _cover(reaches: list[Reach], index: Index) -> Cover:
    firsts, lasts = zip(*(reach(index, index) for reach in reaches), strict=True)
    return Cover(np.min(firsts, axis=0), np.max(lasts, axis=0), np.zeros_like(index))
