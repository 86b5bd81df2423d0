import numpy as np
import pytest

import feedline as fl
from feedline._storage import progress

X = np.arange(140, dtype=np.float32).reshape(70, 2)
IDS = [f"row {n}" for n in range(70)]


def rows():
    return fl.from_arrays({"id": IDS, "x": X})


def total(x):
    return x.sum(axis=1)


@pytest.mark.parametrize(
    "then",
    [
        lambda d: d,
        lambda d: d.batch(9).prefetch(),
        lambda d: d.batch(7, drop_remainder=True),
        lambda d: d.filter(bool),
        lambda d: d.select("x").batch(8),
        lambda d: d.as_supervised(None, features=["x"]),
        lambda d: d.map(lambda row: row["x"]),
    ],
)
def test_predictions_stand_beside_their_ids(then):
    data = then(rows())
    result = fl.predict(total, data, keep="id")
    assert list(result) == ["id", "prediction"]
    assert (result["id"].tolist(), result["prediction"].tolist()) == (IDS, total(X).tolist())
    assert data.epoch == 0


def test_an_id_from_before_the_encoder_is_not_scaled():
    table = fl.from_arrays({"n": np.arange(70), "x": X, "y": np.arange(70) % 2})
    data = table.encode(fl.Encoder.fit(table, target="y")).as_supervised("y").batch(16)
    result = fl.predict(lambda x: x, data, keep=["n", "y"])
    assert (result["n"].tolist(), result["y"].tolist()) == (list(range(70)), [0, 1] * 35)
    assert result["prediction"].shape == (70, 3)


def test_ids_in_bytes_become_text_if_they_are_text():
    data = fl.from_arrays({"id": ["é".encode(), b"b"], "hash": [b"a", b"\xff"], "x": X[:2]})
    result = fl.predict(total, data, keep=["id", "hash"])
    assert (result["id"].tolist(), result["hash"].tolist()) == (["é", "b"], [b"a", b"\xff"])


def test_ids_follow_a_later_split():
    held = rows().as_supervised(None, features=["x"]).split(test=0.3).test.batch(4)
    result = fl.predict(total, held, keep="id")
    assert result["id"].tolist() == [IDS[row] for row in held.row_numbers()]


def test_a_window_keeps_the_fields_of_its_horizon():
    series = fl.from_arrays({"t": np.arange(40), "x": np.arange(40.0), "s": np.repeat([7, 8], 20)})
    windows = series.windows(3, horizon=2, target="x", features=["x"], groups="s")
    result = fl.predict(lambda x: x[:, -1], windows.skip(5).batch(4), keep=["s", "t"])
    assert result["t"].tolist() == (result["prediction"] + [1, 2]).tolist()
    assert result["s"].tolist() == (result["t"] // 20 + 7).tolist()


def test_ids_are_not_taken_from_before_a_function_that_may_reorder_a_batch():
    data = rows().batch(8).map(lambda batch: {"x": batch["x"][::-1]})
    with pytest.raises(fl.PlanError, match="no field 'id'"):
        fl.predict(total, data, keep="id")


def test_the_model_gets_the_other_fields_and_no_declared_target():
    pairs = fl.from_arrays(X, X + 1, np.arange(70))
    assert fl.predict(lambda x: x[1] - x[0], pairs, keep=2)["prediction"].min() == 1
    windows = fl.range(10).windows(3, horizon=1)
    assert fl.predict(total, windows)["prediction"].tolist() == list(range(3, 24, 3))
    assert fl.predict(total, windows, keep=1)[1][:, 0].tolist() == list(range(3, 10))
    several = fl.predict(lambda row: {"a": row["x"], "b": list(row["id"])}, rows())["prediction"]
    assert (several["a"].shape, several["b"].tolist()) == ((70, 2), IDS)


def test_targets_stay_from_the_model_behind_later_steps():
    pairs = fl.from_arrays({"x": X, "y": X[:, 0]}).as_supervised("y")
    for data in (pairs.map(lambda x, y: (x, y[None])), pairs.take(9).concatenate(pairs.skip(9))):
        assert fl.predict(lambda x: x, data)["prediction"].tolist() == X.tolist()


def test_a_field_that_cannot_be_kept_is_explained():
    data = rows().as_supervised(None, features=["x"])
    with pytest.raises(fl.PlanError, match="Did you mean 'id'"):
        fl.predict(total, data, keep="ids")
    with pytest.raises(fl.PlanError, match="cannot follow the rows back"):
        fl.predict(total, data.concatenate(data), keep="id")


def test_outputs_are_copied_and_may_vary_in_width():
    buffer = np.zeros(10)

    def reuses(x):
        buffer[:] = total(x)
        return buffer

    assert fl.predict(reuses, fl.from_arrays(X).batch(10))["prediction"][0] == 1
    tokens = fl.from_sequence([[1], [2], [3, 4]], spec=fl.Spec((None,), "int64")).padded_batch(2)
    assert fl.predict(lambda x: x, tokens)["prediction"].to_list() == [[1], [2], [3, 4]]


def fails_at_five(n):
    return 1 // int(n != 5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (fl.range(9).shuffle(seed=0).batch(2), "random order"),
        (fl.range(9).resample(balance=np.arange(9) % 2), "random order"),
        (fl.mix([fl.range(2), fl.range(3)], seed=0), "random order"),
        (fl.range(9).batch(2, drop_remainder=True), "drop_remainder"),
        (fl.from_arrays(X).padded_batch(4, drop_remainder=True), "drop_remainder"),
        (fl.from_arrays(X).bucket_by_sequence_length(max_tokens=8), "padded_batch"),
        (fl.range(9).repeat(), "passes="),
        (fl.range(8).batch(4).distribute(rank=0, world_size=2), "only its share"),
        (fl.range(9).map(fails_at_five, on_error="skip"), "skipped 1"),
        (X, "fl.from_arrays"),
    ],
)
def test_rows_that_would_be_misplaced_or_missing(data, message):
    with pytest.raises(fl.PlanError, match=message):
        fl.predict(lambda x: x, data)


def test_an_output_that_is_not_one_for_each_row():
    with pytest.raises(fl.DataError, match="each of a batch's 32 rows"):
        fl.predict(np.sum, fl.from_arrays(X))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_list_is_rows_or_outputs_whatever_the_sizes(size):
    def predicted(model):
        return fl.predict(model, fl.range(4).batch(size))["prediction"]

    tens, negated = predicted(lambda x: [10 * x, -x])
    assert (tens.tolist(), negated.tolist()) == ([0, 10, 20, 30], [0, -1, -2, -3])
    assert predicted(lambda x: {"layers": [x, -x]})["layers"][1].tolist() == negated.tolist()
    assert predicted(lambda x: [np.array([n, 9]) for n in x]).tolist() == [[n, 9] for n in range(4)]
    found = predicted(lambda x: [{"boxes": np.full((4, 4), n)} for n in x])
    assert [row["boxes"].max() for row in found] == [0, 1, 2, 3]
    assert predicted(lambda x: [[1] * n for n in x]).to_list() == [[1] * n for n in range(4)]
    assert [len(row) for row in predicted(lambda x: [np.eye(n) for n in x])] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: [x.reshape(2), x], "Return a tuple"),
        (lambda x: [1, 2, 3], "each of a batch's 2 rows"),
        (lambda x: {int(x[0]): x}, "differ in number or names"),
        (lambda x: np.ones((2, 1, x[1])), "Return a list"),
        (lambda x: np.ma.masked_equal(x, 1), "masked"),
    ],
)
def test_outputs_that_cannot_be_placed(model, message):
    with pytest.raises(fl.DataError, match=message):
        fl.predict(model, fl.range(4).batch(2))


@pytest.mark.parametrize("model", [lambda x: x.reshape(1, 1).tolist(), lambda x: [x[:1]]])
def test_a_function_that_takes_one_row_at_a_time(model):
    assert fl.predict(model, fl.range(3).batch(1))["prediction"].tolist() == [[0], [1], [2]]


@pytest.mark.slow
def test_a_pytorch_detector_gives_a_dict_for_each_row():
    torch = pytest.importorskip("torch")

    class Detector(torch.nn.Module):
        def forward(self, x):
            return [{"boxes": torch.full((4, 4), n)} for n in x]

    found = fl.predict(Detector(), fl.range(8).batch(4))["prediction"]
    assert [row["boxes"].max() for row in found] == list(range(8))
    assert isinstance(found[0]["boxes"], np.ndarray)


def test_passes_average_epochs():
    data = rows().random_map(lambda row, rng: {**row, "x": row["x"] + rng.random()}, seed=0)
    result = fl.predict(total, data, keep="id", passes=3)
    batches = data.batch(70)
    draws = [total(next(iter(batches))["x"]) for _ in range(3)]
    np.testing.assert_allclose(result["prediction"], np.mean(draws, axis=0), rtol=1e-6)
    with pytest.raises(fl.PlanError, match="'x' differs"):
        fl.predict(lambda ids: np.zeros(len(ids)), data, keep="x", passes=2)
    with pytest.raises(fl.PlanError, match="scores"):
        fl.predict(lambda x: x.argmax(axis=1), data, keep="id", passes=2)
    with pytest.warns(fl.FeedlineWarning, match="same predictions"):
        fl.predict(total, data.cache(), keep="id", passes=2)


def test_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    fl.predict(total, rows(), keep="id")
    assert "Predicting: 3 of 3 batches" in capsys.readouterr().err


@pytest.mark.slow
def test_pytorch_is_evaluated_and_left_as_it_was():
    torch = pytest.importorskip("torch")

    class Two(torch.nn.Module):
        def forward(self, a, b):
            return a - b

    model = torch.nn.Sequential(
        torch.nn.Linear(2, 3), torch.nn.Dropout(), torch.nn.BatchNorm1d(3), torch.nn.ReLU().eval()
    )
    result = fl.predict(model, rows().batch(16).to_torch(), keep="id")["prediction"]
    assert [module.training for module in model] == [True, True, True, False]
    assert model[2].num_batches_tracked == 0
    np.testing.assert_allclose(result, model.eval()(torch.tensor(X)).detach(), atol=1e-4)
    for data in (fl.from_arrays({"b": X, "a": X + 1}), fl.from_arrays(X + 1, X)):
        assert (fl.predict(Two(), data)["prediction"] == 1).all()
    for forward in (lambda _, x, hidden=None: x[0] - x[1], lambda _, a, b=None: a.sub(b)):
        optional = type("Optional", (torch.nn.Module,), {"forward": forward})()
        assert (fl.predict(optional, fl.from_arrays(X + 1, X))["prediction"] == 1).all()
    with pytest.raises(TypeError) as caught:
        fl.predict(model, rows())
    assert "not in keep=" in caught.value.__notes__[0]
