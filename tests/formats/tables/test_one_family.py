"""An argument means the same in every reader."""

import inspect

import numpy as np
import pandas as pd
import pytest

import feedline as fl
from tests.contract.checks import values
from tests.storage.samples import tar_bytes

FRAME = pd.DataFrame({"id": [1, 2], "x": [0.5, 1.5], "town": ["Ely", "Rye"]})
TABLES = ["csv", "parquet", "jsonl", "table"]
RECORDS = [*TABLES, "tfrecord", "webdataset"]


@pytest.fixture
def read(tmp_path):
    FRAME.to_csv(tmp_path / "csv", index=False)
    FRAME.to_parquet(tmp_path / "parquet")
    FRAME.to_json(tmp_path / "jsonl", orient="records", lines=True)
    fl.write_tfrecord(fl.from_table(FRAME), tmp_path / "tfrecord")
    members = [(f"{n}.{key}", str(FRAME[key][n]).encode()) for n in range(2) for key in FRAME]
    (tmp_path / "webdataset").write_bytes(tar_bytes(members))

    def read(kind, streaming=None, **options):
        if kind == "table":
            return fl.from_table(FRAME, **options)
        return getattr(fl, f"read_{kind}")(tmp_path / kind, streaming=streaming, **options)

    return read


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", RECORDS)
def test_an_element_spec_gives_those_fields_and_no_others(read, kind, streaming):
    train = read("csv", columns=["town", "x"])
    validation = read(kind, streaming, schema=train.element_spec)
    assert list(validation.element_spec.items()) == list(train.element_spec.items())
    assert values(validation.to_numpy()) == {"town": ["Ely", "Rye"], "x": [0.5, 1.5]}


@pytest.mark.parametrize("kind", TABLES)
def test_types_leave_no_field_out(read, kind):
    spec = read(kind, types={"x": "float32"}).element_spec
    assert list(spec) == ["id", "x", "town"]
    assert spec["x"] == fl.Spec((), "float32")
    with pytest.raises(fl.PlanError, match="'y' in types=, but columns= leaves"):
        read(kind, columns=["x"], types={"y": "float32"})
    with pytest.raises(fl.PlanError, match="columns= and schema="):
        read(kind, columns=["x"], schema={"x": "float32"})


@pytest.mark.parametrize("kind", [*TABLES, "webdataset"])
def test_a_default_is_never_ignored(read, kind):
    with pytest.raises(fl.PlanError, match="only read_tfrecord knows default="):
        read(kind, schema={"x": fl.Feature((), "float32", default=0)})
    assert read(kind, schema={"x": fl.Feature((), "float32")}).peek() == {"x": 0.5}


@pytest.mark.parametrize("kind", sorted({*RECORDS, "matrix", "numpy", "idx"} - {"table"}))
def test_the_arguments_of_every_reader_of_files(kind):
    first, *others = inspect.signature(getattr(fl, f"read_{kind}")).parameters
    assert first == "paths"
    assert {"streaming", "storage_options"} <= set(others)


def test_windows_run_across_files_but_not_across_datasets(tmp_path):
    for name in "ab":
        FRAME.to_csv(tmp_path / f"{name}.csv", index=False)
        FRAME.to_parquet(tmp_path / f"{name}.parquet")
        np.save(tmp_path / f"{name}.npy", FRAME["x"].to_numpy())
    for reader, suffix in (
        (fl.read_csv, "csv"),
        (fl.read_parquet, "parquet"),
        (fl.read_numpy, "npy"),
    ):
        joined = reader(tmp_path / f"*.{suffix}").windows(2)
        assert len(joined) == 3
        apart = reader(tmp_path / f"a.{suffix}").concatenate(reader(tmp_path / f"b.{suffix}"))
        assert len(apart.windows(2)) == 2


@pytest.mark.parametrize("reader", [fl.read_jsonl, fl.read_parquet, fl.from_table])
def test_a_fixed_length_around_varying_ones_is_refused(reader):
    with pytest.raises(fl.PlanError, match=r"(?s)cannot read 'x'.*shape \(None, None, 3\)"):
        reader("unread", types={"x": fl.Spec((2, None, 3), "int64")})
