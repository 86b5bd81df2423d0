# MOVED
from feedline._storage.column_writer import cached_columns  # noqa: F401
