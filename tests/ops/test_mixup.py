"""`mixup`: each label tells how much of each source row is in the pixels."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import assert_clean

ROWS = 11


def flat(shape, dtype="float32", labels=None):
    """Row n has the class n, and the level 20 n everywhere."""
    x = np.multiply.outer(20 * np.arange(ROWS), np.ones(shape)).astype(dtype)
    return fl.from_arrays(x, np.arange(ROWS) if labels is None else labels)


def means(x):
    return x.reshape(len(x), -1).mean(axis=1, dtype=np.float64)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(9, 7, 3), (3, 9, 7), (9, 7), (2, 9, 7, 3), (3, 2, 9, 7)])
@pytest.mark.parametrize(("alpha", "cutmix"), [(1, 0), (0, 1), (0.2, 0.5)])
def test_labels_match_the_pixels(dtype, shape, alpha, cutmix):
    ds = flat(shape, dtype).shuffle(seed=0).batch(4)
    ds = ds.mixup(alpha, cutmix=cutmix, classes=ROWS, seed=0)
    assert ds.element_spec == (fl.Spec((None, *shape), dtype), fl.Spec((None, ROWS), "float32"))
    batches = [batch for _ in range(4) for batch in ds]
    rounding = 0.501 if alpha and dtype not in ("float32", "float64") else 1e-3
    for x, y in batches:
        assert (x.dtype, y.dtype, x.flags.c_contiguous) == (dtype, np.float32, True)
        assert np.allclose(means(x), y @ (20 * np.arange(ROWS)), rtol=0, atol=rounding)
        assert np.allclose(y.sum(axis=1), 1)
    assert sum(y.max() < 0.95 for _, y in batches) >= 3


@pytest.mark.parametrize(
    ("shape", "axis"), [((20, 30, 3), 2), ((3, 20, 30), 0), ((13, 20, 30), 0), ((6, 20, 30, 3), 0)]
)
def test_cutmix_pastes_one_rectangle_through_all_channels_and_frames(shape, axis):
    x, _ = flat(shape).batch(4).mixup(0, cutmix=50, classes=ROWS, seed=0).peek()
    pasted = x[0] != 0
    assert (pasted == pasted.take([0], axis)).all()
    assert 0 < pasted.sum() == np.prod([np.ptp(at) + 1 for at in pasted.nonzero()]) < pasted.size


def test_shares_follow_the_beta_distribution_and_the_source_stays():
    x = np.float32([[0], [1]])
    ds = fl.from_arrays(x, [0, 1]).batch(2).repeat(1500).mixup(0.5, classes=2, seed=0)
    shares = np.array([y[0, 1] for _, y in ds])
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 1 / 8), rel=0.06)
    images = np.arange(4.0).reshape(4, 1, 1) * np.ones((8, 8))
    cached = fl.from_arrays(images, [0, 1, 0, 1]).batch(4).cache()
    list(cached.mixup(0, cutmix=9, classes=2, seed=0))
    assert means(cached.peek()[0]).tolist() == means(images).tolist() == [0, 1, 2, 3]


def test_the_forms_of_labels():
    def mixed(labels, **options):
        return flat((4,), labels=labels).batch(ROWS).mixup(4, seed=0, **options).peek()[1]

    numbers, eye = np.arange(ROWS), np.eye(ROWS)
    shares = mixed(numbers, classes=ROWS)
    for same in (numbers[:, None].astype("uint8"), numbers.astype(float), eye):
        assert np.allclose(mixed(same, classes=ROWS), shares)
    for soft in (eye, eye == 1, eye.astype(int), 0.9 * eye + 0.01, numbers % 2 == 1, eye[:, :1]):
        assert np.allclose(mixed(soft), shares @ soft, atol=1e-6)
    assert np.allclose(mixed(numbers, classes=1), shares @ numbers, atol=1e-5)


@pytest.mark.parametrize("weights", [np.arange(ROWS) % 3, np.linspace(0, 1, ROWS)[:, None]])
@pytest.mark.parametrize("cutmix", [0, 9])
def test_each_label_counts_by_the_weight_of_its_own_row(weights, cutmix):
    x, y = flat((6, 6)).to_numpy()
    options = {"alpha": 9 - cutmix, "cutmix": cutmix, "classes": ROWS, "seed": 0}
    plain_x, shares = fl.from_arrays(x, y).batch(ROWS).mixup(**options).peek()
    mixed = fl.from_arrays(x, y, weights).batch(ROWS).mixup(**options)
    x, y, mixed_weights = batch = mixed.peek()
    assert [part.dtype for part in batch] == [spec.dtype for spec in mixed.element_spec]
    assert (np.array_equal(x, plain_x), mixed_weights.shape) == (True, weights.shape)
    assert np.allclose(y * mixed_weights.reshape(-1, 1), shares * weights.ravel())
    assert np.allclose(y.sum(axis=1), 1)


def test_a_third_field_that_is_no_weight():
    for third in (np.ones((4, 2)), list("abcd")):
        with pytest.raises(fl.PlanError, match="third field for weights"):
            fl.from_arrays(np.ones((4, 2)), np.ones(4), third).batch(2).mixup()


def test_a_lone_row_and_no_mixing_give_one_hot_labels():
    *_, (x, y) = flat((4,)).batch(5).mixup(classes=ROWS)
    assert (x.tolist(), y.tolist()) == ([[200] * 4], [[0] * 10 + [1]])
    assert (flat((4,)).batch(5).mixup(0, classes=ROWS).to_numpy()[1] == np.eye(ROWS)).all()


def test_classes_come_from_folders(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "1.npy", np.ones(2))
    rows = fl.read_files(tmp_path, labels=True).decode_numpy("data")
    assert rows.as_supervised("label", features="data").batch(2).mixup().peek()[1].shape == (2, 3)


def test_ranks_share_the_batch_that_one_process_gets():
    batches = flat((6, 6)).shuffle(seed=0).batch(4, drop_remainder=True)
    whole = batches.mixup(1, cutmix=1, classes=ROWS, seed=0)
    parts = [list(whole.distribute(rank=rank, world_size=2)) for rank in (0, 1)]
    for batch, *halves in zip(whole, *parts, strict=True):
        for field, *pieces in zip(batch, *halves, strict=True):
            assert np.array_equal(field, np.concatenate(pieces))

    own = [batches.distribute(rank=r, world_size=2).mixup(1, classes=ROWS, seed=0) for r in (0, 1)]
    first, second = (ds.peek()[1] for ds in own)
    assert not (first.any(axis=0) & second.any(axis=0)).any()
    assert first.max() != second.max()


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: flat((4,)).mixup(), fl.PlanError, "after batch"),
        (lambda: flat((4,)).batch(4).mixup(), fl.PlanError, "Pass classes="),
        (lambda: flat((4,)).batch(4).mixup(-1), fl.PlanError, "alpha to be a number from 0"),
        (lambda: flat((4,)).batch(4).mixup(cutmix=1), fl.PlanError, "needs images"),
        (lambda: flat((4,), "int64").batch(4).mixup(), fl.PlanError, "Token ids"),
        (lambda: fl.from_arrays({"x": [1.0]}).batch(4).mixup(), fl.PlanError, "as_supervised"),
        (lambda: flat((4,), labels=np.ones((ROWS, 4, 4))).batch(4).mixup(), fl.PlanError, "Masks"),
        (lambda: flat((4,), labels=np.eye(ROWS)).batch(4).mixup(classes=3), fl.PlanError, "=3"),
        (lambda: flat((4,)).batch(4).mixup(classes=10), fl.DataError, "row 8 .* label 10, "),
        (lambda: flat((4,), labels=np.arange(11.0)).batch(4).mixup(), fl.DataError, "label 2.0"),
    ],
)
def test_refusals(build, error, text):
    with pytest.raises(error, match=text):
        list(build())


@pytest.mark.slow
def test_check_accepts_soft_labels_beside_class_numbers():
    import torch

    x = np.random.default_rng(0).normal(size=(600, 6)).astype(np.float32)
    train, validation = fl.from_arrays(x, x[:, :3].argmax(axis=1)).split(validation=0.2)
    parts = train.shuffle(seed=0).batch(50).mixup(classes=3, seed=0), validation.batch(50)
    assert_clean(*parts)
    assert_clean(parts[0], parts[1].mixup(0, classes=3))
    assert_clean(*parts, model=torch.nn.Linear(6, 3), loss=torch.nn.CrossEntropyLoss())
