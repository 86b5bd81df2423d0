"""What a single cell looks like. The patterns serve both Python's `re` and pyarrow."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from itertools import zip_longest

from feedline._formats.text_tables.options import Options
from feedline._formats.text_tables.records import Row

MISSING_MARKS = frozenset(
    [
        *("", "?", "-", "--", "\u2013", "\u2014", ".", "..", "\\N", "#N/A", "#NA", "<NA>"),
        *("NA", "na", "N/A", "n/a", "N.A.", "n.a.", "NULL", "null", "Null", "None"),
        *("NaN", "nan", "NAN", "-nan", "-NaN", "missing"),
    ]
)
"""What stands for no value in a column that otherwise holds numbers."""

_SPACERS = " \u00a0\u202f\u2009'\u2019"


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
