"""`encoding-mismatch`."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import X, Y, assert_clean, only

CODE = "encoding-mismatch"
TABLE = {
    "fare": X[:, 0] * 10 + 50,
    "depth": X[:, 1],
    "flag": (X[:, 2] > 0).astype(int),
    "sex": np.where(X[:, 3] > 0, "female", "male").tolist(),
    "y": Y,
}
TRAIN, HELD = fl.from_arrays(TABLE).split(validation=0.2)
ENCODER = fl.Encoder.fit(TRAIN, target="y")


def ready(ds, encoder=None, features=("fare", "depth")):
    ds = ds if encoder is None else ds.encode(encoder)
    return ds.as_supervised("y", features=features).batch(32)


def stored(ds, **changes):
    return fl.from_arrays({**ds.to_numpy(), **changes})


def test_a_part_that_is_not_encoded():
    assert "'fare' is scaled in train alone" in only(
        CODE, "error", ready(TRAIN, ENCODER), ready(HELD)
    )
    assert "in validation alone" in only(CODE, "error", ready(TRAIN), ready(HELD, ENCODER))
    assert "Column 0" in only(CODE, "warning", ready(TRAIN, ENCODER), ready(stored(HELD)))


def test_a_part_that_is_encoded_by_other_means():
    train, encoded = ready(TRAIN, ENCODER), HELD.encode(ENCODER)
    assert_clean(train, ready(stored(encoded)))
    assert_clean(train, ready(encoded.materialize()))
    assert_clean(train, ready(encoded).to_numpy())
    assert_clean(train, ready(HELD.map(lambda row: {**row, "fare": (row["fare"] - 50) / 10})))


def test_only_the_fields_in_use_count():
    assert_clean(ready(TRAIN, ENCODER, ["flag"]), ready(HELD, None, ["flag"]))
    other = fl.Encoder.fit(HELD, target="y")
    assert_clean(ready(TRAIN, ENCODER, ["sex"]), ready(HELD, other, ["sex"]))


def test_an_encoder_for_each_part():
    train, other = ready(TRAIN, ENCODER, None), fl.Encoder.fit(HELD, target="y")
    assert "different encoders, so field 'fare'" in only(
        CODE, "error", train, ready(HELD, other, None)
    )
    only(CODE, "warning", train, ready(stored(HELD), other, None))
    for same in (fl.Encoder.from_json(ENCODER.to_json()), fl.Encoder.fit(TRAIN, unseen="error")):
        found = assert_clean(train, ready(HELD, same, None))
        assert f"{CODE}: which rows the encoder was fitted on." in found.not_checked


@pytest.mark.parametrize(("word", "count"), [("Female", 1), ("F", 120)])
def test_a_column_of_unseen_categories(word, count):
    new = stored(HELD.take(count), sex=[word] * count).batch(7).encode(ENCODER)
    text = only(CODE, "warning", new.as_supervised(None))
    assert f"none of the {count} values of field 'sex' that were read, such as '{word}'" in text
    assert_clean(new.as_supervised(None, features=["fare"]))


def test_some_unseen_categories_are_usual():
    assert_clean(ready(stored(HELD, sex=["other"] * 119 + ["male"]), ENCODER, None))
    assert_clean(ready(stored(HELD.take(2), sex=["other"] * 2), ENCODER, None))


@pytest.mark.parametrize("field", ["price", "day"])
@pytest.mark.parametrize("form", ["future", "named inputs"])
def test_encoders_that_differ_only_in_a_later_input(field, form):
    days = np.arange("2020-01-01", "2023-01-01", dtype="datetime64[D]")
    count = np.arange(len(days))
    table = fl.from_arrays({"on": count % 2, "y": count % 3 / 2, "price": count, "day": days})

    def prepared(part):
        encoded = part.encode(fl.Encoder.fit(part, target="y", dates="parts"))
        if form == "future":
            return encoded.windows(3, horizon=1, features=["on"], target="y", future=[field])
        return encoded.as_supervised("y", features={"wide": ["on"], "deep": [field]})

    parts = [prepared(part).batch(32) for part in table.split(validation=0.5, shuffle=False)]
    report = fl.check(*parts, raise_errors=False)
    assert any(f.code == CODE and f"'{field}' means" in f.message for f in report.findings)
