"""AUTOTUNE against every setting by hand, on four kinds of function."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Workload
from feedline._runtime.cores import usable_cores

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


def tuned(fn: Callable[..., Any], rows: int, floor: float) -> Contender:
    return Contender("AUTOTUNE", partial(feedline, fn, rows, fl.AUTOTUNE, None), False, floor)


def by_hand(fn: Callable[..., Any], rows: int, alone: bool, **counts: list[int]) -> Workload:
    """`alone` is False where one thread would take minutes."""
    contenders = [Contender("No workers", partial(feedline, fn, rows, None, None))] * alone + [
        Contender(f"{count} {kind}", partial(feedline, fn, rows, count, kind))
        for kind in counts
        for count in counts[kind]
    ]
    name = f"{fn.__name__}, {rows:,} rows"
    return Workload(name, [*contenders, tuned(fn, rows, 0.9)], rounds=7)


def against_data_loader(rows: int) -> Workload:
    peers = [
        Contender(f"DataLoader, {count} workers", partial(data_loader, pure_python, rows, count))
        for count in (0, CORES, CORES + 1, 2 * CORES)
    ]
    name = f"pure_python against DataLoader, {rows:,} rows"
    return Workload(name, [*peers, tuned(pure_python, rows, 1)], rounds=7)


WORKLOADS = [
    by_hand(trivial, 100_000, True, threads=[1, CORES], processes=[CORES]),
    by_hand(releases_gil, 600 * CORES, True, threads=[CORES, 2 * CORES], processes=[CORES]),
    by_hand(pure_python, 1600 * CORES, True, threads=[CORES], processes=[CORES, CORES + 1]),
    by_hand(sleeps, 12_000, False, threads=[128, 256, 512]),
    against_data_loader(1600 * CORES),
]
