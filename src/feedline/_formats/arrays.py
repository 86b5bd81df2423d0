"""`from_arrays`: rows of arrays that the user already holds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from feedline._core.blocks import Block, Columns
from feedline._core.cached import cached_property
from feedline._core.digest import digest, sample_rows
from feedline._core.length import Length
from feedline._core.node import Node, Source
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.spec import spec_text
from feedline._core.stage import Run
from feedline._core.structure import Index, Path, field_name, fields, leaves, like, map_leaves
from feedline._core.values import UnfitValue
from feedline._dataset import Dataset
from feedline._formats.stored_columns import stored
from feedline.errors import PlanError


def from_arrays(*arrays: Any) -> Dataset:
    """A dataset of the rows of arrays that are equally long. They are not copied.

    One argument gives its own structure: an array, a tuple or a dict. A list is one array.
    Several arguments give tuples. An array is anything of: NumPy (also strided or
    memory-mapped), a list, a CPU tensor, a numeric DataFrame, an h5py dataset, a SciPy sparse
    matrix (made dense a batch at a time), or an `fl.Ragged`.

    >>> x, y = fl.from_arrays(np.zeros((6, 3)), np.arange(6)).batch(4).peek()
    >>> x.shape, y
    ((4, 3), array([0, 1, 2, 3]))
    """
    return Dataset(
        Arrays(columns_of(arrays[0] if len(arrays) == 1 else arrays, here("from_arrays")))
    )


def columns_of(arrays: Any, step: str) -> Any:
    """The structure with a `Stored` column at each leaf, all of one length."""
    columns = _stored_tree(arrays, (), step)
    lengths = [(path, len(column)) for path, column in fields(columns)]
    first, count = lengths[0]
    for path, length in lengths:
        if length != count:
            raise PlanError(
                f"{step} got arrays of unequal length: {field_name(first)} has {count:,} rows, "
                f"and {field_name(path)} has {length:,}.\n"
                "  Rows go along the first axis. Is one array transposed, or was only one of "
                "them filtered?"
            )
    return columns


def _stored_tree(value: Any, path: Path, step: str) -> Any:
    if isinstance(value, (tuple, Mapping)) and len(value) == 0:
        raise PlanError(f"{step} needs at least one array.")
    if isinstance(value, tuple):
        return like(value, [_stored_tree(item, (*path, i), step) for i, item in enumerate(value)])
    if isinstance(value, Mapping):
        return {key: _stored_tree(item, (*path, key), step) for key, item in value.items()}
    try:
        return stored(value)
    except UnfitValue as error:
        raise PlanError(f"{step} cannot use {field_name(path)}: {error}.") from None


@dataclass(frozen=True, eq=False, repr=False)
class Arrays(Source):
    columns: Any
    """An element's structure, with a `Stored` column at each leaf."""

    name = "from_arrays"

    @cached_property
    def length(self) -> Length:
        return len(leaves(self.columns)[0])

    @cached_property
    def spec(self) -> Any:
        return map_leaves(lambda column: column.spec, self.columns)

    @cached_property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset(p for p, column in fields(self.columns) if column.is_ragged)

    def settings(self) -> dict[str, Any]:
        return {"schema": spec_text(self.spec), "content": self._content}

    @property
    def identity(self) -> Hashable:
        """That of its widest array: other rows may well share a column of labels or weights."""
        if self.file_rows is not None:
            return super().identity
        arrays = [getattr(column, "array", None) for column in leaves(self.columns)]
        widest = max(arrays, key=lambda array: inf if array is None else array.size)
        return self if widest is None else (widest.ctypes.data, widest.shape, widest.strides)

    @cached_property
    def _content(self) -> str:
        return digest(self._take(sample_rows(len(leaves(self.columns)[0]))))

    def _take(self, rows: Index) -> Any:
        return map_leaves(lambda column: column.take(rows), self.columns)

    def read(self, at: Positions, run: Run) -> Block:
        return Columns(self._take(at.index), len(at))

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        if self.ragged_fields:
            return super().read_spans(at, size, stride, run)
        data = map_leaves(lambda column: column.spans(at.index, size, stride), self.columns)
        return Columns(data, len(at))

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        if not isinstance(self.columns, dict) or not keys <= self.columns.keys():
            return None
        return replace(self, columns={k: v for k, v in self.columns.items() if k in keys})
