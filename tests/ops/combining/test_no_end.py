"""Pipelines that would read on and on, and give nothing."""

import numpy as np
import pytest

import feedline as fl
from feedline._ops import no_progress


def nothing(ds):
    return ds.filter(lambda _: False)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nothing(fl.range(5)).repeat(10**15),
        lambda: fl.from_generator(list).repeat(10**15),
        lambda: fl.from_generator(list).repeat(10**3).repeat(10**3).repeat(10**9),
        lambda: nothing(fl.range(5).repeat(10**15)),
        lambda: nothing(fl.from_generator(lambda: range(5)).repeat(10**4).repeat(10**4)),
        lambda: fl.range(2).repeat(10**15).flat_map(lambda _: fl.range(0)),
    ],
)
def test_a_huge_finite_repeat_of_nothing_is_an_error(build, monkeypatch):
    monkeypatch.setattr(no_progress, "HOPELESS_ELEMENTS", 1000)
    with pytest.raises(fl.PlanError, match="for ever"):
        list(build())


def test_a_repeat_with_an_end_in_sight_may_be_empty(monkeypatch):
    monkeypatch.setattr(no_progress, "HOPELESS_ELEMENTS", 100)
    assert list(nothing(fl.range(5)).repeat(50)) == []
    assert list(nothing(fl.range(5).repeat(10**15).take(500))) == []


def test_an_empty_pass_does_not_end_a_huge_repeat():
    coins = fl.range(1).random_map(lambda _, rng: rng.random(), seed=0)
    heads = coins.filter(lambda x: x < 0.1).repeat(10**15).take(20).to_numpy()
    assert len(np.unique(heads)) == 20


def test_a_long_run_of_failures_within_one_pass_is_no_error():
    ds = fl.range(1501).repeat().map(lambda x: 1 // int(x == 1500), on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="skipped 1,500"):
        assert ds.take(1).to_numpy().tolist() == [1]


def counting(length):
    return fl.from_generator(lambda: range(length))


def pairs(*datasets):
    return fl.zip(*datasets).map(lambda a, b: b)


@pytest.mark.parametrize(
    "build",
    [
        lambda: fl.mix([counting(30).repeat(), counting(70).repeat()], seed=0),
        lambda: fl.mix([counting(30), counting(70)], [1, 9], seed=0, stop="never").prefetch(),
        lambda: fl.mix([counting(1500), counting(70).repeat()], seed=0),
        lambda: fl.mix([counting(30).repeat(), fl.range(70).repeat()], seed=0).batch(2),
        lambda: pairs(counting(30).repeat(), counting(70).repeat()),
        lambda: pairs(fl.range(30).repeat(), counting(70).repeat().shuffle(9, seed=0)),
    ],
)
def test_a_filter_that_finds_nothing_in_joined_streams_is_an_error(build, monkeypatch):
    monkeypatch.setattr(no_progress, "HOPELESS_ELEMENTS", 1000)
    with pytest.raises(fl.PlanError, match=r"filter.*for ever"):
        next(iter(nothing(build())))


@pytest.mark.parametrize("join", [pairs, lambda *datasets: fl.mix(datasets, seed=0)])
def test_a_filter_may_search_a_long_stream_beside_a_short_repeated_one(join, monkeypatch):
    monkeypatch.setattr(no_progress, "HOPELESS_ELEMENTS", 100)
    joined = join(counting(5).repeat(), counting(3000).repeat())
    assert next(iter(joined.filter(lambda n: n == 2999))) == 2999
