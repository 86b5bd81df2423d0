"""Groups the members of a tar archive into samples, as WebDataset does, and types their fields."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline._core.spec import Spec
from feedline._storage.compression import read_up_to, skip_to
from feedline._storage.file_names import is_litter
from feedline._storage.files import Unavailable, broken_file, listed, other_format
from feedline.errors import DataError, PlanError

LARGEST_MEMBER = 2 << 30
_LARGEST_EXTENSION = 1 << 20
_BLOCK = 512
END_MARK = bytes(_BLOCK)
_REGULAR, _FOLDER_OR_LABEL, _EXTENSIONS = b"\x0007", b"5VD", b"xXgLK"
LAST_DOT = 'If the keys themselves have dots in them, pass key_ends="last_dot".'
_METADATA = re.compile(r"__[^/]*__($|/)")
KEY = "__key__"
_LABELS = ("cls", "cls2")
_TEXTS = ("txt", "text", "transcript", "json")
_DOTTED_KEPT = 100
_WHOLE_NUMBER = re.compile(rb"\s*[-+]?(0|[1-9]\d{0,14})\s*")


class Misgrouped(Unavailable):
    """Names that do not tell the samples apart. All are in doubt, so none is skipped as damage."""


class Member(NamedTuple):
    """Where a file of an archive lies, and its content if that was wanted."""

    start: int
    size: int
    content: bytes | None


@dataclass(slots=True)
class Sample:
    """Neighbouring members with one key, by field name."""

    key: str
    offset: int
    """Where reading must start to give this sample first."""
    members: dict[str, Member] = field(default_factory=dict)
    flaw: str | None = None
    """Why it cannot be a row."""


def is_tar(head: bytes) -> bool:
    if len(head) < _BLOCK:
        return False
    try:
        return _number(head[148:156]) == sum(head[:148]) + sum(head[156:_BLOCK]) + 8 * ord(" ")
    except ValueError:
        return False


def samples_in(
    stream: BinaryIO,
    path: str,
    key_ends: str | None,
    load: Callable[[str], bool],
    left_out: Callable[[str], object] = lambda name: None,
) -> Iterator[Sample]:
    """The samples from the stream's position on, with the content of the fields to `load`."""
    sample: Sample | None = None
    seen: dict[str, tuple[str, ...]] = {}
    for offset, name, kind, size in _headers(stream, path):
        if kind in _FOLDER_OR_LABEL or name.endswith("/"):
            continue
        folder, slash, base = name.rpartition("/")
        stem, _, suffix = base.rpartition(".") if key_ends == "last_dot" else base.partition(".")
        if not (stem and suffix) or is_litter(name) or _METADATA.match(name):
            left_out(name)
            continue
        key, suffix = folder + slash + stem, suffix.lower()
        if sample is None or key != sample.key:
            if sample is not None:
                yield _in_order(sample, seen, path)
            sample = Sample(key, offset)
        if suffix in sample.members:
            sample.flaw = f"has {name} twice"
        elif kind not in _REGULAR:
            sample.flaw = (
                f"has {name} as a link or a special file; pack it with tar -h --hard-dereference"
            )
        start = stream.tell()
        sample.members[suffix] = Member(
            start, size, read_up_to(stream, size) if load(suffix) else None
        )
    if sample is not None:
        yield _in_order(sample, seen, path)


def _in_order(sample: Sample, seen: dict[str, tuple[str, ...]], path: str) -> Sample:
    before = seen.setdefault(sample.key, tuple(sample.members))
    if sample.members.keys().isdisjoint(before):
        cure = f" {LAST_DOT}" if "." in before[0] else ""
        raise Misgrouped(
            f"The members of a sample must lie side by side, but {path} has {sample.key}."
            f"{before[0]} apart from {sample.key}.{next(iter(sample.members))}.\n"
            f"  Pack it again with tar --sort=name.{cure}"
        )
    return sample


def _headers(stream: BinaryIO, path: str) -> Iterator[tuple[int, str, int, int]]:
    """Each member's offset, name, type and size, with the stream at its content.

    `tarfile` is several times slower. It also passes over a damaged pax record, and takes the times
    in a header from `tar --incremental` for a folder's name: both would split samples in silence.
    """
    offset = position = stream.tell()
    extended: dict[str, str] = {}
    name, closed = None, False
    while len(header := stream.read(_BLOCK)) == _BLOCK:
        position += _BLOCK
        closed = header == END_MARK  # Another archive may follow, as `cat` leaves them.
        if closed:
            continue
        try:
            if not is_tar(header):
                raise ValueError("its checksum is wrong")
            kind, size = header[156], _number(header[124:136])
            if kind not in _EXTENSIONS:
                size = int(extended.get("size", size))
            limit = _LARGEST_EXTENSION if kind in _EXTENSIONS else LARGEST_MEMBER
            if not 0 <= size <= limit:
                raise ValueError(f"it claims {size:,} bytes, and the limit is {limit:,}")
            if kind in b"xXL" and len(content := stream.read(size)) == size:
                extended.update({"path": _text(content)} if kind == ord("L") else _pax(content))
        except ValueError as error:
            raise _bad_header(path, position - _BLOCK, name, header, error) from None
        position += -(-size // _BLOCK) * _BLOCK
        if kind not in _EXTENSIONS:
            name = extended.get("GNU.sparse.name") or extended.get("path") or _name(header)
            is_sparse = any(key.startswith("GNU.sparse") for key in extended)
            yield offset, name, ord("S") if is_sparse else kind, size
            offset, extended = position, {}
        skip_to(stream, position)
    if not closed or header.strip(b"\0"):
        if name is None and position == 0:
            raise _bad_header(path, 0, None, header, None)
        raise broken_file(
            f"{path} is cut short: it ends in or after {name}, without the mark that closes a tar "
            "archive"
        )


def _bad_header(
    path: str, position: int, last: str | None, header: bytes, why: object
) -> DataError:
    if position == 0 and header[257:262] != b"ustar":
        return other_format(path, "a tar archive", header)
    after, why = f", after {last}," if last else "", why or "it is cut short"
    return DataError(f"The tar header at byte {position:,} of {path}{after} is damaged: {why}.")


def _number(digits: bytes) -> int:
    if digits[0] == 0x80:  # GNU tar writes large numbers in binary.
        return int.from_bytes(digits[1:], "big")
    return int(digits.partition(b"\0")[0].strip() or b"0", 8)


def _text(content: bytes) -> str:
    return content.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _name(header: bytes) -> str:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
    return f"{prefix}/{_text(header[:100])}" if prefix else _text(header[:100])


def _pax(content: bytes) -> dict[str, str]:
    """Records of the form "LENGTH key=value\\n"."""
    records, start = {}, 0
    while start < len(content) and content[start]:
        space = content.index(b" ", start)
        stop = start + int(content[start:space])
        if not space < stop <= len(content):
            raise ValueError("a record of its extension has a wrong length")
        key, _, value = content[space + 1 : stop - 1].partition(b"=")
        records[_text(key)], start = _text(value), stop
    return records


def is_label(name: str) -> bool:
    return name.rpartition(".")[2] in _LABELS


@dataclass
class SampleStats:
    """Counts the fields of some samples, whose labels were loaded."""

    samples: int = 0
    present: Counter[str] = field(default_factory=Counter)
    worded: set[str] = field(default_factory=set)
    left_out: list[str] = field(default_factory=list)
    dotted: list[Sample] = field(default_factory=list)
    """Some samples of which every field, or a label, has a dot, as "left.png" has."""

    def add(self, sample: Sample) -> None:
        self.samples += 1
        dotted = [name for name in sample.members if "." in name]
        is_doubtful = len(dotted) == len(sample.members) or any(map(is_label, dotted))
        if is_doubtful and len(self.dotted) < _DOTTED_KEPT:
            self.dotted.append(sample)
        for name, member in sample.members.items():
            self.present[name] += 1
            if is_label(name) and not _WHOLE_NUMBER.fullmatch(member.content or b""):
                self.worded.add(name)

    def doubt(self) -> str | None:
        """Why the first dot may have cut keys short, and made one sample of several."""
        for sample in self.dotted:
            if self._looks_merged(sample):
                names = [f"{sample.key}.{name}" for name in sample.members]
                return (
                    f"would make one sample {sample.key!r} of {listed(names)}, because a key ends "
                    f"at the first dot.\n  {LAST_DOT} If it is one sample, pass "
                    'key_ends="first_dot".'
                )
        return None

    def _looks_merged(self, sample: Sample) -> bool:
        parts = [name.rpartition(".") for name in sample.members]
        middles, endings = {part[0] for part in parts}, {part[2] for part in parts}
        is_odd = all(self.present[name] <= self.samples / 2 for name in sample.members)
        are_numbered = all(re.search(r"^\W*\d|\d{3}", middle) for middle in middles)
        # As in cat.0.jpg, cat.0.cls, cat.1.jpg, cat.1.cls.
        each_has_label = (
            len(parts) == len(middles) * len(endings) > len(middles) and "cls" in endings
        )
        is_many = len(middles) > 1 and (
            each_has_label or (are_numbered and len(middles) > self.samples)
        )
        return is_odd or is_many

    def types(self) -> dict[str, str]:
        if self.left_out and not self.samples:
            raise DataError(
                f"The archive has no member named KEY.FIELD, only {listed(self.left_out)}.\n"
                "  A sample's files need a suffix, as in 001.jpg and 001.cls."
            )
        return {KEY: "str", **{name: self._type(name) for name in self.present}}

    def _type(self, name: str) -> str:
        if is_label(name) and name not in self.worded:
            return "int64" if self.present[name] == self.samples else "float64"
        return "str" if is_label(name) or name.rpartition(".")[2] in _TEXTS else "bytes"

    def remarks(self) -> list[str]:
        remarks = [
            f"{name!r} is missing from {self.samples - count:,} of {self.samples:,} samples."
            for name, count in self.present.items()
            if count < self.samples
        ]
        if self.left_out:
            remarks.append(f"Left out, as part of no sample: {listed(self.left_out)}.")
        return remarks


def check_schema(schema: dict[str, Spec], step: str) -> None:
    if KEY in schema and schema[KEY].holds is not str:
        raise PlanError(f"{step} gives {KEY!r} as str, but schema= has {schema[KEY]}.")
    for name, spec in schema.items():
        if spec.shape or not (spec.holds or spec.dtype.kind in "iuf"):
            raise PlanError(
                f"{step} can give a member as bytes, str or a single number, but schema= has "
                f"{name!r}: {spec}.\n  Take it as bytes, and decode it with map."
            )


def value_of(content: bytes | None, name: str, spec: Spec, where: str) -> Any:
    """One member's value. `where` names its sample."""
    if spec.holds is bytes or (spec.holds and content is None):
        return content
    if content is None:
        if spec.dtype.kind == "f":
            return np.nan
        raise DataError(
            f"{where} lacks {name!r}, and {spec} cannot be missing.\n"
            f"  Pass schema= with {name!r}: 'float64' to get NaN there, or on_error='skip'."
        )
    try:
        if spec.holds is str:
            return content.decode("utf-8-sig")
        if spec.dtype.kind == "f":
            with np.errstate(over="raise"):
                return spec.dtype.type(float(content))
        if np.iinfo(spec.dtype).min <= (number := int(content)) <= np.iinfo(spec.dtype).max:
            return number
    except (ValueError, FloatingPointError):
        pass
    raise DataError(
        f"{where} has {content[:40]!r} for {name!r}, which is not "
        f"{'UTF-8 text' if spec.holds else spec}.\n  Pass schema= with {name!r}: bytes."
    )
