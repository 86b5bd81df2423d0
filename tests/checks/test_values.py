"""Mistakes in values are found, their cures give a clean report, and correct programs get none."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checks.asking import X, Y, assert_clean, only, report
from tests.checks.programs import with_keras, with_torch

pytestmark = pytest.mark.slow
# What differs by backend: the losses, watching layers, standing in for weights, and building.
ON_EACH_BACKEND = (
    "logits_for_sparse",
    "relu_for_binary",
    "sigmoid_for_prices",
    "scaled_before_a_model_that_scales",
    "vocabulary_without_room_for_the_last_id",
    "softmax_within_an_unbuilt_model",
)


@pytest.mark.parametrize("name", with_torch.PROGRAMS)
def test_torch(name):
    with_torch.PROGRAMS[name]()


@pytest.mark.parametrize("name", with_keras.PROGRAMS)
def test_keras(name):
    with_keras.PROGRAMS[name]()


@pytest.mark.parametrize("backend", sorted({"jax", "tensorflow", "torch"} - {with_keras.BACKEND}))
def test_keras_on_the_other_backends(backend):
    names = [name + ending for name in ON_EACH_BACKEND for ending in ("", "_cured")]
    done = subprocess.run(
        [sys.executable, "-m", with_keras.__name__, *names, "checking_changes_nothing"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-100:] + done.stderr[-3000:]


def test_trying_large_weights_leaves_a_torch_model_alone():
    layers = (
        torch.nn.Linear(6, 8),
        torch.nn.BatchNorm1d(8),
        torch.nn.Dropout(),
        torch.nn.Linear(8, 3),
    )
    model = torch.nn.Sequential(*layers, torch.nn.Softmax(1))
    model[2].eval()

    def state():
        tensors = {**model.state_dict(), "random": torch.get_rng_state()}
        modes = [(module.training, module._forward_hooks) for module in model.modules()]
        return {name: tensor.tolist() for name, tensor in tensors.items()}, modes

    before = state()
    only("wrong-activation", "error", (X, Y), model=model, loss=torch.nn.CrossEntropyLoss())
    assert state() == before
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_function_shows_its_activation_on_large_inputs():
    import jax

    weights = np.random.default_rng(0).normal(size=(6, 1)).astype("f4")
    rows = X, 20 + X[:, :1] * X[:, 1:2]

    def squared(output, target):
        return ((output - target) ** 2).mean()

    assert "sigmoid" in only(
        "unreachable-targets",
        "warning",
        rows,
        model=lambda x: jax.nn.sigmoid(x @ weights),
        loss=squared,
    )
    # Training would move this bound, which is only that of the present weights.
    assert_clean(rows, model=lambda x: 0.3 * jax.numpy.tanh(x @ weights), loss=squared)


def test_without_a_model_only_what_no_model_could_mend_is_reported():
    assert_clean((1000 * X, Y))
    assert_clean((X, X[:, 0]))
    assert "-999" in only("missing-marker", "warning", (np.where(X > 2, -999, X), Y))
    assert "'cat'" in only("constant-labels", "warning", (X, ["cat"] * 600))
    found = report((X[:400], Y[:400]), None, 255 * X[400:]).findings
    assert [finding.code for finding in found] == ["scale-mismatch"]


def test_the_start_of_sorted_rows_says_nothing_of_their_scale():
    x = np.linspace(0, 1, 400_000, dtype="f4")[:, None]
    y = np.sin(9 * x)
    parts = (x[:300_000], y[:300_000]), (x[300_000:], y[300_000:])
    assert_clean(*parts, model=torch.nn.Linear(1, 1), loss=torch.nn.MSELoss())
