from datetime import datetime, timedelta

import numpy as np
import pytest

import feedline as fl
from feedline._ops.windowing.dates import readings


def starts(times, **options):
    """The first row of each window of two."""
    rows = fl.from_arrays(np.arange(len(times)))
    time = times if isinstance(times, np.ndarray) else np.array(times, object)
    return rows.windows(2, time=time, **options).to_numpy()[:, 0].tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y"),
        *("%m/%d/%y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y %H:%M:%S GMT", "%d%b%Y"),
        *("%Y-%m-%dT%H:%M:%S.%fZ", "%d/%m/%Y %H.%M.%S", "%m/%d/%Y %I:%M %p", "%Y%m%dT%H%M%S"),
    ],
)
def test_a_missing_day_is_found_in_every_spelling(saved, spelling):
    days = [datetime(1999, 12, 20, 13) + timedelta(n) for n in range(80) if n != 30]
    path = saved("when;n\n" + "".join(f"{day:{spelling}};{n}\n" for n, day in enumerate(days)))
    windows = fl.read_csv(path).windows(2, time="when", max_gap=np.timedelta64(1, "D"))
    assert windows.to_numpy()["n"][:, 0].tolist() == [n for n in range(78) if n != 29]


@pytest.mark.parametrize(
    ("text", "instant"),
    [
        ("2024-03", "2024-03-01"),
        ("2024", "2024-01-01"),
        ("Jan-49", "1949-01-01"),
        ("Sept 2024", "2024-09-01"),
        ("3/2024", "2024-03-01"),
        ("2024Q3", "2024-07-01"),
        ("1st May 2024", "2024-05-01"),
        ("2024-01-01 12:30 AM", "2024-01-01T00:30"),
        ("2024-01-01T00:30:00+05:30", "2023-12-31T19:00"),
        ("2024-01-01 00:30:00 -0800", "2024-01-01T08:30"),
        ("2024-01-01 00:00:01.123456789", "2024-01-01T00:00:01.123456789"),
    ],
)
def test_spellings(text, instant):
    (reading,) = readings(np.array([text], object))
    assert reading.times[0] == np.datetime64(instant)


def test_a_change_of_clocks_is_no_gap():
    assert starts([f"2024-03-31 {t}" for t in ("00:00+01:00", "01:00+01:00", "03:00+02:00")]) == [
        0,
        1,
    ]


def test_times_of_day():
    assert starts(["9:58", "9:59", "10:00", "10:05"]) == [0, 1]


def test_two_digit_years_run_on():
    years = [*range(60, 100), *range(20)]
    assert len(starts([f"Jan-{year:02}" for year in years])) == 59


def test_months_are_told_from_days_by_their_even_steps():
    assert len(starts([f"{m}/1/{y}" for y in (2020, 2021) for m in range(1, 13)])) == 23


def test_an_order_that_nothing_settles_is_refused():
    with pytest.raises(fl.PlanError, match="'01/02/2024' in row 0 is 2024-02-01 day first, or"):
        starts(["01/02/2024", "02/02/2024", "03/02/2024"])


def test_numbers_stay_numbers_if_max_gap_is_one():
    days = np.array([20240130, 20240131, 20240201])
    assert (starts(days), starts(days, max_gap=1)) == ([0, 1], [0])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2024-02-28", "2024-02-30"], "'2024-02-30' in row 1 is no date"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "'01/15/2024' in row 2 is no date"),
        (["2024-01-01", "2 Jan 2024"], "row 1 is not spelt as"),
        (["soon", "later"], "'soon' in row 0 is in no spelling"),
        (["2024-01-01", None], "no time in row 1"),
    ],
)
def test_what_is_no_date_is_named(times, message):
    with pytest.raises(fl.PlanError, match=message):
        starts(times)
