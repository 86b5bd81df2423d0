"""One iteration over a plan."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from feedline._core.blocks import Block
from feedline._core.node import Node, source_of, walk
from feedline._core.origin import warn
from feedline._core.parallelism import stop_if_abandoned
from feedline._core.positions import Positions
from feedline._core.stage import Chunk, Run, Stage, State
from feedline._core.structure import Index
from feedline._runtime.fan_out import FanOut
from feedline._runtime.read_ahead import read_blocks
from feedline._runtime.stalls import StallMonitor
from feedline._runtime.threads import SharedResources
from feedline.errors import StateError

_counting = threading.Lock()
Skip = tuple[Node, Exception, int]


@dataclass
class Skips:
    """How many elements each step has left out under `on_error="skip"`, and why the first."""

    counts: dict[str, int] = field(default_factory=dict)
    first_causes: dict[str, str] = field(default_factory=dict)

    def add(self, step: str, error: Exception, count: int) -> None:
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        with _counting:
            self.counts[step] = self.counts.get(step, 0) + count
            self.first_causes.setdefault(step, cause)

    @property
    def total(self) -> int:
        with _counting:
            return sum(self.counts.values())

    def report(self) -> None:
        for step, cause in self.first_causes.items():
            warn(f"{step} skipped {self.counts[step]:,} in this epoch. The first: {cause}")


class Iteration:
    """The `Run` that the steps of one iteration share."""

    def __init__(self, skips: Skips | None = None, *, only_looks: bool = False) -> None:
        self.only_looks = only_looks
        """Whether so few elements are wanted that workers would not pay."""
        self.resources = SharedResources()
        self._deferred: list[Skip] | None = None
        self._whole: Iteration | None = None
        self.loaded_files: dict[Node, dict[bytes, str]] = {}
        """For each step of a stream that reads files: its latest rows' files, by origin."""
        self._sources: dict[int, Node] = {}
        self._elements: defaultdict[Node, int] = defaultdict(int)
        self._openings: defaultdict[Node, int] = defaultdict(int)
        self.readers: set[int] = set()
        """The indexed plans that are being read, which share the memory for reading ahead."""
        self._skips = skips or Skips()
        self._fan_out = FanOut()

    def close(self) -> None:
        self.resources.close()
        self._fan_out.close()

    def watch_for_stalls(self, plan: Node) -> None:
        if any(node.calls_user_code for node in walk(plan)):
            self.resources.add(monitor := StallMonitor())
            monitor.start()

    def deferring(self, skips: list[Skip]) -> "Iteration":
        """The same run, for steps that work ahead: what they skip is listed, not yet counted."""
        view = copy.copy(self)
        view._deferred, view._whole = skips, self
        return view

    def each(self, fn: Callable[[int, int], object], count: int) -> None:
        self._fan_out.each(fn, count)

    def skipped(self, node: Node, error: Exception, count: int = 1) -> None:
        if self._deferred is None:
            self._skips.add(node.label, error, count)
        else:
            self._deferred.append((node, error, count))

    def open(self, node: Node, epoch: int, state: State) -> Stage:
        self._openings[node] += 1
        if node.indexed:
            return _IndexedStage(node, self, epoch, state)
        return node.open(self, epoch, state)

    def origins(self, node: Node, epoch: int, start: int, stop: int) -> Index:
        stop_if_abandoned()  # Every source comes by here, even if later steps drop all its rows.
        self._sources[id(node)] = node
        self._elements[node] += stop - start
        origins = np.empty((stop - start, 3), np.uint64)
        origins[:] = np.array([id(node), epoch, 0], np.uint64)
        origins[:, 2] = np.arange(start, stop)
        return origins.view(np.int64)

    def activity(self) -> dict[Node, tuple[int, int]]:
        """For each source of a stream: the elements that it has given, and the passes begun."""
        return {node: (n, self._openings[node]) for node, n in dict(self._elements).items()}

    def source_of(self, origin: Index) -> str:
        identity, epoch, position = origin.view(np.uint64).tolist()
        files = (latest.get(origin.tobytes()) for latest in list(self.loaded_files.values()))
        row = source_of(self._sources[identity], Positions.of([position], epoch))
        return row + "".join(f" ({file})" for file in files if file)


def iteration_of(run: Run) -> Iteration:
    assert isinstance(run, Iteration)
    return run


class _IndexedStage(Stage):
    """An indexed plan at the head of a stream. Its state is its position."""

    def __init__(self, node: Node, run: Iteration, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.position = checked_position(0 if state is None else state, node)
        self.passes = node.passes
        self.blocks = read_blocks(node, run, epoch, self.position, run.readers)
        run.readers.add(id(self))
        self.current: Chunk | None = None
        self.used = 0

    def read(self, count: int) -> Chunk | None:
        if self.current is None or self.used == len(self.current):
            stop_if_abandoned()
            block = next(self.blocks, None)
            if block is None:
                return None
            stop = self.position + len(block)
            self.current = Chunk(
                block, self.run.origins(self.node, self.epoch, self.position, stop)
            )
            self.used = 0
        count, number = min(count, len(self.current) - self.used), 0
        if self.passes is not None:
            number, within = divmod(self.position + self.passes.skipped, self.passes.length)
            count = min(count, self.passes.length - within)
        chunk = self.current.slice(self.used, self.used + count)
        chunk.pass_id = number
        self.used += count
        self.position += count
        return chunk

    def state(self) -> State:
        return self.position

    def close(self) -> None:
        self.run.readers.discard(id(self))
        self.blocks.close()


def checked_position(position: Any, node: Node) -> int:
    end = node.length if isinstance(node.length, int) else position
    if type(position) is not int or not 0 <= position <= end:
        raise StateError(f"The state is damaged: {node.label} has no position {position!r}.")
    return position


@dataclass(slots=True)
class Progress:
    """What the caller has received of one epoch."""

    plan: Node
    """The plan as written, with the seeds that this epoch uses."""
    epoch: int
    position: int = 0
    stream: State = None
    exhausted: bool = False
    skips: Skips = field(default_factory=Skips)
    stream_after_block: State = None
    """What `stream` becomes once the caller has the block that is being handed over."""


def blocks_left(
    plan: Node, progress: Progress, run: Iteration | None = None
) -> Generator[Block, None, None]:
    """The rest of an epoch, in blocks. A stream's state is noted as each one is handed over."""
    run = run or Iteration(progress.skips)
    # The workers are stopped first: a step that is closed may wait for a thread that waits on them.
    with closing(run):
        run.watch_for_stalls(plan)
        if plan.indexed:
            blocks = read_blocks(plan, run, progress.epoch, progress.position)
            with closing(blocks), closing(run.resources):
                yield from chain(blocks)  # Alone, `yield from` would close `blocks` first.
            return
        with (
            closing(run.open(plan, progress.epoch, progress.stream)) as stage,
            closing(run.resources),
        ):
            while (chunk := stage.read(1)) is not None:
                # A function may still fail here, and the state must not count that element.
                block = chunk.block.computed()
                progress.stream_after_block = stage.state()
                yield block
