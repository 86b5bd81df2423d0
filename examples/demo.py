"""Trains a small classifier through Feedline.

python examples/demo.py          on scikit-learn's digits
python examples/demo.py FILE     on a text file of numbers, with the label last
"""

import sys
import time

import numpy as np

import feedline as fl

MOST_CLASSES = 100
STEPS_AT_LEAST = 1500


class Classifier:
    """One hidden layer, trained by gradient descent."""

    def __init__(self, inputs: int, classes: int, hidden: int = 128) -> None:
        rng = np.random.default_rng(0)
        self.first = rng.normal(0, inputs**-0.5, (inputs, hidden)).astype(np.float32)
        self.second = np.zeros((hidden, classes), np.float32)
        self.first_bias = np.zeros(hidden, np.float32)
        self.second_bias = np.zeros(classes, np.float32)

    def _forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hidden = np.tanh(x @ self.first + self.first_bias)
        return hidden, hidden @ self.second + self.second_bias

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self._forward(x)[1].argmax(axis=1)

    def learn(self, x: np.ndarray, y: np.ndarray, rate: float = 0.2) -> float:
        """Takes one step, and returns the batch's loss."""
        hidden, scores = self._forward(x)
        error = np.exp(scores - scores.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        loss = -np.log(error[np.arange(len(y)), y] + 1e-9).mean()
        error[np.arange(len(y)), y] -= 1
        error *= rate / len(y)
        back = error @ self.second.T * (1 - hidden**2)
        self.second -= hidden.T @ error
        self.second_bias -= error.sum(axis=0)
        self.first -= x.T @ back
        self.first_bias -= back.sum(axis=0)
        return float(loss)


def train_and_test(rows: fl.Dataset) -> float:
    """Trains on four fifths of the `(inputs, label)` rows, and returns the accuracy on the rest."""
    train, test = rows.split(test=0.2, stratify=1)
    inputs, labels = train.to_numpy()
    inputs, classes = inputs.reshape(len(inputs), -1).astype(np.float32), np.unique(labels)
    # Learnt on the training part alone. The floor keeps a nearly constant column from blowing up.
    mean, spread = inputs.mean(axis=0), np.maximum(inputs.std(axis=0), np.ptp(inputs, axis=0) / 8)
    spread[spread == 0] = 1

    def prepare(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (x.reshape(len(x), -1) - mean) / spread, np.searchsorted(classes, y)

    batches = train.shuffle(seed=0).batch(64).map(prepare)
    print(batches.explain(), end="\n\n")
    model = Classifier(inputs.shape[1], len(classes))
    epochs = max(10, STEPS_AT_LEAST // len(batches))
    began = time.perf_counter()
    for epoch in range(1, epochs + 1):
        loss = np.mean([model.learn(x, y) for x, y in batches])
        if epoch % (epochs // 10) == 0:
            print(f"epoch {epoch:>{len(str(epochs))}} of {epochs}: loss {loss:.4f}")
    rate = epochs * len(train) / (time.perf_counter() - began)

    x, y = prepare(*test.to_numpy())
    accuracy = float((model.predict(x) == y).mean())
    print(f"\naccuracy on {len(test):,} held-out rows: {accuracy:.1%}")
    print(f"{rate:,.0f} rows a second, training included")
    return accuracy


def digits() -> fl.Dataset:
    from sklearn.datasets import load_digits

    return fl.from_arrays(*load_digits(return_X_y=True))


def labelled_file(path: str) -> fl.Dataset:
    source = fl.read_matrix(path)
    print(source.explain(), end="\n\n")
    table = source.to_numpy()
    if table.shape[1] < 2 or not np.isfinite(table).all():
        sys.exit(f"{path} must hold finite numbers: inputs, and then a label, on each line.")
    classes = len(np.unique(table[:, -1]))
    if not 2 <= classes <= min(MOST_CLASSES, len(table) // 4):
        sys.exit(
            f"The last column of {path} has {classes:,} distinct values in {len(table):,} rows. "
            "This demo classifies, so it needs a few classes there, with several rows each."
        )
    return fl.from_arrays(table[:, :-1], table[:, -1])


if __name__ == "__main__":
    try:
        train_and_test(labelled_file(sys.argv[1]) if len(sys.argv) > 1 else digits())
    except fl.FeedlineError as error:
        sys.exit(str(error))
