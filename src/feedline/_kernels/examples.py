"""Parses `Example` and `SequenceExample` records into columns, or surveys their features."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.copying import Index, Memory, scattered, views
from feedline._kernels.crc32c import intact
from feedline._kernels.example_wire import Feature, Kind, Unreadable, Verdict, entries, features

ANY = -1
NO_RANGE = (2**63 - 1, 0)
"""The least and the most of no numbers."""


class Field(NamedTuple):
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
    values: NDArray[Any]
    """Numbers, or the start and the size of each string in turn."""
    offsets: Index | None
    """Of each feature among the values, if their number varies."""
    step_offsets: Index | None
    """Of each record among the features, in a feature list."""


class Failure(NamedTuple):
    """A record that was left out."""

    record: int
    verdict: int
    field: int = -1
    found: int = 0
    """A kind or a count. An unexpected name is `size` bytes of the buffer from here on."""
    size: int = 0


class Tally(NamedTuple):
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

    def joined(self, later: "Tally") -> "Tally":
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
        return list(map(Parsed._make, done)), list(map(Failure._make, failed))
    numbers = {(field.name, field.is_list): i for i, field in enumerate(fields)}
    wanted = {i: field for i, field in enumerate(fields) if field.kind}
    with_lists = closed or any(field.is_list for field in wanted.values())
    rows, failures = [], list[Failure]()
    for number, record in _sound_records(buffer, starts, sizes, verify, failures):
        row, failure, start = {}, None, int(starts[number])
        try:
            for is_list, (low, high), body in entries(record, with_lists):
                which = numbers.get((record[low:high], is_list))
                if which in wanted:
                    row[which] = features(record, body, is_list)
                elif which is None and closed and failure is None:
                    failure = Failure(number, Verdict.UNEXPECTED, -1, start + low, high - low)
        except Unreadable as error:
            failure = Failure(number, error.verdict)
        for i, field in wanted.items():
            if failure is None and (objection := _objection(field, row.get(i))):
                failure = Failure(number, objection[0], i, objection[1])
        if failure is None:
            rows.append((start, row))
        else:
            failures.append(failure)
    return [_column(f, [(at, row.get(i)) for at, row in rows]) for i, f in wanted.items()], failures


def _sound_records(
    buffer: Memory, starts: Index, sizes: Index, verify: bool, failures: list[Failure]
) -> Iterator[tuple[int, bytes]]:
    sound = intact(buffer, starts, sizes) if verify else np.ones(len(starts), bool)
    for number, record in enumerate(views(buffer, starts, sizes)):
        if sound[number]:
            yield number, bytes(record)
        else:
            failures.append(Failure(number, Verdict.BAD_CHECKSUM))


def _objection(field: Field, found: list[Feature] | None) -> tuple[Verdict, int] | None:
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


def _column(field: Field, rows: list[tuple[int, list[Feature] | None]]) -> Parsed:
    absent: list[Feature] = [] if field.is_list else [(Kind.UNSET, [])]
    lists = [(start, values) for start, found in rows for _, values in found or absent]
    flat = chain.from_iterable(values for _, values in lists)
    array: NDArray[Any]
    if field.kind == Kind.BYTES:
        spans = [(start + low, high - low) for start, values in lists for low, high in values]
        array = np.array(spans, np.int64).reshape(-1)
    elif field.kind == Kind.FLOAT:
        array = np.fromiter(flat, np.uint32).view(np.float32)
    else:
        array = np.fromiter(flat, np.uint64).view(np.int64)
    varies = field.size == ANY or field.optional
    return Parsed(
        array,
        _offsets(len(values) for _, values in lists) if varies else None,
        _offsets(len(found or absent) for _, found in rows) if field.is_list else None,
    )


def _offsets(sizes: Iterator[int]) -> Index:
    return np.fromiter(accumulate(sizes, initial=0), np.int64)


def survey_examples(
    buffer: Memory, starts: Index, sizes: Index, verify: bool, most_names: int
) -> tuple[list[Tally], list[Failure]]:
    """A record that fails adds nothing. The survey ends at one with a name too many."""
    if backend.native is not None:
        found, failed = backend.native.survey_examples(
            scattered(buffer), starts, sizes, verify, most_names
        )
        return list(map(Tally._make, found)), list(map(Failure._make, failed))
    tallies: dict[tuple[bytes, bool], Tally | None] = {}
    failures: list[Failure] = []
    for number, record in _sound_records(buffer, starts, sizes, verify, failures):
        seen = {}
        try:
            for is_list, (low, high), body in entries(record, True):
                tallies.setdefault(key := (record[low:high], is_list))
                if len(tallies) > most_names:
                    raise Unreadable(Verdict.TOO_MANY_NAMES)
                seen[key] = _tally(*key, number, features(record, body, is_list))
        except Unreadable as error:
            failures.append(Failure(number, error.verdict))
            if error.verdict == Verdict.TOO_MANY_NAMES:
                break
            continue
        for key, tally in seen.items():
            earlier = tallies[key]
            tallies[key] = tally if earlier is None else earlier.joined(tally)
    return [tally for tally in tallies.values() if tally is not None], failures


def _tally(name: bytes, is_list: bool, record: int, found: list[Feature]) -> Tally:
    sizes = [len(values) for _, values in found]
    with_values = {kind for kind, values in found if values}
    return Tally(
        name,
        is_list,
        1,
        sum({1 << kind for kind, _ in found}),
        tuple(record if kind in with_values else -1 for kind in (1, 2, 3)),
        (min(sizes), max(sizes)) if sizes else NO_RANGE,
        (len(found), len(found)),
    )
