"""What an adapter adds: to a PyTorch loop, and to Keras's `fit` on each backend."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Workload
from benchmarks.workloads.arrays import rows

FIT_ROWS = 50_000


def fit(through_feedline: bool, count: int, _: Path) -> Epoch:
    import keras

    x, y = rows(count, 135)
    layers = [
        keras.Input((135,)),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential(layers)
    model.compile("sgd", "sparse_categorical_crossentropy")
    if through_feedline:
        data = fl.from_arrays(x, y).shuffle(seed=0).batch(100).to_keras()
        arguments = {"x": data, "shuffle": False}
    else:
        arguments = {"x": x, "y": y, "batch_size": 100}

    def epoch() -> Iterator[int]:
        before = int(model.optimizer.iterations)
        model.fit(**arguments, epochs=2, verbose=0)
        yield int(model.optimizer.iterations) - before

    return epoch


def rows_trained(steps: int) -> list[float]:
    return [100 * steps]


def on_backend(backend: str, count: int) -> Workload:
    environment = {"KERAS_BACKEND": backend}
    contenders = [
        Contender("Bare arrays", partial(fit, False, count), environment=environment),
        # At most 1.25 times as long.
        Contender("Feedline", partial(fit, True, count), False, 0.8, environment),
    ]
    return Workload(f"Keras fit, 135-64-10, on {backend}", contenders, None, rows_trained, rounds=5)


WORKLOADS = [
    on_backend("tensorflow", FIT_ROWS),
    on_backend("jax", FIT_ROWS),
    on_backend("torch", FIT_ROWS // 4),
]


def report() -> str:
    import torch

    # Narrow rows, so that moving them hides no cost.
    ds = fl.from_arrays(*rows(1_000_000, 2)).batch(100)
    ready = list(ds)
    ways: dict[str, tuple[Any, Any]] = {
        "`to_torch`, over plain iteration": (ds.to_torch(), ds),
        "`DataLoader` without workers, over a list of the batches": (
            torch.utils.data.DataLoader(ready, batch_size=None),
            ready,
        ),
    }

    def microseconds(batches: Any) -> float:
        began = time.perf_counter()
        for _ in batches:
            pass
        return (time.perf_counter() - began) / len(ready) * 1e6

    added = [[microseconds(a) - microseconds(b) for a, b in ways.values()] for _ in range(9)]
    ours, theirs = np.median(added, axis=0)
    share = statistics.median(mine / other for mine, other in added)
    first, second = ways
    return (
        "| Way | Added to each batch | Share (at most 0.25) |\n|---|---|---|\n"
        f"| {first} | {ours:.1f} µs | {share:.2f} |\n| {second} | {theirs:.1f} µs | 1.00 |"
    )
