"""Unusual dtypes, through array files and the column store."""

from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline._storage.column_store import open_store
from feedline._storage.column_writer import ColumnWriter

ml_dtypes = pytest.importorskip("ml_dtypes")

NUMPYS_OWN = [
    ">i4",
    ">c8",
    ">m8[s]",
    np.longdouble,
    np.dtype([("a", "u1"), ("b", ">f8")], align=True),
    [("a", ">i2", (2,)), ("n", [("p", ">u4")])],
    [(("Title", "a"), "i2")],
]
EXTENSIONS = [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]


def assert_same(found, array):
    """But for byte order, and the padding of records."""
    assert found.dtype.isnative
    assert np.can_cast(array.dtype, found.dtype, "equiv")
    assert (found == array).all()


@pytest.mark.parametrize(
    "dtype", [*NUMPYS_OWN, *EXTENSIONS, [("a", EXTENSIONS[0], 2), ("b", "i1")]]
)
def test_the_column_store_keeps_a_dtype(tmp_path, dtype):
    writer, array = ColumnWriter(lambda: tmp_path, 0), np.arange(6).astype(dtype)
    writer.append(array)
    assert_same(writer.finish().columns.take(np.arange(6)), array)


def test_a_stored_sample_of_each_spelling_of_a_dtype_opens():
    columns = open_store(Path(__file__).parent / "stored" / "dtypes-1").columns
    for name, dtype in {
        "narrow": "bfloat16",
        "records": [("a", "bfloat16", 2), ("b", "i1")],
    }.items():
        assert_same(columns[name].take(np.arange(6)), np.arange(6).astype(dtype))


@pytest.mark.parametrize("dtype", [*NUMPYS_OWN, *EXTENSIONS[:2], "V8"])
def test_array_files_keep_a_dtype(tmp_path, streaming, dtype):
    array = np.arange(6).astype(dtype)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "b.npz", x=array)
    assert_same(fl.read_numpy(tmp_path / "a.npy", streaming=streaming).to_numpy(), array)
    assert_same(fl.read_numpy(tmp_path / "b.npz", streaming=streaming).to_numpy()["x"], array)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "int4"])
def test_a_type_that_the_file_does_not_tell_must_be_named(tmp_path, name):
    array = np.arange(6).astype(name)
    np.savez(path := tmp_path / "a.npz", x=array, y=np.arange(6))
    for wrong in (None, "float32", "no such type"):
        with pytest.raises(fl.PlanError, match="x.npy in .*without their type(.|\n)*raw_dtype="):
            fl.read_numpy(path, raw_dtype=wrong)
    rows = fl.read_numpy(path, raw_dtype=name).to_numpy()
    assert_same(rows["x"], array)
    assert rows["y"].tolist() == list(range(6))
    assert fl.read_numpy(path, raw_dtype="V1").to_numpy()["x"].tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", EXTENSIONS)
def test_windows_keep_a_dtype(dtype):
    windows = fl.from_arrays(np.arange(3).astype(dtype)).windows(2).to_numpy()
    assert_same(windows, np.array([[0, 1], [1, 2]]).astype(dtype))
