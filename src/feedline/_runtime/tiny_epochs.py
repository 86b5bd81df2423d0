"""Reads many epochs of tiny data at once, since one read costs more than all the rows of one.

The user may change an array between epochs. So an epoch that was read ahead is given only if a
snapshot of the sources is still the same, byte for byte.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from feedline._core.node import Node, Source, sources_of, walk
from feedline._core.positions import Positions
from feedline._runtime.read_ahead import TINY_SECONDS, is_tiny
from feedline._runtime.run import Iteration, Progress, Skips, blocks_left

_MOST_BYTES, _MOST_GROWTH = 1 << 20, 4


@dataclass(slots=True)
class _Ahead:
    """The `elements` of the epochs from `epoch` up to `stop`, and what they were read from."""

    plan: Node
    sources: list[Source]
    snapshots: list[object]
    epoch: int
    stop: int
    length: int
    elements: Iterator[Any]
    next_count: int
    """How many epochs to read once all of these have been used."""


class TinyEpochs:
    """The epochs that have been read ahead for one dataset."""

    def __init__(self) -> None:
        self._ahead: _Ahead | None = None

    def __reduce__(self) -> Any:
        return TinyEpochs, ()

    def blocks_left(self, plan: Node, progress: Progress) -> Generator[Iterable[Any], None, None]:
        """As the function of that name, but a block may be a plain list."""
        if not progress.position and (elements := self._elements(plan, progress.epoch)):
            yield elements
        else:
            yield from blocks_left(plan, progress)

    def _elements(self, plan: Node, epoch: int) -> list[Any] | None:
        # Taken out while in use, so that neither Ctrl-C nor another thread finds it out of step.
        ahead, self._ahead = self._ahead, None
        # The count grows only while every epoch is used, so a wrong guess wastes little.
        if (
            ahead is None
            or ahead.plan is not plan
            or ahead.epoch != epoch
            or ahead.snapshots != [source.snapshot() for source in ahead.sources]
        ):
            ahead = _read(plan, epoch, 1) if is_tiny(plan) else None
        elif epoch == ahead.stop:
            ahead = _read(plan, epoch, ahead.next_count)
        if ahead is None:
            return None
        elements = list(islice(ahead.elements, ahead.length))
        ahead.epoch += 1
        self._ahead = ahead
        return elements


def _read(plan: Node, epoch: int, count: int) -> _Ahead | None:
    """None if an ordinary read is needed: to call a function, to count skips, or to raise."""
    began, length, sources, skips = perf_counter(), plan.length, sources_of(plan), Skips()
    if not isinstance(length, int) or any(node.calls_user_code for node in walk(plan)):
        return None
    if None in (snapshots := [source.snapshot() for source in sources]):
        return None
    try:
        index = np.tile(np.arange(length, dtype=np.int64), count)
        epochs = np.repeat(np.array(range(epoch, epoch + count), np.uint64), length)
        with closing(Iteration(skips)) as run:
            block = plan.read(Positions(index, epochs), run)
            block = block if block.is_computed else block.computed()
    except Exception:
        return None
    if skips.counts:
        return None
    by_size, by_time = _MOST_BYTES / max(block.nbytes(), 1), TINY_SECONDS / (perf_counter() - began)
    next_count = max(1, int(count * min(_MOST_GROWTH, by_size, by_time)))
    return _Ahead(plan, sources, snapshots, epoch, epoch + count, length, iter(block), next_count)
