"""Recognises a step that a loop adds to the same dataset again and again."""

import sys
from functools import partial
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from feedline._core.node import Node

_MOST_SPANS = 4096
_spans: dict[tuple[int, int], tuple[CodeType, int]] = {}
"""By a code object's id, which is far quicker than its hash. Holding it keeps the id its own."""


def call_site() -> int:
    """A hash of the calls in progress. It comes again only if a loop makes the same calls."""
    spans = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        known = _spans.get((id(frame.f_code), frame.f_lasti))
        spans.append(known[1] if known else _span(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(spans))


def _span(code: CodeType, offset: int) -> int:
    """By lines and columns: the offset of one call changes as the interpreter specialises it."""
    span = hash((code.co_filename, next(islice(code.co_positions(), max(offset, 0) // 2, None))))
    if len(_spans) >= _MOST_SPANS:
        _spans.clear()
    _spans[id(code), offset] = code, span
    return span


def functions_of(node: Node) -> list[Any]:
    """Equal for two steps if their functions have the same code, and see the same variables."""
    return [_identity(value, 2) for value in list(vars(node).values()) if callable(value)]


def _identity(value: Any, depth: int) -> Any:
    if type(value) in (bool, int, float, str):
        return value
    if not depth or not isinstance(value, (FunctionType, MethodType, partial)):
        return id(value)
    if isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    else:
        parts = [value.__code__, *(value.__defaults__ or ()), *_cells(value)]
        parts += map(value.__globals__.get, value.__code__.co_names)
    return [_identity(part, depth - 1) for part in parts]


def _cells(function: FunctionType) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable has no value yet.
        return []
