"""The stage of `on_error="skip"` on a user's function."""

import numpy as np

from feedline._core.blocks import Items
from feedline._core.length import Endless
from feedline._core.node import Node
from feedline._core.stage import Chunk, Run, Stage, UnaryStage
from feedline._core.user_code import Skipped
from feedline.errors import DataError

# On an endless input, so many failures in a row mean that the function is at fault, not the data.
_HOPELESS_ROWS = 10_000


class SkippingStage(UnaryStage):
    """Counts and leaves out the `Skipped` elements of `upstream`."""

    def __init__(self, node: Node, run: Run, upstream: Stage) -> None:
        self.node, self.run, self.upstream = node, run, upstream

    def read(self, count: int) -> Chunk | None:
        in_a_row = 0
        while (chunk := self.upstream.read(count)) is not None:
            results = list(chunk.block)
            errors = [result.error for result in results if type(result) is Skipped]
            if not errors:
                return chunk.holding(Items(results))
            self.run.skipped(self.node, errors[0], len(errors))
            if len(errors) < len(results):
                kept = np.flatnonzero([type(result) is not Skipped for result in results])
                return chunk.holding(Items(results)).take(kept)
            in_a_row += len(errors)
            if in_a_row >= _HOPELESS_ROWS and isinstance(self.node.length, Endless):
                raise DataError(
                    f"{self.node.label} has skipped {in_a_row:,} {self.node.unit} in a row of an "
                    "endless input, and would look for ever.\n  The last error is shown above."
                ) from errors[-1]
        return None
