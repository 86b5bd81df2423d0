"""`join`: adds the fields of a lookup table, by key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import repeat
from os import PathLike
from typing import Any

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable, D
from feedline._core.node import Node, source_of
from feedline._core.origin import here
from feedline._core.passes import optimised
from feedline._core.positions import Positions
from feedline._core.ragged import Ragged, take_rows
from feedline._core.spec import Spec, spec_of, without_leading_axis
from feedline._core.structure import Array, Index, Path, fields, map_leaves, render
from feedline._core.values import UnfitValue, is_missing, numpy_time
from feedline._kernels.hashing import mix
from feedline._ops.encoding.encode import ColumnWise, changing_rules
from feedline._ops.encoding.fitting import row_labels
from feedline._ops.encoding.rules import as_column
from feedline._ops.field_choice import resolve
from feedline._ops.requirements import require_end, require_rows
from feedline._runtime.looking import whole_epoch
from feedline.errors import DataError, PlanError

_ABSENT = -1
_KEY_KINDS = {"b": "numbers", "i": "numbers", "u": "numbers", "f": "numbers", "M": "dates"}


def join(self: D, table: Chainable, *, on: str | Sequence[str]) -> D:
    """Adds to each row the fields of the row of `table` that has the same key.

    `on` names the key's field, or its fields, in both. `table` is a dataset, such as
    `fl.from_table(frame)`, which is read into memory now. The rows keep their number and order, so
    an indexed dataset stays indexed. A key that `table` lacks, or has twice, is a `DataError`.

    >>> shops = fl.from_arrays({"shop": [7, 9], "town": ["Ely", "Rye"]})
    >>> fl.from_arrays({"shop": [9, 9, 7]}).join(shops, on="shop").to_numpy()["town"]
    array(['Rye', 'Rye', 'Ely'], dtype=object)
    """
    step = here("join")
    keys = tuple(on) if isinstance(on, (list, tuple)) else (on,)
    if not keys or not all(isinstance(key, str) for key in keys):
        raise PlanError(f"{step} needs on= to be a field's name or a list of names, not {on!r}.")
    if not isinstance(table, Chainable):
        reader = "from_arrays" if isinstance(table, Mapping) else "from_table"
        reader = "read_csv" if isinstance(table, (str, PathLike)) else reader
        raise PlanError(
            f"{step} needs the table to be a dataset, but got {type(table).__name__}.\n"
            f"  Write join(fl.{reader}(table), on={on!r})."
        )
    require_rows(self._plan, step)
    for key in keys:
        if changing_rules(self._plan, key) != changing_rules(table._plan, key):
            raise PlanError(
                f"{step} would match the wrong rows, for encode has changed the values of {key!r} "
                f"on one side.\n  Join before encode, or fit the encoder with ids=[{key!r}]."
            )
    columns = _read_table(table._plan, keys, step)
    node = Join(self._plan, keys, columns, _RowFinder([columns[key] for key in keys]))
    if not node.spec_is_observed:
        node.spec  # noqa: B018 (a key that does not fit is refused at this line)
    _refuse_unusable_keys(node, table._plan, step)
    return self._then(node)


def _read_table(plan: Node, keys: tuple[str, ...], step: str) -> dict[str, Any]:
    require_end(plan, f"{step}, in the table,", "Pass the table from before that step.")
    columns = whole_epoch(optimised(plan), 0)
    _key_specs(without_leading_axis(spec_of(columns)), keys, f"{step}, in the table,")
    if not len(columns[keys[0]]):
        raise PlanError(f"{step} got a table without rows.\n  See table.explain().")
    unused = row_labels(plan).difference(keys)
    columns |= {key: _with_numpy_dates(columns[key]) for key in keys}
    return {name: column for name, column in columns.items() if name not in unused}


def _with_numpy_dates(keys: Array) -> Array:
    """Python's and pandas's own dates would equal neither each other nor NumPy's."""
    are_dates = keys.dtype.hasobject and len(keys) and all(isinstance(key, date) for key in keys)
    return np.array(list(map(numpy_time, keys))) if are_dates else keys


def _key_specs(spec: Any, keys: tuple[str, ...], step: str) -> list[Spec]:
    if not isinstance(spec, dict):
        raise PlanError(f"{step} needs rows with named fields, but they are {render(spec)}.")
    try:
        specs = [spec[resolve(key, spec, step)] for key in keys]
    except PlanError as error:
        key = next(key for key in keys if key not in spec)
        raise PlanError(
            f"{error}\n  A key needs the same name in both. To rename one: "
            f"map(lambda row: {{{key!r}: row.pop('old'), **row}})."
        ) from None
    for key, leaf in zip(keys, specs, strict=True):
        if not isinstance(leaf, Spec) or leaf.shape or leaf.dtype.kind not in (*_KEY_KINDS, "O"):
            raise PlanError(
                f"{step} needs a key to be one number, date or text, but {key!r} is {render(leaf)}."
            )
    return specs


def _refuse_unusable_keys(node: "Join", table: Node, step: str) -> None:
    def where(row: int) -> str:
        if table.indexed and not table.batch_depth:
            return source_of(table, Positions.of([row]))
        return f"row {row:,} of the table"

    columns = [node.table[key] for key in node.on]
    for key, values in zip(node.on, columns, strict=True):
        if len(gaps := np.flatnonzero(_gaps_in(values))):
            raise DataError(
                f"{step} finds no value for the key {key!r} in {where(gaps[0])}.\n"
                "  Leave such rows out of the table, with filter or subset."
            )
    first = node.finder.rows_of(columns)
    if len(again := np.flatnonzero(first != np.arange(len(first)))):
        row = int(again[0])
        raise DataError(
            f"{step} needs each key once in the table, but {_key_text(node.on, columns, row)} is "
            f"in {where(first[row])} and in {where(row)}.\n"
            "  Keep one row for each key, or name more fields in on=."
        )


def _gaps_in(keys: Array) -> Array:
    return np.array([*map(is_missing, keys)] if keys.dtype.hasobject else keys != keys)


def _key_text(names: Sequence[str], columns: Sequence[Array], row: int) -> str:
    values = (column[row] for column in columns)
    shown = (repr(value) if isinstance(value, (str, bytes)) else str(value) for value in values)
    return ", ".join(f"{name}={value:.80}" for name, value in zip(names, shown, strict=True))


class _Objects:
    """Finds the first row that holds each value, in a column of text or other objects."""

    def __init__(self, values: Array) -> None:
        self.rows = dict(zip(values[::-1].tolist(), range(len(values))[::-1], strict=True))

    def rows_of(self, wanted: Array) -> Index:
        found = map(self.rows.get, wanted.tolist(), repeat(_ABSENT))
        return np.fromiter(found, np.int64, len(wanted))


class _Numbers:
    """The same for numbers and dates, by a hash table. Values that collide go to a further one."""

    def __init__(self, values: Array) -> None:
        self.values, self.bits = values, _bits(values)
        self.tables: list[Array] = []
        rows = np.arange(len(values))[::-1]  # Of equal values, the first is written last.
        while len(rows):
            table = np.zeros(1 << (4 * len(rows)).bit_length(), np.min_scalar_type(len(values)))
            self.tables.append(table)
            slots = self._slots(self.bits[rows], len(self.tables) - 1)
            table[slots] = rows
            rows = rows[self.bits[table[slots]] != self.bits[rows]]

    @cached_property
    def _as_objects(self) -> _Objects:
        return _Objects(self.values)

    def _slots(self, bits: Index, level: int) -> Index:
        hashes = bits.view(np.uint64) * np.uint64(mix(level + 1) | 1)
        hashes >>= np.uint64(65 - len(self.tables[level]).bit_length())
        return hashes.view(np.int64)

    def _probe(self, bits: Index, level: int) -> Index:
        rows = self.tables[level].take(self._slots(bits, level)).astype(np.int64)
        if len(others := np.flatnonzero(self.bits.take(rows) != bits)):
            is_last = level + 1 == len(self.tables)
            rows[others] = _ABSENT if is_last else self._probe(bits[others], level + 1)
        return rows

    def rows_of(self, wanted: Array) -> Index:
        if self.values.dtype.kind == "M":
            wanted = _with_numpy_dates(wanted)
        if wanted.dtype.hasobject:  # As where a function gives None for a missing value.
            return self._as_objects.rows_of(wanted)
        if wanted.dtype == self.values.dtype:
            return self._probe(_bits(wanted), 0)
        with np.errstate(all="ignore"):  # 1.5 is not the key 1, nor is noon the day.
            cast = wanted.astype(self.values.dtype)
            is_changed = (cast != wanted) | (cast.astype(wanted.dtype) != wanted)
        return np.where(is_changed, _ABSENT, self.rows_of(cast))


def _bits(values: Array) -> Index:
    """Equal just where the values are. Adding zero turns -0.0 into 0.0."""
    if values.dtype.kind == "f":
        return (values.astype(np.float64) + 0.0).view(np.int64)
    return values.astype(np.int64, copy=False)


class _RowFinder:
    """Finds the first row of a table with each key, which may have several fields."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self.count = len(columns[0])
        self.columns = [_Objects(c) if c.dtype.hasobject else _Numbers(c) for c in columns]
        # Two fields' rows make one number, which is looked up in its turn.
        self.pairs: list[_Numbers] = []
        for count in range(1, len(columns)):
            rows = self.rows_of(columns[:count])
            self.pairs.append(_Numbers(self._paired(rows, count, columns[count])))

    def _paired(self, rows: Index, place: int, values: Array) -> Index:
        more = self.columns[place].rows_of(values)
        return np.where(np.minimum(rows, more) == _ABSENT, _ABSENT, rows * self.count + more)

    def rows_of(self, columns: Sequence[Array]) -> Index:
        rows = self.columns[0].rows_of(columns[0])
        for place, values in enumerate(columns[1:], 1):
            rows = self.pairs[place - 1].rows_of(self._paired(rows, place, values))
        return rows


@dataclass(frozen=True, eq=False, repr=False)
class Join(ColumnWise):
    """Adds the fields of the table's row with the same key."""

    on: tuple[str, ...]
    table: dict[str, Any]
    finder: _RowFinder = field(metadata={"affects_results": False})

    name = "join"

    def arguments(self) -> str:
        return f"{self.finder.count:,} rows, on={self.on[0] if len(self.on) == 1 else [*self.on]!r}"

    @cached_property
    def _added(self) -> dict[str, Any]:
        return {name: column for name, column in self.table.items() if name not in self.on}

    @cached_property
    def spec(self) -> Any:
        ours, theirs = self.input.spec, without_leading_axis(spec_of(self.table))
        for key, leaf in zip(self.on, _key_specs(ours, self.on, self.label), strict=True):
            if len({_kind_of_key(leaf), _kind_of_key(theirs[key])} - {None}) > 1:
                raise PlanError(
                    f"{self.label} needs the same kind of key in both, but {key!r} is {leaf} in "
                    f"the rows and {theirs[key]} in the table.\n"
                    f"  Read both alike, as with types={{{key!r}: str}}."
                )
        if shared := [name for name in self._added if name in ours]:
            raise PlanError(
                f"{self.label} finds {', '.join(map(repr, shared))} in both the rows and the "
                "table.\n  Name it in on= if it is part of the key. Otherwise keep one with "
                "select, or rename one."
            )
        return {**ours, **{name: theirs[name] for name in self._added}}

    @property
    def ragged_fields(self) -> frozenset[Path]:
        added = (path for path, column in fields(self._added) if isinstance(column, Ragged))
        return self.input.ragged_fields.union(added)

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        rows = self.input.narrowed(keys.difference(self._added).union(self.on))
        table = {name: c for name, c in self.table.items() if name in keys or name in self.on}
        return replace(self, input=rows or self.input, table=table)

    def transform(self, data: Any, leading: int) -> Any:
        if self.spec_is_observed:
            self.spec  # noqa: B018 (what a function gives can only be judged now)
        columns = [as_column(data[key]).reshape(-1) for key in self.on]
        rows = self.finder.rows_of(columns)
        if rows.min(initial=0) == _ABSENT:
            row = int(rows.argmin())
            is_gap = any(_gaps_in(column[row : row + 1]) for column in columns)
            fix = "Add a row for it with table.concatenate(fl.from_arrays(columns))"
            fix = "A missing value matches nothing: fill it in a map" if is_gap else fix
            cure = f"but not in the table.\n  {fix}, or filter such rows out before join."
            raise UnfitValue(f"the key {_key_text(self.on, columns, row)} is", cure=cure)
        added = map_leaves(lambda column: take_rows(column, rows), self._added)
        return {**data, **(added if leading else map_leaves(lambda column: column[0], added))}


def _kind_of_key(spec: Spec) -> object:
    return _KEY_KINDS.get(spec.dtype.kind, spec.holds)
