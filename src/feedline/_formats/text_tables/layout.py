"""Guesses a file's layout from its head: the delimiter, the names, and where the data starts."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from feedline._core.structure import Array, Index
from feedline._formats.text_tables.header import HeaderSearch, Heading, stands_out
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
    look_of,
    shown,
)
from feedline.errors import DataError

# Rarer in prose and in numbers comes first, and wins a tie.
_CANDIDATES = ("\t", ";", "|", ",", SPACES, ALIGNED, "::", "\x01")
_LIST = re.compile(r"(?:[-+.\de]+ ){2,}[-+.\de]+")
_NAME = re.compile(r"[^\W\d][^,;|\t]*$")
_SEPARATOR_LINE = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*[\r\n]')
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
    if declared := _SEPARATOR_LINE.match(head):
        skipped = options.skip_lines if 1 in options.skip_lines else (1, *options.skip_lines)
        delimiter = options.delimiter or declared[1].decode()
        options = replace(options, delimiter=delimiter, skip_lines=skipped)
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
    heading = HeaderSearch(rows, profile, options, file).heading()
    if heading.names is None and options.header is not False and not options.numbers_only:
        heading = _with_commented_names(heading, rows, records, profile)
    if heading.names and options.header is None and not profile.typed:
        _check_line_above(heading.names, records, profile, file)
    _check_no_table_above(rows[: heading.start], profile, file)
    _check_comments(records, len(indices), profile, file)
    return _laid_out(heading, rows, records, profile, options, file)


def _check_line_above(header: Row, records: Records, profile: Profile, file: str) -> None:
    """Where all is text, `#tag,good` or `# name,town` above the first row may be the real start."""
    above = header.index - 1
    if above < 0 or profile.options.comment is not None or stands_out(header, profile):
        return
    text = records.raw(above)
    is_shaped = profile.width > 1 and records.widths[above] == profile.width and ", " not in text
    if (
        text.startswith("#")
        and is_shaped
        and records.lines[above] not in profile.options.skip_lines
    ):
        raise AmbiguityError(
            f"{file} is ambiguous: line {records.lines[above]:,}, {shown(text)}, may be a comment "
            'or a part of the table.\n  Pass comment="#" if it is a comment, or else comment="".'
        )


def _check_no_table_above(above: list[Row], profile: Profile, file: str) -> None:
    """Lines above the data are left out, but not names with several rows of numbers below."""
    for reach, group in groupby(above, lambda row: row.reach):
        names, *rows = group
        has_numbers = [Look.NUMBER in map(profile.look, row.cells) for row in (names, *rows)]
        if reach > 2 and len(rows) > 2 and not has_numbers[0] and all(has_numbers[1:]):
            raise AmbiguityError(
                f"{file} seems to hold two tables, of which the first starts on line "
                f"{names.line:,}.\n  Save each in a file of its own. To read the second alone, "
                f"pass skip_lines={rows[-1].line}."
            )


def _check_comments(records: Records, others: int, profile: Profile, file: str) -> None:
    """Where most rows start like #1001, those may be order numbers rather than comments."""
    if profile.options.comment is not None or 0 not in profile.typed:
        return
    found = records.starting_with(b"#")
    found = found[records.widths[found] == profile.width].tolist()
    numbered = [index for index in found if records.tidy(index)[1:2].isdigit()]
    if len(numbered) >= max(2, others):
        raise AmbiguityError(
            f"{file} is ambiguous: line {records.lines[numbered[0]]:,}, "
            f"{shown(records.raw(numbered[0]))}, and many like it may be rows or comments.\n"
            '  Pass comment="" if they are rows, or comment="#" to leave them out.'
        )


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


def _with_commented_names(
    heading: Heading, rows: list[Row], records: Records, profile: Profile
) -> Heading:
    """`numpy.savetxt` and many others put a "#" before the header."""
    above = rows[heading.start].index - 1
    comment = profile.options.comment or "#"
    if above < 0 or records.lines[above] in profile.options.skip_lines:
        return heading
    if not records.raw(above).startswith(comment):
        return heading
    text = records.raw(above)
    is_a_name = text.startswith(comment + records.dialect.delimiter) and text[1:2] not in " \t"
    bare = Records((text if is_a_name else text.lstrip(comment)).encode(), records.dialect)
    row = replace(bare.rows(np.arange(1))[0], index=above, line=int(records.lines[above]))
    row = replace(row, cells=[cell.rstrip(",") for cell in row.cells])
    is_names = len(set(row.filled)) == profile.width and row.fits(profile.width)
    if profile.width == 1 and " " in row.cells[0]:
        return heading
    return Heading(row, heading.start) if is_names and not profile.values(row) else heading


def _laid_out(
    heading: Heading,
    rows: list[Row],
    records: Records,
    profile: Profile,
    options: Options,
    file: str,
) -> TableLayout:
    header, width = heading.names, profile.width
    above = [row.index + 1 for row in rows[: heading.start]]
    start = max([*above, header.index + 1 if header else 0])
    cells: list[str] = []
    if options.names is not None:
        if len(options.names) != width:
            raise DataError(
                f"names= has {len(options.names):,} names, but the rows of {file} have "
                f"{width:,} cells.\n  Give one name for each column, or another delimiter=."
            )
        cells = list(options.names)
    elif header is not None:
        # A matrix needs no names, but more of them than cells means that cells are absent.
        is_longer = header.reach > width and not records.dialect.is_spaced
        if not options.numbers_only or header.fits(width) or is_longer:
            cells = _header_cells(header, rows[heading.start :], records, width, file)
    names, renamed = _distinct(cells or [""] * width)
    left_out = [
        LeftOut(int(records.lines[i]), "above the data", records.raw(i))
        for i in np.flatnonzero(~records.is_empty[:start]).tolist()
        if header is None or i != header.index
    ]
    is_recognisable = header is not None and stands_out(header, profile)
    notes = renamed if cells and not options.numbers_only else _about_row_labels(cells)
    if header and options.header is None and not profile.typed and not options.names:
        notes.append(
            f"Line {header.line:,}, {shown(records.raw(header.index))}, was taken as the header, "
            "which is a guess where all columns are text. If it is data, pass header=False."
        )
    return TableLayout(
        file,
        options,
        records.dialect,
        profile,
        names,
        header.line if header else None,
        records.tidy(header.index) if header and is_recognisable else None,
        int(records.raw_starts[start]),
        int(records.lines[start]) if start < len(records) else int(records.lines[-1]) + 1,
        left_out,
        notes,
        bool(cells),
        tuple(header.cells[:width]) if header else (),
    )


def _about_row_labels(cells: list[str]) -> list[str]:
    if len(cells) < 2 or cells[0] or not all(cells[1:]):
        return []
    return ["Column 1 has no name, like the row numbers of pandas and R, and is part of each row."]


def _header_cells(
    header: Row, data: list[Row], records: Records, width: int, file: str
) -> list[str]:
    if records.is_broken[header.index]:
        raise DataError(
            f"Line {header.line:,} of {file}, the header, has a quote that is never closed.\n"
            '  Mend it, or pass quote="" if quotes mean nothing in this file.'
        )
    if header.fits(width):
        return header.cells[:width]
    if records.dialect.is_spaced:
        aligned = Records(
            records.raw(header.index).encode(), replace(records.dialect, delimiter=ALIGNED)
        )
        if aligned.widths[0] == width:
            return aligned.rows(np.arange(1))[0].cells
    # R and pandas write no name above their row labels.
    labels = [row.cells[0] for row in data if row.fits(width)]
    is_quoted = records.raw(data[0].index).startswith('"') if data else False
    is_counted = labels[:2] in (["0", "1"], ["1", "2"]) and records.dialect.is_spaced
    has_labels = len(set(labels)) == len(labels) and (is_quoted or is_counted)
    if len(header.cells) == width - 1 and has_labels:
        return ["", *header.cells]
    line = next((row.line for row in data if row.fits(width)), header.line + 1)
    raise DataError(
        f"Line {header.line:,} of {file}, {shown(records.raw(header.index))}, has "
        f"{header.reach:,} names, but line {line:,} has {width:,} cells.\n"
        f"  If it is a title, pass skip_lines={header.line}. If it is a header, name the columns "
        "with names=[...], or pass another delimiter=."
    )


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
