"""Threads for a reader's first pass. Results come in order, and so do errors."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import TypeVar

from feedline._runtime.limits import usable_cores
from feedline._runtime.threads import Workers
from feedline._storage.limits import memory_budget
from feedline.errors import DataError

P = TypeVar("P")
T = TypeVar("T")
_MOST_THREADS, _BYTES_PER_THREAD = 16, 8 << 20
_PARTS_AHEAD = 2


def worked_on(
    parts: Iterator[P], work: Callable[[P], T], *, alone: int = 0
) -> Generator[tuple[P, T], None, None]:
    """Each part with its result. Threads work a little ahead, once `alone` parts are done."""
    for part in islice(parts, alone):
        yield part, work(part)
    threads = min(usable_cores(), _MOST_THREADS, max(2, memory_budget() // _BYTES_PER_THREAD))
    workers, failure = Workers(threads), None
    ahead: deque[tuple[P, Future[T]]] = deque()

    def oldest() -> tuple[P, T]:
        part, future = ahead.popleft()
        return part, future.result() if workers.running else work(part)

    try:
        while True:
            try:
                part = next(parts)
            except StopIteration:
                break
            except DataError as error:
                failure = error
                break
            ahead.append((part, workers.submit(partial(work, part))))
            if len(ahead) > threads + 1:
                yield oldest()
        while ahead:
            yield oldest()
        if failure is not None:
            raise failure
    finally:
        for _, future in ahead:
            future.cancel()
        workers.close()


def read_ahead(parts: Generator[P, None, None]) -> Generator[P, None, None]:
    """The parts, of which a thread makes the next while the caller has this one. It closes them."""
    workers, ahead = Workers(1), deque[Future[P | None]]()
    try:
        part = next(parts, None)
        while part is not None:
            while len(ahead) < _PARTS_AHEAD:
                ahead.append(workers.submit(partial(next, parts, None)))
            yield part
            future = ahead.popleft()
            part = future.result() if workers.running else next(parts, None)
    finally:
        for future in ahead:
            future.cancel()
        workers.close()
        parts.close()
