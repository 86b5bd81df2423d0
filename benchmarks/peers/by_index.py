"""Peers that are handed a function from row numbers to a batch.

That is the fastest way to use each of them on data in memory, and far faster than row by row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Epoch
from feedline._runtime.limits import usable_cores

Load = Callable[[Any], Any]
Source = Callable[[], tuple[int, Load]]
"""Makes the data. It returns the count of rows, and the function that loads some of them."""

_rng = np.random.default_rng(0)


def index_batches(count: int, size: int) -> Iterator[Any]:
    order = _rng.permutation(count)
    return (order[start : start + size] for start in range(0, count, size))


def slices(columns: dict[str, Any], size: int) -> Iterator[Any]:
    for start in range(0, len(next(iter(columns.values()))), size):
        part = slice(start, start + size)
        yield {name: column[part] for name, column in columns.items()}


def shuffled_copy(columns: dict[str, Any], size: int) -> Iterator[Any]:
    """One `take` for each column is far quicker than one for each column of each batch."""
    order = _rng.permutation(len(next(iter(columns.values()))))
    return slices({name: column.take(order, 0) for name, column in columns.items()}, size)


def numpy_loop(source: Source, size: int, _: Path) -> Epoch:
    count, load = source()
    return lambda: map(load, index_batches(count, size))


@dataclass
class Indexed:
    """A dataset in the style of PyTorch and Grain."""

    count: int
    load: Load

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Any:
        return self.load(index)


@dataclass
class _Sampler:
    count: int
    size: int

    def __iter__(self) -> Iterator[Any]:
        return index_batches(self.count, self.size)


def data_loader(source: Source, size: int, _: Path) -> Epoch:
    """No workers, since sending a batch costs more than making it. Batches stay NumPy arrays."""
    from torch.utils.data import DataLoader

    rows = Indexed(*source())
    loader = DataLoader(rows, None, sampler=_Sampler(len(rows), size), collate_fn=lambda b: b)
    return lambda: loader


def unthreaded(dataset: Any) -> Any:
    """Grain's advice for data in memory."""
    import grain

    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def with_grain(source: Source, size: int, _: Path) -> Epoch:
    """NumPy shuffles, since Grain's own shuffle makes a Python call for each row."""
    from grain import MapDataset

    count, load = source()
    return lambda: unthreaded(MapDataset.source(list(index_batches(count, size))).map(load))


def with_spdl(source: Source, size: int, _: Path) -> Epoch:
    """A task costs about a millisecond, so each makes many batches."""
    from spdl.pipeline import PipelineBuilder

    (count, load), threads = source(), usable_cores()

    def load_many(rows: Any) -> list[Any]:
        return [load(rows[start : start + size]) for start in range(0, len(rows), size)]

    def epoch() -> Iterator[Any]:
        tasks = PipelineBuilder().add_source(index_batches(count, 256 * size))
        pipeline = tasks.pipe(load_many, concurrency=threads).add_sink(2).build(num_threads=threads)
        with pipeline.auto_stop():
            for batches in pipeline.get_iterator(timeout=60):
                yield from batches

    return epoch


def loaders(source: Source, size: int) -> list[Contender]:
    """All but the NumPy loop."""
    ways = {"DataLoader": data_loader, "Grain": with_grain, "SPDL": with_spdl}
    return [
        Contender(f"{name}, indexed by batch", partial(way, source, size), quick=False)
        for name, way in ways.items()
    ]
