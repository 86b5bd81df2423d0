"""Stacks single rows into a batch."""

from typing import Any

import numpy as np

from feedline._core.ragged import Column, Ragged, ragged_from_rows
from feedline._core.spec import describe
from feedline._core.structure import Path, StructureMismatch, field_name, merge_leaves
from feedline.errors import DataError


def stack(rows: list[Any], ragged: frozenset[Path], step: str) -> Any:
    """The rows as one batch. The `ragged` fields may vary in length; `step` is for messages."""
    try:
        return merge_leaves(lambda path, values: _stack(values, path, path in ragged, step), rows)
    except StructureMismatch as mismatch:
        raise DataError(
            f"{step} got rows with different fields: row 0 of the batch is {describe(rows[0])}, "
            f"and row {mismatch.position} is {describe(rows[mismatch.position])}.\n"
            "  Give every row the same fields."
        ) from None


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
    else:
        what, (one, two) = "dtype", types
        fix = "Return one dtype for every row, or declare it with spec=, which converts."
    return (
        f"{step} got rows that differ in {what}: {field_name(path)} is {one} in row 0 of the "
        f"batch, and {two} in row {position}.\n  {fix}"
    )
