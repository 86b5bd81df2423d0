"""A default split refuses rows that are overlapping windows, and nothing that only looks so."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=3000).astype("f4")
WALK = NOISE.cumsum()
CHANNELS = RNG.normal(size=(3000, 7))
ROW = np.arange(2000)


def cut(series, steps=30, horizon=1, stride=1, ahead=0):
    starts = range(0, len(series) - steps - horizon - ahead, stride)
    x = np.array([series[i : i + steps] for i in starts])
    y = np.array([series[i + steps + ahead :][:horizon] for i in starts])
    return x, y


def standardised(values, axis):
    return (values - values.mean(axis, keepdims=True)) / values.std(axis, keepdims=True)


def lags(series, count):
    frame = pd.DataFrame({"day": np.arange(len(series)) % 7, "value": series})
    for lag in range(1, count + 1):
        frame[f"lag_{lag}"] = frame["value"].shift(lag)
    return frame.assign(shop="north", price=CHANNELS[: len(series), 0]).dropna()


def several(count, steps):
    return [
        np.stack(field)
        for field in zip(*(cut(s, steps) for s in np.split(WALK, count)), strict=True)
    ]


def arrays(*fields):
    return lambda: fl.from_arrays(*fields)


X, Y = cut(WALK)
WINDOWS = {
    "inputs and targets of 30": (arrays(*cut(NOISE[:, None], horizon=30)), 59),
    "a view": (arrays(sliding_window_view(NOISE, 30)), 29),
    "the next value": (arrays(X, Y[:, 0]), 30),
    "two next values": (arrays(*cut(WALK, horizon=2)), 31),
    "a target far ahead": (arrays(*cut(WALK, ahead=12)), 42),
    "three steps": (arrays(*cut(WALK, 3)), 3),
    "a stride": (arrays(*cut(WALK, stride=5)), 6),
    "half of each window": (arrays(cut(CHANNELS, 128, stride=64)[0]), 1),
    "a wide stride": (arrays(*cut(WALK, stride=25)), 2),
    "long windows": (arrays(cut(RNG.normal(size=200_000), 4000, stride=1000)[0]), 3),
    "channels last": (arrays(*cut(CHANNELS, 24)), 24),
    "channels first": (arrays(sliding_window_view(CHANNELS, 24, axis=0)), 23),
    "flattened by step": (arrays(cut(CHANNELS, 6)[0].reshape(-1, 42)), 5),
    "flattened by channel": (arrays(sliding_window_view(CHANNELS, 6, 0).reshape(-1, 42)), 5),
    "latest first": (arrays(X[:, ::-1], Y), 30),
    "every third step": (arrays(X[:, ::3]), 27),
    "series in turn": (arrays(*(f.reshape(-1, f.shape[-1]) for f in several(150, 10))), 10),
    "series by date": (arrays(several(20, 10)[0].swapaxes(0, 1).reshape(-1, 10)), 180),
    "scaled together": (arrays((X - 3) / 7, Y), 30),
    "each column scaled": (arrays(standardised(X, 0), Y), 30),
    "each window scaled": (arrays(standardised(X, 1), Y), 30),
    "over the first value": (arrays((X + 500) / (X[:, :1] + 500) - 1, Y), 30),
    "a smooth wave": (arrays(*cut(np.sin(np.arange(3000) / 50))), 30),
    "a ramp": (arrays(*cut(np.arange(500))), 30),
    "rounded": (arrays(*cut(WALK.round())), 30),
    "with gaps": (arrays(*cut(np.where(NOISE > 1.5, np.nan, WALK))), 30),
    "few rows": (arrays(*cut(WALK[:40], 10)), 10),
    "tokens": (arrays(*cut(RNG.integers(0, 30, 3000), 100)), 100),
    "one-hot letters": (arrays(cut(np.eye(20, dtype=bool)[RNG.integers(0, 20, 3000)], 40)[0]), 39),
    "frames of a video": (arrays(cut(RNG.integers(0, 256, (99, 8, 8, 3), "u1"), 5)[0]), 4),
    "lags in a frame": (lambda: fl.from_table(lags(WALK, 7)), 7),
    "lags among other columns": (arrays(np.c_[CHANNELS[:2996], cut(WALK, 3)[0]]), 2),
    "a dict": (arrays({"id": np.arange(len(X)), "history": X}), 30),
    "zipped": (lambda: fl.zip(fl.from_arrays(X), fl.from_arrays(Y)), 30),
    "before a map": (lambda: fl.from_arrays(X, Y).map(lambda x, y: 1 / 0), 30),
    "materialized": (lambda: fl.from_sequence(list(X[:300])).materialize(), 29),
}


@pytest.mark.parametrize("kind", WINDOWS)
def test_the_error_gives_the_gap(kind):
    build, gap = WINDOWS[kind]
    with pytest.raises(fl.PlanError, match=f"would leak.*\n.*shuffle=False, gap={gap}\\."):
        build().split(validation=0.2)


@pytest.mark.parametrize(("steps", "horizon", "stride"), [(30, 30, 1), (30, 7, 4), (9, 2, 5)])
@pytest.mark.parametrize("folds", [False, True])
def test_following_the_cure_leaves_no_step_in_two_parts(steps, horizon, stride, folds):
    rows = fl.from_arrays(*cut(CHANNELS[:, 0], steps, horizon, stride))

    def parts(**options):
        return list(rows.kfold(3, **options))[1] if folds else rows.split(test=0.2, **options)

    with pytest.raises(fl.PlanError) as caught:
        parts()
    gap = int(re.search(r"gap=(\d+)", str(caught.value))[1])
    train, held = (np.hstack(part.to_numpy()) for part in parts(shuffle=False, gap=gap))
    assert not np.isin(held, train).any()
    assert gap <= (steps + horizon) / stride + 1


def test_windows_in_files_are_refused(tmp_path):
    lags(WALK, 5).to_csv(tmp_path / "lags.csv", index=False)
    np.save(tmp_path / "x.npy", X)
    for rows in (fl.read_csv(tmp_path / "lags.csv"), fl.read_numpy(tmp_path / "x.npy")):
        with pytest.raises(fl.PlanError, match="overlapping windows"):
            rows.split(test=0.2)


def test_windows_that_were_shuffled_beforehand_are_refused():
    with pytest.raises(fl.PlanError, match="out of order.*gap=n"):
        fl.from_arrays(RNG.permutation(X)).split(test=0.2)


def test_a_stated_choice_is_followed():
    rows = fl.from_arrays(X, Y)
    for choice in ({"shuffle": True}, {"allow_overlap": True}, {"shuffle": False}):
        assert len(rows.split(test=500, **choice).test) == 500
    assert len(rows.split(test=500, groups=np.arange(len(X)) // 100).test) == 500
    with pytest.raises(fl.PlanError, match="in place of stratify="):
        rows.split(test=0.2, stratify=Y[:, 0] > 0)


def padded(side):
    tokens = np.minimum(RNG.zipf(1.3, (2000, 40)), 999) * (
        np.arange(40) < RNG.integers(1, 40, (2000, 1))
    )
    return tokens[:, ::side]


def squares():
    images = np.zeros((500, 16, 16), "f4")
    for image, (top, left) in zip(images, RNG.integers(0, 12, (500, 2)), strict=True):
        image[top : top + 4, left : left + 4] = 1
    return images


PLACES = RNG.normal(size=(2001, 3))
HOURS = 2 * np.pi * (ROW[:, None] % 24) / 24
LOOKALIKES = {
    "noise": CHANNELS,
    "zeros": np.zeros((500, 30)),
    "no numbers": np.full((500, 30), np.nan),
    "infinite": np.where(CHANNELS > 0, np.inf, -np.inf),
    "constant rows": np.repeat(ROW[:, None], 30, axis=1),
    "one row": np.tile(NOISE[:30], (500, 1)),
    "each row twice": np.repeat(CHANNELS, 2, axis=0),
    "counting": np.arange(6000.0).reshape(-1, 30),
    "counting round": np.arange(6000).reshape(-1, 8) % 11,
    "one-hot": np.eye(50)[RNG.integers(0, 50, 2000)],
    "the identity": np.eye(300),
    "a triangle": np.tri(300),
    "a calendar": np.c_[np.eye(7)[ROW % 7], np.eye(31)[ROW % 31], CHANNELS[:2000]],
    "a scaled calendar": standardised(np.c_[np.eye(7)[ROW % 7], np.eye(31)[ROW % 31]], 0),
    "Fourier terms": np.hstack([f(k * HOURS) for k in range(1, 6) for f in (np.sin, np.cos)]),
    "bumps round the clock": np.exp(np.cos(HOURS - HOURS[:24:2].T)),
    "bits": RNG.integers(0, 2, (40, 200)),
    "ratings": RNG.integers(1, 6, (30, 200)),
    "sparse counts": RNG.poisson(0.02, (2000, 300)),
    "padded at the end": padded(1),
    "padded at the start": padded(-1),
    "sorted tokens": np.sort(padded(1), axis=1),
    "windows side by side": WALK.reshape(-1, 30),
    "blocks that share one token": cut(RNG.integers(0, 999, 9000), 33, stride=32)[0],
    "sensors that drift together": WALK[:, None] + 0.01 * CHANNELS,
    "trips": np.c_[PLACES[:-1], PLACES[1:], NOISE[:2000]],
    "powers": np.vander(np.linspace(0, 1, 500), 8),
    "waves": np.sin(np.arange(50) / 5 + RNG.uniform(0, 6, (500, 1))),
    "ramps": np.arange(20.0) + RNG.integers(0, 99, (500, 1)),
    "spectra": np.exp(-((np.arange(99) - RNG.normal(50, 5, (500, 1))) ** 2) / 99),
    "squares": squares(),
    "smooth images": RNG.integers(-1, 2, (300, 16, 16, 3)).cumsum(1).cumsum(2) / 255,
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_rows_that_only_look_like_windows_are_split(kind):
    rows = LOOKALIKES[kind]
    assert len(fl.from_arrays(rows, np.arange(len(rows)) % 3).split(test=5).test) == 5


@pytest.mark.parametrize("folds", [False, True])
def test_short_groups_do_not_lose_most_windows_in_silence(folds):
    ids = np.arange(100).repeat(46)
    windows = fl.from_arrays(np.arange(4600.0)).windows(20, horizon=1, groups=ids)

    def parts(**options):
        return next(windows.kfold(5, **options)) if folds else windows.split(test=0.2, **options)

    with pytest.raises(fl.PlanError, match=r"only \d+ of 2,600 windows.*\n.*the same groups="):
        parts()
    assert list(map(len, parts(groups=ids))) == [2080, 520]
    assert sum(map(len, windows.split(test=0.2, shuffle=False))) == 600
