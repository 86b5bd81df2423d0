"""Turns a file's bytes into UTF-8."""

import codecs
import re
from collections.abc import Iterator

from feedline._formats.text_tables.options import Options
from feedline.errors import DataError

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip file or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1\x15": "Parquet. Use fl.read_parquet",
    b"\x93NUMPY": "a NumPy file. Use fl.read_numpy",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    b"<!DOCTYPE html": "a web page. Download the raw file instead",
    b"<!doctype html": "a web page. Download the raw file instead",
}
_LEGACY_ENCODINGS = (
    *(f"cp{number}" for number in (874, 932, 949, 950, 1250, 1251, 1252, 1253, 1254, 1255, 1256)),
    *("cp1257", "gb18030"),
)
# What other alphabets turn into when they are read as Western: runs of accents, signs in words.
_SIGNS = "¤¥¦¨¬¯ƒ\u00b8\u02c6"
_NOT_WESTERN = re.compile(
    rf"[^\x00-\x7f\xa0]{{4}}|[À-ÿ]{{3}}|(?<![^\s,;])[À-ÿ]{{2}}(?![^\s,;])|[a-z][³²][a-z]"
    rf"|[A-Za-z][¼½¾¿¡‡‰÷§¶][A-Za-z]|[£¢{_SIGNS}][^\W\d]|[^\W\d][¹Ÿ{_SIGNS}]"
)


class Decoder:
    """The encoding is settled by the first bytes that are not ASCII, however late they come."""

    def __init__(self, options: Options, file: str) -> None:
        self.file, self.encoding = file, options.encoding
        self.mark_size = 0
        self.numbers_only = options.numbers_only

    def decoded(self, chunks: Iterator[bytes], *, from_start: bool = True) -> Iterator[bytes]:
        """UTF-8 is passed on unchecked, so that a damaged byte is later found with its line."""
        chunk, decoder, offset = next(chunks, b""), None, 0
        chunk = self._without_mark(chunk) if from_start else chunk
        while chunk:
            following = next(chunks, b"")
            if self.encoding is None and not chunk.isascii():
                self.encoding = self._guessed(chunk + following[:4096])
            if self.encoding in (None, "utf-8"):
                yield chunk
            else:
                decoder = decoder or codecs.getincrementaldecoder(str(self.encoding))()
                try:
                    yield decoder.decode(chunk, final=not following).encode()
                except UnicodeError as error:
                    raise DataError(
                        f"{self.file} is not {self.encoding} near byte "
                        f"{offset + getattr(error, 'start', 0):,}.\n"
                        "  If the file is whole, name its encoding with encoding=."
                    ) from None
            chunk, offset = following, offset + len(chunk)

    def _without_mark(self, head: bytes) -> bytes:
        for magic, what in _NOT_TEXT.items():
            if head[:64].lstrip().startswith(magic):
                raise DataError(f"{self.file} is not a text table: it is {what}.")
        if self.encoding == "utf-8-sig":
            self.encoding = "utf-8"
        for mark, encoding in _MARKS:
            if head.startswith(mark) and encoding.startswith(self.encoding or ""):
                self.encoding, self.mark_size = encoding, len(mark)
                return head[len(mark) :]
        if self.encoding is None and 0 in (start := head[:4096]):
            even, odd = start[::2].count(0), start[1::2].count(0)
            if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 8:
                self.encoding = "utf-16-be" if even > odd else "utf-16-le"
            elif len(re.findall(rb"[\x01-\x08\x10-\x19]", start)) > len(start) / 100:
                raise DataError(f"{self.file} is not a text table: it holds binary data.")
        return head

    def _guessed(self, data: bytes) -> str:
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
        broken = text.count("\ufffd") - data.count("\ufffd".encode())
        # Other encodings seldom make valid UTF-8 by chance, so a few faults in it are damage.
        if broken <= (len(text) - len(text.encode("ascii", "ignore")) - broken) / 2:
            return "utf-8"
        lines = b"\n".join([line for line in data.splitlines() if not line.isascii()][:2000])
        western = lines.decode("cp1252", "replace")
        oddities = len(_NOT_WESTERN.findall(western))
        if "\ufffd" not in western and oddities <= len(re.findall("[À-ÿ]+", western)) / 50:
            return "cp1252"
        return "latin-1" if self.numbers_only else self._detected(lines)

    def _detected(self, lines: bytes) -> str:
        from charset_normalizer import from_bytes

        words = b" ".join(w for w in re.split(rb"[ ,;\t\n\"]+", lines) if not w.isascii())
        matches = from_bytes(words, cp_isolation=list(_LEGACY_ENCODINGS))
        best = matches.best()
        rivals = [match.coherence for match in matches if str(match) != str(best)]
        has_enough = len(b"".join(set(words.split()))) >= 200
        if best and has_enough and best.coherence >= max(rivals, default=0) + 0.2:
            return best.encoding
        readings = []
        for name in dict.fromkeys(["cp1252", *(m.encoding for m in matches), "cp1250", "cp1251"]):
            if "\ufffd" not in (text := words.decode(name, "replace")):
                readings.append(f'encoding="{name}" gives {text[:20]!r}')
        raise DataError(
            f"{self.file} is not UTF-8, and its encoding cannot be told from its content.\n"
            f"  Name it with encoding=, or save the file as UTF-8. {'; '.join(readings[:6])}"
        )
