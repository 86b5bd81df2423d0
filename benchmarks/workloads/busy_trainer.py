"""Epochs beside a training step that holds a core, or the GIL. The time is that of both.

Work on other threads is of no use if it takes more from the step than it saves.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Epoch, Setup, Target, Workload, numbered_by
from benchmarks.peers import by_index, on_arrays
from benchmarks.workloads.arrays import LOOP, STEPS, copies, feedline_windows

Step = Callable[[Any, Any], object]
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def network_step(width: int) -> Step:
    """Stochastic gradient descent in PyTorch, which gives up the GIL in each operation."""
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x: Any, y: Any) -> None:
        loss = nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y % 10))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def forecast_step(scale: float) -> Step:
    """Stochastic gradient descent on a linear forecast, in NumPy. `scale` bounds the values."""
    weights = np.zeros((STEPS, STEPS), np.float32)

    def step(inputs: Any, targets: Any) -> None:
        x, y = inputs[..., 0] / scale, targets[..., 0] / scale
        weights[...] -= 0.01 / len(x) * (x.T @ (x @ weights - y))

    return step


def python_step() -> Step:
    """Running means of four features, row by row. It never gives up the GIL by itself."""
    means = [0.0] * 4

    def step(x: Any, _: Any) -> None:
        for row in x[:, :4].tolist():
            for column, value in enumerate(row):
                means[column] += 0.01 * (value - means[column])

    return step


def stepping(make_step: Callable[[], Step], setup: Setup, folder: Path) -> Epoch:
    step, batches = make_step(), setup(folder)

    def epoch() -> Iterator[Any]:
        for batch in batches():
            step(*batch)
            yield batch

    return epoch


def beside(
    name: str, make_step: Callable[[], Step], pair: on_arrays.Pair, size: int, ours: Setup
) -> Workload:
    loop = partial(by_index.numpy_loop, partial(on_arrays.taken, pair), size)
    contenders = [
        Contender(LOOP, partial(stepping, make_step, loop), environment=_ONE_THREAD),
        Contender("Feedline", partial(stepping, make_step, ours), False, Target(1), _ONE_THREAD),
    ]
    name = f"{name}, batch {size}"
    return Workload(name, contenders, tolerance=1e-9, rounds=21, seconds=5, identify=numbered_by(1))


def on_rows(step: str, make_step: Callable[[], Step], count: int, width: int) -> Workload:
    pair = partial(on_arrays.rows, count, width)
    ours = partial(on_arrays.feedline, pair, 100)
    return beside(f"Beside {step}, {count:,} x {width}", make_step, pair, 100, ours)


def on_windows(count: int) -> Workload:
    name, ours = f"Beside a NumPy step, {count:,} windows", partial(feedline_windows, count, 500)
    built = beside(name, partial(forecast_step, count), partial(copies, count), 500, ours)
    return replace(built, identify=numbered_by(0))


WORKLOADS = [
    on_rows("a PyTorch step", partial(network_step, 784), 60_000, 784),
    on_windows(500_000),
    on_rows("a Python step", python_step, 200_000, 135),
]
