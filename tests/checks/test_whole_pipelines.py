"""Pipelines for tables, forecasts, text and sound: correct ones, and the usual mistakes in them."""

import io

import numpy as np
import pytest
import soundfile

import feedline as fl
from tests.checks.asking import RNG, X, Y, assert_clean, only, rows

DAYS = np.datetime64("2022-01-01") + np.arange(200).repeat(3)
SALES = fl.from_arrays(
    {
        "day": DAYS,
        "shop": ["Ely", "Rye", "Hay"] * 200,
        "sales": 50 + 10 * X[:, 0],
        "price": 5 + X[:, 1],
        "offer": (X[:, 2] > 0).astype("f4"),
    }
)
SHOPS = fl.from_arrays({"shop": ["Ely", "Rye", "Hay"], "size": [1.0, 2.0, 4.0]})
BORDER = np.datetime64("2022-06-01")
RARE = (X[:, 5] > 1.3).astype(int)


def batches(train, *held):
    return train.shuffle(seed=0).batch(32), *(part.batch(32) for part in held)


def forecasts(table, features=("sales", "price")):
    options = {"target": "sales", "future": ["offer"], "groups": "shop", "time": "day"}
    return table.windows(14, horizon=3, features=features, **options)


def encoded(parts, **options):
    encoder = fl.Encoder.fit(parts.train, target="sales", **options)
    return [part.encode(encoder).as_supervised("sales") for part in parts]


def named_and_weighted(features=("sales", "price")):
    train, held = SALES.split(validation=0.2)
    return batches(
        train.as_supervised("offer", features={"deep": ["sales", "price"]}, weight="price"),
        held.as_supervised("offer", features={"deep": features}),
    )


def resampled(then=lambda ds: ds, held=lambda ds: ds):
    train, validation = rows(X, RARE).split(validation=0.2, stratify=1)
    return then(train.resample(balance=1)).batch(32), held(validation).batch(32)


def mixed_up(alpha):
    train, validation = batches(*rows().split(validation=0.2))
    return train.mixup(0.4, classes=3), validation.mixup(alpha, classes=3)


def language(batched, **options):
    texts = fl.from_sequence([RNG.integers(1, 50, RNG.integers(4, 30)) for _ in range(300)])
    train, validation = texts.split(validation=0.2)
    return [batched(part).as_causal_lm(**options) for part in (train.shuffle(), validation)]


def sounds(crop="start", copies=1):
    files = [io.BytesIO() for _ in range(60 // copies)]
    for file in files:
        soundfile.write(file, RNG.normal(0, 0.1, 1000), 8000, format="WAV")
    audio = np.array([file.getvalue() for file in files] * copies, object)
    train, held = fl.from_arrays({"audio": audio}).split(validation=0.25)
    return batches(
        train.decode_audio("audio", duration=0.1, crop="random"),
        held.decode_audio("audio", duration=0.1, crop=crop),
    )


CORRECT = {
    "join": lambda: batches(*encoded(SALES.join(SHOPS, on="shop").split(validation=0.2))),
    "dates as a feature": lambda: batches(
        *encoded(SALES.split_at("day", validation="2022-05-01", test="2022-06-15"))
    ),
    "windows of parts": lambda: batches(*map(forecasts, SALES.split_at("day", test=BORDER))),
    "parts of windows": lambda: batches(*forecasts(SALES).split_at("day", test=BORDER)),
    "an expanding fold": lambda: batches(*list(forecasts(SALES).kfold(4, expanding=True))[1]),
    "a look back": lambda: batches(
        forecasts(SALES.subset(DAYS < BORDER)), forecasts(SALES.subset(DAYS >= BORDER - 14))
    ),
    "named inputs": named_and_weighted,
    "resample": resampled,
    "resample after a cache": lambda: [rows(X, RARE).cache().resample(balance=1).batch(32)],
    "mixup": lambda: mixed_up(0),
    "padded text": lambda: language(lambda part: part.padded_batch(8)),
    "packed text": lambda: language(lambda part: part.pack(64).batch(4), shift=True),
    "sound": sounds,
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_pipelines(name):
    assert_clean(*CORRECT[name]())


def test_a_look_back_that_reaches_the_targets():
    parts = SALES.subset(DAYS < BORDER), SALES.subset(DAYS >= BORDER - 15)
    assert only("overlapping-rows", "warning", *map(forecasts, parts)).startswith("3 of")


@pytest.mark.parametrize(
    ("horizon", "targets"),
    [(1, np.s_[:, 40, 0]), (1, np.s_[:, 40]), (3, np.s_[:, 40:, 0]), (24, np.s_[:, 40:])],
    ids=["a value", "a step", "three values", "a window"],
)
def test_ready_made_windows_may_look_back_as_far_as_their_inputs(horizon, targets):
    def windows(series):
        cut = np.lib.stride_tricks.sliding_window_view(series, 40 + horizon, 0).transpose(0, 2, 1)
        return cut[:, :40], cut[targets]

    assert_clean(windows(X[:450]), windows(X[410:]))
    code = "overlapping-rows" if horizon > 1 else "duplicate-rows"
    assert only(code, "warning", windows(X[:450]), windows(X[409:])).startswith("1 of")


def test_features_in_another_order():
    other = ("price", "sales")
    train, held = SALES.split_at("day", test=BORDER)
    for parts in (named_and_weighted(other), (forecasts(train), forecasts(held, other))):
        assert "puts 'price' where train has 'sales'" in only("shape-mismatch", "error", *parts)


def test_an_encoder_that_saw_all_rows_is_not_called_sound():
    encoder = fl.Encoder.fit(SALES, target="sales")
    found = assert_clean(*SALES.encode(encoder).as_supervised("sales").split(validation=0.2))
    assert "encoding-mismatch: which rows the encoder was fitted on." in found.not_checked


def test_resample_in_the_wrong_place():
    text = only("frozen-randomness", "warning", *resampled(lambda ds: ds.cache().shuffle()))
    assert text.endswith("Move resample after cache.")
    parts = resampled(held=lambda ds: ds.resample(balance=1))
    assert "Resample train alone" in only("random-evaluation", "warning", *parts)
    drawn = rows(X, RARE).resample(balance=1, seed=0)
    assert "cuts after resample(" in only("split-leak", "error", drawn.skip(100), drawn.take(100))


def test_random_steps_in_validation():
    assert "mixup(0.4" in only("random-evaluation", "warning", *mixed_up(0.4))
    assert "decode_audio(" in only("random-evaluation", "warning", *sounds("random"))


def test_copies_in_a_sound_split_are_not_blamed_on_the_split():
    assert "Remove repeated rows" in only("duplicate-rows", "warning", *sounds(copies=2))
    thrice = rows(X[:200].repeat(3, 0), Y[:200].repeat(3))
    assert "split(groups=inputs)" in only("duplicate-rows", "error", *thrice.split(validation=0.2))
    assert_clean(*thrice.split(validation=0.2, groups=0))


def test_a_collate_function_that_draws():
    def masked(examples):
        return np.stack(examples) * (np.random.random(6) > 0.15)  # noqa: NPY002

    def collated(**options):
        train, held = fl.from_arrays(X).split(validation=0.2)
        return [part.batch(32, collate=masked, **options) for part in (train.shuffle(), held)]

    text = only("global-randomness", "warning", *collated())
    assert text.endswith("Use batch(..., seed_globals=True, seed=0).")
    assert_clean(*collated(seed_globals=True, seed=0))


def test_a_function_with_a_generator_of_its_own():
    shared = np.random.default_rng(0)

    def noisy(generator):
        kept = fl.from_arrays(X).filter(lambda x: x[0] > -2)
        return kept.random_map(lambda x, rng: x + generator(rng).random(), seed_globals=True)

    assert "of its own" in only("global-randomness", "warning", noisy(lambda _: shared))
    assert_clean(noisy(lambda rng: np.random.default_rng(rng.integers(2**32))))


def test_batches_whose_answers_were_cut_off():
    texts = [RNG.integers(1, 50, RNG.integers(10, 40)) for _ in range(200)]
    chats = [{"tokens": text, "answer": np.arange(len(text)) >= len(text) - 2} for text in texts]

    def packs(length):
        packed = fl.from_sequence(chats).shuffle(seed=0).pack(length, truncate=True)
        return packed.batch(2).as_causal_lm(learn="answer")

    assert "is -100 throughout" in only("constant-labels", "warning", packs(16))
    assert_clean(packs(40))
