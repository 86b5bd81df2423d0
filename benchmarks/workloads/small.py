"""Where overheads are all there is: many epochs of tiny data, and a cheap function of each row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Setup, Target, Workload, numbered_by, scalable
from benchmarks.peers import by_index, on_arrays, ray_data, tf_data
from benchmarks.peers.on_arrays import Pair, rows

EPOCHS, TINY_BATCH, MAP_BATCH = 300, 32, 64
LOOP = "NumPy loop"
AHEAD = [Target(1, "tf.data"), Target(1, "DataLoader")]


def many_epochs(setup: Setup, folder: Path) -> Epoch:
    """Each is a loop of its own, so the cost of starting one counts."""
    epoch = setup(folder)

    def epochs() -> Iterator[Any]:
        for _ in range(EPOCHS):
            yield from epoch()

    return epochs


def feedline_repeated(pair: Pair, _: Path) -> Epoch:
    batches = fl.from_arrays(*pair()).shuffle(seed=0).batch(TINY_BATCH).repeat(EPOCHS)
    return lambda: batches


def tf_data_repeated(pair: Pair, _: Path) -> Epoch:
    batches = tf_data.gathered(pair(), TINY_BATCH, EPOCHS)
    return lambda: batches


def tiny(scale: float) -> Workload:
    pair = partial(rows, count := max(100, int(150 * scale)), 4)
    source, ours = partial(on_arrays.taken, pair), partial(on_arrays.feedline, pair, TINY_BATCH)
    looped = [
        Contender("Feedline", ours, False, Target(0.5, LOOP), goal=Target(1, LOOP)),
        Contender(LOOP, partial(by_index.numpy_loop, source, TINY_BATCH)),
        *by_index.loaders(source, TINY_BATCH),
        *(Contender(*way, quick=False) for way in on_arrays.by_row(pair, TINY_BATCH).items()),
    ]
    contenders = [
        *(replace(each, setup=partial(many_epochs, each.setup)) for each in looped),
        Contender("Feedline, repeat", partial(feedline_repeated, pair), False),
        Contender("tf.data, repeat", partial(tf_data_repeated, pair), quick=False),
    ]
    name = f"{EPOCHS} epochs of {count:,} x 4, batch {TINY_BATCH}"
    return Workload(name, contenders, rounds=15, seconds=3, identify=numbered_by(1), patience=0.5)


def rescale(x: Any, y: Any) -> tuple[Any, Any]:
    return x * 2 - 1, y


def feedline_map(pair: Pair, _: Path) -> Epoch:
    batches = fl.from_arrays(*pair()).shuffle(seed=0).map(rescale).batch(MAP_BATCH)
    return lambda: batches


def mapped_by_hand(pair: Pair) -> tuple[int, by_index.Load]:
    count, take = on_arrays.taken(pair)

    def load(chosen: Any) -> list[Any]:
        return [np.array(field) for field in zip(*map(rescale, *take(chosen)), strict=True)]

    return count, load


def tf_data_map(pair: Pair, calls: int | None, _: Path) -> Epoch:
    import tensorflow as tf

    examples = tf.data.Dataset.from_tensor_slices(pair())
    order = {"deterministic": False} if calls else {}
    mapped = examples.shuffle(len(examples)).map(rescale, calls, **order)
    batches = tf_data.tuned(mapped.batch(MAP_BATCH))
    return lambda: batches


def data_loader_map(pair: Pair, _: Path) -> Epoch:
    from torch.utils.data import DataLoader

    x, y = pair()
    examples = by_index.Indexed(len(x), lambda row: rescale(x[row], y[row]))
    loader = DataLoader(examples, MAP_BATCH, shuffle=True)
    return lambda: loader


def ray_map(pair: Pair, data: Any, _: Path) -> Epoch:
    def rescale_row(row: dict[str, Any]) -> dict[str, Any]:
        return dict(zip("xy", rescale(row["x"], row["y"]), strict=True))

    x, y = pair()
    blocks = [{"x": x[at : at + 2000], "y": y[at : at + 2000]} for at in range(0, len(x), 2000)]
    stored = data.range(len(blocks), override_num_blocks=len(blocks))
    stored = stored.map_batches(lambda batch: blocks[batch["id"][0]], batch_size=1).materialize()
    dataset = stored.map(rescale_row)
    return lambda: ((batch["x"], batch["y"]) for batch in ray_data.shuffled(dataset, MAP_BATCH))


def cheap_map(scale: float) -> Workload:
    """Every contender calls the function once for each row."""
    pair = partial(rows, count := int(100_000 * scale), 16)
    by_hand = partial(mapped_by_hand, pair)
    contenders = [
        Contender("Feedline", partial(feedline_map, pair), False, goal=AHEAD),
        Contender(LOOP, partial(by_index.numpy_loop, by_hand, MAP_BATCH)),
        ray_data.contender(partial(ray_map, pair)),
        Contender("tf.data, in turn", partial(tf_data_map, pair, None), quick=False),
        Contender("tf.data, in parallel", partial(tf_data_map, pair, MAP_BATCH), quick=False),
        Contender("DataLoader, row by row", partial(data_loader_map, pair), quick=False),
        *by_index.loaders(by_hand, MAP_BATCH),
    ]
    name = f"A cheap map of {count:,} rows, batch {MAP_BATCH}"
    return Workload(name, contenders, seconds=5, identify=numbered_by(1), patience=0.5)


WORKLOADS = [scalable(tiny), scalable(cheap_map)]
