"""`seed_globals=True`: the global generators of Python, NumPy and PyTorch, seeded for each row.

All threads of a process share those generators. So no other thread may draw during a call, the
training loop's included, and a call that would run beside that loop goes to another process.
"""

import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._core.values import own
from feedline._kernels.hashing import combine
from feedline._runtime.executors.tuner import INLINE, PROCESSES, THREADS, Setting, Tuner

_one_at_a_time = threading.RLock()


def global_states() -> list[Any]:
    """Python's, NumPy's, and PyTorch's for the CPU if that is loaded."""
    states = [random.getstate(), np.random.get_state(legacy=False)]  # noqa: NPY002
    torch = sys.modules.get("torch")
    return [*states, torch.default_generator.get_state()] if torch else states


def call_seeded(call: Callable[[Any, Any], Any], element: Any, key: Any) -> Any:
    """`call(element, key)`, after which the generators are as they were."""
    with _one_at_a_time:
        (python, numpy, *others), torch = global_states(), sys.modules.get("torch")
        # From one seed, all three would give the same numbers.
        seeds = [combine(int(key), purpose) for purpose in (100, 101, 102)]
        try:
            random.seed(seeds[0])
            np.random.seed(divmod(seeds[1], 2**32))  # noqa: NPY002
            if torch:
                torch.default_generator.manual_seed(seeds[2])
                return call(element, key)
            result = call(own(element), key)
            # A function that has just imported PyTorch has drawn from it unseeded.
            return call_seeded(call, element, key) if sys.modules.get("torch") else result
        finally:
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002
            if torch:
                torch.default_generator.set_state(*others)


def seeding_tuner(asked: Tuner | None, workers: str | None) -> Tuner | None:
    """Where the calls run. Threads would have to take turns, so the step starts none."""
    if workers == THREADS:
        return None
    return _MainThreadOrProcess() if asked is None else Tuner(asked.calls, PROCESSES)


class _MainThreadOrProcess(Tuner):
    """Calls stay on the main thread. Those of another, as under `prefetch`, go to a process."""

    def __init__(self) -> None:
        super().__init__(1, PROCESSES)

    def __reduce__(self) -> Any:
        return _MainThreadOrProcess, ()

    def __str__(self) -> str:
        return "main thread, or 1 process"

    @property
    def setting(self) -> Setting:
        is_main = threading.current_thread() is threading.main_thread()
        return INLINE if is_main else Setting(PROCESSES, 1)

    @setting.setter
    def setting(self, _: Setting) -> None:
        """There is nothing to choose."""

    def timed_inline(self, seconds: float, cpu_seconds: float) -> None:
        """Cheap calls must not come to run untimed, which they would do on any thread."""
