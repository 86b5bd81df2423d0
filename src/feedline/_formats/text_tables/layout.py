"""How one file is laid out, as its head shows."""

import re
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from feedline._formats.text_tables.cells import Look, Profile, shown
from feedline._formats.text_tables.delimiters import split_head, usable
from feedline._formats.text_tables.header import HeaderSearch, Heading, stands_out
from feedline._formats.text_tables.options import ALIGNED, AmbiguityError, Options
from feedline._formats.text_tables.records import Dialect, Records, Row
from feedline.errors import DataError

_SEPARATOR_LINE = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*[\r\n]')
_ROWS_LOOKED_AT, _CELLS_LOOKED_AT, _LONGEST_PREAMBLE = 300, 8000, 2000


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
