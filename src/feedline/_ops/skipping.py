"""The stage of `on_error="skip"`."""

from collections.abc import Callable

import numpy as np

from feedline._core.blocks import Items
from feedline._core.node import Node, unit_of
from feedline._core.stage import Chunk, Run, Stage, UnaryStage
from feedline._core.user_code import Skipped
from feedline._ops.drought import Drought
from feedline.errors import DataError

Sift = Callable[[Chunk], tuple[Chunk, list[Exception]]]
"""Gives the elements that are kept, perhaps none, and an error for each of the others."""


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
