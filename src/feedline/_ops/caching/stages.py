"""A cache over a stream. Its state is a position, whether it is filling or whole.

It stores where the stream's series breaks: at its source's seams, and at each dropped row.
"""

import base64
import zlib
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Items
from feedline._core.node import Node
from feedline._core.passes import optimised
from feedline._core.row_mapping import Kind
from feedline._core.stage import Chunk, Run, Stage, State
from feedline._core.structure import Index
from feedline._ops.caching.contents import CacheBuilder, Content
from feedline._ops.caching.rows import next_count
from feedline._ops.streams import InnerRun, stream_is_shorter
from feedline._runtime.read_ahead import BLOCK_BYTES
from feedline._runtime.run import checked_position
from feedline.errors import DataError, FeedlineError, printable


def seams_of_rows(rows: Index, theirs: Index) -> Index:
    """For these rising rows of a source whose own seams are `theirs`."""
    stretch = np.searchsorted(theirs, rows, side="right")
    return np.flatnonzero((np.diff(rows) != 1) | (np.diff(stretch) != 0)) + 1


def stream_start(plan: Node) -> Node:
    """The step before the last ones of a stream that only change or drop its rows.

    The stream's chunks count the rows of that step, if it is indexed, a source or a cache.
    """
    while _keeps_order(plan) and not plan.indexed and not hasattr(plan, "manager"):
        plan = plan.inputs[0]
    return plan


def _keeps_order(step: Node) -> bool:
    return len(step.inputs) == 1 and step.row_mapping.kind in (Kind.IDENTITY, Kind.SUBSET)


def seams_to_json(seams: Index) -> str:
    steps = np.diff(seams, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(steps.tobytes(), 1)).decode()


def seams_from_json(text: str) -> Index:
    return np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8"), dtype=np.int64)


class CacheStage(Stage):
    """Streams a cache. It looks at it at the first read, so that loading touches no disk."""

    def __init__(
        self, node: Node, content: Callable[[Run], Content], run: Run, epoch: int, state: State
    ) -> None:
        self.node, self.content, self.run, self.epoch = node, content, run, epoch
        self.position = checked_position(0 if state is None else state, node)
        self.source: StreamWriter | _StreamReader | None = None

    def read(self, count: int) -> Chunk | None:
        if self.source is None:
            content = self.content(self.run)
            kind = StreamWriter if content.whole is None else _StreamReader
            self.source = kind(self.node, content, self.run)
            if not self.source.go_to(self.position):
                raise stream_is_shorter()
        if (block := self.source.read(count)) is None:
            return None
        start, self.position = self.position, self.position + len(block)
        return Chunk(block, self.run.origins(self.node, self.epoch, start, self.position))

    def state(self) -> State:
        return self.position

    def close(self) -> None:
        if self.source is not None:
            self.source.close()


class _InputRun(InnerRun):
    """The run of a cache's input. It notes why the first row was skipped."""

    first_error: tuple[Node, Exception] | None = None

    def skipped(self, node: Node, error: Exception, count: int = 1) -> None:
        self.first_error = self.first_error or (node, error)
        super().skipped(node, error, count)

    def cause(self, *, is_stored: bool) -> str:
        """The text of a user's error may hold anything, a password too, so no file gets it."""
        assert self.first_error is not None
        node, error = self.first_error
        is_safe = isinstance(error, FeedlineError) or not is_stored
        return printable(f"{node.name}: {error if is_safe else type(error).__name__}")


class StreamWriter:
    """Reads the input from its start, at epoch 0, and at its end makes the cache whole."""

    def __init__(self, node: Node, content: Content, run: Run) -> None:
        self.content, self.length, self.count = content, node.inputs[0].length, 0
        self.builder = CacheBuilder(node, content.entry, None)
        self.run = _InputRun(run)
        self.source = stream_start(node.inputs[0])
        is_series = not node.inputs[0].indexed and node.series.scrambled_by is None
        self.rows = array("q") if is_series else None
        """The rows of `source` that have come."""
        self.upstream = self.run.open(optimised(node.inputs[0]), 0, None)
        self.ended = self.has_gap = False

    def go_to(self, position: int) -> bool:
        size = 1
        while self.count < position and (block := self.read(min(size, position - self.count))):
            size = next_count(block, BLOCK_BYTES)
        return self.count >= position

    def read(self, count: int) -> Block | None:
        try:
            return self._read(count)
        except BaseException:
            self.has_gap = True
            raise

    def _read(self, count: int) -> Block | None:
        chunk = None if self.ended else self.upstream.read(count)
        if chunk is None:
            self._finish()
            return None
        block = chunk.block.computed()
        self.builder.add_block(block)
        self.count += len(block)
        if self.rows is not None:
            self.rows.frombytes(chunk.origins[:, 2].tobytes())
        # A caller that knows the length may never ask for more.
        if self.count == self.length and self.upstream.read(1) is None:
            self._finish()
        return block

    def _finish(self) -> None:
        # If a later iteration has found other functions, they made the rest of these rows.
        if not (self.ended or self.has_gap) and self.content.entry is self.builder.entry:
            if self.run.skip_count:
                cause = self.run.cause(is_stored=self.builder.entry is not None)
                self.builder.about["skipped"] = [self.run.skip_count, cause]
            if (seams := self._seams()) is not None:
                self.builder.about["seams"] = seams_to_json(seams)
            self.content.about, self.content.whole = self.builder.about, self.builder.finish()
            self.content.builder = None
        self.ended = True

    def _seams(self) -> Index | None:
        if self.rows is None:
            return None
        rows, source = np.frombuffer(self.rows, np.int64), self.source
        if source.indexed or not source.inputs:
            return seams_of_rows(rows, source.series.seams(int(rows.max(initial=0)) + 1))
        content = getattr(source, "content", None)  # That of an earlier cache, if it is whole.
        theirs = content(self.run).about.get("seams") if content else None
        return None if theirs is None else seams_of_rows(rows, seams_from_json(theirs))

    def close(self) -> None:
        self.has_gap = True  # A stage that is closed seems to have ended.
        self.run.close()
        self.upstream.close()
        self.builder.discard()


class _StreamReader:
    """Reads a whole cache in order."""

    def __init__(self, node: Node, content: Content, run: Run) -> None:
        assert content.whole is not None
        self.node, self.rows, self.about, self.run = node, content.whole, content.about, run
        self.block: Block = Items([])
        self.taken = self.used = 0

    def go_to(self, position: int) -> bool:
        self.taken = position
        return position <= len(self.rows)

    def read(self, count: int) -> Block | None:
        if self.used == len(self.block):
            stop = min(self.taken + next_count(self.block, BLOCK_BYTES), len(self.rows))
            if stop == self.taken:
                report_skips(self.node, self.about, self.run)
                self.about = {}
                return None
            self.block = self.rows.take(np.arange(self.taken, stop, dtype=np.int64))
            self.taken, self.used = stop, 0
        start, self.used = self.used, min(self.used + count, len(self.block))
        return self.block.slice(start, self.used)

    def close(self) -> None:
        """It has no thread and no open file."""


def report_skips(node: Node, about: dict[str, Any], run: Run) -> None:
    """What the input skipped is missing from every epoch, so the user hears of it in each."""
    if "skipped" in about:
        count, cause = about["skipped"]
        run.skipped(node, DataError(f"When the cache was filled, {cause}"), count)
