import subprocess
import sys
import textwrap

import pytest

import feedline as fl

MODES = {
    "alone": {},
    "threads": {"num_parallel_calls": 3},
    "processes": {"num_parallel_calls": 2, "workers": "processes"},
    "tuned": {"num_parallel_calls": fl.AUTOTUNE},
}


@pytest.fixture(params=MODES)
def mode(request):
    """The arguments for each way to run a function."""
    return MODES[request.param]


@pytest.fixture(params=["threads", "processes"])
def workers(request):
    return MODES[request.param]


@pytest.fixture(params=["indexed", "stream"])
def numbers(request):
    """Makes a source of 0 to n - 1, of each kind."""
    if request.param == "indexed":
        return fl.range
    return lambda n: fl.from_generator(lambda: range(n))


@pytest.fixture
def start_script(tmp_path):
    """Starts a file of Python, which has no `__main__` guard, in a session of its own."""
    started = []

    def start(code):
        path = tmp_path / "train.py"
        path.write_text("import feedline as fl, numpy as np, os, time\n" + textwrap.dedent(code))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, path], start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_script(start_script):
    def run(code):
        process = start_script(code)
        out, errors = process.communicate(timeout=200)
        assert process.returncode == 0, errors
        return out.split()

    return run
