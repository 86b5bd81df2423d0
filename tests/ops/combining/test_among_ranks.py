"""The operators on either side of `distribute`: the parts, joined, are the batch of one process."""

import numpy as np
import pytest

import feedline as fl
from feedline._core.structure import map_leaves
from tests.contract.checks import values

TOKENS = [np.arange(n % 7 + 1) + n for n in range(23)]


def tokens():
    return fl.from_sequence(TOKENS).shuffle(seed=0)


def table():
    return fl.from_arrays({"a": np.arange(23.0), "b": np.arange(23) % 3, "y": np.arange(23)})


BATCHES = {
    "padded": lambda: tokens().padded_batch(5, mask=True),
    "buckets": lambda: tokens().bucket_by_sequence_length(max_tokens=20, num_buckets=2),
    "ragged buckets": lambda: tokens().bucket_by_sequence_length(len, [4], 5, no_padding=True),
    "packs": lambda: tokens().pack(9).batch(4),
    "cached rows": lambda: table().map(dict).cache().shuffle(seed=1).batch(5),
    "cached batches": lambda: table().batch(5).cache().shuffle(seed=1),
    "zip": lambda: fl.zip(table().batch(5), tokens().padded_batch(5)),
    "mix": lambda: fl.mix([fl.range(9).map(abs), fl.range(50, 64)], seed=0).batch(5),
    "mixed batches": lambda: fl.mix([fl.range(9).batch(4), fl.range(50, 64).batch(5)], seed=0),
    "windows": lambda: table().windows(3, horizon=1, target="y").shuffle(seed=0).batch(7),
    "encoded": lambda: table().batch(5).encode(fl.Encoder.fit(table())).as_supervised("y"),
    "selected": lambda: table().batch(5).select("y", "a").repeat(2),
    "interleaved": lambda: fl.range(3, 7).interleave(lambda n: fl.range(n).shuffle().batch(4)),
}


def real_rows(data, mask=None):
    columns = []
    map_leaves(lambda column: columns.append(list(map(values, column))), data)
    found = list(zip(*columns, strict=True))
    return found if mask is None else [row for row, real in zip(found, mask, strict=True) if real]


@pytest.mark.parametrize("build", BATCHES.values(), ids=BATCHES)
def test_the_parts_make_up_each_batch(build):
    whole = build()
    ranks = [build().distribute(rank=rank, world_size=3, remainder="pad") for rank in range(3)]
    for _ in range(2):
        for batch, *parts in zip(whole, *ranks, strict=True):
            assert [row for part in parts for row in real_rows(*part)] == real_rows(batch)


def own(ds, rank=0):
    return ds.batch(4).distribute(rank=rank, world_size=2)


def test_ranks_keep_each_others_caches(tmp_path):
    for rank in range(2):
        own(fl.range(8), rank).materialize(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert own(fl.range(8), 0).cache(tmp_path).to_numpy().tolist() == [0, 1, 4, 5]


def test_an_encoder_is_not_fitted_on_one_ranks_rows():
    with pytest.raises(fl.PlanError, match="each rank would learn another"):
        fl.Encoder.fit(own(table().take(20)))


def test_a_part_is_not_joined_to_whole_batches():
    with pytest.raises(fl.PlanError, match="batches of rank 0 of 2 to those of all ranks"):
        own(fl.range(8)).concatenate(fl.range(8).batch(4))
