"""The limits of an iteration that the environment can change."""

import math
import os

from feedline.errors import PlanError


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
