"""Shared by the tests of `fl.check`."""

import re
import warnings

import numpy as np

import feedline as fl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 6)).astype(np.float32)
Y = RNG.integers(0, 3, 600)
SORTED = np.sort(Y)


def rows(x=X, y=Y):
    return fl.from_arrays(x, y)


def report(*parts, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.FeedlineWarning)
        return fl.check(*parts, raise_errors=False, **{"time_budget": 120, **options})


def only(code, severity, *parts, **options):
    """The text of the one finding, with `HERE` for each of the test's own lines."""
    found = report(*parts, **options)
    assert [(f.code, f.severity) for f in found.findings] == [(code, severity)], found
    finding = found.findings[0]
    return re.sub(r"\w+\.py:\d+", "HERE", f"{finding.message}\n  {finding.fix}")


def assert_clean(*parts, **options):
    found = report(*parts, **options)
    assert found.findings == [], found
    assert not [line for line in found.not_checked if line.startswith("The content")], found
    return found
