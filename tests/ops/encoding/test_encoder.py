import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import feedline as fl
from tests.contract.checks import block_bytes, check_contract, plain, values

SAMPLE = Path(__file__).parent / "encoder_v1.json"
TRAIN = {
    "age": [10.0, np.nan, 30.0, 10.0, 30.0],
    "town": ["Rye", "Ely", None, "Ely", "Ely"],
    "flag": [0, 1, 1, 0, 1],
    "grade": [3, 9, 5, 3, 5],
    "paid": ["no", "yes", "no", "no", "yes"],
}


def table(**changes):
    return fl.from_arrays({k: v for k, v in {**TRAIN, **changes}.items() if v is not None})


@pytest.mark.parametrize(
    "place",
    [
        lambda ds, e: ds.encode(e).as_supervised("paid").batch(2),
        lambda ds, e: ds.batch(2).encode(e).as_supervised("paid"),
        lambda ds, e: ds.map(lambda row: row).encode(e).batch(2).as_supervised("paid"),
        lambda ds, e: ds.filter(lambda row: True).encode(e).as_supervised("paid").batch(2),
    ],
)
def test_contract(place):
    encoder = fl.Encoder.fit(table(), target="paid", drop="grade")
    x, y = map(np.concatenate, zip(*check_contract(lambda: place(table(), encoder)), strict=True))
    assert x[:3].tolist() == [[-1, 0, 1, 0, 0], [0, 1, 0, 0, 1], [1, 0, 0, 1, 1]]
    assert encoder.inverse(y).tolist() == TRAIN["paid"]


@pytest.mark.parametrize(
    ("scale", "peer"), [("standard", StandardScaler), ("minmax", MinMaxScaler)]
)
def test_scikit_learn_agrees_on_a_large_mean(scale, peer):
    x = np.random.default_rng(0).normal([1e9, 0, 5], [1, 3, 0], (40_000, 3))
    x[::7, 1] = np.nan
    train, test = fl.from_arrays(x, np.arange(len(x))).split(test=0.2)
    encoder = fl.Encoder.fit(train, scale=scale, fill="median")
    (raw, labels), seen = test.to_numpy(), train.to_numpy()[0]
    wanted = peer().fit(seen).transform(np.where(np.isnan(raw), np.nanmedian(seen, 0), raw))
    encoded, y = test.encode(encoder).to_numpy()
    np.testing.assert_allclose(encoded, wanted, atol=1e-5)
    assert plain(y) == plain(labels)
    with block_bytes(5000):
        assert fl.Encoder.fit(train.batch(999), scale=scale, fill="median") == encoder


def test_fitting_reads_once_and_moves_nothing():
    calls = []
    spec = table().element_spec
    train = table().shuffle(seed=0).map(lambda row: calls.append(1) or row, spec=spec)
    state = train.state_dict()
    fl.Encoder.fit(train)
    assert (len(calls), train.state_dict()) == (5, state)


def test_a_label_is_never_scaled_by_accident():
    encoder = fl.Encoder.fit(table())
    encoded = table().encode(encoder)
    assert values(encoded.to_numpy()["flag"]) == TRAIN["flag"]
    for data in (encoded, encoded.repeat(1).take(5).batch(2)):
        assert plain(data.as_supervised("grade").to_numpy()[1]) == plain(np.array(TRAIN["grade"]))
    assert values(encoded.as_supervised("paid").to_numpy()[1]) == [0, 1, 0, 0, 1]
    with pytest.raises(fl.PlanError, match="not fitted as one"):
        encoder.inverse([3], field="grade")
    with pytest.raises(fl.PlanError, match=r"fit\(train, target='grade'\)"):
        encoded.map(lambda row: row).as_supervised("grade")
    matrix = fl.from_arrays(np.arange(12.0).reshape(4, 3))
    with pytest.raises(fl.PlanError, match="as_supervised first"):
        matrix.encode(fl.Encoder.fit(matrix)).as_supervised(-1)


def test_targets_and_their_inverse():
    scaled = fl.Encoder.fit(table(), target="grade", scale_target=True)
    y = table().encode(scaled).as_supervised("grade").to_numpy()[1]
    assert (y.mean(), y.std()) == pytest.approx((0, 1), abs=1e-6)
    assert scaled.inverse(y[:, None])[:, 0] == pytest.approx(TRAIN["grade"])
    classes = fl.Encoder.fit(table(), target="grade", categorical="grade")
    assert values(table().encode(classes).to_numpy()["grade"]) == [0, 2, 1, 0, 1]
    assert classes.inverse([2, 0]).tolist() == [9, 3]
    assert classes.categories() == [3, 5, 9]
    with pytest.raises(fl.PlanError, match="argmax"):
        classes.inverse([[0.1, 0.2, 0.7]])
    with pytest.raises(fl.DataError, match="index -1"):
        classes.inverse([-1])
    with pytest.raises(fl.DataError, match=r"'grade' is 4 in row 1 .* training did not have"):
        table(grade=[3, 4, 5, 5, 5]).encode(classes).to_numpy()
    with pytest.raises(fl.DataError, match=r"'age' is nan in row 1 .* never filled"):
        fl.Encoder.fit(table(), target="age")
    assert "grade" not in table(grade=None).encode(classes).peek()


def test_unseen_categories():
    test = table(town=["Rye", "Diss", None, "Ely", "Ely"])
    hot = test.encode(fl.Encoder.fit(table())).to_numpy()["town"]
    assert hot[:3].tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 1]]
    codes = test.encode(fl.Encoder.fit(table(), categories_as="index")).to_numpy()["town"]
    assert codes.tolist() == [1, 3, 2, 0, 0]
    with pytest.raises(fl.DataError, match="'town' is 'Diss' in row 1"):
        test.encode(fl.Encoder.fit(table(), unseen="error")).to_numpy()


def test_another_file_s_order_and_types_cannot_mislead():
    encoder = fl.Encoder.fit(table(), target="paid")
    backwards = fl.from_arrays(dict(reversed(TRAIN.items())))
    one, other = (t.encode(encoder).as_supervised("paid").to_numpy() for t in (table(), backwards))
    assert plain(one) == plain(other)
    assert values(table(town=[np.nan] * 5).encode(encoder).peek()["town"]) == [0, 0, 1]
    with pytest.raises(fl.DataError, match="learnt text"):
        table(town=[1.0] * 5).encode(encoder).peek()
    for changed, message in [
        ({"town": [1] * 5}, "to be text"),
        ({"age": None}, "needs field 'age'"),
    ]:
        with pytest.raises(fl.PlanError, match=message):
            table(**changed).encode(encoder)
    with pytest.raises(fl.DataError, match="'age' is inf in row 0"):
        table(age=[np.inf] * 5).encode(encoder).peek()


def test_times_windows_and_fields_that_pass():
    days = np.array(["2024-01-01", "NaT", "2024-01-03"], "datetime64[D]")
    series = fl.from_arrays({"t": days, "blob": [b"a"] * 3, "id": [7, 8, 9]})
    encoder = fl.Encoder.fit(series, keep="id")
    finer = fl.from_arrays({"t": days.astype("datetime64[ns]")})
    assert values(finer.encode(encoder).to_numpy()) == {"t": [-1, 0, 1]}
    window = values(series.windows(2).encode(encoder).peek())
    assert window == {"t": [-1, 0], "blob": [b"a"] * 2, "id": [7, 8]}


def test_useless_columns_warn():
    with pytest.warns(fl.FeedlineWarning, match="no value for field 'age'"):
        encoder = fl.Encoder.fit(table(age=[np.nan] * 5))
    assert not table().encode(encoder).to_numpy()["age"].any()
    with pytest.warns(fl.FeedlineWarning, match=r"drop=\['name'\]"):
        fl.Encoder.fit(fl.from_arrays({"name": list(map(str, range(50)))}))


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (table().repeat(), {}, "endless"),
        (table().take(0), {}, "without rows"),
        (table().windows(2), {}, "got windows"),
        (TRAIN, {}, "needs a dataset"),
        (table(), {"max_categories": 2}, "more than 2 categories in field 'town'"),
        (table(), {"target": "piad"}, "Did you mean 'paid'"),
        (table(), {"target": "paid", "drop": "paid"}, "two things"),
        (table(), {"fill": "mode"}, "fill="),
        (table(), {"scale_target": True}, "needs a target="),
    ],
)
def test_mistakes(train, options, message):
    with pytest.raises(fl.PlanError, match=message):
        fl.Encoder.fit(train, **options)


def test_saving_and_loading(tmp_path):
    encoder = fl.Encoder.fit(table(), target="paid", categorical="grade", fill={"age": -1})
    encoder.save(tmp_path / "encoder.json")
    assert fl.Encoder.load(tmp_path / "encoder.json") == encoder != fl.Encoder.fit(table())
    assert pickle.loads(pickle.dumps(encoder)) == encoder
    assert [path.name for path in tmp_path.iterdir()] == ["encoder.json"]


def test_a_file_of_version_1_still_means_the_same():
    encoder = fl.Encoder.load(SAMPLE)
    encoded = values(table().encode(encoder).take(2).to_numpy())
    town = [[0, 1, 0], [1, 0, 0]]
    assert encoded == {"age": [-1, 0], "town": town, "flag": [0, 1], "paid": [0, 1]}
    assert encoder.to_json() == SAMPLE.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "Upgrade"),
        ("feedline-encoder", "other", "not an encoder"),
        ("]}\n", "", "not JSON"),
        ("[10.0]", "[NaN]", '"scale" of'),
        ("[10.0]", "[1, 2]", '"scale" of'),
        ('"Rye"', '"Ely"', '"values" of'),
        ('"center"', '"centre"', "'center' is absent"),
    ],
)
def test_a_damaged_file_is_refused(old, new, message):
    with pytest.raises(fl.DataError, match=message):
        fl.Encoder.from_json(SAMPLE.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "drop", "floor"),
    [
        ("titanic.csv", "survived", ["name", "ticket", "cabin"], 0.72),
        ("adult-test.csv", "column_14", None, 0.83),
    ],
)
def test_from_a_real_table_to_a_model(real_data, name, target, drop, floor):
    train, test = fl.read_csv(real_data / "tables" / name).split(test=0.2)
    encoder = fl.Encoder.fit(train, target=target, drop=drop)
    seen, unseen = (p.encode(encoder).as_supervised(target).to_numpy() for p in (train, test))
    assert LogisticRegression(max_iter=300).fit(*seen).score(*unseen) > floor


JOINED, PARTED = "Z\u00fcrich", "Zu\u0308rich"


@pytest.mark.parametrize("seen", [[JOINED], [PARTED], [PARTED, JOINED]])
def test_both_forms_of_an_accent_are_one_category(seen):
    train = fl.from_arrays({"town": [*seen, "Zurich"], "y": [*seen, "Bern"]})
    encoder = fl.Encoder.fit(train, target="y", unseen="error")
    assert encoder.categories() == ["Bern", seen[-1]]
    new = fl.from_arrays({"town": [JOINED, PARTED, "Zurich"], "y": [PARTED, JOINED, "Bern"]})
    x, y = new.encode(encoder).as_supervised("y").to_numpy()
    assert x.tolist() == [[0, 1], [0, 1], [1, 0]]
    assert y.tolist() == [1, 1, 0]


def test_a_stored_encoder_with_both_forms_of_an_accent_keeps_their_indices():
    fitted = fl.Encoder.fit(fl.from_arrays({"t": ["A", "B"]}), categories_as="index").to_json()
    stored = fitted.replace('"A"', f'"{PARTED}"').replace('"B"', f'"{JOINED}"')
    rows = fl.from_arrays({"t": [JOINED, PARTED]}).encode(fl.Encoder.from_json(stored))
    assert rows.to_numpy()["t"].tolist() == [1, 0]


@pytest.mark.parametrize("then", [lambda rows: rows, lambda rows: rows.shuffle(seed=0).batch(2)])
def test_a_matrix_with_its_columns_in_another_order_is_refused(then):
    columns = {"a": [1.0, 3.0], "b": [10.0, 50.0], "y": [0, 1]}
    train = then(fl.from_arrays(columns).as_supervised("y"))
    encoder = fl.Encoder.from_json(fl.Encoder.fit(train).to_json())
    swapped = fl.from_arrays(dict(reversed(columns.items())))
    with pytest.raises(fl.PlanError, match="'b' stands where the encoder was fitted on 'a'"):
        then(swapped.as_supervised("y")).encode(encoder)
    renamed = fl.from_arrays({"b": [1], "a": [2], "d": [3], "y": [0]}).as_supervised("y")
    wider = fl.from_arrays({"a": [1], "b": [2], "c": [3], "y": [0]}).as_supervised("y")
    with pytest.raises(fl.PlanError, match="another order"):
        renamed.encode(fl.Encoder.fit(wider.concatenate(wider)))
    for rows in (
        swapped.as_supervised("y", features=["a", "b"]),
        swapped.as_supervised("y").map(lambda x, y: (x[::-1], y)),
        fl.from_arrays([[1.0, 10.0], [3.0, 50.0]], [0, 1]),
    ):
        assert rows.encode(encoder).to_numpy()[0].tolist() == [[-1, -1], [1, 1]]


def test_windows_that_reorder_a_matrix_are_not_scaled_by_position():
    series = fl.from_arrays(np.array([[1.0, 10.0], [3.0, 50.0]]))
    encoder = fl.Encoder.fit(series)
    with pytest.raises(fl.PlanError, match="another order"):
        series.windows(2, features=[1, 0]).encode(encoder)
    assert series.windows(2, features=[0, 1]).encode(encoder)[0].tolist() == [[-1, -1], [1, 1]]
    with pytest.raises(fl.PlanError, match="fitted on single arrays"):
        encoder.inverse([0.0], field=0)


@pytest.mark.parametrize(("fitted", "given"), [("f4", "f8"), ("f8", "f4")])
def test_a_fraction_is_one_category_in_either_precision(fitted, given):
    train = fl.from_arrays({"dose": np.array([0.1, 0.2, 0.5], fitted)})
    encoder = fl.Encoder.fit(train, categorical="dose", categories_as="index")
    new = fl.from_arrays({"dose": np.array([0.2, 0.1, 0.5, 0.10001], given)})
    assert new.encode(encoder).to_numpy()["dose"].tolist() == [1, 0, 2, 3]


def test_dates_that_were_saved_as_row_labels_are_named():
    days = np.datetime64("2024-01-01") + np.arange(3)
    rows = fl.from_arrays({"column_0": days, "v": [1.0, 2.0, 3.0]})
    with pytest.raises(fl.PlanError, match="'column_0' is left out as row labels, unless select"):
        fl.Encoder.fit(rows, dates="parts")
    names = fl.Encoder.fit(rows.select("column_0", "v"), dates="parts").feature_names
    assert "column_0_day_sin" in names
