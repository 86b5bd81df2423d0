"""The native kernels and their twins agree, and check what they are given."""

import gc
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline._kernels import backend
from feedline._kernels.copying import gather, gather_each
from feedline._kernels.hashing import permute
from feedline._kernels.memory import allocate
from tests.contract import seed_reference as reference
from tests.contract.checks import twins

needs_native = pytest.mark.skipif(not fl.has_native(), reason="the native module is absent")
KEY = np.array([7], np.uint64)


@pytest.mark.skipif(not shutil.which("c++"), reason="no compiler")
@pytest.mark.skipif("FEEDLINE_NO_NATIVE" in os.environ, reason="the twins were asked for")
def test_the_native_module_is_built_where_there_is_a_compiler():
    assert fl.has_native()
    assert "Kernels: native" in fl.range(1).explain()


def test_the_switch_forces_the_twins_and_changes_no_batch():
    code = (
        "import feedline as fl, numpy as np\n"
        "ds = fl.from_arrays(np.arange(3000).reshape(-1, 3)).shuffle(seed=1).batch(7)\n"
        "print(fl.has_native(), 'twins' in ds.explain(), [b.tolist() for b in ds])"
    )
    environment = {**os.environ, "FEEDLINE_NO_NATIVE": "1"}
    out = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    ds = fl.from_arrays(np.arange(3000).reshape(-1, 3)).shuffle(seed=1).batch(7)
    assert out.strip() == f"False True {[batch.tolist() for batch in ds]}"


@given(st.integers(1, 2**63 - 1) | st.integers(1, 700), st.booleans(), st.data())
def test_both_permutations_follow_the_documented_format(size, key_each, data):
    positions = data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=6))
    count = len(positions) if key_each else 1
    keys = data.draw(st.lists(st.integers(0, 2**64 - 1), min_size=count, max_size=count))
    wanted = [reference.permuted(p, size, keys[i * key_each]) for i, p in enumerate(positions)]
    arguments = np.array(positions), size, np.array(keys, np.uint64)
    assert permute(*arguments).tolist() == wanted
    with twins():
        assert permute(*arguments).tolist() == wanted


def test_every_small_size_is_sorted_alike_by_both():
    for size in range(1, 259):
        positions, keys = np.tile(np.arange(size), 3), np.repeat(np.uint64([size, 0, 7]), size)
        found = permute(positions, size, keys)
        with twins():
            np.testing.assert_array_equal(found, permute(positions, size, keys), strict=True)


@pytest.mark.parametrize("start", [0, 65_000, 199_000])
def test_the_twin_agrees_on_runs_that_it_serves_from_slabs(start):
    positions = np.arange(start, start + 1000)
    with twins():
        twin = permute(positions, 200_000, KEY)
    assert twin.tolist() == [reference.permuted(p, 200_000, 7) for p in positions.tolist()]


@pytest.mark.parametrize("size", [5, 1000])
@pytest.mark.parametrize("offset", [-1, 0])
def test_a_position_outside_the_permutation_is_refused(kernels, size, offset):
    with pytest.raises(IndexError):
        permute(np.array([0, offset or size]), size, KEY)


def layouts():
    base = np.arange(40 * 6 * 4).reshape(40, 6, 4)
    unaligned = np.zeros(40 * 8 + 1, np.uint8)[1:].view(np.float64)
    unaligned[:] = np.arange(40)
    return {
        "dense": base,
        "every other row": base[::2],
        "reversed": base[::-1],
        "inner stride": base[:, ::2],
        "a column": base[:, 2, 1],
        "fortran": np.asfortranarray(base),
        "broadcast": np.broadcast_to(base[0], base.shape),
        "no width": base[:, :0],
        "one wide": base[:, :1, :1],
        "dates": base[:, 0].astype("datetime64[s]"),
        "records": np.array([(i, i / 2) for i in range(40)], "i2,f8"),
        "objects": base[:, 0].astype(str).astype(object),
        "unaligned": unaligned,
    }


@pytest.mark.parametrize("name", layouts())
def test_gather_equals_indexing(kernels, name):
    source, rows = layouts()[name], np.array([19, 0, 3, 3, 7])
    out = gather(source, rows)
    np.testing.assert_array_equal(out, source[rows], strict=True)
    assert out.flags.c_contiguous
    assert not np.shares_memory(out, source)


def test_columns_of_every_layout_are_gathered_in_one_call(kernels):
    sources, rows = list(layouts().values()), np.array([19, 0, 3, 3, 7])
    for source, out in zip(sources, gather_each(sources, rows), strict=True):
        np.testing.assert_array_equal(out, source[rows], strict=True)
    with pytest.raises(IndexError):
        gather_each([np.zeros(30), np.zeros(19), np.zeros(30)], rows)


@pytest.mark.parametrize(
    "width", [1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 33, 64, 511, 512, 540, 1025, 3136, 5001]
)
def test_gather_of_large_blocks_at_every_kind_of_width(kernels, width):
    rng = np.random.default_rng(width)
    source = rng.integers(0, 256, (500, width), np.uint8)
    rows = rng.integers(0, 500, 1_200_001 // max(width, 8))
    np.testing.assert_array_equal(gather(source, rows), source[rows])


@pytest.mark.parametrize("row", [-1, 10, 2**62])
@pytest.mark.parametrize("dtype", [float, object])
def test_a_row_outside_the_source_is_refused(kernels, row, dtype):
    with pytest.raises(IndexError):
        gather(np.zeros((10, 3), dtype), np.array([0, row]))


@needs_native
def test_native_functions_check_lengths():
    rows = np.zeros(4, np.int64)
    with pytest.raises(ValueError, match="size of the chosen rows"):
        backend.native.gather((np.zeros((5, 8)),), rows, (np.zeros((3, 8)),))
    with pytest.raises(ValueError, match="differ in length"):
        backend.native.permute(rows, 1000, KEY, np.zeros(3, np.int64))
    with pytest.raises(ValueError, match="differ in length"):
        backend.native.permute(rows, 1000, np.zeros(2, np.uint64), rows.copy())


@needs_native
@pytest.mark.parametrize(
    ("source", "out", "cause"),
    [
        (np.zeros((5, 8))[:, ::2], np.zeros((2, 4)), "contiguous"),
        (np.zeros((5, 4)), np.zeros((2, 8))[:, ::2], "size"),
        (np.zeros((5, 4)), np.broadcast_to(0.0, (2, 4)), "size"),
        (np.zeros((5, 4)), np.zeros((2, 3)), "size"),
        (np.zeros(()), np.zeros(()), "size"),
        (np.zeros(5), np.zeros(2, np.uint8), "one dtype"),
        (np.zeros(5, object), np.zeros(2, object), "without objects"),
        (bytes(5), np.zeros(2, np.uint8), "an array"),
    ],
)
def test_the_native_gather_refuses_what_it_cannot_copy_safely(source, out, cause):
    with pytest.raises(ValueError, match=cause):
        backend.native.gather((source,), np.zeros(2, np.int64), (out,))


@needs_native
@pytest.mark.parametrize("kernel", ["permute", "gather"])
def test_native_kernels_release_the_gil(kernel):
    """With switching off, this thread sees the output half written only if the GIL is free."""
    positions = np.ones(20_000_000, np.int64)
    out = np.full(len(positions), -1)
    work = {
        "permute": lambda: backend.native.permute(positions, 10**9, KEY, out),
        "gather": lambda: backend.native.gather((np.zeros(2, np.int64),), positions, (out,)),
    }[kernel]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        thread = threading.Thread(target=work)
        thread.start()
        unfinished = out[-1] == -1
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert unfinished
    assert out[-1] != -1


def test_memory_is_used_again_only_after_its_last_view_is_gone():
    def address(array):
        return array.ctypes.data

    block = allocate((777_777,), np.dtype("u1"))
    first, view = address(block), memoryview(block[10:20])
    del block
    gc.collect()
    others = [allocate((777_777,), np.dtype("u1")) for _ in range(20)]
    assert first not in map(address, others)
    del view
    assert address(allocate((777_777,), np.dtype("u1"))) == first
