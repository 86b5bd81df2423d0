# MOVED
from feedline._kernels.copying import join_listed, keeper, stack_numbers  # noqa: F401
