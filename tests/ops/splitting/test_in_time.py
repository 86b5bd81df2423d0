"""`split_at` and expanding folds: nothing in train is as late as what is held out."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import feedline as fl
from tests.contract.checks import check_contract

START = np.datetime64("2024-01-01")


def shops(layout="by shop", spelling=None):
    """Three series that start and end on different days. `n` is the day, counted from 0."""
    spans = {"Ely": range(60), "Rye": range(20, 50), "Hove": range(10, 60)}
    frame = pd.DataFrame([(s, n) for s, days in spans.items() for n in days], columns=["shop", "n"])
    frame["date"] = START + frame["n"].to_numpy()
    frame = {
        "by shop": frame,
        "by date": frame.sort_values("n", kind="stable"),
        "by month": frame.iloc[np.argsort(frame["n"].to_numpy() // 31, kind="stable")],
        "newest first": frame[::-1],
        "shuffled": frame.sample(frac=1, random_state=0),
    }[layout].reset_index(drop=True)
    if spelling:
        frame["date"] = frame["date"].dt.strftime(spelling)
    return frame


def days(part):
    return part.to_numpy()["n"]


@pytest.mark.parametrize("layout", ["by shop", "by date", "newest first", "shuffled"])
@pytest.mark.parametrize("spelling", [None, "%Y-%m-%d", "%d/%m/%Y"])
def test_each_part_starts_at_its_date(layout, spelling):
    n = (frame := shops(layout, spelling))["n"].to_numpy()
    parts = fl.from_table(frame).split_at("date", validation="2024-02", test=date(2024, 2, 15))
    for part, mask in zip(parts, [n < 31, (n >= 31) & (n < 45), n >= 45], strict=True):
        assert_array_equal(days(part), n[mask])


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Kolkata", "America/New_York", "+09:00"])
@pytest.mark.parametrize("every", ["D", "15min"])
def test_a_border_without_a_zone_is_on_the_clock_of_the_rows(tmp_path, zone, every):
    when = pd.date_range("2024-10-20", "2024-11-10", freq=every, tz=zone)  # Clocks go back.
    frame = pd.DataFrame({"date": when, "n": np.arange(len(when))})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    table = fl.from_table(frame)
    sources = [table, table.materialize(), fl.read_csv(tmp_path / "a.csv")]
    sources += [fl.read_parquet(tmp_path / "a.parquet"), fl.from_table(frame.set_index("date"))]
    cases = [(rows, "date") for rows in sources] + [(table, frame["date"]), (table, list(when))]
    cases += [(table, pl.from_pandas(frame)["date"])]
    for border in ("2024-11-01", "2024-11-01T00:00Z", pd.Timestamp("2024-11-01", tz="Asia/Tokyo")):
        start = (when < border).sum()
        for rows, field in cases:
            train, test = rows.split_at(field, test=border)
            assert (days(train).max(), days(test).min()) == (start - 1, start)
        train, test = table.windows(3, time="date").split_at("date", test=border)
        assert (days(train).max(), days(test).min()) == (start - 1, start)


def test_borders_and_fields_of_each_kind():
    frame = shops()
    when = frame["date"].dt
    frame = frame.assign(
        y=when.year, m=when.month, d=when.day, ymd=when.strftime("%Y%m%d").astype(int)
    )
    table = fl.from_table(frame)
    zoned = datetime(2024, 2, 1, 2, tzinfo=timezone(timedelta(hours=2)))
    borders = ["1 Feb 2024", np.datetime64("2024-02"), pd.Timestamp("2024-02-01"), zoned]
    cases = [("date", border) for border in borders] + [("n", 31), ("n", 30.5), ("ymd", 20240201)]
    cases += [(field, "2024-02-01") for field in ("ymd", ["y", "m", "d"], frame["date"])]
    encoded = table.encode(fl.Encoder.fit(table, keep="n", drop="d"))
    for rows in (table, encoded, encoded.materialize()):
        for field, border in cases:
            train, test = rows.split_at(field, test=border)
            assert (days(train).max(), days(test).min()) == (30, 31)
    check_contract(lambda: table.split_at("n", test=55).test.shuffle(seed=0).batch(4))


@pytest.mark.parametrize(
    ("field", "borders", "message"),
    [
        ("date", {}, "no part"),
        ("date", {"test": 0.2}, "borders that are dates"),
        ("n", {"test": "2024-02-01"}, "borders that are numbers"),
        ("date", {"test": "01/02/2024"}, "a date such as"),
        ("date", {"test": "2025"}, "leaves test empty.*2024-02-29"),
        ("n", {"validation": 40, "test": 30}, "to come before"),
        ("shop", {"test": "2024"}, "'Ely' in row 0"),
        (np.r_[np.nan, 1:140], {"test": 9}, "no time in row 0"),
        (["01/02/2024", "01/03/2024"] * 70, {"test": "2024-02-15"}, "day or the month"),
    ],
)
def test_mistakes_are_named(field, borders, message):
    with pytest.raises(fl.PlanError, match=message):
        fl.from_table(shops()).split_at(field, **borders)


def test_a_split_after_shuffle_is_refused():
    with pytest.raises(fl.PlanError, match="trade rows"):
        fl.from_table(shops()).shuffle().split_at("n", test=30)


def cut(rows, **options):
    options = {"groups": "shop", "time": "date"} | options
    return rows.windows(3, horizon=2, features=["n"], target="n", **options)


def covered(part):
    inputs, targets = part.to_numpy()
    return sorted(np.hstack([inputs[..., 0], targets]).tolist())


@pytest.mark.parametrize("layout", ["by shop", "by date", "by month"])
def test_windows_before_and_after_the_split_are_the_same(layout):
    table = fl.from_table(frame := shops(layout))
    expected = [
        sorted(list(range(n, n + 5)) for low, high in spans for n in range(low, high - 4))
        for spans in ([(0, 45), (20, 45), (10, 45)], [(45, 60), (45, 50), (45, 60)])
    ]
    for parts in (
        list(map(cut, table.split_at("date", validation="2024-02-15"))),
        cut(table).split_at("date", validation="2024-02-15"),
        cut(table).split_at(frame["n"], validation=45),
    ):
        assert list(map(covered, parts)) == expected
        report = fl.check(*(part.batch(8) for part in parts), raise_errors=False)
        assert "split-leak: train and validation share no source row." in report.proved


def test_windows_of_a_part_never_join_two_series():
    train, _ = fl.from_table(shops()).select("n").split_at("n", test=45)
    assert (np.diff(train.windows(3).to_numpy()["n"]) == 1).all()


def test_windows_zipped_to_later_rows_are_refused():
    table = fl.from_table(shops()).take(60)
    with pytest.raises(fl.PlanError, match="Split the rows first"):
        fl.zip(table.windows(3), table.skip(3), strict=False).split_at("n", test=45)


@pytest.mark.parametrize("time", [None, 0])
def test_expanding_folds_of_one_series(time):
    folds = fl.from_arrays(np.arange(11), np.arange(11)).kfold(3, expanding=True, gap=1, time=time)
    assert [[part.to_numpy()[0].tolist() for part in fold] for fold in folds] == [
        [list(range(start - 1)), [start, start + 1]] for start in (5, 7, 9)
    ]


@pytest.mark.parametrize("layout", ["by shop", "by date", "by month", "newest first", "shuffled"])
def test_expanding_folds_cut_all_series_at_the_same_times(layout):
    n = (frame := shops(layout, "%d/%m/%Y"))["n"].to_numpy()
    folds = fl.from_table(frame).select("n").kfold(3, expanding=True, gap=2)
    for (train, validation), start in zip(folds, (15, 30, 45), strict=True):
        assert_array_equal(days(train), n[n < start - 2])
        assert_array_equal(days(validation), n[(n >= start) & (n < start + 15)])


@pytest.mark.parametrize("options", [{}, {"time": None}, {"time": "n"}])
def test_expanding_folds_of_windows(options):
    folds = list(cut(fl.from_table(shops()), **options).kfold(3, expanding=True, gap=1))
    for train, validation in folds:
        assert np.max(covered(train)) == np.min(covered(validation)) - 2
    assert np.max(covered(folds[-1].validation)) == 59
    check_contract(lambda: folds[0].validation.batch(4))


def test_windows_without_times_are_cut_within_each_series():
    rows = fl.from_arrays(np.r_[0:30, 100:130]).windows(3, groups=np.repeat([0, 1], 30))
    *_, (train, validation) = rows.kfold(3, expanding=True)
    assert np.unique(train.to_numpy()).tolist() == [*range(21), *range(100, 121)]
    assert np.unique(validation.to_numpy()).tolist() == [*range(21, 30), *range(121, 130)]


def test_of_two_columns_of_dates_neither_is_guessed():
    frame = pd.DataFrame({"date": START + np.tile(np.arange(8), 8)})
    frame["opened"] = START - 99 + np.repeat(np.arange(8), 8)
    with pytest.raises(fl.PlanError, match="with time="):
        fl.from_table(frame).kfold(3, expanding=True)
    assert len(next(fl.from_table(frame).kfold(3, expanding=True, time="date")).train) == 16


def test_expanding_folds_refuse_to_guess():
    table = fl.from_table(shops("shuffled").assign(date=lambda f: START + f["n"].to_numpy() ** 2))
    for options, message in [
        ({}, "clearly follow"),
        ({"shuffle": True}, "takes no shuffle"),
        ({"groups": "shop"}, "pass time="),
        ({"time": np.arange(140) % 3}, "4 distinct times"),
        ({"time": "n", "gap": 15}, "train of fold 1 empty"),
    ]:
        with pytest.raises(fl.PlanError, match=message):
            list(table.kfold(3, expanding=True, **options))
    assert len(next(table.kfold(3, expanding=True, order="as_is")).train) == 35


def stacked(series, steps):
    key, time = np.divmod(np.arange(series * steps), steps)
    return pd.DataFrame(
        {"store": key, "t": time, "sales": np.random.default_rng(0).random(len(key))}
    )


@pytest.mark.parametrize(("series", "steps"), [(3, 40), (3, 9000), (9000, 8)])
def test_expanding_folds_refuse_stacked_series_without_dates(series, steps):
    frame = stacked(series, steps)
    for rows, time in [
        (fl.from_table(frame), "t"),
        (fl.from_table(frame.rename(columns={"t": "day"})).select("day", "sales"), "day"),
        (fl.from_table(frame.assign(store=frame["store"].astype(str)).drop(columns="t")), frame.t),
        (fl.from_arrays(frame.to_numpy()), 1),
        (fl.from_arrays(frame.to_numpy(), frame["sales"]), frame["t"]),
    ]:
        with pytest.raises(fl.PlanError, match=r"train on the future[\s\S]*with time="):
            rows.kfold(3, expanding=True)
        train, validation = next(rows.kfold(3, expanding=True, time=time))
        assert frame["t"][train.row_numbers()].max() < frame["t"][validation.row_numbers()].min()
        assert len(list(rows.kfold(3, expanding=True, order="as_is"))) == 3


def test_expanding_folds_refuse_other_signs_of_disorder(tmp_path):
    frame = stacked(3, 40).rename(columns={"t": "day"})
    dated = frame[frame["day"] < 28]["day"] + 20240101
    for store, rows in frame.groupby("store"):
        rows[["day", "sales"]].to_csv(tmp_path / f"{store}.csv", index=False)
    for rows, message in [
        (fl.read_csv(tmp_path), "'day' starts again with each new file"),
        (fl.from_table(frame[39::-1]), "'day' falls"),
        (fl.from_arrays({"when": dated}), "'when' starts again"),
        (fl.from_table(frame).windows(3), "starts again with each new 'store'"),
    ]:
        with pytest.raises(fl.PlanError, match=message):
            rows.kfold(3, expanding=True)


def test_one_series_without_dates_is_cut_by_position():
    n, hours = np.arange(2400), pd.date_range("2024", periods=2400, freq="h")
    panel = stacked(4, 600).sort_values("t", kind="stable")
    for columns in [
        {"day": n // 24, "hour": n % 24},
        {"month": hours.month_name(), "day": hours.day, "weekday": hours.day_name()},
        {"shift": n // 24, "hour": n % 24},
        {"phase": np.where(n < 1000, "before", "after"), "rate": n // 300 / 4, "left": n[::-1]},
        {"year": hours.year, "month": hours.month, "day": hours.day, "hour": hours.hour},
        {name: panel[name].to_numpy() for name in panel},
    ]:
        folds = fl.from_table(pd.DataFrame(columns)).kfold(3, expanding=True)
        assert [fold.validation.row_numbers()[0] for fold in folds] == [600, 1200, 1800]
