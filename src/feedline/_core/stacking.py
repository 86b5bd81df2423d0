"""Stacks single rows into a batch."""

from collections.abc import Sequence
from operator import countOf
from typing import Any

import numpy as np

from feedline._core.ragged import Column, Ragged, ragged_from_rows
from feedline._core.spec import describe, spec_of
from feedline._core.structure import (
    Path,
    StructureMismatch,
    field_name,
    leaves,
    map_leaves,
    merge_leaves,
)
from feedline._core.values import NUMBERS
from feedline._kernels.copying import stack_numbers
from feedline.errors import DataError


def stack(rows: list[Any], ragged: frozenset[Path], step: str) -> Any:
    """The rows as one batch. The `ragged` fields may vary in length; `step` is for messages."""
    if not ragged and (batch := stack_alike(rows)) is not None:
        return batch
    try:
        return merge_leaves(lambda path, values: _stack(values, path, path in ragged, step), rows)
    except StructureMismatch as mismatch:
        raise DataError(
            f"{step} got rows with different fields: row 0 of the batch is {describe(rows[0])}, "
            f"and row {mismatch.position} is {describe(rows[mismatch.position])}.\n"
            "  Give every row the same fields."
        ) from None


def as_columns(batch: Any) -> tuple[Any, int] | None:
    """A batch with one entry for each row in every field, and the number of rows.

    A single value beside the rows, such as a flag, is repeated. None if the fields share no
    first axis.
    """
    sizes = {spec.shape[0] for spec in leaves(spec_of(batch)) if spec.shape}
    if len(sizes) != 1:
        return None
    (count,) = sizes

    def column(leaf: Any) -> Any:
        return leaf if spec_of(leaf).shape else stack([leaf], frozenset(), "").repeat(count)

    return map_leaves(column, batch), count


def stack_alike(rows: Sequence[Any]) -> Any:
    """The batch, if all rows have the same plain types, fields, dtypes and shapes; else None.

    No Python code runs for a row. `transpose` gives the same rows back.
    """
    first, count = rows[0], len(rows)
    kind = type(first)
    if kind in NUMBERS or (kind is np.ndarray and first.ndim and not first.dtype.hasobject):
        return stack_numbers(rows)
    if countOf(map(type, rows), kind) != count:
        return None
    if kind is str or kind is bytes:
        return np.fromiter(rows, object, count)
    if kind is tuple and countOf(map(len, rows), len(first)) == count:
        return _stack_fields(rows)
    if kind is dict and countOf(map(tuple, rows), tuple(first)) == count:
        columns = _stack_fields(list(map(dict.values, rows)))
        return columns and dict(zip(first, columns, strict=True))
    return None


def _stack_fields(rows: Sequence[Any]) -> tuple[Any, ...] | None:
    columns = []
    for values in zip(*rows, strict=True):
        if (column := stack_alike(values)) is None:
            return None
        columns.append(column)
    return tuple(columns) or None


def _stack(values: list[Any], path: Path, is_ragged: bool, step: str) -> Column:
    is_ragged = is_ragged or isinstance(values[0], Ragged)
    forms = [_form(value, is_ragged) for value in values]
    if forms.count(forms[0]) != len(forms):
        odd = next(i for i, form in enumerate(forms) if form != forms[0])
        raise DataError(_mismatch(values[0], values[odd], odd, path, step))
    if forms[0] is None:
        return np.fromiter(values, object, len(values))
    if is_ragged and values[0].shape:
        return ragged_from_rows(values)
    return np.array(values, dtype=values[0].dtype)


def _form(value: Any, is_ragged: bool) -> tuple[Any, ...] | None:
    """What must agree between rows; None for text and other objects."""
    if not isinstance(value, (np.ndarray, np.generic, Ragged)):
        return None
    shape = value.shape
    return (value.dtype, len(shape), shape[1:] if is_ragged else shape)


def _mismatch(first: Any, other: Any, position: int, path: Path, step: str) -> str:
    shapes = [getattr(value, "shape", ()) for value in (first, other)]
    types = [str(getattr(value, "dtype", type(value).__name__)) for value in (first, other)]
    if shapes[0] != shapes[1]:
        what, (one, two) = "shape", map(str, shapes)
        fix = (
            "Bring them to one shape in a map, or declare the length as variable with "
            "spec=fl.Spec((None,), dtype), to get an fl.Ragged."
        )
        if shapes[0][2:] == shapes[1][2:] == (3,):
            fix = "Bring images to one size: decode_image(field, size=...), or a crop in augment."
    else:
        what, (one, two) = "dtype", types
        fix = "Return one dtype for every row, or declare it with spec=, which converts."
    return (
        f"{step} got rows that differ in {what}: {field_name(path)} is {one} in row 0 of the "
        f"batch, and {two} in row {position}.\n  {fix}"
    )
