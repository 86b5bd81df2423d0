"""What the tuner chooses, the cores that it counts, and the memory that it keeps to."""

import importlib
import math
import os
import threading
import time
import tracemalloc
from collections import Counter
from itertools import count, islice, permutations

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline._runtime import limits
from feedline._runtime.executors import tuner as tuning
from feedline._runtime.executors.tuner import INLINE, PROCESSES, THREADS, CallStats, Setting, Tuner
from feedline._runtime.run import Iteration


def simulated(tuner, *, held=0.0, released=0.0, waits=0.0, share=8, consumer=0.0, size=100):
    """Runs a call with these seconds in each part on 8 cores. Gives the seconds of each setting."""
    cpu, spent = held + released, Counter()
    for _ in range(20_000):
        kind, count = setting = tuner.setting
        if setting is INLINE:
            tuner.timed_inline(cpu + waits, cpu)
            continue
        pace = max((cpu + waits) / count, cpu / 8, held if kind == THREADS else 0)
        rows, elapsed = 10, max(pace, consumer)
        task = CallStats(1, rows, rows * pace * count, rows * cpu, rows * elapsed)
        task.waited = rows * (elapsed - consumer)
        spent[setting] += task.elapsed
        tuner.weighed(size)
        if spell := tuner.record(task, setting):
            tuner.review(spell, share)
    return spent


@pytest.fixture
def tuner(monkeypatch):
    monkeypatch.setattr(tuning, "usable_cores", lambda: 8)
    return Tuner(fl.AUTOTUNE, None)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"held": 2e-6}, INLINE),
        ({"held": 35e-6}, INLINE),
        ({"released": 1e-3, "held": 1e-5}, Setting(THREADS, 8)),
        ({"released": 1e-3, "share": 3}, Setting(THREADS, 3)),
        ({"held": 2e-4}, Setting(PROCESSES, 8)),
        ({"held": 2e-4, "share": 4}, Setting(PROCESSES, 4)),
        ({"held": 1e-3, "waits": 3e-3}, Setting(PROCESSES, 32)),
        ({"held": 1e-5, "waits": 5e-3}, Setting(THREADS, 256)),
        ({"held": 1e-5, "waits": 5e-3, "consumer": 1e-3}, Setting(THREADS, 8)),
    ],
)
def test_the_choice_for_each_kind_of_function(tuner, call, expected):
    simulated(tuner, **call)
    assert tuner.settled == expected


KINDS = [
    ({"held": 2e-6}, INLINE),
    ({"held": 1e-3}, Setting(PROCESSES, 8)),
    ({"held": 1e-5, "waits": 5e-3}, Setting(THREADS, 256)),
]


@pytest.mark.parametrize(("first", "then"), list(permutations(KINDS, 2)))
def test_a_function_that_changes_gets_what_it_needs_now(tuner, first, then):
    for call, expected in (first, then):
        simulated(tuner, **call)
        assert tuner.settled == expected


def test_trials_that_fail_take_a_small_share_of_the_time(tuner):
    spent = simulated(tuner, held=5e-4, waits=5e-3, size=5e6)
    assert len(spent) > 2
    assert spent[tuner.settled] > 0.95 * spent.total()


def test_one_slow_call_starts_no_workers(tuner):
    for number in range(1000):
        tuner.timed_inline(*((0.01, 1e-6) if number % 100 == 0 else (1e-6, 1e-6)))
        assert tuner.setting is INLINE


def test_one_busy_moment_starts_no_processes(tuner):
    simulated(tuner, released=1e-3)
    held_back = CallStats(24, 50, seconds=0.4, cpu_seconds=0.05, elapsed=0.05, waited=0.05)
    tuner.review(held_back, 8)
    assert tuner.setting == Setting(THREADS, 8)
    tuner.review(held_back, 8)
    tuner.review(held_back, 8)
    assert tuner.setting == Setting(PROCESSES, 8)


def test_large_results_stay_on_threads(tuner):
    simulated(tuner, held=2e-4, size=5e6)
    assert tuner.settled.kind == THREADS
    assert "5.00 MB a call" in tuner.why_not_processes


def test_a_cheap_function_stays_on_the_calling_thread(numbers):
    ds = numbers(20_000).map(lambda _: threading.get_ident(), fl.AUTOTUNE)
    assert np.mean(ds.to_numpy() == threading.get_ident()) > 0.5


def test_a_function_that_slows_down_gets_threads(numbers):
    def call(x):
        if x >= 3000:
            time.sleep(0.001)
        return threading.get_ident()

    assert len(set(numbers(5000).map(call, fl.AUTOTUNE).to_numpy()[-500:])) > 2


def sent_to_processes(fn, is_enough=bool):
    """A tuned map that has just decided to try processes, after a while of running."""
    ds = fl.range(10**9).map(fn, fl.AUTOTUNE)
    tuner = ds._plan.tuner
    tuner.setting, tuner.review = Setting(PROCESSES, 2), lambda *_: None
    results, deadline = [], time.monotonic() + 60
    for result in ds:
        results.append(result)
        if tuner.why_not_processes or is_enough() or time.monotonic() > deadline:
            break
    results += islice(ds, len(results), len(results) + 100)
    return ds, results


def assert_stays_on_threads(fn, reason, expected=None):
    ds, results = sent_to_processes(fn)
    assert ds._plan.tuner.setting.kind == THREADS
    assert reason in str(ds.profile(time_budget=0.05))
    if expected is not None:
        assert results == [expected] * len(results)


def test_what_cannot_travel_stays_on_threads_and_profile_says_why():
    lock, rng, words = threading.Lock(), np.random.default_rng(), ["x" * (40 << 20)]
    assert_stays_on_threads(lambda _: lock.locked(), "because it cannot be pickled", False)
    assert_stays_on_threads(lambda _: threading.Lock(), "its results cannot be pickled")
    assert_stays_on_threads(lambda _: rng.random(), "another result in a worker process")
    assert_stays_on_threads(lambda _: len(words), "more than 32 MB of objects", 1)


def test_a_setting_made_at_run_time_is_never_lost_in_a_worker(tmp_path, monkeypatch):
    (pids := tmp_path / "pids").mkdir()
    (tmp_path / "settings_of_mine.py").write_text(
        "import os\nSCALE = 1\ndef scale(_):\n"
        f"    open(os.path.join({str(pids)!r}, str(os.getpid())), 'w').close()\n    return SCALE\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("settings_of_mine")
    module.SCALE = 255
    since_a_worker_ran = count()

    def is_enough():
        return {*os.listdir(pids)} - {str(os.getpid())} and next(since_a_worker_ran) > 5000

    ds, results = sent_to_processes(module.scale, is_enough)
    assert is_enough()
    assert set(results) == {255}
    assert "another result" not in str(ds.profile(time_budget=0.05))


def test_a_setting_of_a_library_that_changes_results_keeps_the_function_here(monkeypatch):
    monkeypatch.setattr(math, "tau", 7)
    assert_stays_on_threads(lambda _: int(math.tau), "another result in a worker process", 7)


@pytest.mark.slow
@pytest.mark.skipif(limits.usable_cores() < 2, reason="needs two cores")
def test_pure_python_is_tried_in_processes_without_a_change_in_results():
    ds = fl.range(10**9).map(lambda x: sum(i * i for i in range(5000)) + x, fl.AUTOTUNE).batch(50)
    tuner, base = ds._plan.input.tuner, sum(i * i for i in range(5000))
    deadline = time.monotonic() + 100
    for number, batch in enumerate(ds):
        assert (batch - base == np.arange(50) + 50 * number).all()
        if tuner.settled.kind == PROCESSES or "were tried" in (tuner.why_not_processes or ""):
            break
        assert time.monotonic() < deadline


@pytest.mark.parametrize("ends_with", ["map", "prefetch"])
def test_large_results_of_small_inputs_keep_to_the_budget(numbers, monkeypatch, ends_with):
    monkeypatch.setenv("FEEDLINE_IN_FLIGHT_BYTES", str(16 << 20))
    ds = numbers(10**7).map(lambda _: np.zeros(1 << 20, np.uint8), 4)
    ds = ds.prefetch(1000) if ends_with == "prefetch" else ds.batch(2)
    tracemalloc.start()
    try:
        for _ in islice(ds, 100):
            time.sleep(0.002)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 45 << 20


def test_workers_do_nothing_while_the_caller_is_away(workers):
    ds = fl.range(10**9).map(lambda x: sum(range(3000)), **workers).batch(10).prefetch()
    batches = iter(ds)
    assert len(list(islice(batches, 30))) == 30
    us = psutil.Process()

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in (us, *us.children()))

    for _ in range(40):
        before = cpu_seconds()
        time.sleep(0.25)
        if cpu_seconds() - before < 0.03:
            return
    pytest.fail("the workers never came to rest")


@pytest.mark.parametrize("name", ["FEEDLINE_IN_FLIGHT_BYTES", "FEEDLINE_STALL_SECONDS"])
def test_a_wrong_limit_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "1 GB")
    with pytest.raises(fl.PlanError, match=f"{name} must be a number above 0"):
        list(fl.range(5).map(abs, 2))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ("1:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_a_containers_quota_is_found(tmp_path, membership, files, expected):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert limits.quota(tmp_path / "self", tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity")
def test_affinity_is_counted(run_script):
    assert run_script("""
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(len(set(fl.range(30).map(lambda _: os.getpid(), workers="processes"))))
    """) == ["1"]


def test_a_loop_is_spread_whole_and_its_earliest_error_wins():
    run, seen = Iteration(), np.zeros((40, 40), int)

    def rows(start, stop):
        for row in seen[start:stop]:
            run.each(lambda a, b, row=row: np.add(row[a:b], 1, out=row[a:b]), 40)

    def fails(start, stop):
        if stop > 17:
            time.sleep(0.02 * (start <= 17))
            raise KeyError(start <= 17)

    run.each(rows, 40)
    with pytest.raises(KeyError, match="True"):
        run.each(fails, 100)
    run.close()
    run.each(rows, 40)
    assert (seen == 2).all()
