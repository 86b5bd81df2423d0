# MOVED
from feedline._runtime.executors.ray_cluster import node_options, private  # noqa: F401
