import gc
import pickle
import warnings
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._formats.arrow import parquet_file
from feedline._formats.arrow.parquet_file import opened
from tests.contract.checks import check_contract, plain, values
from tests.storage.web_server import web_server

BOTH = pytest.mark.parametrize("streaming", [False, True])


def written(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def flip(path, column, group=0):
    chunk = pq.read_metadata(path).row_group(group).column(column)
    content = bytearray(path.read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size - 3] ^= 4
    path.write_bytes(content)


CHECKED = {"write_page_checksum": True, "use_dictionary": False, "compression": "none"}


@BOTH
def test_real_files(real_data, expected, streaming):
    answers = {name: a for name, a in expected.items() if a.get("format") == "parquet"}
    assert len(answers) >= 4
    for name, answer in answers.items():
        data = fl.read_parquet(real_data / name, streaming=streaming).to_numpy()
        columns = list(data.values())
        assert list(data) == answer["columns"]
        assert {len(column) for column in columns} == {answer["rows"]}
        for i, total in answer["numeric_sums"].items():
            assert np.nansum(columns[int(i)], dtype=float) == pytest.approx(total)
        for i, column in enumerate(columns):
            if (lists := answer.get("lists", {}).get(str(i))) is None:
                assert pd.isna(column).sum() == answer["missing"][str(i)]
            else:
                assert column.lengths.tolist() == [n or 0 for n in lists["lengths"]]
                assert pd.isna(column.values).sum() == lists["null_items"]


@pytest.mark.parametrize("how", ["memory", "cache", "stream"])
def test_contract(tmp_path, monkeypatch, how):
    monkeypatch.setattr(parquet_file, "_MOST_ROWS", 3)
    if how == "cache":
        monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    for part in range(2):
        ids = range(7 * part, 7 * part + 7)
        columns = {
            "id": ids,
            "word": [None if i % 3 == 0 else f"é{i}" for i in ids],
            "more": [{"list": [i] * (i % 3), "at": pd.Timestamp(i)} for i in ids],
        }
        written(tmp_path / f"{part}.parquet", columns, row_group_size=4)
    batches = check_contract(
        lambda: fl.read_parquet(tmp_path, streaming=how == "stream").shuffle(4, seed=0).batch(3)
    )
    pairs = [p for b in batches for p in zip(b["id"], b["more"]["list"].to_list(), strict=True)]
    assert sorted(pairs) == [(i, [i] * (i % 3)) for i in range(14)]


@BOTH
@pytest.mark.parametrize("statistics", [True, False])
def test_a_late_null_decides_the_dtype_of_every_block(tmp_path, streaming, statistics):
    columns = {"a": [1, 2, 3, None], "b": [1, 2, 3, 4], "c": [[1], [], None, [2]]}
    columns["d"] = [[1], [2], [3], [None]]
    path = written(tmp_path / "t.parquet", columns, row_group_size=2, write_statistics=statistics)
    first = fl.read_parquet(path, streaming=streaming).peek()
    assert [str(v.dtype) for v in first.values()] == ["float64", "int64", "int64", "float64"]


def test_only_the_columns_used_are_read(tmp_path):
    columns = {"a": np.arange(99), "b": np.arange(99.0), "c": np.arange(99.0)}
    flip(path := written(tmp_path / "t.parquet", columns, **CHECKED), column=2)
    table = fl.read_parquet(path)
    assert len(table) == 99
    assert table.state_dict()
    train = table.split(test=0.1, stratify=np.arange(99) % 2).train.shuffle(seed=0).batch(5)
    assert train.select("a").to_numpy()["a"].size == 89
    encoded = table.encode(fl.Encoder.fit(table, target="a", drop="c"))
    assert encoded.as_supervised("a").to_numpy()[0].shape == (99, 1)
    assert table.as_supervised("a", features=["b"]).to_numpy()[0].shape == (99, 1)
    with pytest.raises(
        fl.DataError, match=r"Row group 0 of .*t.parquet is damaged.*(CRC|checksum)"
    ):
        table.peek()


def test_a_damaged_row_group_is_skipped_and_counted(tmp_path):
    path = written(tmp_path / "t.parquet", {"a": np.arange(30)}, row_group_size=10, **CHECKED)
    flip(path, column=0, group=1)
    table = fl.read_parquet(path, on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="from row 10 to row 19"):
        assert [row["a"] for row in table] == [*range(10), *range(20, 30)]
    assert table.skipped == 10
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.FeedlineWarning)
        check_contract(lambda: fl.read_parquet(path, on_error="skip").batch(4))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b[:-20], "cut short"),
        (lambda b: b"", "is empty"),
        (lambda b: b"a,b\n1,2\n", "not a Parquet file"),
        (lambda b: b[:-8] + (2**32 - 9).to_bytes(4, "little") + b[-4:], "footer is damaged"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    bad = written(tmp_path / "bad.parquet", {"a": [1]})
    written(tmp_path / "good.parquet", {"a": [2]})
    bad.write_bytes(damage(bad.read_bytes()))
    with pytest.raises(fl.DataError, match=f"bad.parquet.*{message}"):
        fl.read_parquet(tmp_path)
    with pytest.warns(fl.FeedlineWarning, match="bad.parquet"):
        assert fl.read_parquet(tmp_path, on_error="skip").to_numpy()["a"].tolist() == [2]


@pytest.mark.slow
def test_any_flipped_bit_is_an_error_of_ours_or_is_readable(tmp_path):
    columns = {"a": [1, None, 3] * 3, "s": ["x", "yy", None] * 3, "l": [[1], [], [2, 3]] * 3}
    path = written(tmp_path / "t.parquet", columns, store_schema=False, **CHECKED)
    content, refused = path.read_bytes(), 0
    for position in range(len(content)):
        changed = bytearray(content)
        changed[position] ^= 1 << position % 8
        path.write_bytes(changed)
        try:
            fl.read_parquet(path).to_numpy()
        except fl.DataError as error:
            refused += "t.parquet" in str(error)
    assert refused > len(content) // 4


@BOTH
def test_files_whose_schemas_differ(tmp_path, streaming):
    written(tmp_path / "0.parquet", {"a": pa.array([1], pa.int8()), "b": [1], "c": ["x"]})
    written(tmp_path / "1.parquet", {"new": [True], "b": [0.5], "a": [300]})
    table = fl.read_parquet(tmp_path, streaming=streaming)
    data = table.to_numpy()
    assert values(data["a"]) == [1, 300]
    assert values(data["b"]) == [1, 0.5]
    assert values(data["c"]) == ["x", None]
    np.testing.assert_equal(data["new"], [np.nan, 1])
    assert "files that lack them: c, new" in table.explain()
    written(tmp_path / "2.parquet", {"a": ["word"]})
    with pytest.raises(fl.DataError, match=r"'a' is text in .*2.parquet, but int64 before"):
        fl.read_parquet(tmp_path, streaming=streaming)
    as_text = fl.read_parquet(tmp_path, types={"a": str}, streaming=streaming)
    assert values(as_text.to_numpy()["a"]) == ["1", "300", "word"]


@BOTH
def test_partition_folders_become_columns(tmp_path, streaming):
    root = tmp_path / "run=7" / "table"
    table = pa.table({"x": [1, 2, 3], "year": [2024] * 3, "zip": ["08123", "a/b", None]})
    pq.write_to_dataset(table, root, partition_cols=["year", "zip"])
    for paths in (root, f"{root}/**/*.parquet"):
        rows = map(values, fl.read_parquet(paths, streaming=streaming))
        assert sorted(rows, key=lambda row: row["x"]) == table.to_pylist()
    years = fl.read_parquet(root, streaming=streaming).select("year").to_numpy()
    assert values(years) == {"year": [2024] * 3}
    (root / "_delta_log").mkdir()
    (root / "_delta_log" / "0.json").write_text("{}")
    with pytest.raises(fl.PlanError, match="Delta Lake"):
        fl.read_parquet(root)


@BOTH
def test_long_integers_never_lose_digits(tmp_path, streaming):
    path = written(tmp_path / "t.parquet", {"id": [None, 2**53 + 1]})
    with pytest.raises(fl.DataError, match=r"9007199254740993 in row 1 of .*t.parquet"):
        fl.read_parquet(path, streaming=streaming).to_numpy()
    as_text = fl.read_parquet(path, types={"id": str}, streaming=streaming).to_numpy()
    assert values(as_text) == {"id": [None, "9007199254740993"]}


def test_far_dates_in_int96_do_not_wrap_round(tmp_path):
    times = np.array(["2020-01-01", "9999-12-31"], "datetime64[us]")
    path = written(
        tmp_path / "t.parquet",
        {"t": times},
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    with pytest.raises(fl.DataError, match=r"9999-12-31.* in row 1"):
        fl.read_parquet(path).to_numpy()
    assert (fl.read_parquet(path, types={"t": "datetime64[us]"}).to_numpy()["t"] == times).all()


def test_the_row_labels_of_pandas_are_no_feature(tmp_path):
    pd.DataFrame({"a": [1, 2, 3]}, index=[9, 4, 7]).to_parquet(path := tmp_path / "t.parquet")
    assert list(fl.read_parquet(path).element_spec) == ["a"]
    assert "row labels" in fl.read_parquet(path).explain()
    labels = fl.read_parquet(path, columns=["__index_level_0__"]).to_numpy()
    assert values(labels) == {"__index_level_0__": [9, 4, 7]}


@BOTH
def test_another_dataset_s_spec_serves_as_the_schema(tmp_path, streaming):
    train = fl.read_parquet(written(tmp_path / "a.parquet", {"x": [1.5], "s": [{"n": [1]}]}))
    path = written(tmp_path / "b.parquet", {"s": [{"n": []}], "x": [2]})
    test = fl.read_parquet(path, schema=train.element_spec, streaming=streaming)
    assert list(test.element_spec.items()) == list(train.element_spec.items())
    assert values(test.peek()) == {"x": 2.0, "s": {"n": []}}
    with pytest.raises(fl.PlanError, match="Did you mean 'x'"):
        fl.read_parquet(path, columns=["xx"])


@BOTH
def test_no_rows_and_odd_names(tmp_path, streaming):
    columns = {"a.b": pa.array([], pa.int8()), "a": pa.array([], pa.struct({"b": pa.string()}))}
    written(tmp_path / "0.parquet", columns)
    assert list(fl.read_parquet(tmp_path, streaming=streaming)) == []
    written(tmp_path / "1.parquet", {"a.b": [1], "a": [{"b": "x"}]})
    table = fl.read_parquet(tmp_path, streaming=streaming)
    assert values(table.peek()) == {"a.b": 1, "a": {"b": "x"}}
    assert values(table.select("a.b").peek()) == {"a.b": 1}


def test_a_plan_travels_and_notices_a_changed_file(tmp_path):
    table = fl.read_parquet(path := written(tmp_path / "t.parquet", {"a": [1], "b": [2]}))
    first = plain(table.select("a").peek())
    assert plain(fl.Dataset(pickle.loads(pickle.dumps(table._plan))).select("a").peek()) == first
    written(path, {"a": [3, 4], "b": [5, 6]})
    with pytest.raises(fl.DataError, match="has changed"):
        table.peek()


@BOTH
def test_a_far_int96_date_within_a_struct_names_a_type_for_the_whole_field(tmp_path, streaming):
    times = np.array(["2020-01-01", "1500-06-07"], "datetime64[us]")
    spans = pa.StructArray.from_arrays([[1, 2], pa.ListArray.from_arrays([0, 1, 2], times)], "nt")
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    path = written(tmp_path / "t.parquet", {"s": spans}, **options)
    with pytest.raises(fl.DataError, match=r"1500-06-07.* in row 1") as caught:
        fl.read_parquet(path, streaming=streaming).to_numpy()
    types = eval(str(caught.value).partition("types=")[2].rstrip("."))
    found = fl.read_parquet(path, types=types, streaming=streaming).to_numpy()["s"]
    assert (found["n"].tolist(), found["t"].values.tolist()) == ([1, 2], times.tolist())


@BOTH
def test_missing_lists_of_fixed_size(tmp_path, streaming):
    pairs = pa.array([[1, 2], None, [3, 4]], pa.list_(pa.float32(), 2))
    columns = {
        "tensor": pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.float32(), [2, 1]), pairs
        ),
        "wait": pa.array([1, 2, 3], pa.duration("s")),
        "kind": pa.array(list("aba")).dictionary_encode(),
    }
    found = fl.read_parquet(
        written(tmp_path / "t.parquet", columns), streaming=streaming
    ).to_numpy()
    np.testing.assert_equal(found["tensor"][..., 0], [[1, 2], [np.nan] * 2, [3, 4]])
    assert (found["wait"].dtype, found["kind"].tolist()) == ("timedelta64[s]", list("aba"))


@pytest.mark.parametrize("nested", [False, True])
def test_repeated_text_is_spelt_out_a_few_rows_at_a_time(tmp_path, monkeypatch, nested):
    monkeypatch.setattr(parquet_file, "_BATCH_BYTES", 50_000)
    texts = ["short"] * 300 + ["x" * 5000, None] * 100
    cells = [[{"role": "system", "text": text}] for text in texts] if nested else texts
    path = written(tmp_path / "t.parquet", {"v": cells})
    with opened(fl.read_parquet(path)._plan.files[0]) as reader:
        parts = [batch for _, batch in reader.batches(0, ["v"])]
    assert max(part.get_total_buffer_size() for part in parts) < 100_000
    assert pa.Table.from_batches(parts)["v"].to_pylist() == cells


@BOTH
def test_a_footer_that_leaves_the_number_of_rows_at_zero(tmp_path, streaming):
    path = written(tmp_path / "t.parquet", {"a": [5, 6, 7]})
    # The Thrift field for 3 rows, before the list of row groups.
    path.write_bytes(path.read_bytes().replace(b"\x16\x06\x19\x1c", b"\x16\x00\x19\x1c", 1))
    assert pq.read_metadata(path).num_rows == 0
    assert fl.read_parquet(path, streaming=streaming).to_numpy()["a"].tolist() == [5, 6, 7]


@pytest.mark.parametrize("plain_footer", [False, True])
def test_an_encrypted_file_is_not_called_damaged(tmp_path, plain_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

        def unwrap_key(self, wrapped, name):
            return bytes.fromhex(wrapped)

    factory, store = encryption.CryptoFactory(lambda _: Keys()), encryption.KmsConnectionConfig()
    how = encryption.EncryptionConfiguration(
        "footer", column_keys={"column": ["a"]}, plaintext_footer=plain_footer
    )
    keys = factory.file_encryption_properties(store, how)
    path = written(tmp_path / "t.parquet", {"a": [1], "b": ["x"]}, encryption_properties=keys)
    with pytest.raises(fl.DataError, match=r"is encrypted.*\n.*decryption_properties"):
        fl.read_parquet(path).to_numpy()
    if plain_footer:
        assert values(fl.read_parquet(path, columns=["b"]).peek()) == {"b": "x"}
    table = pq.read_table(path, decryption_properties=factory.file_decryption_properties(store))
    assert values(fl.from_table(table).peek()) == {"a": 1, "b": "x"}


def test_a_dropped_dataset_frees_its_columns_without_the_garbage_collector(tmp_path):
    pq.write_table(pa.table({"x": np.arange(99)}), tmp_path / "a.parquet")
    rows = fl.read_parquet(tmp_path / "a.parquet")
    summary = weakref.ref(rows._plan.summary)
    gc.disable()
    try:
        assert len(list(rows.shuffle(seed=0).batch(10))) == 10
        del rows
        assert summary() is None
    finally:
        gc.enable()


def test_windows_over_alike_columns(tmp_path, kernels):
    columns = {f"x{i}": np.arange(30.0) * i for i in range(5)}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    read, held = fl.read_parquet(tmp_path / "a.parquet"), fl.from_arrays(columns)
    assert [*map(plain, read.windows(4).batch(5))] == [*map(plain, held.windows(4).batch(5))]


def test_a_large_row_group_is_read_on_threads_and_its_damage_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_file, "_MOST_ROWS", 3000)
    ids = np.arange(20_000)
    columns = {"id": ids, **{f"x{i}": ids / (i + 1) for i in range(4)}}
    columns["t"] = np.array([None, "a", "é"], object)[ids % 3]
    path = written(tmp_path / "a.parquet", columns, write_page_checksum=True)
    np.testing.assert_equal(fl.read_parquet(path).to_numpy(), columns)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(fl.DataError, match=r"Row group 0 of .* is damaged"):
        fl.read_parquet(path).peek()


def test_a_later_job_plans_remote_files_without_parsing_their_footers(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    table = pa.table(
        {"n": [1, None, 3], "s": [{"t": ["a"]}] * 3, "d": np.arange(3).astype("M8[ms]")}
    )
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=1, write_statistics=False)
    with web_server() as web:
        urls = web.put_files([tmp_path / "t.parquet"])
        first = fl.read_parquet(urls)
        with monkeypatch.context() as patch:
            patch.setattr(pq, "ParquetFile", None)
            later = fl.read_parquet(urls)
        assert (len(later), later.element_spec) == (3, first.element_spec)
        np.testing.assert_array_equal(later.to_numpy()["n"], [1, np.nan, 3])
        assert fl.read_parquet(urls, types={"n": str}).to_numpy()["n"].tolist() == ["1", None, "3"]
