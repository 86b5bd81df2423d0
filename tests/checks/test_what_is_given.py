"""Splits, a generator's own batches, periodic series and tf.data, as arguments of `fl.check`."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import SORTED, X, Y, assert_clean, only, report, rows


def test_a_split_stands_for_its_parts():
    found = assert_clean(rows().split(test=0.2))
    assert "split-leak: train and test are parts of one split." in found.proved
    only("split-leak", "error", rows().split(test=0.2), rows().split(test=0.2).test)
    with pytest.raises(fl.PlanError, match="got validation twice"):
        fl.check(rows().split(validation=0.2), rows())


@pytest.mark.parametrize("kind", [tuple, list, lambda parts: dict(enumerate(parts))])
def test_several_datasets_as_one_part_are_refused(kind):
    with pytest.raises(fl.PlanError, match="several datasets for train"):
        fl.check(kind(rows().split(test=0.2)))


def pieces(x, y, sizes):
    ends = np.cumsum(sizes)[:-1]
    return fl.from_generator(lambda: zip(np.split(x, ends), np.split(y, ends), strict=True))


def test_the_rows_of_a_generators_batches_are_checked():
    train = pieces(X[:500], Y[:500], [32] * 16)
    assert "non-finite: none in 500 rows of train." in assert_clean(train).proved
    only("duplicate-rows", "error", train, pieces(X[7:57], Y[7:57], [50]))
    only("weak-shuffle", "warning", pieces(X, SORTED, [30] * 20))
    assert "has 16 batches" in only("runs-out-of-data", "error", train, steps_per_epoch=500)


def test_labelled_sequences_stay_rows():
    uneven = pieces(X, SORTED, [20, 40] * 10)
    assert "non-finite: none in 20 rows of train." in assert_clean(uneven).proved
    even, held = pieces(X, SORTED, [30] * 20), pieces(X * 2, SORTED, [30] * 20).batch(4)
    assert "non-finite: none in 20 rows of train." in assert_clean(even, held).proved
    assert_clean(pieces(X, Y, [30] * 20), model=lambda x: np.asarray(x)[:, :, :3])


PERIOD = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
SERIES = {
    "exact": np.tile(PERIOD, (40, 1)),
    "few periods": np.tile(np.random.default_rng(0).normal(size=(500, 1)), (4, 1)),
    "sine": np.sin(np.arange(2000) * np.pi / 25).astype(np.float32)[:, None],
}


@pytest.mark.parametrize("series", SERIES.values(), ids=SERIES)
def test_a_periodic_series_is_no_leak(series):
    windows = fl.from_arrays(series).windows(20, horizon=1)
    assert_clean(windows.split(validation=0.2))
    assert_clean(*(fl.from_arrays(s).windows(20) for s in np.split(series, [1600])))
    assert_clean(rows(*windows.to_numpy()).split(validation=0.2, shuffle=False, gap=20))


def test_data_that_was_repeated_before_the_split_still_leaks():
    only("duplicate-rows", "error", rows(np.tile(X, (4, 1)), np.tile(Y, 4)).split(validation=0.2))
    twice = fl.from_arrays(np.tile(X, (2, 1))).windows(20)
    only("duplicate-rows", "error", twice.split(validation=0.2))


@pytest.mark.slow
def test_a_tf_data_shuffle_is_left_where_it_was(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    from feedline._checks import foreign

    def mixed():
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(600, seed=1)

    def order(ds):
        return np.concatenate([y for _, y in ds.as_numpy_iterator()]).tolist()

    checked = mixed().batch(32).cache().prefetch(1)
    assert_clean(checked)
    assert order(checked) == order(mixed().batch(32))
    ds = mixed()
    only("duplicate-rows", "error", ds.skip(100).batch(32), ds.take(100).batch(32))
    assert order(ds.batch(32)) == order(checked)

    monkeypatch.setattr(foreign, "_MOST_COPIED_BYTES", 1000)
    assert any("moved its shuffle on" in line for line in report(ds.batch(32)).sampled)


def test_windows_that_were_oversampled_before_a_random_split_are_not_called_periodic():
    x, y = fl.from_arrays(X).windows(20, horizon=1).to_numpy()
    chosen = np.r_[: len(x), np.tile(np.arange(100), 5)]
    assert report(rows(x[chosen], y[chosen]).split(validation=0.2, shuffle=True)).errors
