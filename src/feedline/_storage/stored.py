# MOVED
from feedline._storage.column_store import InMemory, PackedRagged, PackedText, Stored  # noqa: F401
