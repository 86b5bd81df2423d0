"""The range reader: any bytes of a remote file, by concurrent requests ahead of need."""

from __future__ import annotations

import io
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from feedline._storage.limits import memory_budget
from feedline._storage.stores import Fetcher, is_concurrent
from feedline._storage.tasks import AT_ONCE, Task, concurrently

if TYPE_CHECKING:
    from feedline._storage.files import File

Range = tuple[int, int]
"""A start and a stop, in bytes."""
Held = Sequence[tuple[int, bytes]]
"""Bytes of a file that are in memory, each with their start, in order."""

SMALLEST_BLOCK, LARGEST_BLOCK = 64 << 10, 2 << 20
_SMALL_GAP, _LARGEST_GAP = 1 << 10, 1 << 20


def bytes_ahead() -> int:
    """The most that one reader fetches ahead of need."""
    return max(min(AT_ONCE * LARGEST_BLOCK, memory_budget() // 8), 2 * LARGEST_BLOCK)


def merged(ranges: Iterable[Range]) -> list[Range]:
    """In order, and joined across gaps that add next to nothing: 1 KiB, or a 16th of the next."""
    result: list[Range] = []
    for start, stop in sorted(pair for pair in ranges if pair[0] < pair[1]):
        gap = min(max(_SMALL_GAP, (stop - start) // 16), _LARGEST_GAP)
        if result and start <= result[-1][1] + gap:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def fetched(file: File, ranges: Iterable[Range]) -> Held:
    """The merged ranges. A long one comes in several requests at once."""
    spans, fetcher = merged(ranges), Fetcher(file)
    parts = [_blocks(start, stop) for start, stop in spans]
    requests = [block for blocks in parts for block in blocks]
    at_once = min(len(requests), AT_ONCE) if is_concurrent(file.filesystem) else 1
    contents = concurrently(lambda block: fetcher.fetch(*block), requests, at_once)
    return [
        (start, b"".join(islice(contents, len(blocks))))
        for (start, _), blocks in zip(spans, parts, strict=True)
    ]


def _blocks(start: int, stop: int) -> list[Range]:
    count = max(1, (stop - start) // LARGEST_BLOCK)
    bounds = [start + (stop - start) * i // count for i in range(count + 1)]
    return [(bounds[i], bounds[i + 1]) for i in range(count)]


def held_from(held: Held, position: int) -> memoryview:
    """The bytes that are held from `position` on without a gap, which may be none."""
    index = bisect_right(held, position, key=lambda pair: pair[0]) - 1
    start, content = held[index] if index >= 0 else (0, b"")
    return memoryview(content)[position - start :]


class RangeStream(io.RawIOBase):
    """A remote file as a stream. The longer it is read in order, the further it fetches ahead.

    A failing connection passes neither for damage nor for the end of the file.
    """

    def __init__(self, file: File) -> None:
        self.file, self._fetcher = file, Fetcher(file)
        self._position = 0
        self._block: Held = ()
        self._pending = deque[tuple[int, int, Task[bytes]]]()
        self._run_start, self._run_stop = 0, len(held_from(file.held, 0))
        """The stretch that has been asked for since the last seek that left it."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        position = self._position
        if position >= self.file.size or not len(buffer):
            return 0
        if not (part := held_from(self._block, position) or held_from(self.file.held, position)):
            self._block = [self._next_block(len(buffer))]
            part = held_from(self._block, position)
        part = part[: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _next_block(self, wanted: int) -> tuple[int, bytes]:
        position, pending = self._position, self._pending
        follows = (pending[0][0] if pending else self._run_stop) <= position
        if not (follows and position <= self._run_stop + SMALLEST_BLOCK):
            self._cancel()
            self._run_start = position
        while pending and pending[0][1] <= position:
            pending.popleft()[2].cancel()
        if not pending:
            self._run_stop = position
        window = min(max(wanted, SMALLEST_BLOCK, 2 * (position - self._run_start)), bytes_ahead())
        if not is_concurrent(self.file.filesystem):
            self._run_stop = min(position + min(window, 4 * LARGEST_BLOCK), self.file.size)
            return position, self._fetcher.fetch(position, self._run_stop)
        size = min(max(window // 4, min(window, 4 * SMALLEST_BLOCK)), LARGEST_BLOCK)
        while self._run_stop < min(position + window, self.file.size):
            start, stop = self._run_stop, min(self._run_stop + size, self.file.size)
            pending.append((start, stop, Task(partial(self._fetcher.fetch, start, stop))))
            self._run_stop = stop
        block = pending[0][0], pending[0][2].result()
        pending.popleft()
        return block

    def _cancel(self) -> None:
        while self._pending:
            self._pending.pop()[2].cancel()

    def close(self) -> None:
        self._cancel()
        super().close()
