"""`mixed-series`."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import X, assert_clean, only

DAYS = np.arange(120).astype("datetime64[D]").repeat(5)
TURNS = np.arange(600) % 5
NAMES = [f"meter {turn}" for turn in TURNS]


def windows(ds, **options):
    return ds.windows(8, horizon=2, features=["load"], target="load", **options).batch(16)


def table(**columns):
    return fl.from_arrays({"date": DAYS, "load": X[:, 0], **columns})


@pytest.mark.parametrize("dates", [DAYS, DAYS.astype(str).tolist()], ids=["dates", "text"])
@pytest.mark.parametrize("meters", [TURNS, NAMES], ids=["numbers", "names"])
def test_series_that_take_turns(dates, meters):
    rows = table(date=dates, meter=meters)
    for ds in (rows, rows.select("load")):
        # By default, windows itself refuses those that it can be sure of.
        mixed = windows(ds) if meters is TURNS else windows(ds, order="as_is")
        assert "groups='meter', time='date'" in only("mixed-series", "warning", mixed)
    assert_clean(windows(rows, groups="meter", time="date"))
    assert_clean(windows(rows.subset(TURNS == 0), time="date"))
    assert_clean(windows(rows, time=np.arange(600)))


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"hour": TURNS},
        {"at": [f"0{turn}.00.00" for turn in TURNS]},
        {"row": np.arange(600)},
        {"side": (X[:, 1] > 0).astype(int)},
    ],
    ids=lambda columns: next(iter(columns), "alone"),
)
def test_one_series_with_several_rows_a_day(columns):
    assert_clean(windows(table(**columns)))
