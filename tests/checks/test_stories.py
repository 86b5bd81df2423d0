"""Mistakes that people really made, at their real size."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl
from tests.checks.asking import assert_clean, only

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def windows():
    series = np.random.default_rng(0).normal(size=(1_462_220, 1)).astype(np.float32)
    both = sliding_window_view(series, 60, axis=0).transpose(0, 2, 1)
    return both[:, :30], both[:, 30:]


def test_counts_of_rows_on_batches(windows):
    ds = fl.from_arrays(*windows).shuffle().repeat(3).batch(500, drop_remainder=True)
    train, validation = ds.skip(292432).take(1169728).cache(), ds.take(292432).cache()
    assert only("empty-dataset", "error", train, validation, epochs=1000, steps_per_epoch=1) == (
        "train is empty: skip(292432) at HERE skips batches, and there are only 8,772.\n"
        "  292,432 is 20% of the 1,462,161 rows, so it was probably meant in rows.\n"
        "  Split before shuffle, repeat and batch: train, validation = ds.split(validation=0.2)"
    )


def test_the_same_in_tf_data(windows):
    import tensorflow as tf

    ds = tf.data.Dataset.from_tensor_slices(windows[0][:, :1].copy()).shuffle(1000).repeat(3)
    ds = ds.batch(500, drop_remainder=True)
    text = only(
        "empty-dataset", "error", ds.skip(292432).take(1169728).cache(), ds.take(292432).cache()
    )
    assert "skips batches, and there are only 8,772.\n  292,432 is 20% of the 1,462,161" in text


def test_batches_divided_after_a_repeat(windows):
    ds = fl.from_arrays(*windows).shuffle(seed=0).repeat(3).batch(500, drop_remainder=True)
    text = only("split-leak", "error", ds.skip(1754).cache(), ds.take(1754).cache())
    assert text.startswith("877,000 of validation's 877,000 rows (100%) are in train too.")
    assert "cuts after repeat(3)" in text


def test_batches_divided_after_a_shuffle(windows):
    ds = fl.from_arrays(*windows).shuffle(seed=0).batch(500, drop_remainder=True)
    assert "292,000 rows (96%) are in train too within 3 epochs" in only(
        "split-leak", "error", ds.skip(584), ds.take(584)
    )


def test_following_the_printed_fixes_ends_in_a_clean_report(windows):
    def checked(**options):
        train, validation = fl.from_arrays(*windows).split(validation=0.2, **options)
        return train.shuffle().batch(500, drop_remainder=True), validation.batch(500)

    text = only("overlapping-rows", "error", *checked(shuffle=True))
    assert text.startswith("About 292,432 of validation's 292,432 rows (100%) share steps")
    assert text.endswith("split(validation=0.2, shuffle=False, gap=59)")
    assert_clean(*checked(shuffle=False, gap=59))


def test_a_test_set_that_is_the_training_file(tmp_path):
    rng = np.random.default_rng(0)
    np.savetxt(tmp_path / "inputs.txt", rng.random((200, 135)), delimiter=",")
    np.savetxt(tmp_path / "labels.txt", rng.integers(0, 2, 200), "%d")

    def read():
        return fl.zip(
            fl.read_matrix(tmp_path / "inputs.txt"), fl.read_matrix(tmp_path / "labels.txt")
        )

    assert only("split-leak", "error", read(), None, read()).startswith("200 of test's 200 rows")
