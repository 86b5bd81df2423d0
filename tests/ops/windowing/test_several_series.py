"""Windows over a table that holds several series."""

import numpy as np
import pandas as pd
import pytest

import feedline as fl

CUT = {"horizon": 2, "features": ["y"], "target": "y"}


def shops(names=("Ely", "Rye")):
    """By date. `y` is the day, plus 1,000 for each shop before this one."""
    day, shop = np.divmod(np.arange(40 * len(names)), len(names))
    columns = {"date": np.datetime64("2024-01-01") + day, "shop": np.array(names)[shop]}
    return pd.DataFrame(columns | {"y": day + 1000.0 * shop})


def assert_each_is_of_one_series(windows, count):
    inputs, targets = windows.to_numpy()
    assert len(inputs) == count
    assert (np.diff(np.hstack([inputs[..., 0], targets])) == 1).all()


@pytest.mark.parametrize("names", [("Ely", "Rye"), (3, 1, 2)])
def test_series_that_take_turns_are_not_mixed(names):
    rows = fl.from_table(shops(names))
    with pytest.raises(fl.PlanError, match="groups='shop', time='date'"):
        rows.windows(3, **CUT)
    assert_each_is_of_one_series(
        rows.windows(3, groups="shop", time="date", **CUT), 36 * len(names)
    )
    assert len(rows.windows(3, order="as_is", **CUT)) == len(rows) - 4


def test_one_series_may_have_several_rows_a_day():
    frame = shops(range(4)).rename(columns={"shop": "hr"})
    frame["clock"] = frame["hr"].map("{:02}:00".format)
    frame["weather"] = np.random.default_rng(0).choice(["sun", "rain", "fog", "snow"], len(frame))
    assert len(fl.from_table(frame).windows(3, **CUT)) == 156


def test_shuffled_series_are_refused_until_they_are_sorted():
    rows = fl.from_table(shops().sample(frac=1, random_state=0))
    with pytest.raises(fl.PlanError, match='order="dates"'):
        rows.windows(3, **CUT)
    assert_each_is_of_one_series(
        rows.windows(3, groups="shop", time="date", order="dates", **CUT), 72
    )


def test_several_fields_name_a_series():
    frame = shops(range(4)).assign(store=lambda f: f["shop"] // 2, item=lambda f: f["shop"] % 2)
    rows, keys = fl.from_table(frame), ["store", "item"]
    encoded = rows.encode(fl.Encoder.fit(rows, keep="y", drop="item"))
    for table in (rows, encoded):
        assert_each_is_of_one_series(table.windows(3, groups=keys, time="date", **CUT), 144)
    assert len(set(rows.split(test=0.25, groups=keys).test.to_numpy()["shop"])) == 1


def test_a_weekly_series_is_not_lost_among_daily_ones():
    frame = shops(("Ely", "Hove", "Rye"))
    rows = fl.from_table(frame[(frame["shop"] != "Rye") | (frame["y"] % 7 == 0)])
    with pytest.raises(fl.PlanError, match="no window of the series from row"):
        rows.windows(3, groups="shop", time="date", **CUT)
    week = np.timedelta64(7, "D")
    assert len(rows.windows(3, groups="shop", time="date", max_gap=week, **CUT)) == 74


@pytest.mark.parametrize("then", [lambda rows: rows, lambda rows: rows.materialize()])
def test_an_encoder_makes_up_no_target(then):
    def cut(missing):
        rows = fl.from_arrays({"y": np.where(np.arange(9) == missing, np.nan, np.arange(9))})
        return then(rows.encode(fl.Encoder.fit(rows))).windows(3, **CUT)

    assert len(cut(missing=2)) == 5
    with pytest.raises(fl.PlanError, match="made-up targets"):
        cut(missing=3)


def test_a_forecast_needs_no_targets():
    frame = shops().assign(price=lambda f: f["y"] % 7)
    encoder = fl.Encoder.fit(fl.from_table(frame), target="y", groups="shop", ids="date")
    latest = frame[-10:].assign(y=lambda f: f["y"].where(f["y"] % 1000 < 38))
    rows = fl.from_table(latest).encode(encoder)
    windows = rows.windows(3, groups="shop", time="date", future="price", **CUT)
    result = fl.predict(lambda x: x[0][:, -1] + [1, 2], windows, keep=["shop", "date"])
    assert result["prediction"].tolist() == [[38, 39], [1038, 1039]]
    assert result["shop"][:, 0].tolist() == ["Ely", "Rye"]


@pytest.mark.parametrize(
    ("keep", "count"),
    [
        (lambda row: row["y"] != 20, 31 + 2 * 36),
        (lambda row: row["shop"] != "Ely", 2 * 36),
        (lambda row: row["shop"] == "Ely", 36),
    ],
)
def test_a_row_that_a_filter_drops_breaks_its_own_series_alone(keep, count):
    rows = fl.from_table(shops(("Ely", "Rye", "Hove"))).filter(keep).materialize()
    windows = rows.windows(3, groups="shop", time="date", **CUT)
    assert_each_is_of_one_series(windows, count)


def test_a_join_before_a_filter_still_breaks_every_series():
    frame = shops()
    rows = fl.from_table(frame[:40]).concatenate(fl.from_table(frame[40:]))
    windows = rows.filter(bool).materialize().windows(3, groups="shop", time="date", **CUT)
    assert_each_is_of_one_series(windows, 4 * 16)


def test_series_that_take_turns_are_held_out_whole():
    rows, series = fl.from_table(shops(tuple("ABCDE"))), {"groups": "shop", "time": "date"}
    train, test = rows.split(test=0.2, groups="shop")
    assert_each_is_of_one_series(train.windows(3, **series, **CUT), 4 * 36)
    assert_each_is_of_one_series(test.windows(3, **series, **CUT), 36)
    for part, options in (
        (train, {}),
        (train.split(test=0.5).test, series),
        (rows.split(test=0.5, stratify="shop").test, series),
    ):
        with pytest.raises(fl.PlanError, match="no longer neighbours"):
            part.windows(3, **options, **CUT)
