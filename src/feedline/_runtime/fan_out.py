"""Spreads one loop of a built-in step over the cores."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from weakref import WeakKeyDictionary, finalize

from feedline._runtime.limits import usable_cores
from feedline._runtime.read_ahead import current_read
from feedline._runtime.threads import Workers

# Rows differ in cost, so a thread takes only this part of its share of what is left.
_PIECES_PER_SHARE = 4
_PATIENCE_SECONDS = 1

_turns: WeakKeyDictionary[Workers, threading.Lock] = WeakKeyDictionary()


class FanOut:
    """One iteration's threads for `fan_out`. Most iterations need none, so they are made late."""

    def __init__(self) -> None:
        # Re-entrant, since the garbage collector may close an iterator at any point.
        self._lock = threading.RLock()
        self._workers: Workers | None = None
        self._cores, self._closed = 1, False

    def each(self, fn: Callable[[int, int], object], count: int) -> None:
        workers = self._workers or self._first_workers()
        fan_out(fn, count, workers, self._cores if workers.usable and not self._closed else 1)

    def _first_workers(self) -> Workers:
        with self._lock:
            if self._workers is None:
                self._cores = usable_cores()
                self._workers = Workers(self._cores - 1)
                # A run that only takes a look is dropped, not closed.
                finalize(self, self._workers.close)
            return self._workers

    def close(self) -> None:
        self._closed = True
        if self._workers is not None:
            self._workers.close()


def fan_out(fn: Callable[[int, int], object], count: int, helpers: Workers, threads: int) -> None:
    """Calls `fn(start, stop)` over `range(count)`, here and on whichever helpers are free.

    The caller works too and waits only for pieces that have begun, so nesting cannot deadlock.
    """
    pieces, lock = _pieces(count, threads), threading.Lock()
    failures: dict[int, BaseException] = {}
    turn = ExitStack()

    def work() -> None:
        while not failures:
            with lock:
                piece = next(pieces, None)
                if piece is None or piece[1] == count:
                    turn.close()
            if piece is None:
                return
            try:
                fn(*piece)
            except BaseException as error:
                failures[piece[0]] = error

    # Blocks that are read ahead take turns. Side by side they would crowd the cores, and all come
    # late together. Work that the consumer is waiting for does not queue, nor does a nested loop.
    queues = threads > 1 and current_read.get() is not None
    outer = current_read.set(None)
    try:
        if queues:
            _wait_for_turn(helpers, turn)
        futures = [helpers.submit(work) for _ in range(min(threads, count) - 1)]
        work()
    except BaseException as error:
        failures[-1] = error  # Ctrl-C between two pieces: the helpers must stop too.
        raise
    finally:
        with lock:
            turn.close()
        current_read.reset(outer)
    for future in [future for future in futures if not future.cancel()]:
        future.result()
    if failures:
        # Pieces begin in order, so every one before the first failure has run. Ctrl-C goes first.
        try:
            raise failures[min(failures, key=lambda s: (isinstance(failures[s], Exception), s))]
        finally:
            failures.clear()  # Their tracebacks hold it, a cycle that would keep the whole block.


def _wait_for_turn(helpers: Workers, turn: ExitStack) -> None:
    """Not for ever: the garbage collector may make the turn's holder wait for this thread."""
    lock = _turns.setdefault(helpers, threading.Lock())
    if lock.acquire(timeout=_PATIENCE_SECONDS):
        turn.callback(lock.release)


def _pieces(count: int, threads: int) -> Iterator[tuple[int, int]]:
    """They shrink towards the end, so that the threads finish together."""
    start = 0
    while start < count:
        stop = start + max(1, (count - start) // (threads * _PIECES_PER_SHARE))
        yield start, stop
        start = stop
