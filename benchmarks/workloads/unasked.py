"""What the unasked checks add: to `fit` before its first step, and to a default `split`."""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.workloads.arrays import STEPS, WINDOWS, ready_made_windows

ROUNDS = 5
MOST_SECONDS = 0.2


def small(keras: Any) -> Any:
    hidden, output = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
    return keras.Sequential([keras.Input((135,)), hidden, output])


def deep(keras: Any) -> Any:
    inputs = hidden = keras.Input((135,))
    for _ in range(10):
        hidden = hidden + keras.layers.Dense(135, "relu")(keras.layers.Dropout(0.1)(hidden))
    return keras.Model(inputs, keras.layers.Dense(10, "softmax")(hidden))


def subclassed(keras: Any) -> Any:
    class Unbuilt(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.hidden = keras.layers.Dense(64, "relu")
            self.classes = keras.layers.Dense(10, "softmax")

        def call(self, x: Any) -> Any:
            return self.classes(self.hidden(x))

    return Unbuilt()


MODELS = {"Sequential": small, "Functional, 30 layers": deep, "Subclassed, unbuilt": subclassed}


def added_seconds() -> list[float]:
    """For each model, in this process's backend. Each round has a new model and new data."""
    import keras

    class Started(Exception):
        pass

    class Stop(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            raise Started

    x = np.random.default_rng(0).random((10_000, 135), np.float32)
    batches = fl.from_arrays(x, np.arange(len(x)) % 10).shuffle(seed=0).batch(100)

    def seconds(build: Any, check: bool) -> float:
        model = build(keras)
        model.compile("sgd", "sparse_categorical_crossentropy")
        train, validation = (batches.to_keras(check=check) for _ in range(2))
        began = time.perf_counter()
        try:
            model.fit(train, validation_data=validation, callbacks=[Stop()], verbose=0)
        except Started:
            return time.perf_counter() - began
        raise RuntimeError("fit took no step")

    def added(build: Any) -> float:
        seconds(build, False)
        return statistics.median(
            seconds(build, True) - seconds(build, False) for _ in range(ROUNDS)
        )

    return [added(build) for build in MODELS.values()]


def seconds_to_refuse() -> float:
    series = np.random.default_rng(0).random((WINDOWS + 2 * STEPS - 1, 1), dtype=np.float32)
    windows = fl.from_arrays(*ready_made_windows(series))
    began = time.perf_counter()
    try:
        windows.split(validation=0.2)
    except fl.PlanError:
        return time.perf_counter() - began
    raise RuntimeError("the split was not refused")


def report() -> str:
    lines = [
        f"| Seconds added to `fit` (under {MOST_SECONDS}) | {' | '.join(MODELS)} |",
        "|---" * (1 + len(MODELS)) + "|",
    ]
    for backend in ("tensorflow", "jax", "torch"):
        command, environment = [sys.executable, "-m", __name__], {"KERAS_BACKEND": backend}
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, check=True
        )
        found = json.loads(done.stdout.splitlines()[-1])
        cells = (f"{s:.3f}" + ("" if s < MOST_SECONDS else ", **missed**") for s in found)
        lines.append(f"| {backend} | {' | '.join(cells)} |")
    refusal = f"A default split of {WINDOWS:,} ready-made windows is refused in"
    return "\n".join([*lines, "", f"{refusal} {seconds_to_refuse():.3f} s."])


if __name__ == "__main__":
    print(json.dumps(added_seconds()))
