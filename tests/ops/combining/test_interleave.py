"""`flat_map` and `interleave`."""

import gc
import threading
import weakref
from itertools import islice, product

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract, through_json
from tests.ops.combining import reference

SIZES = [3, 0, 7, 1, 0, 0, 12, 4, 4, 30, 2]


def part(i):
    return fl.range(100 * i, 100 * i + SIZES[i])


def outer():
    return fl.range(len(SIZES))


@pytest.mark.slow
def test_the_order_is_that_of_tensorflow():
    tf = pytest.importorskip("tensorflow")
    sizes = tf.constant(SIZES, tf.int64)

    def their_part(i):
        return tf.data.Dataset.range(100 * i, 100 * i + sizes[i])

    theirs = tf.data.Dataset.range(len(SIZES))
    assert list(outer().flat_map(part)) == list(theirs.flat_map(their_part).as_numpy_iterator())
    for shape in product([1, 2, 3, 4, 20], [1, 2, 4]):
        wanted = list(theirs.interleave(their_part, *shape).as_numpy_iterator())
        assert reference.interleaved(map(part, range(len(SIZES))), *shape) == wanted
        for calls, batch in product([None, 2], [1, 5, 64]):
            ours = outer().interleave(part, *shape, calls).batch(batch)
            assert ours.to_numpy().tolist() == wanted, (shape, calls, batch)


def test_the_default_cycle_is_fixed():
    for default in (None, fl.AUTOTUNE):
        assert list(outer().interleave(part, default)) == list(outer().interleave(part, 4, 1))


INNER = {
    "indexed": part,
    "unseeded": lambda i: part(i).shuffle(),
    "buffered": lambda i: part(i).filter(lambda x: x % 4 > 0).shuffle(3),
    "nested": lambda i: fl.range(2).flat_map(lambda _: part(i).take(3).shuffle()),
}


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
@pytest.mark.parametrize("calls", [None, 2])
def test_contract(inner, calls):
    check_contract(lambda: outer().shuffle(seed=0).interleave(inner, 3, 2, calls), every=11)


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_contract_between_buffers(inner):
    def build():
        source = fl.from_generator(lambda: range(len(SIZES))).shuffle(4, seed=0)
        return source.flat_map(inner).shuffle(6, seed=1).batch(4)

    check_contract(build, every=4)


def test_contract_of_endless_inner_datasets():
    def build():
        return fl.range(2, 4).interleave(lambda i: part(i).shuffle(seed=0).repeat()).batch(7)

    check_contract(build, limit=8)


def test_inner_batches_and_ragged_fields_are_known():
    batches = outer().flat_map(lambda i: part(i).batch(2))
    assert batches.to_numpy().tolist() == list(outer().flat_map(part))
    ragged = fl.Ragged([1, 2, 3], [0, 1, 3])
    rows = fl.range(2).flat_map(lambda _: fl.from_arrays(ragged))
    assert rows.batch(3).peek().to_list() == [[1], [2, 3], [1]]


def test_a_state_loads_with_other_parallelism():
    first, second = outer().interleave(part, 3, 1, 4), outer().interleave(part, 3)
    rows = iter(first)
    list(islice(rows, 9))
    second.load_state_dict(through_json(first.state_dict()))
    assert list(second) == list(rows)


def test_resuming_makes_only_the_open_datasets_and_reads_none_of_them_again():
    made, read = [], []

    def logged(i):
        made.append(int(i))
        return fl.range(100 * i, 100 * i + 100).map(lambda x: read.append(int(x)) or x)

    first, second = (fl.range(20).interleave(logged, 2) for _ in range(2))
    list(islice(first, 1650))
    second.load_state_dict(through_json(first.state_dict()))
    del made[:], read[:]
    assert list(islice(second, 2)) == read == [1625, 1725]
    assert made == [16, 17]


def test_unseeded_steps_inside_differ_by_element_and_epoch():
    rows = fl.range(3).flat_map(lambda _: fl.range(20).shuffle())
    orders = np.reshape([list(rows), list(rows)], (6, 20))
    assert len(np.unique(orders, axis=0)) == 6


def test_an_unseeded_step_from_outside_the_function_is_refused_and_left_alone():
    shared = fl.range(20).shuffle()
    before = shared.to_numpy().tolist()
    with pytest.raises(fl.PlanError, match=r"shuffle at test_interleave.py:\d+ has no seed"):
        next(iter(fl.range(2).flat_map(lambda _: shared.take(5))))
    assert shared.to_numpy().tolist() == before


def test_a_function_that_gives_other_data_cannot_be_resumed():
    rng = np.random.default_rng(0)
    rows = fl.range(3).flat_map(lambda _: fl.from_arrays(rng.permutation(30)))
    list(islice(rows, 40))
    rows.load_state_dict(rows.state_dict())
    with pytest.raises(fl.StateError, match="for row 1 of range.*other steps or data"):
        list(rows)


def test_finished_datasets_are_let_go():
    arrays = []

    def load(i):
        array = np.full(3, i)
        arrays.append(weakref.ref(array))
        return fl.from_arrays(array)

    rows = iter(fl.range(50).flat_map(load))
    list(islice(rows, 140))
    gc.collect()
    assert sum(array() is not None for array in arrays) <= 2


def test_parallel_calls_and_reads_overlap_and_their_threads_end():
    calls, reads = threading.Barrier(2, timeout=20), threading.Barrier(2, timeout=20)

    def slow_rows():
        yield 0
        reads.wait()
        yield 1

    def slow(_):
        calls.wait()
        return fl.from_generator(slow_rows)

    before = set(threading.enumerate())
    assert list(fl.range(2).interleave(slow, 2, 1, 2)) == [0, 0, 1, 1]
    rows = iter(fl.range(9).interleave(lambda _: fl.range(9999).filter(bool), 3, 1, 2))
    list(islice(rows, 5))
    rows.close()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("calls", [None, 3])
@pytest.mark.parametrize("place", ["input", "function", "dataset"])
def test_an_error_comes_in_order_and_names_the_element(calls, place):
    def failing(i, here):
        return int(i) + 0 // int(i != 3 or here != place)

    def make(i):
        return fl.from_arrays([failing(i, "function")] * 2).map(lambda x: failing(x, "dataset"))

    given = []
    with pytest.raises(ZeroDivisionError) as caught:
        given.extend(fl.range(6).map(lambda i: failing(i, "input")).interleave(make, 1, 1, calls))
    assert given == [0, 0, 1, 1, 2, 2]
    assert ("row 0 of from_arrays" if place == "dataset" else "row 3 of range") in "".join(
        caught.value.__notes__
    )


def test_what_inner_readers_skip_is_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n{"x": \n{"x": 3}\n')
    rows = fl.from_arrays([str(tmp_path / "a.jsonl")] * 2)
    rows = rows.flat_map(lambda path: fl.read_jsonl(path, on_error="skip"))
    with pytest.warns(fl.FeedlineWarning, match="skipped 2"):
        assert [row["x"] for row in rows] == [1, 3, 1, 3]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: list(outer().flat_map(np.arange)), "return a dataset, but it returned ndarray"),
        (lambda: outer().flat_map(part(0)), "needs a function"),
        (lambda: outer().interleave(part, 0), "cycle_length to be a whole number of at least 1"),
        (lambda: outer().interleave(part, 2, 0), "block_length"),
        (lambda: outer().interleave(part, 2, 1, 0), "num_parallel_calls"),
        (lambda: fl.range(2).repeat().flat_map(lambda _: fl.range(0)).peek(), "look for ever"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises(fl.PlanError, match=message):
        use()
