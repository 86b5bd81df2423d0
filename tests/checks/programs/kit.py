"""Training programs as functions: mistakes beside their cures, and programs that are correct."""

from functools import partial

import numpy as np

import feedline as fl
from tests.checks.asking import assert_clean, only


class Programs(dict):
    """By name, a function that raises unless `fl.check` judges that program rightly."""

    def correct(self, program, name=None):
        self[name or program.__name__] = partial(_judge, program, None)
        return program

    def mistake(self, code, severity, *words):
        """`program(rng, wrong)` follows the printed cure when `wrong` is false."""

        def register(program, name=None):
            name = name or program.__name__
            self[name] = partial(_judge, partial(program, wrong=True), (code, severity), *words)
            self.correct(partial(program, wrong=False), f"{name}_cured")
            return program

        return register


def _judge(program, finding, *words):
    parts, options = program(np.random.default_rng(0))
    if finding is None:
        found = assert_clean(*parts, **options)
        is_tried = "The model takes a batch of train." in found.sampled
        assert is_tried == ("model" in options and not options.get("ignore")), found
        return ""
    text = only(*finding, *parts, **options)
    assert all(word in text for word in words), text
    return text


def job(*parts, **options):
    return parts, options


def batches(*arrays, size=16):
    return fl.from_arrays(*arrays).shuffle(seed=0).batch(size)


def normal(rng, *shape):
    return rng.normal(size=shape).astype("f4")


def pixels(rng, *shape):
    return rng.integers(0, 256, shape).astype("f4")


def table(rng, classes=3, rows=320):
    x = normal(rng, rows, 6)
    return x, (x[:, :classes] + normal(rng, rows, classes)).argmax(1)


def binary(rng, rows=320):
    x, y = table(rng, 2, rows)
    return x, y[:, None].astype("f4")


def quantity(rng, scale=1, shift=0):
    x = normal(rng, 320, 6)
    return x, shift + scale * (x[:, :3].sum(1, keepdims=True) + normal(rng, 320, 1)) / 2


def rare(rng, rows=2000):
    x = normal(rng, rows, 6)
    return x, (np.arange(rows) % 250 == 7)[:, None].astype("f4")


def one_hot(labels, classes=3):
    return np.eye(classes, dtype="f4")[labels]


def padded_steps(rng, marker):
    """Sequences of three features, their lengths, and labels."""
    x, lengths = normal(rng, 320, 10, 3), rng.integers(4, 11, 320)
    x[np.arange(10) >= lengths[:, None]] = marker
    return x, lengths, rng.integers(0, 3, 320)
