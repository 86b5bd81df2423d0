"""Shares an fsspec file system between threads, and with forked processes."""

import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

_lock = threading.RLock()
_remade: dict[int, tuple[Any, Any]] | None = None
"""In a forked child: each file system, which is kept so that its id is, and the child's own."""


def _after_fork() -> None:
    global _lock, _remade
    _lock, _remade = threading.RLock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def using(filesystem: Any) -> Iterator[Any]:
    """The file system to call within the block.

    The members of an archive share its position, as do the readers of a file in memory, so threads
    take turns at those. A forked child would share positions and connections with its parent.
    """
    has_one_position = hasattr(filesystem, "fo") or filesystem.protocol == "memory"
    with _lock if has_one_position else nullcontext():
        if _remade is not None:
            if id(filesystem) not in _remade:
                _remade[id(filesystem)] = filesystem, pickle.loads(pickle.dumps(filesystem))
            filesystem = _remade[id(filesystem)][1]
        yield filesystem
