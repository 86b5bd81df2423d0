import numpy as np
import pytest

import feedline as fl
from tests.formats.text_tables.reading import columns, matrix, types


def table_of(cells, before=0, width=1, sep=","):
    """Column "x", repeated `width` times, after `before` rows of 7."""
    names = ["n", "x", *(f"x{i}" for i in range(1, width))]
    rows = [[str(n), *[cell] * width] for n, cell in enumerate(["7"] * before + cells)]
    return "".join(sep.join(row) + "\n" for row in [names, *rows])


@pytest.mark.parametrize("width", [1, 10])
@pytest.mark.parametrize("before", [1, 400])
@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["-3", "+4", "0"], "int64", [-3, 4, 0]),
        (["2.5"], "float64", [2.5]),
        (["12.0"], "float64", [12.0]),
        (["1e3", "-inf"], "float64", [1000.0, -np.inf]),
        (["?", "NA", "", "null", "n/a", "#N/A", "nan"], "float64", [None] * 7),
        (["08123"], "str", ["08123"]),
        (["", "08123"], "str", [None, "08123"]),
        (["9007199254740993"], "int64", [2**53 + 1]),
        (["9007199254740993", ""], "str", ["9007199254740993", None]),
        (["9223372036854775808"], "str", ["9223372036854775808"]),
        (['"1,234,567"', '"1,000"'], "int64", [1234567, 1000]),
        (['"1,5"'], "float64", [1.5]),
        (["\u22125"], "int64", [-5]),
        (["null", "?", "a", "b", "c", "d", "e"], "str", ["null", "?", "a", "b", "c", "d", "e"]),
    ],
)
def test_the_last_lines_count(saved, small_pieces, cells, kind, values, before, width):
    path = saved(table_of(cells, before, width))
    table = fl.read_csv(path)
    assert str(table.element_spec["x"]) == kind
    got = [v if v == v else None for v in table.to_numpy()["x"].tolist()]
    assert got == ["7" if kind == "str" else 7] * before + values


@pytest.mark.parametrize("odd", ["abc", "12 kg", "#DIV/0!", "(5)", "0x1F", "1.2.3"])
@pytest.mark.parametrize("width", [1, 10])
def test_a_nearly_numeric_column_is_ambiguous(saved, any_size, odd, width):
    path = saved(table_of([odd, *["8"] * 100], 300, width))
    with pytest.raises(fl.DataError) as caught:
        fl.read_csv(path)
    for fact in (f"Line 302 of {path}", repr(odd), "('x')", "types={'x': str}", "missing=["):
        assert fact in str(caught.value)
    assert columns(path, missing=[odd])["x"][299:302] == [7, None, 8]
    if width == 1:
        assert columns(path, types={"x": str})["x"][299:302] == ["7", odd, "8"]


def test_words_at_the_top_of_a_long_numeric_column_are_still_few(saved, small_pieces):
    with pytest.raises(fl.DataError, match="Line 6 .* 'a'"):
        fl.read_csv(saved(table_of(["a", "b", "c", "d", *["8"] * 900], 4)))


def test_a_column_that_starts_empty(saved, small_pieces):
    path = saved(table_of([""] * 300 + ["word"]))
    assert columns(path)["x"] == [None] * 300 + ["word"]


def test_a_late_decimal_comma_explains_the_points_before_it(saved, small_pieces):
    for sep in ";\t":
        path = saved(table_of(["1.234"] * 300 + ["1,5"], sep=sep))
        assert columns(path)["x"][-2:] == [1234, 1.5]


def test_a_late_point_between_semicolons_is_ambiguous(saved, small_pieces):
    with pytest.raises(fl.DataError, match="decimals or thousands"):
        fl.read_csv(saved(table_of(["", "1.234"], 300, sep=";")))


def test_both_decimal_marks_in_one_column(saved):
    with pytest.raises(fl.DataError, match="Line 4 .* '3,5'"):
        fl.read_csv(saved(table_of(["1.5", "2.5", "3,5"], sep=";")))


def test_truth_values(saved):
    assert columns(saved(table_of(["true", "FALSE", "True"])))["x"] == [True, False, True]
    assert columns(saved(table_of(["true", ""])))["x"] == ["true", None]


def test_missing_applies_to_text_and_to_equal_numbers(saved, any_size):
    path = saved("a;b;c\n" + "-200;-200,0;?\n1;2,5;x\n" * 100)
    table = columns(path, missing=[-200, "?"])
    assert table == {"a": [None, 1] * 100, "b": [None, 2.5] * 100, "c": [None, "x"] * 100}


def test_a_schema_gives_types(saved):
    path = saved("a,b,c,d,e,f\n1,08,12.0,2024-01-31,yes,x\n2,09,1e2,,no,\n")
    schema = {"a": str, "b": "uint8", "c": "int32", "d": "datetime64[D]", "e": bool, "f": bytes}
    assert types(path, schema=schema) == ["str", "uint8", "int32", "datetime64[D]", "bool", "bytes"]
    for streaming in (False, True):
        table = columns(path, schema=schema, streaming=streaming)
        assert [column[1] for column in table.values()] == ["2", 9, 100, None, False, None]
        assert (str(table["d"][0]), table["f"][0]) == ("2024-01-31", b"x")


@pytest.mark.parametrize(
    ("cell", "kind"),
    [("1.5", "int64"), ("", "int64"), ("300", "uint8"), ("1e39", "float32"), ("x", "float64")],
)
def test_a_cell_that_contradicts_the_schema(saved, any_size, cell, kind):
    with pytest.raises(fl.DataError, match=rf"Line 202 .*\('x'\), which is not the {kind}"):
        fl.read_csv(saved(table_of([cell, *["1"] * 200], 200)), types={"x": kind})


def test_a_bad_date_is_named(saved):
    path = saved(table_of(["2024-01-01", "2024-01-02", "soon", "2024-01-04"]))
    with pytest.raises(fl.DataError, match="Line 4 .* 'soon'"):
        fl.read_csv(path, types={"x": "datetime64[s]"})


def test_another_files_spec_makes_two_files_agree(saved):
    train = fl.read_csv(saved("zip,age\n08123,1.5\n75001,\n"))
    other = saved("age,zip\n3,75001\n")
    assert fl.read_csv(other).element_spec != train.element_spec
    validation = fl.read_csv(other, schema=train.element_spec)
    assert list(validation.element_spec.items()) == list(train.element_spec.items())
    assert validation.peek() == {"zip": "75001", "age": 3.0}
    for streaming in (False, True):
        new = fl.read_csv(saved("zip\n80331\n"), schema=train.element_spec, streaming=streaming)
        assert list(new) == [{"zip": "80331"}]
        assert "not in the data: age" in new.explain()
    with pytest.raises(fl.PlanError, match="no field 'zip'. The fields are 'age', 'zipp'"):
        fl.read_csv(saved("age,zipp\n3,4\n"), schema=train.element_spec)


def test_files_are_matched_by_name_and_share_their_types(saved, any_size):
    paths = [saved("a,b\n1,2\n"), saved(""), saved("b;a\n3,5;x\n"), saved("4,5\n")]
    assert columns(paths) == {"a": ["1", "x", "4"], "b": [2, 3.5, 5]}
    assert matrix([paths[0], saved("b,a\n4,3\n"), saved("5 6\n")]) == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,c\n1,2\n", "a column 'c', which"), ("a\n1\n", "no column 'b'"), ("1,2,3\n", "3 columns")],
)
def test_files_with_other_columns_are_refused(saved, text, message):
    with pytest.raises(fl.DataError, match=message):
        fl.read_csv([saved("a,b\n1,2\n"), saved(text)])


@pytest.mark.parametrize("streaming", [False, True])
def test_columns_picks_and_orders_and_spares_the_others(saved, streaming):
    path = saved(table_of(["oops", "8"], 50).replace("\n", ",z\n"))
    table = columns(path, columns=["z", "n"], streaming=streaming)
    assert list(table.items()) == [("z", ["z"] * 52), ("n", list(range(52)))]


@pytest.mark.parametrize(("cell", "value"), [("", None), ("2.5", 2.5)])
def test_new_rows_that_training_s_integers_cannot_hold(saved, cell, value):
    schema = fl.read_csv(saved("id,n\n1,2\n3,4\n")).element_spec
    path = saved(f"id,n\n5,6\n7,{cell}\n")
    with pytest.raises(fl.DataError, match="""Pass types={'n': "float64"}"""):
        fl.read_csv(path, schema=schema)
    assert columns(path, schema=schema, types={"n": "float64"}) == {"id": [5, 7], "n": [6, value]}
