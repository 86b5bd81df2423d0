"""A run within a run, for a step that opens plans which should not outlive their use."""

from collections.abc import Callable

from feedline._core.node import Node
from feedline._core.stage import Run
from feedline._runtime.run import Iteration, iteration_of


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
