"""Random draws in validation are sound once they are the same in every epoch and every run."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import assert_clean, only


def with_negative(row, rng):
    return {"row": row, "negative": rng.normal(size=6)}


@pytest.mark.parametrize("freeze", [fl.Dataset.cache, fl.Dataset.materialize])
def test_seeded_and_cached_draws_are_no_finding(freeze):
    train, held = fl.from_arrays(np.random.default_rng(0).normal(size=(400, 6))).split(test=0.25)
    train = train.shuffle(seed=0).random_map(with_negative, seed=0).batch(20)
    seeded, unseeded = (held.random_map(with_negative, seed=seed) for seed in (0, None))
    assert_clean(train, freeze(seeded).batch(20))
    for changing in (seeded, freeze(unseeded), freeze(held).random_map(with_negative, seed=0)):
        assert "seed and cache()" in only("random-evaluation", "warning", train, changing.batch(20))
