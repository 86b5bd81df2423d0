# MOVED
from feedline._runtime.run import Skips  # noqa: F401
