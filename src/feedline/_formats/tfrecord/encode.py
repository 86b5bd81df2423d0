"""Spells features as framed records, a block at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline._core.positions import offsets_of, sizes_of
from feedline._core.structure import Array, Index
from feedline._kernels.copying import Buffer, join_spans
from feedline._kernels.examples import Kind
from feedline._kernels.framing import FOOTER, HEADER, LENGTH, checksums

_FIRST, _SECOND = b"\x0a", b"\x12"
"""The tags of fields 1 and 2 of any message, which here are all delimited."""


class Features(NamedTuple):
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


def _entries(field: Features) -> Strings:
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


def examples(fields: Sequence[Features], count: int) -> Strings:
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
