"""The contract of streams: plans that are read in order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from feedline._core.blocks import Block, joined
from feedline._core.structure import Index

if TYPE_CHECKING:
    from feedline._core.node import Node

State = Any
"""Nested tuples of JSON values, which come back as lists. None is the start."""


def resumed(state: State, *start: Any) -> tuple[Any, ...]:
    """The parts of a stage's state, or `start` if it has none yet."""
    return start if state is None else tuple(state)


MOST_AT_ONCE = 4096
"""A bound on what a stage reads at once when it wants more than its caller asked for."""


@dataclass(slots=True)
class Chunk:
    """Consecutive elements of a stream, from one pass of a `repeat`."""

    block: Block
    origins: Index
    """A row for each element, from which `Run.source_of` tells where it came from."""
    pass_id: int = 0

    def __len__(self) -> int:
        return len(self.origins)

    def holding(self, block: Block) -> Chunk:
        return Chunk(block, self.origins, self.pass_id)

    def take(self, rows: Index) -> Chunk:
        return Chunk(self.block.take(rows), self.origins[rows], self.pass_id)

    def slice(self, start: int, stop: int) -> Chunk:
        if stop - start == len(self.origins):
            return self
        return Chunk(self.block.slice(start, stop), self.origins[start:stop], self.pass_id)


def joined_chunks(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    origins = np.concatenate([chunk.origins for chunk in chunks])
    return Chunk(joined([chunk.block for chunk in chunks]), origins, chunks[0].pass_id)


class Stage(ABC):
    """One step of a stream, during one epoch. How reads are sized never changes a result."""

    @abstractmethod
    def read(self, count: int) -> Chunk | None:
        """From one to `count` elements. None once the stream has ended, and from then on."""

    @abstractmethod
    def state(self) -> State:
        """What reopens this stage just after the last read.

        It is taken for every element that leaves a pipeline, so it must be quick. It holds
        positions, never data, and is not changed afterwards.
        """

    @abstractmethod
    def close(self) -> None:
        """Lets go of threads and files, upstream too. Closing twice is safe."""

    def expect_groups_of(self, size: int) -> None:  # noqa: B027
        """A promise, before the first read: a state is used only after each `size` elements."""

    def read_fully(self, count: int) -> Chunk | None:
        """`count` elements, or fewer at the end of the stream. They may span passes."""
        chunks = []
        while count and (chunk := self.read(count)) is not None:
            chunks.append(chunk)
            count -= len(chunk)
        return joined_chunks(chunks) if chunks else None


class UnaryStage(Stage):
    """A stage with one input. Unless it says otherwise, it adds nothing to the state."""

    upstream: Stage

    def state(self) -> State:
        return self.upstream.state()

    def close(self) -> None:
        self.upstream.close()


class Run(Protocol):
    """What the runtime offers to the steps of one iteration."""

    def open(self, node: Node, epoch: int, state: State) -> Stage:
        """Any plan as a stream. An indexed one is read ahead."""

    def origins(self, node: Node, epoch: int, start: int, stop: int) -> Index:
        """`Chunk.origins` for these positions of a stream's source."""

    def source_of(self, origin: Index) -> str:
        """Where an element came from, in words."""

    def skipped(self, node: Node, error: Exception, count: int = 1) -> None:
        """Counts what `on_error="skip"` left out, so that the user hears of it."""

    def each(self, fn: Callable[[int, int], object], count: int) -> None:
        """Calls `fn(start, stop)` over `range(count)` on all cores, and returns when it is done.

        For built-in work that releases the GIL. Safe on any thread. Of several errors, the one
        from the earliest piece is raised.
        """
