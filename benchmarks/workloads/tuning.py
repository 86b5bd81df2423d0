"""AUTOTUNE against every setting by hand, on four kinds of function."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload, scalable
from feedline._runtime.limits import usable_cores

BATCH = 64
CORES = usable_cores()
_ANGLES = np.linspace(0, 1, 30_000)


def trivial(x: Any) -> Any:
    return x + 1


def releases_gil(x: Any) -> Any:
    return np.sin(_ANGLES + x).sum()


def pure_python(x: Any) -> Any:
    """About 200 microseconds."""
    total = 0
    for i in range(5000):
        total += i * i
    return x + total % 7


def sleeps(x: Any) -> Any:
    time.sleep(0.005)
    return x


def feedline(fn: Callable[..., Any], rows: int, calls: Any, workers: Any, _: Path) -> Epoch:
    batches = fl.range(rows).map(fn, calls, workers=workers).batch(BATCH)
    return lambda: batches


class Mapped:
    def __init__(self, fn: Callable[..., Any], rows: int) -> None:
        self.fn, self.rows = fn, rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> Any:
        return self.fn(row)


def data_loader(fn: Callable[..., Any], rows: int, workers: int, _: Path) -> Epoch:
    from torch.utils.data import DataLoader

    kept = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(Mapped(fn, rows), BATCH, num_workers=workers, **kept)
    return lambda: loader


def against_hand(
    fn: Callable[..., Any], rows: int, settings: list[tuple[int | None, str | None]]
) -> Workload:
    floor = Target(0.9, "By hand")
    tuned = Contender("AUTOTUNE", partial(feedline, fn, rows, fl.AUTOTUNE, None), False, floor)
    by_hand = [
        Contender(
            f"By hand, {count or 'no'} {kind or 'workers'}",
            partial(feedline, fn, rows, count, kind),
        )
        for count, kind in settings
    ]
    name = f"AUTOTUNE on {fn.__name__}, {rows:,} rows"
    return Workload(name, [tuned, *by_hand], rounds=21, seconds=10)


ALONE, THREADS, PROCESSES = (None, None), (CORES, "threads"), (CORES, "processes")


def on_trivial(scale: float) -> Workload:
    return against_hand(trivial, int(100_000 * scale), [ALONE, (1, "threads"), THREADS, PROCESSES])


def on_numpy(scale: float) -> Workload:
    settings = [ALONE, THREADS, (2 * CORES, "threads"), PROCESSES]
    return against_hand(releases_gil, int(400 * CORES * scale), settings)


def on_sleep(scale: float) -> Workload:
    """Fewer workers would take many times as long."""
    return against_hand(sleeps, int(6000 * scale), [(n, "threads") for n in (64, 128, 256, 512)])


def on_pure_python(scale: float) -> Workload:
    rows = int(1000 * CORES * scale)
    workload = against_hand(
        pure_python, rows, [ALONE, THREADS, PROCESSES, (CORES + 1, "processes")]
    )
    tuned, *by_hand = workload.contenders
    loaders = [
        Contender(f"DataLoader, {count} workers", partial(data_loader, pure_python, rows, count))
        for count in (0, CORES, CORES + 1, 2 * CORES)
    ]
    tuned = replace(tuned, floor=[Target(0.9, "By hand"), Target(1, "DataLoader")])
    return replace(workload, contenders=[tuned, *by_hand, *loaders], seconds=25)


WORKLOADS = [scalable(build) for build in (on_trivial, on_numpy, on_pure_python, on_sleep)]
