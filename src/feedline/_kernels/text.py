"""Counts the lines of a text, reads those that are plainly spelt, and makes strings of bytes."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.copying import native_reads_arrays, views
from feedline._kernels.memory import allocate

NUMBER_DTYPES = tuple(map(np.dtype, ("float32", "float64", "int64")))
"""A column's kind is the position of its dtype here, or one of these."""
TEXT, UNWANTED = 3, 4

_LF, _CR = 10, 13


def line_ends(data: bytes) -> NDArray[np.bool_]:
    """A mask of the bytes that end a line: LF, or a CR that no LF follows."""
    text = np.frombuffer(data, np.uint8)
    ends: NDArray[np.bool_] = text == _LF
    if _CR in data:
        returns = text == _CR
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return ends


def line_count(data: bytes) -> int:
    if backend.native is not None:
        return int(backend.native.line_count(np.frombuffer(data, np.uint8)))
    return int(np.count_nonzero(line_ends(data)))


def joined_lines(first: bytes, second: bytes | memoryview) -> tuple[bytes, int]:
    """The two texts as one, and its `line_count`."""
    if backend.native is None:
        return (data := b"".join([first, second])), line_count(data)
    parts = (np.frombuffer(part, np.uint8) for part in (first, second))
    joined: tuple[bytes, int] = backend.native.joined_lines(*parts)
    return joined


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def decoded_spans(
    data: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> NDArray[np.object_]:
    """A `str` for each span of UTF-8, in which lone surrogates may occur."""
    if not native_reads_arrays():
        spans = views(data, starts, stops - starts)
        texts = map(str, spans, repeat("utf-8"), repeat("surrogatepass"))
        return np.fromiter(texts, object, len(starts))
    values = np.empty(len(starts), object)
    backend.native.decode_spans(data, starts, stops, values)
    return values


def read_cells(
    data: bytes,
    rows: int,
    kinds: NDArray[np.uint8],
    delimiter: str,
    decimal: str,
    gaps: Sequence[str],
    quote: str = "",
    header: bytes | None = None,
) -> list[Any] | None:
    """For each kind, its columns: a matrix of numbers, or a list of text's int32 bounds and bytes.

    A float among `gaps` is NaN. None unless `data` is `rows` lines of plainly spelt cells, of which
    none starts with the `header`. The twin is the caller's general parser, so this is None without
    the native module too.
    """
    if backend.native is None or not quote.isascii():
        return None
    if rows * len(kinds) > len(data):  # Blank lines must not cost a full row of memory each.
        return None
    widths = np.bincount(kinds, minlength=TEXT)[:TEXT].tolist()
    matrices = [allocate((rows, n), dtype) for n, dtype in zip(widths, NUMBER_DTYPES, strict=True)]
    text, marks = np.frombuffer(data, np.uint8), [gap for gap in gaps if gap.isprintable()]
    signs = map(ord, (delimiter, decimal, quote or "\0"))
    texts = backend.native.read_cells(text, *signs, header or b"", marks, kinds, *matrices)
    return None if texts is None else [*matrices, texts]


class JsonColumn(NamedTuple):
    """The values at one place in some JSON records."""

    name: str
    kind: str
    """One of null, bool, int, float, str, list and object."""
    valid: bytes
    """A byte for each row, which is 0 for null."""
    values: bytes
    """Eight bytes for each row: the number, or where its text or its list ends."""
    text: bytes
    children: list["JsonColumn"]
    """An object's fields, or the one column of a list's items."""


def read_json_lines(data: bytes) -> tuple[JsonColumn, NDArray[np.int64], NDArray[np.int64]] | None:
    """The records as one column of objects, and the line and the offset of each.

    None unless each key keeps to one type and every value is plainly spelt. The twin is the
    caller's general parser, so this is None without the native module too.
    """
    if backend.native is None or not is_utf8(data):
        return None
    if (found := backend.native.read_json_lines(np.frombuffer(data, np.uint8), JsonColumn)) is None:
        return None
    records, lines, starts = found
    return records, np.frombuffer(lines, np.int64), np.frombuffer(starts, np.int64)
