"""Makes a part of each thing that `fl.check` was given, whichever library it is from.

Other libraries' datasets become steps of our own, so that the checks can read them as a plan.
"""

import ast
import inspect
import os
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from feedline._checks.context import Part, is_users_file
from feedline._core.arguments import function_name
from feedline._core.chainable import Chainable
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.positions import Endless, Length, Unknown
from feedline._core.structure import leaves
from feedline._core.values import is_array_like, is_instance, is_sparse
from feedline._formats.arrays import Arrays, columns_of
from feedline._formats.user_sources import Generated, Sequence
from feedline._ops.chunking.ranks import too_much_for_one_rank
from feedline._ops.splitting.split import Splits
from feedline.errors import PlanError


def as_parts(given: Mapping[str, Any]) -> list[Part]:
    chains, parts = None, []
    for name, data in given.items():
        _refuse_several(name, data)
        if isinstance(data, Part):
            parts.append(data)
        elif (plan := _own_plan(data)) is not None:
            sources = [step.fn for step in walk(plan) if type(step) is Generated]
            unreadable = _why_unreadable(sources) or too_much_for_one_rank(plan)
            parts.append(Part(name, plan, unreadable=unreadable))
        elif hasattr(data, "as_numpy_iterator"):
            from feedline._checks.tf_data import Chains

            chains = chains or Chains()
            parts.append(chains.part(name, data))
        else:
            parts.append(_other_part(name, data))
    return parts


def _own_plan(data: Any) -> Node | None:
    if isinstance(data, Chainable):
        return data._plan
    cursor = getattr(data, "_feedline_cursor", None)
    return None if cursor is None else cursor.written


def _other_part(name: str, data: Any) -> Part:
    if any(is_instance(data, "torch.utils.data", kind) for kind in ("DataLoader", "Dataset")):
        from feedline._checks.data_loaders import torch_part

        return torch_part(name, data)
    if is_instance(data, "keras.utils", "PyDataset"):
        return Part(name, _py_dataset(data), library="plain")
    if isinstance(data, Iterator):
        raise PlanError(
            f"{here('check')} got a {type(data).__name__} for {name}, which checking would use "
            "up.\n  Pass the function that makes it, without calling it."
        )
    if callable(data):
        code = getattr(getattr(data, "func", data), "__code__", None)
        plan = generator_plan(data, function_name(data), code)
        return Part(name, plan, library="plain", unreadable=_why_unreadable([data]))
    # Keras takes [x, y] as it takes (x, y).
    is_pair = (
        isinstance(data, list)
        and len(data) in (2, 3)
        and len({len(getattr(a, "shape", ())) for a in data}) > 1
    )
    step = here(f"the {name} data of check")
    plan = named_arrays(tuple(data) if is_pair else data, step)
    return Part(name, plan, library="plain", is_loaded_by_others=True)


def _refuse_several(name: str, data: Any) -> None:
    members = list(data.values()) if isinstance(data, dict) else data
    if isinstance(members, (Splits, tuple, list)) and isinstance(next(iter(members), 0), Chainable):
        raise PlanError(
            f"{here('check')} got several datasets for {name}.\n  Pass each part on its own, as "
            "in fl.check(train, validation), or pair inputs and labels with fl.zip."
        )


def are_inputs_and_targets(first: Any, second: Any, has_model: bool) -> bool:
    """Whether two arguments are `x, y` as `fit` takes them, rather than two parts."""
    x, y = leaves(with_tuples(first)), leaves(with_tuples(second))
    if not all(isinstance(a, list) or is_array_like(a) or is_sparse(a) for a in x + y):
        return False
    if len(x) == len(y) > 1 or not len(x) or not len(y):
        return False
    try:
        ours, theirs = (Arrays(columns_of(arrays[0], "")) for arrays in (x, y))
    except PlanError:
        return False
    if ours.spec.shape and not theirs.spec.shape:  # Labels, even if some are missing.
        return True
    is_alike = ours.spec.shape == theirs.spec.shape and ours.spec.dtype == theirs.spec.dtype
    return ours.length == theirs.length and (not is_alike or (has_model and len(x) == len(y)))


def _py_dataset(data: Any) -> Node:
    if data.num_batches is not None:
        return named_items(data, int(data.num_batches), with_tuples, depth=1)
    title = title_of(type(data).__name__, data, getattr(data.__getitem__, "__code__", None))
    return named_stream(lambda: map(data.__getitem__, count()), title, Endless(title), depth=1)


def generator_plan(read: Callable[[], Any], name: str, code: Any, depth: int = 0) -> Node:
    """`code` is that of the generator's function, if it is known."""
    title = title_of(f"the generator {name}", None, code)
    length = Endless(f"the `while True` in {title}") if _loops_for_ever(code) else None
    return named_stream(read, title, length, depth)


def _loops_for_ever(code: Any) -> bool:
    """Whether a function yields within a `while True` that has no way out."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(function, ast.FunctionDef) or not code.co_flags & inspect.CO_GENERATOR:
        return False
    loop = function.body[-1]
    if not (isinstance(loop, ast.While) and getattr(loop.test, "value", None) in (True, 1)):
        return False
    return not any(isinstance(node, (ast.Break, ast.Return)) for node in ast.walk(function))


def _why_unreadable(functions: list[Any]) -> str | None:
    """A generator function that draws on an iterator from outside would lose what we read."""
    for function in filter(inspect.isfunction, functions):
        with suppress(ValueError):
            outside = inspect.getclosurevars(function)
            for name, value in {**outside.nonlocals, **outside.globals}.items():
                if isinstance(value, Iterator) and not hasattr(value, "seek"):
                    return f"{function_name(function)} would use up the iterator {name!r}"
    return None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Named(Node):
    """Another library's step, under the name that the user knows it by."""

    title: str
    depth: int = 0

    @property
    def label(self) -> str:
        return self.title

    @property
    def batch_depth(self) -> int:
        return self.depth


@dataclass(frozen=True, eq=False, repr=False)
class _NamedArrays(_Named, Arrays):
    """Plain arrays or tensors."""


def named_arrays(arrays: Any, title: str) -> Node:
    return _NamedArrays(columns_of(arrays, title), title=title)


@dataclass
class _Converted:
    """The items of another library's dataset, in our structure."""

    dataset: Any
    convert: Callable[[Any], Any]

    def __getitem__(self, index: int) -> Any:
        return self.convert(self.dataset[index])


@dataclass(frozen=True, eq=False, repr=False)
class _NamedItems(_Named, Sequence):
    """A dataset that is read by index."""

    @property
    def identity(self) -> Hashable:
        return id(self.items.dataset)


def named_items(dataset: Any, count: int, convert: Callable[[Any], Any], depth: int = 0) -> Node:
    code = getattr(dataset.__getitem__, "__code__", None)
    title = title_of(type(dataset).__name__, dataset, code)
    return _NamedItems(None, _Converted(dataset, convert), count, title=title, depth=depth)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NamedStream(_Named, Generated):
    """A stream of which only the elements and their number are known."""

    size: Length | None = None

    @property
    def length(self) -> Length:
        return Unknown(self.title) if self.size is None else self.size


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
