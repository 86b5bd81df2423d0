"""Fields named by users: keys of a dict, positions in a tuple, or columns of an array."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from feedline._core.spec import Spec
from feedline._core.structure import Path, render
from feedline.errors import PlanError

Field = str | int


def is_field(value: Any) -> bool:
    return isinstance(value, (str, int, np.integer)) and not isinstance(value, bool)


def resolve(field: Any, holder: Any, step: str) -> Any:
    """`field` as a key of `holder`, which is an element, a block's data or a spec."""
    if isinstance(holder, dict):
        if is_field(field) and field in holder:
            return field
        names = [str(key) for key in holder]
        close = get_close_matches(str(field), names, n=1)
        listed = ", ".join(map(repr, list(holder)[:20])) + (", ..." if len(names) > 20 else "")
        hint = f"\n  Did you mean {close[0]!r}?" if close else ""
        raise PlanError(f"{step} finds no field {field!r}. The fields are {listed}.{hint}")
    if isinstance(holder, tuple):
        names = list(getattr(holder, "_fields", ()))
        if isinstance(field, str) and field in names:
            return names.index(field)
        return _position(field, len(holder), "field", step)
    raise PlanError(
        f"{step} finds no field {field!r}: the elements are single arrays.\n"
        "  To take columns of an array, use map."
    )


def resolve_column(field: Any, spec: Spec, step: str) -> int:
    """`field` as a column of rows that are single arrays."""
    if not spec.shape or spec.shape[0] is None:
        raise PlanError(f"{step} finds no column {field!r} in rows that are {render(spec)}.")
    return _position(field, spec.shape[0], "column", step)


def _position(field: Any, count: int, kind: str, step: str) -> int:
    if is_field(field) and not isinstance(field, str) and -count <= field < count:
        return int(field) % count
    raise PlanError(
        f"{step} finds no {kind} {field!r}. The {kind}s are numbered from 0 to {count - 1}."
    )


def choose(holder: Any, fields: Sequence[Any], step: str) -> Any:
    """A dict or a tuple, as `holder` is, with just these fields."""
    keys = [resolve(field, holder, step) for field in fields]
    if isinstance(holder, dict):
        return {key: holder[key] for key in keys}
    return tuple(holder[key] for key in keys)


def chosen_paths(paths: frozenset[Path], spec: Any, fields: Sequence[Any]) -> frozenset[Path]:
    """Where these paths of `spec` are after `choose`."""
    keys = [resolve(field, spec, "select") for field in fields]
    return frozenset(
        (key if isinstance(spec, dict) else position, *path[1:])
        for position, key in enumerate(keys)
        for path in paths
        if path[0] == key
    )
