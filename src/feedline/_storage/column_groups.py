"""A table's columns of one dtype, stored as one matrix, so that a random row is one read.

A reader stores a tuple with a column or a matrix for each group, and keeps the groups as metadata.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline._core.spec import Spec, reshaped
from feedline._core.structure import Array, Index, map_leaves
from feedline._storage.column_store import Stored
from feedline._storage.column_writer import SideBySide

Groups = Sequence[Sequence[str]]
FEWEST_IN_A_MATRIX = 4


def fits_a_matrix(spec: Any) -> bool:
    is_single = isinstance(spec, Spec) and not spec.shape
    return is_single and spec.dtype.kind in "biufmM" and spec.dtype.itemsize <= 8


def grouped_by(kinds: Mapping[str, object], fewest: int = FEWEST_IN_A_MATRIX) -> list[list[str]]:
    """Names of one kind go together if there are so many. The others stand alone."""
    alike: dict[object, list[str]] = {}
    for name, kind in kinds.items():
        alike.setdefault(kind, []).append(name)
    groups = []
    for names in alike.values():
        groups += [names] if len(names) >= fewest else [[name] for name in names]
    return groups


def groups_of(spec: Mapping[str, Any]) -> list[list[str]]:
    return grouped_by({name: one if fits_a_matrix(one) else name for name, one in spec.items()})


def grouped_spec(spec: Mapping[str, Any], groups: Groups) -> tuple[Any, ...]:
    return tuple(reshaped(spec[g[0]], (len(g),)) if len(g) > 1 else spec[g[0]] for g in groups)


def grouped_rows(data: Mapping[str, Any], groups: Groups) -> tuple[Any, ...]:
    return tuple(
        SideBySide([data[name] for name in group]) if len(group) > 1 else data[group[0]]
        for group in groups
    )


def named_columns(stored: Sequence[Any], groups: Groups, order: Iterable[str]) -> dict[str, Any]:
    """The columns of such a store by their names."""
    columns = {}
    for names, column in zip(groups, stored, strict=True):
        for position, name in enumerate(names):
            columns[name] = column if len(names) == 1 else _OfMatrix(column, position)
    return {name: columns[name] for name in order}


@dataclass(eq=False)
class _OfMatrix(Stored):
    """One column of a stored matrix."""

    matrix: Stored
    position: int

    never_changes = True

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: Index) -> Array:
        column: Array = self.matrix.take_columns(rows, [self.position])[0]
        return column


class Gatherer:
    """Takes rows from a structure of columns, and reads each matrix once for all of its own."""

    def __init__(self, columns: Any) -> None:
        self._columns = columns
        self._matrices: dict[Stored, dict[str, int]] = {}
        for name, column in columns.items() if isinstance(columns, dict) else ():
            if isinstance(column, _OfMatrix):
                self._matrices.setdefault(column.matrix, {})[name] = column.position

    @property
    def has_matrices(self) -> bool:
        return bool(self._matrices)

    def take(self, rows: Index) -> Any:
        def taken(columns: Any) -> Any:
            return map_leaves(lambda column: column.take(rows), columns)

        if not self._matrices:
            return taken(self._columns)
        found: dict[str, Array] = {}
        for matrix, positions in self._matrices.items():
            columns = matrix.take_columns(rows, list(positions.values()))
            found.update(zip(positions, columns, strict=True))
        return {n: found[n] if n in found else taken(c) for n, c in self._columns.items()}
