"""The work that is done for each of many arrays: making it ours, and joining it to the others."""

from collections.abc import Callable, Sequence
from operator import attrgetter, countOf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.memory import allocate

Keeper = Callable[[Any, Callable[[Any], Any], frozenset[type]], Any]

_KNOWS_LAYOUT = np.__version__.partition(".")[0] in ("1", "2")
_TRAITS: list[Callable[[Any], Any]] = [type, attrgetter("dtype"), attrgetter("shape")]
Array = NDArray[Any]
Index = NDArray[np.int64]


def native_reads_arrays() -> bool:
    """Some kernels read an array's C structure, which is the same in NumPy 1 and 2."""
    return _KNOWS_LAYOUT and backend.native is not None


def keeper() -> Keeper:
    """Gives `keep(value, copy, immutable)`, which is `copy(value)` without the needless copies.

    A value of an `immutable` type needs none. Nor does an array to which nobody else has a
    reference, so pass the result of a call directly: a variable would be one.
    """
    return backend.native.kept if native_reads_arrays() else _kept


def _kept(value: Any, copy: Callable[[Any], Any], immutable: frozenset[type]) -> Any:
    return value if type(value) in immutable else copy(value)


def stack_numbers(rows: Sequence[Any]) -> NDArray[Any] | None:
    """NumPy numbers or arrays as one array. None unless all have one type, dtype and shape."""
    first, count = rows[0], len(rows)
    if native_reads_arrays():
        out = np.empty((count, *first.shape), first.dtype)
        if backend.native.stack_into(rows, out):
            return out
    for trait in _TRAITS if type(first) is np.ndarray else _TRAITS[:1]:
        if countOf(map(trait, rows), trait(first)) != count:
            return None
    return np.array(rows, first.dtype)


def join_listed(items: Sequence[Any], rows: Index, model: Array) -> tuple[Array, Index] | None:
    """`items[row]` for each row, joined along the first axis, and the offset of each.

    None unless each is a plain array with the dtype and the later axes of `model`.
    """
    offsets = np.zeros(len(rows) + 1, np.int64)
    if not native_reads_arrays():
        return _twin(items, rows, model, offsets)

    def make(count: int) -> Array:
        return allocate((count, *model.shape[1:]), model.dtype)

    values = backend.native.join_listed(items, rows, model, model.itemsize, make, offsets)
    return None if values is None else (values, offsets)


def _twin(
    items: Sequence[Any], rows: Index, model: Array, offsets: Index
) -> tuple[Array, Index] | None:
    if len(rows) == 0 or rows.min() < 0 or rows.max() >= len(items):
        return None
    chosen = list(map(items.__getitem__, rows.tolist()))
    if set(map(type, chosen)) != {np.ndarray}:
        return None
    try:
        np.cumsum(np.fromiter(map(len, chosen), np.int64, len(chosen)), out=offsets[1:])
        out = allocate((int(offsets[-1]), *model.shape[1:]), model.dtype)
        # It refuses any other dtype, rank or later axis.
        return np.concatenate(chosen, out=out, casting="no"), offsets
    except (TypeError, ValueError):
        return None
