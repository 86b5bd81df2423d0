"""Contenders on a pair of arrays in memory."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Epoch
from benchmarks.peers import by_index, ray_data, tf_data
from feedline._runtime.limits import usable_cores

Pair = Callable[[], tuple[Any, Any]]
_COPY_BYTES = 1 << 20


def rows(count: int, width: int) -> tuple[Any, Any]:
    """float32 inputs, and int64 labels that number the rows."""
    # Repeating a block is much quicker than drawing gigabytes, and costs a reader the same.
    block = np.random.default_rng(0).random((min(count, 10_007), width), dtype=np.float32)
    return block.take(np.arange(count) % len(block), 0), np.arange(count)


def taken(pair: Pair) -> tuple[int, by_index.Load]:
    x, y = pair()
    return len(x), lambda chosen: (x.take(chosen, 0), y.take(chosen, 0))


def feedline(pair: Pair, size: int, _: Path) -> Epoch:
    batches = fl.from_arrays(*pair()).shuffle(seed=0).batch(size)
    return lambda: batches


def _sliced(x: Any, y: Any, size: int) -> Any:
    return ((x[at : at + size], y[at : at + size]) for at in range(0, len(x), size))


def numpy_copy(pair: Pair, size: int, _: Path) -> Epoch:
    arrays, rng = pair(), np.random.default_rng(0)
    copies = [np.empty_like(array) for array in arrays]

    def epoch() -> Any:
        order = rng.permutation(len(arrays[0]))
        for array, copy in zip(arrays, copies, strict=True):
            array.take(order, 0, out=copy, mode="clip")  # The default mode copies twice.
        return _sliced(*copies, size)

    return epoch


def with_polars(pair: Pair, size: int, _: Path) -> Epoch:
    import polars

    frame = polars.DataFrame(dict(zip("xy", pair(), strict=True)))

    def epoch() -> Any:
        mixed = frame.sample(fraction=1, shuffle=True)
        return _sliced(mixed["x"].to_numpy(), mixed["y"].to_numpy(), size)

    return epoch


def with_pandas(pair: Pair, size: int, _: Path) -> Epoch:
    import pandas

    arrays, rng = pair(), np.random.default_rng(0)
    frames = [pandas.DataFrame(array.reshape(len(array), -1), copy=False) for array in arrays]

    def epoch() -> Any:
        order = rng.permutation(len(frames[0]))
        mixed = zip(frames, arrays, strict=True)
        return _sliced(*(f.take(order).to_numpy().reshape(a.shape) for f, a in mixed), size)

    return epoch


def with_tf_data(pair: Pair, size: int, _: Path) -> Epoch:
    batches = tf_data.gathered(pair(), size)
    return lambda: batches


def with_ray(pair: Pair, size: int, data: Any, _: Path) -> Epoch:
    import pyarrow

    arrays = pair()
    # Ray shuffles Arrow's own lists faster than its tensor type.
    lists = [
        pyarrow.FixedSizeListArray.from_arrays(array.ravel(), array[0].size) for array in arrays
    ]
    table = pyarrow.table(lists, names=["x", "y"])
    blocks = [table.slice(start, 200 * size) for start in range(0, len(table), 200 * size)]
    dataset = data.from_arrow(blocks)

    def as_arrays(batch: Any) -> list[Any]:
        return [
            column.combine_chunks().flatten().to_numpy().reshape(-1, *array.shape[1:])
            for column, array in zip(batch.columns, arrays, strict=True)
        ]

    return lambda: ray_data.shuffled(dataset, size, as_arrays)


def _tf_data_by_row(pair: Pair, size: int, _: Path) -> Epoch:
    import tensorflow as tf

    examples = tf.data.Dataset.from_tensor_slices(pair())
    batches = tf_data.tuned(examples.shuffle(len(examples)).batch(size))
    return lambda: batches


def _data_loader_by_row(pair: Pair, size: int, _: Path) -> Epoch:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(1)  # More threads only slow down copies this small.
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, pair())), size, shuffle=True)
    return lambda: loader


def _grain_by_row(pair: Pair, size: int, _: Path) -> Epoch:
    from grain import MapDataset

    x, y = pair()
    examples = MapDataset.source(by_index.Indexed(len(x), lambda row: (x[row], y[row])))
    seeds = iter(range(2**31))
    return lambda: by_index.unthreaded(examples.shuffle(next(seeds)).batch(size))


def by_row(pair: Pair, size: int) -> dict[str, Callable[[Path], Epoch]]:
    """As each one's tutorial has it."""
    ways = {"tf.data": _tf_data_by_row, "DataLoader": _data_loader_by_row, "Grain": _grain_by_row}
    return {f"{name}, row by row": partial(way, pair, size) for name, way in ways.items()}


def memory_copy(pair: Pair, _: Path) -> Epoch:
    """In order, on all cores, into buffers that stay in the processor's cache."""
    (x, y), cores = pair(), usable_cores()
    pool, step = ThreadPoolExecutor(cores), _COPY_BYTES // (x[0].nbytes + y[0].nbytes)

    def copy(*arrays: Any) -> Any:
        for array in arrays:
            buffer = np.empty_like(array[:step])
            for start in range(0, len(array), step):
                part = array[start : start + step]
                buffer[: len(part)] = part
        return arrays

    return lambda: pool.map(copy, np.array_split(x, cores), np.array_split(y, cores))
