"""`write_tfrecord` changes no value, and leaves no half file."""

import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline._formats.tfrecord import write
from tests.contract.checks import values
from tests.formats.tfrecord.spelling import example, framed

ROWS = [{"n": n} for n in range(10)]


def written(rows, folder, **options):
    paths = fl.write_tfrecord(rows, folder / "data", overwrite=True, **options)
    return values(fl.read_tfrecord(paths).to_numpy())


def test_the_bytes_are_the_usual_spelling(tmp_path, kernels):
    fl.write_tfrecord([{"s": "é", "f": [0.5, 2.0], "i": np.array([[-1, 300]])}], tmp_path / "data")
    wanted = example(f=[0.5, 2.0], i=[-1, 300], s=["é".encode()])
    assert (tmp_path / "data").read_bytes() == framed([wanted])


def test_rows_and_columns_give_the_same_file(tmp_path):
    columns = {
        "flag": np.array([True, False, True]),
        "half": np.ones((3, 2, 2), np.float16),
        "text": np.array(["a", None, ""], object),
        "pairs": fl.Ragged(np.arange(6, dtype=np.uint8).reshape(3, 2), [0, 0, 1, 3]),
        "steps": fl.Ragged(fl.Ragged([b"a\0", b""], [0, 0, 2]), [0, 2, 2, 2]),
    }
    dataset = fl.from_arrays(columns)
    sources = {"a": dataset, "b": list(dataset), "c": dataset.map(lambda row: row)}
    files = [fl.write_tfrecord(source, tmp_path / name)[0] for name, source in sources.items()]
    assert len({Path(file).read_bytes() for file in files}) == 1
    assert values(fl.read_tfrecord(files[0]).to_numpy())["steps"] == [[[], [b"a\0", b""]], [], []]


def test_absent_and_empty_values(tmp_path):
    rows = [{"a": [], "b": None, "c": []}, {"a": [[1], []], "b": 1}, {"a": []}]
    assert written(rows, tmp_path) == {"a": [[], [[1], []], []], "b": [[], [1], []], "c": [[]] * 3}


def test_a_generator_may_reuse_its_row(tmp_path):
    def rows():
        row = {"x": np.zeros(1, int), "y": [0]}
        for n in range(9):
            row["x"][0] = row["y"][0] = n
            yield row

    assert written(rows(), tmp_path) == {"x": list(range(9)), "y": list(range(9))}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0.5, 0.5, 0.1], "record 2: .*0.1 would become 0.10000000149"),
        ([1, 2**63], "record 1: .*does not fit int64"),
        ([1, -1, 2**63], "record 2: .*does not fit int64"),
        ([2**70], "does not fit int64"),
        ([[-1, 2**63]], "does not fit"),
        ([[0.5, 2**60 + 1]], "would round 1152921504606846977"),
        ([1, 2.5], "record 1: it is float there, and int64 in record 0"),
        ([["a", 1]], "mixes text"),
        ([np.zeros((2, 3), "f"), np.zeros((3, 2), "f")], "only their first axis"),
        ([[1], [[1]]], "list of lists"),
        ([np.datetime64("2020-01-01")], "cannot hold datetime64"),
        ([1j], "cannot hold complex"),
        ([{"inner": 1}], "flat dict"),
        (["\ud800"], "UTF-8"),
        ([np.ma.masked_equal([1, 2], 2)], "masked"),
    ],
)
def test_what_would_change_is_refused(tmp_path, rows, message):
    with pytest.raises(fl.DataError, match=f"(?s)field 'x' of .*{message}"):
        written([{"x": value} for value in rows], tmp_path)
    assert os.listdir(tmp_path) == []


def test_floats_are_rounded_only_when_asked(tmp_path):
    assert written([{"x": 0.1}], tmp_path, round_floats=True) == {"x": [float(np.float32(0.1))]}
    with pytest.raises(fl.DataError, match="would become inf"):
        written([{"x": 1e300}], tmp_path, round_floats=True)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"num_shards": 3}, [4, 3, 3]),
        ({"shard_size": 5}, [5, 5]),
        ({"num_shards": 12}, [1] * 10 + [0] * 2),
    ],
)
def test_shards_keep_the_order(tmp_path, options, sizes):
    paths = fl.write_tfrecord(ROWS, tmp_path / "new" / "a.tfrecord.gz", **options)
    assert paths[1] == str(tmp_path / "new" / f"a-00001-of-{len(sizes):05}.tfrecord.gz")
    assert [len(fl.read_tfrecord(path)) for path in paths] == sizes
    assert list(fl.read_tfrecord(tmp_path / "new")) == ROWS


def test_earlier_shards_are_neither_overwritten_unasked_nor_left_behind(tmp_path):
    fl.write_tfrecord(ROWS, tmp_path / "a.tfrecord", num_shards=3)
    fl.write_tfrecord([b"other"], tmp_path / "ab.tfrecord")
    with pytest.raises(fl.PlanError, match="(?s)a-00000-of-00003.tfrecord and 2 more.*overwrite"):
        fl.write_tfrecord(ROWS, tmp_path / "a.tfrecord", num_shards=2)
    fl.write_tfrecord(fl.read_tfrecord(tmp_path / "a-*"), tmp_path / "a.tfrecord", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["a.tfrecord", "ab.tfrecord"]
    assert list(fl.read_tfrecord(tmp_path / "a.tfrecord")) == ROWS


def test_an_interrupted_write_leaves_the_old_files(tmp_path):
    def rows():
        yield from ROWS
        raise KeyboardInterrupt

    fl.write_tfrecord(ROWS[:2], tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        fl.write_tfrecord(rows(), tmp_path / "a", shard_size=2, overwrite=True)
    assert os.listdir(tmp_path) == ["a"]
    assert list(fl.read_tfrecord(tmp_path)) == ROWS[:2]


def test_a_killed_write_leaves_nothing_that_is_read(tmp_path):
    program = (
        "import os, feedline as fl\n"
        "rows = ({'n': n} if n < 5000 else os._exit(9) for n in range(5001))\n"
        "fl.write_tfrecord(rows, 'a.tfrecord', shard_size=500)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
    assert os.listdir(tmp_path)
    with pytest.raises(fl.PlanError, match="no data files"):
        fl.read_tfrecord(tmp_path)


class Killed(BaseException):
    pass


NEW = [{"n": n} for n in range(100, 110)]
COUNTS = [(3, 3), (3, 2), (2, 4), (None, 3), (3, None), (None, None)]


def overwrite(folder, counts, stop_at, error, monkeypatch, *, lasts=False, is_done=False):
    """Whether the write was stopped, at its `stop_at`th change to the folder."""
    fl.write_tfrecord(ROWS, folder / "a.tfrecord", num_shards=counts[0])
    calls = []

    def failing(change):
        def call(*paths):
            calls.append(paths)
            fails = len(calls) == stop_at or (lasts and len(calls) > stop_at)
            if is_done or not fails:
                change(*paths)
            if fails:
                raise error

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing(os.replace))
        patch.setattr(os, "remove", failing(os.remove))
        try:
            fl.write_tfrecord(NEW, folder / "a.tfrecord", num_shards=counts[1], overwrite=True)
        except (KeyboardInterrupt, Killed):
            return True
    return False


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("is_done", [False, True])
def test_ctrl_c_while_shards_are_renamed_finishes_first(tmp_path, monkeypatch, counts, is_done):
    for stop in range(1, 20):
        folder = tmp_path / str(stop)
        stopped = overwrite(folder, counts, stop, KeyboardInterrupt, monkeypatch, is_done=is_done)
        assert list(fl.read_tfrecord(folder)) == NEW
        assert len(os.listdir(folder)) == (counts[1] or 1)
        if not stopped:
            break
    assert stop > 1


@pytest.mark.parametrize("counts", COUNTS)
def test_a_kill_while_shards_are_renamed_mixes_and_loses_nothing(tmp_path, monkeypatch, counts):
    for stop in range(1, 20):
        folder = tmp_path / str(stop)
        if not overwrite(folder, counts, stop, Killed, monkeypatch, lasts=True):
            break
        try:
            found = list(fl.read_tfrecord(folder))
        except fl.PlanError as error:
            found = re.search("shards", str(error)) and "refused"
        assert found in (ROWS, NEW, "refused")
        kept = [row["n"] for row in fl.read_tfrecord(sorted(folder.iterdir()))]
        assert sorted(n for n in kept if n >= 100) == list(range(100, 110))
    assert stop > 1


def test_shards_that_cannot_be_renamed_are_kept_and_named(tmp_path, monkeypatch):
    denied = PermissionError(13, "Permission denied")
    with pytest.raises(fl.DataError, match=r"(?s)Permission denied.*\.a\.\w+\.\*\.part"):
        overwrite(tmp_path, (3, 3), 3, denied, monkeypatch, lasts=True)
    assert list(fl.read_tfrecord(sorted(tmp_path.glob(".*.part")))) == NEW


def test_large_rows_after_small_ones_are_written_a_few_at_a_time(tmp_path):
    rows = ({"content": bytes(size)} for size in [1] * 1500 + [200_000] * 400)
    tracemalloc.start()
    fl.write_tfrecord(rows, tmp_path / "a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 << 20


def test_wide_rows_are_encoded_many_at_a_time(tmp_path, monkeypatch):
    counts, examples = [], write.examples
    monkeypatch.setattr(write, "examples", lambda f, n: counts.append(n) or examples(f, n))
    columns = {f"f{number}": np.arange(40) * number for number in range(300)}
    table = fl.from_arrays(columns)
    for data in (table, list(table)):
        assert written(data, tmp_path) == values(columns)
    assert counts == [40, 40]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (fl.range(4).batch(2), {}, "got batches"),
        (fl.range(4).repeat(), {}, "needs an end"),
        (fl.range(4), {}, "every element to be a dict"),
        ([b"raw", {"n": 1}], {}, "element 1 is dict"),
        ({"n": [1, 2]}, {}, "from_arrays"),
        (iter(ROWS), {"num_shards": 2}, "shard_size="),
        (ROWS, {"compression": "zip"}, "'gzip' or 'zlib'"),
    ],
)
def test_wrong_arguments(tmp_path, data, options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        written(data, tmp_path, **options)
