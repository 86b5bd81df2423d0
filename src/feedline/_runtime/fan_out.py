"""Spreads one loop of a built-in step over the cores."""

import threading
from collections.abc import Callable
from concurrent.futures import wait

from feedline._runtime.threads import Workers

# Rows differ in cost, so each thread comes back for more several times.
_PIECES_PER_THREAD = 8


def fan_out(fn: Callable[[int, int], object], count: int, helpers: Workers, threads: int) -> None:
    """Calls `fn(start, stop)` over `range(count)`, here and on whichever helpers are free.

    The caller works too and waits only for pieces that have begun, so nesting cannot deadlock.
    """
    size = max(1, count // (threads * _PIECES_PER_THREAD))
    starts, lock = iter(range(0, count, size)), threading.Lock()
    failures: dict[int, BaseException] = {}

    def work() -> None:
        while not failures:
            with lock:
                start = next(starts, None)
            if start is None:
                return
            try:
                fn(start, min(start + size, count))
            except BaseException as error:
                failures[start] = error

    futures = [helpers.submit(work) for _ in range(min(threads, count) - 1)]
    work()
    wait([future for future in futures if not future.cancel()])
    if failures:
        # Pieces begin in order, so every one before the first failure has run. Ctrl-C goes first.
        raise failures.pop(min(failures, key=lambda s: (isinstance(failures[s], Exception), s)))
