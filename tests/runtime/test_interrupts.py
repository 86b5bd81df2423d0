"""Ctrl-C at any moment ends the loop and its threads, and leaves a state that loses no batch."""

import inspect
import subprocess
import sys
import threading
from itertools import count

import numpy as np
import pytest

import feedline as fl
from feedline._runtime.threads import PlainFuture, Workers
from tests.contract.checks import block_bytes

# Python drops an exception that is raised in a weak reference's callback.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def stream(length):
    return fl.from_generator(lambda: range(length))


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("feedline")}


def read_until_interrupted(ds, call):
    """Ctrl-C as that call of a function begins. Also tells whether there were so many calls."""
    calls, given = count(1), []

    def trace(frame, event, argument):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == call:
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    try:
        sys.settrace(trace)
        for batch in ds:
            given += [batch.tolist()]
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(earlier)
    return given, next(calls) > call


PIPELINES = {
    "read ahead": (1, lambda: fl.from_arrays(np.arange(600).reshape(-1, 50)).batch(2)),
    "prefetch": (1, lambda: stream(6).batch(2).prefetch(2)),
    "workers": (3, lambda: stream(6).map(abs, 2, workers="threads").batch(2)),
    "buffer": (5, lambda: stream(6).shuffle(4, seed=0).batch(2)),
    "mix": (5, lambda: fl.mix([stream(2), fl.range(2)], seed=0).batch(2)),
    "interleave": (7, lambda: fl.range(2).interleave(lambda _: stream(2), 2, 1, 2).batch(2)),
}


@pytest.mark.parametrize(("every", "build"), PIPELINES.values(), ids=PIPELINES)
def test_an_interrupt_at_any_call_leaves_no_thread_and_loses_no_batch(every, build, monkeypatch):
    # Within `Thread.start`, only Python itself could keep its own lock from staying taken.
    start = threading.Thread.start

    def untraced(thread):
        trace = sys.gettrace()
        sys.settrace(None)
        start(thread)
        sys.settrace(trace)
        (lambda: None)()

    monkeypatch.setattr(threading.Thread, "start", untraced)
    whole, others = [batch.tolist() for batch in build()], our_threads()
    with block_bytes(1000):
        for call in count(1, every):
            first, second = build(), build()
            given, was_interrupted = read_until_interrupted(first, call)
            for thread in our_threads() - others:
                thread.join(20)
            assert our_threads() <= others
            second.load_state_dict(first.state_dict())
            assert given + ([] if second.epoch else [b.tolist() for b in second]) == whole
            if not was_interrupted:
                break
    assert call > 100


def test_closing_ends_a_thread_whose_filter_finds_nothing():
    others = our_threads()
    rows = iter(fl.from_generator(count).filter(lambda n: n < 2).prefetch())
    assert next(rows) == 0
    (thread,) = (thread for thread in our_threads() - others if "prefetch" in thread.name)
    rows.close()
    thread.join(20)
    assert not thread.is_alive()


def test_closing_ends_a_thread_that_waits_for_a_job_which_ctrl_c_has_dropped():
    job, readers = PlainFuture(int), Workers(1)
    job._claim.acquire()  # As when Ctrl-C comes just after `run` or `cancel` has claimed it.
    readers.submit(job.result)
    closer = threading.Thread(target=readers.close, daemon=True)
    closer.start()
    closer.join(20)
    assert not closer.is_alive()


def test_closing_survives_a_garbage_collection_while_it_looks_at_the_stacks():
    script = """
import gc, threading, time
from feedline._runtime import threads

def busy():
    while True:
        (lambda: time.sleep(0.0005))()

for _ in range(8):
    threading.Thread(target=busy, daemon=True).start()
for threshold in [*range(1, 20)] * 5:
    time.sleep(0.002)
    gc.collect(0)
    gc.set_threshold(threshold + 2)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    threads._is_in_users_code(threading.main_thread())
"""
    subprocess.run([sys.executable, "-c", script], timeout=30, check=True)
