"""Protobuf's wire format, as far as the twins of the Example kernels need it."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

DEEPEST = 100
"""How far unknown groups may nest. Protobuf itself stops there."""

_VARINT, _FIXED64, _DELIMITED, _GROUP, _GROUP_END, _FIXED32 = range(6)

Span = tuple[int, int]
"""Where something starts and ends in a record."""


class Kind(IntEnum):
    """A kind's number is its field's number in a `Feature`."""

    UNSET = 0
    BYTES = 1
    FLOAT = 2
    INT = 3


class Verdict(IntEnum):
    BAD_CHECKSUM = 1
    MALFORMED = 2
    TOO_DEEP = 3
    UNEXPECTED = 4
    MISSING = 5
    WRONG_KIND = 6
    WRONG_COUNT = 7
    WRONG_STEPS = 8
    TOO_MANY_NAMES = 9


class Unreadable(Exception):
    def __init__(self, verdict: Verdict = Verdict.MALFORMED) -> None:
        self.verdict = verdict


Feature = tuple[int, list[Any]]
"""A kind, and values: the span of each string, the bits of each float, or unsigned integers."""


def entries(record: bytes, with_lists: bool) -> Iterator[tuple[bool, Span, Span]]:
    """For each entry: whether it is a feature list, where its name is, and where its body is."""
    for part, names in _delimited(record, (0, len(record)), 1, 2 if with_lists else 1):
        for _, body in _delimited(record, names, 1, 1):
            keys = [key for _, key in _delimited(record, body, 1, 1)]
            yield part == 2, keys[-1] if keys else (body[1], body[1]), body


def features(record: bytes, body: Span, is_list: bool) -> list[Feature]:
    """An entry's one feature, or each of a feature list's."""
    values = (value for _, value in _delimited(record, body, 2, 2))
    if not is_list:
        return [_merged(record, values)]
    steps = (step for value in values for _, step in _delimited(record, value, 1, 1))
    return [_merged(record, iter([step])) for step in steps]


def _merged(record: bytes, parts: Iterator[Span]) -> Feature:
    """Lists of one kind add up, and another kind wins."""
    kind, values = 0, list[Any]()
    for part in parts:
        for number, items in _delimited(record, part, Kind.BYTES, Kind.INT):
            if number != kind:
                kind, values = number, []
            for tag, span in _fields(record, items):
                if tag == 8 + _DELIMITED or tag == _UNPACKED.get(kind):
                    values += _run(record, span, kind)
    return kind, values


_UNPACKED: dict[int, int] = {Kind.FLOAT: 8 + _FIXED32, Kind.INT: 8 + _VARINT}


def _run(record: bytes, span: Span, kind: int) -> list[Any]:
    at, end = span
    if kind == Kind.BYTES:
        return [span]
    if kind == Kind.FLOAT:
        if (end - at) % 4:
            raise Unreadable
        return [int.from_bytes(record[i : i + 4], "little") for i in range(at, end, 4)]
    values = []
    while at < end:
        value, at = _varint(record, at, end)
        values.append(value)
    return values


def _delimited(record: bytes, span: Span, first: int, last: int) -> Iterator[tuple[int, Span]]:
    for tag, value in _fields(record, span):
        if tag & 7 == _DELIMITED and first <= tag >> 3 <= last:
            yield tag >> 3, value


def _fields(record: bytes, span: Span) -> Iterator[tuple[int, Span]]:
    at, end = span
    while at < end:
        tag, at = _tag(record, at, end)
        start, at = _value(record, at, end, tag, 0)
        yield tag, (start, at)


def _value(record: bytes, at: int, end: int, tag: int, depth: int) -> Span:
    wire_type = tag & 7
    if wire_type == _DELIMITED:
        size, at = _varint(record, at, end)
    elif wire_type == _VARINT:
        return at, _varint(record, at, end)[1]
    elif wire_type in (_FIXED32, _FIXED64):
        size = 4 if wire_type == _FIXED32 else 8
    elif wire_type == _GROUP:
        if depth == DEEPEST:
            raise Unreadable(Verdict.TOO_DEEP)
        inner, stop = _tag(record, at, end)
        while inner != tag - _GROUP + _GROUP_END:
            inner, stop = _tag(record, _value(record, stop, end, inner, depth + 1)[1], end)
        return at, stop
    else:
        raise Unreadable
    if size > end - at:
        raise Unreadable
    return at, at + size


def _tag(record: bytes, at: int, end: int) -> tuple[int, int]:
    tag, at = _varint(record, at, end)
    if not 8 <= tag < 1 << 32:
        raise Unreadable
    return tag, at


def _varint(record: bytes, at: int, end: int) -> tuple[int, int]:
    if at < end and record[at] < 0x80:
        return record[at], at + 1
    value = 0
    for i, byte in enumerate(record[at : min(end, at + 10)]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value & 0xFFFFFFFFFFFFFFFF, at + i + 1
    raise Unreadable
