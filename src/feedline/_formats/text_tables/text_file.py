"""One open file: its layout, and its text in pieces."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline._core.structure import Index
from feedline._formats.text_tables import pieces
from feedline._formats.text_tables.encoding import Decoder
from feedline._formats.text_tables.layout import Layout, layout_of
from feedline._formats.text_tables.options import Options
from feedline._formats.text_tables.pieces import Piece, after_last_line, check_row_length
from feedline._formats.text_tables.quotes import Dialect, quoted_stretches
from feedline._kernels.text import line_ends
from feedline._storage.compression import open_unpacked, skip_to
from feedline._storage.files import File
from feedline._storage.progress import Advance, ignore
from feedline._storage.until_damage import UntilDamage

_HEAD_BYTES, _HEAD_ROWS = 48 << 10, 24
_BYTES_PER_FOOTER_ROW = 4 << 10


def _row_ends(data: bytes, options: Options) -> Index:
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
        if len(data) - quoted.unclosed <= pieces.LONGEST_ROW // 2:
            return quoted.outside(ends[ends < quoted.unclosed])
    return ends


class TextFile:
    """Reads a file's head at once, and the rest piece by piece."""

    def __init__(
        self, file: File, options: Options, advance: Advance = ignore, known: Layout | None = None
    ) -> None:
        self.file, self.decoder = file, Decoder(options, file.path)
        self._source = UntilDamage(open_unpacked(file, advance=advance))
        try:
            self._chunks = self.decoder.decoded(self._stored_chunks())
            self._start, head = self._head(options)
            is_whole = len(head) == len(self._start)
            if is_whole and self._source.failure:
                head = head[: after_last_line(head + b" ", len(head))]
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
        return iter(partial(self._source.read, pieces.PIECE_BYTES), b"")

    def _head(self, options: Options) -> tuple[bytes, bytes]:
        """What has been read, and the whole rows at its start from which to guess."""
        start, size = b"", _HEAD_BYTES
        for chunk in self._chunks:
            start += chunk
            while size < len(start):
                ends = _row_ends(start[: size + 1], options)
                if len(ends) >= _HEAD_ROWS or (len(ends) > 1 and size > pieces.LONGEST_ROW // 8):
                    return start, start[: ends[-1] + 1]
                check_row_length(size - int(ends.max(initial=0)), len(ends) + 1, self.file.path)
                size += size // 2
        return start, start.removesuffix(b"\x1a")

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
        tail = pieces.TAIL_BYTES + _BYTES_PER_FOOTER_ROW * (layout.options.skip_footer or 0)
        for piece in pieces.cut_into_pieces(chunks, layout.dialect, line, tail, layout.file):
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
