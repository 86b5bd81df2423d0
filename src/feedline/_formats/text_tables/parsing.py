"""Parses a piece into text columns, and sets apart damage and the lines that are not data."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline._core.structure import Array, Index
from feedline._formats.text_tables.footer import MOST_FOOTER_ROWS, FooterSearch, cut_cell
from feedline._formats.text_tables.layout import LeftOut, TableLayout, asked_to_skip
from feedline._formats.text_tables.options import ALIGNED, SPACES, AmbiguityError
from feedline._formats.text_tables.records import Look, Records, Row, shown
from feedline._formats.text_tables.text_file import Piece
from feedline._kernels.text import is_utf8
from feedline.errors import DataError

_SPREADSHEET_ERROR = re.compile(rb"#(?:N/?A\b|[A-Z/0]+[!?]|#+(?:[,;\t]|$)(?<=[,;\t]))")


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
        if message := cut_cell(above, last, layout):
            damage[last.index] = message
    for index in _not_utf8(records):
        if keep[index]:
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
    length = layout.options.skip_footer
    if length is None:
        is_alone = piece.first_line == layout.data_line
        search = FooterSearch(partial(records.rows, kept), is_alone, layout.profile, layout.file)
        length = search.length(records.rows(kept[-MOST_FOOTER_ROWS:]))
        length = 0 if is_alone and length == len(kept) else length
    elif length > len(kept) and piece.first_line != layout.data_line:
        raise DataError(
            f"The last {length:,} rows of {layout.file} are too long for skip_footer=.\n"
            "  Name their lines with skip_lines=[...] instead."
        )
    return kept[max(len(kept) - length, 0) :]


def _not_utf8(records: Records) -> list[int]:
    if is_utf8(records.data):
        return []
    return [index for index in range(len(records)) if not is_utf8(records.tidy(index))]


def _misshapen(records: Records, index: int, layout: TableLayout) -> str:
    line, count = int(records.lines[index]), int(records.widths[index])
    where, text = f"Line {line:,} of {layout.file}", shown(records.raw(index))
    if records.is_broken[index]:
        return (
            f"{where} has a quote that is not closed at the end of its cell: {text}.\n"
            '  Was the file cut? A quote within quotes is written twice. Pass quote="" if quotes '
            "mean nothing in this file."
        )
    cells = f"{count:,} cell{'s' * (count != 1)}"
    if count < layout.width:
        problem = f"{cells}, not {layout.width:,}, so column {count + 1} is absent"
    else:
        problem = f"{cells}, not {layout.width:,}, so column {layout.width + 1} is one too many"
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
    # Small blocks stay in the processor's cache, but cannot hold a very long row.
    has_quotes = bool(layout.dialect.quote) and layout.dialect.quote.encode() in data
    block_size = len(data) + 1 if is_last_try or has_quotes else max(1 << 19, layout.width << 11)
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=min(block_size, len(data) + 1),
                column_names=list(types),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=has_quotes and layout.dialect.quote,
                newlines_in_values=has_quotes,
            ),
            pyarrow.csv.ConvertOptions(column_types=types),
        )
    except pa.ArrowInvalid:
        if is_last_try:
            raise
        return None
    batches = table.combine_chunks().to_batches()
    return batches[0] if batches else _read(b"", layout, delimiter)
