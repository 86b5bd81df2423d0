"""What this process may use: its cores, memory for work in flight, and time for one call."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from feedline.errors import PlanError

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores of its affinity mask, or fewer if a container's quota says so."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(cores, quota(_MEMBERSHIP, _GROUPS) or cores)


@cache
def quota(membership: Path, root: Path) -> int | None:
    """The tightest CPU quota on this process's control groups, in cores, rounded up."""
    folders = {root, root / "cpu"}
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                top = root / "cpu" if controllers else root
                folders.update(top / part for part in (group, *group.parents))
    shares = [share for folder in folders if (share := _share(folder))]
    return math.ceil(min(shares)) if shares else None


def _share(folder: Path) -> float | None:
    # Version 2 of control groups, then version 1. No limit is "max" in one and -1 in the other.
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            allowed, period = " ".join((folder / name).read_text() for name in names).split()
            if int(allowed) > 0 and int(period) > 0:
                return int(allowed) / int(period)
    return None


def in_flight_bytes() -> int:
    """What all parallel steps and prefetches of one iteration may hold between them."""
    return int(_positive("FEEDLINE_IN_FLIGHT_BYTES", 256 << 20))


def stall_seconds() -> float:
    return _positive("FEEDLINE_STALL_SECONDS", 60)


def _positive(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        raise PlanError(f"The environment variable {name} must be a number above 0, not {text!r}.")
    return value
