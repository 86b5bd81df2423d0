"""One iteration over a plan: what its steps share, how far it has come, and its blocks."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from time import perf_counter
from typing import Any

import numpy as np

from feedline._core.blocks import Block
from feedline._core.node import Node, Source, source_of, sources_of, walk
from feedline._core.origin import warn
from feedline._core.parallelism import stop_if_abandoned
from feedline._core.positions import Positions
from feedline._core.stage import Chunk, Run, Stage, State
from feedline._core.structure import Index
from feedline._runtime.fan_out import FanOut
from feedline._runtime.read_ahead import TINY_BYTES, TINY_SECONDS, is_tiny, read_blocks
from feedline._runtime.threads import SharedResources, StallMonitor
from feedline.errors import StateError

_MOST_GROWTH = 4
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
        view._deferred = skips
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


@dataclass(slots=True)
class _EpochsAhead:
    """The `elements` of the epochs from `epoch` up to `stop`, and what they were read from."""

    plan: Node
    sources: list[Source]
    snapshots: list[object]
    epoch: int
    stop: int
    length: int
    elements: Iterator[Any]
    next_count: int
    """How many epochs to read once all of these have been used."""


class TinyEpochs:
    """Reads many epochs of tiny data at once, since one read costs more than all the rows of one.

    The user may change an array between epochs. So an epoch that was read ahead is given only if
    a snapshot of the sources is still the same, byte for byte.
    """

    def __init__(self) -> None:
        self._ahead: _EpochsAhead | None = None

    def __reduce__(self) -> Any:
        return TinyEpochs, ()

    def blocks_left(self, plan: Node, progress: Progress) -> Generator[Iterable[Any], None, None]:
        """As the function of that name, but a block may be a plain list."""
        if not progress.position and (elements := self._elements(plan, progress.epoch)):
            yield elements
        else:
            yield from blocks_left(plan, progress)

    def _elements(self, plan: Node, epoch: int) -> list[Any] | None:
        # Taken out while in use, so that neither Ctrl-C nor another thread finds it out of step.
        ahead, self._ahead = self._ahead, None
        # The count grows only while every epoch is used, so a wrong guess wastes little.
        if (
            ahead is None
            or ahead.plan is not plan
            or ahead.epoch != epoch
            or ahead.snapshots != [source.snapshot() for source in ahead.sources]
        ):
            ahead = _read_epochs(plan, epoch, 1) if is_tiny(plan) else None
        elif epoch == ahead.stop:
            ahead = _read_epochs(plan, epoch, ahead.next_count)
        if ahead is None:
            return None
        elements = list(islice(ahead.elements, ahead.length))
        ahead.epoch += 1
        self._ahead = ahead
        return elements


def _read_epochs(plan: Node, epoch: int, count: int) -> _EpochsAhead | None:
    """None if an ordinary read is needed: to call a function, to count skips, or to raise."""
    began, length, sources, skips = perf_counter(), plan.length, sources_of(plan), Skips()
    if not isinstance(length, int) or any(node.calls_user_code for node in walk(plan)):
        return None
    if None in (snapshots := [source.snapshot() for source in sources]):
        return None
    try:
        index = np.tile(np.arange(length, dtype=np.int64), count)
        epochs = np.repeat(np.array(range(epoch, epoch + count), np.uint64), length)
        with closing(Iteration(skips)) as run:
            block = plan.read(Positions(index, epochs), run)
            block = block if block.is_computed else block.computed()
    except Exception:
        return None
    if skips.counts:
        return None
    by_size, by_time = TINY_BYTES / max(block.nbytes(), 1), TINY_SECONDS / (perf_counter() - began)
    next_count = max(1, int(count * min(_MOST_GROWTH, by_size, by_time)))
    stop = epoch + count
    return _EpochsAhead(plan, sources, snapshots, epoch, stop, length, iter(block), next_count)
