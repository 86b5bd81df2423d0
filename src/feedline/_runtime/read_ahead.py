"""Reads an indexed plan in order, a block at a time, ahead of the caller."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Sized
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from math import ceil, inf
from threading import Lock
from time import perf_counter
from typing import Any
from weakref import WeakSet

from feedline._core.blocks import Block, BlockBudget, BlockTooLarge, current_budget
from feedline._core.node import Node
from feedline._core.positions import LONGEST, Positions
from feedline._core.stage import Run
from feedline._runtime.limits import usable_cores
from feedline._runtime.threads import Workers

Schedulers = dict[tuple[Any, int], Any]
"""Those of the steps that work ahead, shared by all blocks of one pass over a plan."""
BLOCK_BYTES = 6 << 20
BLOCK_SECONDS = 0.02
# Several times what checking a file takes, so that blocks grow until their rows share that cost.
_SECONDS_A_FILE = 500e-6
# Part of a read's time is fixed, and long for wide rows. A block may take so many quickest reads.
_LEAST_READS = 4
# Memory, not arithmetic, bounds a gather: more threads only hold more blocks.
_MOST_THREADS = _MOST_READERS = 4
# Later elements may be far larger than the first few, so blocks grow by steps.
_MOST_GROWTH = 64
# A block that turns out so many times as large as it was meant to be is planned anew.
_MOST_EXCESS = 2
# What may be read ahead for workers that have run out of input.
_MOST_BYTES_AHEAD, _MOST_BLOCKS_AHEAD = 64 << 20, 64
# How long a caller lends the GIL to a read, and how often in a row it does so in vain.
_LENT_SECONDS, _LENDING_TRIES = 0.0005, 3
# After so many blocks in a row that were ready in time, the caller gets a core to itself.
_PUNCTUAL_BLOCKS = 4
# A read that is hidden behind the caller's work may take so long.
_MOST_HIDDEN_SECONDS = 0.1
# An epoch that was read this quickly is one block the next time: a read costs more than its rows.
TINY_SECONDS, TINY_BYTES = 0.002, 1 << 20
_tiny: WeakSet[Node] = WeakSet()
is_tiny = _tiny.__contains__


@dataclass(slots=True)
class BlockRead:
    """Tells a step's `read` that it serves elements `start` to `stop` of the epoch.

    A step with workers can then work on into the next block.
    """

    schedulers: Schedulers
    start: int
    stop: int
    visits: Counter[Any] | None = None

    def visit(self, step: Any) -> tuple[Any, int]:
        """A key for this read of `step`, which a plan may hold more than once."""
        self.visits = self.visits or Counter()
        self.visits[step] += 1
        return step, self.visits[step]


current_read: ContextVar[BlockRead | None] = ContextVar("current_read", default=None)


class _Oversized(Exception):
    """A block was not read. Its argument is about how many of its elements would have fitted."""


class _Caller:
    """What the thread that takes the blocks does, and how it helps the reading along.

    If it runs Python without a pause, a read waits 5 ms for the GIL after each call into NumPy,
    and comes late. So the caller then waits instead, while a new read gets to its copy.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        """What it spent on its last block."""
        self._punctual, self._tries, self._copying = 0, 0, Lock()

    def note_block(self, *, is_late: bool) -> None:
        self._punctual = 0 if is_late else self._punctual + 1
        if is_late and self.seconds > _LENT_SECONDS:
            self._tries = _LENDING_TRIES

    @property
    def needs_own_core(self) -> bool:
        """Whether the reading keeps up so well that one thread fewer would disturb it less."""
        return self._punctual >= _PUNCTUAL_BLOCKS

    def signal(self) -> Callable[[], None] | None:
        """What the next read is to call when it starts to copy."""
        if not self._tries:
            return None
        self._copying = Lock()
        self._copying.acquire()
        return self._copying.release

    def lend_gil(self) -> None:
        if self._tries:
            is_of_use = self._copying.acquire(timeout=_LENT_SECONDS)
            self._tries = _LENDING_TRIES if is_of_use else self._tries - 1


class _Reader:
    """Reads blocks of a plan, and sizes the next by the time and the memory that they took."""

    def __init__(self, node: Node, run: Run, epoch: int) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.block_size = LONGEST if node in _tiny else 1
        self.seconds, self.bytes, self.quickest = 0.0, 0, inf
        self.settled = self.has_read = False
        self.schedulers: Schedulers = {}
        self.block_bytes = 1
        self.hidden_seconds = 0.0
        """How long the caller takes over the blocks that are read ahead."""
        self.share = 1.0
        """The part of `BLOCK_BYTES` that a block may have, which falls as more are read ahead."""

    def read(self, start: int, stop: int, on_copy: Callable[[], object] | None = None) -> Block:
        began = perf_counter()
        limit = _MOST_EXCESS * BLOCK_BYTES * self.share if stop - start > 1 else inf
        budget = BlockBudget(limit, on_copy=on_copy)
        context = copy_context()  # Unlike resetting the variables, Ctrl-C cannot cut this short.
        context.run(current_read.set, BlockRead(self.schedulers, start, stop))
        context.run(current_budget.set, budget)
        at = Positions.between(start, stop, self.epoch)
        try:
            block = context.run(self.node.read, at, self.run)
        except BlockTooLarge:
            block = None
        if block is None:  # Raised within the handler, it would keep the rows read so far alive.
            raise _Oversized((stop - start) * budget.limit / budget.claimed)
        seconds, size = perf_counter() - began, max(block.nbytes(), budget.claimed, 1)
        self.block_bytes = size
        self.seconds, self.bytes = self.seconds + seconds, self.bytes + size
        self.quickest = min(self.quickest, seconds)
        patience = max(BLOCK_SECONDS, _LEAST_READS * self.quickest, _SECONDS_A_FILE * budget.files)
        patience = max(patience, min(self.hidden_seconds, _MOST_HIDDEN_SECONDS))
        by_size, by_time = BLOCK_BYTES * self.share / size, patience / max(seconds, 1e-9)
        count, growth = stop - start, min(by_size, by_time)
        most = min(int(count * by_size), ceil(count * by_time), count * _MOST_GROWTH)
        self.block_size = max(1, most)
        # A first read pays for cold caches, so its time alone starts no thread.
        telling = growth if self.has_read else by_size
        self.settled, self.has_read = self.settled or telling <= _MOST_GROWTH, True
        return block

    def note_whole_epoch(self) -> None:
        is_small = self.bytes < min(TINY_BYTES, BLOCK_BYTES)
        if is_small and self.seconds < TINY_SECONDS and not self.schedulers:
            _tiny.add(self.node)
        else:
            _tiny.discard(self.node)

    def up_to_error(self, start: int, stop: int) -> Generator[Block, None, None]:
        """Halves a block that failed, so that its error follows every element before it."""
        middle = (start + stop) // 2
        for low, high in ((start, middle), (middle, stop)):
            try:
                block = self.read(low, high)
            except Exception:
                if high - low == 1:
                    raise
            else:
                yield block
                continue
            yield from self.up_to_error(low, high)


def read_blocks(
    node: Node, run: Run, epoch: int, start: int, readers: Sized = ()
) -> Generator[Block, None, None]:
    """The epoch from `start` on. The first block is one element, so that it comes at once.

    Where there are many `readers`, as in a mix, each holds one smaller block and has no threads.
    """
    end = node.length if isinstance(node.length, int) else LONGEST
    reader, caller = _Reader(node, run, epoch), _Caller()
    threads = min(usable_cores(), _MOST_THREADS)
    workers: Workers | None = None
    ahead: deque[tuple[int, Future[Block]]] = deque()
    first, planned, depth = start, start, threads + 1

    def plan_block() -> int:
        nonlocal planned
        planned = min(end, planned + reader.block_size)
        return planned

    def keep_ahead() -> None:
        nonlocal workers, depth
        if len(readers) > _MOST_READERS and not reader.schedulers:
            return
        if reader.schedulers and sum(s.has_starved() for s in list(reader.schedulers.values())):
            most = min(_MOST_BYTES_AHEAD // reader.block_bytes, _MOST_BLOCKS_AHEAD)
            depth = max(threads + 1, min(2 * depth, most))
        workers = workers or Workers(threads)
        while planned < end and len(ahead) < depth and workers.usable:
            work = partial(reader.read, planned, plan_block(), caller.signal())
            ahead.append((planned, workers.submit(work)))
            caller.lend_gil()

    def cancel_ahead() -> None:
        while ahead:
            ahead.pop()[1].cancel()

    is_retry = False
    try:
        while start < end:
            blocks_held = max(depth, len(readers))
            reader.share = min(1.0, _MOST_BYTES_AHEAD / (blocks_held * BLOCK_BYTES))
            stop, future = ahead.popleft() if ahead else (plan_block(), None)
            # Small data is done before the block size settles, and never pays for threads.
            if planned < end and reader.settled and not is_retry:
                keep_ahead()
            try:
                if future is not None and workers is not None and workers.running:
                    caller.note_block(is_late=not future.done())
                    workers.resize(max(1, threads - caller.needs_own_core))
                    block = future.result()
                else:
                    block = reader.read(start, stop)
            except _Oversized as error:
                # The blocks after it were sized alike, so they go too.
                cancel_ahead()
                reader.block_size = max(1, int(error.args[0] / _MOST_EXCESS))
                planned, future, is_retry = start, None, True
                continue
            except Exception:
                if stop - start == 1:
                    raise
                block = None
            future, is_retry = None, False
            is_long = reader.settled and start > first and end - planned > reader.block_size
            if planned < end and (reader.schedulers or is_long):
                keep_ahead()
            if block is None:
                yield from reader.up_to_error(start, stop)
            else:
                handed_over = perf_counter()
                yield block
                caller.seconds = perf_counter() - handed_over
                reader.hidden_seconds = caller.seconds * len(ahead)
            start = stop
        if first == 0:
            reader.note_whole_epoch()
    finally:
        if workers is not None and workers.usable:
            cancel_ahead()
            workers.close()
