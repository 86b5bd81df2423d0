"""Each finding that needs no model: where it fires, in which words, and its near misses."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import RNG, SORTED, X, Y, assert_clean, only, report, rows


def test_empty_dataset():
    assert only("empty-dataset", "error", rows().take(20).batch(32, drop_remainder=True)) == (
        "train is empty: batch(32, drop_remainder=True) at HERE leaves nothing of 20 rows.\n"
        "  Use a smaller batch, or keep the remainder."
    )
    nothing = rows().filter(lambda _, y: y > 5).batch(8)
    assert "validation is empty: filter(<lambda>) at HERE lets nothing through" in only(
        "empty-dataset", "error", rows(), nothing
    )


def test_a_count_of_rows_used_on_batches():
    train, validation = rows().split(validation=0.5)
    text = only(
        "empty-dataset", "warning", train.shuffle().batch(32), validation.batch(32).take(60)
    )
    assert "takes batches, and there are only 10" in text
    assert_clean(train.shuffle().batch(32), validation.batch(32).take(5))


def test_runs_out_of_data():
    train = rows().shuffle().batch(100)
    assert only("runs-out-of-data", "error", train, steps_per_epoch=600).startswith(
        "steps_per_epoch=600 asks for more than there is: train has 6 batches.\n"
        "  600 is the number of rows, and steps are batches."
    )
    assert "ask for 50, and train has 18 batches after repeat(3)" in only(
        "runs-out-of-data", "error", train.repeat(3), steps_per_epoch=5, epochs=10
    )
    only("runs-out-of-data", "warning", train, steps_per_epoch=5, epochs=10)
    only("runs-out-of-data", "error", train.filter(lambda *_: True), steps_per_epoch=7)
    assert_clean(train, steps_per_epoch=6, epochs=10)
    assert_clean(train.repeat(3), steps_per_epoch=6, epochs=3)


def test_endless_epoch():
    train, validation = rows().split(validation=0.2)
    endless = train.shuffle().repeat().batch(32)
    assert "An epoch of train never ends: repeat() at HERE" in only(
        "endless-epoch", "error", endless, time_budget=0.2
    )
    options = {"steps_per_epoch": 15, "time_budget": 0.5}
    only("endless-epoch", "error", endless, validation.repeat().batch(32), **options)


def test_unused_data():
    train, validation = rows().split(validation=110)
    assert only(
        "unused-data", "warning", train.shuffle().batch(10), epochs=4, steps_per_epoch=1
    ).startswith("Training sees at most 40 of train's 490 rows (8%): 4 epochs of 1 step.")
    assert "500 of the 600 rows (83%) are never read: take(100) at HERE" in only(
        "unused-data", "warning", rows().take(100).shuffle().batch(10)
    )
    assert "validation never evaluates 10 of its 110 rows" in only(
        "unused-data", "warning", train.shuffle().batch(32, True), validation.batch(50, True)
    )
    assert_clean(rows().shuffle().take(100).batch(10))
    assert_clean(train.shuffle().batch(32, True), validation.batch(55, True))


def test_split_leak():
    assert only("split-leak", "error", rows().take(500).shuffle(), rows().skip(450)) == (
        "50 of validation's 150 rows (33%) are in train too. They come from from_arrays() "
        "at HERE.\n"
        "  Split before shuffle, repeat and batch: train, validation = ds.split(validation=0.2)"
    )
    shuffled = rows().shuffle(seed=0)
    assert "trade rows from one epoch" in only(
        "split-leak", "error", shuffled.skip(100), shuffled.take(100)
    )
    assert_clean(shuffled.skip(100), shuffled.take(100), epochs=1)
    only("split-leak", "error", rows().split(test=0.2, seed=1).train, rows().split(test=0.2).test)
    only("split-leak", "error", *rows().concatenate(rows()).split(test=0.2, allow_overlap=True))
    train, validation = rows().split(validation=0.2)
    assert "of test's 120 rows (100%) are in validation" in only(
        "split-leak", "error", train, validation, validation
    )


def test_a_leak_between_streams_is_found_by_content():
    kept = rows().filter(lambda _, y: y < 2)
    only("split-leak", "error", kept.shuffle(500).batch(8), kept.take(100).batch(8))
    assert_clean(kept.skip(100).shuffle(500).batch(8), kept.take(100).batch(8))


def test_duplicate_rows():
    copied = np.concatenate([X[500:], X[:10]]), np.concatenate([Y[500:], Y[:10]])
    train = rows(X[:500], Y[:500])
    assert only("duplicate-rows", "warning", train, rows(*copied)).startswith(
        "10 of validation's 110 rows (9%) have the same inputs as a row of train"
    )
    noisy = train.random_map(lambda x, y, rng: (x + rng.random(6, "f4"), y)).shuffle().batch(32)
    only("duplicate-rows", "error", noisy, rows(X[:100].copy(), Y[:100]).batch(32))
    sentences = np.array([f"Sentence number {i} of the corpus" for i in range(600)], object)
    only(
        "duplicate-rows", "warning", rows(sentences[:500], Y[:500]), rows(sentences[490:], Y[490:])
    )


def test_a_coarse_table_that_is_its_own_test_set():
    x = RNG.integers(0, 30, (150, 3)).astype("f4")
    only("duplicate-rows", "error", rows(x, Y[:150]), rows(x.copy(), Y[:150]))


SERIES = RNG.normal(size=(3000, 2)).astype(np.float32).cumsum(axis=0)


def test_overlapping_windows_in_the_plan():
    windows = fl.from_arrays(SERIES).windows(20, horizon=5)
    fixed = windows.shuffle(seed=0, reshuffle_each_iteration=False)
    assert "of validation's 500 windows (100%) share steps" in only(
        "overlapping-rows", "error", fixed.skip(500), fixed.take(500)
    )
    assert only("overlapping-rows", "warning", windows.take(2000), windows.skip(2000)).startswith(
        "4 of"
    )
    assert_clean(windows.take(2000), windows.skip(2024))
    series = fl.from_arrays(SERIES)
    only(
        "overlapping-rows", "warning", series.take(2000).windows(20), series.skip(1990).windows(20)
    )
    assert_clean(series.take(2000).windows(20), series.skip(2000).windows(20))


@pytest.mark.parametrize(("step", "gap"), [(1, 39), (4, 9)])
def test_ready_made_windows_are_found_by_content(step, gap):
    ready = rows(*fl.from_arrays(SERIES).windows(20, horizon=20, step=step).to_numpy())
    text = only("overlapping-rows", "error", *ready.split(validation=0.2, shuffle=True))
    assert "field 0 holds sliding windows of a series" in text
    assert text.endswith(f"shuffle=False, gap={gap})")
    only("overlapping-rows", "warning", *ready.split(validation=0.2, shuffle=False))
    assert_clean(*ready.split(validation=0.2, shuffle=False, gap=gap))


@pytest.mark.parametrize(
    ("apart", "words"),
    [
        (
            lambda x, y: (x.shuffle(seed=1), y.shuffle(seed=2)),
            "shuffle(seed=1) at HERE, and the other through shuffle(seed=2)",
        ),
        (lambda x, y: (x.shuffle(seed=1), y), "the other through no such step"),
        (lambda x, y: (x.split(test=9).train, y.split(test=9, seed=1).train), "seed=1"),
        (lambda x, y: (x.filter(np.any), y.filter(lambda _: True)), "filter(any)"),
    ],
)
def test_misaligned_zip(apart, words):
    assert words in only(
        "misaligned-zip", "error", fl.zip(*apart(fl.from_arrays(X), fl.from_arrays(Y)))
    )


def test_zips_that_are_meant():
    x, y = fl.from_arrays(X), fl.from_arrays(Y)
    assert_clean(fl.zip(x.shuffle(seed=1), y.shuffle(seed=1)))
    assert_clean(fl.zip(x.split(test=9).train, y.split(test=9).train))
    assert_clean(fl.zip(x.shuffle(), x.shuffle()))
    assert_clean(fl.zip(x.shuffle(), fl.from_arrays(X[:99] + 1).shuffle(), strict=False))
    assert_clean(fl.zip(fl.range(600), x.shuffle()))
    kept = rows().filter(lambda _, y: y > 0)
    assert_clean(fl.zip(kept.select(0), kept.select(1)))


def test_shapes_and_dtypes_against_expect():
    ds = rows().map(lambda x, y: (x[:5], y)).map(lambda x, y: (2 * x, y)).shuffle().batch(8)
    spec = fl.Spec
    assert only(
        "shape-mismatch", "error", ds, expect=(spec((6,), "f4"), spec((), "i8"))
    ).startswith(
        "In train, field 0 has size 5 on axis 1, where expect= has 6: rows are float32[5] and "
        "float32[6].\n  It comes from map(<lambda>) at HERE."
    )
    assert "field 1 is int64, where expect= has int32" in only(
        "dtype-mismatch", "error", ds, expect=(spec((5,), "f4"), spec((), "i4"))
    )
    only("shape-mismatch", "error", ds, expect=spec((5,), "f4"))
    assert_clean(ds, expect=(spec((None,), "f4"), spec((), "i8")))
    assert_clean(ds, expect=ds.element_spec)


def test_shapes_and_dtypes_against_another_part():
    train, validation = rows().split(validation=0.2)
    narrow = validation.map(lambda x, y: (x[:4], y))
    assert "size 4 on axis 1, where train has 6" in only(
        "shape-mismatch", "error", train.batch(8), narrow.batch(8)
    )
    only(
        "dtype-mismatch", "warning", train, validation.map(lambda x, y: ((99 * x).astype("i8"), y))
    )
    assert_clean(train.batch(8), validation.batch(50).map(lambda x, y: (x.astype("f8"), y)))
    assert_clean(train.batch(8), None, validation.map(lambda x, _: x).batch(50))


def test_non_finite():
    x = X.copy()
    x[[417, 500], 2] = np.inf, np.nan
    assert only("non-finite", "error", rows(x).split(test=1).train.batch(32)).startswith(
        "In train, field 0 is not finite in 2 of 599 rows. The first is inf, from row 417 of "
        "from_arrays() at HERE."
    )
    x[500] = 0
    for ds in (
        rows(x).shuffle().batch(7),
        rows(x).shuffle().map(lambda *a: a).batch(7),
        rows(x).filter(lambda *_: True),
    ):
        assert "row 417 of" in only("non-finite", "error", ds)
    tokens = fl.Ragged([1.0, 2.0, np.nan], [0, 2, 2, 3])
    assert "row 2 of" in only("non-finite", "error", fl.from_arrays({"t": tokens}).batch(2))


def test_missing_class():
    train, validation = rows(X, SORTED).split(validation=(SORTED == 2).sum(), shuffle=False)
    assert only("missing-class", "warning", train.shuffle(), validation).startswith(
        f"train has no row of class 2 in field 1, of which validation has {len(validation)}."
    )
    train, validation = rows(X, np.eye(3)[SORTED]).split(validation=50, shuffle=False)
    assert "validation has no row of classes 0, 1" in only(
        "missing-class", "warning", train.shuffle(), validation
    )
    rare = np.where(np.arange(600) == 0, 7, Y)
    assert_clean(*rows(X, rare).split(validation=0.2, stratify=1))


def test_frozen_randomness():
    def jitter(x, y, rng=np.random):
        return x + rng.random(6), y

    assert only(
        "frozen-randomness", "warning", rows().random_map(jitter, seed=0).cache().shuffle()
    ) == (
        "cache() at HERE keeps the first epoch of random_map(jitter, seed=0) at HERE, so every "
        "epoch of train has the same draws.\n  Move random_map after cache."
    )
    assert "the same order" in only(
        "frozen-randomness", "warning", rows().shuffle().cache().batch(8)
    )
    assert "of map(jitter)" in only("frozen-randomness", "warning", rows().map(jitter).cache())
    only("frozen-randomness", "warning", rows().shuffle(reshuffle_each_iteration=False))
    assert_clean(rows().shuffle().cache().shuffle().random_map(jitter))
    assert_clean(rows().shuffle().cache(), epochs=1)


def test_weak_shuffle():
    ordered = rows(X, SORTED)
    assert only("weak-shuffle", "warning", ordered.batch(20)).endswith(
        "the labels are in order, and no shuffle mixes them.\n  Shuffle all rows before batching."
    )
    assert "only moves whole batches" in only(
        "weak-shuffle", "warning", ordered.batch(20).shuffle()
    )
    stream = ordered.filter(lambda *_: True)
    assert "is too small for them" in only(
        "weak-shuffle", "warning", stream.shuffle(40, seed=0).batch(20)
    )
    assert_clean(stream.shuffle(600, seed=0).batch(20))
    assert_clean(ordered.shuffle(2).batch(20))
    assert_clean(rows().batch(20))
    assert_clean((X, SORTED))


def test_a_buffer_that_halves_the_classes_of_a_batch():
    labels = np.repeat(np.arange(104), 120)
    stream = rows(np.arange(len(labels), dtype="f4")[:, None], labels).filter(lambda *_: True)
    only("weak-shuffle", "warning", stream.shuffle(1777, seed=0).batch(128))


def test_random_evaluation():
    train, validation = (
        rows().random_map(lambda x, y, rng: (x * rng.random(), y), seed=0).split(test=0.2)
    )
    assert only("random-evaluation", "warning", train, validation).startswith(
        "validation goes through random_map(<lambda>, seed=0) at HERE, which is random"
    )
    train, validation = rows().split(validation=0.2)
    rng = np.random.default_rng(0)
    only(
        "random-evaluation",
        "warning",
        train,
        validation.map(lambda x, y: (x * rng.random(1, "f4"), y)),
    )
    assert_clean(train, validation.map(lambda x, y: (x * 2, y)).shuffle())


def test_a_pipeline_that_fails_is_a_finding():
    text = only("unreadable-data", "error", rows().map(lambda x, y: {0: x, 1: x}[int(y)]))
    assert "KeyError: 2\n  Raised in map(<lambda>) at HERE, on row" in text


def test_ignoring_a_code():
    found = report(rows(X, SORTED).batch(20), ignore="weak-shuffle")
    assert found.findings == []
    assert "weak-shuffle: ignored, as asked." in found.not_checked
    with pytest.raises(fl.PlanError, match="cannot ignore 'weak_shuffle'"):
        fl.check(rows(), ignore=["weak_shuffle"])


@pytest.mark.parametrize("count", [16, 17])
def test_the_length_of_a_pack_is_not_taken_for_a_number_of_rows(count):
    texts = fl.from_sequence([np.arange(5 + (n == 0)) for n in range(count)])
    found = report(fl.range(10), texts.pack(16, whole=False, drop_remainder=True))
    (dropped,) = (finding for finding in found.findings if finding.code == "unused-data")
    assert "never evaluates the rows of its last batch: pack(" in dropped.message
