"""What the stages of several streams share: skipping, splitting, buffering and inner runs."""

from collections import deque
from collections.abc import Callable

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import Items
from feedline._core.node import Node, Unary, unit_of
from feedline._core.positions import NO_ROWS
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage, joined_chunks, resumed
from feedline._core.user_code import Skipped
from feedline._ops.no_progress import NoProgressGuard
from feedline._runtime.run import Iteration, iteration_of
from feedline.errors import DataError, StateError

Sift = Callable[[Chunk], tuple[Chunk, list[Exception]]]
"""Gives the elements that are kept, perhaps none, and an error for each of the others."""


def stream_is_shorter() -> StateError:
    return StateError(
        "The stream is shorter than it was when the state was saved.\n"
        "  If the data or a function has changed, start afresh with set_epoch."
    )


def locator(chunk: Chunk, run: Run) -> Locate:
    """Names the source of each element of a chunk. It keeps none of their data alive."""
    origins = chunk.origins
    return lambda row: run.source_of(origins[row])


def marked(chunk: Chunk) -> tuple[Chunk, list[Exception]]:
    """Sifts out the `Skipped` elements."""
    results = list(chunk.block)
    chunk = chunk.holding(Items(results))
    errors = [result.error for result in results if type(result) is Skipped]
    if errors:
        chunk = chunk.take(np.flatnonzero([type(result) is not Skipped for result in results]))
    return chunk, errors


class SkippingStage(UnaryStage):
    """Counts and leaves out the elements of `upstream` that have failed."""

    def __init__(self, node: Node, run: Run, upstream: Stage, sift: Sift = marked) -> None:
        self.node, self.run, self.upstream, self.sift = node, run, upstream, sift

    def read(self, count: int) -> Chunk | None:
        failed = None
        while (chunk := self.upstream.read(count)) is not None:
            kept, errors = self.sift(chunk)
            if errors:
                self.run.skipped(self.node, errors[0], len(errors))
            if len(kept):
                return kept
            failed = failed or NoProgressGuard(self.node.inputs[0], costly=True)
            failed.add(chunk)
            if failed.is_hopeless:
                deed, last = f"skipped {{}} {unit_of(self.node)}", errors[-1]
                raise DataError(failed.message(self.node, deed, f"The last: {last}")) from last
        return None


class SplittingStage(UnaryStage):
    """Gives the rows into which `split` takes each element of `node.input` apart.

    Its state is the rows given of the current element, and the input's state before that element.
    """

    def __init__(
        self, node: Unary, split: Callable[[Chunk], Chunk], run: Run, epoch: int, state: State
    ) -> None:
        self.node, self.split, self.run = node, split, run
        self.used, self.mark = resumed(state, 0, None)
        self.upstream = run.open(node.input, epoch, self.mark)
        self.rows = Chunk(Items([]), NO_ROWS)

    def read(self, count: int) -> Chunk | None:
        if self.node.length == 0:  # Its input may have no end of empty elements.
            return None
        empty = NoProgressGuard(self.node.input, self.run)
        # After a resume the elements may be cut otherwise, so several may have been given.
        while self.used >= len(self.rows):
            mark = self.upstream.state()
            if (element := self.upstream.read(1)) is None:
                if self.used > len(self.rows):
                    raise stream_is_shorter()
                return None
            self.mark, self.used, self.rows = mark, self.used - len(self.rows), self.split(element)
            if not len(self.rows):
                empty.add(element)
                fix = f"Check what {self.node.input.label} gives."
                empty.check(self.node, "got {} empty elements", fix)
        start, self.used = self.used, min(self.used + count, len(self.rows))
        return self.rows.slice(start, self.used)

    def state(self) -> State:
        return (self.used, self.mark)


class InnerRun(Iteration):
    """A run remembers each source that it opens, so every inner dataset gets one of its own."""

    def __init__(self, outer: Run, among: int = 1) -> None:
        """`among` such runs are open at once, and share the memory for working ahead."""
        super().__init__(only_looks=iteration_of(outer).only_looks)
        self._outer, self.readers = outer, iteration_of(outer).readers
        self.resources.among = iteration_of(outer).resources.among * among
        self.skip_count = 0
        self.first_error: tuple[Node, Exception] | None = None

    def each(self, fn: Callable[[int, int], object], count: int) -> None:
        self._outer.each(fn, count)

    def skipped(self, node: Node, error: Exception, count: int = 1) -> None:
        self.skip_count += count
        self.first_error = self.first_error or (node, error)
        self._outer.skipped(node, error, count)


class BufferedInput:
    """Its state: the input's before the oldest chunk that it holds, and what is used of that."""

    def __init__(self, open_input: Callable[[State], Stage], state: State) -> None:
        mark, self._used = resumed(state, None, 0)
        if type(self._used) is not int or self._used < 0:
            raise StateError(f"The state is damaged: no stream has the position {state!r}.")
        self._stage = open_input(mark)
        self._chunks: deque[tuple[State, Chunk]] = deque()
        self._mark = mark
        self.held = -self._used
        self.ended = False

    def fill(self, count: int) -> int:
        """Reads until it holds `count` elements or the input ends. Returns how many it holds."""
        while self.held < count and not self.ended:
            if (chunk := self._stage.read(count - self.held)) is None:
                self.ended = True
                break
            mark, self._mark = self._mark, self._stage.state()
            self.held += len(chunk)
            if self.held > 0:
                self._chunks.append((mark, chunk))
            else:
                self._used -= len(chunk)
        if self.held < 0:
            raise stream_is_shorter()
        return self.held

    def take(self, count: int) -> Chunk:
        """The next `count` of the elements that it holds."""
        self.held -= count
        parts = []
        while count:
            chunk = self._chunks[0][1]
            stop = min(self._used + count, len(chunk))
            parts.append(chunk.slice(self._used, stop))
            count -= stop - self._used
            self._used = stop
            if stop == len(chunk):
                self._chunks.popleft()
                self._used = 0
        return joined_chunks(parts)

    def state(self) -> State:
        return (self._chunks[0][0] if self._chunks else self._mark, self._used)

    def close(self) -> None:
        self._stage.close()
