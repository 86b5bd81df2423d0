# MOVED
from feedline._ops.images.annotations import checked_format, to_corners  # noqa: F401
