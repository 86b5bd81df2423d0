"""Real training of a 135-64-10 network at batch 100: Keras's `fit`, and a PyTorch loop.

Contenders start from the same weights, and must reach the same loss. The rows are sorted by
class, so an epoch that is not shuffled does not reach it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import feedline as fl
from benchmarks.harness import Contender, Epoch, Setup, Workload, scalable
from benchmarks.peers import by_index, on_arrays, tf_data

WIDTH, HIDDEN, CLASSES, BATCH = 135, 64, 10, 100
BARE = "Bare arrays"


def classes(count: int) -> tuple[Any, Any]:
    noise, numbers = on_arrays.rows(count, WIDTH)
    labels = numbers * CLASSES // count
    noise -= 0.5
    noise[numbers, labels] += 1
    return noise, labels


def bare_arrays(x: Any, y: Any) -> dict[str, Any]:
    return {"x": x, "y": y, "batch_size": BATCH}


def to_keras(x: Any, y: Any) -> dict[str, Any]:
    return {"x": fl.from_arrays(x, y).shuffle(seed=0).batch(BATCH).to_keras()}


def with_tf_data(x: Any, y: Any) -> dict[str, Any]:
    import tensorflow as tf

    length = tf.data.experimental.assert_cardinality(len(x) // BATCH)
    return {"x": tf_data.gathered((x, y), BATCH).apply(length), "shuffle": False}


def fit(feed: Any, count: int, _: Path) -> Epoch:
    import keras

    keras.utils.set_random_seed(0)
    hidden, output = keras.layers.Dense(HIDDEN, "relu"), keras.layers.Dense(CLASSES, "softmax")
    model = keras.Sequential([keras.Input((WIDTH,)), hidden, output])
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    arguments = feed(*classes(count))

    def epoch() -> Iterator[Any]:
        before = int(model.optimizer.iterations)
        loss = model.fit(**arguments, verbose=0).history["loss"][-1]
        yield BATCH * (int(model.optimizer.iterations) - before), loss

    return epoch


def rows_and_loss(step: Any) -> list[float]:
    count, loss = step
    return [count, count * float(loss)]


def workload(name: str, contenders: list[Contender]) -> Workload:
    return Workload(name, contenders, None, rows_and_loss, tolerance=0.02, rounds=11, seconds=7)


def on_backend(backend: str, count: int, scale: float) -> Workload:
    count, environment = int(count * scale) // BATCH * BATCH, {"KERAS_BACKEND": backend}
    gathered = partial(fit, with_tf_data, count)
    contenders = [
        Contender(BARE, partial(fit, bare_arrays, count), environment=environment),
        Contender("Feedline", partial(fit, to_keras, count), False, 0.95, environment, goal=1.1),
        Contender("tf.data", gathered, environment=environment, quick=False),
    ]
    contenders = [replace(each, imports=("keras",)) for each in contenders]
    return workload(f"Keras fit on {backend}, {count:,} rows", contenders)


def trained(setup: Setup, folder: Path) -> Epoch:
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)  # More threads only slow down a network this small.
    model = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), setup(folder)

    def epoch() -> Iterator[Any]:
        for x, y in batches():
            loss = nn.functional.cross_entropy(model(torch.as_tensor(x)), torch.as_tensor(y))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield len(y), loss.detach()

    return epoch


def to_torch(count: int, _: Path) -> Epoch:
    loader = fl.from_arrays(*classes(count)).shuffle(seed=0).batch(BATCH).to_torch()
    return lambda: loader


def one_batch(count: int, _: Path) -> Epoch:
    import torch

    batch = tuple(map(torch.from_numpy, classes(BATCH)))
    return partial(repeat, batch, count // BATCH)


def torch_loop(scale: float) -> Workload:
    count = int(50_000 * scale) // BATCH * BATCH
    pair = partial(classes, count)
    source = partial(on_arrays.taken, pair)
    by_row = "DataLoader, row by row"
    feeds = [
        Contender("NumPy loop", partial(by_index.numpy_loop, source, BATCH)),
        Contender("Feedline", partial(to_torch, count), False),
        Contender("DataLoader, indexed by batch", partial(by_index.data_loader, source, BATCH)),
        Contender(by_row, on_arrays.by_row(pair, BATCH)[by_row], quick=False),
        Contender("One fixed batch", partial(one_batch, count), is_limit=True),
    ]
    contenders = [replace(f, setup=partial(trained, f.setup), imports=("torch",)) for f in feeds]
    return workload(f"PyTorch training loop, {count:,} rows", contenders)


WORKLOADS = [
    scalable(on_backend, "tensorflow", 30_000),
    scalable(on_backend, "jax", 50_000),
    scalable(on_backend, "torch", 8000),
    scalable(torch_loop),
]
