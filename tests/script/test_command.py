"""The command as a process: its output, its status, and a stop that nothing gets past."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.script.running import fresh, line_of, written

pytestmark = pytest.mark.slow


def test_the_script_runs_as_it_would_alone_and_no_framework_is_imported(tmp_path):
    Path("job").mkdir()
    Path("site").mkdir()
    written("SIZE = 3", name="job/settings.py")
    written("import builtins; builtins.CUSTOMISED = True", name="site/sitecustomize.py")
    script = written(
        """
        import sys, settings
        loaded = {"feedline", "numpy", "torch", "keras", "tensorflow", "jax"} & set(sys.modules)
        print(__name__, sys.argv, settings.SIZE, CUSTOMISED, loaded)
        """,
        name="job/train.py",
    )
    found = fresh(script, "--json", "-x", "a b", PYTHONPATH=str(tmp_path / "site"))
    assert found.out == "__main__ ['job/train.py', '--json', '-x', 'a b'] 3 True set()\n"
    assert found.status == 2
    assert "job/train.py ended without training" in found.err


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("data = {}\ndata.train", 'train.py", line 2'),
        ("def (", "SyntaxError"),
        ("import os; os._exit(0)", "ended without training"),
        ("import os; os.kill(os.getpid(), 9)", "ended by signal 9"),
    ],
)
def test_a_script_that_never_trains(source, said):
    found = fresh("--json", written(source))
    assert (found.status, found.out) == (2, "")
    assert said in found.err
    assert "nothing was checked" in found.err


def test_a_missing_script_and_an_unknown_code():
    assert "finds no script 'absent.py'" in fresh("absent.py").err
    assert fresh("--ignore", "leak", written("")).status == 2


def test_ending_the_command_ends_the_script():
    script = written("import os, time; print(os.getpid()); time.sleep(600)")
    call = [sys.executable, "-m", "feedline", "check", script]
    with subprocess.Popen(call, stdout=subprocess.PIPE) as command:
        pid = int(command.stdout.readline())
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130
    assert not psutil.pid_exists(pid)


def test_nothing_swallows_the_stop_even_in_a_spawned_process():
    pytest.importorskip("torch")
    Path("best.pt").write_text("trained for a week")
    script = written("""
        import atexit, ctypes, multiprocessing, os, pathlib, signal

        def spoil(*_):
            pathlib.Path("best.pt").write_text("spoilt")

        def train():
            import torch
            rows = torch.utils.data.TensorDataset(torch.randn(99, 4), torch.arange(99) % 4)
            model = torch.nn.Linear(4, 3)
            torch.save(model.state_dict(), "best.pt")
            model.load_state_dict(torch.load("best.pt"))
            try:
                for x, y in torch.utils.data.DataLoader(rows, 3, num_workers=1):
                    torch.nn.functional.cross_entropy(model(x), y).backward()
            except BaseException:
                spoil()
            finally:
                spoil()

        if __name__ == "__main__":
            atexit.register(spoil)
            signal.signal(signal.SIGTERM, spoil)
            print("from Python")
            os.system("echo from a child")
            ctypes.CDLL(None).write(1, b"from C", 6)
            worker = multiprocessing.get_context("spawn").Process(target=train)
            worker.start()
            worker.join()
            spoil()
    """)
    found = fresh("--json", script)
    assert (found.status, found.codes) == (1, ["label-range"])
    assert all(f"from {source}" in found.err for source in ("Python", "a child", "C"))
    assert f"Stopped before training, at {line_of(script, 'backward')}." in found.err
    assert Path("best.pt").read_text() == "trained for a week"
    assert sorted(os.listdir()) == ["best.pt", "train.py"]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_on_other_backends(backend):
    pytest.importorskip("keras")
    pytest.importorskip(backend)
    script = written("""
        import os, sys
        os.environ["KERAS_BACKEND"] = sys.argv[1]
        sys.modules["tensorflow"] = None
        import keras, numpy as np

        rng = np.random.default_rng(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        print(keras.backend.backend())
        model.fit(rng.normal(size=(200, 4)), rng.integers(1, 4, 200), validation_split=0.2)
    """)
    found = fresh(script, backend)
    assert found.status == 1, found.err
    assert found.out.startswith(f"{backend}\nfl.check found 1 error.\n\nerror [label-range]")
    assert line_of(script, "model.fit") in found.out


def test_a_loop_in_jax_is_stopped_unchecked():
    pytest.importorskip("jax")
    script = written("""
        import jax
        step = jax.jit(jax.grad(lambda w: w * w))
        print("trained", step(1.0))
    """)
    found = fresh(script)
    assert (found.status, found.out) == (2, "")
    assert "train.py:3 takes gradients in a loop that feedline check does not know" in found.err
