"""`windows`, and splits over them."""

from datetime import timedelta
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import feedline as fl
from tests.contract.checks import arrays_in, check_contract


def firsts(ds):
    return [int(window[0]) for window in ds]


def rows_of(ds):
    return {int(row) for element in ds for array in arrays_in(element) for row in array.flat}


def assert_apart(parts):
    for one, other in combinations(map(rows_of, parts), 2):
        assert one
        assert other
        assert not one & other


def test_targets_follow_the_window_or_start_where_asked():
    ds = fl.range(20)
    for options, wanted in [
        ({"horizon": 2}, ([0, 1, 2], [3, 4])),
        ({"horizon": 1, "dilation": 3}, ([0, 3, 6], [7])),
        ({"horizon": 3, "target_offset": 1}, ([0, 1, 2], [1, 2, 3])),
        ({"horizon": 1, "target_offset": 0}, ([0, 1, 2], [0])),
        ({"horizon": 1, "target_offset": 9}, ([0, 1, 2], [9])),
    ]:
        windows = ds.windows(3, **options)
        assert tuple(part.tolist() for part in windows.peek()) == wanted
        assert max(rows_of(windows)) == 19


@pytest.mark.parametrize("through_function", [False, True])
@pytest.mark.parametrize(
    ("source", "target", "wanted"),
    [
        (np.arange(18).reshape(6, 3), 1, [7, 10]),
        (np.arange(18).reshape(6, 3), [2, 0], [[8, 6], [11, 9]]),
        ({"a": np.arange(6), "b": -np.arange(6)}, "b", [-2, -3]),
        ({"a": np.arange(6), "b": -np.arange(6)}, ["b"], {"b": [-2, -3]}),
        ((np.zeros((6, 4)), np.array(list("abcdef"))), 1, ["c", "d"]),
    ],
)
def test_target_picks_fields_or_columns(source, target, wanted, through_function):
    def build():
        ds = fl.from_arrays(source)
        ds = ds.map(lambda *x: x if len(x) > 1 else x[0]) if through_function else ds
        return ds.windows(2, horizon=2, target=target)

    np.testing.assert_equal(check_contract(build)[0][1], wanted)
    check_contract(lambda: build().batch(2))


def test_windows_never_cross_a_group():
    groups = ["a"] * 4 + ["b"] * 2 + ["c"] * 3 + ["a"] * 3
    windows = fl.range(12).windows(3, groups=groups)
    assert firsts(windows) == [0, 1, 6, 9]
    assert "Leaves out 2 of 12 rows" in windows.explain()


def test_groups_that_take_turns_are_gathered_by_time():
    table = {"day": np.repeat(np.arange(4), 2), "shop": np.tile([7, 9], 4), "row": np.arange(8)}
    windows = fl.from_arrays(table).windows(3, groups="shop", time="day").to_numpy()
    assert windows["row"].tolist() == [[0, 2, 4], [2, 4, 6], [1, 3, 5], [3, 5, 7]]
    with pytest.raises(fl.PlanError, match="take turns"):
        fl.from_arrays(table).windows(3, groups="shop")


DAYS = np.datetime64("2024-01-01") + np.array([0, 1, 2, 5, 6, 7, 8])


@pytest.mark.parametrize(
    "time",
    [
        DAYS,
        DAYS.astype(str),
        DAYS.tolist(),
        DAYS.astype(np.uint32),
        DAYS.astype(int) / 10,
        pd.Series(DAYS).dt.tz_localize("Europe/Paris"),
        np.datetime64("2024-01") + np.array([0, 1, 2, 4, 5, 6, 7]),
    ],
)
def test_windows_never_cross_a_gap_in_time(time):
    assert firsts(fl.range(7).windows(3, time=time)) == [0, 3, 4]


@pytest.mark.parametrize(
    ("time", "max_gap"),
    [(DAYS, timedelta(days=3)), (DAYS, np.timedelta64(72, "h")), (np.arange(7) / 10, 0.1)],
)
def test_max_gap_allows_longer_steps(time, max_gap):
    assert len(fl.range(7).windows(3, time=time, max_gap=max_gap)) == 5


@pytest.mark.parametrize(
    ("series", "wanted"),
    [
        (lambda: fl.range(4).concatenate(fl.range(10, 13)), [0, 1, 10]),
        (lambda: fl.range(4).repeat(2), [0, 1, 0, 1]),
        (lambda: fl.range(4).repeat().take(7).map(abs), [0, 1, 0]),
        (lambda: fl.range(4).concatenate(fl.range(10, 14)).skip(1).repeat(2), [1, 10, 11] * 2),
        (lambda: fl.range(4).concatenate(fl.range(10, 14)).subset([1, 2, 3, 4, 5, 6]), [1, 10]),
        (lambda: fl.range(6).concatenate(fl.range(10, 16)).shard(2, 0), [0, 10]),
        (lambda: fl.zip(fl.range(6), fl.range(3).repeat(2)).map(lambda a, _: a), [0, 3]),
        (lambda: list(fl.range(12).kfold(3, shuffle=False))[1].train, [0, 1, 8, 9]),
        (
            lambda: fl.range(12).split(test=3, groups=np.arange(12) // 3, shuffle=False)[0],
            [0, 3, 6],
        ),
        (lambda: fl.from_arrays(np.arange(6).reshape(2, 3)).unbatch(), [0, 3]),
    ],
)
def test_windows_never_cross_a_seam(series, wanted):
    assert [window[0] for window in check_contract(lambda: series().windows(3))] == wanted


def test_the_two_right_ways_to_split_a_series_agree():
    series = np.arange(1000, dtype=np.float32)[:, None]
    inputs, labels = fl.from_arrays(series).windows(30, horizon=30).to_numpy()
    direct = fl.from_arrays(series).windows(30, horizon=30).split(validation=0.2)
    ready_made = fl.from_arrays(inputs, labels).split(validation=0.2, shuffle=False, gap=59)
    assert list(map(len, direct)) == [941 - 188 - 59, 188]
    assert_apart(direct)
    for one, other in zip(direct, ready_made, strict=True):
        np.testing.assert_equal(one.to_numpy(), other.to_numpy())


THROUGH = {
    "nothing": lambda ds: ds,
    "map": lambda ds: ds.map(lambda *parts: np.concatenate(parts)),
    "zip": lambda ds: fl.zip(ds.map(lambda *_: np.zeros(0)), ds),
    "skip": lambda ds: ds.skip(3),
    "shard": lambda ds: ds.shard(2, 1),
    "subset": lambda ds: ds.subset(np.arange(len(ds)) % 5 > 0),
    "concatenate": lambda ds: ds.concatenate(
        ds.map(lambda *x: tuple(a + 999 for a in x) if len(x) > 1 else x[0] + 999)
    ),
    "split": lambda ds: ds.split(test=1).train,
}


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@settings(max_examples=200)
@given(st.data())
def test_parts_never_share_a_row(data):
    sizes = data.draw(st.lists(st.integers(5, 70), min_size=1, max_size=3))
    most = {"length": 5, "step": 4, "dilation": 2}
    options = {name: data.draw(st.integers(1, limit)) for name, limit in most.items()}
    if data.draw(st.booleans()):
        options |= {
            "horizon": data.draw(st.integers(1, 3)),
            "target_offset": data.draw(st.integers(0, 7)),
        }
    if data.draw(st.booleans()):
        options["groups"] = np.repeat(np.arange(len(sizes)), sizes)
    try:
        ds = data.draw(st.sampled_from(list(THROUGH.values())))(
            fl.range(sum(sizes)).windows(**options)
        )
        by = data.draw(st.sampled_from([{}, {"groups": np.arange(len(ds)) // 9, "shuffle": True}]))
        train = data.draw(st.sampled_from([None, 0.3]))
        found = [ds.split(train=train, validation=0.2, test=0.1, **by), *ds.kfold(3, **by)]
    except fl.PlanError:
        reject()
    for parts in found:
        assert_apart(parts)


def test_no_more_windows_are_dropped_than_must_be():
    train, validation = fl.range(40).windows(6, step=4).split(validation=2)
    assert (firsts(train), firsts(validation)) == ([0, 4, 8, 12, 16, 20], [28, 32])


def test_grouped_windows_are_split_in_time_within_each_group():
    groups = np.repeat([0, 1], [12, 22])
    train, validation = fl.range(34).windows(3, groups=groups).split(validation=0.2)
    assert firsts(validation) == [8, 9, 28, 29, 30, 31]
    assert firsts(train) == [*range(6), *range(12, 26)]


@pytest.mark.parametrize("by_field", [False, True])
def test_whole_series_can_be_held_out(by_field):
    shops = np.repeat(np.arange(10), 8)
    groups = "shop" if by_field else shops
    windows = fl.from_arrays({"shop": shops}).windows(3, horizon=1, groups=groups)
    parts = windows.split(test=0.2, groups=groups, shuffle=True)
    assert list(map(len, parts)) == [40, 10]
    assert_apart(parts)


def test_windows_that_do_not_overlap_may_be_split_at_random():
    parts = fl.range(100).windows(5, step=5).split(test=0.5, shuffle=True)
    assert_apart(parts)
    assert firsts(parts.test) != list(range(50, 100, 5))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.windows(11), "each spans 11 rows.* the series has only 10"),
        (lambda ds: ds.windows(8, horizon=3), "each spans 11 rows"),
        (lambda ds: ds.windows(6, groups=[0] * 5 + [1] * 5), "longest of the 2 unbroken .* has 5"),
        (lambda ds: ds.shuffle().windows(2), "after shuffle.* no longer neighbours"),
        (lambda ds: ds.split(test=2).train.map(abs).windows(2), r"after split\(train, random"),
        (lambda ds: ds.batch(2).windows(2), "has made them batches"),
        (lambda ds: ds.filter(bool).windows(2), "makes a stream"),
        (lambda ds: ds.windows(0), "length to be a whole number of at least 1"),
        (lambda ds: ds.windows(2, target=0), "no targets without a horizon"),
        (lambda ds: ds.windows(2, horizon=1, target=3), "finds no column 3"),
        (lambda ds: ds.windows(2, max_gap=1), "needs time="),
        (lambda ds: ds.windows(2, time=[0, 1, 2, 2, 3, 4, 5, 6, 7, 8]), "row 2 is at 2 and row 3"),
        (lambda ds: ds.windows(2, time=[*range(9), np.nan]), "no time in row 9"),
        (lambda ds: ds.take(7).windows(2, time=DAYS, max_gap=3), "a duration such as"),
        (lambda ds: ds.windows(3).split(test=2, shuffle=True), "would leak"),
        (lambda ds: ds.windows(3).subset([5, 0, 4]).split(test=1), "which windows share rows"),
        (lambda ds: ds.windows(8).split(test=1), "leaves train empty"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(fl.PlanError, match=message) as caught:
        build(fl.range(10))
    assert " at test_windows.py:" in str(caught.value)


def test_features_make_the_inputs_one_matrix():
    table = {"a": np.arange(6), "b": np.arange(6) / 2, "name": ["x"] * 6}

    def build():
        return fl.from_arrays(table).windows(2, horizon=1, target="a", features=["b", "a"])

    inputs, targets = check_contract(build)[1]
    assert (inputs.tolist(), inputs.dtype, targets.tolist()) == ([[0.5, 1], [1, 2]], "f4", [3])
    matrix = fl.from_arrays(np.arange(9).reshape(3, 3)).windows(2, features=[2])
    assert matrix.to_numpy().tolist() == [[[2], [5]], [[5], [8]]]
    with pytest.raises(fl.PlanError, match="'name'"):
        fl.from_arrays(table).windows(2, features=["a", "name"])
    with pytest.raises(fl.PlanError, match="features= to be a list"):
        fl.from_arrays(table).windows(2, features="a")


def test_windows_stop_at_rows_that_subset_left_out():
    mask = np.arange(20) != 7
    kept = fl.range(20).subset(mask).map(abs)
    assert len(kept.windows(3)) == 15
    assert (np.diff(kept.windows(3, time=np.flatnonzero(mask)).to_numpy()) == 1).all()
    assert len(kept.windows(3, groups=np.arange(19) < 7)) == 15
    assert len(fl.range(20).subset(np.arange(0, 20, 2)).windows(3)) == 8


def test_a_day_and_a_time_of_day_may_be_two_fields():
    days = ["2024-01-01"] * 2 + ["2024-01-02"] * 3
    hours = ["22:00", "23:00", "00:00", "05:00", "06:00"]
    table = fl.from_arrays({"day": days, "hour": hours, "x": np.arange(5)})
    found = table.windows(2, time=["day", "hour"]).to_numpy()["x"]
    assert found.tolist() == [[0, 1], [1, 2], [3, 4]]
    with pytest.raises(fl.PlanError, match="only if both fields are text"):
        table.windows(2, time=["day", "x"])
