"""Blocks, threads and memory."""

import gc
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice

import h5py
import numpy as np
import pytest

import feedline as fl
from feedline._formats.range import Range
from feedline._kernels import memory
from feedline._runtime import read_ahead
from feedline._runtime.fan_out import fan_out
from feedline._runtime.run import Iteration
from feedline._runtime.threads import Workers


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("feedline")]


def large():
    return fl.range(10**12).shuffle(seed=0)


def run(code):
    code = "import feedline as fl, numpy as np, os, threading\n" + textwrap.dedent(code)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def peak_megabytes(work):
    memory._idle.clear()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("leave", ["break", "raise", "drop"])
def test_leaving_a_loop_early_ends_its_threads(streams, leave):
    gc.collect()
    ds = (large().filter(lambda _: True) if streams else large()).batch(1000)

    def loop():
        for number, _ in enumerate(ds):
            if number == 30:
                assert our_threads()
                if leave == "raise":
                    raise KeyError
                break

    if leave == "drop":
        batches = iter(ds)
        _ = list(islice(batches, 30))
        assert our_threads()
        del batches
    elif leave == "raise":
        with pytest.raises(KeyError):
            loop()
    else:
        loop()
    assert not our_threads()


def test_small_data_starts_no_thread():
    gc.collect()
    for _ in fl.from_arrays(np.zeros((150, 4))).shuffle().batch(16):
        assert not our_threads()


def test_kept_batches_are_never_overwritten():
    x = np.arange(200_000 * 64, dtype=np.int32).reshape(-1, 64)
    ds = fl.from_arrays(x, np.arange(len(x))).shuffle(seed=0).batch(100)
    kept = [batch for _ in range(3) for batch in islice(ds, 0, None, 450)]
    assert all(np.array_equal(rows, x[numbers]) for rows, numbers in kept)


def test_threads_may_read_one_plan_at_once():
    train = fl.range(300_000).split(test=0.1).train.shuffle(seed=0)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda size: train.batch(size).to_numpy(), range(50, 54)))
    assert all(np.array_equal(result, train.to_numpy()) for result in results)


def test_an_error_in_a_block_comes_after_every_batch_before_it(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", data=np.arange(9000), chunks=(100,), fletcher32=True)
        offset = x.id.get_chunk_info(77).byte_offset
    with open(tmp_path / "x.h5", "r+b") as file:
        file.seek(offset)
        file.write(b"damage")
    batches = []
    with h5py.File(tmp_path / "x.h5") as file, pytest.raises(OSError, match="read"):
        batches.extend(fl.from_arrays(file["x"]).batch(10))
    assert np.concatenate(batches).tolist() == list(range(7700))


def test_a_trillion_rows_shuffle_in_constant_memory():
    assert peak_megabytes(lambda: large().batch(100).peek()) < 1
    assert peak_megabytes(lambda: sum(1 for _ in islice(large().batch(100), 50_000))) < 30


def test_windows_are_never_materialised():
    series = np.zeros((1_462_220, 1), np.float32)

    def epoch():
        train, _ = fl.from_arrays(series).windows(30, horizon=30).split(validation=0.2)
        assert sum(1 for _ in train.shuffle().batch(500)) == 2340

    # The windows are 280 MB. Blocks in flight and spare buffers take up to 60, by their timing.
    assert peak_megabytes(epoch) < 80


@pytest.mark.parametrize("columns", [slice(None), slice(500), slice(None, None, 2)])
def test_a_mapped_source_is_never_read_whole(kernels, tmp_path, columns):
    """The file is sparse, and far larger than memory: reading it whole would never end."""
    huge = np.memmap(tmp_path / "x", np.float32, "w+", shape=(2 * 10**8, 1000))

    def look():
        ds = fl.from_arrays(huge[:, columns]).shuffle(seed=0).batch(4)
        assert not ds.peek().any()
        assert ds.state_dict()
        assert ds.explain()

    assert peak_megabytes(look) < 5


def test_a_program_may_end_in_mid_epoch():
    assert run("""
        batches = iter(fl.from_arrays(np.zeros((10**5, 500))).shuffle().repeat().batch(100))
        print(len([next(batches) for _ in range(200)]))
    """) == ["200"]


def test_an_epoch_goes_on_after_the_main_thread_has_ended():
    assert run("""
        def train():
            threading.main_thread().join()
            print(sum(map(len, fl.range(10**6).shuffle().batch(100))))
        threading.Thread(target=train).start()
    """) == ["1000000"]


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_a_forked_child_finishes_the_epoch_without_the_threads():
    assert (
        run("""
        batches = iter(fl.range(2 * 10**6).shuffle(seed=0).batch(100))
        seen = sum(int(next(batches).sum()) for _ in range(500))
        if os.fork():
            os.wait()
        print(seen + sum(int(batch.sum()) for batch in batches), flush=True)
    """)
        == [str(sum(range(2 * 10**6)))] * 2
    )


def test_large_rows_after_small_ones_are_read_a_few_at_a_time():
    shapes = [(900, 2), (700, 100_000), (400, 3)]
    first, second, third = (fl.from_arrays(np.zeros(shape, np.float32)) for shape in shapes)
    ds, found = first.concatenate(second).concatenate(third).enumerate(), []
    assert peak_megabytes(lambda: found.extend((int(n), len(row)) for n, row in ds)) < 90
    assert found == list(enumerate(size for rows, size in shapes for _ in range(rows)))


def large_row(number):
    return np.full(100_000, number % 256, np.uint8)


def large_rows():
    return fl.from_generator(lambda: map(large_row, range(2000)))


@pytest.mark.parametrize(
    "build",
    [
        large_rows,
        lambda: fl.range(2000).map(large_row).filter(len),
        lambda: fl.mix([large_rows()], seed=0),
        lambda: fl.range(1).flat_map(lambda _: large_rows()),
    ],
)
def test_skipping_large_rows_of_a_function_holds_few(build):
    found = []
    assert peak_megabytes(lambda: found.append(build().skip(1999).peek()[0])) < 50
    assert found == [1999 % 256]


def test_the_indexed_inputs_of_a_streamed_mix_share_their_memory():
    rows = np.zeros((6000, 1000), np.float32)
    parts = [fl.from_arrays(rows) for _ in range(40)]
    ds = fl.mix([fl.from_generator(lambda: rows[:5]), *parts], seed=0).batch(256)
    assert peak_megabytes(lambda: sum(1 for _ in islice(ds, 100))) < 160


def test_blocks_grow_although_every_read_is_slow(monkeypatch):
    monkeypatch.setattr(read_ahead, "BLOCK_SECONDS", 1e-9)
    monkeypatch.setattr(read_ahead, "perf_counter", count().__next__)
    monkeypatch.setattr(read_ahead, "_MOST_THREADS", 0)
    blocks = read_ahead.read_blocks(fl.range(1000)._plan, Iteration(), 0, 0)
    sizes = [len(block) for block in blocks]
    assert sum(sizes) == 1000
    assert len(sizes) < 20


def test_blocks_stay_large_while_their_reading_is_hidden(monkeypatch):
    """Each read takes 30 ms, as when it waits for the GIL. The caller takes longer still."""
    clock, read = threading.local(), Range.read

    def pass_time(seconds):
        clock.now = getattr(clock, "now", 0) + seconds

    def slow(self, at, run):
        pass_time(0.03 if threading.current_thread().name == "feedline-read" else 1e-4)
        return read(self, at, run)

    monkeypatch.setattr(Range, "read", slow)
    monkeypatch.setattr(read_ahead, "perf_counter", lambda: getattr(clock, "now", 0))
    sizes = []
    with closing(read_ahead.read_blocks(fl.range(10**12)._plan, Iteration(), 0, 0)) as blocks:
        for block in islice(blocks, 40):
            sizes.append(len(block))
            pass_time(0.05)
    assert sizes[-1] == max(sizes) > 100_000


@pytest.mark.parametrize("copies", [True, False])
def test_the_caller_lends_the_gil_only_while_that_is_of_use(copies):
    caller, lent = read_ahead._Caller(), 0
    caller.note_block(is_late=True)
    assert caller.signal() is None, "a caller that does nothing keeps nobody waiting"
    caller.seconds = 0.01
    caller.note_block(is_late=True)
    while lent < 10 and (on_copy := caller.signal()):
        if copies:
            on_copy()
        caller.lend_gil()
        lent += 1
    assert lent == (10 if copies else 3)


def test_a_thread_makes_way_for_a_caller_that_never_waits(monkeypatch):
    monkeypatch.setattr(read_ahead, "usable_cores", lambda: 2)
    gc.collect()
    counts = []
    with closing(read_ahead.read_blocks(large()._plan, Iteration(), 0, 0)) as blocks:
        for _ in islice(blocks, 500):
            counts.append(len(our_threads()))
            if 2 in counts and counts[-1] == 1:
                break
            time.sleep(0.02)
        assert counts[-2:] == [2, 1]
        assert any(len(our_threads()) == 2 for _ in islice(blocks, 500))


def test_a_caller_that_holds_the_gil_gets_the_same_batches():
    x = np.arange(100_000 * 64, dtype=np.int32).reshape(-1, 64)
    ds, numbers = fl.from_arrays(x, np.arange(len(x))).shuffle(seed=0).batch(100), []
    wanted = ds.to_numpy()[1].tolist()
    for rows, labels in ds:
        numbers += [first // 64 for first in rows[:, 0].tolist()]
        assert numbers[-100:] == labels.tolist()
    assert numbers == wanted


def test_pieces_that_fail_together_keep_nothing_alive():
    both_have_begun, held = threading.Barrier(2), []

    def fail(start, stop):
        rows = np.zeros(8)
        held.append(weakref.ref(rows))
        both_have_begun.wait(60)
        raise ValueError(start)

    gc.disable()
    try:
        with closing(Workers(1)) as helpers, pytest.raises(ValueError, match="0"):
            fan_out(fail, 2, helpers, 2)
        assert [reference() is None for reference in held] == [True, True]
    finally:
        gc.enable()
