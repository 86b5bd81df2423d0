"""`data.train.next_batch(50)`, as in the old TensorFlow tutorials, on your own text files."""

import tempfile
from pathlib import Path

import numpy as np

import feedline as fl

with tempfile.TemporaryDirectory() as name:
    folder, rng = Path(name), np.random.default_rng(0)
    rows = rng.normal(size=(3000, 135))
    header = ",".join(f"x{column}" for column in range(135))
    np.savetxt(folder / "inputs.txt", rows, "%.4f", ",", header=header, comments="")
    np.savetxt(folder / "labels.txt", rows[:, :5].sum(axis=1) > 0, "%d")

    inputs, labels = fl.read_matrix(folder / "inputs.txt"), fl.read_matrix(folder / "labels.txt")
    data = fl.zip(inputs, labels).split(test=0.2)

    # One unit takes a sigmoid. A softmax over one unit is always 1, and learns nothing.
    weights = np.zeros((135, 1), np.float32)
    for _ in range(1000):
        x, y = data.train.next_batch(50)
        weights -= 0.1 * x.T @ (1 / (1 + np.exp(-x @ weights)) - y) / len(x)
    test_x, test_y = data.test.to_numpy()

print(f"batches of {x.shape} and {y.shape}, {data.train.epochs_completed} epochs completed")
print(f"accuracy on {len(test_x)} held-out rows: {((test_x @ weights > 0) == test_y).mean():.1%}")
