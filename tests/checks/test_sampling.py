"""Which rows a sampler, a generator or a number of steps reaches, and the order of a test set."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import SORTED, X, Y, assert_clean, only, rows


@pytest.fixture
def data():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch.utils.data


def tensors(data, x=X, y=Y):
    import torch

    return data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))


@pytest.mark.slow
def test_a_sampler_that_reaches_few_rows(data):
    def loader(weights):
        return data.DataLoader(tensors(data), 32, sampler=data.WeightedRandomSampler(weights, 600))

    by_class = 1 / np.bincount(Y)
    assert "3 weights for 600 rows" in only("unused-data", "error", loader(by_class))
    assert_clean(loader(by_class[Y]))
    few = np.where(np.arange(600) < 20, 1, 1e-9)
    assert "20 distinct rows of 600" in only("unused-data", "warning", loader(few))


@pytest.mark.slow
def test_loaders_over_one_dataset(data):
    shared = tensors(data)

    def loader(start, stop):
        return data.DataLoader(shared, 32, sampler=data.SubsetRandomSampler(range(start, stop)))

    assert_clean(loader(0, 400), loader(400, 600))
    text = only("split-leak", "error", loader(0, 450), loader(400, 600))
    assert "50 of validation's 200 rows" in text
    assert "random_split" in text
    assert_clean(loader(0, 400), loader(400, 500), loader(500, 600))
    shuffled = data.DataLoader(data.Subset(shared, range(400, 600)), 32, shuffle=True)
    assert "shuffle=False" in only("shuffled-test", "warning", loader(0, 400), test=shuffled)

    def collated(start, stop):
        sampler = data.SubsetRandomSampler(range(start, stop))
        return data.DataLoader(
            shared, 32, sampler=sampler, collate_fn=lambda r: data.default_collate(r)
        )

    assert_clean(collated(0, 400), collated(400, 500), collated(500, 600))
    in_order = data.DataLoader(tensors(data, X, SORTED), 30)
    assert "shuffle=True" in only("weak-shuffle", "warning", in_order)


def test_a_shuffled_test_set():
    train, validation, test = rows().split(validation=0.2, test=0.2)
    text = only("shuffled-test", "warning", train, validation, test.shuffle(seed=1).batch(8))
    assert "shuffled by shuffle(seed=1) at HERE" in text
    assert_clean(train, validation.shuffle(seed=1), test)
    fixed = rows().shuffle(seed=0, reshuffle_each_iteration=False)
    assert_clean(fixed.skip(100).shuffle(), test=fixed.take(100))


def test_steps_given_in_rows():
    endless = rows().shuffle(seed=0).repeat().batch(50)
    text = only("steps-in-rows", "warning", endless, steps_per_epoch=600)
    assert text.endswith("Give steps_per_epoch=12.")
    assert_clean(endless, steps_per_epoch=12)
    assert_clean(rows().shuffle(seed=0).repeat().batch(1), steps_per_epoch=600)


@pytest.mark.parametrize("last", [600, 576])
def test_steps_given_in_rows_to_a_generator(last):
    def endless():
        while True:
            for start in range(0, last, 32):
                yield X[start : start + 32], Y[start : start + 32]

    only_a_while = {"time_budget": 2, "epochs": 1}
    text = only("steps-in-rows", "warning", endless, steps_per_epoch=600, **only_a_while)
    assert text.endswith("Give steps_per_epoch=19.")
    assert_clean(endless, steps_per_epoch=19, **only_a_while)


def test_few_steps_of_a_stream():
    stream = fl.from_generator(lambda: zip(X, Y, strict=True)).batch(10)
    assert "60 of train's 600 rows" in only(
        "unused-data", "warning", stream, epochs=2, steps_per_epoch=3
    )
    assert_clean(stream, epochs=2, steps_per_epoch=60)


def test_a_generator_that_samples_each_batch_afresh():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(5000, 3)), rng.integers(0, 2, 5000)

    def reader(order):
        return lambda: ((x[chosen], y[chosen]) for chosen in order.reshape(-1, 50))

    afresh, passes = rng.integers(0, 5000, 5000), np.tile(rng.permutation(5000)[:2500], 2)
    text = only("unused-data", "warning", reader(afresh), epochs=1, steps_per_epoch=100)
    assert "picks each batch afresh" in text
    assert_clean(reader(passes), epochs=1, steps_per_epoch=100)
    assert_clean(reader(rng.integers(0, 500, 5000)), epochs=1, steps_per_epoch=100)
