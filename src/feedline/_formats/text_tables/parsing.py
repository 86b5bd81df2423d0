"""Parses a piece with pyarrow: as it is where that is safe, and after tidying otherwise."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline._formats.text_tables.delimiters import asked_to_skip
from feedline._formats.text_tables.layout import Layout
from feedline._formats.text_tables.options import ALIGNED, SPACES
from feedline._formats.text_tables.pieces import Piece
from feedline._formats.text_tables.tidying import Tidied, tidied


def parsed(piece: Piece, layout: Layout) -> tuple[Any, Tidied]:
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


def _may_be_plain(piece: Piece, layout: Layout) -> bool:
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


def _has_empty_cells(batch: Any, layout: Layout) -> bool:
    """In the first column, where an empty row would show; or in any, if spaces part them."""
    columns = batch.columns if layout.dialect.is_spaced else [batch.column(0)]
    return any(pc.min(pc.binary_length(column)).as_py() == 0 for column in columns)


def _read(data: bytes, layout: Layout, delimiter: str, *, is_last_try: bool = False) -> Any:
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
