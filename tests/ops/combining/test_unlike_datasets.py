"""Joined datasets that differ are an error, also where only their functions' results show it."""

import numpy as np
import pytest

import feedline as fl


def whole():
    return fl.range(4).map(lambda x: x)


def halves():
    return fl.range(4).map(lambda x: x / 2)


def stream(ds):
    return ds.filter(lambda _: True)


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: a.concatenate(b),
        lambda a, b: fl.range(4).concatenate(b),
        lambda a, b: b.concatenate(fl.range(4)),
        lambda a, b: a.concatenate(b.materialize()),
        lambda a, b: stream(a).concatenate(b),
        lambda a, b: a.concatenate(b).prefetch(),
        lambda a, b: fl.mix([a, b], seed=0),
        lambda a, b: fl.mix([stream(a), b], seed=0),
        lambda a, b: fl.range(2).flat_map(lambda i: (a, b)[i]),
        lambda a, b: fl.range(2).interleave(lambda i: fl.from_arrays([[1], [0.5]][i])),
    ],
)
def test_no_batch_has_another_dtype_than_the_first(join):
    ds = join(whole(), halves()).batch(1)
    for _ in range(2):
        seen = set()
        with pytest.raises(fl.PlanError, match=r"same fields, dtypes.* got (float|int)64 and"):
            seen.update(batch.dtype for batch in ds)
        assert len(seen) <= 1


def test_the_error_follows_the_first_dataset_and_calls_no_function_early():
    calls = []
    second = fl.range(4).map(lambda x: calls.append(x) or {"x": x})
    batches = iter(whole().batch(2).concatenate(second.batch(2)))
    assert [next(batches).tolist(), next(batches).tolist(), calls] == [[0, 1], [2, 3], []]
    with pytest.raises(fl.PlanError, match=r"\[2\] and \{x: int64\[2\]\}, from dataset 0"):
        next(batches)


def test_what_may_differ():
    lists = fl.range(3).map(lambda n: [7] * int(n))
    assert [len(row) for row in lists.concatenate(fl.from_arrays([[1, 2, 3]]))] == [0, 1, 2, 3]
    text = fl.from_arrays(np.array([None, "a"], object)).map(lambda word: (word, 1))
    assert len(list(text.concatenate(fl.from_arrays(["b"], [1])))) == 3
    assert list(fl.mix([whole(), halves()], [1, 0], seed=0)) == [0, 1, 2, 3]
    assert list(fl.range(3).flat_map(lambda n: fl.from_arrays([7] * int(n)))) == [7, 7, 7]


def test_hundreds_of_datasets_are_joined_from_either_side():
    ds = fl.range(1)
    for number in range(1, 200):
        ds = fl.range(-number, 1 - number).concatenate(ds).concatenate(fl.range(number, number + 1))
    assert ds.to_numpy().tolist() == list(range(-199, 200))
