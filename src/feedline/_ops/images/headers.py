"""What an image file's header says: the format, the depth, any loss, and which way is up."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from feedline._core.structure import Array
from feedline._ops.extras import library

# Pillow knows more, but hands some to other programs, and takes almost any bytes for others.
SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "PPM": rb"P[1-6]\s",
    "AVIF": rb"....ftypavi[fs]",
    "JPEG2000": rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51",
}
# The numbers of TIFF tags.
KIND, WIDTH, HEIGHT, BITS, COMPRESSION, PHOTOMETRIC = 254, 256, 257, 258, 259, 262
SAMPLES, PLANAR, SUB_IMAGES, EXTRA_SAMPLES, SAMPLE_FORMAT = 277, 284, 330, 338, 339

_PIXEL_CHUNKS = frozenset((b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"))
_RAW_EXIF = b"Raw profile type exif\0"
_LONGEST_EXIF = 1 << 20
_PNM_TOP = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d+)){3}")
_CODESTREAM, _DATA = b"\xff\x4f\xff\x51", b"\xff\x93"  # Markers in JPEG 2000.
_LOSSY_IN_TIFF = frozenset((6, 7, 34892))  # Three kinds of JPEG.
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WITH_LENGTH = frozenset([*range(0xC0, 0xD0), *range(0xDB, 0xFF)])
_REDUCED_OR_MASK = 0b101  # Bits of KIND.
_ORIENTATION_TAG = 0x0112
_SHORT, _LONG = 3, 4
# OpenCV's code for the flip that each orientation needs. From 5 on it follows a transposition.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def format_of(content: bytes) -> str | None:
    """The format, from the first 16 bytes."""
    return next((name for name, at in SIGNATURES.items() if re.match(at, content, re.S)), None)


class JpegHeader(NamedTuple):
    """What a JPEG says of its picture, before the pixels."""

    height: int
    width: int
    components: int
    orientation: int


def jpeg_header(content: bytes) -> JpegHeader | None:
    """None unless it is regular. The decoder's reader skips EXIF, and would give up the GIL."""
    at, last, frame, orientation = 2, len(content) - 10, None, 0
    while at <= last and content[at] == 0xFF:
        marker = content[at + 1]
        if marker == 0xFF:  # A fill byte.
            at += 1
            continue
        if marker == _START_OF_SCAN and frame and 0 not in frame:
            return JpegHeader._make((*frame, orientation or 1))
        if marker not in _WITH_LENGTH:
            break
        end = at + 2 + (content[at + 2] << 8 | content[at + 3])
        if marker in _FRAMES:
            frame = frame or struct.unpack_from(">HHB", content, at + 5)
        elif marker == _APP1 and not orientation and content.startswith(b"Exif\0", at + 4):
            orientation = orientation_in(content[at + 10 : end])
        at = end
    return None


def bare_png(content: bytes) -> tuple[bytes, bytes]:
    """A PNG of just the chunks that pixels depend on, and its EXIF. Raises `ValueError`.

    Pillow does not verify the pixels' checksums as it loads, and refuses large metadata.
    """
    view, at, kind, exif = memoryview(content), 8, b"", b""
    kept = [view[:at]]
    while kind != b"IEND":
        kind, end = content[at + 4 : at + 8], at + 8 + int.from_bytes(view[at : at + 4])
        if end > len(content):
            raise ValueError("it ends before its last chunk")
        if kind in _PIXEL_CHUNKS:
            kept.append(view[at : end + 4])
        is_sound = zlib.crc32(view[at + 4 : end]) == int.from_bytes(view[end : end + 4])
        if not is_sound and kind != b"IEND":
            raise ValueError(f"the checksum of its chunk {kind!r} is wrong")
        if kind == b"eXIf":
            exif = content[at + 8 : end]
        elif not exif and content.startswith(_RAW_EXIF, at + 8):
            exif = _exif_in_text(kind, content[at + 8 + len(_RAW_EXIF) : end])
        at = end + 4
    return b"".join(kept), exif


def _exif_in_text(kind: bytes, text: bytes) -> bytes:
    """As ImageMagick writes it: a line with a name, one with a length, then hexadecimal digits."""
    with suppress(ValueError, zlib.error, IndexError):
        is_packed = kind == b"zTXt" or (kind == b"iTXt" and text[0] == 1)
        if kind != b"tEXt":
            text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[2]
        if is_packed:
            text = zlib.decompressobj().decompress(text, _LONGEST_EXIF)
        return bytes.fromhex(text.split(b"\n", 3)[3].decode())
    return b""


def tiff_pages(content: bytes) -> Iterator[Any]:
    """The tags of each page, also where Pillow has no mode for its pixels."""
    directory = library("PIL.TiffImagePlugin").ImageFileDirectory_v2
    header, stream, seen = content[: 16 if b"+" in content[:4] else 8], io.BytesIO(content), {0}
    start = directory(header).next
    while start not in seen:
        seen.add(stream.seek(start))
        if start + 2 > len(content):
            raise EOFError("it ends before one of its pages")
        (tags := directory(header)).load(stream)
        yield tags
        start = tags.next


def is_tiff_stack(content: bytes) -> bool:
    """Whether a later page is a picture of its own, and no thumbnail, pyramid level or mask."""
    pages = tiff_pages(content)
    first = next(pages)
    half = first[HEIGHT] * first[WIDTH] / 2  # Many writers do not mark their reduced copies.
    return any(
        not page.get(KIND, 0) & _REDUCED_OR_MASK and page.get(HEIGHT, 0) * page.get(WIDTH, 0) > half
        for page in pages
    )


def largest_value(name: str, content: bytes, image: Any) -> int:
    """The largest number that the file has room for in a channel. `image` is Pillow's."""
    bits = 8
    if name == "PNG":
        bits = content[24]
    elif name == "TIFF":
        bits = max(image.tag_v2.get(BITS, (1,)))
    elif name == "JPEG2000":
        bits = (content[content.index(_CODESTREAM) + 42] & 0x7F) + 1
    elif name == "AVIF":
        flags = content[content.index(b"av1C") + 6]
        bits = 12 if flags & 0x20 else 10 if flags & 0x40 else 8
    elif name == "PPM" and (match := _PNM_TOP.match(content)):
        return int(match[1])
    return 1 if image.mode == "1" else (1 << bits) - 1


def is_lossy(name: str, content: bytes, image: Any) -> bool:
    """Whether it was compressed by a method that changes values."""
    if name == "TIFF":
        return image.tag_v2.get(COMPRESSION) in _LOSSY_IN_TIFF
    if name == "JPEG2000":
        return _is_lossy_jpeg2000(content, image)
    if name == "WEBP":
        at = 12
        while (kind := content[at : at + 4]) not in (b"VP8 ", b"VP8L", b""):
            size = int.from_bytes(content[at + 4 : at + 8], "little")
            at += 8 + (16 if kind == b"ANMF" else size + size % 2)  # A frame holds chunks.
        return kind != b"VP8L"
    return name in ("JPEG", "AVIF")


def is_signed_jpeg2000(content: bytes) -> bool:
    return content[content.index(_CODESTREAM) + 42] >= 0x80


def _is_lossy_jpeg2000(content: bytes, image: Any) -> bool:
    """Nothing marks a stream that was cut to a rate, but it is too short for what it decodes to."""
    at = content.index(_CODESTREAM) + 2
    while content[at + 1] != 0x52:  # To the segment with the coding style.
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    mixes_colours, levels, is_reversible = content[at + 8], content[at + 9], content[at + 13]
    if not is_reversible:
        return True
    whole = io.BytesIO()
    image.save(whole, "JPEG2000", no_jp2=True, num_resolutions=levels + 1, mct=mixes_colours)
    ours, theirs = (len(stream.partition(_DATA)[2]) for stream in (whole.getvalue(), content[at:]))
    return theirs < 0.99 * ours


def orientation_in(exif: bytes) -> int:
    """From 1 to 8. Damaged EXIF counts as upright, as it does in viewers.

    Pillow's parser would hold the GIL for every other tag too, and warns of damage in them.
    """
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION_TAG and kind in (_SHORT, _LONG):
                (value,) = struct.unpack_from(order + "HI"[kind - _SHORT], tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def layout_of(content: bytes) -> tuple[tuple[int, int] | None, int]:
    """The height and width as stored, and the orientation. A damaged header gives None and 1."""
    name = format_of(content)
    with suppress(Exception):  # Pillow raises nearly every kind. Decoding names the damage.
        if name == "JPEG" and (header := jpeg_header(content)):
            return (header.height, header.width), header.orientation
        if name == "PNG":
            width, height = struct.unpack_from(">II", content, 16)
            has_exif = b"eXIf" in content or _RAW_EXIF in content
            return (height, width), orientation_in(bare_png(content)[1]) if has_exif else 1
        if name == "TIFF":
            tags = next(tiff_pages(content))
            orientation = tags.get(_ORIENTATION_TAG)
            return (tags[HEIGHT], tags[WIDTH]), orientation if orientation in range(1, 9) else 1
        if name:
            with library("PIL.Image").open(io.BytesIO(content), formats=[name]) as image:
                return (image.height, image.width), orientation_in(image.info.get("exif", b""))
    return None, 1


def turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def upright(pixels: Array, orientation: int) -> Array:
    if orientation >= 5:
        pixels = library("cv2").transpose(pixels)
    if orientation in _FLIPS:
        pixels = library("cv2").flip(pixels, _FLIPS[orientation])
    return pixels
