"""Odd but legal pipelines, and input that NumPy would change in silence."""

from collections import UserDict

import numpy as np
import pytest

import feedline as fl
from feedline._ops import no_progress
from tests.contract.checks import arrays_in, check_contract, values


def rows_of(ds):
    return {int(row) for array in arrays_in(ds.to_numpy()) for row in array.flat}


SHIFTED = {
    "windows": lambda s: (s.windows(10), s.skip(10).windows(5)),
    "rows": lambda s: (s.windows(10), s.map(lambda x: x).skip(10)),
    "tiles": lambda s: (s.windows(10, step=10), s.skip(5).windows(10, step=10)),
    "skipped windows": lambda s: (s.windows(4), s.windows(4).skip(4)),
    "nested": lambda s: (fl.zip(s.windows(10), s.windows(10)), s.skip(12)),
}


@pytest.mark.parametrize("pair", SHIFTED.values(), ids=SHIFTED)
def test_a_split_keeps_apart_windows_that_are_zipped_to_their_own_series(pair):
    ds = fl.zip(*pair(fl.range(200)), strict=False)
    for train, validation in [ds.split(validation=0.2), *ds.kfold(3)]:
        assert not rows_of(train) & rows_of(validation)
    with pytest.raises(fl.PlanError, match="would leak"):
        ds.split(validation=0.2, shuffle=True)


def test_zipped_targets_split_as_a_horizon_does():
    series = fl.range(200)
    zipped = fl.zip(series.windows(10), series.skip(10).windows(5), strict=False)
    direct = series.windows(10, horizon=5)
    for one, other in zip(zipped.split(test=0.2), direct.split(test=0.2), strict=True):
        np.testing.assert_equal(one.to_numpy(), other.to_numpy())


def test_zipped_halves_of_a_series_lose_no_more_than_each_would():
    series = fl.range(200)
    halves = series.take(100).windows(10), series.skip(100).windows(10)
    assert len(fl.zip(*halves).split(test=20).train) == len(halves[0].split(test=20).train)


@pytest.mark.parametrize("through_function", [False, True])
def test_a_column_of_windows_is_a_column_of_their_series(through_function):
    ids = np.repeat(np.arange(5), 20)
    windows = fl.from_arrays(np.c_[np.arange(100), ids]).windows(5, groups=1)
    windows = windows.map(lambda x: x) if through_function else windows
    by_column, by_array = (windows.split(test=0.2, groups=g, shuffle=True) for g in (1, ids))
    assert len(by_column.test) == 16
    np.testing.assert_equal(by_column.test.to_numpy(), by_array.test.to_numpy())


@pytest.mark.parametrize("through_function", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_predicate_cannot_change_an_element(through_function, batch_size):
    def meddle(row):
        row["x"] -= 100
        row["tokens"][...] = 0
        return row.pop("keep")

    tokens = fl.Ragged([1, 2, 3, 4], [0, 1, 2, 4])
    ds = fl.from_arrays({"x": np.ones((3, 2)), "tokens": tokens, "keep": [True, False, True]})
    source = ds.map(lambda row: row, spec=ds.element_spec) if through_function else ds
    kept = source.filter(meddle).batch(batch_size)
    assert values(kept.to_numpy()) == values(ds.subset([0, 2]).to_numpy())


def stream():
    return fl.from_generator(lambda: range(6))


@pytest.mark.parametrize(
    "build",
    [
        lambda: fl.range(6).repeat().batch(2).map(lambda x: x[x < 0]).unbatch(),
        lambda: stream().repeat().batch(2).map(lambda x: x[x < 0]).unbatch(),
        lambda: stream().repeat().batch(2).filter(lambda _: False),
        lambda: stream().batch(2).repeat().unbatch().filter(lambda _: False),
    ],
)
def test_an_endless_pipeline_that_gives_nothing_is_an_error(build, monkeypatch):
    monkeypatch.setattr(no_progress, "HOPELESS_ELEMENTS", 50)
    with pytest.raises(fl.PlanError, match="would look for ever"):
        build().peek()


def test_a_long_wait_within_one_pass_is_no_error(monkeypatch):
    monkeypatch.setattr(no_progress, "HOPELESS_ELEMENTS", 50)
    rows = fl.from_generator(lambda: range(400)).repeat()
    assert rows.batch(2).map(lambda x: x[x == 399]).unbatch().peek() == 399
    assert rows.flat_map(lambda x: fl.range(x, x + 1)).filter(lambda x: x == 399).peek() == 399


def test_an_endless_stream_of_empty_rows_unbatches_to_nothing():
    ds = fl.from_arrays(np.zeros((3, 0))).filter(lambda _: True).repeat().unbatch()
    assert (len(ds), list(ds)) == (0, [])


def test_ragged_fields_go_through_windows_and_splits():
    rows = fl.Ragged(np.arange(45), np.cumsum([0, *range(10)]))

    def build():
        windows = fl.from_arrays({"r": rows}).windows(2, horizon=1, target="r")
        return windows.split(test=2).test.batch(2)

    ((inputs, targets),) = check_contract(build, exact_spec=False)
    assert inputs["r"].to_list() == [rows[6:8].to_list(), rows[7:9].to_list()]
    assert targets.to_list() == [rows[8:9].to_list(), rows[9:].to_list()]


MASKED = np.ma.array([1, 2], mask=[False, True])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.from_arrays([2**63 + 1, -1]), "would round 9223372036854775809"),
        (lambda: fl.from_arrays([0.5, 2**53 + 1]), "would round 9007199254740993"),
        (lambda: fl.from_arrays([MASKED, MASKED]), "masked entries"),
        (lambda: fl.range(5).subset(MASKED), "masked entries"),
        (lambda: fl.range(5).subset([[1], [2, 3]]), "cannot use its indices"),
        (lambda: fl.range(2).map(lambda _: 2**64 - 1).peek(), "does not fit int64"),
        (lambda: fl.range(9).split(test=2, stratify=np.zeros((9, 0))), "rows are empty"),
        (lambda: fl.from_generator(lambda: {"x": [1, 2]}).peek(), "returned one dict"),
        (lambda: fl.zip([fl.range(2), fl.range(2)]), r"zip\(\*datasets\)"),
        (
            lambda: fl.range(3).batch(2).concatenate(fl.range(3).batch(2).batch(2)),
            "batches to batches of batches",
        ),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build()


def test_large_floats_and_exact_integers_may_share_a_list():
    items = [1e300, float("inf"), 2**60]
    assert fl.from_arrays(items).to_numpy().tolist() == items


def test_a_chain_too_deep_to_read_is_refused_where_it_is_built():
    ds = fl.range(2)
    for _ in range(127):
        ds = ds.map(abs)
    assert ds.to_numpy().tolist() == [0, 1]
    with pytest.raises(fl.PlanError, match="more than 128 steps"):
        ds.map(abs)


def test_a_random_function_that_cannot_take_rng_is_refused():
    with pytest.raises(fl.PlanError, match=r"<lambda>\(x, g\) has no such parameter"):
        fl.range(2).random_map(lambda x, g: x)
    assert len(fl.range(2).random_map(lambda x, **given: given["rng"].random()).to_numpy()) == 2


def test_images_of_unlike_sizes_point_to_resizing():
    with pytest.raises(fl.DataError, match=r"decode_image\(field, size="):
        fl.from_sequence([np.zeros((n, 4, 3), np.uint8) for n in (2, 3)]).batch(2).peek()


def test_a_list_of_mappings_is_not_taken_for_their_keys():
    rows = fl.range(1).map(lambda _: [UserDict(a=1, b=2), UserDict(a=3, b=4)])
    assert rows.peek().tolist() == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
