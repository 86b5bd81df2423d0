"""`on_ray`. What needs a cluster runs in another process, so that Ray changes nothing in this."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

import feedline as fl

HERE = Path(__file__).parent


def run_apart(*arguments):
    # Ray's sockets need a short path. In a folder of our own it finds nobody else's cluster.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))}
        environment.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN=os.urandom(16).hex())
        environment.update(RAY_worker_niceness="0", RAY_USAGE_STATS_ENABLED="0")
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=HERE.parents[2],
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_on_two_nodes():
    report = run_apart("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "two_nodes.py")
    assert " passed" in report


@pytest.mark.slow
def test_a_cluster_of_its_own_starts_late_keeps_to_itself_and_stops():
    assert run_apart(HERE / "own_cluster.py").endswith("stopped\n")


def answer_as_a_web_server(server):
    with suppress(OSError):
        while True:
            with server.accept()[0] as link:
                link.recv(100)
                link.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["refused", "no reply", "is not Ray's head"])
def test_a_cluster_that_does_not_answer_is_an_error_after_the_timeout(reason):
    pytest.importorskip("ray")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if reason != "refused":
            server.listen()
        if "head" in reason:
            threading.Thread(target=answer_as_a_web_server, args=[server], daemon=True).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        # Workers after it ask for many rows, and the time must not pass for each.
        ds, began = fl.range(100).on_ray(address, timeout=0.7).batch(2).prefetch(), time.monotonic()
        with pytest.raises(fl.FeedlineError, match=f"no answer .* {address} in 0.7 s: .*{reason}"):
            list(ds)
        assert 0.7 <= time.monotonic() - began < 10
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "head"}, "'host:port', 'auto' or 'local', not 'head'"),
        ({"address": "ray://head:10001"}, "Run this program on a node of the cluster"),
        ({"address": 6379}, "not 6379"),
        ({"max_tasks": 0}, "max_tasks to be a whole number of at least 1"),
        ({"timeout": 0}, "timeout to be a number above 0"),
        ({"task_options": 2}, "task_options to be a dict"),
        ({"task_options": {"max_retries": -1}}, "which it sets itself"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fl.PlanError, match=message):
        fl.range(3).on_ray(**arguments)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("feedline._ops.on_ray.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="the `ray` extra"):
        fl.range(3).on_ray()


@pytest.mark.slow
def test_a_ray_without_the_names_that_we_patch_starts_nothing(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda *_, **__: 1 / 0)
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(fl.FeedlineError, match="all ray.init yourself first") as caught:
        list(fl.range(3).on_ray("local"))
    assert isinstance(caught.value.__cause__, AttributeError)


def test_a_plan_with_nothing_to_send_is_refused():
    with pytest.raises(fl.PlanError, match="nothing to run on Ray"):
        fl.from_generator(lambda: iter([1])).batch(2).on_ray()


def test_explain_says_what_runs_where():
    ds = fl.range(9).map(abs).cache().map(abs).filter(bool).flat_map(fl.range).batch(2)
    lines = ds.on_ray().map(abs).explain().splitlines()
    assert [n for n in range(1, 10) if lines[n].endswith("Ray tasks")] == [1, 2, 4, 5]
    assert any(line.startswith("8: Not on Ray: flat_map(range) at ") for line in lines)


def test_it_pickles_and_keeps_the_length_and_the_state():
    here = fl.range(9).shuffle(seed=0).batch(2)
    there = pickle.loads(pickle.dumps(here.on_ray()))
    assert (len(there), there.state_dict()) == (5, here.state_dict())
