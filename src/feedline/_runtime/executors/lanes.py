# MOVED
from feedline._runtime.scheduler import worked_ahead  # noqa: F401
