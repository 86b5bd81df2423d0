# MOVED
from feedline._adapters.conversion import dense_numbers  # noqa: F401
