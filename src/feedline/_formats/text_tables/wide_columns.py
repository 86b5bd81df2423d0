"""Stores many columns of one dtype as a matrix, since a random row is then one read, not many."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline._core.structure import Array, Index
from feedline._formats.file_columns import FileColumns
from feedline._kernels.memory import allocate
from feedline._storage.stored import Stored

FEWEST_IN_A_MATRIX = 8
# Rows that are gathered and transposed at once, while they are in the processor's cache.
_BYTES_AT_ONCE = 512 << 10


@dataclass(eq=False)
class _OfMatrix(Stored):
    matrix: Stored
    position: int

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: Index) -> Array:
        column: Array = _by_column(self.matrix, rows, [self.position])[0]
        return column


@dataclass(frozen=True, eq=False, repr=False)
class WideColumns(FileColumns):
    def _take(self, rows: Index) -> Any:
        wanted: dict[Stored, dict[str, int]] = {}
        for name, column in self.columns.items():
            if isinstance(column, _OfMatrix):
                wanted.setdefault(column.matrix, {})[name] = column.position
        taken: dict[str, Array] = {}
        for matrix, positions in wanted.items():
            taken.update(
                zip(positions, _by_column(matrix, rows, [*positions.values()]), strict=True)
            )
        return {n: taken[n] if n in taken else c.take(rows) for n, c in self.columns.items()}


def _by_column(matrix: Stored, rows: Index, positions: list[int]) -> Array:
    dtype, width = matrix.spec.dtype, matrix.spec.shape[0] or 1
    result = allocate((len(positions), len(rows)), dtype)
    chosen = slice(None) if positions == list(range(width)) else positions
    step = max(16, _BYTES_AT_ONCE // (width * dtype.itemsize))
    for start in range(0, len(rows), step):
        block: Any = matrix.take(rows[start : start + step])
        result[:, start : start + step] = block.T[chosen]
    return result


def named_columns(
    stored: Sequence[Stored], groups: Sequence[Sequence[str]], order: Sequence[str]
) -> Mapping[str, Stored]:
    """The columns of a store that has a column or a matrix for each group."""
    columns: dict[str, Stored] = {}
    for names, column in zip(groups, stored, strict=True):
        for position, name in enumerate(names):
            columns[name] = column if len(names) == 1 else _OfMatrix(column, position)
    return {name: columns[name] for name in order}
