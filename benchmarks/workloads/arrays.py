"""Shuffled epochs over arrays in memory, and over windows of a series."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl
from benchmarks.harness import Contender, Epoch, Setup, Workload

WINDOWS, STEPS = 1_462_161, 30


def rows(count: int, width: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    return rng.random((count, width), dtype=np.float32), rng.integers(0, 10, count)


def series() -> Any:
    return np.random.default_rng(0).random((WINDOWS + 2 * STEPS - 1, 1), dtype=np.float32)


def ready_made_windows() -> tuple[Any, Any]:
    both = sliding_window_view(series(), 2 * STEPS, axis=0).transpose(0, 2, 1)
    return both[:, :STEPS].copy(), both[:, STEPS:].copy()


def numpy_loop(data: Callable[[], tuple[Any, Any]], size: int, _: Path) -> Epoch:
    (x, y), rng = data(), np.random.default_rng(0)

    def epoch() -> Iterator[Any]:
        order = rng.permutation(len(x))
        for start in range(0, len(x), size):
            chosen = order[start : start + size]
            yield x.take(chosen, 0), y.take(chosen, 0)

    return epoch


def feedline_rows(data: Callable[[], tuple[Any, Any]], size: int, _: Path) -> Epoch:
    batches = fl.from_arrays(*data()).shuffle(seed=0).batch(size)
    return lambda: batches


def feedline_windows(size: int, _: Path) -> Epoch:
    batches = fl.from_arrays(series()).windows(STEPS, horizon=STEPS).shuffle(seed=0).batch(size)
    return lambda: batches


def against_loop(name: str, loop: Setup, ours: Setup, floor: float) -> Workload:
    contenders = [
        Contender("NumPy loop", loop),
        Contender("Feedline", ours, False, floor),
        Contender("Feedline, twins", ours, False, 0.8, {"FEEDLINE_NO_NATIVE": "1"}),
    ]
    return Workload(name, contenders, rounds=15)


def of_rows(count: int, width: int, floor: float) -> Workload:
    data = partial(rows, count, width)
    name = f"{count:,} x {width}, batch 100"
    return against_loop(
        name, partial(numpy_loop, data, 100), partial(feedline_rows, data, 100), floor
    )


WORKLOADS = [
    of_rows(1_000_000, 135, floor=1.5),
    of_rows(1_000_000, 16, floor=2),
    of_rows(60_000, 784, floor=1),
    against_loop(
        f"{WINDOWS:,} windows of 30 with 30 targets, batch 500",
        partial(numpy_loop, ready_made_windows, 500),
        partial(feedline_windows, 500),
        floor=3,
    ),
]
