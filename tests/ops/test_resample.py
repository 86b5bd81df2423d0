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


def test_the_order_for_a_seed_never_changes():
    data = fl.range(9).resample(balance=list("bbbbbaacb"), count=14, seed=7)
    assert list(data) == [1, 7, 2, 6, 5, 0, 7, 5, 7, 7, 7, 4, 6, 8]
    assert list(data) == [8, 6, 7, 6, 0, 7, 4, 7, 7, 5, 3, 5, 2, 5]
    last = rows().resample(balance="label", seed=0).skip(995).to_numpy()
    assert last["n"].tolist() == [341, 213, 909, 971, 993]


def test_folds_are_balanced_on_ranks_and_resume_at_another_world_size():
    for fold in rows().kfold(3, stratify="label"):
        batches = fold.train.resample(balance="label", count=60, seed=0).select("n").batch(6)
        whole = batches.to_numpy()["n"]
        assert np.unique(LABELS[whole], return_counts=True)[1].tolist() == [20] * 3
        assert not set(whole) & set(fold.validation.to_numpy()["n"])
        saved, resumed = (batches.distribute(rank=1, world_size=size) for size in (2, 3))
        assert next(iter(saved))["n"].tolist() == whole[3:6].tolist()
        resumed.load_state_dict(saved.state_dict())
        assert [part["n"].tolist() for part in resumed] == whole.reshape(-1, 6)[1:, 2:4].tolist()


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
    fares = np.arange(1000) % 200 / 8
    with pytest.raises(fl.PlanError, match=r"200 different numbers(?s:.*)y.astype\(str\)"):
        rows().resample(balance=fares)
    for classes in (fares.astype(str), fares * 8):
        assert "200 classes" in rows().resample(balance=classes).explain()
    for labels in (["a", None, "b"], [0, np.nan, 1]):
        with pytest.raises(fl.DataError, match="no class in row 1"):
            fl.from_arrays({"y": labels}).resample(balance="y")
