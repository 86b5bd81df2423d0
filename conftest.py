"""Fixtures for the tests, and the names that docstring examples assume."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import feedline as fl
from feedline._kernels import backend

REAL_DATA = Path(__file__).parent.parent / "shared" / "data"

# A script: importing it to look for docstring examples would start its cluster.
collect_ignore = ["tests/ops/on_ray/own_cluster.py"]

# No usage reports, update checks or cloud look-ups, here or in the processes that tests start.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
)

# Property-based tests are seeded, and do not fail because the machine is busy.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    # gzip, zip and tar bytes hold the time, and parallel workers must collect the same test ids.
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    doctest_namespace.update(fl=fl, np=np)


@pytest.fixture(autouse=True, scope="session")
def _private_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """Public files with known answers, which lie beside the checkout."""
    if not REAL_DATA.is_dir():
        pytest.skip("the folder of real data is absent")
    return REAL_DATA


@pytest.fixture(scope="session")
def expected(real_data):
    return json.loads((real_data / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture(params=["native", "twins"])
def kernels(request, monkeypatch):
    """Runs the test once with each kind of kernel."""
    if request.param == "twins":
        monkeypatch.setattr(backend, "native", None)
    elif not fl.has_native():
        pytest.skip("the native module is absent")
