"""What makes a cluster on this machine keep to itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from feedline._runtime.limits import usable_cores

# Despite its name, "0" makes every node's address the loopback one, on Linux too. Otherwise Ray
# listens on all interfaces, and finds its address by a route to a public name server.
_MANY_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@contextmanager
def private() -> Iterator[None]:
    """Nodes that start within it listen on loopback only, and call nobody."""
    from unittest.mock import patch

    from ray._private import node, ray_constants

    # It stays off, as after `ray.init`: Ray's libraries read it whenever they run.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with (
        _one_machine(),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports both off, this process still starts, and asks
        # three clouds' metadata servers where it is. Ray has no switch for that.
        patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def without_upload() -> Any:
    """Under `uv run`, Ray would zip the working directory, data and all, for its own machine."""
    from unittest.mock import patch

    from ray._private import ray_constants

    return patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


@contextmanager
def _one_machine() -> Iterator[None]:
    """`patch.dict` would also undo what other threads set meanwhile."""
    before, os.environ[_MANY_MACHINES] = os.environ.get(_MANY_MACHINES), "0"
    try:
        yield
    finally:
        del os.environ[_MANY_MACHINES]
        if before is not None:
            os.environ[_MANY_MACHINES] = before


def node_options() -> dict[str, Any]:
    """For `ray.init`. A TPU that Ray detected would have it ask Google's metadata server."""
    return {"num_cpus": usable_cores(), "resources": {"TPU": 0}, "include_dashboard": False}
