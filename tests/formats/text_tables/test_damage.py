import gzip

import numpy as np
import pytest

import feedline as fl
from feedline._formats.text_tables import text_file
from tests.formats.text_tables.reading import columns, matrix


def numbers(count=200, **changed):
    lines = [changed.get(f"line{n}", f"{n},{n}.5,-{n}.25") for n in range(1, count + 1)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("line", [1, 2, 120, 200])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,abc,3.5", "column 2"),
        ("1,,3", "nothing in column 2"),
        ("1,2,?", "'\\?' in column 3"),
        ("1,2,1e39", "'1e39' in column 3"),
        ("1,2", "2 cells, not 3, so column 3 is absent"),
        ("1", "1 cell, not 3"),
        ("1,2,3,4", "4 cells, not 3"),
        ('1,"2,3', "quote that is not closed|column 2"),
    ],
)
def test_a_matrix_names_the_line_and_column(saved, any_size, line, text, message):
    path = saved(numbers(**{f"line{line}": text}), "inputs.txt")
    with pytest.raises(fl.DataError, match=message) as caught:
        fl.read_matrix(path)
    assert f"line {line}" in str(caught.value).lower()
    assert "inputs.txt" in str(caught.value)


def test_a_matrix_has_nan_only_where_that_is_written_or_asked_for(saved, any_size):
    path = saved(numbers(line9="nan,?,"))
    got = fl.read_matrix(path, missing=["?", ""]).to_numpy()
    assert np.argwhere(np.isnan(got)).tolist() == [[8, 0], [8, 1], [8, 2]]


def test_a_matrix_of_integers_is_exact(saved):
    path = saved("007 9007199254740993\n1.0 2e3\n")
    assert matrix(path, dtype="int64") == [[7, 2**53 + 1], [1, 2000]]
    with pytest.raises(fl.DataError, match="Line 1 .* column 2, where a number that fits int32"):
        fl.read_matrix(path, dtype="int32")
    with pytest.raises(fl.PlanError, match="dtype"):
        fl.read_matrix(path, dtype=str)


def test_inputs_and_labels(saved):
    inputs, labels = saved("a,b,c\n" + numbers()), saved("label\n" + "1\n0\n" * 100)
    data = fl.zip(fl.read_matrix(inputs), fl.read_matrix(labels)).split(test=0.2)
    x, y = data.train.next_batch(50)
    assert (x.shape, y.shape, x.dtype) == ((50, 3), (50, 1), np.float32)
    assert (x[:, :1] % 2 == y).all()


@pytest.mark.parametrize("bad", ["abc", "1O", "?"])
def test_a_bad_last_label_is_no_footer(saved, bad):
    with pytest.raises(fl.DataError, match="Line 21 "):
        fl.read_matrix(saved("1\n0\n" * 10 + bad + "\n"))


@pytest.mark.parametrize(
    "row", ["Jan-61,Ann Lee,12", "Mary Ann Smith,2024-01-05,12", "2024-01-05 10:00,12,Ann Lee,x"]
)
def test_no_cut_of_the_last_row_passes_for_a_footer(saved, row):
    header = ",".join("abcd"[: row.count(",") + 1])
    for size in range(1, row.rindex(",") + 1):
        with pytest.raises(fl.DataError, match="Line 32 .*\n.*skip_footer=1"):
            fl.read_csv(saved("\n".join([header, *[row] * 30, row[:size]])))


def test_lines_are_counted_through_quotes_gaps_and_titles(saved, any_size):
    text = "Title\r\n\r\na,b\r\n" + '"x\r\ny",1\r\n\r\n' * 100 + "short\r\nz,2\r\n"
    with pytest.raises(fl.DataError, match="Line 304 "):
        fl.read_csv(saved(text))


def test_a_byte_that_is_not_utf8(saved, any_size):
    data = ("a,b\n" + "Zürich,1\n" * 200).encode() + b"Z\xffrich,2\nBern,3\n"
    with pytest.raises(fl.DataError, match="Line 202 .* not UTF-8"):
        fl.read_csv(saved(data))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no table"),
        (b"\n \n# nothing\n", "holds no table"),
        (bytes(range(256)) * 9, "binary data"),
        (b"<!DOCTYPE html>\n<html>", "a web page"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], "not utf-16"),
    ],
)
def test_files_that_are_no_table(saved, content, message):
    with pytest.raises(fl.DataError, match=message):
        fl.read_csv(saved(content))


@pytest.mark.parametrize("before", [0, 200])
def test_an_endless_line_is_refused(saved, small_pieces, monkeypatch, before):
    monkeypatch.setattr(text_file, "LONGEST_ROW", 5000)
    with pytest.raises(fl.DataError, match=f"Line {before + 1} .* longer than the limit"):
        fl.read_csv(saved("1,2\n" * before + "x" * 50_000))


def test_a_stray_quote_does_not_swallow_the_file(saved, small_pieces, monkeypatch):
    monkeypatch.setattr(text_file, "LONGEST_ROW", 5000)
    path = saved(numbers(2000, line100='1,"2,3'))
    with pytest.warns(fl.FeedlineWarning, match="skipped 1 .* Line 100 "):
        assert sum(1 for _ in fl.read_matrix(path, on_error="skip")) == 1999


def test_a_cut_archive(saved, any_size):
    path = saved(gzip.compress(numbers(2000).encode())[:-2000], "cut.csv.gz")
    with pytest.raises(fl.DataError, match="cut.csv.gz"):
        fl.read_matrix(path)
    with pytest.warns(fl.FeedlineWarning, match="can be read up to line"):
        rows = np.array(list(fl.read_matrix(path, on_error="skip")))
    assert 1000 < len(rows) < 2000
    assert rows.tolist() == matrix(saved(numbers(len(rows))))


@pytest.mark.parametrize("read", [fl.read_csv, fl.read_matrix])
def test_skipping_counts_each_damaged_line(saved, any_size, read):
    path = saved(numbers(line3="3,4", line90="90,x,y", line91="1,2,3,4", line200="2"))
    with pytest.warns(fl.FeedlineWarning, match=f"skipped 4 .* Line 3 of {path}"):
        rows = list(read(path, on_error="skip"))
    firsts = [row["column_0" if read is fl.read_csv else 0] for row in rows]
    assert firsts == [n for n in range(1, 200) if n not in (3, 90, 91)]


def test_a_stream_raises_after_the_rows_before_the_damage(saved, any_size):
    rows = []
    with pytest.raises(fl.DataError, match="Line 150 "):
        rows.extend(fl.read_csv(saved(numbers(line150="150,x,1")), streaming=True))
    assert len(rows) == 149


@pytest.mark.parametrize("late", ["1.5", "", "007"])
def test_a_stream_refuses_what_contradicts_its_sample(saved, small_pieces, late):
    path = saved(numbers(line150=f"{late},1,1"))
    with pytest.raises(fl.DataError, match="Line 150 .*\n.*types={'column_0': \"float64\"}"):
        columns(path, streaming=True)
    assert len(columns(path, streaming=True, types={"column_0": "float64"})["column_0"]) == 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1,2]\n[3,4]\n", "Line [12] "),
        ("1.5,2,cat\n3.5,4,dog\n", "Line 1 .* 'cat' in column 3.*\n.*read_csv"),
        ("a,b\n1,2\n3,4\nabc,def\n", "Line 4 .* 'abc' in column 1"),
        ("a b c\n1 2 3\n4 5\n7 8 9\n", "Line 3 .* 2 cells"),
    ],
)
def test_rows_of_words_do_not_vanish_from_a_matrix(saved, text, message):
    with pytest.raises(fl.DataError, match=message):
        fl.read_matrix(saved(text))


@pytest.mark.parametrize("form", ["%.6f", "%.18e"])
def test_a_cut_within_the_last_number_shows_among_fixed_decimals(saved, any_size, form):
    text = "a,b\n" + "\n".join(f"{row},{form % (row / 8 + 100)}" for row in range(120))
    assert len(fl.read_csv(saved(text))) == 120
    for kept in (1, 3, 4, 5, len(form % 100) - 1):
        path = saved(text[: text.rindex(",") + 1 + kept])
        with pytest.raises(fl.DataError, match=r"(?s)Line 121 .* seems cut short.*skip_footer=1"):
            fl.read_matrix(path)
        assert len(fl.read_csv(path, skip_footer=1)) == 119


@pytest.mark.parametrize(
    "cells", [["1.25", "2.75"] * 20, ["1.50", "2.125"] * 20, ["1.50"] * 4, ["100", "200"] * 20]
)
def test_a_short_last_number_is_whole_where_the_column_proves_nothing(saved, cells):
    assert fl.read_matrix(saved("\n".join([*cells, "1"]))).to_numpy()[-1] == [1]
