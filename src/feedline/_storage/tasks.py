"""Calls that wait for a store, on threads of their own, and their retries."""

from __future__ import annotations

import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from feedline._core.parallelism import StopFlag, stop_if_abandoned, this_thread

T = TypeVar("T")
U = TypeVar("U")

AT_ONCE = 16
POLL_SECONDS = 0.05
"""How soon a thread that waits sees that its work is no longer wanted."""
TRIES, FIRST_PAUSE, LONGEST_PAUSE, PATIENCE = 12, 0.05, 15.0, 120.0
# By name, for each store has error types of its own, in packages that may not be installed.
_CONNECTION_ERRORS = {
    "ConnectionError",
    "TimeoutError",
    "ClientConnectionError",
    "ClientPayloadError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "TransportError",
}
_NEVER_CONNECTED = {"ClientConnectorError", "EndpointConnectionError", "ConnectionRefusedError"}
_jitter = random.SystemRandom()  # Ranks that seed alike must not all come back at once.


class Task(Generic[T]):
    """One call, which starts at once on a thread that ends with it."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call, self._halt, self._process = call, StopFlag(), os.getpid()
        self._values, self._errors = list[T](), list[BaseException]()
        self._thread = threading.Thread(target=self._run, name="feedline-fetch", daemon=True)
        with suppress(RuntimeError):  # Where no thread can start, `result` makes the call.
            self._thread.start()

    def _run(self) -> None:
        this_thread.halt = self._halt
        try:
            self._values.append(self._call())
        except BaseException as error:
            self._errors.append(error)

    def _is_running(self) -> bool:
        return self._process == os.getpid() and self._thread.is_alive()

    def result(self) -> T:
        while self._is_running():
            self._thread.join(POLL_SECONDS)
            stop_if_abandoned()
        if self._errors:
            raise self._errors.pop()
        return self._values[0] if self._values else self._call()

    def cancel(self) -> None:
        self._halt.requested = True

    def join(self, deadline: float) -> None:
        if self._is_running() and self._thread is not threading.current_thread():
            self._thread.join(max(0, deadline - time.monotonic()))


def concurrently(
    call: Callable[[T], U], items: Iterable[T], at_once: int = AT_ONCE
) -> Generator[U, None, None]:
    """As `map`, with some calls under way ahead of need. Closing it cancels those."""
    if at_once <= 1:
        yield from map(call, items)
        return
    tasks = deque[Task[U]]()
    try:
        for item in items:
            tasks.append(Task(partial(call, item)))
            if len(tasks) == at_once:
                yield _oldest_result(tasks)
        while tasks:
            yield _oldest_result(tasks)
    finally:
        for task in tasks:
            task.cancel()
        # A thread that is in native code when the interpreter shuts down aborts the process.
        deadline = time.monotonic() + 1
        for task in tasks:
            task.join(deadline)


def on_new_thread(call: Callable[[], T]) -> T:
    (result,) = concurrently(lambda _: call(), [None])
    return result


def _oldest_result(tasks: deque[Task[T]]) -> T:
    result = tasks[0].result()
    tasks.popleft()  # Only now, so that it is cancelled if the wait is interrupted.
    return result


def retried(call: Callable[[], T], *, is_first_contact: bool = False) -> T:
    """Calls again, after pauses that double, while the store is busy or the connection breaks.

    At the first contact, a host that takes no connection is more likely misspelt than busy.
    """
    deadline = time.monotonic() + PATIENCE
    for attempt in range(TRIES - 1):
        try:
            return call()
        except Exception as error:
            pause = _pause_asked_for(error)
            if pause is None:
                pause = min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            again = time.monotonic() + pause
            if again > deadline or not _may_pass(error, is_first_contact):
                raise
        while (left := again - time.monotonic()) > 0:
            stop_if_abandoned()
            time.sleep(min(left, POLL_SECONDS))
    return call()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a store's error, if there is one."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        elif type(cause).__module__.startswith("gcsfs"):
            status = getattr(cause, "code", None)
        else:  # aiohttp; or httpx, requests and Azure
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _may_pass(error: BaseException, is_first_contact: bool) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 429) or (status >= 500 and status not in (501, 505))
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return bool(kinds & _CONNECTION_ERRORS) and not (is_first_contact and kinds & _NEVER_CONNECTED)


def _pause_asked_for(error: BaseException) -> float | None:
    """The seconds in a Retry-After header."""
    for cause in _causes(error):
        seconds = str((getattr(cause, "headers", None) or {}).get("Retry-After"))
        if seconds.isdecimal():
            return float(seconds)
    return None
