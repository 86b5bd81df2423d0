"""One table, saved as programs and people would save it, alone and in combination."""

import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile

import numpy as np
import pandas as pd
import pytest

from tests.formats.text_tables.reading import columns, matrix

CITIES = ["Zürich", "Paris, FR", "São Paulo", 'The "Big" Apple', "null", "Two\nlines", "a;b"]


def sample(count):
    rng = random.Random(count)
    return {
        "date": [str(np.datetime64("2024-01-15") + day) for day in range(count)],
        "city": [CITIES[row % len(CITIES)] for row in range(count)],
        "count": [rng.randrange(-50, 2_000_000) for _ in range(count)],
        "price": [None if row == 2 else rng.randrange(-999, 999_999) / 4 for row in range(count)],
        "zip": [f"{8123 + 997 * row:05}" for row in range(count)],
    }


def text_of(table, *, sep=",", decimal=".", grouping="", quoting=0, above=(), below=(), pad=False):
    def cell(value):
        if value is None or isinstance(value, str):
            return value or ""
        return f"{value:_}".replace(".", decimal).replace("_", grouping)

    rows = [list(table), *([cell(v) for v in row] for row in zip(*table.values(), strict=True))]
    rows = [*above, *rows, *below]
    if pad:
        rows = [[*row, *[""] * (len(table) + 1 - len(row))] for row in rows]
    out = io.StringIO()
    csv.writer(out, delimiter=sep, quoting=quoting, lineterminator="\n").writerows(rows)
    return out.getvalue()


CHOICES = {
    "sep": [",", ";", "\t", "|"],
    "numbers": [(".", ""), (",", ""), (".", ","), (",", "."), (",", "\u00a0"), (".", "'")],
    "quoting": [csv.QUOTE_MINIMAL, csv.QUOTE_ALL],
    "above": [
        [],
        [["Sales by city"], []],
        [["Sales, north and south; 2024"]],
        [["Report", "Sales"], ["Exported", "2024-05-01"], ["Rows", "60"], []],
        [["# made by hand"], ["# second line"]],
        [["", "Place", "Figures", "", ""]],
    ],
    "below": [
        [],
        [[], [], []],
        [[], ["Source: the office"]],
        [["Total", "", "5", "7", ""]],
        [["All prices are in euros"]],
        [["(60 rows affected)"]],
    ],
    "pad": [False, True],
    "end": ["\n", "\r\n", "\r"],
    "encoding": ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"],
    "last": [True, False],
}


def check(saved, count, **changes):
    how = {name: values[0] for name, values in CHOICES.items()} | changes
    table, (decimal, grouping) = sample(count), how.pop("numbers")
    end, encoding, has_last_end = how.pop("end"), how.pop("encoding"), how.pop("last")
    text = text_of(table, decimal=decimal, grouping=grouping, **how)
    text = (text if has_last_end else text[:-1]).replace("\n", end)
    table["city"] = [city.replace("\n", end) for city in table["city"]]
    assert columns(saved(text.encode(encoding))) == table, changes


@pytest.mark.parametrize("count", [4, 60])
@pytest.mark.parametrize("name", CHOICES)
def test_each_change_alone(saved, any_size, name, count):
    for value in CHOICES[name]:
        check(saved, count, **{name: value})


@pytest.mark.slow
@pytest.mark.parametrize("count", [5, 60])
def test_changes_together(saved, any_size, count):
    rng = random.Random(0)
    for _ in range(80):
        check(saved, count, **{name: rng.choice(values) for name, values in CHOICES.items()})


def zipped(data):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", data)
    return out.getvalue()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zipped])
def test_compression_is_told_by_content(saved, any_size, pack):
    assert columns(saved(pack(text_of(sample(60)).encode()))) == sample(60)


PLAIN = {"name": ["ann", "bob", "cy"], "age": [31, 4, 57], "size": [1.5, 0.25, 10.0]}


@pytest.mark.parametrize(
    "text",
    [
        "name, age, size\nann, 31, 1.5\nbob, 4, 0.25\ncy, 57, 10\n",
        ' "name" , age ,size \n "ann" ,31 ,1.5\n\n  \nbob,"4", 0.25\n,,\ncy,57,1e1\n\x1a',
        "name  age   size\nann    31    1.5\nbob     4   0.25\ncy     57     10\n",
        "name age size\n---- --- ----\nann 31 1.5\nbob\t4 0.25\ncy 57 10\n",
        "sep=;\nname;age;size\nann;31;1,5\nbob;4;0,25\ncy;57;10\n",
        "```csv\nname,age,size\nann,31,1.5\nbob,4,0.25\ncy,57,10\n```\n",
        "name,age,size\n,years,m\nann,31,1.5\nbob,4,0.25\ncy,57,10\n",
        "name,age,size\n(text),(years),(m)\nann,31,1.5\nbob,4,0.25\ncy,57,10\n",
        "# name,age,size\nann,31,1.5\n# a remark\nbob,4,0.25\ncy,57,10\n",
        "name,age,size\nann,31,1.5\nname,age,size\nbob,4,0.25\ncy,57,10\nTotal,92,11.75\n",
        "name,age,size\r\r\nann,31,1.5\r\r\nbob,4,0.25\r\r\ncy,57,10\r\r\n",
        "name,age,size\nann,31,1.5,\nbob,4,0.25,\ncy,57,10,\n",
        "name,age,size,\nann,+31,1.5\nbob,4,.25\ncy,57,10.\n",
        "name,age,size\r\nann,31,1.5\nbob,4,0.25\rcy,57,10\n\nNotes\nAges are rounded\n",
        "name | age | size\nann | 31 | 1.5\nbob | 4 | 0.25\ncy | 57 | 10\n(3 rows)\n",
    ],
)
def test_typed_by_hand(saved, text):
    assert columns(saved(text)) == PLAIN


def test_aligned_cells_may_hold_single_spaces(saved):
    text = "home town    people\nNew York       8.4\nOslo           0.7\nSan Jose CA    1.0\n"
    assert columns(saved(text)) == {
        "home town": ["New York", "Oslo", "San Jose CA"],
        "people": [8.4, 0.7, 1.0],
    }


VALUES = np.random.default_rng(0).standard_normal((40, 5)).round(4)


@pytest.mark.parametrize(
    "save",
    [
        lambda path, x: np.savetxt(path, x),
        lambda path, x: np.savetxt(path, x, "%10.4f", header="made by a simulation", footer="end"),
        lambda path, x: np.savetxt(path, x, "%g", ", ", "\r\n"),
        lambda path, x: np.savetxt(path, x, "%.4f", "\t", header="% matlab", comments=""),
        lambda path, x: pd.DataFrame(x).to_csv(path, index=False),
        lambda path, x: pd.DataFrame(x).add_prefix("x ").to_csv(path, index=False, sep=";"),
        lambda path, x: (
            pd.DataFrame(x).add_prefix("x").to_csv(path, index=False, sep=";", decimal=",")
        ),
        lambda path, x: pd.DataFrame(x).to_csv(path, index=False, header=False, quoting=1),
        lambda path, x: pd.DataFrame(x).add_prefix("x ").to_string(path, index=False),
    ],
)
@pytest.mark.parametrize("width", [5, 1])
def test_matrices_as_programs_write_them(tmp_path, any_size, save, width):
    values = VALUES[:, :width].copy()
    values[5, 0] = 2.0
    save(tmp_path / "x.txt", values)
    options = {"decimal": ","} if width == 1 and "2,0" in (tmp_path / "x.txt").read_text() else {}
    assert matrix(tmp_path / "x.txt", dtype="float64", **options) == values.tolist()
