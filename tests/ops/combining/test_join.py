import pickle
import re
from datetime import date, datetime

import numpy as np
import pytest

import feedline as fl

DAYS = np.array(["2024-01-01", "2024-01-02"], "datetime64[D]")


def joined(keys, table_keys):
    table = fl.from_arrays({"k": table_keys, "v": np.arange(len(table_keys))})
    return fl.from_arrays({"k": keys}).join(table, on="k").to_numpy()["v"].tolist()


@pytest.mark.parametrize(
    "kind", ["dense", "sparse", "strided", "unsigned", "float", "text", "time"]
)
def test_every_row_finds_its_key(kind):
    rng = np.random.default_rng(0)
    numbers = rng.permutation(np.unique(rng.integers(-(2**62), 2**62, 5000)))
    keys = {
        "dense": rng.permutation(5000).astype(np.int32),
        "sparse": numbers,
        "strided": np.arange(5000) << 40,
        "unsigned": numbers.view(np.uint64),
        "float": rng.random(5000),
        "text": numbers.astype(str),
        "time": numbers.view("datetime64[ns]"),
    }[kind]
    rows = rng.integers(0, len(keys), 20_000)
    assert joined(keys[rows], keys) == rows.tolist()


def test_keys_of_other_dtypes_match_by_value():
    assert joined(np.array([2.0, -0.0]), np.array([0, 2], np.uint8)) == [1, 0]
    assert joined(np.array([2, 0]), np.array([-0.0, 2.0])) == [1, 0]
    assert joined(DAYS[::-1].astype("datetime64[ns]"), DAYS) == [1, 0]


@pytest.mark.parametrize(
    ("keys", "table_keys", "shown"),
    [
        ([1, 7], [1, 2], "k=7"),
        ([1.0, 1.5], [1, 2], "k=1.5"),
        ([1.0, np.nan], [1, 0], "k=nan"),
        ([1, 257], np.array([1, 2], np.uint8), "k=257"),
        ([1, -1], np.array([1, 2**64 - 1], np.uint64), "k=-1"),
        ([1, 2**53 + 1], [1.0, 2.0**53], "k=9007199254740993"),
        (["a", "A"], ["a", "b"], "k='A'"),
        (["a", None], ["a", "b"], "k=None"),
        (DAYS + np.array([0, 12], "timedelta64[h]"), DAYS, "k=2024-01-02T12"),
    ],
)
def test_a_missing_key_is_named_with_its_row(keys, table_keys, shown):
    with pytest.raises(fl.DataError, match=f"the key {shown} is in row 1 of from_arrays.*not in"):
        joined(keys, table_keys)


def test_dates_match_by_value_whatever_holds_them():
    days = [date(2024, 1, 1), date(2024, 1, 2)]
    forms = [days, [datetime(2024, 1, 1), datetime(2024, 1, 2)], DAYS, DAYS.astype("M8[ns]")]
    for keys in forms:
        assert [joined(keys[::-1], table_keys) for table_keys in forms] == [[1, 0]] * len(forms)
    with pytest.raises(fl.DataError, match="k=None is in row 1"):
        joined([days[0], None], DAYS)
    with pytest.raises(fl.PlanError, match="same kind of key"):
        joined([1], days)


@pytest.mark.parametrize("keys", [[1.0, np.nan], ["a", None], np.array([0, "NaT"], "M8[D]")])
def test_a_row_without_a_key_is_not_told_to_add_it_to_the_table(keys):
    with pytest.raises(fl.DataError, match=r"(?s)in row 1 .*matches nothing: fill it in a map"):
        joined(keys, keys[:1])


@pytest.mark.parametrize("kind", ["dict", "path", "pandas", "polars", "pyarrow"])
def test_the_cure_for_a_table_that_is_no_dataset_works(kind, tmp_path):
    table = {"k": [5, 6], "v": ["a", "b"]}
    if kind == "path":
        (table := tmp_path / "t.csv").write_text("k,v\n5,a\n6,b\n")
    elif kind != "dict":
        library = pytest.importorskip(kind)
        table = library.table(table) if kind == "pyarrow" else library.DataFrame(table)
    rows = fl.from_arrays({"k": [6]})
    with pytest.raises(fl.PlanError) as caught:
        rows.join(table, on="k")
    cure = re.search(r"Write (.*)\.$", str(caught.value))[1]
    assert eval(cure, {"fl": fl, "join": rows.join, "table": table})[0] == {"k": 6, "v": "b"}


def test_a_table_with_a_repeated_or_an_empty_key_is_refused_at_once():
    rows = fl.from_arrays({"k": ["a"]})
    with pytest.raises(fl.DataError, match=r"k='b' is in row 1 of .* and in row 3 of"):
        rows.join(fl.from_arrays({"k": list("abcb"), "v": [1, 2, 3, 4]}), on="k")
    with pytest.raises(fl.DataError, match="no value for the key 'k' in row 1"):
        rows.join(fl.from_arrays({"k": ["a", None], "v": [1, 2]}), on="k")


def test_the_cures_for_another_name_and_for_an_absent_key_work():
    rows, table = fl.from_arrays({"k": ["b", "a"]}), fl.from_arrays({"old": ["a"], "v": [1.0]})
    with pytest.raises(fl.PlanError, match="same name in both") as caught:
        rows.join(table, on="k")
    table = eval("table." + re.search(r"map\(.*\)", str(caught.value))[0])
    with pytest.raises(fl.DataError, match=r"table.concatenate\(fl.from_arrays"):
        rows.join(table, on="k").to_numpy()
    table = table.concatenate(fl.from_arrays({"k": ["b"], "v": [0.0]}))
    assert rows.join(table, on="k").to_numpy()["v"].tolist() == [0.0, 1.0]


def test_a_key_that_encode_has_changed_on_one_side_is_refused():
    rows = fl.from_arrays({"shop": [3, 1, 2], "x": [0.5, 1.0, 2.0]})
    table = fl.from_arrays({"shop": [0, 1, 2, 3], "v": [10, 11, 12, 13]})
    indexed = fl.Encoder.fit(rows.select("shop"), categorical="shop", categories_as="index")
    for ours, theirs in (
        (rows.encode(indexed), table),
        (rows.encode(indexed).filter(bool).map(dict), table),
        (rows, table.skip(1).encode(indexed)),
    ):
        with pytest.raises(fl.PlanError, match=r"Join before encode, .* ids=\['shop'\]"):
            ours.join(theirs, on="shop")
    for both in (
        rows.encode(fl.Encoder.fit(rows, ids=["shop"])).join(table, on="shop"),
        rows.encode(indexed).join(table.skip(1).encode(indexed), on="shop"),
    ):
        assert both.to_numpy()["v"].tolist() == [13, 11, 12]


def test_a_key_of_several_fields():
    table = fl.from_arrays({"a": [1, 1, 2], "b": list("xyx"), "c": [0, 0, 0], "v": [10, 11, 12]})
    rows = fl.from_arrays({"a": [2, 1, 1, 2], "b": list("xyxy"), "c": [0] * 4})
    rows = rows.join(table, on=["a", "b", "c"])
    assert rows.take(3).to_numpy()["v"].tolist() == [12, 11, 10]
    with pytest.raises(fl.DataError, match="a=2, b='y', c=0"):
        rows.to_numpy()


@pytest.mark.parametrize(
    ("table", "on", "message"),
    [
        (fl.from_arrays({"k": ["1"], "v": [1]}), "k", "int64 in the rows and str in the table"),
        (fl.from_arrays({"k": [1], "x": [1]}), "k", "'x' in both"),
        (fl.from_arrays({"key": [1]}), "k", "in the table, finds no field 'k'"),
        (fl.from_arrays({"k": [[1]]}), "k", "one number, date or text"),
        (fl.from_arrays({"k": [1]}).repeat(), "k", "endless"),
        (fl.from_arrays({"k": [1]}).take(0), "k", "without rows"),
        ({"k": [1]}, "k", "fl.from_arrays"),
        (fl.from_arrays({"k": [1]}), [], "on="),
    ],
)
def test_what_cannot_be_joined(table, on, message):
    with pytest.raises(fl.PlanError, match=message):
        fl.from_arrays({"k": [1], "x": [2]}).join(table, on=on)


def test_it_stays_indexed_with_lists_and_rows_of_the_callers_own(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"k": 1, "l": [1, 2], "g": 0}\n{"k": 2, "l": [], "g": 1}\n')
    table = fl.read_jsonl(tmp_path / "t.jsonl")
    plain = fl.from_arrays({"k": [2, 1] * 5})
    for rows in (plain, plain.map(dict)):
        both = rows.join(table, on="k")
        both[1]["l"][0] = 99
        assert both.batch(2).peek()["l"].to_list() == [[], [1, 2]]
        assert sorted(both.split(test=0.2, stratify="g").test.to_numpy()["g"]) == [0, 1]
        assert list(both.select("g").peek()) == ["g"]
    assert pickle.loads(pickle.dumps(both))[1]["g"] == 0


def test_row_labels_of_the_table_are_not_added(tmp_path):
    (tmp_path / "t.csv").write_text(",k,v\n0,5,1.5\n1,6,2.5\n")
    rows = fl.from_arrays({"k": [6]}).join(fl.read_csv(tmp_path / "t.csv"), on="k")
    assert rows[0] == {"k": 6, "v": 2.5}


def test_a_cache_on_disk_follows_the_table(tmp_path):
    for value in (1, 2):
        table = fl.from_arrays({"k": ["a"], "v": [value]})
        rows = fl.from_arrays({"k": ["a"]}).join(table, on="k").cache(tmp_path / "cache")
        assert rows.to_numpy()["v"].tolist() == [value]
