# MOVED
from feedline._formats.tables import read_parquet  # noqa: F401
