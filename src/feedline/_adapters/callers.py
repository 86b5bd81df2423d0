"""Finds out what a framework wants a batch for, where none of its hooks says so."""

import sys
from types import FrameType


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def caller(modules: str | tuple[str, ...], *functions: str) -> FrameType | None:
    """The nearest call of one of `functions`, or of any, in a module whose name begins so."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_wanted = not functions or frame.f_code.co_name in functions
        if is_wanted and module_of(frame).startswith(modules):
            return frame
        frame = frame.f_back
    return None
