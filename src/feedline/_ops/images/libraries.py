"""The libraries of the `image` extra."""

from functools import cache
from importlib import import_module
from typing import Any

from feedline.errors import PlanError

_PACKAGES = {"cv2": "opencv-python-headless", "PIL": "pillow", "simplejpeg": "simplejpeg"}


@cache
def library(module: str) -> Any:
    return import_module(module)


def require(step: str, *modules: str) -> None:
    """Loads these now, so that a missing one is an error at the line that needs it."""
    for module in modules:
        try:
            library(module)
        except ImportError as error:
            raise PlanError(
                f"{step} needs {_PACKAGES[module.partition('.')[0]]}, which cannot be imported: "
                f"{error}.\n  Install Feedline's image extra: "
                f"pip install {' '.join(_PACKAGES.values())}"
            ) from error
