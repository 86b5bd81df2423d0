"""How many calls may run at once, and how a thread learns that its work is no longer wanted."""

import threading
from typing import Any

import numpy as np

from feedline._core.arguments import whole_number

AUTOTUNE = -1
"""Lets Feedline measure and choose. It has the value of `tf.data.AUTOTUNE`."""

_MOST_CALLS = 1024


def parallel_calls(value: Any, step: str) -> int | None:
    """A `num_parallel_calls` argument: None, `AUTOTUNE` or a count."""
    if value is None:
        return None
    if is_autotune(value):
        return AUTOTUNE
    return whole_number(value, "num_parallel_calls", step, most=_MOST_CALLS)


def is_autotune(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and int(value) == AUTOTUNE


class Abandoned(BaseException):
    """Unwinds a background thread whose iterator has been closed."""


class StopFlag:
    """Set when the threads that share it are to stop."""

    requested = False


class _ThisThread(threading.local):
    """The current thread's stop flag. That of a user's thread is never set."""

    halt = StopFlag()


this_thread = _ThisThread()


def stop_if_abandoned() -> None:
    if this_thread.halt.requested:
        raise Abandoned
