"""Parses a piece into text columns, and sets apart damage, a footer and other lines."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from feedline._core.structure import Array, Index
from feedline._formats.text_tables.layout import LeftOut, TableLayout, asked_to_skip
from feedline._formats.text_tables.options import ALIGNED, SPACES, AmbiguityError
from feedline._formats.text_tables.records import (
    Look,
    Records,
    Row,
    ambiguous,
    grouping_pattern,
    shown,
)
from feedline._formats.text_tables.text_file import Piece
from feedline._kernels.text import is_utf8
from feedline.errors import DataError

_SPREADSHEET_ERROR = re.compile(rb"#(?:N/?A\b|[A-Z/0]+[!?]|#+(?:[,;\t]|$)(?<=[,;\t]))")
_MOST_FOOTER_ROWS = 40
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


@dataclass
class Omissions:
    """The lines that were left out: how many for each reason, and the first few."""

    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, list[LeftOut]] = field(default_factory=dict)

    def add(self, why: str, count: int, firsts: list[LeftOut]) -> None:
        if count:
            self.counts[why] = self.counts.get(why, 0) + count
            self.firsts[why] = [*self.firsts.get(why, []), *firsts][:5]

    def absorb(self, other: "Omissions") -> None:
        for why, count in other.counts.items():
            self.add(why, count, other.firsts[why])


@dataclass
class Tidied:
    """The sound rows of a piece, as text that pyarrow can parse."""

    data: bytes
    lines: Index
    """The line on which each row of `data` starts."""
    omissions: Omissions = field(default_factory=Omissions)
    damage: dict[int, str] = field(default_factory=dict)
    """A message for each damaged line."""


def tidied(piece: Piece, layout: TableLayout) -> Tidied:
    if not piece.data:
        return Tidied(b"", np.empty(0, np.int64))
    records = Records(piece.data, layout.dialect, piece.first_line)
    keep, fits, omissions = np.ones(len(records), bool), records.fit(layout.width), Omissions()

    def leave_out(why: str, which: Array | list[int]) -> None:
        indices = np.arange(len(records))[which]
        indices = indices[keep[indices]]
        keep[indices] = False
        firsts = [LeftOut(int(records.lines[i]), why, records.raw(i)) for i in indices[:5]]
        omissions.add(why, len(indices), firsts)

    leave_out("on request", asked_to_skip(records.lines, layout.options))
    leave_out("as empty", records.is_empty)
    leave_out("as comments", _comments(records, fits, layout))
    copies = _copies(records, layout.header_text) if layout.header_text else []
    leave_out("as the header again", copies)
    if layout.options.skip_footer is None:
        _check_one_table(records, keep, copies, piece, layout)
    if piece.is_last:
        leave_out("as a footer", _footer(records, np.flatnonzero(keep), piece, layout))
    damage = {i: _misshapen(records, i, layout) for i in np.flatnonzero(keep & ~fits).tolist()}
    is_open = piece.is_last and not piece.data.endswith((b"\n", b"\r", b'"'))
    if is_open and len(records) > 1 and keep[-1] and fits[-1]:
        above, last = records.rows(np.arange(len(records))[-2:])
        if message := _cut_cell(above, last, layout):
            damage[last.index] = message
    for index in () if is_utf8(records.data) else np.flatnonzero(keep).tolist():
        if not is_utf8(records.tidy(index)):
            damage[index] = (
                f"Line {records.lines[index]:,} of {layout.file} is not UTF-8: "
                f"{shown(records.raw(index))}.\n"
                "  Mend the line, or name the file's encoding with encoding=."
            )
    keep[list(damage)] = False
    by_line = {int(records.lines[index]): message for index, message in damage.items()}
    return Tidied(records.joined(keep, layout.width), records.lines[keep], omissions, by_line)


def _comments(records: Records, fits: Array, layout: TableLayout) -> list[int]:
    given = layout.options.comment
    if given is not None:
        return records.starting_with(given.encode()).tolist() if given else []
    found = records.starting_with(b"#").tolist()
    if 0 in layout.profile.typed:
        return [i for i in found if not _SPREADSHEET_ERROR.match(records.tidy(i))]
    # Text may start with "#", so a line that has the shape of a row is one.
    starts_text = any(cell.startswith("#") for cell in layout.profile.columns[0])
    return [i for i in found if not fits[i] and (not starts_text or records.tidy(i)[1:2] == b" ")]


def _copies(records: Records, header: bytes) -> list[int]:
    alike = np.flatnonzero(records.ends - records.starts == len(header))
    alike = alike[records.text[records.starts[alike]] == header[0]]
    return [i for i in alike.tolist() if records.tidy(i) == header]


def _check_one_table(
    records: Records, keep: Array, copies: list[int], piece: Piece, layout: TableLayout
) -> None:
    """Looks for new names after an empty row, and for a title above the header's repeats."""
    after_gaps = np.flatnonzero(records.is_empty[:-1] & keep[1:]) + 1
    starts = sorted({*after_gaps.tolist(), *(copy - 1 for copy in copies if copy)})
    if not starts or layout.width == 1:
        return
    present = keep.copy()
    present[copies] = True
    indices = np.flatnonzero(present)
    # Where empty rows are many, they part no tables.
    for start in starts if len(starts) <= 40 else [*starts[:20], *starts[-20:]]:
        at = int(np.searchsorted(indices, start))
        rows = records.rows(indices[at : at + 3])
        if keep[start] and _starts_a_table(rows, copies, len(starts) <= 3, layout):
            cure = "Save each table in a file of its own."
            if piece.is_last:
                cure += f" To read the first alone, pass skip_footer={keep[start:].sum()}."
            raise AmbiguityError(
                f"A second table seems to start on line {rows[0].line:,} of {layout.file}, "
                f"{shown(records.raw(start))}.\n  {cure} If all is one table, pass skip_footer=0."
            )


def _starts_a_table(
    rows: list[Row], copies: list[int], gaps_are_rare: bool, layout: TableLayout
) -> bool:
    profile, first = layout.profile, rows[0]
    has_title = len(first.filled) == 1 and profile.look(first.filled[0]) is Look.WORD
    if len(rows) < 2 + has_title:
        return False
    names, data = rows[has_title : has_title + 2]
    if names.index in copies:
        return has_title and (first.after_gap or 0 in profile.typed)
    if not first.after_gap or len(names.filled) < 2 or names.reach != data.reach:
        return False
    are_words = all(profile.look(cell) is Look.WORD for cell in names.filled)
    has_numbers = any(profile.look(cell) is Look.NUMBER for cell in data.filled)
    misfits = len(profile.misfits(names))
    is_unlike = not names.fits(layout.width) or misfits > (0 if gaps_are_rare or has_title else 1)
    return are_words and has_numbers and is_unlike


def _footer(records: Records, kept: Index, piece: Piece, layout: TableLayout) -> Index:
    length, is_alone = layout.options.skip_footer, piece.first_line == layout.data_line
    if length is None:
        length = _FooterSearch(records, kept, is_alone, layout).length()
        length = 0 if is_alone and length == len(kept) else length
    elif length > len(kept) and not is_alone:
        raise DataError(
            f"The last {length:,} rows of {layout.file} are too long for skip_footer=.\n"
            "  Name their lines with skip_lines=[...] instead."
        )
    return kept[max(len(kept) - length, 0) :]


class _FooterSearch:
    """Finds the captions, notes and totals that end a file.

    `kept` are the rows of the file's last piece, which `is_whole` if it has no other.
    """

    def __init__(self, records: Records, kept: Index, is_whole: bool, layout: TableLayout) -> None:
        self.records, self.kept, self.is_whole = records, kept, is_whole
        self.profile, self.file = layout.profile, layout.file

    def length(self) -> int:
        """How many of the last rows are the footer."""
        rows = self.records.rows(self.kept[-_MOST_FOOTER_ROWS:])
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
        is_usual = profile.columns[column].count(label) > 1
        if is_usual or not (is_mean or _PERHAPS_TOTAL.fullmatch(label)):
            return False
        if any(profile.looks[i] is not Look.NUMBER for i in profile.values(row)):
            return False
        # Among names it may be one, as the company Total is, so its numbers decide.
        above = self.records.rows(self.kept[self.kept < row.index])
        above = [other for other in above if other.fits(profile.width)]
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


def _cut_cell(above: Row, last: Row, layout: TableLayout) -> str | None:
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


def _misshapen(records: Records, index: int, layout: TableLayout) -> str:
    line, count, width = int(records.lines[index]), int(records.widths[index]), layout.width
    where, text = f"Line {line:,} of {layout.file}", shown(records.raw(index))
    if records.is_broken[index]:
        return (
            f"{where} has a quote that is not closed at the end of its cell: {text}.\n"
            '  Was the file cut? A quote within quotes is written twice. Pass quote="" if quotes '
            "mean nothing in this file."
        )
    cells, fault = "cell" if count == 1 else "cells", "absent" if count < width else "one too many"
    problem = f"{count:,} {cells}, not {width:,}, so column {min(count, width) + 1} is {fault}"
    cure = f"Mend it, or leave it out with skip_lines=[{line}]."
    if index >= len(records) - 1 or records.is_empty[index + 1 :].all():
        cure = "Was the file cut? If the line is a footer, pass skip_footer=1."
    if layout.dialect.delimiter == "," and layout.width <= 2:
        cure += (
            ' If each line is one value, pass decimal="," for numbers or delimiter="\\n" for text.'
        )
    return f"{where} has {problem}: {text}.\n  {cure}"


def parsed(piece: Piece, layout: TableLayout) -> tuple[Any, Tidied]:
    """A record batch of text columns, and where its rows came from."""
    lines, dialect = piece.lines, layout.dialect
    if _may_be_plain(piece, layout) and not asked_to_skip(lines, layout.options).any():
        delimiter = " " if dialect.is_spaced else dialect.separator
        batch = _read(piece.data, layout, delimiter)
        if batch is not None and len(batch) == len(lines) and not _has_empty_cells(batch, layout):
            return batch, Tidied(piece.data, lines)
    rows = tidied(piece, layout)
    batch = _read(rows.data, layout, dialect.separator)
    if batch is None:
        batch = _read(rows.data, layout, dialect.separator, is_last_try=True)
    if len(batch) != len(rows.lines):
        raise AssertionError(f"pyarrow finds other rows in {layout.file} than Feedline does")
    return batch, rows


def _may_be_plain(piece: Piece, layout: TableLayout) -> bool:
    dialect, comment = layout.dialect, layout.options.comment
    if piece.is_last or dialect.delimiter == ALIGNED or dialect.is_long:
        return False
    signs = [dialect.quote.encode(), (comment or "#").encode(), layout.header_text]
    if any(sign and sign in piece.data for sign in signs):
        return False
    if dialect.delimiter == SPACES:
        return b"\t" not in piece.data
    return not any(_pads_a_cell(blank, piece.data, dialect.separator) for blank in dialect.blanks)


def _pads_a_cell(blank: int, data: bytes, separator: str) -> bool:
    """Whether this byte comes at the start or the end of a cell, and not only between words."""
    if blank not in data:
        return False
    text, is_edge = np.frombuffer(data, np.uint8), np.zeros(256, bool)
    is_edge[list(b"\r\n" + separator.encode())] = True
    at = np.flatnonzero(text == blank)
    # Before the first byte lies, to NumPy, the last one, which is a line end.
    return bool(is_edge[text[at - 1]].any() or is_edge[text.take(at + 1, mode="clip")].any())


def _has_empty_cells(batch: Any, layout: TableLayout) -> bool:
    """In the first column, where an empty row would show; or in any, if spaces part them."""
    columns = batch.columns if layout.dialect.is_spaced else [batch.column(0)]
    return any(pc.min(pc.binary_length(column)).as_py() == 0 for column in columns)


def _read(data: bytes, layout: TableLayout, delimiter: str, *, is_last_try: bool = False) -> Any:
    types = dict.fromkeys(map(str, range(layout.width)), pa.string())
    if not data:
        return pa.record_batch({name: pa.array([], kind) for name, kind in types.items()})
    # pyarrow drops a byte-order mark at the start of whatever it is given.
    data = b"\n" + data if data.startswith(b"\xef\xbb\xbf") else data
    sign = layout.dialect.quote
    quote = sign if sign and sign.encode() in data else False
    # Small blocks stay in the processor's cache, but cannot hold a very long row.
    block_size = len(data) + 1
    if not (is_last_try or quote):
        block_size = min(block_size, max(1 << 19, layout.width << 11))
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=block_size, column_names=list(types)),
            csv.ParseOptions(delimiter=delimiter, quote_char=quote, newlines_in_values=bool(quote)),
            csv.ConvertOptions(column_types=types),
        )
    except pa.ArrowInvalid:
        if is_last_try:
            raise
        return None
    batches = table.combine_chunks().to_batches()
    return batches[0] if batches else _read(b"", layout, delimiter)
