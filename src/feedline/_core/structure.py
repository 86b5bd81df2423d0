"""Nested tuples and dicts, and the fields that are their leaves."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Index = NDArray[np.int64]
Path = tuple[Any, ...]


class WholeDict(dict[str, Any]):
    """A dict that is one value, as JSON's may be. Its keys are no fields."""


class WholeList(list[Any]):
    """A list that is one value, and does not become an array."""


def like(template: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """`items` as a tuple, named if `template` is."""
    make = getattr(template, "_make", tuple)
    return make(items)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return like(tree, [map_leaves(fn, item) for item in tree])
    if isinstance(tree, dict) and type(tree) is not WholeDict:
        return {key: map_leaves(fn, item) for key, item in tree.items()}
    return fn(tree)


class StructureMismatch(Exception):
    """Tree number `position` is not built like the first."""

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self.position = position


def merge_leaves(fn: Callable[[Path, list[Any]], Any], trees: list[Any], path: Path = ()) -> Any:
    """One tree that holds `fn(path, that leaf of every tree)`."""
    first = trees[0]
    if isinstance(first, tuple):
        for position, tree in enumerate(trees):
            if not isinstance(tree, tuple) or len(tree) != len(first):
                raise StructureMismatch(position)
        columns = enumerate(zip(*trees, strict=True))
        return like(first, [merge_leaves(fn, list(items), (*path, i)) for i, items in columns])
    if isinstance(first, dict) and type(first) is not WholeDict:
        for position, tree in enumerate(trees):
            if not isinstance(tree, dict) or tree.keys() != first.keys():
                raise StructureMismatch(position)
        return {key: merge_leaves(fn, [t[key] for t in trees], (*path, key)) for key in first}
    for position, tree in enumerate(trees):
        if isinstance(tree, (tuple, dict)) and type(tree) is not WholeDict:
            raise StructureMismatch(position)
    return fn(path, trees)


def map_fields(fn: Callable[[Path, Any], Any], tree: Any) -> Any:
    return merge_leaves(lambda path, leaf: fn(path, leaf[0]), [tree])


def fields(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, (tuple, dict)) and type(tree) is not WholeDict:
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from fields(item, (*path, key))
    else:
        yield path, tree


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (tuple, dict)) and type(tree) is not WholeDict:
        items = tree.values() if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [tree]


def transpose(tree: Any) -> Iterator[Any]:
    """From a tree of equally long iterables, one tree for each step. The loop runs in C."""
    if isinstance(tree, tuple):
        rows = zip(*map(transpose, tree), strict=True)
        return map(tree._make, rows) if hasattr(tree, "_make") else rows
    if isinstance(tree, dict):
        rows = zip(*map(transpose, tree.values()), strict=True)
        return map(dict, map(zip, repeat(tuple(tree)), rows))
    values: Iterator[Any] = iter(tree)
    return values


def field_name(path: Path) -> str:
    """A field as messages name it."""
    if not path:
        return "the array"
    return f"field {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])


def render(tree: Any, leaf_text: Callable[[Any], str] = str) -> str:
    if isinstance(tree, tuple):
        inner = ", ".join(render(item, leaf_text) for item in tree)
        return f"({inner},)" if len(tree) == 1 else f"({inner})"
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{k}: {render(v, leaf_text)}" for k, v in tree.items()) + "}"
    return leaf_text(tree)
