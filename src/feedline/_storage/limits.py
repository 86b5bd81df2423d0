"""How much memory and disk the sources may keep, and how far a file may unpack."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from feedline.errors import PlanError

_MOST_IN_MEMORY = 256 << 20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

UNPACK_ALLOWANCE = 256 << 20
"""Any file may unpack to this much, whatever its ratio."""
MOST_DECLARED = 16 << 30
"""An array may unpack to the size in its header, up to this. Masks pack almost without limit."""


def memory_budget() -> int:
    """The bytes that one source may keep in memory. Larger data goes to the cache folder."""
    caps = []
    if sys.platform != "win32":
        import resource

        limits = (resource.RLIMIT_DATA, resource.RLIMIT_AS)
        caps += [resource.getrlimit(limit)[0] for limit in limits]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            caps.append(int(Path(path).read_text()))
    budget = min([_MOST_IN_MEMORY, *(cap // 16 for cap in caps if cap > 0)])
    return _setting("FEEDLINE_MEMORY_BYTES", budget)


def cache_bytes() -> int | None:
    """The limit that the user has set on the cache folder."""
    chosen = _setting("FEEDLINE_CACHE_BYTES", -1)
    return None if chosen < 0 else chosen


def release_freed_memory() -> None:
    """The allocators of Arrow and glibc keep the peak of each thread, long after its work."""
    if (arrow := sys.modules.get("pyarrow")) is not None:
        arrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def most_unpack_ratio(compression: str) -> int:
    """Deflate cannot exceed 1,032, and sparse data comes close to that."""
    is_deflate = compression in ("gzip", "zlib", "zip")
    return _setting("FEEDLINE_MAX_UNPACK_RATIO", 1100 if is_deflate else 500)


def _setting(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise PlanError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text) if text else default
