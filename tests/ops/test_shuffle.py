"""The shuffle is a true one. The statistical tests are seeded, so their verdicts are fixed."""

from collections import Counter
from itertools import islice
from math import factorial

import numpy as np
import pytest
from scipy import stats

import feedline as fl


def order(count, seed=0, epoch=0):
    ds = fl.range(count).shuffle(seed=seed)
    ds.set_epoch(epoch)
    return ds.to_numpy()


def orders(count, epochs, seed=0):
    return fl.range(count).shuffle(seed=seed).repeat(epochs).to_numpy().reshape(epochs, count)


def assert_uniform(counts):
    assert 1e-4 < stats.chisquare(np.ravel(counts)).pvalue < 1 - 1e-4


def test_a_permutation_at_every_small_size(kernels):
    for count in range(600):
        assert np.array_equal(np.sort(order(count, seed=count)), np.arange(count))


@pytest.mark.parametrize("power", range(10, 21))
def test_a_permutation_around_powers_of_two(kernels, power):
    for count in (2**power - 1, 2**power, 2**power + 1):
        assert np.array_equal(np.sort(order(count)), np.arange(count))


@pytest.mark.parametrize("count", [2**32 - 1, 2**32 + 1, 10**12, 2**62 + 1, 2**63 - 2])
def test_huge_sizes_stay_in_range_and_spread_evenly(kernels, count):
    rows = fl.range(count).shuffle(seed=0).skip(count - 50_000).to_numpy()
    assert len(np.unique(rows)) == 50_000
    assert 0 <= rows.min() <= rows.max() < count
    assert_uniform(np.bincount(rows // -(-count // 50)))
    assert_uniform(np.bincount(rows % 64))


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6])
def test_the_orders_of_a_few_rows_are_equally_likely_over_epochs(count):
    seen = Counter(map(bytes, orders(count, 60 * factorial(count))))
    assert len(seen) == factorial(count)
    assert_uniform(list(seen.values()))


def test_the_orders_of_a_few_rows_are_equally_likely_over_seeds():
    seen = Counter(bytes(order(4, seed)) for seed in range(1500))
    assert len(seen) == 24
    assert_uniform(list(seen.values()))


@pytest.mark.parametrize("count", [256, 257, 300, 1025])
def test_places_pairs_and_parity_are_uniform_where_the_network_is_smallest(count):
    epochs = 30 * count
    heads = fl.range(count).shuffle(seed=1).take(65).repeat(epochs).to_numpy().reshape(epochs, 65)
    assert_uniform(np.bincount(heads[:, 0], minlength=count))
    for other in (1, 2, 16, 32, 64):
        assert_uniform(np.bincount((heads[:, other] - heads[:, 0]) % count, minlength=count)[1:])
    odd = sum(np.triu(o[:, None] > o).sum() % 2 for o in orders(count, 60))
    assert 15 < odd < 45


@pytest.mark.parametrize("count", [1000, 60_000, 65_537])
def test_class_sorted_rows_mix_as_under_a_uniform_shuffle(count):
    def spread(rows):
        labels = (rows * 10 // count)[: count // 100 * 100].reshape(-1, 100)
        return (labels[:, :, None] == np.arange(10)).sum(axis=1).var()

    rng = np.random.default_rng(0)
    ours = [spread(order(count, seed)) for seed in range(30)]
    uniform = [spread(rng.permutation(count)) for _ in range(30)]
    assert stats.ks_2samp(ours, uniform).pvalue > 1e-3


@pytest.mark.parametrize("count", [200, 5000])
def test_neighbouring_seeds_and_epochs_share_no_order(count):
    grid = np.array([order(count, seed, epoch) for seed in range(5) for epoch in range(5)])
    off_diagonal = ~np.eye(len(grid), dtype=bool)
    assert (grid[:, None] == grid).sum(axis=2)[off_diagonal].max() < 10
    assert np.abs(np.corrcoef(grid)[off_diagonal]).max() < 4.5 / count**0.5
    successors = [set(zip(o[:-1].tolist(), o[1:].tolist(), strict=True)) for o in grid]
    assert max(len(a & b) for a in successors for b in successors if a is not b) < 10


def test_the_buffer_size_and_maps_change_nothing_in_an_indexed_shuffle():
    plain = order(500, seed=3).tolist()
    assert fl.range(500).shuffle(2, seed=3).to_numpy().tolist() == plain
    assert fl.range(500).map(lambda x: x).shuffle(seed=3).to_numpy().tolist() == plain


def test_equal_seeds_pair_separate_chains_but_not_two_shuffles_of_one():
    left, right = fl.zip(fl.range(300).shuffle(seed=1), fl.range(300).shuffle(seed=1)).to_numpy()
    assert np.array_equal(left, right)
    twice = fl.range(300).shuffle(seed=1).shuffle(seed=1).to_numpy()
    assert not np.array_equal(twice, left[left])


def test_a_fixed_shuffle_is_the_same_in_every_epoch():
    ds = fl.range(50).shuffle(reshuffle_each_iteration=False)
    assert list(ds) == list(ds) != list(range(50))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("count", [3, None])
def test_a_shuffle_after_repeat_misses_no_row_in_any_pass(streams, count):
    source = fl.from_generator(lambda: range(40)) if streams else fl.range(40)
    ds = source.repeat(count).map(lambda x: x).skip(10).take(105).shuffle(7, seed=0)
    first, second, third = np.split(ds.to_numpy(), [30, 70])
    assert sorted(first) == list(range(10, 40))
    assert sorted(second) == list(range(40)) != second.tolist()
    assert sorted(third) == list(range(35))


def test_an_endless_repeat_is_shuffled_pass_by_pass_without_a_buffer():
    passes = np.reshape(list(islice(fl.range(300).repeat().shuffle(seed=0), 900)), (3, 300))
    assert (np.sort(passes) == np.arange(300)).all()
    assert len(set(map(bytes, passes))) == 3


def test_oversampled_rows_mix_with_the_rest():
    rare = fl.range(1000, 1010).repeat(50)
    rows = fl.range(500).concatenate(rare).shuffle(seed=0).to_numpy()
    assert 0.4 < (rows[:500] >= 1000).mean() < 0.6


def test_an_endless_input_without_passes_uses_the_buffer():
    endless = fl.range(1000).repeat().batch(1)
    with pytest.raises(fl.PlanError, match="needs a buffer_size, because its input is endless"):
        endless.shuffle()
    rows = endless.shuffle(10, seed=0).take(100).to_numpy()
    assert rows.tolist() != sorted(rows)
    assert (rows < np.arange(100) + 10).all()


def test_a_buffer_as_large_as_the_stream_gives_every_order_alike():
    ds = fl.from_generator(lambda: range(4)).shuffle(4, seed=0)
    assert_uniform(list(Counter(bytes(list(map(int, ds))) for _ in range(1200)).values()))


def test_a_stream_needs_a_buffer_size():
    with pytest.raises(fl.PlanError, match=r"needs a buffer_size, because filter.* makes a stream"):
        fl.range(5).filter(bool).shuffle()
