"""Decodes JPEG through simplejpeg, at no larger a scale than is needed."""

import re
from functools import lru_cache
from math import ceil
from struct import unpack_from
from typing import NamedTuple

from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._ops.extras import library
from feedline._ops.images.annotations import scaled_size
from feedline._ops.images.any_format import Target, check_pixels, decode_pixels
from feedline._ops.images.headers import orientation_in, turned, upright
from feedline._ops.images.resizing import Picture, Size, pixels_of, resize_image

# The decoder has every eighth, but the others are no faster than the next of these, and alias.
_DIVISORS = (8, 4, 2)
_APP1, _START_OF_SCAN, _END = 0xE1, 0xDA, b"\xff\xd9"
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WITH_LENGTH = frozenset([*range(0xC0, 0xD0), *range(0xDB, 0xFF)])
# Some cameras bend the standard in these ways, none of which touches a pixel.
_QUIRKS = re.compile(r"Invalid SOS parameters|unknown JFIF revision|Adobe color transform")
_PADDING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


class _Header(NamedTuple):
    """What a JPEG says of its picture, before the pixels."""

    height: int
    width: int
    components: int
    orientation: int


def decode_jpeg(
    content: bytes, max_pixels: int, want: Size | None, fit: str
) -> tuple[Picture, Size]:
    """Upright RGB, and its full size. It is of that size, or scaled already for `want`."""
    header, simplejpeg = _header(content), library("simplejpeg")
    if header is None:
        return _through_pillow(content, max_pixels)
    check_pixels(header.height, header.width, max_pixels)
    size, wanted, reduced = _scaling(header, want, fit)
    try:
        # Strictly, because the decoder would otherwise fill what is missing with grey.
        if header.components == 4:
            simplejpeg.decode_jpeg(content, "CMYK", min_height=1, min_width=1)
            return _through_pillow(content, max_pixels)
        high, wide = reduced or (0, 0)
        picture = simplejpeg.decode_jpeg(content, min_height=ceil(high), min_width=ceil(wide))
    except ValueError as error:
        if _knows_header(content) and not _is_harmless(str(error), content):
            raise UnfitValue(f"is a cut or damaged JPEG: {error}.") from None
        return _through_pillow(content, max_pixels)
    if reduced:
        picture = resize_image(picture, wanted, reduced)
    if header.orientation != 1:
        picture = upright(pixels_of(picture), header.orientation)
    return picture, size


@lru_cache(maxsize=256)
def _scaling(
    header: _Header, want: Size | None, fit: str
) -> tuple[Size, Size, tuple[float, float] | None]:
    """The upright size; then, as stored, the size to reach and any reduced one to decode at."""
    height, width, _, orientation = header
    size = turned((height, width), orientation)
    wanted = turned(size if want is None else scaled_size(size, want, fit), orientation)
    for divisor in _DIVISORS:
        if height >= divisor * wanted[0] and width >= divisor * wanted[1]:
            return size, wanted, (height / divisor, width / divisor)
    return size, wanted, None


def _knows_header(content: bytes) -> bool:
    try:
        library("simplejpeg").decode_jpeg_header(content)
    except (ValueError, KeyError):  # Unusual subsampling, if it is not damage.
        return False
    return True


def _through_pillow(content: bytes, max_pixels: int) -> tuple[Array, Size]:
    pixels = decode_pixels(content, max_pixels, Target())
    return pixels, (pixels.shape[0], pixels.shape[1])


def _is_harmless(complaint: str, content: bytes) -> bool:
    """Bytes left over after the last row are padding if all alike, and else a sign of damage."""
    if padding := _PADDING.search(complaint):
        end = content.rfind(_END)
        return len(set(content[end - int(padding[1]) : end])) == 1
    return bool(_QUIRKS.search(complaint))


def _header(content: bytes) -> _Header | None:
    """None unless it is regular. The decoder's reader skips EXIF, and would give up the GIL."""
    at, last, frame, orientation = 2, len(content) - 10, None, 0
    while at <= last and content[at] == 0xFF:
        marker = content[at + 1]
        if marker == 0xFF:  # A fill byte.
            at += 1
            continue
        if marker == _START_OF_SCAN and frame and 0 not in frame:
            return _Header._make((*frame, orientation or 1))
        if marker not in _WITH_LENGTH:
            break
        end = at + 2 + (content[at + 2] << 8 | content[at + 3])
        if marker in _FRAMES:
            frame = frame or unpack_from(">HHB", content, at + 5)
        elif marker == _APP1 and not orientation and content.startswith(b"Exif\0", at + 4):
            orientation = orientation_in(content[at + 10 : end])
        at = end
    return None
