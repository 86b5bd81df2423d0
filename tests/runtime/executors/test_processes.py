"""Worker processes need no care from the user."""

import importlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from textwrap import dedent

import numpy as np
import psutil
import pytest

import feedline as fl

PROCESSES = {"num_parallel_calls": 2, "workers": "processes"}


def test_workers_stay_up_from_one_epoch_to_the_next():
    ds = fl.range(40).map(lambda _: time.sleep(0.002) or os.getpid(), **PROCESSES)
    first = set(ds)
    next(iter(ds))
    assert set(ds) == first
    assert len(first - {os.getpid()}) == 2


def test_each_epoch_sees_the_closure_as_it_is_then():
    scale, table = 1, np.arange(5)
    ds = fl.range(5).map(lambda i: table[i] * scale, **PROCESSES)
    assert list(ds) == [0, 1, 2, 3, 4]
    scale = 2
    assert list(ds) == [0, 2, 4, 6, 8]
    table[4] = 50
    assert list(ds) == [0, 2, 4, 6, 100]


def test_each_epoch_sees_the_folder_and_environment_as_they_are_then(tmp_path, monkeypatch):
    ds = fl.range(1).map(lambda _: (os.getcwd(), os.getenv("PART", "")), **PROCESSES)
    assert list(ds) == [(os.getcwd(), "")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PART", "test")
    assert list(ds) == [(os.getcwd(), "test")]


def test_an_edited_module_is_imported_anew(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    for factor in (2, 30):
        (tmp_path / "edited.py").write_text(f"def scaled(x):\n    return {factor} * x\n")
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited"))
        assert set(fl.range(1, 2).repeat(50).map(module.scaled, **PROCESSES)) == {factor}


def test_a_class_of_the_users_comes_back_as_itself():
    Pair = namedtuple("Pair", "x y", module="__main__")
    assert type(fl.range(4).map(lambda x: Pair(x, "a"), **PROCESSES).to_numpy()) is Pair


def test_a_function_that_cannot_be_loaded_says_why():
    class Fragile:
        def __call__(self, x):
            return x

        def __reduce__(self):
            return int, ("broken",)

    with pytest.raises(fl.PlanError, match="cannot load it .ValueError: invalid literal"):
        list(fl.range(3).map(Fragile(), **PROCESSES))


def holder(array):
    class Rows:
        def __len__(self):
            return 64

        def __getitem__(self, i):
            # Touches every page, so that a copy would show.
            total = np.asarray(array).reshape(-1)[::512].view(np.int64).sum()
            with open("/proc/self/status") as status:
                return total, int(status.read().partition("RssAnon:")[2].split()[0]) >> 10

    return Rows()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["array", "dates", "mapped"])
def test_a_large_source_is_shared_and_not_copied(kind, tmp_path):
    from feedline._runtime.executors import processes

    processes.end_all()
    array = np.arange(20 << 20)
    if kind == "mapped":
        np.save(tmp_path / "x.npy", array)
        array = np.load(tmp_path / "x.npy", mmap_mode="r")[1000:]
    ds = fl.from_sequence(holder(array.view("M8[s]") if kind == "dates" else array), **PROCESSES)
    totals, private_megabytes = ds.to_numpy()
    assert set(totals) == {array[::512].sum()}
    assert private_megabytes.max() < 80
    shared = ds._plan.tuner.shared_pickle
    assert (os.fstat(shared.descriptor).st_size < 1e6) is (kind == "mapped")
    ds.to_numpy()
    assert ds._plan.tuner.shared_pickle is shared


def test_strided_views_of_a_mapped_file_arrive_as_they_are(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(600).reshape(20, 30))
    whole = np.load(tmp_path / "x.npy", mmap_mode="r")
    for view in (whole[::-2, 3:9], whole.T, np.asarray(whole)[5], whole + 1):
        assert np.array_equal(fl.from_sequence(view, **PROCESSES).to_numpy(), view)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_let_go_of_a_dataset_after_its_epoch():
    table = np.ones(4 << 20)
    ds = fl.range(1).map(lambda i: table[i] * os.getpid(), 1, workers="processes")
    worker = psutil.Process(int(next(rows := iter(ds))))

    def holds_table():
        return any("memfd" in m.path and m.size > 30e6 for m in worker.memory_maps(grouped=False))

    assert holds_table()
    rows.close()
    deadline = time.monotonic() + 20
    while holds_table():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_script_needs_no_guard_and_its_workers_may_print(run_script):
    assert run_script("""
        print("started", flush=True)
        import functools
        OFFSET = 10
        @functools.cache
        def offset(depth):
            return offset(depth - 1) if depth else OFFSET
        class Shift:
            def __call__(self, x):
                print("called")
                return x + offset(2)
        print(*fl.range(2).map(Shift(), 1, workers="processes"))
    """) == ["started", "called", "called", "10", "11"]


def test_a_main_without_a_file_may_redefine_its_functions():
    cells = """
import feedline as fl
def helper(x): return x + 1

def step(x): return helper(x)

ds = fl.range(2).map(step, workers="processes")
print(*ds)
def helper(x): return x + 5

print(*ds)
"""
    done = subprocess.run([sys.executable, "-i"], input=cells, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "2", "5", "6"], done.stderr


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell in a real Jupyter kernel, over Unix sockets. Gives its output and its error."""
    manager = pytest.importorskip("jupyter_client.manager")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as folder:
        kernel = manager.KernelManager(transport="ipc", ip=os.path.join(folder, "kernel"))
        kernel.start_kernel()
        client = kernel.client()
        client.start_channels()

        def run(code):
            printed = []

            def hear(message):
                printed.append(text := message["content"].get("text", ""))
                if "interrupt me" in text:
                    kernel.interrupt_kernel()

            reply = client.execute_interactive(dedent(code), output_hook=hear, timeout=100)
            trace = "\n".join(reply["content"].get("traceback", []))
            return "".join(printed).split(), re.sub(r"\x1b\[[0-9;]*m", "", trace)

        try:
            client.wait_for_ready(100)
            yield run
        finally:
            client.stop_channels()
            kernel.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_notebook_may_redefine_fail_and_be_interrupted(cell):
    assert cell("""
        import collections, os, time, feedline as fl
        Pair = collections.namedtuple("Pair", "value pid")
        def helper(x):
            return x + 1
        ds = fl.range(3).map(lambda x: Pair(helper(x), os.getpid()), 2, workers="processes")
        rows = ds.to_numpy()
        print(*rows.value, type(rows) is Pair, os.getpid() in rows.pid)
    """) == (["1", "2", "3", "True", "False"], "")

    cell("def helper(x):\n    return [10, 20][x]")
    printed, error = cell("for row in ds:\n    print(row.value)")
    assert printed == ["10", "20"]
    assert "IndexError" in error
    assert "return [10, 20][x]" in error
    assert "row 2 of" in error

    cell("def helper(x):\n    return time.sleep(999 * int(x)) or x")
    error = cell("for _ in ds.take(1).concatenate(ds):\n    print('interrupt me', flush=True)")[1]
    assert "KeyboardInterrupt" in error

    assert cell("helper = abs\nprint(*ds.to_numpy().value)") == (["0", "1", "2"], "")


@pytest.mark.slow
def test_a_daemon_process_may_have_workers(run_script):
    assert run_script("""
        import multiprocessing
        def child():
            print(*fl.range(3).map(lambda x: -x, workers="processes"), flush=True)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join()
    """) == ["0", "-1", "-2"]


@pytest.mark.slow
def test_a_parent_with_tensorflow_and_opencv_threads(run_script):
    assert run_script("""
        import cv2, tensorflow as tf
        tf.linalg.matmul(tf.ones((300, 300)), tf.ones((300, 300))).numpy()
        cv2.setNumThreads(4)
        cv2.GaussianBlur(np.ones((999, 999), np.float32), (9, 9), 0)
        def blur(i):
            import threadpoolctl
            pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
            image = cv2.GaussianBlur(np.full((600, 600), i, np.uint8), (9, 9), 0)
            return image.max(), max(cv2.getNumThreads(), *pools)
        values, threads = fl.range(8).map(blur, 2, workers="processes").to_numpy()
        print(values.sum(), threads.max())
    """) == ["28", "1"]


@pytest.mark.slow
def test_the_tensors_of_a_pytorch_dataset_are_shared(run_script):
    assert run_script("""
        import torch
        data = torch.utils.data.TensorDataset(torch.ones(1000, 1000), torch.arange(1000))
        ds = fl.from_sequence(data, num_parallel_calls=1, workers="processes")
        x, y = ds.to_numpy()
        pickled = ds._plan.tuner.shared_pickle.spans[0]
        print(int(x.sum()), y.sum(), pickled[1] < 10_000)
    """) == ["1000000", "499500", "True"]
