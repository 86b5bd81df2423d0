# MOVED
from feedline._storage.compression import UntilDamage  # noqa: F401
