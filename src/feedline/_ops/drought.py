"""Tells when a step that gives nothing of an endless input would go on so for ever."""

from functools import cached_property

from feedline._core.length import Endless, Unknown
from feedline._core.node import Node
from feedline._core.stage import Chunk

# So many elements in a row, over several passes, mean that nothing will come.
HOPELESS_ELEMENTS = 100_000
_HOPELESS_PASSES = 3


class Drought:
    """The consecutive elements of `source` that gave nothing."""

    def __init__(self, source: Node) -> None:
        self.source = source
        self.count = 0
        self._passes: set[int] = set()
        self._epochs: set[int] = set()

    def add(self, chunk: Chunk) -> None:
        self.count += len(chunk)
        if len(self._passes) <= _HOPELESS_PASSES:
            self._passes.add(chunk.pass_id)
        # `batch` and `unbatch` blur passes, but each pass still reads another epoch of its source.
        reader, epoch, _ = chunk.origins[0].tolist()
        if len(self._epochs) <= _HOPELESS_PASSES and self._is_only_source(reader):
            self._epochs.add(epoch)

    @property
    def is_hopeless(self) -> bool:
        if self.count < HOPELESS_ELEMENTS or not isinstance(self.source.length, Endless):
            return False
        passes = max(len(self._passes), len(self._epochs))
        return passes > _HOPELESS_PASSES or self.count > _HOPELESS_PASSES * self._longest_cycle

    def _is_only_source(self, reader: int) -> bool:
        node = self.source
        while len(node.inputs) == 1 and id(node) != reader:
            node = node.inputs[0]
        return id(node) == reader

    @cached_property
    def _longest_cycle(self) -> float:
        lengths = [node.length for node in self.source.walk()]
        if any(isinstance(length, Unknown) for length in lengths):
            return float("inf")
        return max(length for length in lengths if isinstance(length, int))
