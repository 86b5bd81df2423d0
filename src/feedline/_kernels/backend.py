"""The only importer of the native module."""

import importlib
import os
from typing import Any


def _load() -> Any:
    if os.environ.get("FEEDLINE_NO_NATIVE", "") not in ("", "0"):
        return None
    try:
        return importlib.import_module("feedline._native")
    except ImportError:
        return None


native: Any = _load()


def has_native() -> bool:
    """Whether the compiled kernels run, rather than their slower twins.

    Results are the same either way. `FEEDLINE_NO_NATIVE=1` forces the twins.
    """
    return native is not None
