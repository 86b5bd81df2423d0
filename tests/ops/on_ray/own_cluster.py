"""A user's script, for which `on_ray` starts a cluster. test_on_ray.py runs it."""

import gc
import os
import sys
import time

import numpy as np
import psutil
import pytest

import feedline as fl


class Refused(Exception):
    pass


def halved(x):
    if x == 1000:
        raise Refused
    return np.float32(x / 2)


def services():
    children = psutil.Process().children(recursive=True)
    return {p for p in children if p.name() in ("raylet", "gcs_server") and p.status() != "zombie"}


here = fl.range(40).shuffle(seed=0).map(halved).batch(8)
ds = here.on_ray()
stream = fl.range(9).filter(lambda x: x > 2).on_ray().map(halved)
assert (len(ds), ds.element_spec) == (5, here.element_spec)
assert stream.element_spec == fl.Spec((), "float32")
assert (ds.peek() == here.peek()).all()
assert stream.peek() == 1.5
assert "Ray tasks" in ds.explain()
fl.check(ds, raise_errors=False)
ds.load_state_dict(here.state_dict())
assert "ray" not in sys.modules, "looking needs no cluster"

from ray._private.runtime_env import uv_runtime_env_hook  # noqa: E402

from feedline._runtime.executors import ray_cluster  # noqa: E402

# As under `uv run`, where the hook uploads the working directory.
uv_runtime_env_hook._get_uv_run_cmdline = lambda: ["uv", "run", __file__]
uv_runtime_env_hook.hook = lambda _: pytest.fail("a local cluster needs no upload")
ray_cluster.LINGER_SECONDS = 0.5
assert np.array_equal(list(ds.prefetch()), list(here))
started = services()
assert len(started) == 2
for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
    addresses = {s.laddr.ip for s in process.net_connections()}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, (process, addresses)
    assert "dashboard.py" not in " ".join(process.cmdline())
assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ

time.sleep(1)
ds.set_epoch(here.epoch)
assert np.array_equal(list(ds), list(here))
with pytest.raises(Refused):
    list(fl.range(1000, 1001).map(halved).on_ray())
assert services() == started, "one cluster serves every epoch and dataset"

del ds
gc.collect()
deadline = time.monotonic() + 60
while services():
    assert time.monotonic() < deadline, "the cluster outlives its datasets"
    time.sleep(0.1)
print("stopped")
