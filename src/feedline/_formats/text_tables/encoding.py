"""Turns a file's bytes into UTF-8."""

import codecs
import re
from collections.abc import Iterator

from feedline._formats.text_tables.options import AmbiguityError, Options
from feedline.errors import DataError

_NOT_TEXT = {
    b"PK\x03\x04": "a zip file or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1\x15": "Parquet. Use fl.read_parquet",
    b"\x93NUMPY": "a NumPy file. Use fl.read_numpy",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    b"<!DOCTYPE html": "a web page. Download the raw file instead",
    b"<!doctype html": "a web page. Download the raw file instead",
}
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES = ("gb18030", *(f"cp{n}" for n in (874, 932, 949, 950, *range(1250, 1258))))
_SAMPLE_BYTES = 100_000
# Below these, chardet takes Western names for other alphabets. Danish passes for Baltic longest.
_SURE, _SURE_OF_BALTIC = 0.05, 0.15
_MORE_THAN_SIGNS = re.compile(
    r"[^\x00-\x7f\xa0€£¢¥°ºªµ±²³¼½¾\xd7÷‰§©®™«»·•…„“”\xb4\u2018\u2019\u2013\u2014]|[£³ºª][a-z]"
)
# What cp1252 makes of Turkish and Polish letters, and of lines that are UTF-8.
_GARBLED = re.compile(r"[ðýþÐÝÞ]|[aeiouy]³|[a-z][³¹¿][a-z]|Ã[¡-¿]")


def _detected(data: bytes) -> tuple[str | None, float]:
    """The name of a Python codec, or None for what is no text, and chardet's confidence."""
    import chardet

    encodings = ("utf-8", "utf-8-sig", *_WIDE, *_CODE_PAGES)
    found = chardet.detect(
        data, include_encodings=encodings, compat_names=False, no_match_encoding=None
    )
    return found["encoding"], found["confidence"]


def unicode_encoding(head: bytes) -> str:
    """The codec of a file that starts so: "utf-8", "utf-8-sig", or one of UTF-16 and UTF-32."""
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    # The delimiters and line ends of UTF-16 and UTF-32 hold zero bytes.
    encoding = _detected(head[:4096])[0] if 0 in head[:4096] else None
    return encoding if encoding in _WIDE else "utf-8"


class Decoder:
    """Recodes a file as UTF-8. The first bytes that are not ASCII settle its encoding."""

    def __init__(self, options: Options, file: str) -> None:
        self.file, self.encoding = file, options.encoding
        self.mark_size = 0
        self.numbers_only = options.numbers_only

    def decoded(self, chunks: Iterator[bytes], *, from_start: bool = True) -> Iterator[bytes]:
        """UTF-8 is passed on unchecked, so that a damaged byte is later found with its line."""
        chunk, decoder, offset = next(chunks, b""), None, 0
        if from_start:
            self._begin(chunk)
        while chunk:
            following = next(chunks, b"")
            if self.encoding is None and not chunk.isascii():
                self.encoding = self._guessed(chunk + following[:4096])
            text = chunk
            if self.encoding is not None and self.encoding != "utf-8":
                decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
                try:
                    text = decoder.decode(chunk, final=not following).encode()
                except UnicodeError as error:
                    raise DataError(
                        f"{self.file} is not {self.encoding} near byte "
                        f"{offset + getattr(error, 'start', 0):,}.\n"
                        "  If the file is whole, name its encoding with encoding=."
                    ) from None
            if from_start and not offset and text.startswith(codecs.BOM_UTF8):
                self.mark_size = len(codecs.BOM_UTF8)
                text = text[self.mark_size :]
            yield text
            chunk, offset = following, offset + len(chunk)

    def _begin(self, head: bytes) -> None:
        for magic, what in _NOT_TEXT.items():
            if head[:64].lstrip().startswith(magic):
                raise DataError(f"{self.file} is not plain text: it is {what}.")
        if self.encoding is None and (found := unicode_encoding(head)) != "utf-8":
            self.encoding = found
        if self.encoding is None and _is_binary(head[:4096]):
            raise DataError(
                f"{self.file} is not plain text: it holds binary data.\n"
                '  If it is text, name its encoding, as in encoding="utf-8" or "utf-16-le".'
            )
        if self.encoding == "utf-8-sig":
            self.encoding = "utf-8"

    def _guessed(self, data: bytes) -> str:
        if _is_mostly_utf8(data):
            return "utf-8"
        # chardet judges by pairs of letters, which the numbers of a table would drown.
        lines = data.splitlines()
        if len(data) > _SAMPLE_BYTES:
            context = [line[:200] for line in lines[:200] if line.isascii()]
            lines = [*context, *(line for line in lines if not line.isascii())][:20_000]
        words = re.sub(rb"[\x00-\x1f!-@]+", b"\n", b"\n".join(lines) + b"\n")
        encoding, confidence = _detected(words)
        western, text = (words.decode(e or "ascii", "replace") for e in ("cp1252", encoding))
        if text == western or confidence < (_SURE_OF_BALTIC if encoding == "cp1257" else _SURE):
            is_western = text == western or not _MORE_THAN_SIGNS.search(western)
            if is_western and not _GARBLED.search(western):
                return "cp1252"
        elif encoding is not None:
            return encoding
        if self.numbers_only:  # Its words are never given out.
            return "latin-1"
        raise self._undecided(words, encoding)

    def _undecided(self, words: bytes, likeliest: str | None) -> AmbiguityError:
        odd = b" ".join(dict.fromkeys(word for word in words.split() if not word.isascii()))
        readings: dict[str, str] = {}
        for name in (likeliest or "cp1252", "cp1252", "cp1250", "cp1254", "cp1251", "gb18030"):
            if "\ufffd" not in (text := odd.decode(name, "replace")):
                readings.setdefault(text, f'encoding="{name}" gives {text[:30]!r}')
        return AmbiguityError(
            f"{self.file} is not UTF-8, and its encoding cannot be told from its content.\n"
            f"  Name it with encoding=, or save the file as UTF-8. {'; '.join(readings.values())}"
        )


def _is_binary(head: bytes) -> bool:
    controls = len(re.findall(rb"[\x01-\x08\x10-\x19]", head))
    return 0 in head and (controls > len(head) / 100 or head.rstrip(b"\0").count(0) > len(head) / 8)


def _is_mostly_utf8(data: bytes) -> bool:
    """A few faults among valid UTF-8 are damage, for which chardet would name a code page."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    return broken <= (len(text) - len(text.encode("ascii", "ignore")) - broken) / 2
