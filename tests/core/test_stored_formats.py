"""What a seed gives, and what a state holds, never changes. Never rewrite the files in stored/."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import through_json, values

STORED = Path(__file__).parent / "stored"
LABELS = np.arange(40) * 7 % 11 % 4
GROUPS = np.arange(40) * 5 % 13


def in_epoch(ds, epoch):
    ds.set_epoch(epoch)
    return ds


def stream(count):
    return fl.from_generator(lambda: range(count))


ORDERS = {
    **{
        f"shuffle of {count}": lambda count=count: fl.range(count).shuffle(seed=0)
        for count in (10, 256, 257, 65_537, 10**12, 2**63 - 2)
    },
    "another seed": lambda: fl.range(1000).shuffle(seed=2**64 - 1),
    "another epoch": lambda: in_epoch(fl.range(1000).shuffle(seed=0), 5),
    "second shuffle": lambda: fl.range(1000).shuffle(seed=0).shuffle(seed=0),
    "passes": lambda: in_epoch(fl.range(5).repeat(4).skip(2).shuffle(seed=0), 1),
    "endless passes": lambda: in_epoch(fl.range(5).shuffle(seed=0).repeat(), 1),
    "buffer": lambda: in_epoch(stream(30).shuffle(6, seed=0), 1),
    "buffer over passes": lambda: stream(7).repeat(3).shuffle(3, seed=0),
    "test": lambda: fl.range(40).split(test=8).test,
    "validation": lambda: fl.range(100_000).split(validation=0.001, test=0.1, seed=1).validation,
    "stratified": lambda: fl.range(40).split(validation=9, test=6, stratify=LABELS).validation,
    "grouped": lambda: fl.range(40).split(validation=9, test=6, groups=GROUPS).validation,
    "fold": lambda: list(fl.range(40).kfold(3))[1].validation,
    "stratified fold": lambda: list(fl.range(40).kfold(3, stratify=LABELS))[1].validation,
    "grouped fold": lambda: list(fl.range(40).kfold(3, groups=GROUPS))[1].validation,
    "raw bits of a random function": lambda: fl.range(4).random_map(
        lambda _, rng: rng.bit_generator.random_raw() >> 40, seed=0
    ),
}

RESUMED = {
    "indexed": lambda: (
        fl.from_arrays({"x": np.arange(40, dtype="i4"), "s": list("ab" * 20)})
        .split(test=5, stratify=LABELS)
        .train.subset(range(30))
        .repeat(2)
        .shuffle()
        .batch(8, drop_remainder=True)
    ),
    "windows": lambda: fl.range(30).windows(3, horizon=1).split(test=0.5).train.shuffle(seed=0),
    "stream": lambda: (
        fl.zip(stream(12), fl.range(12))
        .filter(lambda a, _: a % 5)
        .concatenate(fl.from_sequence([(50, 51), (60, 61)]))
        .batch(2)
        .unbatch()
        .repeat(2)
        .shuffle(4)
        .skip(1)
        .enumerate()
        .batch(2)
    ),
}


def stored(name):
    return json.loads((STORED / name).read_text())


def head(ds):
    return [int(row) for row in islice(ds, 20)]


@pytest.mark.parametrize("name", ORDERS)
def test_orders_and_membership(kernels, name):
    assert head(ORDERS[name]()) == stored("orders-1.json")[name]


@pytest.mark.parametrize("name", RESUMED)
def test_a_state_of_version_1_resumes(name):
    saved, ds = stored("states-1.json")[name], RESUMED[name]()
    ds.load_state_dict(saved["state"])
    assert through_json([values(element) for element in ds]) == saved["rest"] != []
