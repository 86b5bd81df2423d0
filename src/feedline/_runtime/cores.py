# MOVED
from feedline._runtime.limits import usable_cores  # noqa: F401
