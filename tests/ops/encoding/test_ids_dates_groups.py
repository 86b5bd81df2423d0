"""`ids=`, `dates="parts"`, `groups=`, `min_count=` and `feature_names`, and how they are stored."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import feedline as fl
from tests.contract.checks import check_contract

SAMPLE = Path(__file__).with_name("encoder_v2.json")
SHOPS = {
    "id": [2**60 + n for n in range(6)],
    "day": ["30/12/2023", "30/12/2023", "31/12/2023", "31/12/2023", "01/01/2024", "01/01/2024"],
    "shop": ["Ely", "Rye"] * 3,
    "sky": ["sun", "sun", "fog", "sun", "hail", "sun"],
    "price": [1.0, 100.0, np.nan, 200.0, 3.0, 300.0],
    "sales": [10.0, 1000.0, 20.0, 2000.0, 30.0, 3000.0],
}
NEW = {"ids": "id", "dates": "parts", "groups": "shop", "min_count": 2}


def fitted(**options):
    table = fl.from_arrays(SHOPS)
    return table, fl.Encoder.fit(table, target="sales", scale_target=True, **NEW | options)


def test_ids_pass_through_and_never_reach_x():
    table = fl.from_arrays({"id": [2**60 + 1, 5], "code": ["a", "b"], "x": [1, 3], "y": [0, 1]})
    encoder = fl.Encoder.fit(table, target="y", ids=["id", "code"])
    encoded = table.encode(encoder)
    assert encoded.to_numpy()["id"].tolist() == [2**60 + 1, 5]
    for rows in (encoded, encoded.select("id", "x", "y"), encoded.map(dict), encoded.batch(2)):
        assert rows.as_supervised("y").to_numpy()[0].tolist() == [[-1], [1]]
    for rows in (table, table.select("x")):
        assert rows.encode(encoder).as_supervised(None).to_numpy().tolist() == [[-1], [1]]
    with pytest.raises(fl.PlanError, match="has it as an id"):
        encoded.as_supervised("y", features=["x", "id"])
    for other in ("drop", "keep", "categorical", "target"):
        with pytest.raises(fl.PlanError, match="two things"):
            fl.Encoder.fit(table, ids="id", **{other: "id"})


def test_feature_names_are_the_columns_of_x():
    rows = {"v": np.eye(3)[:, :2], "k": np.ones((3, 2)), "town": ["Ely", None, "Rye"], "y": [1] * 3}
    encoder = fl.Encoder.fit(table := fl.from_arrays(rows), target="y", keep="k")
    names = ["v[0]", "v[1]", "k[0]", "k[1]", "town=Ely", "town=Rye", "town=(missing)"]
    assert fl.Encoder.from_json(encoder.to_json()).feature_names == names
    x, _ = table.encode(encoder).as_supervised("y").to_numpy()
    assert x.shape == (3, 7)
    assert x[:, names.index("town=Rye")].tolist() == [0, 0, 1]
    assert json.loads(encoder.to_json())["version"] == 1


@pytest.mark.parametrize("spelling", [None, "%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
def test_calendar_features_agree_with_pandas(spelling):
    times = pd.date_range("1968-11-01", periods=400, freq="1999min")
    column = times.to_numpy() if spelling is None else times.strftime(spelling).to_numpy(object)
    table = fl.from_arrays({"at": column})
    encoder = fl.Encoder.fit(table, dates="parts")
    x = dict(zip(encoder.feature_names, table.encode(encoder).to_numpy()["at"].T, strict=True))
    year = times.year.to_numpy()
    assert_allclose(x.pop("at_year"), (year - year.mean()) / max(year.std(), 1), atol=1e-6)
    for part, period, first in [
        ("month", 12, 1),
        ("day", 31, 1),
        ("weekday", 7, 0),
        ("hour", 24, 0),
        ("minute", 60, 0),
    ]:
        angle = (
            2 * np.pi * (getattr(times, part.replace("weekday", "day_of_week")) - first) / period
        )
        assert_allclose(x.pop(f"at_{part}_sin"), np.sin(angle), atol=1e-6)
        assert_allclose(x.pop(f"at_{part}_cos"), np.cos(angle), atol=1e-6)
    assert not x
    # The first row, 01/11 or 11/01, would be ambiguous on its own.
    alone = table.take(1).encode(encoder).to_numpy()["at"]
    assert_array_equal(alone, table.encode(encoder).to_numpy()["at"][:1])


def test_dates_that_are_missing_unclear_or_absent():
    def fit(*texts):
        return fl.Encoder.fit(fl.from_arrays({"at": np.array(texts, object)}), dates="parts")

    encoder = fit(None, "2024-01-01", "2024-01-08")
    assert encoder.feature_names == ["at_day_sin", "at_day_cos"]
    for nothing in ([np.nan], np.array(["NaT"], "datetime64[s]")):
        assert fl.from_arrays({"at": nothing}).encode(encoder).peek()["at"].tolist() == [0, 0]
    with pytest.raises(fl.DataError, match=r"'soon' in row 1"):
        fl.from_arrays({"at": ["2024-01-01", "soon"]}).encode(encoder).to_numpy()
    with pytest.raises(fl.PlanError, match="day or the month first"):
        fit("01/02/2024", "01/03/2024")
    with pytest.raises(fl.PlanError, match="no feature of dates"):
        fit("1.2.10", "1.3.11")


@pytest.mark.parametrize("fill", ["mean", "median"])
def test_scaling_within_groups_agrees_with_pandas(fill):
    random = np.random.default_rng(0)
    shop = np.sort(random.integers(0, 300, 40_000)) // random.integers(1, 3, 40_000)
    frame = pd.DataFrame(
        {"shop": shop, "size": shop * 2.0, "y": random.normal(1e6 * shop, 1 + shop)}
    )
    frame["x"] = np.where(random.random(len(shop)) < 0.1, np.nan, random.exponential(1 + shop))
    table = fl.from_table(frame)
    encoder = fl.Encoder.fit(table, target="y", scale_target=True, groups="shop", fill=fill)
    found = table.encode(encoder).to_numpy()
    for name in "xy":
        by = frame.groupby("shop")[name]
        centred = frame[name].fillna(by.transform(fill)) - by.transform("mean")
        assert_allclose(found[name], centred / by.transform("std", ddof=0), atol=1e-4)
    assert_allclose(found["size"], (shop - shop.mean()) / shop.std(), atol=1e-5)
    assert_allclose(encoder.inverse(found["y"], groups=found["shop"]), frame["y"], atol=1e-3)
    assert encoder.feature_names == ["size", "x"]


@pytest.mark.parametrize("role", [{}, {"drop": "shop"}, {"categorical": "shop"}])
def test_groups_are_read_whatever_becomes_of_their_field(role):
    table, encoder = fitted(**role)
    check_contract(lambda: table.batch(4).encode(encoder).as_supervised("sales"))
    price = table.encode(encoder).select("price").to_numpy()["price"]
    assert_allclose(price, [-1, -(1.5**0.5), 0, 0, 1, 1.5**0.5], rtol=1e-6)
    assert ("shop=Ely" in encoder.feature_names) == ("categorical" in role)
    with pytest.raises(fl.PlanError, match=r"needs .*shop"):
        table.select("day", "sky", "price").encode(encoder)


def test_the_inverse_needs_each_row_s_group():
    _, encoder = fitted()
    zeros = np.zeros((2, 2))
    for groups in (["Ely", "Rye"], [["Ely"] * 5, ["Rye"] * 5]):
        assert encoder.inverse(zeros, groups=groups).tolist() == [[20, 20], [2000, 2000]]
    assert encoder.inverse(zeros, groups="Rye").tolist() == [[2000, 2000]] * 2
    for groups, message in [(None, "needs groups="), (["Ely"], "each row"), ([0, 1], "be text")]:
        with pytest.raises(fl.PlanError, match=message):
            encoder.inverse(zeros, groups=groups)


def test_a_new_group_is_an_error_until_it_is_allowed():
    new = fl.from_arrays(SHOPS | {"shop": ["Hove"] * 6})
    with pytest.raises(fl.DataError, match=r'(?s)Hove.* row 0.*unseen_groups="unknown"'):
        new.encode(fitted()[1]).to_numpy()
    _, encoder = fitted(unseen_groups="unknown")
    sales = new.encode(encoder).to_numpy()["sales"]
    assert_allclose([sales.mean(), sales.std()], [0, 1], atol=1e-6)
    assert_allclose(encoder.inverse(sales, groups="Hove"), SHOPS["sales"], rtol=1e-4)


def test_rare_categories_merge():
    words = ["a", "b"] * 3 + [f"rare {n}" for n in range(2000)]
    table, new = fl.from_arrays({"w": words}), fl.from_arrays({"w": ["b", "rare 7", "new"]})
    encoder = fl.Encoder.fit(table, min_count=3)
    assert encoder.feature_names == ["w=a", "w=b", "w=(other)"]
    assert new.encode(encoder).to_numpy()["w"].tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
    strict = fl.Encoder.fit(table, min_count=3, categories_as="index", unseen="error")
    assert new.take(2).encode(strict).to_numpy()["w"].tolist() == [1, 2]
    with pytest.raises(fl.DataError, match="'new'"):
        new.encode(strict).to_numpy()
    with pytest.raises(fl.PlanError, match="more than 1 categories"):
        fl.Encoder.fit(table, min_count=3, max_categories=1)


@pytest.mark.parametrize("target", ["y", None])
def test_rare_classes_of_a_target_stay_apart(target):
    table = fl.from_arrays({"x": [1, 2, 3, 4], "y": ["b", "b", "a", "c"]})
    encoder = fl.Encoder.fit(table, target=target, min_count=2)
    assert table.encode(encoder).as_supervised("y").to_numpy()[1].tolist() == [1, 1, 0, 2]


def test_the_sample_of_version_2_opens_and_is_written_as_it_was():
    table, encoder = fitted()
    assert fl.Encoder.load(SAMPLE) == encoder
    assert encoder.to_json() == SAMPLE.read_text("utf-8")
    x, _ = table.encode(fl.Encoder.load(SAMPLE)).as_supervised("sales").to_numpy()
    assert_allclose(x[4], [2 / 3, 0, 1, 0, 1, 0, 1, 0, 1, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"groups"', '"g"'),
        ('"Ely", ', ""),
        ('"month"', '"era"'),
        ('"fog"', '"sun"'),
        ("day first", "?"),
    ],
)
def test_a_damaged_file_of_version_2_is_refused(old, new):
    with pytest.raises(fl.DataError, match="damaged"):
        fl.Encoder.from_json(SAMPLE.read_text("utf-8").replace(old, new))
