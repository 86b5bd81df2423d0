"""Ray Data on a cluster of this machine alone."""

import atexit
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Contender, Epoch

Build = Callable[[Any, Path], Epoch]
"""Gets the module `ray.data` and the workload's folder."""


def _started(build: Build, folder: Path) -> Epoch:
    import ray

    from feedline._runtime.executors.ray_cluster import node_options, private

    lifetime = ExitStack()
    atexit.register(lifetime.close)
    lifetime.enter_context(private())
    ray.init("local", logging_level=logging.ERROR, log_to_driver=False, **node_options())
    lifetime.callback(ray.shutdown)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # On few cores its back-pressure leaves them idle.
    context.op_resource_reservation_enabled = False
    context.set_config("backpressure_policies.enabled", [])
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    return build(ray.data, folder)


def shuffled(dataset: Any, size: int, convert: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    """Only within a buffer, which its manual recommends over the slow shuffle of all rows.

    `convert` gets each batch as an Arrow table.
    """
    batches = dataset.iter_batches(
        batch_size=size,
        batch_format="pyarrow" if convert else "numpy",
        local_shuffle_buffer_size=20 * size,
    )
    for batch in batches:
        yield convert(batch) if convert else batch


def contender(build: Build, name: str = "Ray Data") -> Contender:
    return Contender(name, partial(_started, build), quick=False)
