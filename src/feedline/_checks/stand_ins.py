"""Steps that stand for those of other libraries, so that the checks can read them as a plan."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline._core.node import Node
from feedline._core.positions import Length, Unknown
from feedline._formats.arrays import Arrays, columns_of
from feedline._formats.user_sources import Generated, Sequence


@dataclass(frozen=True, eq=False, repr=False)
class NamedArrays(Arrays):
    """Arrays, under the name that the user knows them by."""

    title: str

    @property
    def label(self) -> str:
        return self.title


def named_arrays(arrays: Any, title: str) -> Node:
    return NamedArrays(columns_of(arrays, title), title)


@dataclass
class _Converted:
    """The items of another library's dataset, in our structure."""

    dataset: Any
    convert: Callable[[Any], Any]

    def __getitem__(self, index: int) -> Any:
        return self.convert(self.dataset[index])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _NamedItems(Sequence):
    """Another library's dataset that is read by index."""

    title: str
    depth: int

    @property
    def label(self) -> str:
        return self.title

    @property
    def identity(self) -> Hashable:
        return id(self.items.dataset)

    @property
    def batch_depth(self) -> int:
        return self.depth


def named_items(dataset: Any, count: int, convert: Callable[[Any], Any], depth: int = 0) -> Node:
    code = getattr(dataset.__getitem__, "__code__", None)
    title = title_of(type(dataset).__name__, dataset, code)
    return _NamedItems(None, _Converted(dataset, convert), count, title=title, depth=depth)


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
    if not (isinstance(element, (list, tuple)) and element):
        return element
    if all(isinstance(item, (str, bytes)) for item in element):
        return list(element)
    return tuple(map(with_tuples, element)) if _holds_fields(element) else element


def _holds_fields(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_fields, value[:1] + value[-1:]))
    return isinstance(value, (Mapping, tuple)) or bool(getattr(value, "ndim", 0))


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
