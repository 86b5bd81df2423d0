# MOVED
from feedline._adapters.entry import refuse_copies_in_workers  # noqa: F401
