"""Reads an indexed plan in order, a block at a time, ahead of the caller."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from functools import partial
from time import perf_counter

from feedline._core.blocks import Block
from feedline._core.length import LONGEST
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.stage import Run
from feedline._runtime.cores import usable_cores
from feedline._runtime.threads import Workers

BLOCK_BYTES = 4 << 20
BLOCK_SECONDS = 0.02
# Memory, not arithmetic, bounds a gather: more threads only hold more blocks.
_MOST_THREADS = 4
# Later elements may be far larger than the first few, so blocks grow by steps.
_MOST_GROWTH = 64


class _Reader:
    def __init__(self, node: Node, run: Run, epoch: int) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.block_size = 1
        self.settled = False

    def read(self, start: int, stop: int) -> Block:
        began = perf_counter()
        block = self.node.read(Positions.between(start, stop, self.epoch), self.run)
        seconds = perf_counter() - began
        growth = min(BLOCK_BYTES / max(block.nbytes(), 1), BLOCK_SECONDS / max(seconds, 1e-9))
        self.block_size = max(1, int((stop - start) * min(growth, _MOST_GROWTH)))
        self.settled = self.settled or growth <= _MOST_GROWTH
        return block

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


def read_blocks(node: Node, run: Run, epoch: int, start: int) -> Generator[Block, None, None]:
    """The epoch from `start` on. The first block is one element, so that it comes at once."""
    end = node.length if isinstance(node.length, int) else LONGEST
    reader = _Reader(node, run, epoch)
    threads = min(usable_cores(), _MOST_THREADS)
    workers: Workers | None = None
    ahead: deque[tuple[int, Future[Block]]] = deque()
    planned = start

    def plan_block() -> int:
        nonlocal planned
        planned = min(end, planned + reader.block_size)
        return planned

    try:
        while start < end:
            stop, future = ahead.popleft() if ahead else (plan_block(), None)
            # Small data is done before the block size settles, and never pays for threads.
            if planned < end and reader.settled:
                workers = workers or Workers(threads)
                while planned < end and len(ahead) < threads + 1 and workers.usable:
                    work = partial(reader.read, planned, plan_block())
                    ahead.append((planned, workers.submit(work)))
            try:
                if future is not None and workers is not None and workers.running:
                    block = future.result()
                else:
                    block = reader.read(start, stop)
            except Exception:
                if stop - start == 1:
                    raise
                block = None
            future = None
            if block is None:
                yield from reader.up_to_error(start, stop)
            else:
                yield block
            start = stop
    finally:
        if workers is not None and workers.usable:
            for _, waiting in ahead:
                waiting.cancel()
            workers.close()
