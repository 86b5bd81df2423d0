import json

import numpy as np
import pytest

import feedline as fl
from feedline._formats.text_tables import text_file
from tests.formats.text_tables.reading import columns


@pytest.fixture(scope="module")
def tables(expected):
    found = {name: facts for name, facts in expected.items() if facts.get("format") == "table"}
    assert len(found) >= 27
    return found


def read(path, facts, **options):
    encoding = "gbk" if facts["encoding"] == "gbk" else None
    return columns(path, encoding=encoding, **options)


def is_written_as(value, cell):
    if value is None:
        return cell in ("", "?", "NA")
    return value == (cell if isinstance(value, str) else float(cell.replace(",", ".")))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["indexed", "in pieces", "streaming"])
def test_every_table_gives_its_answer(real_data, tables, how, monkeypatch):
    if how == "in pieces":
        monkeypatch.setattr(text_file, "PIECE_BYTES", 60_000)
    for name, facts in tables.items():
        table = read(real_data / name, facts, streaming=how == "streaming")
        data = list(table.values())
        assert (len(data[0]), len(data)) == (facts["rows"], facts["n_columns"]), name
        if facts["columns"] or "ambiguous" not in facts:
            unnamed = [f"column_{i}" for i in range(len(data))]
            assert list(table) == (facts["columns"] or unnamed), name
        for row, cells in ((0, facts["first_row"]), (-1, facts["last_row"])):
            assert all(map(is_written_as, (column[row] for column in data), cells)), name
        for position, column in enumerate(data):
            values, total = [v for v in column if v is not None], facts["numeric_sums"]
            gaps = sum(value in (None, "?", "NA") for value in column)
            assert gaps == facts["missing"][str(position)], (name, position)
            if str(position) in total and values != ["08123"]:
                assert sum(values) == pytest.approx(total[str(position)]), (name, position)
            else:
                assert all(isinstance(value, str) for value in values), (name, position)


def test_csv_spectrum_as_text(real_data, tables):
    cases = {name: facts["answer"] for name, facts in tables.items() if "answer" in facts}
    assert len(cases) == 11
    for name, answer in cases.items():
        rows = json.loads((real_data / answer).read_text(encoding="utf-8"))
        got = fl.read_csv(real_data / name, schema=dict.fromkeys(rows[0], str))
        assert [{key: cell or "" for key, cell in row.items()} for row in got] == rows, name


def test_numeric_tables_as_matrices(real_data, tables):
    for name, facts in tables.items():
        sums = list(facts["numeric_sums"].values())
        if len(sums) == facts["n_columns"] and not any(facts["missing"].values()):
            got = fl.read_matrix(real_data / name, dtype="float64").to_numpy()
            assert got.shape == (facts["rows"], len(sums)), name
            np.testing.assert_allclose(got.sum(axis=0), sums, err_msg=name)


def test_a_chinese_header_is_recognised(real_data):
    assert "花萼长度" in fl.read_csv(real_data / "tables/iris_training_gbk.csv").element_spec


@pytest.mark.parametrize(
    ("name", "time", "rows", "gaps"),
    [
        ("international-airline-passengers.csv", "Month", 144, 0),
        ("daily-min-temperatures.csv", "Date", 3650, 2),
        ("ETTh2.csv", "date", 17420, 0),
    ],
)
def test_dates_serve_as_time(real_data, name, time, rows, gaps):
    windows = fl.read_csv(real_data / "tables" / name).windows(12, time=time)
    assert len(windows) == rows - 11 * (gaps + 1)


def test_a_date_and_a_time_in_two_columns(real_data):
    table = fl.read_csv(real_data / "tables/AirQualityUCI.csv")
    stamps = table.select("Date", "Time").to_numpy()
    windows = table.windows(24, time=stamps["Date"] + " " + stamps["Time"])
    assert len(windows) == 9357 - 23
    assert "day first" in windows.explain()
