import numpy as np
import pandas as pd
import pytest

import feedline as fl
from tests.contract.checks import check_contract


def saved(tmp_path, cells, spec, **options):
    frame = pd.DataFrame({"id": range(len(cells)), "v": pd.Series(cells, dtype=object)})
    frame.to_csv(tmp_path / "t.csv", index=False)
    return fl.read_csv(tmp_path / "t.csv", types={"v": spec}, **options)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("cells", "spec"),
    [
        ([[0.5, 1e-8], (1, 2), np.array([1.0, -2.5]), list(np.ones(2))], fl.Spec((2,), "float32")),
        ([[np.nan, None], [np.inf, 1]], fl.Spec((2,), "float64")),
        ([np.arange(60) / 4] * 2, fl.Spec((60,), "float32")),
        ([np.eye(2), [[1, 2], [3, 2**60 + 1]]], fl.Spec((2, 2), "int64")),
        ([[1, 2], [], [3]], fl.Spec((None,), "int32")),
        ([[[1, 2]], []], fl.Spec((None, 2), "float32")),
        ([[True, False], np.array([False, True])], fl.Spec((2,), "bool")),
        ([["a, b", "it's]"], np.array(["x", "y z"]), ['"\\', None]], fl.Spec((None,), str)),
    ],
)
def test_lists_as_pandas_writes_them(tmp_path, cells, spec, streaming):
    rows = saved(tmp_path, cells, spec, streaming=streaming)
    assert rows.element_spec["v"] == spec
    for found, cell in zip(rows.batch(9).peek()["v"], cells, strict=True):
        assert found.dtype == spec.dtype
        np.testing.assert_array_equal(found.ravel(), np.array(cell, spec.dtype).ravel())


def test_empty_cells_and_a_second_file(tmp_path):
    rows = saved(tmp_path, [[1, 2], None], fl.Spec((2,), "float32"))
    assert np.isnan(rows[1]["v"]).tolist() == [True, True]
    rows = saved(tmp_path, [[1, 2], None, [3]], fl.Spec((None,), "int64"))
    assert rows.to_numpy()["v"].to_list() == [[1, 2], [], [3]]
    assert list(rows.select("id").peek()) == ["id"]
    check_contract(lambda: fl.read_csv(tmp_path / "t.csv", schema=rows.element_spec).batch(2))


@pytest.mark.parametrize(
    ("cell", "dtype", "message"),
    [
        ([1, 2, 3], "float32", r"no list of float32\[2\]"),
        ([1, 1.5], "int64", "no list"),
        ([1, 300], "uint8", "no list"),
        ([1, 1e300], "float32", "no list"),
        ([1, 2], "bool", "no list"),
        (None, "int64", "no list"),
        ("[1, 2", "float32", "no list"),
        ("[1, 2]]", "int64", "no list"),
        ("[1,,2]", "float32", "no list"),
        ("1 2", "float32", "no list"),
        (np.arange(2000), "float32", "NumPy left values out"),
    ],
)
def test_a_cell_that_does_not_fit_is_named(tmp_path, cell, dtype, message):
    rows = saved(tmp_path, [[0, 1], cell], fl.Spec((2,), dtype))
    with pytest.raises(fl.DataError, match=rf"(?s)field 'v' is .* of .*t.csv.*{message}"):
        list(rows)


@pytest.mark.parametrize(
    "above", ["", "# Exported today\n", "Vectors\n\n", 'Vectors\n""\n', "```csv\n"]
)
@pytest.mark.parametrize("row", ["[0.5 1. ]", "[ 0.5  1. ]", "[0.5, 1.0]", '"[0.5, 1.0]"'])
def test_a_table_of_nothing_but_lists(tmp_path, above, row):
    (path := tmp_path / "t.csv").write_text(f"{above}v\n" + f"{row}\n" * 8)
    rows = fl.read_csv(path, types={"v": fl.Spec((2,), "float32")})
    assert rows.to_numpy()["v"].tolist() == [[0.5, 1]] * 8


def test_decimal_commas_do_not_part_items(tmp_path):
    with pytest.raises(fl.DataError, match="no list"):
        list(saved(tmp_path, ["[0,5 1,5]"], fl.Spec((None,), "float32")))
