# MOVED
from feedline._formats.tables import read_jsonl  # noqa: F401
