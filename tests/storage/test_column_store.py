import json
import os
import pickle
import shutil
import tracemalloc
import weakref

import numpy as np
import pytest

import feedline as fl
from feedline._core.blocks import Columns, joined
from feedline._core.structure import map_leaves
from feedline._storage import column_groups, column_writer
from feedline._storage.column_store import PackedText, open_store
from feedline._storage.column_writer import ColumnWriter
from tests.contract.checks import plain


def block(seed, rows):
    rng = np.random.default_rng(seed)

    def ragged(values_of, count):
        offsets = np.append(0, rng.integers(0, 4, count).cumsum())
        return fl.Ragged(values_of(offsets[-1]), offsets)

    def words(*shape):
        return rng.choice(np.array(["", "é\0", "\udc80", "word", None], object), shape)

    return {
        "matrix": rng.random((rows, 2, 3), np.float32),
        "nothing": np.zeros((rows, 0)),
        "time": rng.integers(0, 99, rows).astype("M8[ms]"),
        "record": rng.integers(0, 9, rows * 5, "u1").view([("a", "u1"), ("b", "<i2", (2,))]),
        "text": (words(rows), words(rows, 2)),
        7: rng.choice(np.array([b"", b"\xff\0", None], object), rows),
        "ragged": ragged(lambda n: rng.random((n, 2)) > 0.5, rows),
        "nested": ragged(lambda n: ragged(words, n), rows),
    }


def taken(store, rows):
    return plain(map_leaves(lambda column: column.take(rows), store.columns))


@pytest.mark.parametrize("memory", [-1, 3000, 10**9])
@pytest.mark.parametrize("own_file_from", [100, 10**9])
def test_round_trip(tmp_path, monkeypatch, kernels, memory, own_file_from):
    monkeypatch.setattr(column_writer, "_OWN_FILE_FROM", own_file_from)
    blocks = [Columns(block(seed, rows), rows) for seed, rows in enumerate([1, 0, 30, 7, 50])]
    writer = ColumnWriter(lambda: tmp_path, memory)
    writer.append({"forgotten": np.arange(999)})
    writer.clear()
    for part in blocks:
        writer.append(part.data)
    store = writer.finish({"rows": (1, 2)})
    assert (len(store), store.metadata) == (88, {"rows": [1, 2]})
    assert (store.folder is None) == (memory == 10**9)
    for rows in (np.random.default_rng(0).integers(0, 88, 200), np.arange(0)):
        wanted = plain(joined(blocks).take(rows).data)
        assert taken(store, rows) == taken(pickle.loads(pickle.dumps(store)), rows) == wanted


@pytest.mark.parametrize("memory", [3000, 9000, 10**9])
@pytest.mark.parametrize("expected", [0, 30, 88, 100])
def test_the_expected_count_changes_no_row(tmp_path, monkeypatch, kernels, memory, expected):
    monkeypatch.setattr(column_writer, "_WRITTEN_AT_ONCE", 200)
    blocks = [Columns(block(seed, rows), rows) for seed, rows in enumerate([1, 0, 30, 7, 50])]
    writer = ColumnWriter(lambda: tmp_path, memory)
    writer.append(block(0, 0))
    writer.expect(expected)
    for part in blocks:
        writer.append(part.data)
    assert taken(writer.finish(), np.arange(88)) == plain(joined(blocks).data)


@pytest.mark.parametrize(("memory", "expected"), [(-1, 0), (10**9, 0), (10**9, 300)])
@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "u8", "M8[s]"])
def test_alike_columns_are_one_matrix(tmp_path, kernels, dtype, memory, expected):
    rng = np.random.default_rng(0)
    data = {f"x{i}": rng.integers(0, 3, 100).astype(dtype) for i in range(70)}
    data |= {"odd": rng.random(100), "inner": {"a": rng.random(100)}}
    spec = map_leaves(lambda column: fl.Spec((), column.dtype), data)
    groups, writer = column_groups.groups_of(spec), ColumnWriter(lambda: tmp_path, memory)
    assert list(map(len, groups)) == [70, 1, 1]
    writer.declare(column_groups.grouped_spec(spec, groups))
    writer.expect(expected)
    for bounds in ((0, 33), (33, 100)):
        writer.append(column_groups.grouped_rows(Columns(data, 100).slice(*bounds).data, groups))
    columns = column_groups.named_columns(writer.finish().columns, groups, spec)
    for names in (list(spec), ["x69", "odd", "x3", "x40"]):
        gatherer = column_groups.Gatherer({name: columns[name] for name in names})
        for rows in (rng.integers(0, 100, 77), np.arange(0)):
            wanted = Columns({name: data[name] for name in names}, 100).take(rows).data
            assert plain(gatherer.take(rows)) == plain(wanted)
    with pytest.raises(IndexError):
        columns["x0"].take(np.array([100]))


def test_text_is_decoded_alike_whether_or_not_it_repeats(kernels):
    words = [*(f"é{n % 50}" for n in range(3000)), *map(str, range(9000)), "", "é1"]
    words += ["x" * size + end for size in range(70) for end in ("", "é", "é" + "y" * 9)]
    writer = ColumnWriter()
    writer.append(np.array(words, object))
    assert writer.finish().columns.take(np.arange(len(words))).tolist() == words
    with pytest.raises(IndexError):
        PackedText(np.zeros(2, np.uint8), np.array([0, 3])).take(np.arange(1))


def test_declared_fields_survive_without_rows(tmp_path):
    specs = {"a": fl.Spec((None, None), bytes), "b": fl.Spec((2,), "int8"), "c": fl.Spec((), str)}
    writer = ColumnWriter(lambda: tmp_path)
    writer.declare(specs)
    store = writer.finish()
    assert (len(store), repr({k: c.spec for k, c in store.columns.items()})) == (0, repr(specs))


def test_a_store_may_hold_metadata_alone(tmp_path):
    assert ColumnWriter(lambda: tmp_path).finish([1]).folder == tmp_path
    assert (open_store(tmp_path).columns, open_store(tmp_path).metadata) == ((), [1])


@pytest.mark.parametrize("memory", [1000, 50_000])
def test_the_expected_size_counts_text_too(tmp_path, memory):
    sizes = []
    writer = ColumnWriter(lambda: sizes.append(writer.expected_bytes) or tmp_path, memory)
    writer.declare({"n": fl.Spec((), "int64"), "t": fl.Spec((), str)})
    writer.expect(1000)
    for _ in range(10):
        writer.append({"n": np.arange(100), "t": np.full(100, "x" * 200, object)})
    writer.finish()
    assert sizes == [pytest.approx((tmp_path / "shared.bin").stat().st_size, rel=0.02)]


@pytest.mark.parametrize(("rows", "blocks_held"), [(1000, 4), (100, 10)])
def test_text_that_is_far_too_large_does_not_fill_the_memory_first(tmp_path, rows, blocks_held):
    writer, held = ColumnWriter(lambda: tmp_path, 100 << 20), 0
    writer.declare(fl.Spec((), bytes))
    writer.expect(rows)
    for _ in range(10):
        writer.append(np.full(4, b"x" * 1_000_000, object))
        held += not any(tmp_path.iterdir())
    assert held == blocks_held
    assert writer.finish().columns.take(np.arange(40)).tolist() == [b"x" * 1_000_000] * 40


def test_packed_text_may_be_a_slice():
    writer = ColumnWriter()
    for _ in range(2):
        writer.append(PackedText(np.frombuffer(b"..abc.", np.uint8), np.array([2, 3, 5])))
    assert writer.finish().columns.take(np.arange(4)).tolist() == ["a", "bc", "a", "bc"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.zeros(1, "f4"), np.zeros(1, "f8")),
        (np.zeros((1, 2)), np.zeros((1, 3))),
        (np.array(["a"]), np.array([b"a"])),
        (np.array(["a"]), np.array([1], object)),
        (np.array(["a"]), np.zeros(1)),
        (np.zeros(1), fl.Ragged([1.0], [0, 1])),
        (fl.Ragged([1.0], [0, 1]), np.zeros(1)),
    ],
)
def test_a_field_that_changes_is_refused(first, second):
    writer = ColumnWriter()
    writer.append({"Mixed": first})
    with pytest.raises(fl.DataError, match="field 'Mixed'"):
        writer.append({"Mixed": second})


def test_a_finished_writer_needs_no_garbage_collector():
    writer = ColumnWriter()
    writer.append({"n": np.arange(3), "t": np.array(["a", "b", "c"])})
    writer.finish()
    reference = weakref.ref(writer)
    del writer
    assert reference() is None


def test_writing_needs_bounded_memory(tmp_path):
    writer, rows = ColumnWriter(lambda: tmp_path), np.ones(1 << 17)
    tracemalloc.start()
    for _ in range(80):
        writer.append(rows)
    writer.finish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20


@pytest.fixture
def store(tmp_path):
    writer = ColumnWriter(lambda: tmp_path)
    writer.append({"n": np.array([1, 2], "<i2"), "t": np.array(["é", None])})
    return writer.finish()


def test_version_1_is_pinned(store):
    assert json.loads((store.folder / "columns.json").read_text()) == {
        "format": "feedline-columns",
        "version": 1,
        "layout": {
            "kind": "dict",
            "items": [
                ["n", {"kind": "array", "dtype": "<i2", "shape": [], "rows": 2, "data": 0}],
                ["t", {"kind": "str", "shape": [], "data": 2, "offsets": 1, "missing": 3}],
            ],
        },
        "buffers": [["shared.bin", 64 * i, size] for i, size in enumerate([4, 24, 2, 2])],
        "files": {"shared.bin": 194},
        "metadata": None,
    }
    buffers = [b"\1\0\2\0", np.array([0, 2, 2], "<i8").tobytes(), "é".encode()]
    content = b"".join(buffer.ljust(64, b"\0") for buffer in buffers) + b"\0\1"
    assert (store.folder / "shared.bin").read_bytes() == content


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"version": 1', '"version": 2', "Upgrade Feedline"), ("<i2", "|O", "cannot hold objects")],
)
def test_a_foreign_store_is_refused(store, old, new, message):
    manifest = store.folder / "columns.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(fl.DataError, match=message):
        open_store(store.folder)


def test_a_cut_store_is_an_error_not_a_crash(store):
    os.truncate(store.folder / "shared.bin", 0)
    with pytest.raises(fl.DataError, match="cut while in use"):
        taken(store, np.arange(2))
    with pytest.raises(fl.DataError, match="has 0 bytes, not 194"):
        open_store(store.folder)


def test_a_deleted_store_stays_readable(store):
    shutil.rmtree(store.folder)
    assert store.columns["t"].take(np.arange(2)).tolist() == ["é", None]
