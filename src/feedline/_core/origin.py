"""Finds the user's line, for messages and warnings."""

import os
import sys
import warnings
from types import FrameType

from feedline.errors import FeedlineWarning, printable

# By module, not by file: a dataclass's generated __init__ has no file.
_NOT_THE_USERS = ("feedline", "contextlib", "dataclasses", "functools")


def _user_frame() -> tuple[FrameType, int]:
    """The nearest frame outside Feedline, and its depth from our caller, which is 1."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and _package_of(frame) in _NOT_THE_USERS:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def user_line() -> str:
    frame, _ = _user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def here(step: str) -> str:
    """A step that is being built, as messages name it."""
    return f"{step} at {user_line()}"


def warn(message: str) -> None:
    warnings.warn(printable(message), FeedlineWarning, stacklevel=_user_frame()[1])
