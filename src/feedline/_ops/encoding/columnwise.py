# MOVED
from feedline._ops.encoding.rules import as_column  # noqa: F401
