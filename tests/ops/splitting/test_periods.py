"""A split in order of a series that was joined from periods."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest

import feedline as fl

BY_NAME = [range(90, 120), range(30, 60), range(30), range(60, 90)]
CUTS = {
    "rows": lambda rows, **o: rows.split(test=0.3, shuffle=False, **o),
    "windows": lambda rows, **o: rows.windows(3, features=["day"], **o).split(test=0.3),
}


def period(days, **others):
    days = np.array(days)
    return pd.DataFrame({"date": np.datetime64("2024-01-01") + days, "day": days, **others})


def one_table(frames, _):
    return fl.from_table(pd.concat(frames, ignore_index=True))


def concatenated(frames, _):
    return reduce(fl.Dataset.concatenate, map(fl.from_table, frames))


def listed_files(frames, folder):
    paths = [folder / f"{number}.csv" for number in range(len(frames))]
    for frame, path in zip(frames, paths, strict=True):
        frame.to_csv(path, index=False)
    return fl.read_csv(paths)


def days_of(part):
    found = part.to_numpy()
    return found["day"] if isinstance(found, dict) else found


joins = pytest.mark.parametrize("join", [one_table, concatenated, listed_files])
cuts = pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)


@joins
@cuts
def test_periods_out_of_order_are_refused(join, cut, tmp_path):
    rows = join([period(days) for days in BY_NAME], tmp_path)
    with pytest.raises(fl.PlanError, match=r'(?s)train on the future.*order="dates"'):
        cut(rows)
    assert days_of(cut(rows, order="as_is").train).max() == 119
    if join is concatenated:  # Each table is sorted by itself.
        with pytest.raises(fl.PlanError, match="Join them in that order"):
            cut(rows, order="dates")
    else:
        train, test = cut(rows, order="dates")
        assert days_of(train).max() < days_of(test).min()


def test_concatenated_periods_of_several_series_are_refused():
    frames = [
        pd.concat([period(days, shop=shop) for shop in "AB"]).sort_values(["date", "shop"])
        for days in BY_NAME
    ]
    rows, series = concatenated(frames, None), {"groups": "shop", "time": "date"}
    with pytest.raises(fl.PlanError, match="train on the future"):
        CUTS["windows"](rows, **series)
    with pytest.raises(fl.PlanError, match="train on the future"):
        CUTS["rows"](rows)


@joins
@cuts
def test_exports_that_overlap_are_refused(join, cut, tmp_path):
    rows = join([period(range(50)), period(range(20, 60))], tmp_path)
    with pytest.raises(fl.PlanError, match="same rows in two parts"):
        cut(rows)


def test_overlap_can_be_allowed():
    rows = one_table([period(range(50)), period(range(20, 60))], None)
    assert len(rows.split(test=30, shuffle=False, allow_overlap=True).test) == 30


@cuts
def test_subjects_who_took_turns_are_several_series(cut):
    frames = [period(days, device=f"d{n}") for n, days in enumerate(BY_NAME)]
    assert days_of(cut(one_table(frames, None)).test).flat[-1] == 89


UNTIDY = {
    "a row's own id": [period(days, id=days) for days in BY_NAME],
    "an export's id": [period(days, batch_id=days[0]) for days in BY_NAME],
    "both ends included": [period(range(days.start, days.stop + 1)) for days in BY_NAME],
    "a missing date": [period(d).where(lambda f: f["day"] != 40) for d in BY_NAME],
    "the day alone": [period(np.repeat(days, 24)) for days in BY_NAME],
}


@pytest.mark.parametrize("frames", UNTIDY.values(), ids=UNTIDY)
def test_untidy_periods_out_of_order_are_refused(frames):
    with pytest.raises(fl.PlanError, match="train on the future"):
        CUTS["rows"](one_table(frames, None))


def test_events_that_arrive_late_are_no_periods():
    days = np.arange(1000)
    days[[699, 702]] = 702, 699
    assert len(CUTS["rows"](one_table([period(days)], None)).test) == 300


@pytest.mark.parametrize(
    "then",
    [
        lambda rows: rows.as_supervised("v", features=["day"]),
        lambda rows: rows.map(dict),
        lambda rows: rows.filter(bool).materialize(),
    ],
)
def test_overlap_is_found_in_the_stored_rows(then, tmp_path):
    hours = period(np.arange(1440) // 24, v=np.random.default_rng(0).random(1440))
    hours[:1200].to_csv(tmp_path / "1.csv")
    hours[480:].reset_index(drop=True).to_csv(tmp_path / "2.csv")
    with pytest.raises(fl.PlanError, match="same rows in two parts"):
        CUTS["rows"](then(fl.read_csv(tmp_path)))


FINE = {
    "the latest is last": [period(days) for days in (range(30, 60), range(30), range(60, 120))],
    "an overlap within train": [period(range(30)), period(range(20, 120))],
    "stations": [period(range(40), rain=np.arange(40) * n % 7) for n in (1, 2, 3)],
    "stations that are alike but for a name": [period(range(40), name=n) for n in (1, 2, 3)],
    "stations that are mostly dry": [period(range(40)).assign(day=0)] * 3,
    "stations with the day alone": [period(np.arange(960) // 24, v=n) for n in (0.5, 1.5, 2.5)],
    "stations on alternate days": [period(range(n, 120, 3)) for n in range(3)],
    "stays with pauses between": [period(range(n, n + 20)) for n in (300, 100, 0, 200)],
}


@joins
@cuts
@pytest.mark.parametrize("frames", FINE.values(), ids=FINE)
def test_other_dates_that_go_back_are_split_as_they_are(join, cut, frames, tmp_path):
    assert days_of(cut(join(frames, tmp_path)).test).flat[-1] == frames[-1]["day"].iloc[-1]
