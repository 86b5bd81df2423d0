"""The libraries of Feedline's extras, which are imported when a step needs them."""

from functools import cache
from importlib import import_module
from typing import Any

from feedline.errors import PlanError

_EXTRAS = {
    "image": {"cv2": "opencv-python-headless", "PIL": "pillow", "simplejpeg": "simplejpeg"},
    "audio": {"soundfile": "soundfile", "soxr": "soxr"},
    "video": {"av": "av"},
}
"""Each extra's modules, with the packages that hold them."""


@cache
def library(module: str) -> Any:
    return import_module(module)


def require(step: str, *modules: str) -> None:
    """Loads these now, so that a missing one is an error at the line that needs it."""
    for module in modules:
        try:
            library(module)
        except (ImportError, OSError) as error:  # The second is for a missing shared library.
            top = module.partition(".")[0]
            extra, packages = next(pair for pair in _EXTRAS.items() if top in pair[1])
            raise PlanError(
                f"{step} needs {packages[top]}, which cannot be imported: {error}.\n"
                f"  Install Feedline's {extra} extra: pip install {' '.join(packages.values())}"
            ) from error
