# MOVED
from feedline._storage.column_store import dtype_from_json, dtype_to_json, named_dtype  # noqa: F401
