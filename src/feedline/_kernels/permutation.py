# MOVED
from feedline._kernels.hashing import permute  # noqa: F401
