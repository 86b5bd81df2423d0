"""One open file: its layout, and its text in pieces of whole rows."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline._core.positions import NO_ROWS
from feedline._core.structure import Index
from feedline._formats.text_tables.encoding import Decoder
from feedline._formats.text_tables.layout import TableLayout, layout_of
from feedline._formats.text_tables.options import Options
from feedline._formats.text_tables.records import Dialect, quoted_stretches
from feedline._kernels.text import joined_lines, line_count, line_ends
from feedline._storage.compression import UntilDamage, open_unpacked, skip_to
from feedline._storage.files import File
from feedline._storage.progress import Advance, ignore
from feedline.errors import DataError

PIECE_BYTES = 4 << 20
TAIL_BYTES = 16 << 10
"""The least that the last piece holds, so that a footer lies within it."""
LONGEST_ROW = 32 << 20
_HEAD_BYTES, _HEAD_ROWS = 48 << 10, 24
_BYTES_PER_FOOTER_ROW = 4 << 10


@dataclass(frozen=True)
class Piece:
    """Whole rows of a file's text, which can be parsed apart from the others."""

    data: bytes
    first_line: int
    line_count: int
    is_last: bool
    offset: int = 0
    """In the file's text."""

    @property
    def lines(self) -> Index:
        return np.arange(self.first_line, self.first_line + self.line_count, dtype=np.int64)


def _check_row_length(size: int, line: int, file: str) -> None:
    if size > LONGEST_ROW:
        raise DataError(
            f"Line {line:,} of {file} is longer than the limit of {LONGEST_ROW >> 20} MB.\n"
            "  Is the file a text table?"
        )


def _cut_into_pieces(
    chunks: Iterator[bytes], dialect: Dialect, line: int, tail: int, file: str
) -> Iterator[Piece]:
    """`chunks` start with a row, on line `line`. The last piece has `tail` bytes or more."""
    rest, quote = b"", dialect.quote.encode()
    for chunk in chunks:
        stop = after_last_line(chunk, len(chunk) - tail)
        if stop and not (quote and (quote in chunk or quote in rest)):
            (data, count), rest = joined_lines(rest, memoryview(chunk)[:stop]), chunk[stop:]
        else:
            rest += chunk
            stop = _after_last_row(rest[: after_last_line(rest, len(rest) - tail)], dialect)
            data, rest = rest[:stop], rest[stop:]
            count = line_count(data)
        if data:
            yield Piece(data, line, count, False)
            line += count
        else:
            _check_row_length(len(rest) - tail - PIECE_BYTES, line, file)
    # DOS programs end a file with Ctrl-Z.
    yield Piece(rest.removesuffix(b"\x1a"), line, line_count(rest), True)


def after_last_line(data: bytes, limit: int) -> int:
    """Just past the last line end before `limit`, or 0."""
    limit = max(min(limit, len(data) - 1), 0)
    feed = data.rfind(b"\n", 0, limit)
    end = max(feed, data.rfind(b"\r", feed + 1, limit))
    return end + 1 + data.startswith(b"\r\n", end) if end >= 0 else 0


def _after_last_row(lines: bytes, dialect: Dialect) -> int:
    quoted = quoted_stretches(lines, dialect)
    # A quote that stays open for longer than any row is a stray one, and is reported as that.
    if quoted.unclosed is None or len(lines) - quoted.unclosed > LONGEST_ROW // 2:
        return len(lines)
    ends = quoted.outside(np.flatnonzero(line_ends(lines[: quoted.unclosed])))
    return int(ends[-1]) + 1 if len(ends) else 0


def _row_ends(data: bytes, options: Options, *, is_whole: bool = False) -> Index:
    """The line ends that are not within a quoted cell, while the delimiter is still unknown."""
    ends = np.flatnonzero(line_ends(data)[:-1])
    for delimiter in [options.delimiter] if options.delimiter else ",;\t| ":
        quoted = quoted_stretches(data, Dialect(delimiter, options.likely_quote))
        is_open = quoted.unclosed is not None
        if len(quoted.broken) > is_open or not (len(quoted.bounds) or is_open):
            continue
        if quoted.unclosed is None:
            return quoted.outside(ends)
        # A quote that stays open for longer than any row is a stray one.
        if not is_whole and len(data) - quoted.unclosed <= LONGEST_ROW // 2:
            return quoted.outside(ends[ends < quoted.unclosed])
    return ends


def _first_rows(data: bytes, ends: Index) -> bytes:
    count = max(_HEAD_ROWS, int(np.searchsorted(ends, _HEAD_BYTES)))
    return data[: ends[:count][-1] + 1]


class TextFile:
    """Reads a file's head at once, and the rest piece by piece."""

    def __init__(
        self,
        file: File,
        options: Options,
        advance: Advance = ignore,
        known: TableLayout | None = None,
    ) -> None:
        self.file, self.decoder = file, Decoder(options, file.path)
        self._source = UntilDamage(open_unpacked(file, advance=advance))
        try:
            self._chunks = self.decoder.decoded(self._stored_chunks())
            self._start, head = self._head(options)
            is_whole = len(head) == len(self._start)
            if is_whole and self._source.failure:
                head = head[: after_last_line(head + b" ", len(head))]
            self.head, self.is_all_head = head, is_whole
            self.layout = known or layout_of(head, is_whole, options, file.path)
            if self._source.failure and not self.layout.names:
                raise self._source.failure
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._source.stream.close()

    def _stored_chunks(self) -> Iterator[bytes]:
        """Ends at damage, which is raised once the rows before it have been given."""
        return iter(partial(self._source.read, PIECE_BYTES), b"")

    def _head(self, options: Options) -> tuple[bytes, bytes]:
        """What has been read, and the whole rows at its start from which to guess."""
        start, size = b"", _HEAD_BYTES
        for chunk in self._chunks:
            start += chunk
            while size < len(start):
                ends = _row_ends(start[: size + 1], options)
                if len(ends) >= _HEAD_ROWS or (len(ends) > 1 and size > LONGEST_ROW // 8):
                    return start, _first_rows(start, ends)
                _check_row_length(size - int(ends.max(initial=0)), len(ends) + 1, self.file.path)
                size += size // 2
        ends = _row_ends(start, options, is_whole=True) if size > _HEAD_BYTES else NO_ROWS
        is_long = len(ends) > _HEAD_ROWS
        return start, _first_rows(start, ends) if is_long else start.removesuffix(b"\x1a")

    def pieces(self, token: Any = None) -> Generator[Piece, None, None]:
        """The rows after the header, or from a piece whose `token_of` is given."""
        layout = self.layout
        if not layout.names:
            return
        offset, line = layout.data_offset, layout.data_line
        chunks: Iterator[bytes] = chain([self._start[offset:]], self._chunks)
        self._start = b""
        if token is not None:
            offset, line, self.decoder.encoding = token
            self.close()
            self._source = UntilDamage(open_unpacked(self.file))
            skip_to(self._source.stream, offset + self.decoder.mark_size)
            chunks = self.decoder.decoded(self._stored_chunks(), from_start=False)
        tail = TAIL_BYTES + _BYTES_PER_FOOTER_ROW * (layout.options.skip_footer or 0)
        for piece in _cut_into_pieces(chunks, layout.dialect, line, tail, layout.file):
            if piece.is_last and self._source.failure:
                whole = piece.data[: after_last_line(piece.data + b" ", len(piece.data))]
                yield replace(piece, data=whole, offset=offset, is_last=False)
                line = piece.first_line + piece.line_count
                self._source.failure.add_note(f"It can be read up to line {line - 1:,}.")
                raise self._source.failure
            yield replace(piece, offset=offset)
            offset += len(piece.data)

    def token_of(self, piece: Piece) -> Any:
        """None for an encoding in which offsets are not those of UTF-8."""
        encoding = self.decoder.encoding
        return (piece.offset, piece.first_line, encoding) if encoding in (None, "utf-8") else None
