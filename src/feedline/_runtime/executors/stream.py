# MOVED
from feedline._runtime.scheduler import parallel_stage as ParallelStage  # noqa: F401
