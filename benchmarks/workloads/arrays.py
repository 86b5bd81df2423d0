"""Shuffled epochs over float32 arrays in memory, and over windows of a series.

"Twins" is Feedline without its native module.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl
from benchmarks.harness import Contender, Epoch, Setup, Target, Workload, numbered_by, scalable
from benchmarks.peers import by_index, on_arrays, ray_data
from benchmarks.peers.on_arrays import Pair, rows

WINDOWS, STEPS = 1_462_161, 30
LOOP, NO_NATIVE = "NumPy loop", {"FEEDLINE_NO_NATIVE": "1"}


def ready_made_windows(series: Any) -> tuple[Any, Any]:
    both = sliding_window_view(series, 2 * STEPS, axis=0).transpose(0, 2, 1)
    return both[:, :STEPS].copy(), both[:, STEPS:].copy()


def counting(windows: int) -> Any:
    """A series in which each window starts with its own number."""
    return np.arange(windows + 2 * STEPS - 1, dtype=np.float32)[:, None]


def copies(windows: int) -> tuple[Any, Any]:
    return ready_made_windows(counting(windows))


def feedline_windows(windows: int, size: int, _: Path) -> Epoch:
    series = fl.from_arrays(counting(windows))
    batches = series.windows(STEPS, horizon=STEPS).shuffle(seed=0).batch(size)
    return lambda: batches


def save(pair: Pair, folder: Path) -> None:
    for name, array in zip("xy", pair(), strict=True):
        np.save(folder / f"{name}.npy", array)


def mapped(folder: Path) -> tuple[Any, ...]:
    return tuple(np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in "xy")


def other_peers(pair: Pair, size: int) -> list[Contender]:
    ways = {
        "tf.data, gathered": on_arrays.with_tf_data,
        "NumPy, a shuffled copy": on_arrays.numpy_copy,
        "Polars, a shuffled copy": on_arrays.with_polars,
        "pandas, a shuffled copy": on_arrays.with_pandas,
    }
    return [
        *(Contender(name, partial(way, pair, size), quick=False) for name, way in ways.items()),
        *by_index.loaders(partial(on_arrays.taken, pair), size),
    ]


def on_mapped(number: int, size: int, folder: Path) -> Epoch:
    return other_peers(partial(mapped, folder), size)[number].setup(folder)


def workload(name: str, pair: Pair, size: int, ours: Contender, scale: float) -> Workload:
    peers, prepare = other_peers(pair, size), None
    if scale <= 1:  # They share one copy of the data. A mapped file reads as fast as any array.
        peers = [replace(p, setup=partial(on_mapped, n, size)) for n, p in enumerate(peers)]
        prepare = partial(save, pair)
    contenders = [
        Contender(LOOP, partial(by_index.numpy_loop, partial(on_arrays.taken, pair), size)),
        ours,
        Contender("Feedline, twins", ours.setup, False, Target(0.8, LOOP), NO_NATIVE),
        Contender("Memory copy", partial(on_arrays.memory_copy, pair), is_limit=True),
        *peers,
    ]
    return Workload(name, contenders, prepare, tolerance=1e-9, rounds=15, seconds=8, patience=0.4)


def feedline(setup: Setup, floor: float, goal: float) -> Contender:
    return Contender("Feedline", setup, False, Target(floor, LOOP), goal=Target(goal, LOOP))


def of_rows(count: int, width: int, floor: float, goal: float, scale: float) -> Workload:
    pair = partial(rows, count := int(count * scale), width)
    ours = feedline(partial(on_arrays.feedline, pair, 100), floor, goal)
    built = workload(f"Arrays, {count:,} x {width}, batch 100", pair, 100, ours, scale)
    slow = []
    if (
        width == 16
    ):  # Their cost lies in the count of rows, and narrow rows show them at their best.
        slow += [ray_data.contender(partial(on_arrays.with_ray, pair, 100))]
        slow += [Contender(*way, quick=False) for way in on_arrays.by_row(pair, 100).items()]
    return replace(built, contenders=built.contenders + slow, identify=numbered_by(1))


def of_windows(scale: float) -> Workload:
    """The peers read ready-made copies of the windows, and their making is not timed."""
    count = int(WINDOWS * scale)
    ours = feedline(partial(feedline_windows, count, 500), floor=3, goal=5)
    name = f"{count:,} windows of 30 + 30, batch 500"
    return replace(
        workload(name, partial(copies, count), 500, ours, scale), identify=numbered_by(0)
    )


WORKLOADS = [
    scalable(of_rows, 1_000_000, 135, 1.5, 2),
    scalable(of_rows, 1_000_000, 16, 2, 3),
    scalable(of_rows, 60_000, 784, 1.2, 1.5),
    scalable(of_windows),
]
