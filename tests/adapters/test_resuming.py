"""Training that is killed and resumed in a new process ends with the weights of an unbroken run."""

import subprocess
import sys

import pytest

from tests.adapters import training


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(
    ("loop", "kill_at", "steps_left"),
    [
        ("torch", 10, 11),
        ("torch", 7, 14),
        ("accelerate", 10, 11),
        ("jax", 10, 11),
        ("lightning", 11, 11),
        ("lightning", 8, 14),
        ("lightning-epoch", 11, 14),
        ("lightning-stream", 11, 11),
        ("lightning-stream", 8, 14),
        ("lightning-stream", 7, 15),
        ("lightning-endless", 11, 11),
    ],
)
def test_killed_and_resumed(tmp_path, pytestconfig, loop, kill_at, steps_left):
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    broken.mkdir()
    whole.mkdir()
    command = [sys.executable, "-m", training.__name__, loop, broken, str(kill_at)]
    killed = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert killed.returncode == -9, killed.stderr
    weights, steps = training.LOOPS[loop](whole, 0)
    assert steps == 21
    assert training.LOOPS[loop](broken, 0) == (weights, steps_left)
