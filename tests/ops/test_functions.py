"""Users' functions: what they get, when they run, and what becomes of their results and errors."""

import threading
import traceback

import numpy as np
import pytest

import feedline as fl


def test_a_function_runs_on_the_calling_thread_and_not_ahead():
    calls = []

    def record(x):
        calls.append(threading.get_ident())
        return x

    for ds in (fl.range(10**6), fl.range(10**6).filter(lambda _: True)):
        calls.clear()
        for number, _ in zip(range(1, 200), ds.map(record).batch(50), strict=False):
            assert len(calls) == 50 * number
        assert set(calls) == {threading.get_ident()}


def test_building_and_printing_run_no_function():
    def fail(*_):
        raise AssertionError

    ds = fl.range(9).map(fail).select(0).windows(2).unbatch().filter(fail).batch(2)
    assert repr(ds.concatenate(ds)).endswith("? batches>")


def test_a_function_may_change_its_argument_and_return_shared_memory():
    x, shared = np.zeros((4, 2)), np.zeros(2)

    def spoil(row):
        row += 1
        shared[:] += 1
        return row, shared

    rows, counts = fl.from_arrays(x).map(spoil).batch(4).peek()
    assert (x.sum(), rows.sum(), counts[:, 0].tolist()) == (0, 8, [1, 2, 3, 4])


def test_results_are_contiguous_and_share_nothing():
    one, two = fl.from_arrays(np.ones((4, 3))).batch(4).map(lambda x: (x.T, x.T)).peek()
    assert one.flags.c_contiguous
    assert not np.shares_memory(one, two)


def fail_on_17(x, **_):
    if x == 17:
        raise KeyError("seventeen")
    return True


@pytest.mark.parametrize("step", ["map", "random_map", "filter"])
@pytest.mark.parametrize(
    "before",
    [
        lambda ds: ds.shuffle(seed=0),
        lambda ds: ds.split(test=1).train.repeat(2).skip(3),
        lambda ds: ds.shuffle(seed=0).filter(lambda x: x % 2).shuffle(5, seed=0),
    ],
)
def test_an_error_keeps_its_type_and_traceback_and_comes_in_order(step, before):
    ds = before(fl.from_arrays(np.arange(40)))
    good, batches = ds.to_numpy().tolist().index(17) // 2, []
    with pytest.raises(KeyError, match="seventeen") as caught:
        batches.extend(getattr(ds, step)(fail_on_17).batch(2))
    assert len(batches) == good
    assert traceback.extract_tb(caught.tb)[-1].name == "fail_on_17"
    (note,) = caught.value.__notes__
    assert note.startswith(f"Raised in {step}(fail_on_17")
    assert "on row 17 of from_arrays() at test_functions.py:" in note


@pytest.mark.parametrize("error", [IndexError, StopIteration])
@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("where", ["map", "filter", "sequence", "generator", "zip"])
def test_an_error_that_looks_like_an_end_never_ends_an_epoch(error, size, where):
    def fn(x):
        if x == 3:
            raise error
        return x

    class Rows(list):
        def __getitem__(self, row):
            return fn(row)

    ds = {
        "map": fl.range(9).map(fn),
        "filter": fl.range(9).filter(fn),
        "sequence": fl.from_sequence(Rows(range(9))),
        "generator": fl.from_generator(lambda: (fn(x) for x in range(9))),
        "zip": fl.zip(fl.range(9).map(fn), fl.range(9)),
    }[where]
    with pytest.raises(IndexError if error is IndexError else RuntimeError):
        list(ds.batch(size) if size else ds)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            lambda x: np.zeros(2 + x),
            r"differ in shape: the array is \(2,\) in row 0.* \(3,\) in row 1",
        ),
        (lambda x: {"y": 0.5 if x else 0}, "differ in dtype: field 'y' is int64 .* float64"),
        (lambda x: "a" if x else 0, "is int64 .* str"),
        (lambda x: {f"k{x}": 0}, r"different fields: .*\{k0: int64\}.*\{k1: int64\}"),
        (lambda x: None, "is a `return` missing"),
        (lambda x: [np.zeros(2), x], "a list is one array.*use a tuple"),
    ],
)
def test_results_that_do_not_batch(fn, message):
    with pytest.raises(fl.DataError, match=message):
        list(fl.range(4).map(fn).batch(2))


def test_a_predicate_must_give_one_truth_value():
    with pytest.raises(fl.DataError, match=r"bool\[2\], where one True or False"):
        list(fl.range(4).batch(2).filter(lambda x: x > 0))
    with pytest.raises(fl.DataError, match="`return` missing"):
        list(fl.range(4).filter(lambda x: None))


def test_a_declared_spec_converts_numbers_but_changes_no_value():
    def convert(value, dtype):
        return fl.range(1).map(lambda _: value, spec=fl.Spec((), dtype)).peek()

    assert repr(convert(0.1, "float32")) == repr(np.float32(0.1))
    assert repr(convert(3.0, "uint8")) == repr(np.uint8(3))
    for value, dtype in [
        (0.5, "int64"),
        (300, "uint8"),
        (-1, "uint8"),
        (1e300, "float32"),
        ("1", "int64"),
        (b"a", str),
        ([1], "int64"),
        ((1, 2), "int64"),
    ]:
        with pytest.raises(fl.DataError, match="spec="):
            convert(value, dtype)


def test_a_field_declared_variable_batches_into_ragged():
    ds = fl.range(4).map(lambda n: np.arange(n), spec=fl.Spec((None,), "int64"))
    assert ds.batch(4).peek().to_list() == [[], [0], [0, 1], [0, 1, 2]]
    assert ds.batch(4).element_spec == fl.Spec((None, None), "int64")


def test_observed_specs():
    rows = fl.range(10).map(
        lambda n: {"fixed": np.zeros(3, "f4"), "varies": np.arange(n), "s": "a"}
    )
    assert rows.element_spec == {
        "fixed": fl.Spec((3,), "float32"),
        "varies": fl.Spec((None,), "int64"),
        "s": fl.Spec((), str),
    }
    for ds in (fl.range(100), fl.range(100).filter(bool)):
        assert ds.batch(5).map(lambda x: x / 2).element_spec == fl.Spec((None,), "float64")
        assert ds.batch(5, True).map(lambda x: x / 2).element_spec == fl.Spec((5,), "float64")


def test_an_observed_size_is_only_a_hint():
    ds = fl.range(40).map(lambda n: np.zeros(1 + (n == 20)))
    assert ds.element_spec.shape == (1,)
    assert len(list(ds.unbatch())) == 41
