"""Parses `Example` and `SequenceExample` records into columns, or summarizes their features.

The twins parse with the protobuf library, one level at a time. So, as in the native parser, a
feature that is not wanted is not looked into.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.copying import Index, Memory, scattered, spans_as_bytes, views
from feedline._kernels.framing import intact

ANY = -1
NO_RANGE = (2**63 - 1, 0)
"""The least and the most of no numbers."""


_Feature = tuple[int, list[Any]]
"""A kind, and values: strings, the bits of floats, or integers."""


class Kind(IntEnum):
    """A kind's number is its field's number in a `Feature`."""

    UNSET = 0
    BYTES = 1
    FLOAT = 2
    INT = 3


class Verdict(IntEnum):
    """Why a record is left out. The native module and stored indexes share the numbers."""

    BAD_CHECKSUM = 1
    MALFORMED = 2
    UNEXPECTED = 4
    MISSING = 5
    WRONG_KIND = 6
    WRONG_COUNT = 7
    WRONG_STEPS = 8
    TOO_MANY_NAMES = 9


class Field(NamedTuple):
    """A feature to parse, and what a record must have under its name."""

    name: bytes
    is_list: bool
    kind: int
    """Unset: the name is expected, and its values are not wanted."""
    size: int = ANY
    """How many values a feature has."""
    multiple: int = 1
    """What any size must be a multiple of."""
    steps: int = ANY
    optional: bool = False
    """Whether a feature may be empty, whatever `size` says."""

    @property
    def required(self) -> bool:
        return self.steps > 0 if self.is_list else not self.allows(0)

    def allows(self, size: int) -> bool:
        if self.size == ANY:
            return size % self.multiple == 0
        return size == self.size or (size == 0 and self.optional)


class Parsed(NamedTuple):
    """The values of one field, flat."""

    values: NDArray[Any]
    """Numbers, or the start and the size of each string in turn."""
    offsets: Index | None
    """Of each feature among the values, if their number varies."""
    step_offsets: Index | None
    """Of each record among the features, in a feature list."""
    strings: Memory
    """Where the strings lie."""


class Failure(NamedTuple):
    """A record that was left out."""

    record: int
    verdict: int
    field: int = -1
    found: int = 0
    """A kind or a count."""
    name: bytes = b""
    """An unexpected name."""


class FeatureStats(NamedTuple):
    """What is known of one name, from the records that have it."""

    name: bytes
    is_list: bool
    records: int
    kinds: int
    """A bit for each kind seen, with or without values."""
    first_with: tuple[int, ...]
    """The first record with bytes, with floats and with integers, or -1."""
    sizes: tuple[int, int]
    steps: tuple[int, int]

    def joined(self, later: "FeatureStats") -> "FeatureStats":
        firsts = zip(self.first_with, later.first_with, strict=True)
        return self._replace(
            records=self.records + later.records,
            kinds=self.kinds | later.kinds,
            first_with=tuple(theirs if ours < 0 else ours for ours, theirs in firsts),
            sizes=(min(self.sizes[0], later.sizes[0]), max(self.sizes[1], later.sizes[1])),
            steps=(min(self.steps[0], later.steps[0]), max(self.steps[1], later.steps[1])),
        )


def parse_examples(
    buffer: Memory, starts: Index, sizes: Index, fields: Sequence[Field], verify: bool, closed: bool
) -> tuple[list[Parsed], list[Failure]]:
    """A column for each field that has a kind, of the records that did not fail.

    With `closed`, a name that is not among the fields fails its record.
    """
    if backend.native is not None:
        done, failed = backend.native.parse_examples(
            scattered(buffer), starts, sizes, fields, verify, closed
        )
        return [Parsed._make((*column, buffer)) for column in done], _failures(failed, buffer)
    from google.protobuf.message import DecodeError

    numbers = {(field.name, field.is_list): i for i, field in enumerate(fields)}
    wanted = {i: field for i, field in enumerate(fields) if field.kind}
    with_lists = closed or any(field.is_list for field in wanted.values())
    rows, failures = [], list[Failure]()
    for number, record in _sound_records(buffer, starts, sizes, verify, failures):
        row, failure = {}, None
        try:
            for name, is_list, parts in _entries(record, with_lists):
                which = numbers.get((name, is_list))
                if which in wanted:
                    row[which] = _features(parts, is_list)
                elif which is None and closed and failure is None:
                    failure = Failure(number, Verdict.UNEXPECTED, name=name)
        except DecodeError:
            failure = Failure(number, Verdict.MALFORMED)
        for i, field in wanted.items():
            if failure is None and (objection := _objection(field, row.get(i))):
                failure = Failure(number, objection[0], i, objection[1])
        if failure is None:
            rows.append(row)
        else:
            failures.append(failure)
    return [_column(field, [row.get(i) for row in rows]) for i, field in wanted.items()], failures


def _failures(failed: list[tuple[int, int, int, int, int]], buffer: Memory) -> list[Failure]:
    """The native module gives an unexpected name as its start and size in the buffer."""
    failures = []
    for record, verdict, field, found, size in failed:
        if verdict == Verdict.UNEXPECTED:
            (name,) = spans_as_bytes(buffer, np.array([found]), np.array([size]))
            failures.append(Failure(record, verdict, name=name))
        else:
            failures.append(Failure(record, verdict, field, found))
    return failures


def _sound_records(
    buffer: Memory, starts: Index, sizes: Index, verify: bool, failures: list[Failure]
) -> Iterator[tuple[int, bytes]]:
    sound = intact(buffer, starts, sizes) if verify else np.ones(len(starts), bool)
    for number, record in enumerate(views(buffer, starts, sizes)):
        if sound[number]:
            yield number, bytes(record)
        else:
            failures.append(Failure(number, Verdict.BAD_CHECKSUM))


def _objection(field: Field, found: list[_Feature] | None) -> tuple[Verdict, int] | None:
    if found is None:
        return (Verdict.MISSING, 0) if field.required else None
    for kind, values in found:
        if values and kind != field.kind:
            return Verdict.WRONG_KIND, kind
        if not field.allows(len(values)):
            return Verdict.WRONG_COUNT, len(values)
    if field.is_list and field.steps not in (ANY, len(found)):
        return Verdict.WRONG_STEPS, len(found)
    return None


def _column(field: Field, rows: list[list[_Feature] | None]) -> Parsed:
    absent: list[_Feature] = [] if field.is_list else [(Kind.UNSET, [])]
    lists = [values for found in rows for _, values in found or absent]
    flat, strings = list(chain.from_iterable(lists)), b""
    array: NDArray[Any]
    if field.kind == Kind.BYTES:
        bounds, strings = _offsets(map(len, flat)), b"".join(flat)
        array = np.stack([bounds[:-1], np.diff(bounds)], axis=1).reshape(-1)
    elif field.kind == Kind.FLOAT:
        array = np.array(flat, np.uint32).view(np.float32)
    else:
        array = np.array(flat, np.int64)
    varies = field.size == ANY or field.optional
    return Parsed(
        array,
        _offsets(map(len, lists)) if varies else None,
        _offsets(len(found or absent) for found in rows) if field.is_list else None,
        np.frombuffer(strings, np.uint8),
    )


def _offsets(sizes: Iterator[int]) -> Index:
    return np.fromiter(accumulate(sizes, initial=0), np.int64)


def summarize_examples(
    buffer: Memory, starts: Index, sizes: Index, verify: bool, most_names: int
) -> tuple[list[FeatureStats], list[Failure]]:
    """Sorted by name. A record that fails adds nothing. One with a name too many is the last."""
    if backend.native is not None:
        found, failed = backend.native.survey_examples(
            scattered(buffer), starts, sizes, verify, most_names
        )
        return sorted(map(FeatureStats._make, found)), _failures(failed, buffer)
    from google.protobuf.message import DecodeError

    features: dict[tuple[bytes, bool], FeatureStats] = {}
    failures: list[Failure] = []
    for number, record in _sound_records(buffer, starts, sizes, verify, failures):
        try:
            seen = {
                (name, is_list): _stats(name, is_list, number, _features(parts, is_list))
                for name, is_list, parts in _entries(record, True)
            }
        except DecodeError:
            failures.append(Failure(number, Verdict.MALFORMED))
            continue
        if len(features) + sum(key not in features for key in seen) > most_names:
            failures.append(Failure(number, Verdict.TOO_MANY_NAMES))
            break
        for key, stats in seen.items():
            features[key] = features[key].joined(stats) if key in features else stats
    return sorted(features.values()), failures


def _stats(name: bytes, is_list: bool, record: int, found: list[_Feature]) -> FeatureStats:
    sizes = [len(values) for _, values in found]
    with_values = {kind for kind, values in found if values}
    return FeatureStats(
        name,
        is_list,
        1,
        sum({1 << kind for kind, _ in found}),
        tuple(record if kind in with_values else -1 for kind in (1, 2, 3)),
        (min(sizes), max(sizes)) if sizes else NO_RANGE,
        (len(found), len(found)),
    )


def _entries(record: bytes, with_lists: bool) -> Iterator[tuple[bytes, bool, Sequence[bytes]]]:
    """For each entry: its name, whether it is a feature list, and the parts of its value."""
    split = _messages()["Parts"].FromString
    example = split(record)
    for is_list, maps in ((False, example.first), (True, example.second if with_lists else ())):
        for content in maps:
            for entry in map(split, split(content).first):
                yield entry.first[-1] if entry.first else b"", is_list, entry.second


def _features(parts: Sequence[bytes], is_list: bool) -> list[_Feature]:
    """An entry's one feature, or each of a feature list's."""
    if not is_list:
        return [_merged(parts)]
    split = _messages()["Parts"].FromString
    return [_merged([step]) for part in parts for step in split(part).first]


def _merged(parts: Sequence[bytes]) -> _Feature:
    feature = _messages()["Feature"]()
    for part in parts:
        feature.MergeFromString(part)
    kind = feature.WhichOneof("kind")
    return (Kind[kind], getattr(feature, kind).value[:]) if kind else (Kind.UNSET, [])


@cache
def _messages() -> Any:
    """The classes `Feature`, and `Parts`, which gives fields 1 and 2 of any message unparsed."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    def repeated(name: str, number: int, type_name: str) -> dict[str, Any]:
        return {"name": name, "number": number, "type": type_name, "label": "LABEL_REPEATED"}

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    parts = [repeated("first", 1, "TYPE_BYTES"), repeated("second", 2, "TYPE_BYTES")]
    file.message_type.add(name="Parts", field=parts)
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    # Floats are read as bits, for the way through a Python float would change some NaNs.
    types = {Kind.BYTES: "TYPE_BYTES", Kind.FLOAT: "TYPE_FIXED32", Kind.INT: "TYPE_INT64"}
    for kind, type_name in types.items():
        file.message_type.add(name=kind.name, field=[repeated("value", 1, type_name)])
        feature.field.add(name=kind.name, number=kind, type_name=f".{kind.name}", oneof_index=0)
    # In a pool of their own, these names cannot clash with TensorFlow's.
    return message_factory.GetMessages([file], pool=descriptor_pool.DescriptorPool())
