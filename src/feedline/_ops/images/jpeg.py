"""Decodes JPEG through simplejpeg, at no larger a scale than is needed."""

import re
from collections.abc import Callable
from math import ceil

from feedline._core.structure import Array
from feedline._ops.images.any_format import check_pixels, decode_rgb
from feedline._ops.images.libraries import library
from feedline._ops.images.orientation import orientation_in, turned, upright
from feedline._ops.images.resizing import Size, resize_image
from feedline._ops.images.unfit import Unfit

# The decoder has every eighth, but the others are no faster than the next of these, and alias.
_DIVISORS = (8, 4, 2)
_APP1, _START_OF_SCAN, _END = 0xE1, 0xDA, b"\xff\xd9"
# Some cameras bend the standard in these ways, none of which touches a pixel.
_QUIRKS = re.compile(r"Invalid SOS parameters|unknown JFIF revision|Adobe color transform")
_PADDING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


def decode_jpeg(
    content: bytes, max_pixels: int, needed: Callable[[Size], Size] | None
) -> tuple[Array, Size]:
    """Upright pixels, and the full size. They are of that size, or of `needed(full size)`."""
    simplejpeg = library("simplejpeg")
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):  # Unusual subsampling or stray bytes, if it is not damage.
        return _through_pillow(content, max_pixels)
    check_pixels(height, width, max_pixels)
    orientation = _orientation(content)
    size = turned((height, width), orientation)
    wanted = turned(size if needed is None else needed(size), orientation)
    divisor = next((d for d in _DIVISORS if height >= d * wanted[0] and width >= d * wanted[1]), 1)
    high, wide = height / divisor, width / divisor
    try:
        # Strictly, because the decoder would otherwise fill what is missing with grey.
        if colours not in ("CMYK", "YCCK"):
            pixels = simplejpeg.decode_jpeg(content, min_height=ceil(high), min_width=ceil(wide))
            if divisor > 1:
                pixels = resize_image(pixels, wanted, (high, wide))
            return upright(pixels, orientation), size
        simplejpeg.decode_jpeg(content, "CMYK", min_height=1, min_width=1)
    except ValueError as error:
        if not _is_harmless(str(error), content):
            raise Unfit(f"is a cut or damaged JPEG: {error}.") from None
    return _through_pillow(content, max_pixels)


def _through_pillow(content: bytes, max_pixels: int) -> tuple[Array, Size]:
    pixels = decode_rgb(content, max_pixels)
    return pixels, (pixels.shape[0], pixels.shape[1])


def _is_harmless(complaint: str, content: bytes) -> bool:
    """Bytes left over after the last row are padding if all alike, and else a sign of damage."""
    if padding := _PADDING.search(complaint):
        end = content.rfind(_END)
        return len(set(content[end - int(padding[1]) : end])) == 1
    return bool(_QUIRKS.search(complaint))


def _orientation(content: bytes) -> int:
    at = 2
    while at + 4 <= len(content) and content[at] == 0xFF:
        marker = content[at + 1]
        if marker == _START_OF_SCAN:
            break
        if marker == 0xFF:  # A fill byte.
            at += 1
            continue
        end = at + 2 + (content[at + 2] << 8 | content[at + 3])
        if marker == _APP1 and content.startswith(b"Exif\0", at + 4):
            return orientation_in(content[at + 10 : end])
        at = end
    return 1
