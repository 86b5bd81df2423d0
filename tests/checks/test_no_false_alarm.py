"""Correct pipelines of many kinds get no finding."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import RNG, X, Y, assert_clean, only, rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def usual(ds, **options):
    train, validation = ds.split(validation=0.2, **options)
    return train.shuffle(seed=0).batch(32), validation.batch(32)


def fixed_shuffle_then_cut():
    fixed = rows().shuffle(seed=0, reshuffle_each_iteration=False)
    return fixed.skip(100).batch(32), fixed.take(100).batch(32)


def oversampled():
    y = (RNG.random(600) < 0.1).astype(int)
    train, validation = rows(X, y).split(validation=0.2, stratify=1)
    rare = train.subset(train.to_numpy()[1] == 1)
    return train.concatenate(rare.repeat(8)).shuffle().batch(32), validation.batch(32)


def loaded_by_number():
    def part(start, count):
        return fl.range(count).map(lambda i: (X[start + i], Y[start + i])).shuffle().batch(32)

    return part(0, 500), part(500, 100)


def fresh_data_from_a_generator():
    def draw():
        rng = np.random.default_rng()
        return ((rng.random(4), rng.integers(2)) for _ in range(300))

    return fl.from_generator(draw).batch(32), fl.from_generator(draw).batch(32)


def padded():
    tokens = [RNG.integers(1, 99, RNG.integers(3, 40)) for _ in range(600)]
    train, validation = fl.zip(fl.from_sequence(tokens), fl.from_arrays(Y)).split(validation=20)
    return train.shuffle().padded_batch(16), validation.padded_batch(20)


def augmented():
    train, validation = rows().split(validation=0.2)
    train = train.cache().random_map(lambda x, y, rng: (x + rng.normal(0, 0.1, 6), y))
    return train.shuffle().batch(32).prefetch(), validation.batch(32).cache()


WAVE = np.tile(np.sin(np.arange(50) / 50 * 2 * np.pi), 40) + RNG.normal(0, 0.01, 2000)
MADE_UP = {
    "plain": lambda: usual(rows()),
    "few distinct rows": lambda: usual(rows(RNG.integers(0, 2, (600, 3)), Y)),
    "one-hot features": lambda: usual(rows(np.eye(300)[RNG.integers(0, 300, 600)], Y)),
    "correlated coarse columns": lambda: usual(rows(RNG.integers(0, 9, (600, 2)).repeat(2, 1), Y)),
    "regression": lambda: usual(rows(X, X[:, 0])),
    "counts as targets": lambda: usual(rows(X, RNG.poisson(RNG.gamma(2, 5, 600)))),
    "no labels": lambda: usual(fl.from_arrays(X)),
    "sample weights": lambda: usual(fl.from_arrays(X, Y, X[:, 0] ** 2)),
    "a dict": lambda: usual(fl.from_arrays({"x": X, "label": np.array(list("abc"))[Y]})),
    "groups": lambda: usual(rows(), groups=np.arange(600) // 6),
    "a fold": lambda: list(rows().kfold(5))[2],
    "two slices of one array": lambda: (rows(X[:500], Y[:500]), rows(X[500:], Y[500:])),
    "interleaved slices": lambda: (rows(X[::2], Y[::2]), rows(X[1::2], Y[1::2])),
    "plain arrays": lambda: ((X[:500], Y[:500]), (X[500:], Y[500:])),
    "windows": lambda: usual(fl.from_arrays(WAVE).windows(24, horizon=1)),
    "separate episodes": lambda: usual(rows(RNG.normal(size=(600, 30, 1)).cumsum(axis=1), Y)),
    "one shard": lambda: (rows().shuffle(seed=0).shard(8, 3).batch(8),),
    "a mix": lambda: (fl.mix([rows(X[:300], Y[:300]), rows(X[300:], Y[300:])]).batch(32),),
    **{
        f.__name__: f
        for f in (
            fixed_shuffle_then_cut,
            oversampled,
            loaded_by_number,
            fresh_data_from_a_generator,
            padded,
            augmented,
        )
    },
}


@pytest.mark.parametrize("name", MADE_UP)
def test_made_up_data(name):
    assert_clean(*MADE_UP[name]())


@pytest.mark.parametrize("steps", [np.arange(1, 11.0), np.eye(12)], ids=["scores", "one-hot"])
def test_coarse_rows_are_not_taken_for_windows(steps):
    x = steps[np.random.default_rng(0).integers(0, len(steps), (400, 7))]
    found = assert_clean((x[:300], Y[:300]), (x[300:], Y[300:400]))
    assert any("coarse" in line for line in found.not_checked)


@pytest.mark.parametrize("size", [6, 7, 10])
def test_short_windows_of_a_rounded_series(size):
    rng = np.random.default_rng(0)
    degrees = (15 + 5 * np.sin(np.arange(3000) / 58) + rng.normal(0, 2, 3000)).round(1)
    windows = np.lib.stride_tricks.sliding_window_view(degrees, size + 1)

    def parts(*chosen):
        return [(windows[rows, :-1], windows[rows, -1]) for rows in chosen]

    order = rng.permutation(len(windows))
    assert f"[n + {size}:]" in only("overlapping-rows", "error", *parts(order[:2400], order[2400:]))
    assert_clean(*parts(slice(2400), slice(2400 + size, None)))


def test_endless_training_with_steps_per_epoch():
    train, validation = rows().split(validation=0.2)
    endless = train.repeat().shuffle().batch(32)
    found = assert_clean(endless, validation.batch(32), epochs=10, steps_per_epoch=15)
    assert "non-finite: none in 480 rows of train." in found.proved


def encoded(path, target, **options):
    train, validation = fl.read_csv(path).split(validation=0.2, stratify=target)
    encoder = fl.Encoder.fit(train, target=target, **options)
    train, validation = (part.encode(encoder).as_supervised(target) for part in (train, validation))
    return train.shuffle().batch(64), validation.batch(64)


def questions(data):
    def tokens(row):
        return np.frombuffer(row["question"].encode().ljust(96)[:96], np.uint8)

    return usual(fl.read_jsonl(data / "other/gsm8k_test.jsonl").map(tokens))


def mnist(data):
    images, labels = (
        fl.read_idx(next(data.glob(f"other/t10k-{k}*"))) for k in ("images", "labels")
    )
    return [part.map(lambda x, y: (x / 255, y)) for part in usual(fl.zip(images, labels))]


REAL = {
    "mnist": mnist,
    "titanic": lambda data: encoded(
        data / "tables/titanic.csv", "survived", drop=["name", "ticket", "cabin"]
    ),
    "adult": lambda data: encoded(data / "tables/adult-test.csv", "column_14"),
    "housing": lambda data: usual(
        fl.read_matrix(data / "tables/housing.data").map(lambda row: (row[:-1], row[-1]))
    ),
    "temperatures": lambda data: usual(
        fl.read_csv(data / "tables/daily-min-temperatures.csv")
        .select("Date")
        .enumerate()
        .windows(7)
    ),
    "transformers": lambda data: usual(
        fl.read_csv(data / "tables/ETTh2.csv")
        .as_supervised("OT", features=["HUFL", "HULL"])
        .windows(96, horizon=24, target=1)
    ),
    "questions": questions,
    "records": lambda data: usual(fl.read_tfrecord(data / "tfrecord/cifar10_test.tfrecord")),
}


@pytest.mark.parametrize("name", REAL)
def test_real_data(real_data, name):
    assert_clean(*REAL[name](real_data))


def test_the_wine_files_repeated_rows_are_a_true_finding(real_data):
    table = fl.read_matrix(real_data / "tables/winequality-red.csv").to_numpy()
    assert len(table) - len(np.unique(table, axis=0)) == 240
    wine = rows(table[:, :-1], table[:, -1])
    train, validation = wine.split(validation=0.2, stratify=1)
    seen = set(map(bytes, train.to_numpy()[0]))
    shared = sum(bytes(x) in seen for x, _ in validation)
    assert only("duplicate-rows", "warning", train, validation).startswith(
        f"{shared} of validation's 320"
    )
    assert_clean(*usual(wine, groups=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "parts"),
    [
        ("two_arrays", lambda names: [names["batches"]]),
        ("next_batch", lambda names: list(names["data"])),
        ("forecast_windows", lambda names: [names["train"], names["validation"]]),
        ("train_torch", lambda names: [names["loader"], names["validation"]]),
    ],
)
def test_the_examples(example, parts):
    assert_clean(*parts(runpy.run_path(str(EXAMPLES / f"{example}.py"))))
