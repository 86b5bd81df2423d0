"""What frameworks cannot take, in the same words for all of them."""

from typing import Any

import numpy as np

from feedline._core.ragged import Ragged
from feedline._core.structure import Array
from feedline._core.values import UnfitValue

DROP_IT = "or drop it with select"


def dense_numbers(value: Any) -> Array:
    """The value as an array of numbers, or `UnfitValue` with the cure."""
    if isinstance(value, Ragged):
        raise UnfitValue("its rows vary in length; use padded_batch in place of batch")
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype == object:
        raise UnfitValue(f"it is text or objects; make numbers with fl.Encoder or a map, {DROP_IT}")
    if value.dtype.kind in "Mm":
        raise UnfitValue(f"it is {value.dtype}; make numbers of it in a map, {DROP_IT}")
    if value.dtype.names:
        raise UnfitValue("it is a structured array; pass its fields as a dict")
    return np.asarray(value)


def no_such_dtype(framework: str, dtype: np.dtype[Any]) -> UnfitValue:
    nearest = "complex64" if dtype.kind == "c" else "int32" if "int" in dtype.name else "float32"
    is_number = dtype.kind not in "Mm" and not dtype.names
    cure = f"use astype({nearest!r})" if is_number else "make numbers of it"
    return UnfitValue(f"{framework} has no {dtype}; {cure} in a map, {DROP_IT}")


def in_32_bits(array: Array) -> Array:
    """The array as JAX holds it by default. JAX itself would wrap a number that is too large."""
    kind = array.dtype.kind
    size = 8 if kind == "c" else 4
    if kind not in "iufc" or array.itemsize != 2 * size:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(f"{kind}{size}")
    lost = np.isinf(narrow) != np.isinf(array) if kind in "fc" else narrow != array
    if lost.any():
        raise UnfitValue(
            f"it holds {array[lost].flat[0]}, which does not fit JAX's {narrow.dtype}; call "
            f'jax.config.update("jax_enable_x64", True), {DROP_IT}'
        )
    return narrow
