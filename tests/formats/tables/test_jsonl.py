import bz2
import gzip
import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._formats.arrow import jsonl
from tests.contract.checks import check_contract, values

BOTH = pytest.mark.parametrize("streaming", [False, True])


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(jsonl, "_FIRST_CHUNK", 50)
    monkeypatch.setattr(jsonl, "_CHUNK", 50)


def rows(path, **options):
    return [values(row) for row in fl.read_jsonl(path, **options)]


@BOTH
def test_the_real_file(real_data, expected, streaming):
    answer = expected[name := "other/gsm8k_test.jsonl"]
    data = fl.read_jsonl(real_data / name, streaming=streaming).to_numpy()
    assert list(data) == answer["columns"]
    assert len(data["answer"]) == answer["rows"]
    assert [sum(map(len, c)) for c in data.values()] == list(answer["text_chars"].values())


@pytest.mark.parametrize("how", ["memory", "cache", "stream"])
def test_contract(saved, small_chunks, monkeypatch, how):
    if how == "cache":
        monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    records = [{"id": i, "t": [f"é{i}"] * (i % 3), "m": {"x": i / 2}} for i in range(10)]
    paths = [saved(records[:5], "a.jsonl"), saved(records[5:], "b.jsonl")]
    paths[1].write_bytes(gzip.compress(b"\xef\xbb\xbf" + paths[1].read_bytes()))
    seen = check_contract(
        lambda: fl.read_jsonl(paths, streaming=how == "stream").shuffle(3, seed=0)
    )
    assert sorted(map(values, seen), key=lambda row: row["id"]) == records


TEXT = '{"a": 1, "b": "é\u2028"}\n{"a": 2, "b": "[{\\"\\\\"}\n'


@BOTH
@pytest.mark.parametrize(
    "content",
    [
        TEXT.rstrip("\n"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n \n" + TEXT.replace("\n", " \n\n\t"),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("}\n{", "}\n\ufeff{"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
        bz2.compress(TEXT.encode("utf-16")),
    ],
    ids=range(9),
)
def test_as_people_save_it(saved, content, streaming):
    clean = [{"a": 1, "b": "é\u2028"}, {"a": 2, "b": '[{"\\'}]
    assert rows(saved(content), streaming=streaming) == clean


def test_types_come_from_every_record(saved, small_chunks):
    early = {"a": 1, "b": True, "c": None, "d": [], "e": {}}
    path = saved([early] * 20 + [{"a": 0.5, "c": "x", "d": [[1]], "e": {"f": 2}, "g": [1]}])
    table = fl.read_jsonl(path)
    first = {"a": 1, "b": 1, "c": None, "d": [], "e": {"f": np.nan}, "g": []}
    last = {"a": 0.5, "b": np.nan, "c": "x", "d": [[1]], "e": {"f": 2}, "g": [1]}
    np.testing.assert_equal([values(row) for row in table][::20], [first, last])
    assert table.element_spec["g"] == fl.Spec((None,), "int64")


@BOTH
def test_text_stays_text_unless_asked(saved, streaming):
    records = [{"d": "2024-01-02", "n": "12", "m": {"t": ["2024-01-02T03:04:05Z"]}}]
    assert rows(saved(records), streaming=streaming) == records
    row = fl.read_jsonl(saved(records), types={"d": "datetime64[D]", "n": "int8"}).peek()
    assert (row["d"], row["n"]) == (np.datetime64("2024-01-02"), 12)


@BOTH
def test_any_field_can_be_read_as_text_or_left_out(saved, streaming):
    path = saved([{"a": i, "v": v} for i, v in enumerate([1.0, "x", {"k": [1]}, 2**70, None])])
    texts = [row["v"] for row in rows(path, types={"v": str}, streaming=streaming)]
    assert texts == ["1.0", "x", '{"k": [1]}', str(2**70), None]
    assert rows(path, columns=["a"], streaming=streaming) == [{"a": i} for i in range(5)]
    unsigned = saved([{"a": 2**64 - 1}, {"a": 1}])
    assert rows(unsigned, types={"a": "uint64"})[0] == {"a": 2**64 - 1}


@BOTH
def test_nan_and_infinity_as_python_writes_them(saved, streaming):
    records = [{"a": a, "b": [a], "t": "NaN Infinity"} for a in (1, np.nan, np.inf, -np.inf)]
    np.testing.assert_equal(rows(saved(records), streaming=streaming), records)


BAD_LINES = {
    b'{"a": 3': "not JSON at column 8",
    b'{"a": 3}{"a": 4}': "Extra data",
    b"null": "holds null",
    b"[1, 2]": r"holds \[1, 2\]",
    b'{"a": 3, "a": 4}': "key 'a' twice",
    b'{"a": "3"}': "'a' is '3'",
    b'{"a": true}': "'a' is True",
    b'{"a": [3]}': r"'a' is \[3\]",
    b'{"a": {"b": 3}}': "'a' is {'b': 3}",
    b'{"a": 3, "s": "\xff"}': "not UTF-8",
    b'{"a": 3, "s": [1, "x"]}': "changed from number to string",
    b'{"a": 18446744073709551617}': "lose digits|64 bits",
    b'{"a": 9007199254740993}': "9007199254740993",
    b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}": "nests 200,001 levels",
    b"\0\0\0\0": "not JSON",
}


@pytest.mark.parametrize("bad", BAD_LINES, ids=BAD_LINES.values())
def test_a_bad_line_is_named_or_skipped(saved, bad):
    path = saved(b'{"a": 1.5}\n\n{"a": 2.5}\n' + bad + b'\n{"a": 5.5}\n')
    for streaming in (False, True):
        with pytest.raises(fl.DataError, match=BAD_LINES[bad]) as caught:
            rows(path, streaming=streaming)
        assert f"line 4 of {path}" in str(caught.value)
    table = fl.read_jsonl(path, on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="line 4 of"):
        assert [row["a"] for row in table] == [1.5, 2.5, 5.5]
    assert table.skipped == 1


def test_skipping_keeps_the_contract(saved, small_chunks):
    path = saved("".join(f'{{"a": {i}}}\n' if i % 3 else "oops\n" for i in range(12)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.FeedlineWarning)
        seen = check_contract(lambda: fl.read_jsonl(path, on_error="skip"))
    assert [row["a"] for row in seen] == [i for i in range(12) if i % 3]


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"a": 1, "m": {"x": 1, "y": 2}}, r"'m'\['y'\] is 2 in line 100,001 .* no such field"),
        ({"a": 1.5, "m": {"x": 1}}, "'a' is 1.5 in line 100,001"),
        ({"m": {"x": 1}}, "'a' is missing in line 100,001"),
    ],
)
def test_a_stream_raises_on_what_contradicts_its_sample(saved, late, message):
    path = saved('{"a": 1, "m": {"x": 1}}\n' * 100_000 + json.dumps(late))
    with pytest.raises(fl.DataError, match=message):
        fl.read_jsonl(path, streaming=True).to_numpy()
    assert len(fl.read_jsonl(path)) == 100_001


def test_a_cut_archive_gives_its_whole_lines_first(saved):
    packed = gzip.compress("".join(f'{{"a": {i}}}\n' for i in range(5000)).encode())
    path = saved(packed[: len(packed) // 2])
    with pytest.raises(fl.DataError, match=r"line [\d,]+: .*t.jsonl"):
        fl.read_jsonl(path)
    with pytest.warns(fl.FeedlineWarning):
        kept = fl.read_jsonl(path, on_error="skip").to_numpy()["a"].tolist()
    assert kept == list(range(max(len(kept), 1000)))


def test_long_lines(saved, monkeypatch):
    path = saved([{"t": "a"}, {"t": "x" * 5_000_000}, {"t": "b"}])
    assert [len(row["t"]) for row in rows(path)] == [1, 5_000_000, 1]
    monkeypatch.setattr(jsonl, "LONGEST_LINE", 1 << 20)
    with pytest.raises(fl.DataError, match=r"Line 2 of .* longer than 1 MB"):
        fl.read_jsonl(path)


@BOTH
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"a": 1}, indent=2), "pretty-printing"),
        ("", "no record"),
        ([{"counts": {f"w{i}": 1}} for i in range(5000)], "types={'counts': str}"),
    ],
    ids=range(3),
)
def test_what_is_no_table_says_so(saved, content, message, streaming):
    with pytest.raises(fl.DataError, match=message):
        rows(saved(content), streaming=streaming)


def test_a_key_that_only_the_schema_has(saved):
    with pytest.warns(fl.FeedlineWarning, match="no record with 'lable'"):
        assert rows(saved([{"label": 1}]), types={"lable": str}) == [{"label": 1, "lable": None}]
    assert rows(saved(""), schema={"a": "int8"}) == []


words = st.none() | st.text(max_size=4) | st.just("2024-01-02")
numbers = st.none() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False)
RECORDS = st.fixed_dictionaries(
    {"id": st.integers(-(2**63), 2**63 - 1)},
    optional={
        "word": words,
        "numbers": st.none() | st.lists(numbers, max_size=3),
        "nested": st.lists(st.none() | st.lists(words, max_size=2), max_size=2),
        "pairs": st.lists(st.none() | st.fixed_dictionaries({}, optional={"k": words}), max_size=3),
    },
)


def present(value):
    """The values that are not missing, each with the keys and positions that lead to it."""
    if isinstance(value, (dict, list)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {((key, *path), leaf) for key, item in items for path, leaf in present(item)}
    return set() if value is None or value != value else {((), value)}


def by_field(record):
    return {(tuple(sorted(path, key=lambda k: type(k) is int)), v) for path, v in present(record)}


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(RECORDS, min_size=1, max_size=6), st.sampled_from([10, 1000]))
def test_python_s_parser_agrees(tmp_path_factory, records, chunk):
    path = tmp_path_factory.getbasetemp() / "drawn.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "_FIRST_CHUNK", chunk)
        assert list(map(by_field, rows(path))) == list(map(by_field, records))


@BOTH
@pytest.mark.parametrize("target", [[0, 1], [0.5, 1.5], ["no", "yes"]])
def test_the_schema_of_training_reads_records_without_the_target(saved, streaming, target):
    train = fl.read_jsonl(saved([{"x": 0.5 + i, "y": y} for i, y in enumerate(target)]))
    encoder = fl.Encoder.fit(train, target="y")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        new = fl.read_jsonl(
            saved([{"x": 2}], "new.jsonl"), schema=train.element_spec, streaming=streaming
        )
    assert new.encode(encoder).as_supervised(None).batch(1).peek().tolist() == [[2]]


@pytest.mark.parametrize(
    ("text", "unit", "wanted"),
    [
        ("2024-03-05T08:00:10.000Z", "s", "2024-03-05T08:00:10"),
        ("2024-03-05 08:00:10.250000+01:00", "ms", "2024-03-05T07:00:10.250"),
        ("9999-03-05T00:00:00.000000000", "D", "9999-03-05"),
    ],
)
def test_zeros_at_the_end_of_a_time_need_no_finer_unit(saved, text, unit, wanted):
    types = {"t": f"datetime64[{unit}]"}
    assert str(fl.read_jsonl(saved([{"t": text}]), types=types).peek()["t"]) == wanted
    with pytest.raises(fl.DataError, match="cannot hold"):
        fl.read_jsonl(saved([{"t": "2024-03-05T08:00:10.000100"}]), types=types)


def test_rare_keys_are_counted_over_all_files(saved):
    paths = [saved([{f"k{part}_{i}": 1} for i in range(200)], f"{part}.jsonl") for part in range(3)]
    for options in ({}, {"on_error": "skip"}):
        with pytest.raises(fl.DataError, match=r"600 different keys.*\n.*columns="):
            fl.read_jsonl(paths, **options)
    names = [f"k{part}_{i}" for part in range(3) for i in range(200)]
    assert len(fl.read_jsonl(paths, columns=names).peek()) == 600


def test_wide_records_make_no_more_chunks_than_narrow_ones(saved):
    def chunks(width):
        path = saved([{f"k{i:05}": row for i in range(width)} for row in range(60)])
        (file,) = fl.read_jsonl(path, columns=["k00000"])._plan.files
        return sum(1 for _ in jsonl.chunks_of(file))

    assert chunks(5120) <= chunks(512)


def test_a_misspelt_key_in_a_schema_is_no_absent_target(saved):
    path = saved([{"label": 1, "x": 2}])
    with pytest.raises(fl.PlanError, match="Did you mean 'label'"):
        fl.read_jsonl(path, schema={"x": "int8", "lable": "int8"})
    with pytest.warns(fl.FeedlineWarning, match=r"no record with 'lable'.*\n.*label"):
        fl.read_jsonl(path, schema={"x": "int8", "lable": "float32"})


def test_half_a_character_can_be_skipped(saved):
    path = saved([{"t": "\ud83d"}, {"t": "\U0001f600"}])
    with pytest.raises(fl.DataError, match=r'line 1 .*\n.*on_error="skip"'):
        fl.read_jsonl(path)
    with pytest.warns(fl.FeedlineWarning):
        assert rows(path, on_error="skip") == [{"t": "\U0001f600"}]


@BOTH
def test_nan_is_missing_as_a_value_and_stays_in_text(saved, streaming):
    texts = ['a": NaN', ": NaN", "NaN"]
    records = [{"x": np.nan, "t": np.nan, "l": texts}, {"x": 1, "t": texts[0], "l": texts[::-1]}]
    data = fl.read_jsonl(saved(records), streaming=streaming).to_numpy()
    np.testing.assert_array_equal(data["x"], [np.nan, 1])
    assert data["t"].tolist() == [None, texts[0]]
    assert [row.tolist() for row in data["l"]] == [texts, texts[::-1]]


@BOTH
def test_integers_beyond_64_bits_are_floats_if_that_is_exact(saved, streaming):
    records = [{"x": 10**20, "id": 2**62 + 1}, {"x": -(2**70), "id": 1}]
    assert rows(saved(records), streaming=streaming) == records
    with pytest.raises(fl.DataError, match=f"field 'x' has the integer {10**20 + 1}, of which"):
        rows(saved([{"x": 10**20 + 1}], "inexact.jsonl"), streaming=streaming)


@pytest.mark.parametrize("other", [np.inf, "long " * 300_000], ids=["infinity", "long"])
def test_a_boolean_never_passes_for_a_number(saved, other):
    record = {"other": other, "flags": [True, False], "x": [{"y": 0.5}, {"y": 1}]}
    assert len(fl.read_jsonl(saved([record]))) == 1
    record["x"] = [{"y": 0.5}, {"y": True}]
    with pytest.raises(fl.DataError, match=r"line 1 .*mixes numbers and booleans"):
        fl.read_jsonl(saved([record], "mixed.jsonl"))
