"""`profile`, and what `explain` says of workers."""

import time

import numpy as np
import pytest

import feedline as fl


def slow(x):
    time.sleep(0.01)
    return x


def quick(x):
    return x


@pytest.mark.parametrize("prefetch", [False, True])
def test_the_slowest_step_is_named_wherever_it_runs(numbers, mode, prefetch):
    ds = numbers(40).map(quick, 2).map(lambda x: time.sleep(0.02) or x, **mode).map(quick).batch(4)
    report = (ds.prefetch() if prefetch else ds).profile(time_budget=60)
    assert report.slowest is report.steps[2]
    assert (report.slowest.elements, report.steps[4].elements, report.elements) == (40, 10, 10)
    assert report.slowest.seconds <= report.seconds * 1.05


def test_the_report_prints_each_step_and_what_to_try():
    report = fl.range(12).shuffle(seed=0).map(slow).batch(4).profile()
    header, *rows, total, slowest, advice, more = str(report).splitlines()
    assert header.split() == ["step", "where", "time", "share", "could", "give", "workers"]
    assert ["<- slowest" in row for row in rows] == [False, False, True, False]
    assert "rows/s" in rows[2]
    assert "calling thread" in rows[2]
    assert total.startswith("3 batches in ")
    assert slowest.startswith("The slowest step is map(slow) at test_profile.py:")
    assert "num_parallel_calls=fl.AUTOTUNE" in advice
    assert "prefetch()" in more
    assert report.slowest.rate <= 100
    assert repr(report) == str(report)


def test_slow_sources_and_filters_are_found():
    class Slow(list):
        def __getitem__(self, i):
            return slow(i)

    for ds, name, advice in [
        (fl.from_generator(lambda: map(slow, range(9))), "from_generator", "only names"),
        (fl.from_sequence(Slow(range(9))), "from_sequence", "AUTOTUNE to from_sequence"),
        (fl.range(9).filter(slow), "filter", "subset(mask)"),
    ]:
        report = ds.map(quick).shuffle(3).batch(2).profile()
        assert report.slowest.step.startswith(name)
        assert advice in report.advice[0]


def test_a_step_with_workers_is_weighed_by_what_they_do_together():
    ds = fl.range(64).map(lambda x: time.sleep(0.02) or x, 16).map(slow)
    report = ds.profile(time_budget=60)
    assert report.slowest.step == "map(slow)"
    assert report.steps[1].workers == "16 threads"


def test_it_ends_on_endless_data_and_moves_nothing():
    ds = fl.from_arrays(np.arange(50)).shuffle(seed=0).map(quick, 2).repeat().batch(5).prefetch()
    batches = iter(ds)
    next(batches)
    state, following = ds.state_dict(), ds.peek()
    assert ds.profile(time_budget=0.05).elements > 0
    assert (ds.state_dict(), ds.epoch) == (state, 1)
    assert (ds.peek() == following).all()


def test_an_empty_dataset_has_a_profile():
    assert "0 batches in" in str(fl.range(0).map(quick, 2).batch(2).profile())


def test_explain_says_where_each_step_runs():
    ds = fl.range(9).map(abs).map(abs, 4).map(abs, fl.AUTOTUNE).map(abs, 2, workers="processes")
    rows = ds.prefetch().map(abs).explain().splitlines()[1:8]
    assert [row.partition("indexed, ")[2] for row in rows] == [
        *("read ahead", "background thread", "4 threads", "tuned workers", "2 processes"),
        *("background thread", "calling thread"),
    ]
