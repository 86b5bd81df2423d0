"""What pandas and Hugging Face datasets store beside a table's columns."""

import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.contract.checks import values
from tests.formats.tables.test_from_table import datasets  # noqa: F401


@pytest.fixture(params=["arrow", "parquet", "stream"])
def read(request, tmp_path):
    """Reads an Arrow table as it is, or by way of a file."""
    numbers = itertools.count()

    def read(table, **options):
        if request.param == "arrow":
            return fl.from_table(table, **options)
        pq.write_table(table, path := tmp_path / f"{next(numbers)}.parquet", row_group_size=2)
        return fl.read_parquet(path, streaming=request.param == "stream", **options)

    return read


def test_a_named_range_index_is_a_field(read):
    frame = pd.DataFrame({"x": [0.5, 1.5, 2.5]}, pd.RangeIndex(30, 0, -10, name="depth"))
    table = pa.Table.from_pandas(frame)
    assert values(read(table).to_numpy()) == {"x": [0.5, 1.5, 2.5], "depth": [30, 20, 10]}
    assert values(read(table).select("depth").to_numpy()) == {"depth": [30, 20, 10]}
    assert "columns= can leave out: depth" in read(table).explain()
    for without in (
        read(table, columns=["x"]),
        read(table.slice(1)),
        read(pa.Table.from_pandas(frame.rename_axis(None))),
        read(table.replace_schema_metadata({"pandas": '{"index_columns": 3}'})),
    ):
        assert list(without.peek()) == ["x"]


def test_unnamed_row_labels_come_only_when_named(read):
    table = pa.Table.from_pandas(pd.DataFrame({"x": [1, 2, 3]}, [9, 4, 7]))
    assert list(read(table).element_spec) == ["x"]
    named = read(table, columns=["__index_level_0__"])
    assert values(named.to_numpy()) == {"__index_level_0__": [9, 4, 7]}


def test_periods_are_their_starts(read):
    quarters = pd.PeriodIndex(["2020Q1", None, "2021Q3"], freq="Q-MAR")
    table = pa.Table.from_pandas(pd.DataFrame({"q": quarters}))
    starts = np.array(["2019-04-01", "NaT", "2020-10-01"], "M8[D]")
    np.testing.assert_array_equal(read(table).to_numpy()["q"], starts)
    unnamed = fl.from_table(pd.DataFrame({"x": 1}, quarters))
    np.testing.assert_array_equal(unnamed.to_numpy()["index"], starts)
    assert read(table.take([0, 2]), types={"q": "int64"}).to_numpy()["q"].tolist() == [200, 206]


@pytest.mark.slow
def test_a_file_reads_alike_whatever_was_imported(datasets, tmp_path):  # noqa: F811
    grid = datasets.Array2D((None, 2), "int8")
    features = datasets.Features({"s": {"grid": grid}})
    grids = datasets.Dataset.from_dict({"s": [{"grid": [[1, 2]]}]}, features)
    grids.to_parquet(tmp_path / "grid.parquet")
    months = pa.array(pd.period_range("2020-02", periods=1, freq="M").array)
    pq.write_table(pa.table({"s": pa.StructArray.from_arrays([months], ["m"])}), tmp_path / "m.pq")
    code = (
        "import pickle, feedline as fl, pyarrow.parquet as pq\n"
        "tables = [pq.read_table(name) for name in ('grid.parquet', 'm.pq')]\n"
        "sources = [fl.read_parquet('m.pq'), fl.read_parquet('grid.parquet')]\n"
        "for ds in [*sources, *map(fl.from_table, tables[::-1])]:\n"
        "    ds = fl.Dataset(pickle.loads(pickle.dumps(ds._plan)))\n"
        "    print(*ds.element_spec['s'].values(), *ds.peek()['s'].values())"
    )
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    lines = run.stdout.splitlines()
    assert lines[1::2] == ["int8[None, 2] [[1 2]]"] * 2, run.stderr
    assert all(" 2020-02-01T00" in line for line in lines[::2])


def labelled(**classes):
    features = {name: {"_type": "ClassLabel", "names": names} for name, names in classes.items()}
    stated = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"x": [1, 2], **{name: [0, 1] for name in classes}}, metadata=stated)


def test_class_names_are_those_of_the_label(read):
    pets, sizes = ["cat", "dog"], ["small", "large"]
    assert read(labelled(kind=pets)).shuffle(2).batch(2).class_names == pets
    assert read(labelled(size=sizes, label=pets)).class_names == pets
    assert read(labelled(size=sizes, kind=pets), columns=["x", "size"]).class_names == sizes
    assert read(labelled(kind=pets), schema={"kind": "int64"}).class_names == pets
    assert not hasattr(read(labelled(size=sizes, kind=pets)), "class_names")
    assert not hasattr(read(labelled(kind=pets), types={"kind": "int64"}), "class_names")


def test_files_must_number_their_classes_alike(tmp_path):
    pq.write_table(labelled(label=["cat", "dog"]), tmp_path / "0.parquet")
    pq.write_table(labelled(label=["cat", "dog", "eel"]), tmp_path / "1.parquet")
    assert fl.read_parquet(tmp_path).class_names == ["cat", "dog", "eel"]
    pq.write_table(labelled(label=["dog", "cat"]), tmp_path / "2.parquet")
    with pytest.raises(fl.DataError, match=r"Class 0 .* 'dog' in .*2.parquet.\n.*types="):
        fl.read_parquet(tmp_path)
    assert len(fl.read_parquet(tmp_path, types={"label": "int64"})) == 6


@pytest.mark.slow
def test_hugging_face_labels_and_columns(datasets, tmp_path):  # noqa: F811
    tags = datasets.List(datasets.ClassLabel(names=["O", "NAME"]))
    features = datasets.Features({"id": datasets.Value("int64"), "tags": tags})
    rows = datasets.Dataset.from_dict({"id": [2**60 + 1, None], "tags": [[1], [0, 1]]}, features)
    rows.to_parquet(tmp_path / "t.parquet")
    for ds in (fl.from_table(rows.rename_column("tags", "t")), fl.read_parquet(tmp_path)):
        assert pickle.loads(pickle.dumps(ds._plan)).class_names == ("O", "NAME")
    assert values(fl.from_arrays(rows.select([1, 0])["tags"]).to_numpy()) == [[0, 1], [1]]
    with pytest.raises(fl.PlanError, match=str(2**60 + 1)):
        fl.from_arrays(rows["id"])
    shuffled = datasets.Dataset.from_pandas(pd.DataFrame({"x": [1, 2, 3]}, [9, 4, 7]))
    assert list(fl.from_table(shuffled).element_spec) == ["x"]


def test_the_schema_of_training_reads_rows_without_the_target(read):
    train = fl.from_table(pa.table({"zip": ["01", "02"], "x": [0.5, 1.5], "y": [0, 1]}))
    encoder = fl.Encoder.fit(train, target="y")
    new = read(pa.table({"x": [1], "zip": ["02"], "note": ["a"]}), schema=train.element_spec)
    assert values(new.peek()) == {"zip": "02", "x": 1.0}
    assert "not in the data: y" in new.explain()
    assert new.encode(encoder).as_supervised(None).to_numpy().tolist() == [[0, 1, 0]]
    for wrong in (pa.table({"x": [1], "zipp": ["02"]}), pa.table({"other": [1]})):
        with pytest.raises(fl.PlanError, match="no field 'zip'"):
            read(wrong, schema=train.element_spec)
