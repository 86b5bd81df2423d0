"""Guesses a file's layout from its head: the delimiter, the names, and where the data starts."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from feedline._core.structure import Array, Index
from feedline._formats.text_tables.header import HeaderSearch, Heading, stands_out, undecided
from feedline._formats.text_tables.options import (
    ALIGNED,
    ONE_COLUMN,
    SPACES,
    AmbiguityError,
    Options,
)
from feedline._formats.text_tables.records import (
    Dialect,
    Look,
    Profile,
    Records,
    Row,
    ambiguous,
    look_of,
    shown,
)
from feedline.errors import DataError

# Rarer in prose and in numbers comes first, and wins a tie.
_CANDIDATES = ("\t", ";", "|", ",", SPACES, ALIGNED, "::", "\x01")
_LIST = re.compile(r"(?:[-+.\de]+ ){2,}[-+.\de]+")
_IN_BRACKETS = re.compile(r"\[(?:[^][]|\[[^][]*\])*\]")
_NAME = re.compile(r"[^\W\d][^,;|\t]*$")
_SEPARATOR_LINE = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*[\r\n]')
_CODE_FENCE = re.compile(rb"```\w*[\r\n]")
_ROWS_LOOKED_AT, _CELLS_LOOKED_AT, _LONGEST_PREAMBLE = 300, 8000, 2000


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
        are_prose = all(records.tidy(i)[1:2] in b" \t#" for i in comments[:20].tolist())
        if options.comment or len(comments) < keep.sum() - 1 or are_prose:
            keep[comments] = False
    return np.flatnonzero(keep)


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
    below = indices[fits][1:][-200:]
    top, *rows = records.rows(np.append(indices[first], below[:: 1 + len(below) // 12]))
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
    delimiter = best.records.dialect.delimiter if best else ","
    if delimiter not in (",", SPACES, ALIGNED):
        return False
    rows = lines.rows(usable(lines, options)[:200])
    if best and sum(bool(_IN_BRACKETS.fullmatch(row.cells[0])) for row in rows) >= len(rows) / 2:
        return True
    if delimiter == ALIGNED:
        return False
    looks = Counter(look_of(row.cells[0]) for row in rows[1:] or rows)
    if looks[Look.DATE] > 0.9 * looks.total():
        has_month_name = sum(map(str.isalpha, rows[-1].cells[0])) >= 3
        return best is None or best.records.widths[rows[0].index] == 1 or has_month_name
    commas = [row for row in rows if "," in row.cells[0]]
    if not commas or looks[Look.NUMBER] + looks[Look.MISSING] < 0.9 * looks.total():
        return False
    if options.decimal is not None:
        return options.decimal == ","
    has_one_name = look_of(rows[0].cells[0]) is Look.WORD and "," not in rows[0].cells[0]
    are_quoted = lines.raw(commas[0].index) != commas[0].cells[0]
    if not has_one_name or are_quoted:
        return False
    if len(commas) < len(rows) - 1:
        return len(commas) > 1
    if rows[1].after_gap:  # A title, then.
        return False
    readings = "may be one number with a decimal comma, or two numbers"
    cure = 'decimal="," for one column, or delimiter="," for two'
    raise ambiguous(file, commas[0].line, commas[0].cells[0], readings, cure)


@dataclass(frozen=True)
class LeftOut:
    """A line that is not data, and the reason."""

    line: int
    why: str
    text: str = ""


@dataclass(frozen=True)
class TableLayout:
    """What one file's head shows: its dialect, its names and where its data starts."""

    file: str
    options: Options
    dialect: Dialect
    profile: Profile
    names: tuple[str, ...]
    """Empty if the file holds no table at all."""
    header_line: int | None = None
    header_text: bytes | None = None
    """The header, if it is so unlike data that it can be recognised where it comes again."""
    data_offset: int = 0
    data_line: int = 1
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """About the header, for `explain`."""
    is_named: bool = False
    own_names: tuple[str, ...] = ()
    """The cells of the header, even if `names=` replaces them."""

    @property
    def width(self) -> int:
        return len(self.names)


def layout_of(head: bytes, is_whole: bool, options: Options, file: str) -> TableLayout:
    """`head` is the first lines of a file, or all of them."""
    declared = _SEPARATOR_LINE.match(head)
    if declared and not options.delimiter:
        options = replace(options, delimiter=declared[1].decode())
    if (declared or _CODE_FENCE.match(head)) and 1 not in options.skip_lines:
        options = replace(options, skip_lines=(1, *options.skip_lines))
    records, width = split_head(head, options, file)
    is_rare = records.dialect.delimiter == "\t" or records.dialect.is_long
    if is_rare and options.quote is None and records.is_broken.any():
        # Between such delimiters prose is seldom quoted, but may well start with a quotation.
        bare = Records(head, replace(records.dialect, quote=""))
        records = bare if bare.fit(width)[usable(bare, options)][1:].all() else records
    indices = usable(records, options)
    if not is_whole and records.is_broken[indices[1:]].any():  # The head may end within quotes.
        indices = indices[indices < np.flatnonzero(records.is_broken)[-1]]
    elif is_whole and options.skip_footer:
        indices = indices[: -options.skip_footer]
    if not len(indices):
        return TableLayout(file, options, records.dialect, Profile([], 0, options), ())
    preamble = min(int(np.argmax(records.widths[indices] == width)), _LONGEST_PREAMBLE)
    count = max(12, min(_ROWS_LOOKED_AT, _CELLS_LOOKED_AT // width))
    rows = records.rows(indices[: preamble + count])
    width = _without_trailing_separators(rows, width, options)
    profile = Profile(_typical(rows, width), width, options)
    return _Head(records, rows, profile, file).layout(len(indices))


def _without_trailing_separators(rows: list[Row], width: int, options: Options) -> int:
    """A last column that has neither a name nor any value is no column."""
    reach = max((row.reach for row in rows if len(row.cells) == width), default=width)
    named = max((row.reach for row in rows[:1] if row.reach <= width), default=0)
    return max(reach, named, min(len(options.names or ()), width), 1)


def _typical(rows: list[Row], width: int) -> list[Row]:
    """Rows that are likely to be data, rather than what lies above or below it."""
    rows = [row for row in rows if row.fits(width)]
    if len(rows) >= 12:
        return rows[len(rows) // 3 : -max(2, len(rows) // 10)]
    full = [row for row in rows if len(row.filled) > width / 2] or rows
    return full[(len(full) + 1) // 3 :]


class _Head:
    """The first rows of a file, once the delimiter and the number of columns are known."""

    def __init__(self, records: Records, rows: list[Row], profile: Profile, file: str) -> None:
        self.records, self.rows, self.profile, self.file = records, rows, profile, file
        self.options, self.width = profile.options, profile.width

    def layout(self, usable_rows: int) -> TableLayout:
        records, options, heading = self.records, self.options, self._heading()
        self._check_no_table_above(self.rows[: heading.start])
        self._check_comments(usable_rows)
        header, cells = heading.names, self._name_cells(heading)
        above = [*self.rows[: heading.start], *filter(None, [header])]
        start = max((row.index + 1 for row in above), default=0)
        names, renamed = _distinct(cells or [""] * self.width)
        left_out = [
            LeftOut(int(records.lines[i]), "above the data", records.raw(i))
            for i in np.flatnonzero(~records.is_empty[:start]).tolist()
            if header is None or i != header.index
        ]
        notes = renamed if cells and not options.numbers_only else _about_row_labels(cells)
        if header and options.header is None and not self.profile.typed and not options.names:
            notes.append(
                f"Line {header.line:,}, {shown(records.raw(header.index))}, was taken as the "
                "header, which is a guess where all columns are text. If it is data, pass "
                "header=False."
            )
        return TableLayout(
            self.file,
            options,
            records.dialect,
            self.profile,
            names,
            header.line if header else None,
            records.tidy(header.index) if header and stands_out(header, self.profile) else None,
            int(records.raw_starts[start]),
            int(records.lines[start]) if start < len(records) else int(records.lines[-1]) + 1,
            left_out,
            notes,
            bool(cells),
            tuple(header.cells[: self.width]) if header else (),
        )

    def _heading(self) -> Heading:
        options, heading = self.options, HeaderSearch(self.rows, self.profile, self.file).heading()
        if heading.names is None and options.header is not False and not options.numbers_only:
            heading = Heading(self._commented_names(self.rows[heading.start]), heading.start)
        if heading.names and options.header is None and not self.profile.typed:
            self._check_line_above(heading.names)
            if heading.is_doubtful:
                raise undecided(heading.names, self.file, AmbiguityError)
        return heading

    def _comment_above(self, row: Row) -> str:
        """The line above it, if that is a comment and was not skipped on request."""
        if not row.index or self.records.lines[row.index - 1] in self.options.skip_lines:
            return ""
        text = self.records.raw(row.index - 1)
        return text if text.startswith(self.options.comment or "#") else ""

    def _commented_names(self, first: Row) -> Row | None:
        """`numpy.savetxt` and many others put a "#" before the header."""
        if not (text := self._comment_above(first)):
            return None
        dialect, comment, above = self.records.dialect, self.options.comment or "#", first.index - 1
        is_a_name = text.startswith(comment + dialect.delimiter) and text[1:2] not in " \t"
        bare = Records((text if is_a_name else text.lstrip(comment)).encode(), dialect)
        cells = [cell.rstrip(",") for cell in bare.rows(np.arange(1))[0].cells]
        row = Row(above, int(self.records.lines[above]), cells, after_gap=False)
        is_names = len(set(row.filled)) == self.width and row.fits(self.width)
        is_prose = self.width == 1 and " " in cells[0]
        return row if is_names and not is_prose and not self.profile.values(row) else None

    def _check_line_above(self, header: Row) -> None:
        """Among text, `#tag,good` or `# name,town` above the first row may be the real start."""
        text, above = self._comment_above(header), header.index - 1
        if not text or self.options.comment is not None or stands_out(header, self.profile):
            return
        if self.records.widths[above] == self.width > 1 and ", " not in text:
            readings = "may be a comment or a part of the table"
            cure = 'comment="#" if it is a comment, or else comment=""'
            raise ambiguous(self.file, self.records.lines[above], text, readings, cure)

    def _check_no_table_above(self, above: list[Row]) -> None:
        """Lines above the data are left out, but not names with several rows of numbers below."""
        for reach, group in groupby(above, lambda row: row.reach):
            names, *rows = group
            numeric = [Look.NUMBER in map(self.profile.look, row.cells) for row in (names, *rows)]
            if reach > 2 and len(rows) > 2 and not numeric[0] and all(numeric[1:]):
                raise AmbiguityError(
                    f"{self.file} seems to hold two tables, of which the first starts on line "
                    f"{names.line:,}.\n  Save each in a file of its own. To read the second alone, "
                    f"pass skip_lines={rows[-1].line}."
                )

    def _check_comments(self, usable_rows: int) -> None:
        """Where most rows start like #1001, those may be order numbers rather than comments."""
        if self.options.comment is not None or 0 not in self.profile.typed:
            return
        records, found = self.records, self.records.starting_with(b"#")
        found = found[records.widths[found] == self.width]
        numbered = [index for index in found.tolist() if records.tidy(index)[1:2].isdigit()]
        if len(numbered) >= max(2, usable_rows):
            line, text = records.lines[numbered[0]], records.raw(numbered[0])
            cure = 'comment="" if they are rows, or comment="#" to leave them out'
            raise ambiguous(self.file, line, text, "and many like it may be rows or comments", cure)

    def _name_cells(self, heading: Heading) -> list[str]:
        """What names the columns, if anything does."""
        names, header, width = self.options.names, heading.names, self.width
        if names is not None and len(names) != width:
            raise DataError(
                f"names= has {len(names):,} names, but the rows of {self.file} have {width:,} "
                "cells.\n  Give one name for each column, or another delimiter=."
            )
        if names is not None or header is None:
            return list(names or ())
        # A matrix needs no names, but more of them than cells means that cells are absent.
        is_longer = header.reach > width and not self.records.dialect.is_spaced
        if self.options.numbers_only and not header.fits(width) and not is_longer:
            return []
        if self.records.is_broken[header.index]:
            raise DataError(
                f"Line {header.line:,} of {self.file}, the header, has a quote that is never "
                'closed.\n  Mend it, or pass quote="" if quotes mean nothing in this file.'
            )
        if header.fits(width):
            return header.cells[:width]
        return self._uneven_names(header, self.rows[heading.start :])

    def _uneven_names(self, header: Row, data: list[Row]) -> list[str]:
        """Of a header that has more or fewer cells than the rows."""
        dialect, text, width = self.records.dialect, self.records.raw(header.index), self.width
        if dialect.is_spaced:
            aligned = Records(text.encode(), replace(dialect, delimiter=ALIGNED))
            if aligned.widths[0] == width:
                return aligned.rows(np.arange(1))[0].cells
        # R and pandas write no name above their row labels.
        labels = [row.cells[0] for row in data if row.fits(width)]
        is_quoted = self.records.raw(data[0].index).startswith('"') if data else False
        is_counted = labels[:2] in (["0", "1"], ["1", "2"]) and dialect.is_spaced
        has_labels = len(set(labels)) == len(labels) and (is_quoted or is_counted)
        if len(header.cells) == width - 1 and has_labels:
            return ["", *header.cells]
        line = next((row.line for row in data if row.fits(width)), header.line + 1)
        raise DataError(
            f"Line {header.line:,} of {self.file}, {shown(text)}, has {header.reach:,} names, but "
            f"line {line:,} has {width:,} cells.\n  If it is a title, pass "
            f"skip_lines={header.line}. If it is a header, name the columns with names=[...], or "
            "pass another delimiter=."
        )


def _about_row_labels(cells: list[str]) -> list[str]:
    if len(cells) < 2 or cells[0] or not all(cells[1:]):
        return []
    return ["Column 1 has no name, like the row numbers of pandas and R, and is part of each row."]


def _distinct(cells: list[str]) -> tuple[tuple[str, ...], list[str]]:
    names: dict[str, None] = {}
    given, renamed = {cell.strip() for cell in cells}, []
    for position, cell in enumerate(cell.strip() for cell in cells):
        name = base = cell or f"column_{position}"
        copies = 0
        while name in names or (name != cell and name in given):
            copies += 1
            name = f"{base}_{copies}"
        names[name] = None
        if name != cell:
            had = f"a second {cell!r}" if cell else "no name"
            renamed.append(f"Column {position + 1} has {had}, and is called {name!r}.")
    return tuple(names), renamed
