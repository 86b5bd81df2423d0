import gc
import gzip
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline._formats import array_files
from feedline._storage import random_access
from tests.contract.checks import check_contract, plain
from tests.storage.samples import PACKERS, idx_bytes

X = np.arange(60, dtype=np.float32).reshape(10, 2, 3)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch, request):
    if "real_data" not in request.fixturenames:
        monkeypatch.setattr(array_files, "PIECE_BYTES", 72)


def assert_answer(array, answer):
    assert (str(array.dtype), list(array.shape)) == (answer["dtype"], answer["shape"])
    assert (array.sum(), array[0].sum()) == (answer["sum"], answer["first_row_sum"])


def test_real_files(real_data, expected, streaming, either_place):
    readers = {"idx": fl.read_idx, "npy": fl.read_numpy, "npz": fl.read_numpy}
    answers = {name: a for name, a in expected.items() if a.get("format") in readers}
    assert len(answers) >= 4
    for name, answer in answers.items():
        data = readers[answer["format"]](real_data / name, streaming=streaming).to_numpy()
        for key, part in answer.get("arrays", {None: answer}).items():
            assert_answer(data if key is None else data[key], part)


@pytest.mark.parametrize(
    "array",
    [
        X,
        X.astype(">f8"),
        X[:0],
        np.zeros((3, 0)),
        np.array([True, False]),
        np.array(["a", "bcé"]),
        np.arange(3).astype("M8[D]"),
        np.array([(1, 2.5)], [("größe€", "i2"), ("b", "f8")]),
    ],
    ids=lambda array: f"{array.dtype.kind}{array.shape}",
)
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_npy_gives_what_from_arrays_gives(tmp_path, streaming, array):
    np.save(tmp_path / "a.npy", array)
    wanted = fl.from_arrays(array)
    for copies in (1, 2):
        dataset = fl.read_numpy([tmp_path / "a.npy"] * copies, streaming=streaming)
        assert plain(dataset.to_numpy()) == plain(wanted.repeat(copies).to_numpy())
        assert dataset.element_spec == wanted.element_spec


def test_fortran_order(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(X))
    assert plain(fl.read_numpy(tmp_path).to_numpy()) == plain(X)
    with pytest.raises(fl.PlanError, match="Fortran order"):
        fl.read_numpy(tmp_path, streaming=True).to_numpy()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_several_npz_keep_the_contract(tmp_path, either_place, streaming, save):
    for number, part in enumerate([X[:4], X[:0], X[4:]]):
        save(tmp_path / f"{number}.npz", x=part, y=part[:, 0, 0].astype(int))

    def read():
        return fl.read_numpy(tmp_path, streaming=streaming)

    assert plain(read().to_numpy()["x"]) == plain(X)
    assert plain(pickle.loads(pickle.dumps(read())).to_numpy()["x"]) == plain(X)
    batches = check_contract(lambda: read().shuffle(4, seed=0).select("y").batch(3))
    assert sorted(np.concatenate([batch["y"] for batch in batches])) == list(range(0, 60, 6))


@pytest.mark.parametrize("parts", [1, 2])
def test_windows(tmp_path, parts):
    for number, part in enumerate(np.split(X, parts)):
        np.save(tmp_path / f"{number}.npy", part)
    windows = fl.read_numpy(tmp_path).windows(3, dilation=2).to_numpy()
    assert plain(windows) == plain(fl.from_arrays(X).windows(3, dilation=2).to_numpy())


def test_npz_arrays_of_unequal_length_must_be_chosen(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=X[:, 0, 0], test=X[:3], version=2, extra=np.array([{}]))
    with pytest.raises(fl.PlanError, match=r"test \(3, 2, 3\)(.|\n)*columns=\['x', 'y'\]"):
        fl.read_numpy(tmp_path)
    with pytest.raises(fl.PlanError, match="no array 'z'"):
        fl.read_numpy(tmp_path, columns=["z"])
    assert list(fl.read_numpy(tmp_path, columns=("y", "x")).peek()) == ["y", "x"]
    assert len(fl.read_numpy(tmp_path, columns=["test"])) == 3


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_large_file_is_never_read_whole(tmp_path, cache, name):
    (np.save if name == "a.npy" else np.savez)(tmp_path / name, np.zeros((5000, 1000), "f4"))
    tracemalloc.start()
    fl.read_numpy(tmp_path).shuffle(seed=0).batch(10).peek()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda b: b[:-30], r"promises float32\[10, 2, 3\], or 240 bytes, but only 210.*8 of 10"),
        (lambda b: gzip.compress(b[:-30]), "only 210 follow"),
        (lambda b: b + b, "368 more follow"),
        (lambda b: b[:40], "header of .*a.npy is cut short"),
        (lambda b: b[:7], "cut short"),
        (lambda b: b"", "is empty"),
        (lambda b: b"1,2,3\n4,5,6\n", "not a NumPy file"),
        (lambda b: b.replace(b"(10, 2", b"((0, 2"), "damaged"),
        (lambda b: b.replace(b"(10, 2", b"(-1, 2"), "damaged"),
        (lambda b: b.replace(b"3), }" + b" " * 17, b"%d), }" % 10**17), "cut short"),
        (lambda b: b.replace(b"'<f4'", b"'|O' "), "pickled Python objects"),
    ],
)
def test_damaged_npy(tmp_path, streaming, harm, message):
    path = tmp_path / "a.npy"
    np.save(path, X)
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(fl.DataError, match=message):
        fl.read_numpy(path, streaming=streaming).to_numpy()


def test_damaged_npz(tmp_path, streaming):
    path = tmp_path / "a.npz"
    np.savez(path, x=np.zeros((3, 50_000)))
    whole = path.read_bytes()
    for content in (whole[:-9], whole[:500_000] + b"\1" + whole[500_001:]):
        path.write_bytes(content)
        with pytest.raises(fl.DataError, match=r"a.npz is .*damaged"):
            fl.read_numpy(path, streaming=streaming).to_numpy()


def test_unlike_files_are_refused(tmp_path, streaming):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", X.astype("f8"))
    with pytest.raises(fl.DataError, match=r"y.npy are float64\[2, 3\](.|\n)*fl.zip"):
        fl.read_numpy(tmp_path, streaming=streaming).to_numpy()


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 0), os.unlink, lambda path: os.utime(path, (1, 1))]
)
def test_a_file_that_changes_in_use_is_an_error(tmp_path, streaming, change):
    np.save(tmp_path / "a.npy", X)
    rows = iter(fl.read_numpy(tmp_path, streaming=streaming))
    next(rows)
    change(tmp_path / "a.npy")
    with pytest.raises(fl.DataError, match=r"a.npy (has changed|cannot be read)"):
        list(rows)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_maps_are_bounded_and_end_with_the_dataset(tmp_path, monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    gc.collect()
    monkeypatch.setattr(random_access, "_MOST_MAPS", 4)
    for number in range(20):
        np.save(tmp_path / f"{number:02}.npy", [number])
    dataset = fl.read_numpy(tmp_path)
    assert dataset.repeat(2).to_numpy().tolist() == [*range(20)] * 2
    assert 1 <= maps() <= 6
    del dataset
    gc.collect()
    assert maps() == 0


def test_a_rewritten_file_is_read_anew(tmp_path):
    for value in range(20):
        np.save(tmp_path / "new.npy", [value])
        os.replace(tmp_path / "new.npy", tmp_path / "a.npy")
        assert fl.read_numpy(tmp_path).peek() == value


def test_an_error_names_the_file_and_its_row(tmp_path, streaming):
    np.save(tmp_path / "a.npy", [1, 2])
    np.save(tmp_path / "b.npy", [3, 0])
    with pytest.raises(ZeroDivisionError) as caught:
        list(fl.read_numpy(tmp_path, streaming=streaming).map(lambda n: 1 // int(n)))
    assert f"row 1 of {tmp_path}/b.npy" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")]
)
def test_every_idx_type(tmp_path, streaming, code, dtype):
    (tmp_path / "a").write_bytes(idx_bytes(X.astype(dtype), code))
    assert plain(fl.read_idx(tmp_path, streaming=streaming).to_numpy()) == plain(X.astype(dtype))


@pytest.mark.parametrize("kind", PACKERS)
def test_compressed_idx_keeps_the_contract(tmp_path, either_place, streaming, kind):
    (tmp_path / "a").write_bytes(PACKERS[kind](idx_bytes(X, 13)))
    batches = check_contract(lambda: fl.read_idx(tmp_path, streaming=streaming).batch(4))
    assert plain(np.concatenate(batches)) == plain(X)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda b: b[:-1], "only 239 follow, which is 9 of 10 rows"),
        (lambda b: b[:9], "header needs 16 bytes, and it has 9"),
        (lambda b: gzip.compress(b)[:-9], "cut short"),
        (lambda b: b + b"\0", "1 more follow"),
        (lambda b: b"<!DOCTYPE html>", "not an IDX file: it starts with b'<!DOCTYP'"),
        (lambda b: b[:4] + b"\xff" * 12 + b[16:], "cut short"),
        (lambda b: gzip.compress(b[:4] + b"\xff" * 12 + b[16:]), "cut short"),
    ],
)
def test_damaged_idx(tmp_path, streaming, harm, message):
    (tmp_path / "a").write_bytes(harm(idx_bytes(X, 13)))
    with pytest.raises(fl.DataError, match=message):
        fl.read_idx(tmp_path, streaming=streaming).to_numpy()
