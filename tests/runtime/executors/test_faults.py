"""Errors, deaths, signals, stalls and abandoned iterators."""

import json
import os
import re
import signal
import threading
import time
import traceback
import warnings

import psutil
import pytest

import feedline as fl
from feedline._runtime.threads import Workers


def failing(make_error):
    def call(x):
        if x == 37:
            raise make_error()
        return x

    return call


def received_before(kind, ds):
    batches = []
    with pytest.raises(kind) as caught:
        batches.extend(ds)
    return len(batches), caught.value


@pytest.mark.parametrize("prefetch", [False, True])
def test_an_exception_comes_in_order_with_its_type_traceback_and_row(numbers, mode, prefetch):
    ds = numbers(100).map(failing(lambda: KeyError("label")), **mode).batch(5)
    count, error = received_before(KeyError, ds.prefetch() if prefetch else ds)
    assert (count, error.args) == (7, ("label",))
    assert "raise make_error()" in "".join(traceback.format_exception(error))
    assert "map(call) at test_faults.py" in error.__notes__[0]
    assert "row 37 of" in error.__notes__[0]


def test_exceptions_that_do_not_pickle_keep_their_type_and_text():
    class Locked(Exception):
        def __init__(self):
            super().__init__("holds a lock", threading.Lock())
            self.lock, self.code = threading.Lock(), 7

    class TwoArguments(ValueError):
        def __init__(self, name, size):
            super().__init__(f"{name} has size {size}")

    class Reworded(Exception):
        def __init__(self, name):
            super().__init__(f"bad {name}")

    def raised(kind, *arguments):
        ds = fl.range(50).map(failing(lambda: kind(*arguments)), 2, workers="processes")
        count, error = received_before(kind, ds)
        assert count == 37
        assert "raise make_error()" in str(error.__cause__)
        assert "row 37" in error.__notes__[0]
        return error

    locked = raised(Locked)
    assert (locked.args[0], locked.code) == ("holds a lock", 7)
    assert str(raised(TwoArguments, "x", 3)) == "x has size 3"
    assert str(raised(Reworded, "x")) == "bad x"
    assert raised(json.JSONDecodeError, "It pickles without its notes", "{", 1).pos == 1
    assert raised(FileNotFoundError, 2, "No such file", "a.jpg").filename == "a.jpg"


@pytest.mark.parametrize(
    ("kind", "seen"), [(StopIteration, RuntimeError), (SystemExit, SystemExit)]
)
def test_control_exceptions_do_not_end_the_epoch_quietly(numbers, workers, kind, seen):
    assert received_before(seen, numbers(50).map(failing(kind), **workers).prefetch())[0] == 37


def test_a_result_that_does_not_pickle_is_an_error_in_its_place():
    ds = fl.range(50).map(lambda x: threading.Lock() if x == 37 else x, workers="processes")
    count, error = received_before(fl.DataError, ds)
    assert count == 37
    assert "row 37" in str(error)
    assert "cannot be pickled" in str(error)


def test_a_function_that_does_not_pickle_is_refused():
    lock = threading.Lock()
    with pytest.raises(fl.PlanError, match=r"cannot be pickled .*\n.*workers=\"threads\""):
        list(fl.range(5).map(lambda x: lock.locked(), workers="processes"))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("die", "fate"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(3), "exited with code 3"),
    ],
)
def test_a_dead_worker_is_an_error_that_names_its_row(die, fate, on_error):
    ds = fl.range(1000).map(
        lambda x: die() if x == 37 else x, 2, workers="processes", on_error=on_error
    )
    with pytest.raises(fl.FeedlineError, match=f"{fate}, on row 37 of"):
        list(ds.prefetch())
    assert list(fl.range(3).map(lambda x: x, 2, workers="processes")) == [0, 1, 2]


def test_a_worker_that_dies_between_epochs_is_replaced():
    ds = fl.range(20).map(lambda x: os.getpid(), 1, workers="processes")
    (first,) = set(ds)
    os.kill(first, signal.SIGKILL)
    assert len(set(ds) - {first}) == 1


@pytest.fixture
def stall_reports(monkeypatch, tmp_path):
    """Runs `build(stalls)`, whose function stalls on 37 until a while after that is reported."""

    def stalls(x):
        while x == 37 and not (tmp_path / "reported").exists():
            time.sleep(0.01)
        return x

    def run(build):
        reports = []

        def report(message, *_):
            if re.search("row 3[67]", str(message)):
                reports.append(str(message))
                threading.Timer(0.2, (tmp_path / "reported").touch).start()

        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = report
            assert len(list(build(stalls))) == 10
        return reports

    monkeypatch.setenv("FEEDLINE_STALL_SECONDS", "0.1")
    return run


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_stall_is_reported_once_with_its_step_and_row(mode, prefetch, stall_reports):
    def build(stalls):
        # The step after it only waits, and is not to blame.
        ds = fl.range(50).map(stalls, **mode).map(abs).batch(5)
        return ds.prefetch() if prefetch else ds

    (message,) = stall_reports(build)
    assert re.match(r"map\(stalls\) at test_faults.py:\d+ has been on row 37", message)


STALLING = {
    "filter": lambda stalls: fl.range(50).filter(lambda x: stalls(x) >= 0),
    "from_generator": lambda stalls: fl.from_generator(lambda: map(stalls, range(50))),
    "flat_map": lambda stalls: fl.range(50).flat_map(lambda x: fl.range(stalls(x), x + 1)),
}


@pytest.mark.parametrize("step", STALLING)
def test_a_stall_in_a_stream_is_reported(step, stall_reports):
    (message,) = stall_reports(lambda stalls: STALLING[step](stalls).batch(5))
    assert re.match(rf"{step}\(.* has been on row 37.* now in stalls", message)


STUCK = """
    import signal
    # A shell's background job, which this test run may be, starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def stuck(x):
        if x >= 4:
            os.write(1, b"stuck\\n")
            {how}
        return x
    for _ in fl.{steps}.batch(2){more}:
        pass
"""


def descendants_once_stuck(process):
    assert process.stdout.readline() == "stuck\n"
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes):
    deadline = time.monotonic() + 10
    for process in processes:
        try:
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "a worker outlived its parent"
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        *(
            f"{source}.map(stuck, {arguments})"
            for source in ("range(99)", "range(99).filter(lambda _: True)")
            for arguments in ("4", "2, workers='processes'", "None")
        ),
        "range(99).interleave(lambda x: fl.range(stuck(x)), num_parallel_calls=2)",
    ],
)
def test_ctrl_c_ends_a_program_whose_workers_are_stuck(start_script, steps):
    process = start_script(STUCK.format(how="time.sleep(999)", steps=steps, more=".prefetch()"))
    children = descendants_once_stuck(process)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=20)[1]
    assert errors.count("Traceback") == 1
    assert errors.endswith("KeyboardInterrupt\n")
    assert_all_end(children)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["time.sleep(999)", "sum(range(10**12))"])
def test_a_killed_parent_leaves_nothing_behind(start_script, how):
    """`sum` never lets go of the GIL."""
    steps = "range(99).map(stuck, 2, workers='processes')"
    process = start_script(STUCK.format(how=how, steps=steps, more=""))
    children = descendants_once_stuck(process)
    assert len(children) == 2
    shared = [m.path for child in children for m in child.memory_maps()]
    assert not [path for path in shared if path.startswith("/dev/shm")]
    process.kill()
    try:
        assert_all_end(children)
    finally:
        for child in psutil.wait_procs(children, timeout=0)[1]:
            child.kill()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["3", "2, workers='processes'"])
def test_a_thousand_abandoned_iterators_leak_nothing(run_script, arguments):
    before, after = two_readings(
        run_script(f"""
        import gc, psutil, threading
        us = psutil.Process()
        ds = fl.range(1000).map(lambda x: np.zeros(5000), {arguments})
        kinds = [ds.batch(2).prefetch(), ds.filter(lambda _: True).map(abs, 2).prefetch()]
        gc.disable()
        for count in (30, 1000):
            for number in range(count):
                next(iter(kinds[number % 2]))
            family = [us, *us.children()]
            print(threading.active_count(), us.num_fds(), len(family))
            print(sum(process.memory_info().rss for process in family) >> 20)
    """)
    )
    assert after[:3] == before[:3]
    assert after[0] == 1
    assert after[3] < before[3] + 30


def two_readings(words):
    return list(map(int, words[:4])), list(map(int, words[4:]))


def test_a_function_is_not_called_again_once_the_loop_is_left(numbers):
    calls = []
    ds = numbers(10**6).map(lambda x: time.sleep(0.002) or calls.append(x) or x).batch(50)
    next(iter(ds.prefetch()))
    made = len(calls)
    time.sleep(0.05)
    assert len(calls) == made < 100
    assert not [t for t in threading.enumerate() if t.name == "feedline-prefetch"]


def test_readers_may_be_closed_on_the_helper_that_they_wait_for():
    """The garbage collector does that to an iterator in a reference cycle."""
    readers, helpers, piece_done = Workers(1), Workers(1), threading.Event()
    readers.submit(piece_done.wait)
    try:
        assert helpers.submit(readers.close).exception(timeout=20) is None
    finally:
        piece_done.set()
        helpers.close()


def test_a_generator_is_closed_on_the_thread_that_ran_it():
    threads = []

    def rows():
        try:
            while True:
                threads.append(threading.current_thread())
                yield 1
        finally:
            threads.append("closed on " + threading.current_thread().name)

    next(iter(fl.from_generator(rows).prefetch(2)))
    assert threads[-1] == "closed on feedline-prefetch"


@pytest.mark.slow
def test_a_program_may_end_or_fork_in_mid_epoch(run_script):
    assert run_script("""
        ds = fl.range(10**5).map(lambda x: x + 1, 2, workers="processes").batch(10).prefetch()
        batches = iter(ds)
        next(batches)
        if not os.fork():
            try:
                list(batches)
            except fl.FeedlineError as error:
                print("fork" in str(error), next(iter(ds))[0], flush=True)
            raise SystemExit
        os.wait()
        print([next(batches)[0] for _ in range(500)][-1])
    """) == ["True", "1", "5001"]


@pytest.mark.slow
def test_a_spec_that_waits_for_a_thread_which_needs_another_spec(run_script):
    assert run_script("""
        import faulthandler
        faulthandler.dump_traceback_later(100, exit=True)
        inner = fl.range(3).map(lambda x: np.zeros(2))
        outer = fl.range(9).filter(bool).map(lambda x: inner.element_spec.shape[0] * x).prefetch()
        print(outer.map(lambda x: x / 2).element_spec.dtype)
    """) == ["float64"]


@pytest.mark.slow
def test_a_death_is_noticed_while_a_child_of_the_worker_lives(run_script):
    assert run_script("""
        import faulthandler
        faulthandler.dump_traceback_later(100, exit=True)
        parent = os.getpid()
        def forks_and_dies(_):
            if not os.fork():
                os.closerange(1, 3)
                while os.path.exists(f"/proc/{parent}"):
                    time.sleep(0.1)
            os._exit(3)
        try:
            list(fl.range(1).map(forks_and_dies, 1, workers="processes"))
        except fl.FeedlineError as error:
            print("exited with code 3" in str(error))
    """) == ["True"]
