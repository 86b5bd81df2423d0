"""`on_ray` against worker processes on the same cores, and against Ray Data."""

from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload, numbered_by
from benchmarks.peers import ray_data
from feedline._runtime.limits import usable_cores

BATCH = 32
CORES = usable_cores()
ROWS = 320 * CORES


def five_milliseconds(row: dict[str, Any]) -> dict[str, Any]:
    """Of CPU time with the GIL held, whatever the machine."""
    done = thread_time() + 0.005
    while thread_time() < done:
        sum(range(1000))
    return {"id": row["id"], "x": row["x"] * 2}


def columns() -> dict[str, Any]:
    return {"id": np.arange(ROWS), "x": np.random.default_rng(0).random((ROWS, 256), np.float32)}


def on_ray(_: Path) -> Epoch:
    batches = fl.from_arrays(columns()).map(five_milliseconds).batch(BATCH).on_ray("local")
    return lambda: batches


def processes(_: Path) -> Epoch:
    rows = fl.from_arrays(columns()).map(five_milliseconds, CORES, workers="processes")
    batches = rows.batch(BATCH)
    return lambda: batches


def with_ray_data(data: Any, _: Path) -> Epoch:
    """At its best: rows already in the store, a block for each core, and no back-pressure.

    More blocks and actors were slower, and back-pressure adds most of a second to an epoch.
    """
    from ray.data.block import BlockAccessor

    context = data.DataContext.get_current()
    context.op_resource_reservation_enabled = False
    context.set_config("backpressure_policies.enabled", [])
    whole, parts = columns(), np.array_split(np.arange(ROWS), CORES)
    blocks = [{name: column[part] for name, column in whole.items()} for part in parts]
    rows = data.from_blocks(list(map(BlockAccessor.batch_to_block, blocks))).map(five_milliseconds)
    return lambda: rows.iter_batches(batch_size=BATCH)


WORKLOADS = [
    Workload(
        f"on_ray, 5 ms a row, {ROWS:,} rows",
        [
            Contender("Feedline", on_ray, False, [Target(0.8, "Worker"), Target(1, "Ray Data")]),
            Contender("Worker processes", processes),
            ray_data.contender(with_ray_data),
        ],
        rounds=7,
        seconds=28,
        identify=numbered_by("id"),
        shuffled=False,
    )
]
