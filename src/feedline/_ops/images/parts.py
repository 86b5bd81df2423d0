# MOVED
from feedline._ops.images.step import ImageFields as Parts  # noqa: F401
from feedline._ops.named_fields import Place  # noqa: F401
