"""Turns rows that vary in shape into columns, and measures them."""

from typing import Any

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Columns, Items, Listed
from feedline._core.ragged import Column, Ragged, ragged_from_rows
from feedline._core.spec import describe, spec_of
from feedline._core.stage import Chunk, Stage, State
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
        one, other = ((describe(rows[i]), locate(i)) for i in (0, mismatch.position))
        raise different_fields(step, one, other) from None


def _stacked(path: Path, values: list[Any], step: str, locate: Locate) -> Rows:
    forms = _forms(values)
    if forms.count(forms[0]) != len(forms):
        forms = _forms(values := _with_fitting_empties(values))
    if forms.count(forms[0]) != len(forms):
        odd = next(i for i, form in enumerate(forms) if form != forms[0])
        one, other = ((spec_of(values[i]), locate(i)) for i in (0, odd))
        raise unlike_rows(step, path, one, other)
    if forms[0] is None:
        return np.fromiter(values, object, len(values))
    dtype, rank = forms[0]
    if rank == 0:
        return np.array(values, dtype)
    if rank == 1 or len({value.shape[1:] for value in values}) == 1:
        return ragged_from_rows(values)
    return values


def _forms(values: list[Any]) -> list[tuple[np.dtype[Any], int] | None]:
    kinds = (np.ndarray, np.generic, Ragged)
    return [(v.dtype, len(v.shape)) if isinstance(v, kinds) else None for v in values]


def _with_fitting_empties(values: list[Any]) -> list[Any]:
    """Empty lists cannot show the later axes of the other rows.

    Nor their dtype: they are int64 where a `map` with `batch_size=` got no other rows with them.
    """
    other = next((v for v in values if getattr(v, "shape", ()) not in ((), (0,))), None)
    if other is None or None in other.shape[1:]:
        return values

    def fitting(empty: Any) -> Any:
        dtype = other.dtype if empty.dtype == np.int64 else empty.dtype
        return np.empty((0, *other.shape[1:]), dtype)

    return [fitting(value) if getattr(value, "shape", ()) == (0,) else value for value in values]


def different_fields(step: str, one: tuple[str, str], other: tuple[str, str]) -> DataError:
    """The error for two rows, each given as its description and its source."""
    return DataError(
        f"{step} got rows with different fields: {one[1]} is {one[0]}, and "
        f"{other[1]} is {other[0]}.\n  Give every row the same fields."
    )


def unlike_rows(step: str, path: Path, one: tuple[Any, str], other: tuple[Any, str]) -> DataError:
    """The error for two rows, each given as its field's spec and its source."""
    is_empty = any(0 in spec.shape and spec.dtype == np.float64 for spec, _ in (one, other))
    return DataError(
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


class RowReader:
    """Reads the input of a stage that holds rows back, and so reads past what it gives.

    An error in a row's function waits until the rows before it have been used.
    """

    def __init__(self, upstream: Stage) -> None:
        self.upstream = upstream
        self.error: Exception | None = None

    def read(self, count: int) -> tuple[State, Chunk] | None:
        """The input's state, and the finished rows that follow it."""
        if self.error is not None:
            raise self.error
        mark = self.upstream.state()
        if (chunk := self.upstream.read(count)) is None:
            return None
        if (ready := ready_columns(chunk.block)) is not None:
            return mark, chunk.holding(ready)
        items: list[Any] = []
        try:
            for item in chunk.block:
                items.append(item)
        except Exception as error:
            return mark, self.up_to(error, chunk.holding(Items(items)), len(items))
        return mark, chunk.holding(Items(items))

    def up_to(self, error: Exception, chunk: Chunk, row: int) -> Chunk:
        """The rows before the one that failed. The next read raises its error."""
        self.error = error
        if row == 0:
            raise error
        return chunk.slice(0, row)
