"""What NumPy, pandas, Polars and Arrow hand over arrives exactly, or is refused with a cure."""

import datetime as dt
import pickle
import re
from decimal import Decimal
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.contract.checks import values

NAN, LONG = np.nan, 2**60 + 1
DAY, NOON = dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 12)
VIEW = pa.string_view()


def objects(*cells):
    return pd.Series(list(cells), dtype=object)


def table_of(column):
    if isinstance(column, pd.Series):
        return pd.DataFrame({"v": column})
    return column.to_frame("v") if isinstance(column, pl.Series) else pa.table({"v": column})


def cured(read):
    """What `read` gives with the types= that its error names."""
    with pytest.raises(fl.FeedlineError) as caught:
        read().to_numpy()
    types = re.search(r"types=(\{.*?\}+)[.,]", str(caught.value))[1]
    return read(types=eval(types, {"fl": fl})).to_numpy()


COLUMNS = {
    "flags": (pd.Series([True, None], dtype="boolean"), "float64", [1, NAN]),
    "big-endian": (pd.Series(np.array([1, 258], ">i4")), "int32", [1, 258]),
    "complex": (pd.Series([1j, 2]), "complex128", [1j, 2]),
    "bfloat16": (pd.Series(np.array([1.5, 2], ml_dtypes.bfloat16)), "bfloat16", [1.5, 2]),
    "hashes": (objects(2**63 + 1, 1), "uint64", [2**63 + 1, 1]),
    "decimals": (objects(Decimal("1.5"), NAN), "float64", [1.5, NAN]),
    "mixed scalars": (objects(np.float32(0.5), 0.1), "float64", [0.5, 0.1]),
    "vectors": (objects(np.ones(2, "f4"), []), "float32[None]", [[1, 1], []]),
    "mixed vectors": (objects(np.ones(1, "f4"), [0.1]), "float64[None]", [[1], [0.1]]),
    "matrices": (objects(*np.eye(2, dtype="i1")[:, None]), "int8[1, 2]", [[[1, 0]], [[0, 1]]]),
    "boxes": (objects(np.ones((1, 2)), np.ones((0, 2))), "float64[None, 2]", [[[1, 1]], []]),
    "paths": (objects(Path("a"), None), "object", [Path("a"), None]),
    "Polars objects": (pl.Series([Path("a"), None], dtype=pl.Object), "object", [Path("a"), None]),
    "Int128": (pl.Series([LONG, 2], dtype=pl.Int128), "int64", [LONG, 2]),
    "Polars lists": (pl.Series([["a"], None]), "str[None]", [["a"], []]),
    "coded chunks": (
        pa.chunked_array([pa.array([5, None]).dictionary_encode()]),
        "float64",
        [5, NAN],
    ),
    "views": (pa.array([["a"], None], pa.list_(VIEW, 1)), "str[1]", [["a"], [None]]),
    "runs in lists": (
        pa.ListArray.from_arrays([0, 1, 3], pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8])),
        "int64[None]",
        [[7], [7, 8]],
    ),
}


@pytest.mark.parametrize(("column", "spec", "wanted"), COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_the_same_alone_and_in_a_table(column, spec, wanted):
    for rows in (fl.from_table(table_of(column)), fl.from_arrays({"v": column})):
        assert str(rows.element_spec["v"]) == spec
        np.testing.assert_equal(values(rows.subset([1, 0]).batch(2).peek()["v"]), wanted[::-1])


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        ((DAY, NOON, None), ["2024-01-02T00", "2024-01-02T12", "NaT"]),
        (
            (NOON, pd.Timestamp(1), pd.NaT),
            ["2024-01-02T12", "1970-01-01T00:00:00.000000001", "NaT"],
        ),
        (
            (pd.Timestamp(NOON, tz="Asia/Tokyo"), NOON.replace(tzinfo=dt.UTC)),
            ["2024-01-02T03", NOON],
        ),
    ],
)
def test_no_time_is_cut_to_the_unit_of_the_first(cells, wanted):
    frame = pd.DataFrame({"t": objects(*cells), "d": objects(*({"t": [c]} for c in cells))})
    found = fl.from_table(frame).to_numpy()
    np.testing.assert_array_equal(found["t"], np.array(wanted, "M8[ns]"))
    np.testing.assert_array_equal(found["d"]["t"].values, found["t"])


def test_cells_of_several_types_can_be_read_as_asked():
    mixed = pd.DataFrame({"v": objects("a", 1, NAN)})
    assert cured(lambda **o: fl.from_table(mixed, **o))["v"].tolist() == ["a", "1", None]
    zones = pd.DataFrame({"v": objects(pd.Timestamp(NOON, tz="Asia/Tokyo"), NOON)})
    with pytest.raises(fl.PlanError, match=r'zone; as "datetime64\[us\]" in types='):
        fl.from_table(zones)
    found = fl.from_table(zones, types={"v": "datetime64[us]"}).to_numpy()["v"]
    assert found.tolist() == [NOON.replace(hour=3), NOON]


def test_a_set_in_a_cell_has_one_order_in_every_process():
    frame = pd.DataFrame({"v": objects(set("feedline"))})
    assert fl.from_table(frame).peek()["v"].tolist() == list("defiln")


IDS = {
    "Int64": pd.Series([LONG, LONG, LONG + 1, LONG + 1, None], dtype="Int64"),
    "category": pd.Series(pd.Categorical.from_codes([0, 0, 1, 1, -1], [LONG, LONG + 1])),
    "Polars": pl.Series([LONG, LONG, LONG + 1, LONG + 1, None]),
    "Arrow": pa.chunked_array([[LONG, LONG], [LONG + 1, LONG + 1, None]]),
    "frame": pd.DataFrame({"id": [LONG, LONG, LONG + 1, LONG + 1, 0], "share": 0.5}),
    "Polars frame": pl.DataFrame({"id": [LONG, LONG, LONG + 1, LONG + 1, 0], "share": 0.5}),
    "Arrow table": pa.table({"id": [LONG, LONG, LONG + 1, LONG + 1, 0], "share": [0.5] * 5}),
    "lists": [[LONG, 0.5], [LONG, 0.5], [LONG + 1, 0.5], [LONG + 1, 0.5], [0, 0.5]],
    "arrays": [*np.array([[LONG], [LONG], [LONG + 1], [LONG + 1]]), np.array([0.5])],
}


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_long_identifiers_are_never_rounded(ids):
    assert fl.range(5).windows(2, groups=ids).to_numpy().tolist() == [[0, 1], [2, 3]]
    with pytest.raises(fl.PlanError, match=f"would round {LONG}|too large"):
        fl.from_arrays(ids)
    with pytest.raises(fl.DataError, match=f"would round {LONG}"):
        fl.range(1).map(lambda _: ids).peek()


def test_numbers_that_floats_hold_are_not_refused():
    for column in (pd.Series([2**60, None], dtype="Int64"), pl.Series([2.0**60, None])):
        np.testing.assert_equal(fl.from_arrays(column).to_numpy(), [2.0**60, NAN])
    assert fl.from_arrays([[2**63 + 1], [1]]).to_numpy().tolist() == [[2**63 + 1], [1]]


def test_a_long_key_with_a_fraction_of_zeros(tmp_path):
    table = pa.table({"v": pa.array([Decimal(LONG), Decimal(2)], pa.decimal128(38, 9))})
    pq.write_table(table, path := tmp_path / "t.parquet")
    for read in (lambda **o: fl.from_table(table, **o), lambda **o: fl.read_parquet(path, **o)):
        assert cured(read)["v"].tolist() == [LONG, 2]
        assert read(types={"v": "float64"}).to_numpy()["v"].tolist() == [2.0**60, 2]


def test_the_cure_for_one_field_of_a_struct_keeps_the_others():
    table = pa.table({"v": [{"id": LONG, "n": [1]}, {"id": None, "n": []}]})
    found = cured(lambda **o: fl.from_table(table, **o))
    assert values(found["v"]) == {"id": [str(LONG), None], "n": [[1], []]}


class Variable:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize(
    "wrap", [Variable, lambda a: [np.zeros(2), a], lambda a: fl.Ragged(a, [0, 2])]
)
def test_masked_entries_never_pass_for_data(wrap):
    with pytest.raises(fl.FeedlineError, match="masked"):
        fl.from_arrays(wrap(np.ma.masked_equal([1.0, -999.0], -999)))
    found = fl.from_arrays(wrap(np.ma.masked_equal([1.0, 2.0], -999))).to_numpy()
    assert np.ravel(values(found))[-2:].tolist() == [1, 2]


@pytest.mark.parametrize(
    "text",
    [["a", NAN], pd.Series(["a", None], dtype="category"), pd.array(["a", None], dtype="string")],
)
def test_missing_text_is_none(text):
    assert fl.from_arrays(text).to_numpy().tolist() == ["a", None]
    assert fl.range(1).map(lambda _: text).peek().tolist() == ["a", None]


def test_times_are_no_numbers_in_a_matrix():
    with pytest.raises(fl.PlanError, match=r"column 't' is Datetime.*from_table"):
        fl.from_arrays(pl.DataFrame({"t": [NOON], "x": [0.5]}))


def test_arrow_as_a_sequence():
    assert fl.from_sequence(pa.array([LONG, 2])).to_numpy().tolist() == [LONG, 2]
    assert list(map(values, fl.from_sequence(pa.array([["a"], ["b", "c"]])))) == [["a"], ["b", "c"]]
    with pytest.raises(fl.PlanError, match="from_table"):
        fl.from_sequence(pa.record_batch({"a": [1], "b": [2]}))


@pytest.mark.parametrize(
    ("results", "spec", "wanted"),
    [
        ([[], [[1, 2]]], fl.Spec((None, 2), "int8"), [[], [[1, 2]]]),
        ([[], [["a"]]], fl.Spec((None, 1), str), [[], [["a"]]]),
        ([None, 1, pd.NA, Decimal("0.5")], fl.Spec((), "float32"), [NAN, 1, NAN, 0.5]),
        ([[1, None], [None, None]], fl.Spec((2,), "float32"), [[1, NAN], [NAN, NAN]]),
        ([Decimal(LONG)], fl.Spec((), "int64"), [LONG]),
        (["a", NAN, pd.NA], fl.Spec((), str), ["a", None, None]),
        ([pd.Timestamp(NOON), None, NOON], fl.Spec((), "M8[s]"), [NOON, None, NOON]),
        ([[1.5]], fl.Spec((1,), ml_dtypes.bfloat16), [[1.5]]),
        ([ml_dtypes.bfloat16(1.5)], fl.Spec((), "float32"), [1.5]),
    ],
)
def test_a_declared_spec_converts_what_it_can_hold(results, spec, wanted):
    rows = fl.from_sequence([{"v": result} for result in results], spec={"v": spec})
    batch = rows.batch(len(results)).peek()["v"]
    assert batch.dtype == spec.dtype
    np.testing.assert_equal(values(batch), wanted)


@pytest.mark.parametrize(
    ("result", "spec"),
    [
        ([], fl.Spec((1, 2), "int8")),
        (None, fl.Spec((), "int64")),
        (Decimal("0.5"), fl.Spec((), "int64")),
        (NOON, fl.Spec((), "M8[D]")),
        ("1", fl.Spec((), "float32")),
    ],
)
def test_a_declared_spec_changes_no_value(result, spec):
    with pytest.raises(fl.DataError, match="does not fit"):
        fl.from_sequence([{"v": result}], spec={"v": spec}).peek()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_the_numbers_of_ml_dtypes_are_numbers(name):
    numbers = np.array([2, 4, 2, 4]).astype(getattr(ml_dtypes, name))
    rows = fl.from_arrays({"a": numbers, "kind": numbers, "y": numbers})
    assert rows.as_supervised("y").to_numpy()[0].tolist() == [[2, 2], [4, 4]] * 2
    encoder = fl.Encoder.fit(rows, target="y", categorical="kind")
    x, y = rows.encode(pickle.loads(pickle.dumps(encoder))).as_supervised("y").to_numpy()
    assert (x.tolist(), y.tolist()) == ([[-1, 1, 0], [1, 0, 1]] * 2, [2, 4, 2, 4])
    assert sorted(rows.split(test=2, stratify="y").test.to_numpy()["a"].tolist()) == [2, 4]


@pytest.mark.slow
def test_tensors_that_numpy_does_not_take_by_itself():
    import torch

    half = torch.tensor([[1.5, 2.0]], dtype=torch.bfloat16, requires_grad=True)
    for rows in (fl.from_arrays(half), fl.from_arrays(list(half)), fl.from_sequence(half)):
        found = rows.to_numpy()
        assert (found.dtype, found.tolist()) == (ml_dtypes.bfloat16, [[1.5, 2]])
    assert fl.from_arrays(torch.tensor([1j]).conj()).peek() == -1j
    with pytest.raises(fl.PlanError, match="to_dense"):
        fl.from_arrays(torch.eye(2).to_sparse())


def test_a_null_among_the_categories_of_an_arrow_matrix():
    table = pa.table({"a": pa.array([5, None]).dictionary_encode(), "b": [1, 2]})
    np.testing.assert_equal(fl.from_arrays(table).to_numpy(), [[5, 1], [NAN, 2]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.from_arrays([np.datetime64("9999"), np.datetime64(1, "ns")]), "hold 9999"),
        (lambda: fl.from_arrays([[np.ma.masked_equal([1, 2], 2)]]), "masked"),
        (lambda: fl.Ragged([LONG, 0.5], [0, 2]), "would round"),
        (lambda: fl.range(2).windows(1, groups=(1, "1")), "mixes text"),
        (lambda: fl.Ragged(np.ones(1, ml_dtypes.int4), [0, 1]).to_padded(padding_value=9), "9"),
        (lambda: fl.from_arrays(np.ones((1, 1), ml_dtypes.int4)).padded_batch(1, 2, 9), "9"),
    ],
)
def test_what_numpy_would_change_in_silence(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build()


def test_bins_and_periods_say_which_rows_belong_together():
    frame = pd.DataFrame({"x": [1, 2, 8, 9], "bin": pd.cut([1, 2, 8, 9], 2)})
    test = fl.from_table(frame).split(test=2, stratify="bin").test.to_numpy()
    assert sorted(test["x"] > 5) == [False, True]
    months = pd.Series(pd.PeriodIndex(["2020-01", "2020-02", "2020-03", "2020-09"], freq="M"))
    assert fl.range(4).windows(2, time=months).to_numpy().tolist() == [[0, 1], [1, 2]]


def test_long_classes_come_back_from_their_indices():
    rows = fl.from_arrays({"y": np.array([1, 2**63 + 1], np.uint64)})
    encoder = fl.Encoder.fit(rows, target="y", categorical="y")
    assert encoder.inverse([1, 0]).tolist() == [2**63 + 1, 1]
