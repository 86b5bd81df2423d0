"""`shuffle_chunks` on arrays of each kind and on images, and what a model learns from it."""

import io
import pickle

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract, values

X = np.arange(6000 * 16, dtype=np.float32).reshape(6000, 16)
IDS = np.arange(6000)


def batches_of(x, ids):
    return fl.from_arrays(x, ids).shuffle_chunks(8 * 50 * 72, seed=0).batch(64)


def assert_every_row_once(batches):
    x, ids = batches.to_numpy()
    assert (np.sort(ids) == IDS).all()
    assert (x == X[ids]).all()
    assert np.count_nonzero(np.diff(ids) == 1) < 60


def with_h5py(folder):
    h5py = pytest.importorskip("h5py")
    file = h5py.File(folder / "rows.h5", "w")
    x = file.create_dataset("x", data=X, chunks=(50, 8), compression="gzip")
    return x, file.create_dataset("ids", data=IDS, chunks=(700,))


def with_zarr(folder):
    zarr = pytest.importorskip("zarr")
    x = zarr.create_array(folder / "x", data=X, chunks=(50, 16), shards=(500, 16))
    return x, zarr.create_array(folder / "ids", data=IDS, chunks=(700,))


@pytest.mark.parametrize("stored", [with_h5py, with_zarr])
def test_each_chunk_of_the_widest_array_is_unpacked_once(stored, tmp_path, monkeypatch):
    x, ids = stored(tmp_path)
    batches, asked, get = batches_of(x, ids), [], type(x).__getitem__
    assert batches.element_spec

    def noting(array, key, **options):
        asked.extend([key] * (array is x))
        return get(array, key, **options)

    monkeypatch.setattr(type(x), "__getitem__", noting)
    assert_every_row_once(batches)
    assert sorted((key.start, key.stop) for key in asked) == [(n, n + 50) for n in IDS[::50]]
    assert "Mixes 8 of 120 chunks at a time, each of about 3,600 bytes." in batches.explain()


def test_the_same_rows_have_one_order_in_memory_in_a_map_and_in_unchunked_hdf5(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        kinds = [
            np.asfortranarray(X),
            np.load(tmp_path / "x.npy", mmap_mode="r"),
            file.create_dataset("x", data=X),
        ]
        assert_every_row_once(batches_of(X, IDS))
        for x in kinds:
            assert values(batches_of(x, IDS).to_numpy()) == values(batches_of(X, IDS).to_numpy())


def test_text_and_rows_of_varying_length():
    words = [f"{n}" * (n % 9) for n in range(200)]
    tokens = fl.Ragged(np.repeat(np.arange(200), 1 + IDS[:200] % 4), _offsets(1 + IDS[:200] % 4))
    rows = fl.from_arrays({"n": IDS[:200], "word": words, "tokens": tokens})
    for batch in check_contract(lambda: rows.shuffle_chunks(8000, seed=0).batch(16), every=5):
        assert batch["word"].tolist() == [words[n] for n in batch["n"]]
        assert batch["tokens"].to_list() == [[n] * (1 + n % 4) for n in batch["n"].tolist()]


def _offsets(sizes):
    return np.append(0, np.cumsum(sizes))


def png(shade):
    pytest.importorskip("PIL.Image").new("L", (4, 4), shade).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def test_images_are_decoded_as_they_are_asked_for_and_a_bad_one_is_named():
    images = [png(n) for n in range(120)]
    rows = fl.from_arrays({"image": images, "n": IDS[:120]})
    early = rows.decode_image("image", size=4, channels=1).shuffle_chunks(9000, seed=0)
    late = rows.shuffle_chunks(9000, seed=0).decode_image("image", size=4, channels=1)
    decoded = early.batch(8).to_numpy()
    assert values(decoded) == values(late.batch(8).to_numpy())
    assert (decoded["image"][:, 0, 0, 0] == decoded["n"]).all()
    images[77] = b"no image"
    broken = fl.from_arrays({"image": images}).decode_image("image", size=4)
    with pytest.raises(fl.DataError, match="row 77 of from_arrays"):
        list(broken.shuffle_chunks(9000, seed=0))


def test_it_pickles_and_profiles_and_is_cached_on_disk(tmp_path):
    batches = batches_of(X, IDS)
    expected = values(batches.to_numpy())
    assert values(pickle.loads(pickle.dumps(batches)).to_numpy()) == expected
    assert "shuffle_chunks" in str(batches.profile())
    assert values(batches.unbatch().materialize(tmp_path).to_numpy()) == expected


def accuracy(train, test):
    """Of a linear classifier after three epochs."""
    weights, steps = np.zeros((784, 10), np.float32), 3 * len(train)
    for step, (x, y) in enumerate(train.repeat(3)):
        x = x.reshape(len(x), -1) / np.float32(255)
        scores = np.exp((logits := x @ weights) - logits.max(1, keepdims=True))
        errors = scores / scores.sum(1, keepdims=True) - np.eye(10, dtype=np.float32)[y]
        weights -= 0.5 * (1 - step / steps) * x.T @ errors / len(x)
    x, y = test
    return 100 * np.mean((x.reshape(len(x), -1) @ weights).argmax(1) == y)


def test_mnist_sorted_by_class_trains_as_well_as_with_a_full_shuffle(real_data):
    x, y = (
        fl.read_idx(next(real_data.glob(f"other/t10k-{kind}*"))).to_numpy()
        for kind in ("images", "labels")
    )
    by_class, test = np.argsort(y[:8000], kind="stable"), (x[8000:], y[8000:])
    rows = fl.from_arrays(x[by_class], y[by_class])
    full = accuracy(rows.shuffle(seed=0).batch(64), test)
    tenth = accuracy(rows.shuffle_chunks(x[:800].nbytes, seed=0).batch(64), test)
    assert abs(tenth - full) < 1
    assert accuracy(rows.batch(64), test) < full - 5
