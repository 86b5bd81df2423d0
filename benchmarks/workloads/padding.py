"""Shuffled, padded batches from a list of token arrays."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Workload

ROWS, BATCH = 200_000, 64


def token_arrays() -> list[Any]:
    """Each in memory of its own, as a tokeniser leaves them."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(16, 256, ROWS)
    tokens = rng.integers(1, 50_000, lengths.sum(), dtype=np.int32)
    return [row.copy() for row in np.split(tokens, np.cumsum(lengths)[:-1])]


def tf_data(_: Path) -> Epoch:
    import tensorflow as tf

    rows = token_arrays()
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(rows), list(map(len, rows)))
    # The map turns slices of a ragged tensor into the plain ones that padded_batch needs.
    cached = tf.data.Dataset.from_tensor_slices(ragged).map(lambda row: row).cache()
    batches = cached.shuffle(ROWS, seed=0).padded_batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return lambda: batches


def data_loader(workers: int, _: Path) -> Epoch:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    torch.set_num_threads(1)  # More threads only slow down copies this small.
    loader = torch.utils.data.DataLoader(
        list(map(torch.from_numpy, token_arrays())),
        BATCH,
        shuffle=True,
        collate_fn=partial(pad_sequence, batch_first=True),
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    return lambda: loader


def feedline(_: Path) -> Epoch:
    batches = fl.from_sequence(token_arrays()).shuffle(seed=0).padded_batch(BATCH)
    return lambda: batches


WORKLOADS = [
    Workload(
        f"{ROWS:,} arrays of 16 to 255 tokens, padded batches of {BATCH}",
        [
            Contender("tf.data, padded_batch over a cache", tf_data),
            Contender("DataLoader, pad_sequence", partial(data_loader, 0)),
            Contender("DataLoader, pad_sequence, 2 workers", partial(data_loader, 2)),
            Contender("Feedline", feedline, False, 3),
            Contender("Feedline, twins", feedline, False, None, {"FEEDLINE_NO_NATIVE": "1"}),
        ],
        rounds=5,
    )
]
