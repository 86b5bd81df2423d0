"""Workers and prefetch change no batch, draw, error or state."""

import pickle
import threading
import time
import tracemalloc
from itertools import islice

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._runtime.background import Lookahead
from tests.contract import steps_core, steps_parallel
from tests.contract.chains import pipelines
from tests.contract.checks import block_bytes, check_contract, plain, through_json, values


def augmented(source, mode, prefetch):
    ds = source(23).random_map(lambda x, rng: (x, rng.normal(size=2)), seed=5, **mode)
    ds = ds.repeat(2).shuffle(7, seed=1).batch(4)
    return ds.prefetch() if prefetch else ds


def history(ds):
    return [(plain(element), ds.state_dict()) for _ in range(2) for element in ds]


@pytest.mark.parametrize("prefetch", [False, True])
def test_batches_draws_and_states_are_those_of_no_workers(numbers, mode, prefetch):
    assert history(augmented(numbers, mode, prefetch)) == history(augmented(numbers, {}, False))


@pytest.mark.parametrize("size", [1, 7, 50])
def test_a_stream_that_is_read_in_bulk_keeps_its_states(mode, size):
    def build(mode):
        ds = fl.range(120).filter(lambda x: x % 5).repeat(2).map(lambda x: x + 1, **mode)
        return ds.random_map(lambda x, rng: x + rng.random(), seed=0, **mode).batch(size)

    assert history(build(mode)) == history(build({}))


def test_a_stream_is_read_in_bulk_for_the_workers(monkeypatch):
    reads, fetch = [], Lookahead.fetch
    monkeypatch.setattr(Lookahead, "fetch", lambda *given: reads.append(1) or fetch(*given))
    ds = fl.from_generator(lambda: range(6400)).map(abs, 2).map(abs, 2).batch(64)
    assert np.concatenate(list(ds)).tolist() == list(range(6400))
    assert len(reads) < 3200


def test_the_contract_holds(numbers, mode):
    assert len(check_contract(lambda: augmented(numbers, mode, True), every=3)) == 12


def test_a_state_resumes_under_other_workers(numbers, mode):
    expected = [plain(batch) for batch in augmented(numbers, {}, False)]
    first = augmented(numbers, mode, True)
    batches = iter(first)
    head = [plain(batch) for batch in islice(batches, 5)]
    for other in ({}, {"num_parallel_calls": 2}, {"workers": "processes"}):
        second = augmented(numbers, other, False)
        second.load_state_dict(through_json(first.state_dict()))
        assert head + [plain(batch) for batch in second] == expected


def test_each_pass_of_a_shuffled_repeat_holds_every_row_once(mode):
    ds = fl.range(1000).map(lambda x: x, **mode).prefetch().repeat().shuffle(17).batch(125)
    passes = np.concatenate(list(islice(ds.prefetch(fl.AUTOTUNE), 24))).reshape(3, 1000)
    assert (np.sort(passes) == np.arange(1000)).all()
    assert passes[0, :17].max() > 100


SHAPES = {
    "twice in a zip": lambda m: fl.zip(m, m.shuffle(seed=0)).batch(7),
    "twice in a concatenate": lambda m: m.concatenate(m).shuffle(seed=0).batch(7),
    "windows": lambda m: m.windows(5, horizon=2).shuffle(seed=0).batch(3),
    "rows dropped unused": lambda m: fl.zip(m, fl.from_generator(lambda: range(300))).shard(7, 2),
    "unbatched": lambda m: m.batch(8).map(lambda x: x + 1, 2).unbatch().batch(5),
    "a split": lambda m: m.split(test=0.3).test.batch(4).prefetch(2),
}


@pytest.mark.filterwarnings("ignore:.* times for each row")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1, 4 << 20])
def test_a_function_that_works_in_place_sees_each_row_fresh(workers, shape, size):
    def doubled(row):
        row *= 2
        return row

    def build(mode):
        return SHAPES[shape](fl.from_arrays(np.arange(600).reshape(300, 2)).map(doubled, **mode))

    with block_bytes(size):
        assert list(map(plain, build(workers))) == list(map(plain, build({})))


def test_rows_asked_for_out_of_turn_are_read_again(workers):
    from feedline._core.positions import Positions
    from feedline._runtime.run import Iteration

    ds = fl.from_arrays(np.ones((50, 1))).enumerate()
    ds = ds.map(lambda i, row: np.add(row, i, out=row), **workers)
    block, order = ds._plan.read(Positions.between(0, 50), Iteration()), np.arange(50)[::-1]
    assert [row[0] for row in block.take(order)] == (order + 1).tolist()


def test_results_that_finish_out_of_order_come_in_order(numbers):
    ds = numbers(60).map(lambda x: time.sleep(0.003 * (5 - x % 6)) or x, 6)
    assert ds.to_numpy().tolist() == list(range(60))


@pytest.mark.parametrize("batch", [None, 1, 3])
@pytest.mark.parametrize("size", [1, 4 << 20])
def test_workers_stay_busy_across_batches_and_blocks(numbers, batch, size):
    together = threading.Barrier(8, timeout=20)

    def meet(x):
        if 40 <= x < 48:
            together.wait()
        time.sleep(0.026)  # So slow that a task is one row.
        return x

    ds = numbers(64).map(meet, 8)
    with block_bytes(size):
        assert len(list(ds.batch(batch) if batch else ds)) == -(-64 // (batch or 1))


def test_no_more_calls_run_at_once_than_were_asked_for():
    slots = threading.Semaphore(3)

    def call(x):
        assert slots.acquire(blocking=False)
        time.sleep(0.002)
        slots.release()
        return x

    assert len(fl.range(100).map(call, 3).to_numpy()) == 100


@pytest.mark.parametrize("prefetch", [False, True])
def test_plain_functions_stay_on_one_thread(numbers, mode, prefetch):
    before, after = set(), set()
    ds = numbers(200).map(lambda x: before.add(threading.current_thread()) or x)
    ds = ds.map(lambda x: x, **mode).batch(5)
    ds = ds.prefetch(2) if prefetch else ds
    assert len(list(ds.map(lambda x: after.add(threading.current_thread()) or x))) == 40
    assert after == {threading.current_thread()}
    assert len(before) == 1
    assert (before == after) is not prefetch


def test_prefetch_works_ahead_by_its_buffer_and_no_further(numbers):
    made, ahead = [], threading.Event()

    def note(x):
        made.append(x)
        if x == 24:
            ahead.set()
        return x

    rows = iter(numbers(1000).map(note).prefetch(5))
    for _ in range(22):
        time.sleep(0.002)
        next(rows)
    assert ahead.wait(20)
    time.sleep(0.1)
    assert len(made) <= 22 + 6


def test_an_error_before_the_workers_waits_for_its_place(numbers, mode):
    ds = numbers(100).map(lambda x: 1 // int(x - 57)).map(lambda x: x, **mode).batch(10).prefetch()
    batches = []
    with pytest.raises(ZeroDivisionError) as caught:
        batches.extend(ds)
    assert len(batches) == ds.state_dict()["position"] == 5
    assert len(caught.value.__notes__) == 1
    assert "row 57" in caught.value.__notes__[0]


def test_a_generator_that_fails_gives_its_rows_first(mode):
    def rows():
        yield from range(30)
        raise OSError("gone")

    seen = []
    with pytest.raises(OSError, match="gone"):
        seen.extend(fl.from_generator(rows).map(lambda x: x, **mode).prefetch())
    assert seen == list(range(30))


def test_a_failure_in_a_row_that_is_never_used_is_no_error(numbers, mode):
    ds = numbers(50).map(lambda x: 100 // int(x % 10 - 1), **mode).prefetch().shard(10, 3).take(4)
    assert list(ds) == [50] * 4


def test_a_sequence_is_fetched_by_workers(workers):
    class Squares:
        def __len__(self):
            return 40

        def __getitem__(self, i):
            assert type(i) is int
            return i * i, {39: None}.get(i, 1) + 0

    ds = fl.from_sequence(Squares(), **workers)
    assert sorted(ds.take(39).shuffle().to_numpy()[0]) == [i * i for i in range(39)]
    with pytest.raises(TypeError) as caught:
        list(ds)
    assert "row 39 of 40" in caught.value.__notes__[0]


def test_next_batch_and_a_pickled_dataset_use_workers_too(workers):
    ds = fl.range(20).map(lambda x: x * 2, **workers)
    assert ds.next_batch(30).tolist() == (fl.range(20).next_batch(30) * 2).tolist()
    assert list(pickle.loads(cloudpickle.dumps(ds))) == list(ds)


def odd_only(x):
    return [x][1 - x % 2]


def test_skipped_rows_are_counted_and_reported(numbers, mode):
    ds = numbers(21).map(odd_only, on_error="skip", **mode).batch(4)
    with pytest.warns(fl.FeedlineWarning, match=r"skipped 11 .*IndexError.* row 0 of"):
        assert np.concatenate(list(ds)).tolist() == list(range(1, 21, 2))
    assert ds.skipped == 11
    assert ds.element_spec == fl.Spec((None,), "int64")
    with pytest.raises(TypeError, match="no length"):
        len(ds)


def test_only_skips_before_what_was_received_are_counted(mode):
    ds = fl.range(10_000).map(odd_only, on_error="skip").map(lambda x: x, **mode).prefetch().take(3)
    with pytest.warns(fl.FeedlineWarning, match="skipped 3 "):
        assert list(ds) == [1, 3, 5]


def test_skipping_keeps_the_draws_of_the_other_rows(numbers, mode):
    def draw(x, rng):
        return odd_only(x) + rng.random()

    everything = numbers(12).random_map(lambda x, rng: x + rng.random(), seed=3).to_numpy()
    with pytest.warns(fl.FeedlineWarning):
        kept = numbers(12).random_map(draw, seed=3, on_error="skip", **mode).to_numpy()
    assert kept.tolist() == everything[1::2].tolist()


def test_skipping_hides_no_other_fault(mode):
    with pytest.raises(IndexError):
        list(fl.range(5).map(odd_only).map(lambda x: x, on_error="skip", **mode))
    with pytest.raises(fl.DataError, match="is a `return` missing"):
        list(fl.range(5).map(lambda x: None, on_error="skip", **mode))


def test_skipping_everything_for_ever_is_an_error():
    ds = fl.range(5).repeat().map(lambda x: x.missing, on_error="skip").batch(500)
    with pytest.raises(fl.DataError, match="for ever"), pytest.warns(fl.FeedlineWarning):
        next(iter(ds))


def test_skipping_decides_order():
    state = fl.range(5).map(odd_only).state_dict()
    with pytest.raises(fl.StateError, match="another pipeline"):
        fl.range(5).map(odd_only, on_error="skip").load_state_dict(state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* skipped .* in this epoch")
@settings(max_examples=25)
@given(pipelines(most_steps=2), st.data())
def test_skipping_keeps_the_contract_in_chains(pipeline, data):
    for step in (steps_parallel.skipping_map, steps_parallel.prefetch, steps_core.shuffle):
        pipeline = step(pipeline, data.draw)
    assert list(map(values, check_contract(pipeline.build, every=3))) == pipeline.model(1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.map(abs, 0), "num_parallel_calls to be a whole number of at least 1"),
        (lambda ds: ds.map(abs, True), "num_parallel_calls"),
        (lambda ds: ds.map(abs, 10**6), "at most 1,024"),
        (lambda ds: ds.map(abs, workers=4), "workers to be 'threads' or 'processes', not 4"),
        (lambda ds: ds.random_map(abs, on_error="ignore"), "on_error to be 'raise' or 'skip'"),
        (lambda ds: ds.prefetch(0), "buffer_size"),
        (lambda ds: ds.profile(time_budget=0), "time_budget to be a number above 0"),
    ],
)
def test_wrong_arguments_are_refused(build, message):
    with pytest.raises(fl.PlanError, match=message):
        build(fl.range(3))


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["threads", "processes", None])
def test_memory_follows_the_bytes_when_rows_suddenly_grow(numbers, workers):
    def grown(n):
        return np.full(10 if n < 1500 else 400_000, n % 251, np.uint8)

    rows = numbers(2400)
    rows = rows.map(grown, 2, workers=workers) if workers else rows.map(grown).prefetch()
    tracemalloc.start()
    try:
        assert [int(row[-1]) for row in rows] == [n % 251 for n in range(2400)]
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_a_task_that_pauses_changes_no_result_and_no_error(numbers, mode, monkeypatch):
    monkeypatch.setattr("feedline._runtime.executors.base.HEAVY_BYTES", 1)

    def wide(n, rng):
        return np.full(1 if n < 400 else 40_000, rng.integers(99))[: 1 // int(n != 777) * 10**6]

    def sums(**arguments):
        rows = numbers(900).random_map(wide, seed=0, on_error="skip", **arguments).shard(7, 0)
        with pytest.warns(fl.FeedlineWarning, match="skipped 1 .*777"):
            return [row.sum() for row in rows]

    assert sums(**mode) == sums()
