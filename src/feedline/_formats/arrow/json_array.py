"""Turns one JSON array of records into JSON Lines, a piece at a time."""

import re
from collections.abc import Iterator

import numpy as np

from feedline.errors import DataError

STARTS_ARRAY = re.compile(rb"\s*\[\s*[{\]\n]")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_SPACE, _LINE_FEED = b" \n"


def as_lines(pieces: Iterator[bytes], path: str) -> Iterator[bytes]:
    """A line for each item of the array. Whether an item is sound JSON is left to the parser."""
    depth, in_text, has_ended, escape = 0, False, False, b""
    for piece in pieces:
        # With escapes blanked out, each quote starts or ends a text.
        blanked = (escape + piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(escape) :]
        escape = b"\\" * blanked.endswith(b"\\") if piece else escape
        signs, lines = np.frombuffer(blanked, np.uint8), np.frombuffer(piece, np.uint8).copy()
        outside = np.logical_xor.accumulate(signs == ord('"')) == in_text
        changes = _DEPTH_CHANGE[signs] * outside
        depths = depth + np.cumsum(changes, dtype=np.int64)
        lines[outside & ((signs == _LINE_FEED) | (signs == ord("\r")))] = _SPACE
        lines[(depths == 1) & (changes == 1)] = _SPACE
        lines[(depths == 1) & outside & (signs == ord(","))] = _LINE_FEED
        ends = np.flatnonzero((depths == 0) & (changes == -1))
        stop = 0 if has_ended else int(ends[0]) + 1 if len(ends) else len(piece)
        if len(ends) and not has_ended:
            lines[stop - 1], has_ended = _LINE_FEED, True
        yield lines[:stop].tobytes()
        if piece[stop:].strip():
            raise DataError(
                f"{path} goes on after the end of its JSON array.\n  It must hold one array of "
                "objects, or one object a line."
            )
        if piece:
            depth, in_text = int(depths[-1]), not outside[-1]
    if not has_ended:
        raise DataError(f"{path} ends within its JSON array. Was it cut short?")
