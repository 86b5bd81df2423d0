"""Turns a block of rows that vary in shape into columns, and measures them."""

from typing import Any

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Columns, Listed
from feedline._core.ragged import Column, Ragged, ragged_from_rows
from feedline._core.spec import describe, spec_of
from feedline._core.structure import Index, Path, StructureMismatch, field_name, merge_leaves
from feedline.errors import DataError

Rows = Column | list[Any]
"""One field of many rows. They stay a list where they differ on a later axis than the first."""


def ready_columns(block: Block) -> Columns | None:
    """The block by column, if that calls no user's function and takes no work for each row."""
    if isinstance(block, Listed):
        return block.as_columns()
    return block if isinstance(block, Columns) else None


def columns_of(block: Block, step: str, locate: Locate) -> Any:
    """An element's structure, with `Rows` at each leaf."""
    ready = ready_columns(block)
    return stacked_rows(list(block), step, locate) if ready is None else ready.data


def stacked_rows(rows: list[Any], step: str, locate: Locate) -> Any:
    try:
        return merge_leaves(lambda path, values: _stacked(path, values, step, locate), rows)
    except StructureMismatch as mismatch:
        odd = mismatch.position
        raise DataError(
            f"{step} got rows with different fields: {locate(0)} is {describe(rows[0])}, and "
            f"{locate(odd)} is {describe(rows[odd])}.\n  Give every row the same fields."
        ) from None


def _stacked(path: Path, values: list[Any], step: str, locate: Locate) -> Rows:
    forms = [
        (value.dtype, len(value.shape))
        if isinstance(value, (np.ndarray, np.generic, Ragged))
        else None
        for value in values
    ]
    if forms.count(forms[0]) != len(forms):
        odd = next(i for i, form in enumerate(forms) if form != forms[0])
        raise DataError(
            unlike_rows(
                step, path, (spec_of(values[0]), locate(0)), (spec_of(values[odd]), locate(odd))
            )
        )
    if forms[0] is None:
        return np.fromiter(values, object, len(values))
    dtype, rank = forms[0]
    if rank == 0:
        return np.array(values, dtype)
    if rank == 1 or len({value.shape[1:] for value in values}) == 1:
        return ragged_from_rows(values)
    return values


def unlike_rows(step: str, path: Path, one: tuple[Any, str], other: tuple[Any, str]) -> str:
    """The message for two rows, each given as its field's spec and its source."""
    is_empty = any(0 in spec.shape and spec.dtype == np.float64 for spec, _ in (one, other))
    return (
        f"{step} got rows that do not go together: {field_name(path)} is {one[0]} in "
        f"{one[1]}, and {other[0]} in {other[1]}.\n"
        f"  {'An empty list counts as float64. ' if is_empty else ''}"
        "Give every row one dtype and the same axes, or declare them with spec=, which converts."
    )


def form_of(rows: Rows) -> tuple[np.dtype[Any], int]:
    """The dtype of one row, and its number of axes."""
    if isinstance(rows, list):
        return rows[0].dtype, len(rows[0].shape)
    return rows.dtype, len(rows.shape) - 1


def extents(rows: Rows) -> Index:
    """Each row's size on each axis. Where that varies within a row, it is the largest."""
    if isinstance(rows, list):
        return np.array([_extent(row) for row in rows], np.int64)
    sizes = np.zeros((len(rows), len(rows.shape) - 1), np.int64)
    if not isinstance(rows, Ragged):
        sizes[:] = rows.shape[1:]
        return sizes
    sizes[:, 0] = rows.lengths
    if not isinstance(rows.values, Ragged):
        sizes[:, 1:] = rows.values.shape[1:]
        return sizes
    sizes[:, 1:] = [size or 0 for size in rows.values.shape[1:]]
    if len(filled := np.flatnonzero(sizes[:, 0])):
        sizes[filled, 1:] = np.maximum.reduceat(extents(rows.values), rows.offsets[filled])
    return sizes


def _extent(row: Column) -> tuple[int, ...]:
    if not isinstance(row, Ragged):
        return row.shape
    fixed = [size or 0 for size in row.shape[1:]]
    return (len(row), *(extents(row).max(axis=0).tolist() if len(row) else fixed))
