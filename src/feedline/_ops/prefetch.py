"""`prefetch`."""

from dataclasses import dataclass, field

from feedline._core.arguments import whole_number
from feedline._core.bases import RowByRow
from feedline._core.blocks import Block
from feedline._core.chainable import D
from feedline._core.node import Node
from feedline._core.parallelism import AUTOTUNE, is_autotune
from feedline._core.positions import Positions
from feedline._core.row_mapping import PASS_THROUGH
from feedline._core.stage import Run, Stage, State
from feedline._runtime.background import BackgroundStage
from feedline._runtime.executors.tuner import THREADS, Tuner
from feedline._runtime.placement import RunsInBackground
from feedline._runtime.scheduler import worked_ahead


def prefetch(self: D, buffer_size: int = AUTOTUNE) -> D:
    """Runs the steps before it on a background thread, up to `buffer_size` elements ahead.

    It changes no element, no error's place and no saved state. Built-in steps on indexed data
    work ahead anyway; it is your own functions, generators and streams that gain from it.

    >>> list(fl.range(4).map(lambda x: x * x).batch(2).prefetch())
    [array([0, 1]), array([4, 9])]
    """
    if is_autotune(buffer_size):
        return self._then(Prefetch(self._plan, None))
    return self._then(Prefetch(self._plan, whole_number(buffer_size, "buffer_size", "prefetch")))


@dataclass(frozen=True, eq=False, repr=False)
class Prefetch(RowByRow, RunsInBackground):
    """Computes its input on a thread of its own, up to `size` elements ahead."""

    size: int | None
    tuner: Tuner = field(default_factory=lambda: Tuner(1, THREADS))

    name = "prefetch"
    row_mapping = PASS_THROUGH

    def arguments(self) -> str:
        return "AUTOTUNE" if self.size is None else str(self.size)

    def read(self, at: Positions, run: Run) -> Block:
        def inputs(rows: slice) -> Block:
            return self.input.read(at.pick(rows), run)

        return worked_ahead(run, self.tuner, self.label, inputs, None, self.size)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return BackgroundStage(run, self.input, epoch, state, ahead=self.size or AUTOTUNE)

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        narrow = self.input.narrowed(keys)
        return None if narrow is None else self.with_inputs([narrow])
