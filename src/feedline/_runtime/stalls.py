"""Reports a call of a user's function that does not return.

A thread looks at the others' stacks now and then, so the calls themselves pay nothing.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from types import FrameType, SimpleNamespace
from typing import NamedTuple

from feedline._core.origin import warn
from feedline._core.user_code import WATCHED, innermost_watched
from feedline._runtime.limits import stall_seconds
from feedline._runtime.threads import ThreadGroup

_Call = tuple[FrameType, int]
_reported: dict[_Call, object] = {}
"""Every iteration's monitor sees every thread, and only one may speak."""


class _Seen(NamedTuple):
    """A call in progress: what gives its step and row, and where it stands."""

    describe: Callable[[], tuple[str, str]]
    place: str


class StallMonitor(ThreadGroup):
    """Warns of each call of a user's function that takes longer than `stall_seconds`."""

    holds_elements = False

    def __init__(self) -> None:
        super().__init__()
        self._patience = stall_seconds()
        self._woken: SimpleQueue[None] = SimpleQueue()

    def start(self) -> None:
        self.spawn(self._watch, "watch")

    def wake(self) -> None:
        self._woken.put(None)

    def _watch(self) -> None:
        since: dict[_Call, float] = {}
        try:
            while not self.halt.requested:
                try:
                    self._woken.get(timeout=min(self._patience / 4, threading.TIMEOUT_MAX / 2))
                except Empty:
                    since = self._look(since)
        finally:
            for call in since:
                _reported.pop(call, None)

    def _look(self, since: dict[_Call, float]) -> dict[_Call, float]:
        now, calls = monotonic(), _calls_in_progress()
        for call in since.keys() - calls.keys():
            _reported.pop(call, None)
        since = {call: since.get(call, now) for call in calls}
        late = [call for call in calls if now - since[call] >= self._patience]
        new = [call for call in late if call not in _reported]
        # When a server hangs, hundreds of threads do, and one warning is enough.
        if new and all(_reported.setdefault(call, self) is self for call in new):
            first = min(new, key=lambda call: (since[call], call[1]))
            step, source = calls[first].describe()
            others = f" So have {len(new) - 1:,} more calls." if len(new) > 1 else ""
            warn(
                f"{step} has been on {source} for {now - since[first]:.3g} s, "
                f"{calls[first].place}.{others}\n  Feedline goes on waiting. If a call may take "
                "so long, raise FEEDLINE_STALL_SECONDS."
            )
        return since


def _calls_in_progress() -> dict[_Call, _Seen]:
    """Each thread's innermost call, and where it stands."""
    calls: dict[_Call, _Seen] = {}
    for top in sys._current_frames().values():
        if (frame := innermost_watched(top)) is None:
            continue
        mark, at = WATCHED[frame.f_code], SimpleNamespace(**frame.f_locals)
        try:
            row = mark.row(at)
        except AttributeError:  # It has not come to its first call.
            continue
        if row is not None:
            here = f"now in {top.f_code.co_name} at {top.f_code.co_filename}:{top.f_lineno}"
            calls[frame, row] = _Seen(partial(mark.describe, at), mark.place or here)
    return calls
