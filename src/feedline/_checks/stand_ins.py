"""Steps that stand for those of other libraries, so that the checks can read them as a plan."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline._core.blocks import Block
from feedline._core.node import Node, Source
from feedline._core.positions import Length, Positions, Unknown
from feedline._core.stage import Run
from feedline._formats.user_sources import Generated


@dataclass(frozen=True, eq=False, repr=False)
class NamedSource(Source):
    """An indexed source, under the name that the user knows it by."""

    source: Any
    title: str
    holds_batches: bool = False

    name = "source"

    @property
    def label(self) -> str:
        return self.title

    @property
    def length(self) -> Length:
        count: int = self.source.length
        return count

    @property
    def spec(self) -> Any:
        return self.source.spec

    @property
    def spec_is_observed(self) -> bool:
        return bool(self.source.spec_is_observed)

    @property
    def calls_user_code(self) -> bool:  # type: ignore[override]
        return bool(self.source.calls_user_code)

    @property
    def identity(self) -> Hashable:
        found: Hashable = self.source.identity
        return found

    @property
    def batch_depth(self) -> int:
        return int(self.holds_batches)

    def read(self, at: Positions, run: Run) -> Block:
        block: Block = self.source.read(at, run)
        return block


@dataclass(frozen=True, eq=False, repr=False)
class NamedStream(Generated):
    """Another library's stream, of which only the elements and their number are known."""

    title: str = field(kw_only=True)
    size: Length | None = field(default=None, kw_only=True)
    depth: int = field(default=0, kw_only=True)

    @property
    def label(self) -> str:
        return self.title

    @property
    def length(self) -> Length:
        return Unknown(self.title) if self.size is None else self.size

    @property
    def batch_depth(self) -> int:
        return self.depth


def named_stream(
    read: Callable[[], Iterable[Any]], title: str, size: Length | None = None, depth: int = 0
) -> Node:
    return NamedStream(
        None, lambda: map(with_tuples, read()), None, False, title=title, size=size, depth=depth
    )


def with_tuples(element: Any) -> Any:
    """Keras and PyTorch take a list of arrays for several fields, where we would see one array."""
    if isinstance(element, Mapping):
        return {key: with_tuples(value) for key, value in element.items()}
    if isinstance(element, (list, tuple)) and element:
        if isinstance(element[0], (str, bytes)):
            return list(element) if all(type(v) is type(element[0]) for v in element) else element
        first = element[0]
        is_field = getattr(first, "ndim", 0) or isinstance(first, (Mapping, tuple))
        if isinstance(element, tuple) or is_field or _holds_arrays(first):
            return tuple(map(with_tuples, element))
    return element


def _holds_arrays(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and bool(getattr(value[0], "ndim", 0))


def title_of(name: str, thing: Any, code: Any = None) -> str:
    """With the line of `code` if that is the user's, or else the one that made `thing`."""
    line = getattr(thing, "_feedline_line", None)
    if code is not None and is_users_file(code.co_filename):
        line = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return f"{name} at {line}" if line else name


_LIBRARIES = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))


def is_users_file(path: str) -> bool:
    """Whether code is neither Python's, nor Feedline's, nor that of an installed package."""
    is_installed = "site-packages" in path or "dist-packages" in path
    return not (is_installed or path.startswith(("<", *(root + os.sep for root in _LIBRARIES))))
