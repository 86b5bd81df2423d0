"""Joins or starts a Ray cluster, and counts its room for tasks.

A process has one connection to Ray, which all datasets share. A cluster that it starts listens on
loopback only, and calls nobody.
"""

from __future__ import annotations

import logging
import os
import re
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from feedline._core.introspection import environment_names
from feedline._runtime.limits import usable_cores
from feedline.errors import FeedlineError, PlanError

LINGER_SECONDS = 10.0
"""How long a cluster of ours outlives its datasets, for a loop that builds one each epoch."""

_START_SECONDS = 120.0
# A gRPC server answers this greeting of HTTP/2 with a frame whose fourth byte is 4.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
# Despite its name, "0" makes every node's address the loopback one, on Linux too. Otherwise Ray
# listens on all interfaces, and finds its address by a route to a public name server.
_MANY_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_LABEL_CONDITION = re.compile(r"(!?)(?:in\((.*)\)|(.*))", re.DOTALL)

_lock = threading.Lock()
_users: weakref.WeakSet[Any] = weakref.WeakSet()
_connected_in: int | None = None
_ever_set: set[str] = set()


@dataclass(eq=False)
class RayOptions:
    """What one call of `on_ray` asked for, and what it keeps from one epoch to the next."""

    step: str
    address: str | None
    max_tasks: int | None
    task_options: dict[str, Any]
    timeout: float
    histories: dict[tuple[int, ...], Any] = field(default_factory=dict)
    """A `TaskHistory` for each part of the plan that runs on Ray."""

    def __reduce__(self) -> Any:
        asked = self.step, self.address, self.max_tasks, self.task_options, self.timeout
        return RayOptions, asked

    @property
    def needs(self) -> dict[str, float]:
        """The resources of one task."""
        options = self.task_options
        wanted = {
            "CPU": options.get("num_cpus", 1),
            "GPU": options.get("num_gpus"),
            "memory": options.get("memory"),
            **(options.get("resources") or {}),
        }
        return {name: amount for name, amount in wanted.items() if amount}


def host_and_port(address: str) -> tuple[str, int] | None:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    return None


def connect(target: RayOptions) -> str:
    """The name of the connection. A cluster that this starts lasts as long as any `target`."""
    global _connected_in
    import ray

    address, timeout, step = target.address, target.timeout, target.step
    if _connected_in not in (None, os.getpid()):
        raise FeedlineError(
            f"{step} cannot run in a forked process: the connection to Ray stayed in the parent."
            "\n  Iterate in the parent, or start this process with spawn."
        )
    with _lock:
        _users.add(target)
        if ray.is_initialized():
            _require_same(address, step)
        elif (found := _running_cluster(address, step)) is None:
            _initialise("local", _START_SECONDS, step)
        else:
            _require_answer(found, timeout, step)
            _initialise(found, max(timeout, _START_SECONDS), step)
        _connected_in = os.getpid()
        context = ray.get_runtime_context()
        return f"{context.get_node_id()}-{context.get_job_id()}"


def environment_for(
    words: set[str], texts: set[str], task_options: dict[str, Any]
) -> dict[str, str | None]:
    """The variables that the code names and no `runtime_env` sets. None is for a removed one."""
    import ray

    _ever_set.update(os.environ)
    names = set(environment_names(words, texts, list(_ever_set)))
    for runtime_env in (task_options.get("runtime_env"), ray.get_runtime_context().runtime_env):
        names -= set((runtime_env or {}).get("env_vars") or ())
    return {name: os.environ.get(name) for name in sorted(names)}


def current_node() -> Any:
    """Another object for each connection. Unlike Ray's public calls, it never starts a cluster."""
    import ray

    worker = ray._private.worker.global_worker
    return worker.node if worker.connected else None


def _require_same(address: str | None, step: str) -> None:
    import ray

    current = ray.get_runtime_context().gcs_address
    wanted, joined = host_and_port(address or ""), host_and_port(current)
    if wanted is None or joined is None or wanted == joined:
        return
    # Ray swaps a loopback address for the machine's own.
    here = ray.util.get_node_ip_address()
    hosts = {here if _is_loopback(host) else _number_of(host) for host, _ in (wanted, joined)}
    if wanted[1] != joined[1] or len(hosts) > 1:
        raise PlanError(
            f"{step} asks for the cluster at {address}, but this process has joined the one at "
            f"{current}, and Ray allows one at a time.\n"
            "  Leave the address out, or call ray.shutdown() first."
        )


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", "::1")


def _number_of(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return host


def _running_cluster(address: str | None, step: str) -> str | None:
    """Where Ray itself would look: RAY_ADDRESS, then the last `ray start` on this machine."""
    import ray

    if address in (None, "auto"):
        try:
            address = ray._private.services.get_ray_address_from_environment(address, None)
        except ConnectionError:
            raise FeedlineError(
                f"{step} finds no running Ray cluster on this machine, and RAY_ADDRESS is not set."
                "\n  Start one with `ray start`, or leave the address out to get a local one."
            ) from None
    return None if address == "local" else address


def _require_answer(address: str, timeout: float, step: str) -> None:
    """`ray.init` has no timeout: it tries twenty times, and cannot be interrupted."""
    if (place := host_and_port(address)) is None:
        raise PlanError(f"{step} needs RAY_ADDRESS to be host:port, not {address!r}.")
    deadline, reason = time.monotonic() + timeout, "no reply"
    while (left := deadline - time.monotonic()) > 0:
        try:
            with socket.create_connection(place, left) as link:
                if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                    return
                link.settimeout(max(0.01, deadline - time.monotonic()))
                link.sendall(_GREETING)
                if link.recv(9)[3:4] == b"\x04":
                    return
                reason = "what listens there is not Ray's head"
        except OSError as error:
            reason = error.strerror or "no reply"
        time.sleep(max(0, min(0.5, deadline - time.monotonic())))
    raise FeedlineError(
        f"{step} got no answer from a Ray cluster at {address} in {timeout:g} s: {reason}.\n"
        "  Check the address with `ray status`: it is the one that `ray start --head` prints, not "
        "the dashboard's. For a slow start, raise timeout=; for one of your own, pass 'local'."
    )


def _initialise(address: str, seconds: float, step: str) -> None:
    started: Future[None] = Future()
    threading.Thread(target=_own, args=(address, started), name="ray-owner", daemon=True).start()
    try:
        started.result(seconds)
    except Exception as error:
        what = "start a local cluster" if address == "local" else f"join the cluster at {address}"
        raise FeedlineError(
            f"{step} could not {what}: {str(error) or f'Ray took more than {seconds:g} s'}\n"
            "  A machine joins with `ray start --address`, and with the cluster's versions of Ray "
            "and Python. For other settings, call ray.init yourself first."
        ) from error


def _own(address: str, started: Future[None]) -> None:
    """Linux ends Ray's processes with the thread that started them, so this one stays."""
    import ray

    place = host_and_port(address)
    try:
        with private() if place is None or _is_loopback(place[0]) else nullcontext():
            if place is None:
                _start_local()
            else:
                ray.init(address, logging_level=logging.ERROR)
        ours = current_node()
    except Exception as error:
        started.set_exception(error)
        return
    started.set_result(None)
    needed = time.monotonic()
    while place is None:
        time.sleep(LINGER_SECONDS / 10)
        with _lock:
            if current_node() is not ours:
                return
            if _users:
                needed = time.monotonic()
            elif time.monotonic() - needed > LINGER_SECONDS:
                ray.shutdown()
                return


@contextmanager
def private() -> Iterator[None]:
    """Nodes that start within it listen on loopback only, and call nobody."""
    from unittest.mock import patch

    # It stays off, as after `ray.init`: Ray's libraries read it whenever they run.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with (
        environment_set({_MANY_MACHINES: "0"}),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports both off, this process still starts, and asks
        # three clouds' metadata servers where it is. Ray has no switch for that.
        patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
    ):
        yield


def _start_local() -> None:
    from unittest.mock import patch

    import ray

    # Under `uv run`, Ray would zip the working directory, data and all, for its own machine.
    with patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
        ray.init("local", logging_level=logging.ERROR, **node_options())


@contextmanager
def environment_set(variables: Mapping[str, str | None]) -> Iterator[None]:
    """None removes one. `patch.dict` would also undo what other threads set meanwhile."""
    before = {name: os.environ.get(name) for name in variables}
    _set_environment(variables)
    try:
        yield
    finally:
        _set_environment(before)


def _set_environment(variables: Mapping[str, str | None]) -> None:
    for name, text in variables.items():
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text


def node_options() -> dict[str, Any]:
    """For `ray.init`. A TPU that Ray detected would have it ask Google's metadata server."""
    return {"num_cpus": usable_cores(), "resources": {"TPU": 0}, "include_dashboard": False}


def slots_on_nodes(target: RayOptions) -> int:
    """On the nodes that the task's labels allow, less what placement groups have reserved."""
    import ray

    options = target.task_options
    fallbacks = options.get("fallback_strategy") or ()
    selectors = [choice.get("label_selector") or {} for choice in (options, *fallbacks)]
    free = {
        node["NodeID"]: Counter(node["Resources"])
        for node in ray.nodes()
        if node["Alive"] and any(_matches(node["Labels"], selector) for selector in selectors)
    }
    names_group = hasattr(options.get("scheduling_strategy"), "placement_group")
    for group in () if names_group else ray.util.placement_group_table().values():
        if group["state"] == "CREATED":
            for number, node in group["bundles_to_node_id"].items():
                free.get(node, Counter()).subtract(group["bundles"][number])
    return sum(_slots(has, target) for has in free.values())


def slots_in_own_group(target: RayOptions) -> int:
    """In a Tune trial, the bundles after the first are reserved for the trial's tasks."""
    import ray

    if not ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
        return 0
    group = ray.util.get_current_placement_group()
    return sum(_slots(bundle, target) for bundle in group.bundle_specs[1:]) if group else 0


def _slots(has: Mapping[str, Any], target: RayOptions) -> int:
    if not (needs := target.needs):
        return max(1, int(has.get("CPU", 0)))
    return max(0, int(min(has.get(name, 0) / amount for name, amount in needs.items())))


def _matches(labels: dict[str, str], selector: dict[str, str]) -> bool:
    for key, condition in selector.items():
        parts = _LABEL_CONDITION.fullmatch(condition)
        assert parts is not None
        values = [value.strip() for value in (parts[2] or parts[3]).split(",")]
        if (labels.get(key) in values) == bool(parts[1]):
            return False
    return True
