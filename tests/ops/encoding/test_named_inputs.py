"""`as_supervised` with a dict of features, and with weights."""

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from tests.contract.checks import check_contract

ROWS = {"a": [1, 3], "b": [5, 7], "w": [0.5, 4.0], "y": [0, 1], "tokens": [[1], [2, 3]]}
INPUTS = {"wide": ["b"], "deep": ["a", "b"], "words": "tokens"}


def test_named_inputs_and_weights():
    table = fl.from_table(pa.table(ROWS))
    rows = table.as_supervised("y", features=INPUTS, weight="w")
    check_contract(lambda: table.batch(1).as_supervised("y", features=INPUTS, weight="w"))
    x, y, weight = rows.batch(2).peek()
    assert list(x) == ["wide", "deep", "words"]
    assert (x["wide"].tolist(), x["deep"].tolist()) == ([[5], [7]], [[1, 5], [3, 7]])
    assert [row.tolist() for row in x["words"]] == ROWS["tokens"]
    assert (y.tolist(), weight.tolist()) == ([0, 1], [0.5, 4])
    assert table.as_supervised(None, features=INPUTS).peek()["deep"].tolist() == [1, 5]


@pytest.mark.parametrize("options", [{}, {"ids": "w"}, {"keep": "w"}])
def test_a_weight_is_neither_scaled_nor_a_feature(options):
    table = fl.from_table(pa.table(ROWS)).select("a", "w", "y")
    encoded = table.encode(fl.Encoder.fit(table, target="y", **options))
    x, _, weight = encoded.as_supervised("y", weight="w").to_numpy()
    assert (x.tolist(), weight.tolist()) == ([[-1], [1]], [0.5, 4])
    assert encoded.as_supervised(None, weight="w").to_numpy().tolist() == x.tolist()


def test_a_column_as_the_weight():
    x, y, weight = fl.from_arrays(np.arange(4.0)[None]).as_supervised(-1, weight=0).peek()
    assert (x.tolist(), y, weight) == ([1, 2], 3, 0)


@pytest.mark.slow
def test_keras_gets_each_input_by_name_and_weighs_the_loss():
    import keras

    inputs = {name: keras.Input((width,), name=name) for name, width in (("wide", 1), ("deep", 2))}
    model = keras.Model(inputs, inputs["wide"] + inputs["deep"][:, :1])
    model.compile("sgd", "mae", jit_compile=False)
    features = {"deep": ["a", "b"], "wide": ["b"]}
    rows = fl.from_table(pa.table(ROWS)).as_supervised("y", features=features, weight="w")
    loss = model.evaluate(rows.batch(2).to_keras(), verbose=0)
    assert loss == pytest.approx((0.5 * 6 + 4 * 9) / 2)


def test_mistakes_are_named():
    table = fl.from_table(pa.table(ROWS | {"t": ["p", "q"], "gap": [1, np.nan]}))
    for options, message in [
        ({"features": {"wide": ["a"], "deep": ["y"]}}, "handed the answer"),
        ({"features": {"wide": []}}, r"features\['wide'\]"),
        ({"features": {}}, "needs features"),
        ({"features": ["a"], "weight": "t"}, "weight of numbers"),
        ({"features": ["a"], "weight": [1, 2]}, "one field"),
    ]:
        with pytest.raises(fl.PlanError, match=message):
            table.as_supervised("y", **options)
    with pytest.raises(fl.DataError, match="nan in row 1"):
        table.as_supervised("y", features=["a"], weight="gap").to_numpy()
    encoded = table.encode(fl.Encoder.fit(table, target="y"))
    with pytest.raises(fl.PlanError, match="unscaled as the weight"):
        encoded.as_supervised("y", features=["a", "w"], weight="w")
    with pytest.raises(fl.PlanError, match="ids='w'"):
        encoded.map(dict).as_supervised("y", features=["a"], weight="w")
