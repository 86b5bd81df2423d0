"""Tables as MovieLens, Hive, pandas and annotation tools write them."""

import pandas as pd
import pytest

import feedline as fl
from tests.contract.checks import check_contract
from tests.formats.text_tables.reading import columns, matrix

RATINGS = [[n // 3, 1193 + n, n % 5, 9783 + n] for n in range(200)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("delimiter", ["::", "\x01"])
def test_rare_delimiters_are_recognised(saved, any_size, delimiter, streaming):
    path = saved("".join(delimiter.join(map(str, row)) + "\n" for row in RATINGS))
    assert matrix(path, streaming=streaming) == RATINGS
    assert columns(path, streaming=streaming)["column_1"] == [row[1] for row in RATINGS]


def test_a_stream_with_a_long_delimiter_resumes(saved, small_pieces):
    path = saved("".join("::".join(map(str, row)) + "\n" for row in RATINGS))
    check_contract(lambda: fl.read_matrix(path, streaming=True).batch(40))


def test_titles_between_double_colons(saved):
    titles = ["Heat (1995)", "Star Wars: IV, The (1977)", "Up (2009)"] * 5 + ['"Live" Cats (1998)']
    path = saved("".join(f"{n}::{title}::Action|Drama\n" for n, title in enumerate(titles)))
    assert list(columns(path).values()) == [list(range(16)), titles, ["Action|Drama"] * 16]


def test_a_long_delimiter_with_quotes_and_empty_cells(saved):
    path = saved('a|~|b|~|c\n1|~|"x|~|y"|~|2\n3|~||~|4\n5 |~| p|"q|~|6\n')
    expected = {"a": [1, 3, 5], "b": ["x|~|y", None, 'p|"q'], "c": [2, 4, 6]}
    assert columns(path, delimiter="|~|") == expected


@pytest.mark.parametrize("cell", ["fe80::{}", "std::chrono::v{}"])
def test_double_colons_within_cells(saved, cell):
    cells = [cell.format(n) for n in range(20)]
    assert columns(saved("\n".join(["name", *cells]))) == {"name": cells}
    both = saved("".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))
    assert columns(both)["column_1"] == cells


def test_row_numbers_do_not_become_a_feature(saved):
    path = saved(pd.DataFrame({"x": [0.5, 1.5, 2.5], "y": [0, 0, 1]}).to_csv())
    table = fl.read_csv(path)
    encoded = table.encode(fl.Encoder.fit(table, target="y"))
    for rows in (table, encoded, fl.from_table(pd.read_csv(path))):
        assert rows.as_supervised("y").peek()[0].shape == (1,)
    assert table.as_supervised("y", features=["column_0", "x"]).peek()[0].shape == (2,)
    assert fl.read_csv(saved("1,2\n3,4\n")).as_supervised("column_1").peek()[0].shape == (1,)
    assert "row numbers of pandas" in fl.read_matrix(path).explain()


def test_numbered_file_names_are_no_header(saved):
    path = saved("".join(f"img_{n}.jpg,mask_{n}.png\n" for n in (9, 10, 11)))
    assert columns(path)["column_0"] == ["img_9.jpg", "img_10.jpg", "img_11.jpg"]


@pytest.mark.parametrize("streaming", [False, True])
def test_new_names_follow_columns_that_differ_in_order(saved, streaming):
    paths = [saved("a,b\n1,10\n"), saved("b,a\n20,2\n")]
    assert columns(paths, names=["x", "y"], streaming=streaming) == {"x": [1, 2], "y": [10, 20]}
    assert matrix(paths, streaming=streaming) == [[1, 10], [2, 20]]


def test_explain_names_a_file_that_may_be_cut(saved):
    assert "a cut last cell" in fl.read_csv(saved("a,b\n1,2.125\n2,2")).explain()
    assert "a cut last cell" not in fl.read_csv(saved("a,b\n1,2.125\n2,2\n")).explain()


def test_a_day_and_a_time_in_two_columns(saved):
    table = fl.read_csv(saved("day,hour,t\n2024-01-31,18:00,1\n2024-01-31,19:00,2\n"))
    with pytest.raises(fl.PlanError, match="time of day has a column of its own"):
        table.windows(2, time="day")
