# MOVED
from feedline._formats.tables import from_table  # noqa: F401
