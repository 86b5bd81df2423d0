# MOVED
from feedline._formats.user_sources import Generated, from_generator  # noqa: F401
