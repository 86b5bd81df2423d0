"""Chooses how a step's calls run, by trying what its measurements suggest.

The choice outlives the iteration, so later epochs start where the last one ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from feedline._core.arguments import one_of
from feedline._core.parallelism import AUTOTUNE, parallel_calls
from feedline._runtime.limits import usable_cores

THREADS, PROCESSES = "threads", "processes"
MOST_THREADS = 256
_PROCESSES_PER_CORE = 4

# Below this a call costs less than handing it to a thread; below the next, to a process.
_CHEAP_SECONDS, _WORTH_A_PROCESS_SECONDS = 20e-6, 50e-6
_TRIP_BYTES_PER_SECOND = 500e6
_INTERVAL_SECONDS = 0.05
_GAIN = 1.05
# On the calling thread so many calls are timed, and if they are cheap, none for a while.
_TIMED_CALLS, _UNTIMED_SECONDS = 16, 0.25
# One interval may have met a busy moment. So many in a row must call for another kind of worker.
_AGREEING_INTERVALS = 3
# A trial that failed is made again after a rest, which doubles, and dwarfs the trial.
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS, _REST_PER_TRIAL = 2.0, 300.0, 50


class Setting(NamedTuple):
    """A kind of worker, and how many of them."""

    kind: str
    workers: int

    def __str__(self) -> str:
        if self == INLINE:
            return self.kind
        one = "thread" if self.kind == THREADS else "process"
        return f"{self.workers} {one if self.workers == 1 else self.kind}"


INLINE = Setting("calling thread", 1)


@dataclass
class CallStats:
    """What the calls of a step cost, summed over one task or over an interval of time."""

    tasks: int = 0
    rows: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    elapsed: float = 0
    waited: float = 0
    occupied: float = 0
    """`seconds`, shared among the workers."""

    def add(self, other: CallStats) -> None:
        ours = vars(self)
        for name, value in vars(other).items():
            ours[name] += value

    def since(self, earlier: CallStats) -> CallStats:
        return CallStats(**{name: now - getattr(earlier, name) for name, now in vars(self).items()})

    @property
    def per_row(self) -> float:
        return self.seconds / self.rows

    @property
    def cpu_per_row(self) -> float:
        return self.cpu_seconds / self.rows

    @property
    def rate(self) -> float:
        return self.rows / self.elapsed

    @property
    def starved(self) -> bool:
        """Whether the caller had to wait for results."""
        return self.waited > 0.05 * self.elapsed

    @property
    def computing(self) -> float:
        """The share of a call's time in which it used a core."""
        return self.cpu_seconds / max(self.seconds, 1e-9)

    @property
    def load(self) -> float:
        """How many cores the calls kept busy."""
        return self.cpu_seconds / max(self.elapsed, 1e-9)


@dataclass
class _Trial:
    """A change of setting that has yet to prove faster than the one `before`."""

    before: Setting
    rate_before: float
    seconds: float = 0
    chances: int = 2
    """Its first interval may pay for starting workers, or span the end of an epoch."""


def tuner_for(num_parallel_calls: Any, workers: Any, step: str) -> Tuner | None:
    """From a step's arguments. None is for calls on the calling thread."""
    calls = parallel_calls(num_parallel_calls, step)
    if workers is not None:
        return Tuner(calls or AUTOTUNE, one_of(workers, "workers", step, THREADS, PROCESSES))
    return None if calls is None else Tuner(calls, None if calls == AUTOTUNE else THREADS)


class Tuner:
    """Measures one step's calls and, under `AUTOTUNE`, chooses its `setting`."""

    def __init__(self, calls: int, kind: str | None) -> None:
        self.calls, self.kind = calls, kind
        self.setting = INLINE
        if kind is not None:
            self.setting = Setting(kind, usable_cores() if calls == AUTOTUNE else calls)
        self.row_seconds = self.row_bytes = 0.0
        self.total = CallStats()
        """Of the calls that workers have made."""
        self.why_not_processes: str | None = None
        self.short_of_memory = False
        self.shared_pickle: Any = None
        """The function as worker processes last got it."""
        self.untimed_until = 0.0
        """Until then, by `perf_counter`, calls stay on the calling thread and are not timed."""
        self._barred = False
        self._slow: list[CallStats] = []
        self._alone: CallStats | None = None
        self._cheap = _CHEAP_SECONDS
        self._stats, self._warming = CallStats(), 1
        self._trial: _Trial | None = None
        self._tried: set[Setting] = set()
        self._suggested = 0
        self._rest, self._rest_left = _FIRST_REST_SECONDS, 0.0

    def __reduce__(self) -> Any:
        return Tuner, (self.calls, self.kind)

    def __str__(self) -> str:
        """What was asked for."""
        if self.calls != AUTOTUNE:
            return str(self.setting)
        return f"tuned {self.kind or 'workers'}"

    @property
    def settled(self) -> Setting:
        """The setting, or the one before it while that is on trial."""
        return self.setting if self._trial is None else self._trial.before

    def bar_processes(self, reason: str) -> None:
        """The function cannot run elsewhere. The reason ends 'It stays on threads, because'."""
        self.why_not_processes, self._barred, self.shared_pickle = reason, True, None
        if self.setting.kind == PROCESSES:
            workers, self._trial = self.settled.workers, None
            self._choose(Setting(THREADS, workers))

    @property
    def rows_to_time(self) -> int:
        """How many calls to time in one go: just one, unless they have been cheap."""
        return _TIMED_CALLS if 0 < self.row_seconds <= self._cheap else 1

    def timed_inline(self, seconds: float, cpu_seconds: float) -> None:
        """One call on the calling thread, where nothing of ours disturbs its timing."""
        stats = self._stats
        stats.add(CallStats(1, 1, seconds, cpu_seconds))
        if stats.rows < _TIMED_CALLS and stats.seconds < _TIMED_CALLS * self._cheap:
            return
        self._stats, self.row_seconds = CallStats(), stats.per_row
        if stats.per_row <= self._cheap:
            self._slow, self.untimed_until = [], perf_counter() + _UNTIMED_SECONDS
            return
        self._slow.append(stats)
        if len(self._slow) == _AGREEING_INTERVALS or seconds > _INTERVAL_SECONDS:
            # A first call pays for imports and cold caches, and noise only ever looks like waiting.
            alone = max(self._slow[1:] or self._slow, key=lambda slow: slow.computing)
            self._slow, self._alone, cores = [], alone, usable_cores()
            self._tried &= {INLINE}
            self._choose(Setting(THREADS, cores if alone.computing > 0.5 else max(cores, 8)))

    def weighed(self, row_bytes: float) -> None:
        # A large row is remembered for a while: too small a guess would break the budget.
        self.row_bytes = max(row_bytes, 0.9 * self.row_bytes + 0.1 * row_bytes)

    def record(self, task: CallStats, setting: Setting | None) -> CallStats | None:
        """Takes in one task. Returns the sums of the interval that it completes, if it does."""
        old = self.row_seconds or task.per_row
        self.row_seconds = 0.75 * old + 0.25 * task.per_row
        self.total.add(task)
        if setting != self.setting:
            return None
        if self._warming > 0:
            self._warming -= 1
            return None
        stats = self._stats
        stats.add(task)
        if stats.elapsed < _INTERVAL_SECONDS or stats.tasks < 3 * self.setting.workers:
            return None
        self._stats = CallStats()
        return stats

    def review(self, stats: CallStats, cores: int) -> None:
        """Keeps or undoes the last change, and tries the next. `cores` is this step's share."""
        if self.calls != AUTOTUNE:
            return
        self._rest_left -= stats.elapsed
        if self._trial is not None and not self._passes(self._trial, stats):
            return
        if self.kind is None and self._is_cheap(stats):
            self._choose(INLINE)
        elif self._computes and self.setting.workers > cores:
            self._choose(self.setting._replace(workers=cores))
        else:
            self._try_next(stats, cores)

    def _passes(self, trial: _Trial, stats: CallStats) -> bool:
        """Ends the trial, if it has won or has had its chances."""
        if stats.rate >= _GAIN * trial.rate_before:
            self._trial = None
            return True
        trial.seconds += stats.elapsed
        trial.chances -= 1
        if not trial.chances:
            if self.setting.kind == PROCESSES != trial.before.kind:
                self.why_not_processes = "processes were tried, and were no faster"
            self._trial, self._rest_left = None, max(self._rest, _REST_PER_TRIAL * trial.seconds)
            self._choose(trial.before)
        return False

    @property
    def _computes(self) -> bool:
        return self._alone is not None and self._alone.computing > 0.8

    def _is_cheap(self, stats: CallStats) -> bool:
        """If so, it must from now on be clearly slower to get workers again."""
        if stats.per_row < 0.75 * _CHEAP_SECONDS:
            self._cheap = max(self._cheap, 1.5 * _CHEAP_SECONDS)
            return True
        # Threads gain it nothing if it holds the GIL, and it may be too quick for a process.
        is_brief = self._computes and stats.cpu_per_row < _WORTH_A_PROCESS_SECONDS
        if is_brief and stats.load < 1.1 and stats.waited > 0.1 * stats.elapsed:
            self._cheap = 1.5 * _WORTH_A_PROCESS_SECONDS
            return True
        return False

    def _has_changed(self, stats: CallStats) -> bool:
        """Whether a function that computed now waits, or one that waited no longer does."""
        if self._alone is None:
            return False
        if self._computes:
            return stats.starved and stats.load < 0.2 and stats.computing < 0.2
        if stats.rate > 4 * self.setting.workers / self._alone.per_row:
            return True
        return stats.cpu_per_row > 4 * max(self._alone.cpu_per_row, _WORTH_A_PROCESS_SECONDS)

    def _try_next(self, stats: CallStats, cores: int) -> None:
        if self._tried and self._rest_left < 0:
            self._tried.clear()
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)
        known = {self.setting, *self._tried}
        setting = next((s for s in self._candidates(stats, cores) if s not in known), None)
        is_other_kind = setting is not None and setting.kind != self.setting.kind
        self._suggested = self._suggested + 1 if is_other_kind else 0
        if setting is None or (is_other_kind and self._suggested < _AGREEING_INTERVALS):
            return
        self._tried.add(setting)
        self._rest_left = max(self._rest_left, self._rest)
        self._trial = None if setting is INLINE else _Trial(self.setting, stats.rate)
        self._choose(setting)

    def _candidates(self, stats: CallStats, cores: int) -> Iterator[Setting]:
        kind, workers = self.setting
        starved, idle_cores = stats.starved, stats.load < 0.75 * cores
        if self._has_changed(stats):
            yield INLINE  # To be timed anew.
        if starved and workers < cores:
            yield Setting(kind, cores)
        if starved and idle_cores and not self._computes:
            most = MOST_THREADS if kind == THREADS else _PROCESSES_PER_CORE * cores
            yield Setting(kind, min(most, workers * (4 if stats.load < 0.2 else 2)))
        if self.kind is None and kind == PROCESSES and not self._worth_sending(stats):
            yield Setting(THREADS, workers)
        # A function that holds the GIL also slows down a caller that never has to wait for it.
        contends = self._computes and stats.computing < 0.7
        if self.kind is None and kind == THREADS and idle_cores and (starved or contends):
            alone = self._alone or stats
            waits = alone.computing < 0.5
            count = cores * (_PROCESSES_PER_CORE if waits else 1)
            # A few processes cannot wait for as many things at once as many threads do.
            too_few = waits and count * stats.elapsed < alone.per_row * stats.rows
            if stats.load > (0.7 if waits else 0.2) and not too_few and self._worth_sending(stats):
                yield Setting(PROCESSES, count)
            elif self._computes:
                yield Setting(THREADS, 1)

    def _worth_sending(self, stats: CallStats) -> bool:
        cpu_seconds = stats.cpu_per_row
        if self._barred:
            return False
        if usable_cores() == 1:
            self.why_not_processes = "this process may use only one core"
        elif cpu_seconds < _WORTH_A_PROCESS_SECONDS:
            self.why_not_processes = "a call computes too briefly to be worth the trip"
        elif self.row_bytes > cpu_seconds * _TRIP_BYTES_PER_SECOND:
            self.why_not_processes = (
                f"sending {self.row_bytes / 1e6:,.2f} MB a call would cost more than the call"
            )
        else:
            return True
        return False

    def _choose(self, setting: Setting) -> None:
        # The first tasks in processes still overlap with those that threads took meanwhile.
        warming = setting.workers * (4 if setting.kind == PROCESSES else 1)
        self._stats, self._warming = CallStats(), warming
        self.setting, self.untimed_until, self._suggested = setting, 0.0, 0
