import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import feedline as fl
from feedline._runtime.read_ahead import BLOCK_BYTES, read_blocks
from feedline._runtime.run import Iteration
from tests.contract.checks import check_contract, values

NAN = np.nan
CUBE = np.arange(18).reshape(3, 2, 3)
TENSOR = pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE)
FLIPPED = pa.ExtensionArray.from_storage(
    pa.fixed_shape_tensor(pa.int64(), [2, 3], permutation=[1, 0]), TENSOR.storage
)
NOON = dt.datetime(2024, 1, 2, 12)
TYPES = [
    (pa.array([1, 2, 3], pa.uint8()), "uint8", [1, 2, 3]),
    (pa.array([1, None, 3], pa.int8()), "float64", [1, NAN, 3]),
    (pa.array([True, False, True]), "bool", [True, False, True]),
    (pa.array([True, None, False]), "float64", [1, NAN, 0]),
    (pa.array([0.5, None, 2], pa.float32()), "float32", [0.5, NAN, 2]),
    (pa.nulls(3), "float64", [NAN] * 3),
    (pa.array(["é", None, ""], pa.string_view()), "str", ["é", None, ""]),
    (pa.array([b"a\0", None, b"\xff\0"], pa.binary(2)), "bytes", [b"a\0", None, b"\xff\0"]),
    (pa.array(["a", None, "a"]).dictionary_encode(), "str", ["a", None, "a"]),
    (pa.array([7, None, 7]).dictionary_encode(), "float64", [7, NAN, 7]),
    (pa.RunEndEncodedArray.from_arrays([2, 3], [5, 6]), "int64", [5, 5, 6]),
    (pa.array([Decimal("0.10"), None, Decimal("19.99")]), "float64", [0.1, NAN, 19.99]),
    (pa.array([Decimal(2**60 + 1)] * 3), "int64", [2**60 + 1] * 3),
    (pa.array([NOON, None, NOON], pa.timestamp("s", "UTC")), "datetime64[s]", [NOON, None, NOON]),
    (pa.array([NOON.date(), None, None]), "datetime64[D]", [NOON.date(), None, None]),
    (pa.array([dt.time(1)] * 3, pa.time32("s")), "timedelta64[s]", [dt.timedelta(hours=1)] * 3),
    (pa.array([[1], None, [2, 3]]), "int64[None]", [[1], [], [2, 3]]),
    (pa.array([[1], [], [None, 3]]), "float64[None]", [[1], [], [NAN, 3]]),
    (pa.array([[["a"], None], [], [[None]]]), "str[None, None]", [[["a"], []], [], [[None]]]),
    (
        pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
        "float64[2]",
        [[1, 2], [NAN, NAN], [3, 4]],
    ),
    (
        pa.array([[[1, 2]], [], [[3, 4]]], pa.list_(pa.list_(pa.int8(), 2))),
        "int8[None, 2]",
        [[[1, 2]], [], [[3, 4]]],
    ),
    (TENSOR, "int64[2, 3]", CUBE.tolist()),
    (FLIPPED, "int64[3, 2]", CUBE.transpose(0, 2, 1).tolist()),
]


@pytest.mark.parametrize(("array", "spec", "wanted"), TYPES, ids=[str(t[0].type) for t in TYPES])
def test_each_type_whole_and_in_chunks(array, spec, wanted):
    for column in (array, pa.chunked_array([array[:1], array[1:1], array[1:]])):
        table = fl.from_table(pa.table({"v": column}))
        assert str(table.element_spec["v"]) == spec
        np.testing.assert_equal(values(table.to_numpy()["v"]), wanted)
        np.testing.assert_equal(values(table.subset([2, 0]).to_numpy()["v"]), wanted[::-2])


def test_structs_and_maps_are_dicts():
    pairs = pa.array([[("z", 0)], [("a", 1), ("b", 2)], None], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"s": [None, {"x": 1}, None], "l": [[], [{"x": 1}, {"x": 2}], []], "m": pairs})
    wanted = {
        "s": {"x": [1, NAN]},
        "l": {"x": [[1, 2], []]},
        "m": {"key": [["a", "b"], []], "value": [[1, 2], []]},
    }
    np.testing.assert_equal(values(fl.from_table(table[1:]).to_numpy()), wanted)


def test_a_type_without_a_dtype_can_be_left_out():
    table = pa.table({"a": [1], "gap": [pa.MonthDayNano([1, 2, 3])]})
    with pytest.raises(fl.DataError, match=r"'gap' .* month_day_nano_interval"):
        fl.from_table(table)
    assert values(fl.from_table(table, columns=["a"]).peek()) == {"a": 1}


@pytest.mark.parametrize(
    ("column", "spec", "message"),
    [
        ([1, 300], "int8", "300"),
        ([1, -1], "uint64", "-1"),
        ([1, 1.5], "int64", "1.5"),
        ([1, 2.0**63], "int64", "9.2"),
        ([1, None], "int64", "missing"),
        ([1, 2], "bool", "2"),
        ([1, 1e300], "float32", "1e"),
        ([1, 2**63 - 1], "float64", "9223372036854775807"),
        (["1", "one"], "float32", "'one'"),
        ([b"a", b"\xff"], str, "b'"),
        ([NOON.replace(hour=0), NOON], "datetime64[D]", "2024-01-02 12"),
        ([[1, 2], [3]], fl.Spec((2,), "int64"), "a list of 1 values"),
        ([[1, 2], [3, None]], fl.Spec((None,), "int64"), "missing"),
    ],
)
def test_a_schema_never_changes_a_value(column, spec, message):
    table = fl.from_table(pa.table({"v": column}), schema={"v": spec})
    assert table.take(1).to_numpy()["v"].dtype == table.element_spec["v"].dtype
    with pytest.raises(fl.DataError, match=f"'v' is {message}.* in row 1 of from_table"):
        table.to_numpy()


RECORDS = [{"n": i, "s": None if i == 2 else f"w{i % 3}", "l": [i] * (i % 3)} for i in range(7)]


@pytest.mark.parametrize(
    "make",
    [
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        lambda rows: pa.concat_tables(
            pa.Table.from_pylist(rows)[i : i + 2] for i in range(0, 7, 2)
        ),
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).astype({"s": "category", "n": "Int64"}),
        pl.DataFrame,
        lambda rows: pl.DataFrame(rows).cast({"s": pl.Categorical}),
    ],
)
def test_contract(make):
    table = make(RECORDS)
    seen = check_contract(lambda: fl.from_table(table).shuffle(seed=0))
    assert sorted(map(values, seen), key=lambda row: row["n"]) == RECORDS


def test_pandas_indexes_and_odd_columns():
    frame = pd.DataFrame({0: [1, 2], "p": pd.period_range("2024-01", periods=2, freq="M")})
    assert list(fl.from_table(frame.iloc[[1, 0]]).element_spec) == ["0", "p"]
    assert fl.from_table(frame.set_index("p")).peek()["p"] == np.datetime64("2024-01-01")
    timed = frame.set_axis(pd.date_range("2024-05-06", periods=2))
    assert fl.from_table(timed).peek()["index"] == np.datetime64("2024-05-06")
    with pytest.raises(fl.PlanError, match="column 'mixed'"):
        fl.from_table(frame.assign(mixed=[1, "a"]))
    with pytest.raises(fl.DataError, match="2 columns named 'a'"):
        fl.from_table(frame.set_axis(["a", "a"], axis=1))


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"a": [1]}, "from_arrays"),
        (pl.LazyFrame({"a": [1]}), "collect"),
        (pd.Series([1]), "to_frame"),
    ],
)
def test_what_is_no_table(table, advice):
    with pytest.raises(fl.PlanError, match=advice):
        fl.from_table(table)


@pytest.mark.slow
def test_no_table_library_is_imported():
    code = (
        "import sys, feedline as fl; assert 'pyarrow' not in sys.modules; import pyarrow as pa\n"
        "fl.from_table(pa.table({'a': pa.nulls(1)})).peek()\n"
        "assert not {'polars', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return pytest.importorskip("datasets")


@pytest.mark.slow
def test_hugging_face_rows_come_as_the_dataset_shows_them(datasets):
    whole = datasets.Dataset.from_list(RECORDS)
    chosen = whole.shuffle(seed=1).filter(lambda row: row["n"] != 3).select([4, 0, 0, 2])
    for table in (whole, chosen, whole.select(range(2, 5)), chosen.rename_column("n", "m")):
        assert list(map(values, check_contract(lambda t=table: fl.from_table(t)))) == list(table)
    assert list(fl.from_table(whole.with_format("numpy", columns=["s"])).peek()) == ["s"]
    with pytest.raises(fl.PlanError, match="transform"):
        fl.from_table(whole.with_transform(lambda batch: batch))
    with pytest.raises(fl.PlanError, match="splits"):
        fl.from_table(whole.train_test_split(2))
    features = datasets.Features({"c": datasets.Array2D((2, 3), "int32")})
    cubes = fl.from_table(datasets.Dataset.from_dict({"c": CUBE}, features=features))
    assert values(cubes.subset([2, 1]).to_numpy()["c"]) == CUBE[:0:-1].tolist()
    assert cubes.element_spec["c"] == fl.Spec((2, 3), "int32")


@pytest.mark.slow
def test_a_memory_mapped_dataset_is_not_copied(datasets, tmp_path):
    count = 20_000
    columns = {"n": range(count), "t": [f"{i:500}" for i in range(count)]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    mapped = datasets.load_from_disk(tmp_path / "saved").shuffle(seed=0)
    before = pa.total_allocated_bytes()
    table = fl.from_table(mapped)
    batch = table.batch(100).peek()
    assert pa.total_allocated_bytes() - before < 500_000
    assert values(batch) == mapped[:100]


@pytest.mark.parametrize("kind", ["ragged", "lists", "binary"])
def test_large_rows_after_small_ones_are_not_copied_all_at_once(kind):
    offsets = np.cumsum([0] + [1] * 900 + [100_000] * 600)
    content = np.zeros(offsets[-1], np.uint8)
    if kind == "ragged":
        rows = fl.from_arrays({"v": fl.Ragged(content, offsets)})
    else:
        column = pa.LargeListArray.from_arrays(offsets, content)
        if kind == "binary":
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
            column = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
        rows = fl.from_table(pa.table({"v": pa.chunked_array([column[:7], column[7:]])}))
    blocks = read_blocks(rows._plan, Iteration(), 0, 0)
    sizes = [sum(len(row["v"]) for row in block) for block in blocks]
    assert sum(sizes) == offsets[-1]
    assert max(sizes) <= 2 * BLOCK_BYTES
