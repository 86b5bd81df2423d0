"""Padding values: one for each field, which its dtype must be able to hold."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline._core.node import Node
from feedline._core.ragged import Ragged
from feedline._core.spec import kind_of
from feedline._core.structure import Array, Path, field_name, fields
from feedline._ops.sequences.columns import Rows, form_of
from feedline.errors import PlanError


def by_field(given: Any, tree: Any, name: str, step: str, *, spreads: bool) -> dict[Path, Any]:
    """What an argument that is built like `tree` says of each field. None says nothing.

    If it `spreads`, one value stands for all the fields below its place.
    """

    def walk(given: Any, tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if given is None:
            return
        if not isinstance(tree, (tuple, dict)):
            yield path, given
            return
        keys = list(tree) if isinstance(tree, dict) else list(range(len(tree)))
        if isinstance(given, dict) and set(given) <= set(keys):
            parts = given
        elif isinstance(given, tuple) and isinstance(tree, tuple) and len(given) == len(tree):
            parts = dict(enumerate(given))
        elif spreads and not isinstance(given, (tuple, dict, list)):
            parts = dict.fromkeys(keys, given)
        else:
            wanted = "a dict with some of the keys" if isinstance(tree, dict) else "a tuple for"
            raise PlanError(
                f"{step} got {name}={given!r} for {field_name(path) if path else 'its input'}, "
                f"where it needs {wanted} {keys}.\n  Build {name} like ds.element_spec."
            )
        for key, part in parts.items():
            yield from walk(part, tree[key], (*path, key))

    return dict(walk(given, tree, ()))


class Fills:
    """A step's `padding_values`."""

    def __init__(self, source: Node, values: Any, step: str) -> None:
        self.source, self.values, self.step = source, values, step

    def given_for(self, tree: Any) -> dict[Path, Any]:
        return by_field(self.values, tree, "padding_values", self.step, spreads=True)

    def check(self, paths: Iterable[Path]) -> None:
        """Holds the values of these fields against the input's spec."""
        given, specs = self.given_for(self.source.spec), dict(fields(self.source.spec))
        for path in paths:
            self.of(path, given.get(path), np.empty(0, specs[path].dtype))

    def of(self, path: Path, value: Any, rows: Rows) -> Array:
        """`value` as one item of `rows`. None stands for zero, or for empty text."""
        dtype = form_of(rows)[0]
        if dtype.kind != "O":
            return _number_fill(value, dtype, path, self.step)
        found = next((item for item in _items(rows) if item is not None), None)
        holds = type(found)
        if found is None:
            holds = getattr(dict(fields(self.source.spec)).get(path), "holds", None) or object
        kind = bytes if issubclass(holds, bytes) else str
        if value is not None and issubclass(holds, kind) and not isinstance(value, kind):
            raise _misfit(value, kind.__name__, path, self.step)
        fill = np.empty((), object)
        fill[()] = kind() if value is None else value
        return fill


def _number_fill(value: Any, dtype: np.dtype[Any], path: Path, step: str) -> Array:
    """Only floats are rounded."""
    if value is None:
        return np.zeros((), dtype)
    try:
        given = np.asarray(value)
        if given.ndim == 0 and given.dtype.kind in _KINDS_THAT_FIT.get(dtype.kind, dtype.kind):
            with np.errstate(all="ignore"):
                fill = given.astype(dtype)
            if _is_kept(given, fill):
                return fill
    except (TypeError, ValueError, OverflowError):
        pass
    raise _misfit(value, str(dtype), path, step)


# "V" is also the kind of the small floats that other libraries add to NumPy, such as bfloat16.
_KINDS_THAT_FIT = {**dict.fromkeys("biuf", "biuf"), "c": "biufc", "V": "biufV"}


def _is_kept(given: Array, fill: Array) -> bool:
    if kind_of(fill.dtype) in "biu":
        return bool(fill.item() == given.item())
    if fill.dtype.kind in "mM":
        return bool(fill == given or np.isnat(given))
    if fill.dtype.names:
        return fill.dtype == given.dtype
    return bool(np.isfinite(fill) == np.isfinite(given))


def _items(rows: Rows) -> Iterator[Any]:
    if isinstance(rows, list):
        return (item for row in rows for item in _items(row))
    return _items(rows.values) if isinstance(rows, Ragged) else iter(rows.flat)


def _misfit(value: Any, dtype: str, path: Path, step: str) -> PlanError:
    fix = "Choose another value, or convert the rows to a dtype that holds this one."
    if path:
        fix = "Give each field a value of its own: build padding_values like ds.element_spec."
    return PlanError(
        f"{step} cannot pad {field_name(path)} with {value!r}, which is not a value of "
        f"{dtype}.\n  {fix}"
    )
