"""Decodes through Pillow: PNG, WebP, the rarer formats, and masks."""

import io
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from feedline._core.structure import Array
from feedline._ops.images.libraries import library
from feedline._ops.images.orientation import orientation_in, upright
from feedline._ops.images.unfit import Unfit

# Pillow knows more, but hands some to other programs, and takes almost any bytes for others.
_SIGNATURES = {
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


@cache
def _signatures() -> re.Pattern[bytes]:
    groups = (b"(?P<%s>%s)" % (name.encode(), start) for name, start in _SIGNATURES.items())
    return re.compile(b"|".join(groups), re.DOTALL)


def format_of(content: bytes) -> str | None:
    """The format, from the first 16 bytes."""
    match = _signatures().match(content)
    return match.lastgroup if match else None


def check_pixels(height: int, width: int, most: int) -> None:
    if height * width > most:
        raise Unfit(
            f"is {height:,} by {width:,} pixels, more than max_pixels={most:,}.\n"
            "  Raise max_pixels if the image is really so large."
        )


def decode_rgb(content: bytes, max_pixels: int) -> Array:
    return _decoded(content, max_pixels, _rgb)


def decode_mask(content: bytes, max_pixels: int) -> Array:
    """The stored numbers: a palette's indices, not its colours."""
    if format_of(content) == "JPEG":
        raise Unfit("is a JPEG, whose compression makes up classes along every edge.\n  Use PNG.")
    return _decoded(content, max_pixels, _numbers)


class _Content(io.BytesIO):
    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        piece = super().read(size)
        self.ran_out |= not piece and size != 0
        return piece


def _decoded(content: bytes, max_pixels: int, convert: Callable[[Any], Array]) -> Array:
    name, stream = format_of(content), _Content(content)
    if name is None:
        found = f"it begins with {content[:16]!r}" if content else "it is empty"
        raise Unfit(f"is no image of a known format ({', '.join(_SIGNATURES)}): {found}.")
    try:
        with library("PIL.Image").open(stream, formats=[name]) as image:
            check_pixels(image.height, image.width, max_pixels)
            if name == "PNG":  # Loading does not check the pixels' checksums.
                library("PIL.Image").open(io.BytesIO(content), formats=[name]).verify()
            stream.ran_out = False
            image.load()
            # Many programs set this for the whole process, and Pillow then fills in the rest.
            # Its JPEG 2000 decoder reads past the end of sound files too.
            is_cut = b"\xff\xd9" not in content[-16:] if name == "JPEG2000" else stream.ran_out
            if is_cut and library("PIL.ImageFile").LOAD_TRUNCATED_IMAGES:
                raise OSError("image file is truncated")
            pixels, exif = convert(image), image.info.get("exif")
    except (Unfit, MemoryError):
        raise
    except library("PIL.Image").DecompressionBombError as error:
        raise Unfit(
            f"has too many pixels: {error}\n"
            "  If it is really so large, raise max_pixels and PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        cause = "its header cannot be read" if "cannot identify" in str(error) else error
        raise Unfit(f"is a cut or damaged {name}: {cause}.") from None
    return upright(pixels, orientation_in(exif) if isinstance(exif, bytes) else 1)


def _rgb(image: Any) -> Array:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # Pillow's own conversion would clip everything above 255 to white.
        return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    if image.mode in ("I", "F"):
        raise Unfit(
            "holds signed, 32-bit or float values, which have no one way to become 0 to 255.\n"
            "  Decode and scale it in a map."
        )
    image.info.pop("transparency", None)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _numbers(image: Any) -> Array:
    values = np.asarray(image)
    if image.mode in ("RGB", "RGBA", "LA"):
        colours = values[..., : 1 if image.mode == "LA" else 3]
        values = colours[..., 0] if (colours == colours[..., :1]).all() else values
    if values.ndim == 3 or values.dtype.kind == "f" or values.min() < 0 or values.max() > 255:
        raise Unfit(
            f"holds {'colours' if values.ndim == 3 else 'other numbers'}, where a mask has one "
            "whole number from 0 to 255 for each pixel.\n  Decode it in a map."
        )
    return values.astype(np.uint8)
