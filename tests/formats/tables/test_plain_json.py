"""The native reader of JSON gives the table that pyarrow gives, or leaves it the lines."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._formats.arrow.json_parsing import Chunk, Records, parsed, plain_records
from feedline._formats.reader_arguments import selection
from tests.contract.checks import twins

pytestmark = pytest.mark.skipif(not fl.has_native(), reason="needs the native module")

KEYS = st.sampled_from(["a", "b", "ab", "é", "", 'q"', "\\"])
SCALARS = [
    st.booleans(),
    st.integers(-(2**63) - 1, 2**63),
    st.floats() | st.integers(-9, 9) | st.sampled_from([2**53 - 1, 2**53 + 1]),
    st.text(max_size=5) | st.sampled_from(["2024-01-02", "\U0001f600", "\ud800", "/\b\f"]),
]


def shapes(inner):
    fields = st.dictionaries(KEYS, inner, max_size=3)
    objects = fields.map(lambda chosen: st.fixed_dictionaries({}, optional=chosen))
    return (inner.map(lambda item: st.lists(item, max_size=3)) | objects).map(st.none().__or__)


SHAPES = st.recursive(st.sampled_from(SCALARS).map(st.none().__or__), shapes, max_leaves=4)


def outcome(data, columns=None, types=None):
    """Each record with its line, its offset and its types, and each complaint."""
    found = []
    for part in parsed(Chunk(data, 3, 10), "t", selection("read_jsonl", columns, None, types)):
        if isinstance(part, Records):
            part.table.validate(full=True)
            table = part.table.schema, repr(part.table.to_pylist())
            found.append((*table, part.lines.tolist(), part.offsets.tolist()))
        else:
            found.append(str(part.error))
    return found


def plain(data):
    return plain_records(Chunk(data, 0, 0), selection("read_jsonl", None, None, None))


def check(data, **options):
    found = outcome(data, **options)
    with twins():
        assert found == outcome(data, **options)


@settings(max_examples=150)
@given(st.dictionaries(KEYS, SHAPES, min_size=1, max_size=3), st.data())
def test_any_records_are_the_same_without_the_native_module(fields, data):
    records = data.draw(st.lists(st.fixed_dictionaries({}, optional=fields), max_size=5))
    style = {
        "ensure_ascii": data.draw(st.booleans()),
        "separators": data.draw(st.sampled_from([(",", ":"), (", ", ": "), (" ,\t", " : ")])),
    }
    end = data.draw(st.sampled_from(["\n", "\r\n", "\n\n", " \n "]))
    text = "".join(json.dumps(record, **style) + end for record in records) + "\n"
    check(text.encode(errors="surrogatepass"))


LINE = rb'{"a": -1.5e3, "b": [1, null], "c": {"d": "x\u00e9\ud83d\ude00\n"}, "e": true}'


def test_every_small_change_of_a_line_is_read_alike():
    for at in range(len(LINE)):
        for new in (b"", b"0", b'"', b",", b"\n", b"\xff", b"a"):
            check(LINE + b"\n" + LINE[:at] + new + LINE[at + 1 :] + b"\n")


@pytest.mark.parametrize(
    "value",
    [*("-0", "-0.0", "1E2", "01", "1.", "1e400", "1e-400", "5e-324", "NaN", '1, "a": 2', "[1,]")],
)
def test_odd_values_are_read_alike(value):
    check(f'{{"a": {value}}}\n{{"a": 0.5}}\n'.encode())


@pytest.mark.parametrize(
    "options", [{"columns": ["e", "z"]}, {"columns": ["z"]}, {"types": {"a": str}}]
)
def test_chosen_fields_are_read_alike(options):
    check(LINE + b"\n", **options)


def test_usual_records_take_the_quick_way():
    table, lines, *_ = plain(LINE + b'\r\n\n{"e": false, "a": 2}\n')
    nothing = {"a": 2, "b": None, "c": None, "e": False}
    assert (table.to_pylist(), lines.tolist()) == ([json.loads(LINE), nothing], [0, 2])


def test_rare_keys_are_left_to_the_general_parser():
    assert plain(b"".join(b'{"%d": 1}\n' % n for n in range(2000))) is None
