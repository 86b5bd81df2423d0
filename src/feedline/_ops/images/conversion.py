# MOVED
from feedline._ops.images.any_format import Target, decode_pixels  # noqa: F401
