"""Reads the input of a stage that holds rows back, and so reads past what it gives."""

from typing import Any

from feedline._core.blocks import Items
from feedline._core.stage import Chunk, Stage, State
from feedline._ops.sequences.columns import ready_columns


class Intake:
    """An error in a row's function waits until the rows before it have been used."""

    def __init__(self, upstream: Stage) -> None:
        self.upstream = upstream
        self.error: Exception | None = None

    def read(self, count: int) -> tuple[State, Chunk] | None:
        """The input's state, and the finished rows that follow it."""
        if self.error is not None:
            raise self.error
        mark = self.upstream.state()
        if (chunk := self.upstream.read(count)) is None:
            return None
        if (ready := ready_columns(chunk.block)) is not None:
            return mark, chunk.holding(ready)
        items: list[Any] = []
        try:
            for item in chunk.block:
                items.append(item)
        except Exception as error:
            return mark, self.up_to(error, chunk.holding(Items(items)), len(items))
        return mark, chunk.holding(Items(items))

    def up_to(self, error: Exception, chunk: Chunk, row: int) -> Chunk:
        """The rows before the one that failed. The next read raises its error."""
        self.error = error
        if row == 0:
            raise error
        return chunk.slice(0, row)
