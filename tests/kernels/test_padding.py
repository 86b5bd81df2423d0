"""The padding kernels and their twins, and the path that joins a plain list's arrays."""

import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline._core import blocks
from feedline._kernels import backend
from feedline._kernels.copying import join_listed, pad_runs
from tests.contract.checks import plain

pytestmark = pytest.mark.usefixtures("kernels")
runs = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.sampled_from([0, 1, 3, 700])))


def index(*numbers):
    return np.array(numbers, np.int64)


@given(
    runs,
    st.sampled_from(["uint8", "int16", "float64", "complex128", "datetime64[s]", "object"]),
    st.sampled_from([(), (3,), (0,)]),
    st.sampled_from([0, 7]),
    st.booleans(),
)
def test_runs_are_padded(runs, dtype, tail, value, left):
    values = np.arange(18 * int(np.prod(tail))).reshape(18, *tail).astype(dtype)
    fill, parts = np.array(value).astype(dtype), [values[:0]]
    for start, size, extra in runs:
        pair = [values[start : start + size], np.full((extra, *tail), fill)]
        parts += pair[::-1] if left else pair
    starts, sizes, extras = np.array(runs, np.int64).reshape(-1, 3).T
    out = pad_runs(values, starts, sizes, sizes + extras, fill, left=left)
    assert plain(out) == plain(np.concatenate(parts))


@pytest.mark.parametrize(
    ("start", "size", "width"),
    [(-1, 1, 2), (4, 2, 2), (0, 3, 2), (0, -1, 2), (0, 0, -1), (2**62, 2**62, 4), (6, 0, 1)],
)
def test_a_run_outside_its_values_or_slot_is_refused(start, size, width):
    with pytest.raises(IndexError, match="outside"):
        pad_runs(np.arange(5), index(start), index(size), index(width), np.array(0))


def test_the_native_kernel_holds_its_output_to_the_slots():
    if backend.native is None:
        pytest.skip("the twin allocates for itself")
    values, one = np.zeros(4, np.uint8), np.zeros(1, np.uint8)
    for room in (2, 4):
        out = np.zeros(room, np.uint8)
        with pytest.raises((IndexError, ValueError)):
            backend.native.pad_runs(values, 1, index(0), index(2), index(3), one, False, out)


def test_chosen_arrays_are_joined_and_no_reference_is_left():
    items = [np.arange(2 * n, dtype=np.int32).reshape(n, 2) for n in range(60)]
    items[3] = pickle.loads(pickle.dumps(items[3]))
    rows = np.random.default_rng(0).integers(0, 60, 500)
    counts = list(map(sys.getrefcount, items))
    values, offsets = join_listed(items, rows, items[0])
    assert plain(values) == plain(np.concatenate([items[row] for row in rows]))
    assert np.diff(offsets).tolist() == rows.tolist()
    assert list(map(sys.getrefcount, items)) == counts


ODD_ITEMS = {
    "dtype": np.arange(3, dtype=np.uint32),
    "byte order": np.arange(3, dtype=np.dtype(np.int32).newbyteorder()),
    "rank": np.zeros((3, 1), np.int32),
    "scalar": np.array(1, np.int32),
    "masked": np.ma.array([1, 2], np.int32, mask=[0, 1]),
    "list": [1, 2],
    "none": None,
}


@pytest.mark.parametrize("odd", ODD_ITEMS.values(), ids=ODD_ITEMS)
def test_an_unlike_item_is_left_to_the_general_path(odd):
    model = np.arange(4, dtype=np.int32)
    assert join_listed([model] * 40 + [odd], np.arange(41), model) is None


@pytest.mark.parametrize("row", [-1, 2])
def test_a_row_outside_the_list_is_left_to_the_general_path(row):
    assert join_listed([np.arange(2)] * 2, index(0, row), np.arange(2)) is None


def outcome(items, spec):
    try:
        rows = fl.from_sequence(items, spec=spec).shuffle(seed=0)
        steps = rows.padded_batch(4), rows.pack(16), rows.bucket_by_sequence_length(len, [3], 4)
        return [[plain(element) for element in step] for step in steps]
    except fl.FeedlineError as error:
        return type(error)


@pytest.mark.parametrize(
    "spec", [None, fl.Spec((None,), "int32"), fl.Spec((None,), "float32"), fl.Spec((3,), "int32")]
)
@pytest.mark.parametrize("odd", [*ODD_ITEMS, "strided", "reversed", "alike"])
def test_a_list_gives_what_any_other_sequence_gives(odd, spec):
    class Other(list):
        pass

    items, base = [np.arange(n % 7, dtype=np.int32) for n in range(30)], np.arange(9, dtype="i4")
    items[17] = {**ODD_ITEMS, "strided": base[::2], "reversed": base[::-1], "alike": base}[odd]
    assert outcome(items, spec) == outcome(Other(items), spec)


def test_a_plain_list_is_padded_without_fetching_its_rows(monkeypatch):
    items = [np.arange(n % 7) for n in range(100)]
    batches = fl.from_sequence(items).shuffle(seed=0).padded_batch(8)
    monkeypatch.setattr(blocks.Listed, "__iter__", None)
    assert sum(batch.sum() for batch in batches) == sum(item.sum() for item in items)
