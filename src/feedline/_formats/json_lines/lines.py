"""Cuts a file into chunks of whole lines."""

from __future__ import annotations

import codecs
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.structure import Index
from feedline._formats.file_stream import Damage
from feedline._formats.text_tables.encoding import unicode_encoding
from feedline._storage.compression import compression_of, open_unpacked, skip_to
from feedline._storage.files import File
from feedline._storage.progress import Advance, ignore
from feedline.errors import DataError

LONGEST_LINE = 256 << 20
_FIRST_CHUNK, _CHUNK = 64 << 10, 1 << 20
_KEYS_IN_PLAIN_CHUNK, _MOST_TIMES_LARGER = 256, 64
_ARRAY_OF_RECORDS = re.compile(rb"\s*\[\s*[{\n]")


@dataclass(frozen=True)
class Chunk:
    data: bytes
    """UTF-8, in which every line ends with a line feed."""
    first_line: int
    """Counted from 1, as an editor does."""
    offset: int | None
    """In the unpacked file, if reading can start there."""

    @cached_property
    def starts(self) -> Index:
        """Where each line starts, and where the last one ends."""
        return np.concatenate([[0], np.flatnonzero(np.frombuffer(self.data, np.uint8) == 10) + 1])

    def offsets_of(self, lines: Index) -> Index | None:
        """Of lines that are counted from the chunk's first."""
        return None if self.offset is None else self.offset + self.starts[lines]


def chunks_of(
    file: File, place: list[int] | None = None, advance: Advance = ignore, *, widens: bool = True
) -> Generator[Chunk, None, None]:
    """The lines from `place` on. Those before a cut or other damage come first, then the error.

    Each column of a chunk costs time. If it `widens`, records of many keys make larger chunks.
    """
    compression = compression_of(file)
    with open_unpacked(file, compression=compression) as stream:
        head = stream.read1(_FIRST_CHUNK) if compression else stream.read(_FIRST_CHUNK)  # type: ignore[attr-defined]
    found = unicode_encoding(head)
    encoding = None if found.startswith("utf-8") else found
    offset, line = place or (len(codecs.BOM_UTF8) * (found == "utf-8-sig"), 1)
    ends_in_return = b"\r" in head[:-4] and b"\n" not in head
    with open_unpacked(file, compression=compression, advance=advance) as stream:
        skip_to(stream, offset)
        pieces = _pieces(stream, file, encoding)
        if ends_in_return:
            pieces = (piece.replace(b"\r", b"\n") for piece in pieces)
        try:
            for data in _whole_lines(pieces, widens):
                if line == 1 and _ARRAY_OF_RECORDS.match(data):
                    raise _OneArray
                yield Chunk(data, line, None if encoding else offset)
                offset, line = offset + len(data), line + data.count(b"\n")
        except _OneArray:
            raise DataError(
                f"{file.path} holds one JSON array from line 1 on, where JSON Lines has one "
                "object a line.\n  Read it with fl.from_table(pandas.read_json(path)), or convert "
                "it with: jq -c '.[]'"
            ) from None
        except _TooLong:
            raise DataError(
                f"Line {line:,} of {file.path} is longer than {LONGEST_LINE >> 20} MB.\n"
                "  JSON Lines has one object a line. Is this another kind of file?"
            ) from None
        except DataError as error:
            cause = Damage.of(error).error
            raise DataError(f"Reading stopped at line {line:,}: {cause}") from None


class _TooLong(Exception):
    pass


class _OneArray(Exception):
    pass


def _pieces(stream: BinaryIO, file: File, encoding: str | None) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    read = getattr(stream, "read1", stream.read)
    try:
        while piece := read(_FIRST_CHUNK):
            yield decoder.decode(piece).encode() if decoder else piece
        if decoder:
            decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise DataError(f"{file.path} starts as {encoding}, but is damaged: {error}.") from None


def _whole_lines(pieces: Iterator[bytes], widens: bool) -> Iterator[bytes]:
    held, whole, wanted = bytearray(), 0, _FIRST_CHUNK
    scale = 0 if widens else 1
    try:
        for piece in pieces:
            if (end := piece.rfind(b"\n")) >= 0:
                whole = len(held) + end + 1
            held += piece
            if len(held) - whole > LONGEST_LINE:
                raise _TooLong
            if whole and not scale:
                keys = held.count(b'":', 0, held.find(b"\n"))
                scale = min(max(1, keys // _KEYS_IN_PLAIN_CHUNK), _MOST_TIMES_LARGER)
            if whole and whole >= wanted * scale:
                yield bytes(held[:whole])
                del held[:whole]
                whole, wanted = 0, min(_CHUNK, 4 * wanted)
    except (DataError, _TooLong):
        if whole:
            yield bytes(held[:whole])
        raise
    if held:
        yield bytes(held if whole == len(held) else held + b"\n")
