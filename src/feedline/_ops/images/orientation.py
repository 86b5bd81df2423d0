"""The EXIF orientation: which way the camera was held."""

import struct

from feedline._core.structure import Array
from feedline._ops.images.libraries import library
from feedline._ops.images.resizing import Size

_TAG = 0x0112
_SHORT, _LONG = 3, 4
# OpenCV's code for the flip that each orientation needs. From 5 on it follows a transposition.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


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
            if tag == _TAG and kind in (_SHORT, _LONG):
                (value,) = struct.unpack_from(order + "HI"[kind - _SHORT], tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def upright(pixels: Array, orientation: int) -> Array:
    if orientation >= 5:
        pixels = library("cv2").transpose(pixels)
    if orientation in _FLIPS:
        pixels = library("cv2").flip(pixels, _FLIPS[orientation])
    return pixels
