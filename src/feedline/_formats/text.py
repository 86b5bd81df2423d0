"""`read_text`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline._core.arguments import one_of
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._dataset import Dataset
from feedline._formats.file_format import FileFormat, Places, Schema, SchemaAccumulator, dataset_of
from feedline._formats.file_stream import Piece, are_counts
from feedline._formats.ranged import Runs
from feedline._formats.text_tables.encoding import Decoder
from feedline._formats.text_tables.options import Options, checked_options
from feedline._kernels.text import line_count
from feedline._storage.compression import open_unpacked, skip_to
from feedline._storage.files import File, Files
from feedline._storage.paths import Paths, resolve_paths
from feedline._storage.progress import Advance
from feedline.errors import DataError

PIECE_BYTES = 4 << 20
_LINE_END = rb"(?:\n|\r(?=[^\n]))"
_CUTS = {"line": re.compile(_LINE_END), "paragraph": re.compile(_LINE_END + rb"(?=[ \t]*[\r\n])")}
"""After a match, the text can be cut between two rows."""
_PARAGRAPH = r"(?m)^[ \t]*[^ \t\n].*(?:\n[ \t]*[^ \t\n].*)*"


def read_text(
    paths: Paths,
    *,
    unit: str = "line",
    encoding: str | None = None,
    streaming: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    r"""A `str` for each `"line"`, `"paragraph"` or `"file"` of text files, plain or compressed.

    Only CR, LF and CR LF end a line. A line comes without its end, and a blank one is a row too.
    Paragraphs are parted by blank lines. Within a paragraph or a file, each line ends in LF.

    The encoding is found as `read_csv` finds it, unless `encoding` names it. `streaming=True`
    reads the files in order, with no index. `storage_options` go to the file system.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "poem.txt").write_text("one\ntwo\n\nthree\n")
    ...     list(fl.read_text(folder)), list(fl.read_text(folder, unit="paragraph"))
    (['one', 'two', '', 'three'], ['one\ntwo', 'three'])
    """
    unit = one_of(unit, "unit", "read_text", "line", "paragraph", "file")
    form = Text(unit, checked_options("read_text", encoding=encoding).encoding)
    files = resolve_paths(paths, here("read_text"), kind="text", storage_options=storage_options)
    return dataset_of(form, files, streaming, "raise")


class _Part(NamedTuple):
    """Whole rows, as UTF-8."""

    data: bytes
    offset: int | None
    """In the unpacked file. None if that is in another encoding."""
    line: int
    encoding: str | None
    """As far as it has been settled."""

    @property
    def nbytes(self) -> int:
        return len(self.data)


class _AlwaysText(SchemaAccumulator[_Part]):
    """There are no types to find."""

    def add(self, part: _Part, file: File) -> None:
        pass

    def is_empty(self) -> bool:
        return False

    def finish(self, *, is_sample: bool) -> Schema:
        return Schema(Spec((), str))


class _TextDecoder(Decoder):
    """A web page is no table, but it is text."""

    def _begin(self, head: bytes) -> None:
        if not head[:64].lstrip().lower().startswith(b"<!doctype"):
            super()._begin(head)


@dataclass(frozen=True)
class Text(FileFormat[_Part]):
    """A token is a part's offset, line and encoding."""

    unit: str
    encoding: str | None

    name = "read_text"
    cache_kind = "text1"

    def settings(self) -> dict[str, Any]:
        return {"unit": self.unit}

    def is_token(self, token: Any) -> bool:
        return len(token) == 3 and are_counts(token[:2], 2) and token[2] in (None, "utf-8")

    def accumulator(self, files: Files) -> _AlwaysText:
        return _AlwaysText()

    def sample(self, file: File) -> Iterator[_Part]:
        return iter(())

    def scan(self, file: File, token: Any, advance: Advance) -> Iterator[_Part]:
        start, line, encoding = token or (0, 1, self.encoding)
        decoder = _TextDecoder(Options(encoding=encoding), file.path)
        with open_unpacked(file, advance=advance) as stream:
            skip_to(stream, start)
            chunks = iter(partial(stream.read, PIECE_BYTES), b"")
            for data in self._whole_rows(decoder.decoded(chunks, from_start=not start)):
                is_utf8 = decoder.encoding in (None, "utf-8")
                offset = start + decoder.mark_size if is_utf8 else None
                yield _Part(data, offset, line, decoder.encoding)
                start, line = start + len(data), line + line_count(data)

    def _whole_rows(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        cuts, held = _CUTS.get(self.unit), list[bytes]()
        for chunk in chunks:
            if held and cuts and (cut := cuts.search(chunk)):
                yield b"".join([*held, chunk[: cut.end()]])
                held, chunk = [], chunk[cut.end() :]
            held.append(chunk)
        # DOS programs end a file with Ctrl-Z.
        yield b"".join(held).removesuffix(b"\x1a")

    def scan_runs(self, runs: Runs) -> list[_Part]:
        return [_Part(runs.content, None, runs.first_line, None)]

    def convert(self, part: _Part, file: File, schema: Schema) -> Iterator[Piece]:
        try:
            text = part.data.decode()
        except UnicodeDecodeError as error:
            raise DataError(
                f"Line {part.line + line_count(part.data[: error.start]):,} of {file.path} is not "
                f"UTF-8: it has the bytes {part.data[error.start : error.end]!r}.\n"
                "  If the file is whole, name its encoding with encoding=."
            ) from None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if self.unit == "line":
            rows = text.removesuffix("\n").split("\n") if text else []
        else:
            rows = re.findall(_PARAGRAPH, text) if self.unit == "paragraph" else [text]
        if rows:
            token = None if part.offset is None else part[1:]
            yield Piece(np.fromiter(rows, object, len(rows)), token)

    def places(self, part: _Part) -> Places | None:
        if part.offset is None:
            return None
        plain = part.data.replace(b"\r\n", b" \n").replace(b"\r", b"\n")
        lines = np.append(0, np.flatnonzero(np.frombuffer(plain, np.uint8) == ord("\n")) + 1)
        starts = lines[lines < len(plain)] if self.unit == "line" else lines[:1]
        if self.unit == "paragraph":
            matches = re.finditer(_PARAGRAPH.encode(), plain)
            starts = np.array([match.start() for match in matches], np.int64)
        numbers = part.line + np.searchsorted(lines, starts)
        return Places(part.offset + starts, numbers, part.offset + len(plain))
