"""Chooses how a step's calls run, by trying what its measurements suggest.

The choice outlives the iteration, so later epochs start where the last one ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from feedline._core.arguments import one_of
from feedline._core.parallelism import AUTOTUNE, parallel_calls
from feedline._runtime.cores import usable_cores

THREADS, PROCESSES = "threads", "processes"
MOST_THREADS = 256
_PROCESSES_PER_CORE = 4

# Below this a call costs less than handing it to a thread; below the next, to a process.
_CHEAP_SECONDS, _WORTH_A_PROCESS_SECONDS = 20e-6, 50e-6
_TRIP_BYTES_PER_SECOND = 500e6
_SPELL_SECONDS = 0.05
_FIRST_REST_SECONDS = 2.0
_GAIN = 1.05


class Setting(NamedTuple):
    kind: str
    workers: int

    def __str__(self) -> str:
        if self == INLINE:
            return self.kind
        one = "thread" if self.kind == THREADS else "process"
        return f"{self.workers} {one if self.workers == 1 else self.kind}"


INLINE = Setting("calling thread", 1)


@dataclass
class Spell:
    """Sums over the calls of a stretch of time."""

    tasks: int = 0
    rows: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    elapsed: float = 0
    waited: float = 0
    occupied: float = 0
    """`seconds`, shared among the workers."""

    def add(self, other: Spell) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def since(self, earlier: Spell) -> Spell:
        return Spell(**{name: now - getattr(earlier, name) for name, now in vars(self).items()})

    @property
    def per_row(self) -> float:
        return self.seconds / self.rows

    @property
    def computing(self) -> float:
        """The share of a call's time in which it used a core."""
        return self.cpu_seconds / max(self.seconds, 1e-9)

    @property
    def load(self) -> float:
        """How many cores the calls kept busy."""
        return self.cpu_seconds / max(self.elapsed, 1e-9)


def tuner_for(num_parallel_calls: Any, workers: Any, step: str) -> Tuner | None:
    """From a step's arguments. None is for calls on the calling thread."""
    calls = parallel_calls(num_parallel_calls, step)
    if workers is not None:
        return Tuner(calls or AUTOTUNE, one_of(workers, "workers", step, THREADS, PROCESSES))
    return None if calls is None else Tuner(calls, None if calls == AUTOTUNE else THREADS)


class Tuner:
    def __init__(self, calls: int, kind: str | None) -> None:
        self.calls, self.kind = calls, kind
        self.setting = INLINE
        if kind is not None:
            self.setting = Setting(kind, usable_cores() if calls == AUTOTUNE else calls)
        self.row_seconds = self.row_bytes = 0.0
        self.total = Spell()
        """Of the calls that workers have made."""
        self.why_not_processes: str | None = None
        self.short_of_memory = False
        self.shipment: Any = None
        self.rows_until_timed = 0
        self._barred = False
        self._alone: Spell | None = None
        self._cheap = _CHEAP_SECONDS
        self._spell, self._warming = Spell(), 1
        self._before_trial: tuple[Setting, float] | None = None
        self._tried: set[Setting] = set()
        self._rest, self._retry_at = _FIRST_REST_SECONDS, 0.0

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
        return self.setting if self._before_trial is None else self._before_trial[0]

    def bar_processes(self, reason: str) -> None:
        """The function cannot run elsewhere. The reason ends 'It stays on threads, because'."""
        self.why_not_processes, self._barred, self.shipment = reason, True, None
        if self.setting.kind == PROCESSES:
            trial, self._before_trial = self._before_trial, None
            was = trial[0] if trial else self.setting
            self._choose(Setting(THREADS, was.workers))

    def timed_inline(self, seconds: float, cpu_seconds: float) -> None:
        """One call on the calling thread, where nothing of ours disturbs its timing."""
        if self._warming and seconds < _SPELL_SECONDS:
            self._warming = 0  # A first call pays for imports and cold caches.
            return
        spell = self._spell
        spell.add(Spell(1, 1, seconds, cpu_seconds))
        if self.row_seconds and seconds < self._cheap:
            self.rows_until_timed = 512
        if spell.rows >= 16 or spell.seconds > 16 * self._cheap:
            self._spell, self.row_seconds = Spell(), spell.per_row
            if spell.per_row > self._cheap:
                self._alone = spell
                cores = usable_cores()
                self._choose(Setting(THREADS, cores if spell.computing > 0.5 else max(cores, 8)))

    def weighed(self, row_bytes: float) -> None:
        # A large row is remembered for a while: too small a guess would break the budget.
        self.row_bytes = max(row_bytes, 0.9 * self.row_bytes + 0.1 * row_bytes)

    def record(self, task: Spell, setting: Setting | None) -> Spell | None:
        """Takes in one task. Returns the spell that it completes, if it does."""
        old = self.row_seconds or task.per_row
        self.row_seconds = 0.75 * old + 0.25 * task.per_row
        self.total.add(task)
        if setting != self.setting:
            return None
        if self._warming > 0:
            self._warming -= 1
            return None
        spell = self._spell
        spell.add(task)
        if spell.elapsed < _SPELL_SECONDS or spell.tasks < 3 * self.setting.workers:
            return None
        self._spell = Spell()
        return spell

    def review(self, spell: Spell, cores: int) -> None:
        """Keeps or undoes the last change, and tries the next. `cores` is this step's share."""
        if self.calls != AUTOTUNE:
            return
        rate = spell.rows / spell.elapsed
        trial, self._before_trial = self._before_trial, None
        if trial is not None and rate < _GAIN * trial[1]:
            if self.setting.kind != trial[0].kind:
                self.why_not_processes = "processes were tried, and were no faster"
            self._choose(trial[0])
        elif self.kind is None and self._is_cheap(spell):
            self._choose(INLINE)
        elif self._computes and self.setting.workers > cores:
            self._choose(self.setting._replace(workers=cores))
        else:
            self._try_next(spell, cores, rate)

    @property
    def _computes(self) -> bool:
        return self._alone is not None and self._alone.computing > 0.8

    def _is_cheap(self, spell: Spell) -> bool:
        if spell.per_row < 0.75 * _CHEAP_SECONDS:
            return True
        # Threads gain it nothing if it holds the GIL, and it may be too quick for a process.
        is_brief = self._computes and spell.cpu_seconds < _WORTH_A_PROCESS_SECONDS * spell.rows
        if is_brief and spell.load < 1.1 and spell.waited > 0.1 * spell.elapsed:
            self._cheap = 1.5 * _WORTH_A_PROCESS_SECONDS
            return True
        return False

    def _try_next(self, spell: Spell, cores: int, rate: float) -> None:
        if self._tried and monotonic() > self._retry_at:
            # A trial may have met a busy moment. Each failure doubles the time to the next.
            self._tried.clear()
            self._rest *= 2
        for setting in self._candidates(spell, cores):
            if setting != self.setting and setting not in self._tried:
                self._tried.add(setting)
                self._retry_at = monotonic() + self._rest
                self._before_trial = self.setting, rate
                self._choose(setting)
                return

    def _candidates(self, spell: Spell, cores: int) -> Iterator[Setting]:
        kind, workers = self.setting
        starved = spell.waited > 0.05 * spell.elapsed
        idle_cores = spell.load < 0.75 * cores
        if starved and workers < cores:
            yield Setting(kind, cores)
        if starved and idle_cores and not (self._computes and spell.computing > 0.2):
            most = MOST_THREADS if kind == THREADS else _PROCESSES_PER_CORE * cores
            yield Setting(kind, min(most, workers * (4 if spell.load < 0.2 else 2)))
        # A function that holds the GIL also slows down a caller that never has to wait for it.
        contends = self._computes and spell.computing < 0.7
        if self.kind is None and kind == THREADS and idle_cores and (starved or contends):
            alone = self._alone or spell
            waits = alone.computing < 0.5
            count = cores * (_PROCESSES_PER_CORE if waits else 1)
            # A few processes cannot wait for as many things at once as many threads do.
            too_few = waits and count * spell.elapsed < alone.per_row * spell.rows
            if spell.load > (0.7 if waits else 0.2) and not too_few and self._worth_sending(spell):
                yield Setting(PROCESSES, count)
            elif self._computes:
                yield Setting(THREADS, 1)

    def _worth_sending(self, spell: Spell) -> bool:
        cpu_seconds = spell.cpu_seconds / spell.rows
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
        self._spell, self._warming = Spell(), warming
        self.setting, self.rows_until_timed = setting, 0
