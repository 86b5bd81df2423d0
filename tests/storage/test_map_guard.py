"""A file that is cut under its map is an error, also after another library took over SIGBUS."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import feedline as fl

PROGRAM = """
import faulthandler, os, resource, sys
import numpy as np
from feedline._storage.random_access import MappedFile

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ours, theirs = MappedFile(sys.argv[1]), np.load(sys.argv[1], mmap_mode="r")
faulthandler.enable()
print(ours.has_failed)
os.truncate(sys.argv[1], 0)
print(ours.content.sum(), ours.has_failed, flush=True)
theirs.sum()
"""


@pytest.mark.slow
@pytest.mark.skipif(not fl.has_native(), reason="the native module is absent")
def test_a_later_handler_gets_only_the_bus_errors_of_other_maps(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(100_000))
    command = [sys.executable, "-c", PROGRAM, tmp_path / "a.npy"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.stdout.split() == ["False", "0", "True"]
    assert done.returncode == -signal.SIGBUS
    assert done.stderr.count("Bus error") == 1
