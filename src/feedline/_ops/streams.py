"""What the stages of several streams share: replaying, skipping, and runs of their own."""

from collections.abc import Callable

import numpy as np

from feedline._core.blocks import Items
from feedline._core.node import Node, unit_of
from feedline._core.stage import Chunk, Run, Stage, UnaryStage
from feedline._core.user_code import Skipped
from feedline._ops.no_progress import Drought
from feedline._runtime.run import Iteration, iteration_of
from feedline.errors import DataError, StateError

Sift = Callable[[Chunk], tuple[Chunk, list[Exception]]]
"""Gives the elements that are kept, perhaps none, and an error for each of the others."""


def stream_is_shorter() -> StateError:
    return StateError(
        "The stream is shorter than it was when the state was saved.\n"
        "  If the data or a function has changed, start afresh with set_epoch."
    )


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
            failed = failed or Drought(self.node.inputs[0], costly=True)
            failed.add(chunk)
            if failed.is_hopeless:
                deed, last = f"skipped {{}} {unit_of(self.node)}", errors[-1]
                raise DataError(failed.message(self.node, deed, f"The last: {last}")) from last
        return None


class InnerRun(Iteration):
    """A run remembers each source that it opens, so every inner dataset gets one of its own."""

    def __init__(self, outer: Run, among: int = 1) -> None:
        """`among` such runs are open at once, and share the memory for working ahead."""
        super().__init__(only_looks=iteration_of(outer).only_looks)
        self._outer, self.readers = outer, iteration_of(outer).readers
        self.team.among = iteration_of(outer).team.among * among
        self.skip_count = 0
        self.first_skip = ""

    def each(self, fn: Callable[[int, int], object], count: int) -> None:
        self._outer.each(fn, count)

    def skipped(self, node: Node, error: Exception, count: int = 1) -> None:
        self.skip_count += count
        self.first_skip = self.first_skip or f"{node.name}: {error}"
        self._outer.skipped(node, error, count)
