"""Groups the members of a tar archive into samples, as WebDataset does.

`tarfile` takes a damaged header, or a cut between two members, for the archive's end.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from feedline._storage.compression import read_up_to, skip_to
from feedline._storage.files import Unavailable
from feedline._storage.paths import is_litter
from feedline.errors import DataError

LARGEST_MEMBER = 2 << 30
_LARGEST_EXTENSION = 1 << 20
_BLOCK = 512
_EMPTY = bytes(_BLOCK)
_REGULAR, _FOLDER_OR_LABEL, _EXTENSIONS = b"\x0007", b"5VD", b"xXgLK"
LAST_DOT = 'If the keys themselves have dots in them, pass key_ends="last_dot".'
_METADATA = re.compile(r"__[^/]*__($|/)")


class Misgrouped(Unavailable):
    """Every sample of such an archive is in doubt, so none of it can be skipped as damage."""


class Member(NamedTuple):
    start: int
    size: int
    content: bytes | None


@dataclass(slots=True)
class Sample:
    key: str
    offset: int
    """Where reading must start to give this sample first."""
    members: dict[str, Member] = field(default_factory=dict)
    flaw: str | None = None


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
    left_out: Callable[[str], object],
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
    """Each member's offset, name, type and size, with the stream at its content."""
    offset = position = stream.tell()
    extended: dict[str, str] = {}
    name, closed = None, False
    while len(header := stream.read(_BLOCK)) == _BLOCK:
        position += _BLOCK
        closed = header == _EMPTY  # Another archive may follow, as `cat` leaves them.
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
        raise DataError(
            f"{path} is cut short: it ends in or after {name}, without the mark that closes a tar "
            "archive.\n  Copy or download the file again."
        )


def _bad_header(
    path: str, position: int, last: str | None, header: bytes, why: object
) -> DataError:
    if position == 0 and header[257:262] != b"ustar":
        found = f"starts with {header[:8]!r}" if header else "is empty"
        return DataError(
            f"{path} is not a tar archive: it {found}.\n  `feedline inspect` tells a file's format."
        )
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
