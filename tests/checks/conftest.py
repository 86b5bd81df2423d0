import random
from types import SimpleNamespace

import numpy as np
import pytest

from feedline._core import seeds
from tests.checks.asking import RNG


@pytest.fixture(autouse=True)
def _same_draws_in_every_run(monkeypatch):
    """Several findings are statistical, and a test's verdict must not be."""
    monkeypatch.setattr(seeds, "os", SimpleNamespace(urandom=random.Random(0).randbytes))
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state
