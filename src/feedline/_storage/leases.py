# MOVED
from feedline._storage.atomic_folder import acquired, host  # noqa: F401
