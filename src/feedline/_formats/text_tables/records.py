"""Splits untidy text into records and cells, and tells what kind of value a cell seems to hold.

The patterns for cells serve both Python's `re` and pyarrow.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import pairwise, zip_longest

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.positions import NO_ROWS
from feedline._core.structure import Array, Index
from feedline._formats.text_tables.options import ALIGNED, SPACES, AmbiguityError, Options
from feedline._kernels.text import line_ends

_LF, _CR = 10, 13
MISSING_MARKS = frozenset(
    [
        *("", "?", "-", "--", "\u2013", "\u2014", ".", "..", "\\N", "#N/A", "#NA", "<NA>"),
        *("NA", "na", "N/A", "n/a", "N.A.", "n.a.", "NULL", "null", "Null", "None"),
        *("NaN", "nan", "NAN", "-nan", "-NaN", "missing"),
    ]
)
"""What stands for no value in a column that otherwise holds numbers."""

_SPACERS = " \u00a0\u202f\u2009'\u2019"


@dataclass(frozen=True)
class Dialect:
    """The signs that part a file's cells and quote them."""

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
    """Where a text's quoted stretches lie. In them, delimiters and line ends are content."""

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


@dataclass(frozen=True)
class Row:
    """One record, for the few at the head and foot of a file that are looked at singly."""

    index: int
    line: int
    cells: list[str]
    after_gap: bool
    """Whether an empty row lies just above it."""

    @cached_property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def text(self) -> str:
        return ", ".join(self.cells)

    @property
    def reach(self) -> int:
        """How many cells it has, without the empty ones at its end."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1]), 0)

    def fits(self, width: int) -> bool:
        return self.reach <= width <= len(self.cells)


class Records:
    """Text without the blanks around its cells, with one separator between them and LF after."""

    def __init__(self, data: bytes, dialect: Dialect, first_line: int = 1) -> None:
        self.data = data if data.endswith((b"\n", b"\r")) else data + b"\n"
        self.dialect = dialect
        quoted = quoted_stretches(self.data, dialect)
        all_ends = np.flatnonzero(line_ends(self.data))
        ends = quoted.outside(all_ends)
        self.raw_starts = np.concatenate([[0], ends + 1])
        """Where each record starts in `data`, and then where the last one ends."""
        self.lines = first_line + np.searchsorted(all_ends, self.raw_starts[:-1])
        self.is_broken = np.zeros(len(ends), bool)
        self.is_broken[np.searchsorted(ends, quoted.broken)] = True
        self.text, self.ends, self.separators = self._tidied(quoted, ends)
        self.starts = np.concatenate([[0], self.ends[:-1] + 1])
        self.separators_before = np.searchsorted(self.separators, self.starts)
        self.widths = np.searchsorted(self.separators, self.ends) - self.separators_before + 1

    def __len__(self) -> int:
        return len(self.ends)

    def _tidied(self, quoted: Quoted, ends: Index) -> tuple[Array, Index, Index]:
        dialect, separator = self.dialect, ord(self.dialect.separator)
        text = np.frombuffer(self.data, np.uint8).copy()
        if dialect.is_long:
            short = np.frombuffer(dialect.shortened(self.data), np.uint8)
            changed = quoted.outside(np.flatnonzero(short != text))
            text[changed] = short[changed]
        text[ends] = _LF
        blank = text == _CR
        for byte in dialect.blanks:
            blank |= text == byte
        edges = np.flatnonzero(np.diff(blank, prepend=False, append=False))
        firsts = quoted.outside(edges[::2])
        stops = edges[1::2] if not len(quoted.bounds) else quoted.outside(edges[1::2] - 1) + 1
        # Before the first byte lies, to NumPy, the last one, which is a line end.
        before, after = text[firsts - 1], text[stops]
        dropped = (before == _LF) | (after == _LF)
        if dialect.is_spaced:
            parts = ~dropped
            if dialect.delimiter == ALIGNED:
                parts &= (stops - firsts > 1) | (text[firsts] == separator)
            separators = firsts[parts]
            text[separators] = separator
            firsts = firsts + parts
            dropped |= parts & (firsts < stops)
        else:
            dropped |= (before == separator) | (after == separator)
            separators = quoted.outside(np.flatnonzero(text == separator))
        if not dropped.any():
            return text, ends, separators
        firsts, stops = firsts[dropped], stops[dropped]
        gone = np.concatenate([[0], np.cumsum(stops - firsts)])
        moved = [at - gone[np.searchsorted(stops, at, "right")] for at in (ends, separators)]
        return _without(text, firsts, stops), moved[0], moved[1]

    def _content(self, starts: Index, stops: Index, separators: Index) -> Array:
        """Whether these stretches hold more than separators and empty quotes."""
        rest = stops - starts - separators
        filled: Array = rest > 0
        if self.dialect.quote:
            suspects = filled & (rest <= 2 * (separators + 1)) & (rest % 2 == 0)
            if suspects.any():
                is_quote = self.text == ord(self.dialect.quote)
                quotes = np.flatnonzero(is_quote)
                count = np.searchsorted(quotes, stops) - np.searchsorted(quotes, starts)
                filled &= ~(suspects & (count == rest))
        return filled

    @cached_property
    def is_empty(self) -> Array:
        """A lone `""` is not: that is how a table of one column writes a missing value."""
        is_lone = (self.widths == 1) & (self.ends > self.starts)
        empty: Array = ~(is_lone | self._content(self.starts, self.ends, self.widths - 1))
        return empty

    def _cuts(self, width: int) -> Index:
        """Where each record's cell number `width` ends."""
        cuts, long = self.ends.copy(), self.widths > width
        cuts[long] = self.separators[self.separators_before[long] + width - 1]
        return cuts

    def fit(self, width: int) -> Array:
        """Which have `width` cells, and nothing but empty ones after those."""
        excess = self._content(self._cuts(width), self.ends, np.maximum(self.widths - width, 0))
        fits: Array = (self.widths >= width) & ~excess & ~self.is_broken
        return fits

    def starting_with(self, prefix: bytes) -> Index:
        found = np.flatnonzero(self.ends - self.starts >= len(prefix))
        for offset, byte in enumerate(prefix):
            found = found[self.text[self.starts[found] + offset] == byte]
        return found

    def joined(self, chosen: Array, width: int) -> bytes:
        """The first `width` cells of the chosen records."""
        firsts = np.where(chosen, self._cuts(width), self.starts)
        return _without(self.text, firsts, self.ends + ~chosen).tobytes()

    def tidy(self, index: int) -> bytes:
        return self.text[self.starts[index] : self.ends[index]].tobytes()

    def raw(self, index: int) -> str:
        data = self.data[self.raw_starts[index] : self.raw_starts[index + 1]]
        return data.decode(errors="replace").strip()

    def rows(self, indices: Index) -> list[Row]:
        return [
            Row(i, int(self.lines[i]), self._cells(i), i > 0 and bool(self.is_empty[i - 1]))
            for i in indices.tolist()
        ]

    def _cells(self, index: int) -> list[str]:
        data, quote = self.tidy(index), self.dialect.quote
        if not quote or quote.encode() not in data:
            return data.decode(errors="replace").split(self.dialect.separator)
        first = self.separators_before[index]
        inner = (self.separators[first : first + self.widths[index] - 1] - self.starts[index]) + 1
        bounds = [0, *inner.tolist(), len(data) + 1]
        cells = (data[a : b - 1].decode(errors="replace") for a, b in pairwise(bounds))
        in_quotes = re.compile(f"{re.escape(quote)}(.*){re.escape(quote)}", re.DOTALL).fullmatch
        return [m[1].replace(2 * quote, quote) if (m := in_quotes(c)) else c for c in cells]


def _without(text: Array, firsts: Index, stops: Index) -> Array:
    if (firsts == stops).all():
        return text
    bounds = np.concatenate([[0], np.column_stack([firsts, stops]).ravel(), [len(text)]])
    kept: Array = text[np.repeat(np.arange(len(bounds) - 1) % 2 == 0, np.diff(bounds))]
    return kept


def number_pattern(decimal: str) -> str:
    """A number with this decimal mark, whose thousands may be set apart by the other one."""
    other = "," if decimal == "." else "."
    grouped = f"[1-9][0-9]{{0,2}}(?:(?:[{other}][0-9]{{3}})+|(?:[{_SPACERS}][0-9]{{3}})+)"
    digits = f"(?:(?:[0-9]+|{grouped})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return f"^[-+\u2212]?(?:{digits}(?:[eE][-+]?[0-9]+)?|(?i:inf|infinity|nan))$"


def grouping_pattern(decimal: str) -> str:
    return f"[{',' if decimal == '.' else '.'}{_SPACERS}]"


_NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|gmt|[-+]\d\d:?\d*))?"
_DATE = re.compile(
    rf"(?:\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}|\d{{4}}[-/]\d\d|(?:\d{{1,2}}[- ])?{_MONTH}"
    rf"(?: \d{{1,2}},?)?[- ]\d{{2,4}})(?:[ t]{_TIME})?|{_TIME}",
    re.IGNORECASE,
)


class Look(Enum):
    """The kind of value that a cell seems to hold."""

    MISSING = "missing"
    NUMBER = "number"
    DATE = "date"
    TRUTH = "true or false"
    WORD = "word"


@lru_cache(maxsize=4096)
def _look_of_short(cell: str) -> Look:
    if cell in MISSING_MARKS:
        return Look.MISSING
    if _NUMBER.match(cell):
        return Look.NUMBER
    if cell.lower() in ("true", "false"):
        return Look.TRUTH
    return Look.DATE if _DATE.fullmatch(cell) else Look.WORD


def look_of(cell: str) -> Look:
    return _look_of_short(cell.strip()) if len(cell) < 100 else Look.WORD


class Profile:
    """What the columns of some rows mostly look like, to tell data from the lines around it."""

    def __init__(self, rows: Sequence[Row], width: int, options: Options) -> None:
        self.width, self.options = width, options
        cells = zip_longest([""] * width, *(row.cells[:width] for row in rows), fillvalue="")
        self.columns = [[cell for cell in column if cell] for column in cells]
        self.looks = [self._usual_look(column) for column in self.columns]
        self.typed = [i for i, look in enumerate(self.looks) if look not in (Look.WORD, None)]

    def look(self, cell: str) -> Look:
        return Look.MISSING if cell in self.options.missing else look_of(cell)

    def _usual_look(self, column: list[str]) -> Look | None:
        if self.options.numbers_only:
            return Look.NUMBER
        counts = Counter(map(self.look, column[:: 1 + len(column) * self.width // 2000]))
        del counts[Look.MISSING]
        if not counts:
            return None
        words = counts.pop(Look.WORD, 0)
        is_typed = counts and words <= max(1, counts.total() / 10)
        return counts.most_common(1)[0][0] if is_typed else Look.WORD

    def values(self, row: Row) -> list[int]:
        """The columns of numbers or dates in which this row has one too."""
        cells = row.cells
        return [i for i in self.typed if i < len(cells) and self.look(cells[i]) is self.looks[i]]

    def misfits(self, row: Row) -> list[int]:
        """The columns of numbers or dates in which this row has a word, or a date for a number."""
        looks = ((i, self.look(row.cells[i])) for i in self.typed if i < len(row.cells))
        return [i for i, look in looks if look in (Look.WORD, Look.DATE) and look != self.looks[i]]


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def ambiguous(file: str, line: int, text: str, readings: str, cure: str) -> AmbiguityError:
    return AmbiguityError(
        f"{file} is ambiguous: line {line:,}, {shown(text)}, {readings}.\n  Pass {cure}."
    )
