# MOVED
from feedline._ops.distribution.share import Cutter  # noqa: F401
