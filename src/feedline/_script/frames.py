"""All that the hooks learn from the calls in progress: the script's line, call and variables."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from feedline._checks.stand_ins import is_users_file

_DECORATORS = ("error_handler", "new_func", "wrapper")


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _is_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return is_users_file(path) or path == getattr(sys.modules["__main__"], "__file__", None)


def script_line() -> str:
    """The innermost line in the user's own files."""
    frame = next(filter(_is_users, _frames()), None)
    if frame is None:
        return os.path.basename(sys.argv[0])
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def function_called() -> str:
    """The library's function or class that this line has called."""
    codes = (frame.f_code for frame in takewhile(lambda frame: not _is_users(frame), _frames()))
    outermost = [code for code in codes if code.co_name not in _DECORATORS][-1]
    return outermost.co_qualname.removesuffix(".__init__").rpartition(".")[2]


def script_variables() -> Iterator[tuple[str, Any]]:
    """Innermost first, with the members of its dicts and of its own objects."""
    for frame in filter(_is_users, _frames()):
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
            yield name, value
            is_own = type(value).__module__ == frame.f_globals.get("__name__")
            members = getattr(value, "__dict__", None) if is_own else value
            if type(members) is dict:
                yield from ((key, item) for key, item in members.items() if isinstance(key, str))


def is_checking() -> bool:
    """Whether a check is calling, ours or the script's own `fl.check`, and so no training."""
    modules = ("feedline._checks.", "feedline._script.torch_step")
    return any(str(frame.f_globals.get("__name__")).startswith(modules) for frame in _frames())
