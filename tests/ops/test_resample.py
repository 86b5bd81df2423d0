import numpy as np
import pytest

import feedline as fl

LABELS = np.repeat(["common", "rare", "some"], [900, 10, 90])


def rows():
    return fl.from_arrays({"n": np.arange(1000), "label": LABELS})


def test_classes_come_equally_and_rows_anew_in_each_epoch():
    data = rows().resample(balance="label", count=600, seed=0).batch(600)
    first, second = (next(iter(data)) for _ in range(2))
    assert np.unique(first["label"], return_counts=True)[1].tolist() == [200] * 3
    times = np.bincount(first["n"], minlength=1000)
    assert (set(times[:900]), set(times[900:910]), set(times[910:])) == ({0, 1}, {20}, {2, 3})
    assert len(set(first["label"][:20])) == 3
    assert 150 < len(set(second["n"]) - set(first["n"])) < 200


def test_the_rows_left_over_go_to_each_class_in_some_epoch():
    data = rows().resample(balance=LABELS, count=1, seed=0)
    assert {row["label"] for _ in range(30) for row in data} == set(LABELS)


@pytest.mark.parametrize(
    "cut",
    [
        lambda data: data.split(test=0.2),
        lambda data: data.split(test=0.2, groups="n"),
        lambda data: data.split(test=0.2, allow_overlap=True),
        lambda data: data.materialize().kfold(3),
        lambda data: (list(data.take(800)), list(data.skip(800))),
    ],
)
def test_copies_are_never_split_apart(cut):
    with pytest.raises(fl.PlanError, match="resample"):
        cut(rows().resample(balance="label", seed=0))


def test_check_accepts_a_resampled_training_part():
    x, y = np.random.default_rng(0).normal(size=(1000, 4)), np.repeat([0, 1], [950, 50])
    train, validation = fl.from_arrays(x, y).split(validation=0.2, stratify=1)
    report = fl.check(train.resample(balance=1, seed=0).batch(32), validation.batch(32))
    assert not report.findings


def test_a_state_carries_a_drawn_seed():
    first, second = (rows().resample(balance="label", count=30) for _ in range(2))
    running = iter(first)
    next(running)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(running)


def test_what_cannot_be_balanced():
    with pytest.raises(fl.PlanError, match="Put it before shuffle"):
        rows().shuffle().resample(balance="label")
    with pytest.raises(fl.PlanError, match="before batch"):
        rows().batch(2).resample(balance="label")
    with pytest.raises(fl.PlanError, match="digitize"):
        rows().resample(balance=np.linspace(0, 1, 1000))
    for labels in (["a", None, "b"], [0, np.nan, 1]):
        with pytest.raises(fl.DataError, match="no class in row 1"):
            fl.from_arrays({"y": labels}).resample(balance="y")
