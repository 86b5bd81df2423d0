"""Inputs that are known in advance, and times that come in several columns."""

import numpy as np
import pandas as pd
import pytest

import feedline as fl
from tests.contract.checks import check_contract

TABLE = {"y": np.arange(6), "price": np.arange(6) * 10}


def test_the_future_covers_the_rows_of_the_targets():
    def cut(rows):
        options = {"features": ["y", "price"], "target": "y", "future": "price"}
        return rows.windows(2, horizon=2, target_offset=3, **options)

    for rows in (fl.from_arrays(TABLE), fl.from_arrays(TABLE).map(dict)):
        (past, future), targets = cut(rows).to_numpy()
        assert past[1].tolist() == [[1, 10], [2, 20]]
        assert (future[1].tolist(), targets[1].tolist()) == ([[40], [50]], [4, 5])
    check_contract(lambda: cut(fl.from_arrays(TABLE)).shuffle(seed=0).batch(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 1, "target": 1, "future": [-1]}, "handed the answer"),
        ({"horizon": 1, "future": [0]}, "Name the targets"),
        ({"future": [0]}, "without a horizon"),
        ({"horizon": 1, "target": 1, "future": 0.5}, "future= to be a list"),
    ],
)
def test_a_target_is_never_known_in_advance(options, message):
    with pytest.raises(fl.PlanError, match=message):
        fl.from_arrays(np.ones((6, 2))).windows(2, **options)


def hours():
    at = pd.date_range("2023-12-31 21:00", periods=8, freq="h").delete(5)
    return {"year": at.year, "month": at.month, "day": at.day, "hour": at.hour, "n": np.arange(7)}


def test_time_from_year_month_day_and_hour():
    table, time = fl.from_table(pd.DataFrame(hours())), ["year", "month", "day", "hour"]
    encoded = table.encode(fl.Encoder.fit(table, keep="n", drop="year"))
    for rows in (table, encoded, encoded.take(7)):
        assert rows.windows(4, time=time).to_numpy()["n"].tolist() == [[0, 1, 2, 3], [1, 2, 3, 4]]
    matrix = fl.from_arrays(pd.DataFrame(hours()).to_numpy(np.float32))
    assert len(matrix.windows(4, time=[0, 1, 2, 3])) == 2


@pytest.mark.parametrize(
    ("changed", "time"),
    [
        ({}, ["day", "month", "year"]),
        ({"month": [2] * 7}, ["year", "month", "day"]),
        ({"hour": [np.nan] * 7}, ["year", "month", "day", "hour"]),
        ({"quarter": [1] * 7}, ["year", "quarter"]),
    ],
)
def test_parts_that_make_no_date_are_named(changed, time):
    with pytest.raises(fl.PlanError, match="no date in row 0"):
        fl.from_table(pd.DataFrame(hours() | changed)).windows(2, time=time)
