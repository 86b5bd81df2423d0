"""`from_arrays`, `from_sequence`, `from_generator`, `range` and `zip`."""

from collections import namedtuple
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import feedline as fl
from tests.contract.checks import check_contract

X = np.arange(60, dtype=np.float32).reshape(20, 3)
ORDER = fl.range(20).shuffle(seed=0).to_numpy()


def mapped(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r")


def hdf5(folder):
    return h5py.File(folder / "x.h5", "w").create_dataset("x", data=X.astype(">f4"))


def tensor(_):
    import torch

    return torch.tensor(X, requires_grad=True)


@pytest.mark.parametrize(
    "make",
    [
        mapped,
        hdf5,
        pytest.param(tensor, marks=pytest.mark.slow),
        lambda _: np.repeat(X, 2, axis=1)[:, ::2],
        lambda _: X.astype(">f4"),
        lambda _: list(X),
        lambda _: pd.DataFrame(X, index=range(20, 0, -1)),
        lambda _: sparse.coo_matrix(X),
        lambda _: sparse.csc_array(X),
    ],
)
def test_every_kind_of_array_gives_the_same_batches(make, tmp_path):
    array = make(tmp_path)
    ds = fl.from_arrays(array)
    np.testing.assert_array_equal(ds.shuffle(seed=0).to_numpy(), X[ORDER], strict=True)
    np.testing.assert_array_equal(ds.subset([19, 0, 19]).to_numpy(), X[[19, 0, 19]])
    np.testing.assert_array_equal(ds.windows(2, dilation=2).peek(), X[[0, 2]], strict=True)
    check_contract(lambda: fl.from_arrays(array).shuffle(seed=0).batch(6))


def test_arrays_are_not_copied():
    x = X.copy()
    ds = fl.from_arrays(x)
    x[0] = -1
    assert ds.peek().tolist() == [-1, -1, -1]


def test_structures():
    pair = namedtuple("pair", "x y")
    assert fl.from_arrays([[1, 2], [3, 4]]).peek().tolist() == [1, 2]
    assert (
        fl.from_arrays([1, 2], [3, 4]).peek() == fl.from_arrays(([1, 2], [3, 4])).peek() == (1, 3)
    )
    assert fl.from_arrays({"a": [1], "b": ([2], [3])}, [4]).peek() == ({"a": 1, "b": (2, 3)}, 4)
    assert fl.from_arrays(pair([1], [2])).batch(1).peek().y.tolist() == [2]


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (["a", "bé"], ["a", "bé"]),
        (np.array(["a", "bé"]), ["a", "bé"]),
        ([b"a\0", b"\0"], [b"a\0", b"\0"]),
        (pd.Series(["a", None]), ["a", None]),
        (pd.Series(["a", None], dtype="string"), ["a", None]),
        (pd.Series(["a", "b"], dtype="category"), ["a", "b"]),
        ([Path("a"), Path("b")], [Path("a"), Path("b")]),
    ],
)
def test_text_is_batched_as_objects(source, wanted):
    ds = fl.from_arrays(source)
    assert list(map(type, ds)) == list(map(type, wanted))
    assert ds.batch(2).peek().dtype == object
    assert ds.to_numpy().tolist() == wanted


def test_a_dataframe_of_mixed_numbers_is_one_matrix():
    frame = pd.DataFrame({"a": [True, False], "b": pd.array([1, None], "Int64"), "c": [0.5, 2]})
    np.testing.assert_array_equal(fl.from_arrays(frame).to_numpy(), [[1, 1, 0.5], [0, np.nan, 2]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((X, np.zeros(19)), "field 0 has 20 rows, and field 1 has 19"),
        (({"x": X, "y": X.T},), "field 'x' has 20 rows, and field 'y' has 3"),
        ((), "at least one array"),
        ((X, 3), "field 1: it is a single value"),
        (("data.npy",), "fl.read_numpy"),
        ((iter([1]),), "fl.from_generator"),
        (({1, 2},), "set is not an array"),
        (([[1, 2], [3]],), r"item 0 has shape \(2,\) and item 1 has \(1,\)"),
        (([1, "a"],), "mixes text with int"),
        (([1, None],), "dtype object, and holds NoneType and int"),
        (([{"a": 1}],), "fl.from_sequence"),
        ((np.ma.masked_equal([1, 2], 2),), "masked entries"),
        ((pd.DataFrame({"a": [1], "name": ["x"]}),), "column 'name' is"),
        ((pd.DataFrame({"id": [2**60 + 1], "b": [0.5]}),), "'id' has integers too large"),
    ],
)
def test_unfit_arrays(arrays, message):
    with pytest.raises(fl.PlanError, match=f"from_arrays at test_sources.py:.*{message}"):
        fl.from_arrays(*arrays)


@pytest.mark.parametrize(
    "bounds", [(5,), (0,), (-3,), (2, 9), (9, 2, -3), (-(2**62), 2**62, 2**61)]
)
def test_range_is_pythons(bounds):
    assert fl.range(*bounds).to_numpy().tolist() == list(range(*bounds))


@pytest.mark.slow
def test_a_pytorch_dataset_is_a_sequence():
    import torch

    pairs = torch.utils.data.TensorDataset(torch.tensor(X), torch.arange(20))
    x, y = fl.from_sequence(pairs).shuffle(seed=0).batch(20).peek()
    np.testing.assert_array_equal(x, X[ORDER], strict=True)
    assert y.tolist() == ORDER.tolist()


def test_a_sequence_that_is_shorter_than_it_says_does_not_end_quietly():
    class Short(list):
        def __len__(self):
            return 5

    with pytest.raises(IndexError) as caught:
        list(fl.from_sequence(Short([1, 2, 3])))
    assert "on row 3 of 5" in caught.value.__notes__[0]


@pytest.mark.parametrize("unfit", [iter([]), "text", pd.Series([1], index=[5]), {"a": [1]}])
def test_what_is_no_sequence_of_rows_is_refused(unfit):
    with pytest.raises(fl.PlanError, match="from_sequence at test_sources.py"):
        fl.from_sequence(unfit)


def test_what_a_generator_yields_is_copied():
    def reusing():
        buffer = np.zeros(2)
        for buffer[:] in range(3):
            yield {"x": buffer}

    assert fl.from_generator(reusing).batch(3).peek()["x"][:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("length", "message"), [(2, "more than 2 rows"), (4, "only 3 rows")])
def test_a_generator_must_yield_its_declared_length(length, message):
    ds = fl.from_generator(lambda: range(3), length=length)
    assert len(ds) == length
    with pytest.raises(fl.DataError, match=f"{message}, but was declared with length={length}"):
        list(ds)


def test_a_generator_that_does_not_start_anew_is_caught():
    with pytest.raises(fl.PlanError, match="without calling it"):
        fl.from_generator(x for x in range(3))
    shared = iter(range(3))
    ds = fl.from_generator(lambda: (x for x in shared))
    assert len(list(ds)) == 3
    with pytest.raises(fl.DataError, match="yielded rows before, and none now"):
        list(ds)
    same = iter(range(30))
    ds = fl.from_generator(lambda: same)
    ds.peek()
    with pytest.raises(fl.DataError, match="the iterator that it returned before"):
        list(ds)


def test_leaving_a_loop_closes_the_generator():
    closed = []

    def rows():
        try:
            yield from range(9)
        finally:
            closed.append(True)

    for _ in fl.from_generator(rows).batch(2):
        break
    assert closed == [True]


def test_zip_of_unequal_lengths():
    with pytest.raises(fl.PlanError, match=r"range\(3\) .* gives 3 rows, and range\(4\) .* 4 rows"):
        fl.zip(fl.range(3), fl.range(4))
    with pytest.raises(fl.PlanError, match="endless rows"):
        fl.zip(fl.range(3), fl.range(3).repeat())
    assert len(fl.zip(fl.range(3), fl.range(3).repeat(), strict=False)) == 3
    with pytest.raises(fl.PlanError, match="needs datasets, but got ndarray"):
        fl.zip(X, X)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("size", [1, 4, 9])
def test_zip_notices_a_stream_that_ends_early_or_late(order, count, size):
    parts = [fl.range(4), fl.from_generator(lambda: range(count))][::order]
    with pytest.raises(fl.DataError, match=f"ended after {min(count, 4)} rows"):
        list(fl.zip(*parts).batch(size))
    assert len(list(fl.zip(*parts, strict=False))) == min(count, 4)
