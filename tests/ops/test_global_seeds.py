"""`seed_globals=True`, and the finding that asks for it."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import X, Y, assert_clean, only

# ruff: noqa: NPY002


def draws(row):
    return np.array([row, random.random(), np.random.random(), np.random.normal()])


class Noisy:
    def __len__(self):
        return 24

    def __getitem__(self, row):
        assert type(row) is int
        return draws(row)


WAYS = {
    "random_map": lambda **more: fl.range(24).random_map(draws, seed_globals=True, **more),
    "stream": lambda **more: fl.from_generator(lambda: range(24)).random_map(
        draws, seed_globals=True, **more
    ),
    "from_sequence": lambda **more: fl.from_sequence(Noisy(), seed_globals=True, **more),
}


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def build(request):
    return request.param


def test_draws_differ_by_row_epoch_seed_and_generator(build):
    ds = build(seed=0)
    values = np.array([list(ds), list(ds), list(build(seed=1))])[..., 1:]
    assert len(np.unique(values)) == values.size
    assert len(np.unique(build(seed=0).repeat(2).to_numpy()[:, 1])) == 48


@pytest.mark.slow
def test_a_loop_that_draws_too_disturbs_nothing_and_is_not_disturbed(build):
    random.seed(5), np.random.seed(5)
    ours = [[draws(0) for _ in range(200)] for _ in range(6)]
    expected, interval = build(seed=0).to_numpy(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for ds in (
            build(seed=0).batch(4),
            build(seed=0).batch(4).prefetch(),
            build(seed=0, num_parallel_calls=2).batch(4),
            build(seed=0, num_parallel_calls=2, workers="threads").batch(4),
            build(seed=0).map(lambda x: x, 2).batch(4),
        ):
            random.seed(5), np.random.seed(5)
            steps = [(batch, [draws(0) for _ in range(200)]) for batch in ds]
            assert np.array_equal(np.concatenate([batch for batch, _ in steps]), expected)
            assert np.array_equal([drawn for _, drawn in steps], ours)
    finally:
        sys.setswitchinterval(interval)


def test_resuming_without_a_seed(build):
    first, second = build().batch(4), build().batch(4)
    first.set_epoch(2)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert np.array_equal(list(second), list(batches))


def test_a_seeded_sequence_can_be_cut_and_stays_in_this_process():
    rows = fl.from_sequence(Noisy(), seed_globals=True, seed=0)
    parts = [rows.take(4), rows.skip(4), *rows.split(validation=0.25)]
    assert [len(part.to_numpy()) for part in parts] == [4, 20, 18, 6]
    assert set(fl.range(9).random_map(lambda _: os.getpid(), seed_globals=True)) == {os.getpid()}
    with pytest.raises(fl.PlanError, match="only with seed_globals"):
        fl.from_sequence(Noisy(), seed=0)


def test_rng_is_still_passed_and_an_error_restores_the_generators():
    def own(_, rng):
        return rng.random()

    both = [fl.range(3).random_map(own, seed=0, seed_globals=on).to_numpy() for on in (False, True)]
    assert np.array_equal(*both)
    before = random.getstate()
    failing = fl.range(3).random_map(lambda n: 1 // int(n), seed_globals=True, on_error="skip")
    with pytest.warns(fl.FeedlineWarning):
        assert list(failing) == [1, 0]
    assert random.getstate() == before


_WITH_TORCH = """
import numpy as np, feedline as fl
def noisy(x):
    import torch
    x += torch.rand(1).item()
    return x
def run(fn):
    return fl.from_arrays(np.ones((6, 8))).random_map(fn, seed=0, seed_globals=True).to_numpy()
first = run(noisy)
import torch
before = torch.get_rng_state()
assert (first == run(noisy)).all() and len(set(first[:, 0])) == 6
class Drop(torch.nn.Dropout):
    def forward(self, x):
        return super().forward(torch.as_tensor(x))
assert (run(Drop()) == run(Drop())).all() and set(run(Drop()).flat) == {0, 2}
assert (before == torch.get_rng_state()).all()
report = fl.check(fl.from_arrays(np.eye(40)).map(noisy).shuffle().batch(4))
assert [finding.code for finding in report.findings] == ["global-randomness"]
"""


@pytest.mark.slow
def test_pytorch_also_where_the_function_imports_it():
    done = subprocess.run([sys.executable, "-c", _WITH_TORCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_check_asks_for_it(draw):
    def noisy(x, y):
        return x + np.float32(draw()), y

    class Rows:
        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            return noisy(X[row], Y[row])

    def ready(rows):
        return rows.shuffle(seed=0).batch(50)

    text = only("global-randomness", "warning", ready(fl.from_arrays(X, Y).map(noisy)))
    assert "map(noisy) at HERE draws" in text
    assert "random_map(..., seed_globals=True" in text
    assert "from_sequence(..." in only(
        "global-randomness", "warning", ready(fl.from_sequence(Rows()))
    )
    assert_clean(ready(fl.from_arrays(X, Y).random_map(noisy, seed_globals=True, seed=0)))
    assert_clean(ready(fl.from_sequence(Rows(), seed_globals=True, seed=0)))
