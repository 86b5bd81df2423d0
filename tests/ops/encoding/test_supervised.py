import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract, values

A, Y = np.arange(7), np.arange(7) % 3
X = np.column_stack([A, A / 2, -A, A % 2]).astype(np.float32)


def table(**more):
    return fl.from_arrays({"a": A, "y": Y, "v": X[:, 1:3].astype(float), "b": A % 2 == 1, **more})


@pytest.mark.parametrize(
    "build",
    [
        lambda: table().as_supervised("y").batch(3),
        lambda: table().batch(3).as_supervised("y"),
        lambda: table().map(lambda row: row).as_supervised("y").batch(3),
        lambda: table().batch(3).map(lambda rows: rows).as_supervised("y"),
        lambda: table().filter(lambda row: True).batch(3).as_supervised("y"),
        lambda: table().batch(1).batch(3).as_supervised("y").map(lambda x, y: (x[:, 0], y[:, 0])),
        lambda: table(t=["w"] * 7).as_supervised("y", features=["a", "v", "b"]).batch(3),
    ],
)
def test_one_matrix_wherever_it_stands(build):
    x, y = map(np.concatenate, zip(*check_contract(build), strict=True))
    assert (x.dtype, y.dtype) == (np.float32, np.int64)
    assert (x.tolist(), y.tolist()) == (X.tolist(), Y.tolist())


def test_one_field_is_given_as_it_is_and_a_list_is_a_matrix():
    tokens = fl.Ragged(np.arange(21), np.arange(8).cumsum() - np.arange(8))
    x, y = table(t=tokens).batch(7).as_supervised(["y", "a"], features="t").peek()
    assert x.to_list() == tokens.to_list()
    assert (y.dtype, y.tolist()) == (np.float32, np.column_stack([Y, A]).tolist())
    images = fl.from_arrays({"image": np.zeros((7, 2, 2), np.uint8), "y": Y})
    assert images.as_supervised("y").element_spec[0] == fl.Spec((2, 2), "uint8")
    assert table().select("a", "y").as_supervised("y").element_spec[0] == fl.Spec((1,), "float32")


def test_columns_of_flat_rows():
    for build in (
        lambda: fl.from_arrays(X).as_supervised(-1).batch(7),
        lambda: fl.from_arrays(X).batch(7).as_supervised(3, features=range(3)),
        lambda: fl.from_arrays(*X.T).as_supervised(-1).batch(7),
    ):
        assert values(check_contract(build)[0]) == (X[:, :3].tolist(), X[:, 3].tolist())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: table(t=["w"] * 7).as_supervised("y"), r"'t' is text.\n.*Encoder.fit.*target='y'"),
        (lambda: table(t=A.astype("M8[s]")).as_supervised("y"), "'t' is datetime64"),
        (lambda: table(i=np.zeros((7, 2, 2))).as_supervised("y"), "features='i'"),
        (lambda: table().as_supervised("yy"), "Did you mean 'y'"),
        (lambda: table().as_supervised("y", features=["a", "y"]), "handed the answer"),
        (lambda: table().as_supervised("y", features=["a", "a"]), "twice"),
        (lambda: table().as_supervised("y", features={"a", "b"}), "list of fields"),
        (lambda: table().as_supervised("y", dtype="int8"), "float type"),
        (lambda: table().select("y").as_supervised("y"), "no field left"),
        (lambda: table().select("a", "b", "y").windows(2).as_supervised("y"), "before windows"),
    ],
)
def test_mistakes_are_refused_when_built(build, message):
    with pytest.raises(fl.PlanError, match=message):
        build()


@pytest.mark.parametrize("large", [2**24 + 1, -(2**24) - 1, 1_700_000_001.0, 1e300])
def test_what_float32_would_damage_is_refused_in_order(large):
    data = table(t=np.array([0, 1, 2**24, 2**30, 4, large, 6]))
    batches = iter(data.batch(2).as_supervised("y"))
    assert [next(batches)[1].tolist() for _ in range(2)] == [[0, 1], [2, 0]]
    with pytest.raises(fl.DataError, match=r"'t' is .* in row 1 of the batch from row 4 .* turn"):
        next(batches)
    with pytest.raises(fl.DataError, match="in row 5 of from_arrays"):
        data.as_supervised("y").to_numpy()
    assert data.as_supervised("y", dtype="float64").to_numpy()[0][5, -1] == large


def test_rounding_can_be_asked_for_and_nan_passes():
    data = fl.from_arrays({"a": [2**24 + 1, np.nan], "y": [0, 1]})
    x, _ = data.as_supervised("y", dtype="float32").to_numpy()
    np.testing.assert_equal(x, [[2**24], [np.nan]])


@pytest.mark.parametrize(
    "labels",
    [{"column_0": A[::-1]}, {"": list("abcdefg")}, {"Unnamed: 0.1": A, "Unnamed: 0": A + 5}],
)
def test_saved_row_labels_are_features_only_when_named(labels):
    rows = fl.from_arrays({**labels, "a": A * 2, "y": Y})
    for data in (rows, rows.filter(lambda _: True), rows.map(lambda row: row).batch(3)):
        assert data.as_supervised("y").to_numpy()[0].tolist() == [[2 * a] for a in A]
    assert "left out as row labels" in rows.as_supervised("y").explain()
    encoder = fl.Encoder.fit(rows, target="y", scale=None)
    for new in (rows, fl.from_arrays({"a": A * 2})):
        assert new.encode(encoder).as_supervised(None).to_numpy().tolist() == [[2 * a] for a in A]


def test_a_first_column_that_is_data_stays_a_feature():
    rows = fl.from_arrays({"column_0": A, "a": -A, "y": Y})
    selected = rows.select("column_0", "a", "y")
    for data in (
        rows.as_supervised("y", features=["column_0", "a"]),
        selected.as_supervised("y"),
        rows.encode(fl.Encoder.fit(selected, target="y", scale=None)).as_supervised("y"),
        rows.encode(fl.Encoder.fit(rows, target="y", keep="column_0", scale=None)).as_supervised(
            "y"
        ),
        fl.from_arrays({"column_0": A, "column_1": -A, "y": Y}).as_supervised("y"),
        fl.from_arrays({"column_0": A * 1.0, "a": -A, "y": Y}).as_supervised("y"),
    ):
        assert data.to_numpy()[0].tolist() == [[a, -a] for a in A]
    alone = fl.from_arrays({"column_0": A, "y": Y}).as_supervised("y")
    assert alone.to_numpy()[0].tolist() == [[a] for a in A]
