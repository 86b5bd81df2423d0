"""Splits, arrays, generators, a `PyDataset` and periodic series, as arguments of `fl.check`."""

from itertools import count

import numpy as np
import pytest

import feedline as fl
from feedline._checks import plans, reading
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


def test_windows_that_were_oversampled_before_a_random_split_are_not_called_periodic():
    x, y = fl.from_arrays(X).windows(20, horizon=1).to_numpy()
    chosen = np.r_[: len(x), np.tile(np.arange(100), 5)]
    assert report(rows(x[chosen], y[chosen]).split(validation=0.2, shuffle=True)).errors


def test_inputs_and_targets_as_two_arguments():
    assert "non-finite: none in 600 rows of train." in assert_clean(X, Y).proved
    assert "non-finite: none in 600 rows of train." in assert_clean([X, X + 1], Y.tolist()).proved
    text = only("non-finite", "error", X, np.where(Y == 2, np.nan, Y))
    assert "In train, field 1 is not finite" in text
    # Arrays that are alike are two parts, unless a model needs targets.
    only("split-leak", "error", X, X)
    only("split-leak", "error", (X, Y), (X, Y))
    assert_clean(X, X + 1, model=lambda x: x)


def test_a_generator_function():
    def read():
        for start in range(0, 600, 30):
            yield [X[start : start + 30], SORTED[start : start + 30]]

    def for_ever():
        while True:
            yield from read()

    def until_the_end():
        while True:
            yield X[:30], Y[:30]
            return

    only("weak-shuffle", "warning", read)
    assert_clean(until_the_end)
    endless = report(for_ever, time_budget=0).findings[0]
    assert (endless.code, "the generator for_ever at" in endless.message) == ("endless-epoch", True)


@pytest.mark.slow
def test_a_py_dataset():
    keras = pytest.importorskip("keras")

    class Batches(keras.utils.PyDataset):
        def __init__(self, x):
            super().__init__()
            self.x = x

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return [self.x[30 * index : 30 * index + 30]], Y[30 * index : 30 * index + 30]

    assert "non-finite: none in 600 rows of train." in assert_clean(Batches(X)).proved
    assert "has 20 batches" in only("runs-out-of-data", "error", Batches(X), steps_per_epoch=600)
    broken = X.copy()
    broken[95, 2] = np.nan
    assert "row 5 of batch 3" in only("non-finite", "error", Batches(broken))


def test_the_headline_says_when_little_was_read(monkeypatch):
    def headline(*parts, **options):
        return str(report(*parts, **options)).splitlines()[0]

    assert headline(rows().batch(10)) == "fl.check found nothing wrong."
    assert headline(rows(), time_budget=0) == "fl.check read no row of train, and found no mistake."
    monkeypatch.setattr(reading, "MOST_ROWS", 100)
    assert "of train's 1,000,000,000 rows, and found" in headline(fl.range(10**9))
    assert "fl.check read only 127 rows of train" in headline(fl.from_generator(count))
    assert "caveat" not in report(rows(), time_budget=0).to_json()


@pytest.mark.parametrize("passes", [None, 3])
def test_a_leak_that_the_plan_settles_needs_no_tracing(monkeypatch, passes):
    monkeypatch.setattr(plans, "_MOST_POSITIONS", 0)
    batches = rows().shuffle(seed=0).repeat(passes).batch(10)
    parts = batches.skip(20).take(100), batches.take(20)
    assert "cuts after repeat(" in only("split-leak", "error", *parts, time_budget=0)
    mixed = rows().shuffle(seed=0)
    only("split-leak", "error", mixed.skip(100), mixed.take(100), time_budget=0)
    assert not report(mixed.skip(100).cache(), mixed.take(100).cache()).errors
