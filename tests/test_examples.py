"""The examples run as written."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from examples.demo import train_and_test
from tests.test_resumable_examples import RESUMABLE

ROOT = Path(__file__).parent.parent

PRINTS = {
    "demo.py": r"(?s)shuffle\(seed=0\).*epoch.*held-out rows: 9[5-9]\.\d%.*rows a second",
    "find_a_leak.py": r"(?s)8,772.*split-leak.*overlapping-rows.*gap=59.*nothing wrong",
    "find_a_shape_clash.py": r"(?s)2,990 on axis 1.*2,278.*map\(encode_targets\)",
    "forecast_windows.py": r"(?s)(1,169,670 and 292,432 windows.*){2}validation error: 0\.01",
    "next_batch.py": r"(?s)\(50, 135\) and \(50, 1\), 20 epochs.*600 held-out rows: 9\d\.\d%",
    "photos_to_csv.py": r"(?s)id,class\nphoto\d+,0\n.*Wrote 77 rows",
    "train_jax.py": r"accuracy: 9\d",
    "train_keras.py": r"(?s)Epoch 4/4.*accuracy: 9\d",
    "train_tensorflow.py": r"(?s)tf.data accuracy: 9\d.*session accuracy: 9\d",
    "train_torch.py": r"accuracy: 9\d",
    "two_arrays.py": r"(?s)epoch 2: 20,050 rows in 201 batches, the last of 50.*: 0\.0000",
}

# tests/language runs the first, on a tiny model.
TESTED_ELSEWHERE = {"fine_tune.py", "resumable_loop.py", *RESUMABLE}
SCRIPTS = {path.name for path in (ROOT / "examples").glob("*.py")} - TESTED_ELSEWHERE

pytestmark = pytest.mark.slow


def run(script, folder, *arguments):
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_example(name, tmp_path):
    done = run(ROOT / "examples" / name, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "FeedlineWarning" not in done.stderr
    assert re.search(PRINTS.get(name, r"\d"), done.stdout), done.stdout


def test_the_demo_on_a_users_file(tmp_path):
    rows = np.random.default_rng(0).normal(size=(400, 3)) * [1, 1000, 0.001]
    table = np.c_[rows, np.where(rows[:, 2] > 0, 7, -2)]
    np.savetxt(tmp_path / "my data.csv", table, delimiter=",", header="a,b,c,label", comments="")
    done = run(ROOT / "examples/demo.py", tmp_path, "my data.csv")
    assert re.search(r"80 held-out rows: (9\d|100)\.\d%", done.stdout), done.stderr

    np.savetxt(tmp_path / "prices.txt", rows)
    for name, cause in (("prices.txt", "400 distinct values"), ("absent.txt", "absent.txt")):
        done = run(ROOT / "examples/demo.py", tmp_path, name)
        assert done.returncode == 1
        assert cause in done.stderr
        assert "Traceback" not in done.stderr


def test_mnist_trains_to_90_percent(real_data):
    images = fl.read_idx(real_data / "other/t10k-images-idx3-ubyte.gz")
    labels = fl.read_idx(real_data / "other/t10k-labels-idx1-ubyte.gz")
    assert train_and_test(fl.zip(images, labels)) >= 0.9
