"""Guesses the delimiter, and the number of columns, from the head of a file."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from feedline._core.structure import Array, Index
from feedline._formats.text_tables.cells import Look, look_of, shown
from feedline._formats.text_tables.options import ALIGNED, ONE_COLUMN, SPACES, Options
from feedline._formats.text_tables.records import Dialect, Records, Row
from feedline.errors import DataError

# Rarer in prose and in numbers comes first, and wins a tie.
_CANDIDATES = ("\t", ";", "|", ",", SPACES, ALIGNED, "::", "\x01")
_LIST = re.compile(r"(?:[-+.\de]+ ){2,}[-+.\de]+")
_NAME = re.compile(r"[^\W\d][^,;|\t]*$")


@dataclass(frozen=True)
class _Trial:
    """How well one delimiter splits the head of a file."""

    records: Records
    width: int
    score: float


def usable(records: Records, options: Options) -> Index:
    """The records that are not empty, not skipped on request, and not comments by their look."""
    keep = ~records.is_empty & ~asked_to_skip(records.lines, options)
    if options.comment != "":
        comments = records.starting_with((options.comment or "#").encode())
        # Where every row starts with "#", those are colours or tags.
        if options.comment or len(comments) < keep.sum() - 1 or _are_prose(records, comments):
            keep[comments] = False
    return np.flatnonzero(keep)


def _are_prose(records: Records, comments: Index) -> bool:
    return all(records.tidy(i)[1:2] in b" \t#" for i in comments[:20].tolist())


def asked_to_skip(lines: Index, options: Options) -> Array:
    skipped = options.skip_lines
    return lines < skipped.stop if isinstance(skipped, range) else np.isin(lines, skipped)


def split_head(head: bytes, options: Options, file: str) -> tuple[Records, int]:
    """The head's records, and how many cells most of them have."""
    if options.delimiter is not None:
        records = Records(head, Dialect(options.delimiter, options.likely_quote))
        return records, _usual_width(records.widths[usable(records, options)]) or 1
    trials = []
    for delimiter in _CANDIDATES:
        if delimiter.encode() in head or (delimiter == SPACES and b"\t" in head):
            trial = _tried(Records(head, Dialect(delimiter, options.likely_quote)), options)
            trials += [trial] if trial else []
    lines = Records(head, Dialect(ONE_COLUMN, options.likely_quote))
    best = max(trials, key=lambda trial: trial.score, default=None)
    if _is_one_column(lines, best, options, file):
        return lines, 1
    if best is None:
        return Records(head, Dialect(",", options.likely_quote)), 1
    return best.records, best.width


def _usual_width(widths: Index) -> int | None:
    """None if rows of several cells are the exception."""
    counts = Counter(widths[widths > 1].tolist())
    if not counts:
        return None
    width, count = max(counts.items(), key=lambda item: (item[1], item[0]))
    first = int(np.argmax(widths == width))
    if count == 1 and first:
        return int(widths[0]) if widths[0] > 1 else None
    from_there = widths[first:]
    is_usual = (from_there > 1).mean() >= 0.5 or (first == 0 and len(widths) < 8)
    return int(width) if is_usual and count >= min(first, 40) / 10 else None


def _spread(indices: Index, count: int) -> Index:
    return indices[:: 1 + len(indices) // count]


def _tried(records: Records, options: Options) -> _Trial | None:
    indices = usable(records, options)
    width = _usual_width(records.widths[indices])
    if width is None:
        return None
    fits = records.widths[indices] == width
    if not records.dialect.is_long:  # Between long delimiters, quotes are seldom more than text.
        fits &= ~records.is_broken[indices]
    if not fits.any():
        return None
    first, share = int(np.argmax(fits)), float(fits.mean())
    top, *rows = records.rows(indices[fits][:1]) + records.rows(
        _spread(indices[fits][1:][-200:], 12)
    )
    rows = rows or [top]
    cells = [cell for row in rows for cell in row.cells[:40] if cell]
    typed = sum(len(c) + 1 for c in cells if look_of(c) is not Look.WORD or _LIST.fullmatch(c))
    typed_share = typed / max(1, sum(len(cell) + 1 for cell in cells))
    delimiter = records.dialect.delimiter
    if delimiter == "," and options.decimal == ",":
        typed_share /= 2
    # Addresses and names in code hold "::" too, so it needs more columns, and numbers or dates.
    if records.dialect.is_long and (width < 3 or not typed or fits[first:].mean() < 0.9):
        return None
    if records.dialect.is_spaced:
        # Prose has spaces too, so they part columns only if the evidence is good.
        is_regular = fits[first:].mean() >= 0.9 and (not first or typed_share > 0.5)
        is_wide = width > 2 and fits.sum() > 4
        is_regular = is_regular and (typed_share > 0 or delimiter == ALIGNED or is_wide)
        if not (is_regular or typed_share > 0.8):
            return None
        if any(sum(cell.endswith(mark) for cell in cells) >= len(rows) for mark in ",;|"):
            share -= 0.5
        share -= 0.05
    # A header with as many names as the rows have cells outweighs what is within those cells.
    if fits[first:].mean() >= 0.9 and all(_NAME.match(cell) for cell in top.filled):
        share += 0.5 * (len(top.filled) > 1 and top not in rows)
    return _Trial(records, width, share + typed_share / 2)


def _is_one_column(lines: Records, best: _Trial | None, options: Options, file: str) -> bool:
    """Whether whole lines are values, although they hold commas or spaces."""
    if best is not None and best.records.dialect.delimiter not in (",", SPACES):
        return False
    rows = lines.rows(usable(lines, options)[:200])
    looks = Counter(look_of(row.cells[0]) for row in rows[1:] or rows)
    if looks[Look.DATE] > 0.9 * looks.total():
        return best is None or best.records.widths[rows[0].index] == 1 or _has_month_name(rows)
    commas = [row for row in rows if "," in row.cells[0]]
    if not commas or looks[Look.NUMBER] + looks[Look.MISSING] < 0.9 * looks.total():
        return False
    if options.decimal is not None:
        return options.decimal == ","
    has_one_name = look_of(rows[0].cells[0]) is Look.WORD and "," not in rows[0].cells[0]
    if not has_one_name or _are_quoted(lines, commas):
        return False
    if len(commas) < len(rows) - 1:
        return len(commas) > 1
    if rows[1].after_gap:  # A title, then.
        return False
    raise DataError(
        f"{file} is ambiguous: line {commas[0].line:,}, {shown(commas[0].cells[0])}, may be one "
        "number with a decimal comma, or two numbers.\n"
        '  Pass decimal="," for one column, or delimiter="," for two.'
    )


def _has_month_name(rows: list[Row]) -> bool:
    return sum(map(str.isalpha, rows[-1].cells[0])) >= 3


def _are_quoted(lines: Records, rows: list[Row]) -> bool:
    return lines.raw(rows[0].index) != rows[0].cells[0]
