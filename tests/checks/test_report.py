"""The report, and what checking may cost and change."""

import json
import random
import tracemalloc
from itertools import count

import numpy as np
import pytest

import feedline as fl
from feedline._checks import reading
from tests.checks.asking import SORTED, X, assert_clean, report, rows


def test_errors_raise_and_warnings_warn():
    with pytest.raises(fl.CheckError, match=r"^error \[split-leak\] 600 of") as caught:
        fl.check(rows(), rows())
    assert caught.value.report.errors == caught.value.report.findings
    with pytest.warns(fl.FeedlineWarning, match=r"^\[weak-shuffle\]") as warned:
        fl.check(rows(X, SORTED).batch(20))
    assert warned[0].filename == __file__


def test_the_report_as_text_json_and_html():
    found = report(fl.from_arrays({"<b>x": [np.nan]}))
    assert str(found).startswith("fl.check found 1 error.\n\nerror [non-finite] In train, field")
    assert "\nNot checked:\n  The model and the loss: no model= was given." in str(found)
    stored = json.loads(found.to_json())
    assert (stored["version"], stored["findings"][0]["code"]) == (1, "non-finite")
    assert "&lt;b&gt;x" in found._repr_html_()
    assert "<b>x" not in found._repr_html_()


def test_silence_does_not_pass_for_a_proof():
    parts = [part.shuffle().batch(32) for part in rows().split(test=0.2)]
    assert "non-finite: none in 480 rows of train." in assert_clean(*parts).proved
    hurried = report(*parts, time_budget=0)
    assert "The content of train: nothing came within time_budget." in hurried.not_checked
    assert "split-leak: train and validation are parts of one split." in hurried.proved
    assert not [line for line in hurried.proved if "non-finite" in line]


def test_checking_moves_no_cursor_fills_no_cache_and_draws_no_number(tmp_path):
    calls = []

    def noisy(x, y):
        calls.append(random.random() + np.random.random())  # noqa: NPY002
        return x, y

    train, validation = rows().split(validation=0.2)
    train = train.map(noisy).cache().shuffle(seed=0).batch(32).prefetch()
    validation = validation.cache(tmp_path / "cache").batch(32)
    next(iter(train))
    before = train.state_dict(), random.getstate(), np.random.get_state()[1:3]  # noqa: NPY002
    filled = len(calls)
    assert_clean(train, validation)
    after = train.state_dict(), random.getstate(), np.random.get_state()[1:3]  # noqa: NPY002
    np.testing.assert_equal(after, before)
    assert not list(tmp_path.glob("cache/*"))
    calls.clear()
    list(train)
    assert len(calls) >= 480 - filled


def test_a_one_shot_iterator_is_not_eaten():
    numbers = iter(range(50))
    with pytest.raises(fl.PlanError, match="which checking would use up"):
        fl.check(numbers)
    found = report(fl.from_generator(lambda: (n for n in numbers)))
    assert (
        "The content of train: <lambda> would use up the iterator 'numbers'." in found.not_checked
    )
    assert next(numbers) == 0


@pytest.mark.parametrize("kind", ["map", "big batch", "generator", "filter", "sequence"])
def test_slow_or_endless_code_is_left_when_time_is_up(monkeypatch, kind):
    """Each call takes a second of a clock of the test's own."""
    calls = []
    monkeypatch.setattr(reading, "monotonic", lambda: float(len(calls)))

    def slow(value):
        calls.append(value)
        return value

    class Slow:
        __len__, __getitem__ = lambda _: 10**6, lambda _, row: slow(row)

    ds = {
        "map": lambda: fl.range(10**6).map(slow).shuffle().batch(2),
        "big batch": lambda: fl.range(10**6).map(slow).batch(1000).prefetch(),
        "generator": lambda: fl.from_generator(lambda: map(slow, count())).shuffle(10**5).batch(8),
        "filter": lambda: fl.range(10**6).filter(lambda x: slow(x) < 0).batch(1000),
        "sequence": lambda: fl.from_sequence(Slow()).batch(1000),
    }[kind]()
    found = report(ds, time_budget=20)
    assert 5 < len(calls) <= 22
    assert not [line for line in found.proved if "non-finite" in line]


@pytest.mark.slow
def test_memory_does_not_grow_with_a_billion_rows(monkeypatch):
    # The row limit must end the read: under a time limit, a faster machine would hold more.
    monkeypatch.setattr(reading, "MOST_ROWS", 200_000)

    def peak(size):
        x = np.broadcast_to(np.float32(1), (size, 2))
        train, validation = fl.from_arrays(x).split(validation=0.2)
        tracemalloc.start()
        try:
            found = report(train.shuffle().batch(100), validation.batch(100), time_budget=60)
            return found, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    found, held = peak(10**9)
    assert "split-leak: train and validation are parts of one split." in found.proved
    assert any(line.startswith("non-finite: none in") for line in found.sampled)
    assert held < 100e6
