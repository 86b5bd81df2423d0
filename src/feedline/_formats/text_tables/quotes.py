"""Finds the quoted stretches of a text, inside which delimiters and line ends are content."""

import re
from dataclasses import dataclass

import numpy as np

from feedline._core.indexing import NO_ROWS
from feedline._core.structure import Index
from feedline._formats.text_tables.options import ALIGNED, SPACES


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str = '"'

    @property
    def is_spaced(self) -> bool:
        return self.delimiter in (SPACES, ALIGNED)

    @property
    def is_long(self) -> bool:
        """Whether the delimiter is several signs, such as `::`."""
        return len(self.delimiter) > 1 and not self.is_spaced

    @property
    def separator(self) -> str:
        """What stands between the cells of a tidied row."""
        if self.is_long or self.delimiter == "\n":
            return "\x1f"
        return "\t" if self.is_spaced else self.delimiter

    @property
    def blanks(self) -> bytes:
        return b" " if self.delimiter == "\t" else b" \t"

    def shortened(self, data: bytes) -> bytes:
        """With each long delimiter as a separator and blanks, so that no byte moves."""
        long = self.delimiter.encode()
        return data.replace(long, self.separator.encode().ljust(len(long)))


@dataclass(frozen=True)
class Quoted:
    bounds: Index
    """Each stretch's opening quote, then its closing one."""
    broken: Index
    """The quotes that open a cell, but are not closed at the end of one."""
    unclosed: int | None = None
    """The first of those that more text could still close."""

    def outside(self, positions: Index) -> Index:
        if not len(self.bounds):
            return positions
        return np.compress(np.searchsorted(self.bounds, positions) % 2 == 0, positions)


def quoted_stretches(data: bytes, dialect: Dialect) -> Quoted:
    """`data` starts at a row. As in pyarrow, a quote within a cell (5" disk) is content."""
    quote = dialect.quote.encode()
    if not quote or quote not in data:
        return Quoted(NO_ROWS, NO_ROWS)
    edges = b"\r\n" + (dialect.blanks if dialect.is_spaced else dialect.delimiter.encode())
    if dialect.is_long:
        data, edges = dialect.shortened(data), b"\r\n" + dialect.separator.encode()
    text = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    quotes = np.flatnonzero(text == quote[0])
    allowed = np.zeros(256, bool)
    allowed[list(edges + quote)] = True
    if allowed[text[quotes[::2] - 1]].all() and allowed[text[quotes[1::2] + 1]].all():
        if len(quotes) % 2 == 0:
            return Quoted(quotes - 1, NO_ROWS)
        # The odd quote is the last to open a cell, which need not be the last of all.
        opening = quotes[::2][text[quotes[::2] - 1] != quote[0]][-1:]
        return Quoted(quotes[quotes < opening[0]] - 1, opening - 1, int(opening[0]) - 1)
    return _one_by_one(data, re.escape(quote), re.escape(edges), dialect)


def _one_by_one(data: bytes, quote: bytes, edges: bytes, dialect: Dialect) -> Quoted:
    padding = b"" if dialect.is_spaced else b"[%s]*+" % dialect.blanks
    opening = re.compile(b"(?<![^%s])%s%s" % (edges, padding, quote))
    closing = re.compile(b"(?:[^Q]++|QQ)*+(Q)".replace(b"Q", quote))
    cell_end = re.compile(b"%s(?![^%s])" % (padding, edges))
    bounds: list[int] = []
    broken, unclosed, position = [], None, 0
    while opened := opening.search(data, position):
        position = opened.end()
        closed = closing.match(data, position)
        if closed and cell_end.match(data, closed.end()):
            bounds += position - 1, closed.start(1)
            position = closed.end()
        else:
            broken.append(position - 1)
            unclosed = position - 1 if closed is None and unclosed is None else unclosed
    return Quoted(np.array(bounds, np.int64), np.array(broken, np.int64), unclosed)
