"""Judges the end of a file: tells a footer from the last rows, and notices a cut last cell."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

from feedline._formats.text_tables.layout import TableLayout
from feedline._formats.text_tables.records import (
    Look,
    Profile,
    Row,
    ambiguous,
    grouping_pattern,
    shown,
)

MOST_FOOTER_ROWS = 40

_TOTAL = (
    r"(?:totals?|totale|totaal|sum|summe|summa|suma|somme|gesamt\w*|insgesamt|итого|всего|"
    r"合计|合計|总计)"
)
_SURELY_TOTAL = re.compile(rf"(?:grand ?|sub[- ]?){_TOTAL}:?|{_TOTAL}:", re.IGNORECASE)
_PERHAPS_TOTAL = re.compile(rf"{_TOTAL}\b.*|.* total|(?:all|overall):?", re.IGNORECASE)
_MEAN = re.compile(r"(?:mean|average|avg):?", re.IGNORECASE)
_STATISTIC = re.compile(
    rf"(?:{_TOTAL}|all|overall|mean|average|avg|median|min|max|count|std|end|eof):?", re.IGNORECASE
)
_CAPTION = re.compile(
    r"(?P<sure>(?:sources?|notes?|quelle|fuente|total\w*|rows|records)\b[\w ]{0,12}:|©|\(c\) "
    r"|(?:generated|exported|downloaded|created|printed|updated) (?:on|at|by|from|with)\b"
    r"|[(\[]\d[\d,.]* (?:rows?|records?)\b|end of (?:report|file|data|table|list)|```|[-=_*]{3,})"
    r"|copyright |\d[\d,.]* (?:rows?|records?)\b|end of |\*+ ?\w",
    re.IGNORECASE,
)
# Fewer rows than this say too little about the sums of a whole file.
_ENOUGH_OF_A_PART = 20
_FEWEST_ABOVE = 8
_NUMBER = re.compile(r"[-+]?[0-9]+((?:[.,][0-9]*(?:[eE][-+]?[0-9]*)?)?)")
_PADDED = re.compile(r"[.,][0-9]*0(?:$|[eE])")
_AS_FORM = str.maketrans("123456789-", "000000000+")

_Column = tuple[float, list[float]]
"""A value of the last row, and the numbers above it."""


class FooterSearch:
    """Finds the captions, notes and totals that end a file.

    `all_rows` gives the rows of the file's last piece, which `is_whole` if it has no other.
    """

    def __init__(
        self, all_rows: Callable[[], list[Row]], is_whole: bool, profile: Profile, file: str
    ) -> None:
        self.all_rows, self.is_whole, self.profile, self.file = all_rows, is_whole, profile, file

    def length(self, rows: list[Row]) -> int:
        """How many of these last rows are the footer."""
        gaps_are_rare = sum(row.after_gap for row in rows) <= max(3, len(rows) // 4)
        length, doubt = 0, None
        for count, row in enumerate(reversed(rows), 1):
            verdict = self._is_total(row)
            if verdict is False:
                verdict = self._is_caption(row, row.after_gap and gaps_are_rare)
            if verdict is None and length == count - 1:
                doubt = row, count
            # Loose lines may follow a caption that stands apart, but not one that touches the data.
            elif verdict and (length == count - 1 or row.after_gap):
                length, doubt = count, None
            elif not verdict and not self._is_loose(row):
                break
        if doubt is not None:
            row, count = doubt
            readings = "may be a row, or a total or a note below the table"
            cure = f"skip_footer={count - 1} to keep it, or skip_footer={count} to drop it"
            raise ambiguous(self.file, row.line, ", ".join(row.filled), readings, cure)
        return length

    def _is_total(self, row: Row) -> bool | None:
        """None where that cannot be told."""
        profile = self.profile
        words = [i for i, cell in enumerate(row.cells) if profile.look(cell) is Look.WORD]
        if len(words) != 1 or words[0] >= profile.width or not profile.typed:
            return False
        column, label = words[0], row.cells[words[0]]
        if any(row.cells[:column]):
            return False
        if _SURELY_TOTAL.fullmatch(label):
            return True
        if column in profile.typed:
            return bool(_STATISTIC.fullmatch(label))
        is_mean = _MEAN.fullmatch(label)
        if (
            not (is_mean or _PERHAPS_TOTAL.fullmatch(label))
            or profile.columns[column].count(label) > 1
        ):
            return False
        if any(profile.looks[i] is not Look.NUMBER for i in profile.values(row)):
            return False
        # Among names it may be one, as the company Total is, so its numbers decide.
        above = [r for r in self.all_rows() if r.index < row.index and r.fits(profile.width)]
        has_subtotals = any(re.search(_TOTAL, r.cells[column], re.IGNORECASE) for r in above)
        if is_mean and above and _PERHAPS_TOTAL.fullmatch(above[-1].cells[column]):
            above.pop()
        readings = [self._columns(row, above, mark) for mark in profile.options.decimal or ".,"]
        if is_mean:
            return any(pairs and all(_is_mean(*pair) for pair in pairs) for pairs in readings)
        verdicts = [self._sums_up(pairs, len(above), has_subtotals) for pairs in readings]
        if True in verdicts:
            return True
        is_bare = re.fullmatch(_TOTAL, label, re.IGNORECASE)
        if is_bare and any(pairs and all(n == [v] for v, n in pairs) for pairs in readings):
            return True
        return None if is_bare and above and None in verdicts else False

    def _columns(self, row: Row, above: list[Row], decimal: str) -> list[_Column]:
        return [
            (value, numbers)
            for i in self.profile.values(row)
            if any(numbers := _numbers([other.cells[i] for other in above], decimal))
            for value in _numbers([row.cells[i]], decimal)
        ]

    def _sums_up(self, columns: list[_Column], rows: int, has_subtotals: bool) -> bool | None:
        """Whether the values are their columns' sums. None if they are only like a total."""
        if not self.is_whole and rows < _ENOUGH_OF_A_PART:
            return None
        sums = alike = 0
        for value, numbers in columns:
            total, low, high = sum(numbers), min(numbers), max(numbers)
            if self.is_whole:
                is_sum = _is_near(value, total) or (has_subtotals and _is_near(value, total / 2))
            else:
                is_sum = low >= 0 and value >= total
            alike += is_sum or _is_mean(value, numbers)
            if is_sum and len(numbers) > 1 and not low <= value <= high:
                sums += 1
                if low >= 0 and value > 2 * high:  # No chance, unlike the 3 below a 1 and a 2.
                    return True
        if sums and alike > len(columns) / 2:
            return True
        bound = sum if self.is_whole else max
        are_beyond = all(abs(value) > bound(map(abs, numbers)) for value, numbers in columns)
        return None if sums or are_beyond or alike == len(columns) else False

    def _is_loose(self, row: Row) -> bool:
        """Whether it starts with a word, and lacks the shape or the values of a row."""
        profile = self.profile
        if not row.filled or profile.look(row.filled[0]) is not Look.WORD:
            return False
        if not row.fits(profile.width):
            return True
        return len(row.filled) == 1 or (bool(profile.typed) and not profile.values(row))

    def _is_caption(self, row: Row, stands_apart: bool) -> bool | None:
        """None where that cannot be told."""
        profile, text = self.profile, " ".join(row.filled)
        fits, caption = row.fits(profile.width), _CAPTION.match(text)
        if profile.width == 1 and not profile.typed:
            return text == "```"
        if fits and not profile.misfits(row):
            return self._is_padded_caption(row, caption, stands_apart)
        if caption and not (fits and len(profile.values(row)) > 1):
            return 0 in profile.typed or self._is_loose(row)
        if not self._is_loose(row) or not re.search(r"[^\W\d]{3}", text):
            return False
        words = sum(profile.look(word) is Look.WORD for word in text.split())
        if 0 in profile.typed:
            if fits and len(row.filled) == words == profile.width:
                return stands_apart and profile.width == 1
            has_text = any(row.cells[i] for i in range(row.reach) if i not in profile.typed)
            is_repeated = len(set(row.filled)) == 1 < len(row.filled)
            if fits and not stands_apart and words >= 2 and (has_text or is_repeated):
                return None
            # A row that was cut starts with a number or a date, or with a part of one.
            return stands_apart or (words >= 2 and words > len(profile.values(row)))
        if len(row.filled) > 1 and profile.values(row):
            return False
        return stands_apart or (not fits and self._is_long(row))

    def _is_padded_caption(
        self, row: Row, caption: re.Match[str] | None, stands_apart: bool
    ) -> bool | None:
        """A spreadsheet pads a note with separators, and it then reads as a row with gaps."""
        if not self._is_loose(row):
            return False
        if len(row.filled) > 1:  # Unless the note itself holds the delimiter.
            return None if caption and caption["sure"] and row.reach == len(row.filled) else False
        holds_prose = any(len(cell.split()) > 3 for cell in self._column_of(row)[:-1])
        if caption and caption["sure"] and not holds_prose:
            return True
        if not row.cells[0]:
            return False
        is_sentence = len(row.filled[0].split()) >= 4 and not holds_prose
        is_heading = row.filled[0].lower().rstrip(":") in ("note", "notes", "source", "sources")
        if stands_apart:
            return True if caption or is_heading or is_sentence or self._is_long(row) else None
        return None if caption or (self.profile.typed and self._is_long(row)) else False

    def _column_of(self, row: Row) -> list[str]:
        """Cells of the column in which this row's text starts."""
        return self.profile.columns[min(row.cells.index(row.filled[0]), self.profile.width - 1)]

    def _is_long(self, row: Row) -> bool:
        """Whether its first cell is a sentence, and far longer than the others of its column."""
        lengths = sorted(map(len, self._column_of(row))) or [0]
        return len(row.filled[0].split()) >= 4 and len(row.filled[0]) > 2 * lengths[-2:][0]


def _numbers(cells: list[str], decimal: str) -> list[float]:
    found = []
    for cell in cells:
        plain = re.sub(grouping_pattern(decimal), "", cell)
        with suppress(ValueError):
            found.append(float(plain.replace(",", ".").replace("\u2212", "-")))
    return [number for number in found if math.isfinite(number)]


def _is_mean(value: float, numbers: list[float]) -> bool:
    return _is_near(value, sum(numbers) / len(numbers))


def _is_near(value: float, other: float) -> bool:
    """Rounded parts need not add up exactly."""
    return math.isclose(value, other, rel_tol=0.01)


def cut_cell(above: Row, last: Row, layout: TableLayout) -> str | None:
    """A message if `last`, which no line end closes, has fewer decimals than its column.

    Only a writer that pads with zeros, as "%.6f" and "%.18e" do, is sure to give all the same.
    """
    if len(last.cells) != layout.width or not above.fits(layout.width):
        return None
    others = [*layout.profile.columns[-1], above.cells[layout.width - 1]]
    form, usual = _form(last.cells[-1]), _form(others[0])
    if form is None or usual is None or form == usual or not usual.startswith(form):
        return None
    if len(others) < _FEWEST_ABOVE or not any(map(_PADDED.search, others)):
        return None
    if any(_form(cell) != usual for cell in others):
        return None
    return (
        f"Line {last.line:,} of {layout.file} seems cut short: the file ends in "
        f"{shown(last.cells[-1])}, and the numbers above are written like {shown(others[-1])}.\n"
        "  Copy the file again, or leave the line out with skip_footer=1. If it is whole, add a "
        "line end."
    )


def _form(cell: str) -> str | None:
    """What follows a number's whole part, with all digits alike."""
    return match[1].translate(_AS_FORM) if (match := _NUMBER.fullmatch(cell)) else None
