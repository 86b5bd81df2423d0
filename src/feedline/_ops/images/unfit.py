# MOVED
from feedline._core.values import UnfitValue as Unfit  # noqa: F401
