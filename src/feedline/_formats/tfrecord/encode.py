"""Turns rows and columns into features, and spells those as framed records, a block at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from feedline._core.positions import offsets_of, sizes_of
from feedline._core.ragged import Column, Ragged, as_ragged
from feedline._core.structure import Array, Index
from feedline._core.values import UnfitValue, as_array
from feedline._formats.tfrecord.decode import KIND_NAMES
from feedline._kernels.copying import Buffer, join_spans
from feedline._kernels.examples import Kind
from feedline._kernels.framing import FOOTER, HEADER, LENGTH, checksums
from feedline.errors import DataError

_FIRST, _SECOND = b"\x0a", b"\x12"
"""The tags of fields 1 and 2 of any message, which here are all delimited."""
_NOTHING = np.empty(0, np.int64)
_AS_BYTES = "write the array's .tobytes() and read it with fl.Feature(shape, dtype, raw=True)"


class FeatureColumn(NamedTuple):
    """One field of a block of records."""

    name: str
    kinds: Index
    """Of each feature: unset, or the kind of `values`."""
    values: Array
    """Flat: bytes, float32 or int64."""
    sizes: Index
    steps: Index | None
    """How many features each record has, in a feature list. Otherwise each has one."""
    present: Array
    """Whether each record has the name at all."""


@dataclass(frozen=True)
class Strings:
    """Strings of bytes, each made of one piece of every part. They are copied only when joined."""

    parts: list[tuple[Buffer, Index, Index]]
    sizes: Index

    @classmethod
    def cut(cls, buffer: Array, sizes: Index) -> Strings:
        return cls([(buffer.view(np.uint8), offsets_of(sizes)[:-1], sizes)], sizes)

    @classmethod
    def of(cls, values: Sequence[bytes] | Array) -> Strings:
        return cls.cut(np.frombuffer(b"".join(values), np.uint8), sizes_of(values))

    @classmethod
    def repeated(cls, text: bytes, count: int) -> Strings:
        sizes = np.full(count, len(text), np.int64)
        return cls([(np.frombuffer(text, np.uint8), np.zeros_like(sizes), sizes)], sizes)

    def __add__(self, other: Strings) -> Strings:
        return Strings(self.parts + other.parts, self.sizes + other.sizes)

    @classmethod
    def chained(cls, items: Sequence[Strings], count: int) -> Strings:
        """As adding them all, in time that grows with their number."""
        sizes = sum((item.sizes for item in items), np.zeros(count, np.int64))
        return cls([part for item in items for part in item.parts], sizes)

    def only(self, kept: Array) -> Strings:
        """The other strings become empty."""
        if kept.all():
            return self
        return Strings([(*part[:2], part[2] * kept) for part in self.parts], self.sizes * kept)

    def as_field(self, tag: bytes) -> Strings:
        return _varints(self.sizes, tag) + self

    def grouped(self, counts: Index) -> Strings:
        """Each run of `counts` strings as one."""
        if (counts == 1).all():
            return self
        return Strings.cut(self.joined(), np.diff(offsets_of(self.sizes)[offsets_of(counts)]))

    def joined(self) -> Buffer:
        buffers, starts, sizes = zip(*self.parts, strict=True)
        placed = np.stack(starts, axis=1) + offsets_of(sizes_of(buffers))[:-1]
        return join_spans(np.concatenate(buffers), placed.ravel(), np.stack(sizes, axis=1).ravel())


def _varints(numbers: Index, prefix: bytes = b"") -> Strings:
    rest = numbers.view(np.uint64)
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    table = np.empty((len(rest), len(prefix) + width), np.uint8)
    table[:, : len(prefix)] = np.frombuffer(prefix, np.uint8)
    sizes = np.full(len(rest), len(prefix) + 1, np.int64)
    for column in table.T[len(prefix) :]:
        more = rest > np.uint64(0x7F)
        column[:] = rest.astype(np.uint8) | more.view(np.uint8) << 7
        sizes += more
        rest = rest >> np.uint64(7)
    starts = np.arange(len(table), dtype=np.int64) * table.shape[1]
    return Strings([(table.reshape(-1), starts, sizes)], sizes)


def _entries(field: FeatureColumn) -> Strings:
    kind, values, sizes = int(field.kinds.max(initial=Kind.UNSET)), field.values, field.sizes
    if kind == Kind.BYTES:
        items = Strings.of(values).as_field(_FIRST).grouped(sizes)
    elif kind == Kind.FLOAT:
        items = Strings.cut(values.astype("<f4"), 4 * sizes).as_field(_FIRST).only(sizes > 0)
    else:
        items = _varints(values.astype(np.int64)).grouped(sizes).as_field(_FIRST).only(sizes > 0)
    value = items.as_field(bytes([kind << 3 | 2])).only(field.kinds != Kind.UNSET)
    if field.steps is not None:
        value = value.as_field(_FIRST).grouped(field.steps)
    key = Strings.of([field.name.encode()]).as_field(_FIRST).joined().tobytes()
    return (_varints(value.sizes, key + _SECOND) + value).as_field(_FIRST).only(field.present)


def examples(fields: Sequence[FeatureColumn], count: int) -> Strings:
    """An `Example` for each record, or a `SequenceExample` for one with feature lists."""
    context = Strings.chained([_entries(field) for field in fields if field.steps is None], count)
    lists = Strings.chained([_entries(field) for field in fields if field.steps is not None], count)
    return context.as_field(_FIRST) + lists.as_field(_SECOND).only(lists.sizes > 0)


def framed(payloads: Strings) -> tuple[Buffer, Index]:
    """The records as a file holds them, and where each starts and the last ends."""
    sizes, count = payloads.sizes, len(payloads.sizes)
    lengths = np.full(count, LENGTH, np.int64)
    blank = Strings.repeated(bytes(FOOTER), count)
    records = Strings.cut(sizes.astype("<u8"), lengths) + blank + payloads + blank
    buffer, bounds = records.joined(), offsets_of(records.sizes)
    for starts, covered in ((bounds[:-1], lengths), (bounds[:-1] + HEADER, sizes)):
        sums = checksums(buffer, starts, covered).astype("<u4").view(np.uint8)
        buffer[((starts + covered)[:, None] + np.arange(FOOTER)).ravel()] = sums
    return buffer, bounds


class _Cell(NamedTuple):
    """One record's value."""

    kind: int
    values: Array
    step_sizes: Sequence[int] | Index | None = None


class FeatureConverter:
    """Turns rows and columns into features, without changing a value.

    It holds each field to the form that it first had, for a reader needs one schema.
    """

    def __init__(self, step: str, round_floats: bool) -> None:
        self._step, self._round_floats = step, round_floats
        self._forms: dict[tuple[str, str], tuple[str, int]] = {}

    def of_columns(self, columns: Mapping[Any, Any], first: int) -> list[FeatureColumn]:
        """`first` is the number of the block's first record."""
        return [self._column(self._name(k, first), c, first) for k, c in _sorted_items(columns)]

    def of_rows(self, rows: Sequence[Mapping[Any, Any]], first: int) -> list[FeatureColumn]:
        names = {key: first + i for i, row in reversed(list(enumerate(rows))) for key in row}
        return [
            self._rows(self._name(key, record), [row.get(key) for row in rows], first)
            for key, record in _sorted_items(names)
        ]

    def _name(self, key: Any, record: int) -> str:
        if not isinstance(key, str) or key.encode(errors="replace").decode() != key:
            self._refuse(key, record, "a feature's name must be a str that UTF-8 can spell")
        return key

    def _column(self, name: str, column: Column, first: int) -> FeatureColumn:
        if isinstance(column, np.ndarray) and column.ndim == 1:
            if column.dtype.hasobject:  # It may hold None, for missing text.
                return self._rows(name, column.tolist(), first)
            column = column[:, None]
        if not isinstance(column, (np.ndarray, Ragged)):
            self._refuse(name, first, _NESTED)
        rows = as_ragged(column)
        lists = rows.values if isinstance(rows.values, Ragged) else rows
        if isinstance(lists.values, Ragged):
            self._refuse(name, first, _TOO_RAGGED)
        cell = lists.values.shape[1:]
        sizes = lists.lengths * int(np.prod(cell))
        try:
            kind, values = self._flat(lists.values)
        except UnfitValue as error:
            bounds = offsets_of(sizes) if lists is rows else offsets_of(sizes)[rows.offsets]
            row = int(np.searchsorted(bounds, error.row, "right")) - 1
            self._refuse(name, first + min(row, len(rows) - 1), error.reason)
        self._agree(name, first, kind, cell, lists is not rows)
        steps = None if lists is rows else rows.lengths
        return FeatureColumn(
            name, np.full(len(sizes), kind), values, sizes, steps, np.ones(len(rows), bool)
        )

    def _rows(self, name: str, items: list[Any], first: int) -> FeatureColumn:
        types = set(map(type, items))
        if len(types) == 1 and issubclass(types.pop(), (int, float, np.number, np.bool_)):
            numbers = np.array(items)
            if numbers.dtype.kind != "O" and numbers.dtype.kind == np.array(items[0]).dtype.kind:
                return self._column(name, numbers, first)
        cells = [self._cell(name, item, first + i) for i, item in enumerate(items)]
        present = np.array([item is not None for item in items])
        values = np.concatenate([cell.values for cell in cells if cell.kind] or [_NOTHING])
        kinds = np.array([cell.kind for cell in cells], np.int64)
        if not self._forms.get((name, "part"), ("", 0))[0].startswith("a list of lists"):
            sizes = sizes_of(cell.values for cell in cells)
            return FeatureColumn(name, kinds, values, sizes, None, present)
        each = [_NOTHING if cell.step_sizes is None else cell.step_sizes for cell in cells]
        sizes, steps = np.concatenate(each).astype(np.int64), sizes_of(each)
        return FeatureColumn(name, np.repeat(kinds, steps), values, sizes, steps, present)

    def _cell(self, name: str, item: Any, record: int) -> _Cell:
        if item is None or (isinstance(item, (list, tuple)) and not item):
            return _Cell(Kind.UNSET, _NOTHING)
        try:
            if isinstance(item, Ragged) or _is_list_of_lists(item):
                array, step_sizes = _steps(item)
                step_sizes = step_sizes * int(np.prod(array.shape[1:]))
            else:
                array, step_sizes = _array(item), None
            kind, values = self._flat(array)
        except UnfitValue as error:
            self._refuse(name, record, error.reason)
        if isinstance(item, (list, tuple)) and not array.size:
            kind = Kind.UNSET
        self._agree(name, record, kind, array.shape[1:], step_sizes is not None)
        return _Cell(kind, values, step_sizes)

    def _flat(self, array: Array) -> tuple[int, Array]:
        """Its kind and its values. An `UnfitValue` has a position among them as its row."""
        flat, dtype = array.reshape(-1), array.dtype
        if dtype.kind in "OUST":
            return Kind.BYTES, np.fromiter(map(_encoded, flat.tolist(), range(len(flat))), object)
        if dtype.kind in "biu":
            values = flat.astype(np.int64)
            if dtype == np.uint64 and (values < 0).any():
                position = int((values < 0).argmax())
                raise UnfitValue(f"{flat[position]} does not fit int64; {_AS_BYTES}", row=position)
            return Kind.INT, values
        if dtype.kind != "f":
            raise UnfitValue(f"features cannot hold {dtype}; convert it, or {_AS_BYTES}")
        if dtype.itemsize <= 4:
            return Kind.FLOAT, flat.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            values = flat.astype(np.float32)
        lost = np.isfinite(flat) & (np.isinf(values) if self._round_floats else values != flat)
        if lost.any():
            position = int(lost.argmax())
            fix = "" if np.isinf(values[position]) else "pass round_floats=True to accept that, or "
            raise UnfitValue(
                f"features hold float32, in which {float(flat[position])!r} would become "
                f"{float(values[position])!r}.\n  To go on, {fix}{_AS_BYTES}",
                row=position,
            )
        return Kind.FLOAT, values

    def _agree(
        self, name: str, record: int, kind: int, cell: tuple[int, ...], nested: bool
    ) -> None:
        forms = {"part": "a list of lists" if nested else "a value or an array"}
        if kind:
            forms["kind"] = KIND_NAMES[kind]
            forms["shape"] = f"of shape {('n', *cell)}".replace("'", "")
        for aspect, form in forms.items():
            earlier, where = self._forms.setdefault((name, aspect), (form, record))
            if form != earlier:
                self._refuse(
                    name,
                    record,
                    f"it is {form} there, and {earlier} in record {where:,}.\n  {_FIXES[aspect]}",
                )

    def _refuse(self, name: Any, record: int, problem: str) -> NoReturn:
        raise DataError(
            f"{self._step} cannot write field {name!r} of record {record:,}: {problem}."
        ) from None


_NESTED = "a record is one flat dict; give the inner fields names of their own in a map"
_TOO_RAGGED = "a feature list has two axes that may vary, and this has more"
_FIXES = {
    "part": "A list of lists becomes a feature list, and an array a feature: use one of them",
    "kind": "Give a field one type in every record: 1.0, not 1, among floats",
    "shape": (
        "Values are stored flat, so only their first axis may vary. Write them with .ravel(), "
        "and their shape as another field"
    ),
}


def _sorted_items(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted(mapping.items(), key=lambda item: str(item[0]))


def _is_list_of_lists(item: Any) -> bool:
    return isinstance(item, (list, tuple)) and isinstance(item[0], (list, tuple, np.ndarray))


def _steps(item: Any) -> tuple[Array, Index]:
    """A feature list's values, and how many each step has."""
    if isinstance(item, Ragged):
        if isinstance(item.values, Ragged):
            raise UnfitValue(_TOO_RAGGED)
        return item.values, item.lengths
    if not all(isinstance(step, (list, tuple)) or np.ndim(step) for step in item):
        raise UnfitValue("it mixes lists with single values")
    return _array([value for step in item for value in step]), sizes_of(item)


def _array(item: Any) -> Array:
    if isinstance(item, Mapping):
        raise UnfitValue(_NESTED)
    if isinstance(item, (str, bytes, bytearray, memoryview)):
        return np.array([item if isinstance(item, str) else bytes(item)], object)
    if not isinstance(item, (list, tuple)):
        return as_array(item)
    array = as_array(list(item))
    # NumPy makes floats of integers that no one dtype holds, and of those beside a float.
    if array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        for value in np.array(item, object).flat:
            if isinstance(value, (int, np.integer)) and abs(int(value)) > 2**53:
                raise UnfitValue(f"{value} does not fit one dtype with the numbers beside it")
    return array


def _encoded(value: Any, position: int) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError as error:
            reason = f"UTF-8 cannot spell it ({error.reason})"
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        reason = f"{value} does not fit int64; write it as text"
    else:
        reason = f"it holds {type(value).__name__} as an object; use numbers, str or bytes"
    raise UnfitValue(reason, row=position)
