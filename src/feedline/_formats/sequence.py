# MOVED
from feedline._formats.user_sources import Sequence, from_sequence  # noqa: F401
