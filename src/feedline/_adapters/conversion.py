"""Converts batches for a framework, as a plan's last step, and says what it cannot take."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Batches, Block, Columns, Lazy
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.ragged import Ragged
from feedline._core.structure import Array, Path, field_name, map_fields, map_leaves
from feedline._core.values import UnfitValue
from feedline.errors import DataError

Convert = Callable[[Any], Any]
Finish = Callable[[Node], Node]
"""Adds the converting step to a plan."""
DROP_IT = "or drop it with select"


@dataclass(frozen=True, eq=False, repr=False)
class Converted(RowByRow):
    """Converts each block. As a step of the plan, a batch that fails is not counted as received."""

    convert_block: Callable[[Block], Block]

    name = "convert"

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return self.convert_block(block)


def by_element(convert: Convert) -> Finish:
    return partial(Converted, convert_block=partial(each_element, convert))


def by_column(convert: Convert) -> Finish:
    """For a conversion of each value alone, on any thread. It gets whole columns where it can."""

    def convert_block(block: Block) -> Block:
        if isinstance(block, Batches) and isinstance(block.rows, Columns) and not block.ragged:
            return replace(block, rows=Columns(convert(block.rows.data), len(block.rows)))
        return each_element(convert, block)

    return partial(Converted, convert_block=convert_block)


def each_element(convert: Convert, block: Block) -> Block:
    return Lazy(block, range(len(block)), lambda elements, _: map(convert, elements))


def convert_fields(convert: Convert, step: str, element: Any) -> Any:
    """`convert` of each field. Where it raises `UnfitValue`, the error names the field."""
    try:
        return map_leaves(convert, element)
    except UnfitValue:
        # Tracking each field's name would cost more than converting it, so it is done only now.
        def named(path: Path, value: Any) -> Any:
            try:
                return convert(value)
            except UnfitValue as error:
                raise DataError(f"{step} cannot convert {field_name(path)}: {error}.") from None

        return map_fields(named, element)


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
