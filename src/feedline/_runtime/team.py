"""The threads that run users' code for one iteration. They are asked to stop, never waited for
without limit: a function may not return."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

from feedline._core.parallelism import Abandoned, Halt, this_thread
from feedline._runtime.limits import in_flight_bytes
from feedline.errors import FeedlineError

T = TypeVar("T")

_GRACE_SECONDS = 0.5
_STEPS_KEPT = 32


class Threads:
    """Threads that stop together."""

    holds_elements = True

    def __init__(self) -> None:
        self.halt = Halt()
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()
        _open.add(self)

    @property
    def inherited(self) -> bool:
        """True in a forked child, which has none of the threads."""
        return self._process != os.getpid()

    def refuse_if_inherited(self, step: str) -> None:
        if self.inherited:
            raise FeedlineError(
                f"{step} cannot go on in a forked process: its workers stayed in the parent.\n"
                "  Start a new iteration after the fork; load_state_dict picks up where this stood."
            )

    def spawn(self, target: Callable[[], None], name: str) -> bool:
        """False if the system has no thread to give."""
        arguments = (target, self.halt)
        thread = threading.Thread(target=_run, args=arguments, name=f"feedline-{name}", daemon=True)
        self._threads.append(thread)  # First, since Ctrl-C may come while `start` waits for it.
        try:
            thread.start()
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # It upset a lock within `start`.
                raise error.__context__ from None
            self._threads.remove(thread)
            return False
        return True

    def forget_ended(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]

    def wake(self) -> None:
        """Makes idle threads see `halt`. It may be called twice."""

    def release(self) -> None:
        """Lets go of what the threads used, once they have ended or have been given up."""

    def join(self, deadline: float) -> None:
        for thread in self._others():
            thread.join(max(0, deadline - monotonic()))

    def _others(self) -> list[threading.Thread]:
        # The garbage collector may close an iterator on one of its own threads.
        this = threading.current_thread()
        return [thread for thread in self._threads if thread is not this and thread.is_alive()]

    def close(self) -> None:
        close_together([self])


def _run(target: Callable[[], None], halt: Halt) -> None:
    this_thread.halt = halt
    with suppress(Abandoned):
        target()


def close_together(groups: Iterable[Threads]) -> None:
    running = [group for group in groups if not group.halt.requested and not group.inherited]
    try:
        _stop(running)
        deadline = monotonic() + _GRACE_SECONDS
        for group in running:
            group.join(deadline)
    except KeyboardInterrupt:
        _stop(running)  # Nobody else will: a group that has been asked to halt counts as closed.
        raise
    finally:
        for group in running:
            group.release()


def _stop(groups: list[Threads]) -> None:
    for group in groups:
        group.halt.requested = True
    for group in groups:
        group.wake()


class Team:
    """What the parallel steps of one iteration share: their end, the memory and the cores."""

    def __init__(self) -> None:
        self.closed = False
        self.among = 1
        """How many teams share the memory."""
        self.loads: dict[int, float] = {}
        """The cores that each step has lately kept busy."""
        self._groups: WeakSet[Threads] = WeakSet()
        self._steps: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        # `interleave` may open steps without number, and the older ones must end.
        self._recent: deque[Any] = deque(maxlen=_STEPS_KEPT)
        self._lock = threading.RLock()

    def join(self, group: Threads) -> None:
        with self._lock:
            self._groups.add(group)
        if self.closed:
            group.close()

    def one_for(self, step: Any, make: Callable[[], T]) -> T:
        with self._lock:
            made: T | None = self._steps.get(step)
            if made is None:
                made = self._steps[step] = make()
                self._recent.append(made)
            return made

    def bytes_each(self) -> int:
        with self._lock:
            holders = sum(g.holds_elements and not g.halt.requested for g in self._groups)
        return in_flight_bytes() // (max(1, holders) * self.among)

    def close(self) -> None:
        self.closed = True
        with self._lock:
            groups = list(self._groups) if self._groups else None
        if groups:
            close_together(groups)
        self._recent.clear()


_open: WeakSet[Threads] = WeakSet()


@atexit.register
def _close_all() -> None:
    close_together(list(_open))
