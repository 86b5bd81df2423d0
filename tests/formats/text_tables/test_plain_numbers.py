"""The native reader of cells gives what pyarrow gives, bit for bit, or leaves it the piece."""

from dataclasses import astuple
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._formats.text_tables import conversion
from feedline._formats.text_tables.text_file import Piece
from feedline._kernels import backend
from feedline._kernels.text import joined_lines, line_count, read_cells
from tests.contract.checks import twins

pytestmark = pytest.mark.skipif(not fl.has_native(), reason="needs the native module")

ODD_CELLS = [
    *("", " ", "NA", "?", "-", ".", "nan", "-nan", "NaN", "inf", "-Infinity", "#N/A", "# note"),
    *("+5", ".5", "5.", "007", "-0", "-0.0", "0e999", "00.5", "0x1F", "1e", "1e+", "1E5", "1e5.5"),
    *("1e400", "1e-400", "1e39", "1e-46", "1e-40", "4.9e-324", "1e0005", "--1", "1-", "1_0", "1 2"),
    *("1.5", "2.0", "1,234", "1.234", "1 000", '"5"', "5\r", "\n", "5\0", "\u22125", "x", "c0"),
    *("-999", "-999.0", "-999.00001", "255", "256", "-1", "0." + "0" * 30 + "1", "1" * 500),
    *(str(number) for number in (2**53, 2**53 + 1, 10**18 - 1, 2**63 - 1, 2**63, 2**64 + 5)),
]


@st.composite
def near_ties(draw):
    """At or next to the middle between two floats, where rounding twice would show."""
    kind = draw(st.sampled_from([np.float32, np.float64]))
    low = kind(draw(st.floats(1e-12, 1e22)))
    with localcontext(prec=200):
        tie = (Decimal(float(low)) + Decimal(float(np.nextafter(low, kind("inf"))))) / 2
        return format(tie, draw(st.sampled_from(["f", ".16e", ".17e", ".18e", ".19e", ".8e"])))


INTEGERS = (st.integers(0, 255) | st.integers(-(10**18), 10**18)).map(str)
FLOATS = st.one_of(
    st.floats(-1e30, 1e30).map(repr),
    st.builds(format, st.floats(-1e4, 1e4), st.sampled_from([".6f", ".18e", ".3E", "g", ".25f"])),
    near_ties(),
)


@st.composite
def tables(draw):
    """A file and its options. Tame rows settle the layout, and keep the others from its end."""
    delimiter = draw(st.sampled_from([",", ",", ";", "\t", " ", "   ", ", ", " | ", " \t"]))
    decimal = draw(st.sampled_from(".," if "," not in delimiter else "."))
    kinds = draw(st.lists(st.sampled_from([INTEGERS, FLOATS]), min_size=1, max_size=4))
    rows = draw(st.lists(st.tuples(*kinds).map(list), min_size=1, max_size=6))
    for cell in draw(st.lists(st.sampled_from(ODD_CELLS), max_size=2)):
        at = draw(st.integers(0, len(kinds)))
        draw(st.sampled_from(rows))[at : at + 1] = [cell] * draw(st.sampled_from([1, 1, 1, 2, 0]))
    tame = [["12" if kind is INTEGERS else "1.25" for kind in kinds]] * (320 // len(kinds))
    rows = [[f"c{i}" for i in range(len(kinds))], *tame, *rows, *tame]
    end = draw(st.sampled_from(["\n", "\n", "\r\n", " \n", "\r"]))
    text = "".join(delimiter.join(row) + end for row in rows).replace(".", decimal)
    unusual = {
        "missing": st.sampled_from([-999, "x", "1.25", "1,25", ""]),
        "comment": st.sampled_from(["-", "#", ""]),
        "skip_lines": st.just([len(tame) + 2]),
        "on_error": st.just("skip"),
        "streaming": st.just(True),
    }
    chosen = draw(st.lists(st.sampled_from(list(unusual)), max_size=2))
    return text, {name: draw(unusual[name]) for name in chosen}


def outcome(read, path, options):
    try:
        ds = read(path, **options)
        data = ds.to_numpy()
    except (fl.DataError, fl.FeedlineWarning) as error:
        return str(error)
    columns = data if isinstance(data, dict) else {"": data}
    cells = {n: c.tolist() if c.dtype.hasobject else c.tobytes() for n, c in columns.items()}
    return cells, ds.element_spec, ds._plan.notes()


@pytest.mark.slow
@settings(max_examples=60)
@given(tables(), st.sampled_from([None, None, "float32", "float32", "float64", "int64", "uint8"]))
def test_any_table_is_the_same_without_the_native_module(saved, small_pieces, table, dtype):
    text, options = table
    read, more = (fl.read_matrix, {"dtype": dtype}) if dtype else (fl.read_csv, {})
    path = saved(text)
    found = outcome(read, path, options | more)
    with twins():
        assert found == outcome(read, path, options | more)


ODD_TEXTS = [
    *(
        b"",
        b" ",
        b" x",
        b"x ",
        b"x\ty",
        b"#x",
        b'"#x"',
        b'""',
        b'""""',
        b'"a""b"',
        b'"a" ',
        b' "a"',
    ),
    *(
        b'" a "',
        b'"a,b;c"',
        b'"a\nb"',
        b'"a"b',
        b'5" disk',
        b'"open',
        b"a\rb",
        b"\xff",
        b"\0",
        b"NA",
    ),
    *("é".encode(), "\ufeffx".encode(), b"a,b", b"a|b", b"TRUE", b"2024-02-30", b"1"),
]


@pytest.mark.parametrize(
    ("names", "row", "options"),
    [
        (b"t,x,u", b"red,1.5,a b", {}),
        (b'"t"\t"u"', b'"red"\t"a b"', {"missing": "x"}),
        (b"t;x;u", b"red;1,5;blue", {"columns": ["x"]}),
        (b"t,u", b"true,2024-01-02", {"types": {"t": bool, "u": "datetime64[D]"}}),
        (b"t", b"red", {"header": True}),
    ],
)
def test_text_is_the_same_without_the_native_module(saved, small_pieces, names, row, options):
    path = saved(names + b"\n" + (row + b"\n") * 200)
    source = fl.read_csv(path, streaming=True, **options)._plan
    layout, types = source.table.first, source.types
    delimiter = layout.dialect.separator.encode()
    cells = row.split(delimiter)
    lines = [names, names + b" ", b" " + names, b"", delimiter * (len(cells) - 1), row + b"\r"]
    lines += [delimiter.join([odd, *cells[1:]]) for odd in ODD_TEXTS]
    lines += [delimiter.join([*cells[:-1], odd]) for odd in ODD_TEXTS]

    def read(line):
        data = b"\n".join([row, line, row, b""])
        piece, groups = Piece(data, 50, line_count(data), False), conversion.grouped(types, 1)
        found = conversion.converted(piece, layout, types, groups, every_misfit=True)
        return repr([g.tolist() for g in found.groups]), found.lines.tolist(), *astuple(found)[2:]

    found = list(map(read, lines))
    with twins():
        assert found == list(map(read, lines))


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@given(st.lists(FLOATS, min_size=1, max_size=30))
def test_numbers_are_rounded_as_pyarrow_rounds_them(kind, cells):
    import pyarrow as pa

    expected = pa.array(cells).cast(pa.from_numpy_dtype(kind)).to_numpy()
    kinds = np.array([kind is np.float64], np.uint8)
    for cell, value in zip(cells, expected, strict=True):
        found = read_cells(f"{cell}\n".encode(), 1, kinds, ",", ".", [])
        if found is None:
            assert abs(value) < np.finfo(kind).tiny
        else:
            assert found[kinds[0]].tobytes() == value.tobytes()


@pytest.mark.parametrize(
    "line",
    [
        "1.5,-2,3e-4\n",
        "1,5;-2;NA\r\n1,5;-2;7\r\n",
        "  1.5   -2  3.000000000000000444e-04 \n",
        "1.5, -2, \n",
        "1.5,-2,a word\r\n",
        '1.5,-2,"a ""b"", é"\n',
    ],
)
def test_usual_spellings_take_the_quick_way(saved, small_pieces, monkeypatch, line):
    path, pieces, parsed = saved(line * (1000 // line.count("\n"))), [], conversion.parsed
    monkeypatch.setattr(conversion, "parsed", lambda p, *more: pieces.append(p) or parsed(p, *more))
    data = fl.read_csv(path, names=["a", "b", "c"]).to_numpy()
    assert (data["a"].tolist(), data["b"].tolist()) == ([1.5] * 1000, [-2] * 1000)
    assert all(piece.is_last for piece in pieces)


def test_a_number_that_only_rounds_to_a_missing_mark_is_a_value(saved, any_size):
    path = saved("1.5,16777217\n1.5,16777216.0\n" * 200)
    values = fl.read_matrix(path, dtype="float32", missing=16777216).to_numpy()[:, 1]
    assert np.isnan(values).tolist() == [False, True] * 200


@given(st.lists(st.sampled_from([b"\r", b"\n", b"x", b"\n" * 239, b"x" * 239])).map(b"".join))
def test_lines_are_counted_alike(data):
    with twins():
        expected = line_count(data)
    assert line_count(data) == expected == len((data + b"x").splitlines()) - 1
    for cut in range(min(len(data), 4)):
        assert joined_lines(data[:cut], data[cut:]) == (data, expected)


@pytest.mark.parametrize(
    ("kinds", "shapes"),
    [([0, 1], [(1, 1), (1, 0), (1, 0)]), ([0, 1], [(2, 1), (1, 1), (2, 0)]), ([5], [(1, 0)] * 3)],
)
def test_the_kernel_refuses_matrices_that_do_not_fit(kinds, shapes):
    text, matrices = np.frombuffer(b"1,2\n", np.uint8), map(np.empty, shapes, ["f4", "f8", "i8"])
    with pytest.raises(ValueError, match=r"kind|do not fit"):
        backend.native.read_cells(text, 44, 46, 0, b"", [], np.array(kinds, np.uint8), *matrices)
