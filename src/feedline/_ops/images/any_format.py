"""Decodes what is no plain JPEG: through Pillow, or through OpenCV where Pillow would lose bits."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline._core.structure import Array
from feedline._ops.images import headers
from feedline._ops.images.libraries import library
from feedline._ops.images.orientation import orientation_in, upright
from feedline._ops.images.unfit import Unfit

IN_A_MAP = "Decode it in a map, with a library that reads it."
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA")
_INVERTED, _GREY, _RGB = 0, 1, 2  # What a TIFF's channels stand for.


class Decoded(NamedTuple):
    pixels: Array
    """Upright. The last axis is grey or RGB, followed by alpha if there is any."""
    white: int = 255
    """The value of full brightness, in uint8 and uint16."""


def check_pixels(height: int, width: int, most: int) -> None:
    if height * width > most:
        raise Unfit(
            f"is {height:,} by {width:,} pixels, more than max_pixels={most:,}.\n"
            "  Raise max_pixels if the image is really so large."
        )


def decode_colours(content: bytes, max_pixels: int, exact: bool) -> Decoded:
    """With `exact` the values are the stored ones. Otherwise they may be stretched to 255."""
    return _decoded(content, max_pixels, partial(_colours, exact=exact))


def decode_indices(content: bytes, max_pixels: int, exact: bool) -> Decoded:
    """The stored values, and of a palette its indices. `exact` refuses what a writer may alter."""

    def indices(name: str, content: bytes, image: Any) -> Decoded:
        if exact and headers.is_lossy(name, content, image):
            raise Unfit(
                f"is {name} with lossy compression, which makes up classes along every edge.\n"
                "  Save masks as PNG. To take it as it decodes, pass exact_masks=False."
            )
        if image.mode not in ("P", "PA"):
            return _colours(name, content, image, exact=True)
        if exact and name == "GIF":
            _check_numbering(image)
        return Decoded(np.atleast_3d(np.array(image)))

    return _decoded(content, max_pixels, indices)


def _check_numbering(image: Any) -> None:
    """GIF writers drop unused colours and count the others anew, or dither to a cube of colours."""
    palette, used = np.reshape(image.getpalette(), (-1, 3)), np.unique(np.asarray(image))
    is_compacted = used[-1] < len(used) and not palette[len(used) :].any()
    colours = np.unique(palette, axis=0)
    is_cube = len(colours) == np.prod([len(set(axis)) for axis in colours.T]) > 200
    are_levels = (used == palette[used].T).all()
    if (is_compacted and not are_levels) or (is_cube and colours[-1].min() > 250):
        raise Unfit(
            "is a GIF whose writer chose the palette, so its indices need not be the classes.\n"
            "  Save masks as PNG. To take the indices, pass exact_masks=False; for grey levels, "
            "give the field a decode_image(channels=1) of its own."
        )


class _Content(io.BytesIO):
    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        piece = super().read(size)
        self.ran_out |= not piece and size != 0
        return piece


def _decoded(
    content: bytes, max_pixels: int, convert: Callable[[str, bytes, Any], Decoded]
) -> Decoded:
    name, pillow = headers.format_of(content), library("PIL.Image")
    if name is None:
        found = f"it begins with {content[:16]!r}.\n  Convert it to PNG. Or: {IN_A_MAP}"
        raise Unfit(
            f"is no image of a known format ({', '.join(headers.SIGNATURES)}): "
            f"{found if content else 'it is empty.'}"
        )
    try:
        content, exif = headers.bare_png(content) if name == "PNG" else (content, b"")
        if name == "TIFF" and (deep := _deep_tiff(content, max_pixels)):
            return deep
        stream = _Content(content)
        with pillow.open(stream, formats=[name]) as image:
            check_pixels(image.height, image.width, max_pixels)
            stream.ran_out = False
            image.load()
            # Many programs set this for the whole process, and Pillow then fills in the rest.
            # Its JPEG 2000 decoder reads past the end of sound files too.
            is_cut = b"\xff\xd9" not in content[-16:] if name == "JPEG2000" else stream.ran_out
            if is_cut and library("PIL.ImageFile").LOAD_TRUNCATED_IMAGES:
                raise OSError("image file is truncated")
            (pixels, white), exif = convert(name, content, image), exif or image.info.get("exif")
    except (Unfit, MemoryError):
        raise
    except pillow.DecompressionBombError as error:
        raise Unfit(
            f"has too many pixels: {error}\n"
            "  If it is really so large, raise max_pixels and PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        cause = "its header cannot be read" if "cannot identify" in str(error) else error
        other = f"\n  Or it is a rare kind of TIFF. {IN_A_MAP}" * (name == "TIFF")
        raise Unfit(f"is a cut or damaged {name}: {cause}.{other}") from None
    orientation = orientation_in(exif) if isinstance(exif, bytes) else 1
    return Decoded(np.atleast_3d(upright(pixels, orientation)), white)


def _colours(name: str, content: bytes, image: Any, exact: bool) -> Decoded:
    white = 255 if image.mode in ("P", "PA") else headers.largest_value(name, content, image)
    if exact and name == "JPEG2000" and headers.is_signed_jpeg2000(content):
        raise Unfit(f"is a JPEG2000 of signed values, which would be shifted.\n  {IN_A_MAP}")
    if name == "BMP" and image.mode == "1" and (right := _through_opencv(content)) is not None:
        # Pillow takes any black and white palette for one bit a pixel, whatever the depth.
        image = library("PIL.Image").fromarray(right[..., 0] > 0)
    is_deep_grey = image.mode.startswith("I")
    if is_deep_grey and (name in ("PNG", "TIFF") or white == 65535):
        return Decoded(np.atleast_3d(np.asarray(image).astype(np.uint16)), white)
    # Pillow has stretched or cut these.
    if white > 255 and (exact or is_deep_grey or (white == 65535 and name != "TIFF")):
        pixels = None if name == "TIFF" else _through_opencv(content)
        if pixels is None or pixels.dtype != np.uint16:
            raise Unfit(f"is a {name} of {white.bit_length()} bits in an odd layout.\n  {IN_A_MAP}")
        return Decoded(pixels, white)
    is_inverted = name == "TIFF" and image.tag_v2.get(headers.PHOTOMETRIC) == _INVERTED
    if image.mode not in _PLAIN_MODES or "transparency" in image.info:
        mode = "L" if image.mode == "1" else "RGB"
        image = image.convert("RGBA" if image.has_transparency_data else mode)
    pixels = np.atleast_3d(np.array(image))
    if exact and is_inverted and white > 1:
        pixels = 255 - pixels
    if not exact or white >= 255:
        return Decoded(pixels)
    stretch = 256 / (white + 1) if name == "JPEG2000" else 255 / white
    return Decoded(np.rint(pixels / stretch).astype(np.uint8), white)


def _deep_tiff(content: bytes, max_pixels: int) -> Decoded | None:
    """None for a layout that Pillow keeps whole, and for the rare ones that only Pillow reads."""
    tags = headers.tiff_tags(content)
    if tags.get(headers.KIND) == 1 and headers.SUB_IMAGES in tags:
        raise Unfit(f"is a camera's raw file, of which only a thumbnail would show.\n  {IN_A_MAP}")
    bits, samples = max(tags.get(headers.BITS, (1,))), tags.get(headers.SAMPLES, 1)
    kind = " uif"[min(tags.get(headers.SAMPLE_FORMAT, (1,))[0], 3)]
    meaning = tags.get(headers.PHOTOMETRIC, _GREY)
    is_plain = meaning in (_GREY, _RGB)
    deepest_in_pillow = 8 if samples > 1 and is_plain else 16
    # Pillow would drop a fourth channel that is not called alpha.
    has_fourth = tags.get(headers.EXTRA_SAMPLES) == (0,) and tags.get(headers.PLANAR) != 2
    are_bands = (meaning == _GREY and samples > 2) or (meaning == _RGB and has_fourth)
    if kind == "u" and bits <= deepest_in_pillow and not are_bands:
        return None
    check_pixels(tags[headers.HEIGHT], tags[headers.WIDTH], max_pixels)
    numbers = "floats" if kind == "f" else "integers"
    layout = f"{samples} channel{'s' * (samples > 1)} of {bits}-bit {numbers}"
    # OpenCV mixes up the values of other layouts, and does not say so.
    is_read = samples == 1 or (meaning == _RGB and samples < 5 and tags.get(headers.PLANAR) != 2)
    if not (is_read and is_plain and bits in (8, 16, 32, 64)):
        raise Unfit(f"is a TIFF of {layout}, in a layout that is not read.\n  {IN_A_MAP}")
    pixels = _through_opencv(content)
    if pixels is None or (pixels.dtype.kind, pixels.itemsize * 8) != (kind, bits):
        raise Unfit(f"is a TIFF of {layout} that is damaged, or packed oddly.\n  {IN_A_MAP}")
    return Decoded(pixels, (1 << bits) - 1)


def _through_opencv(content: bytes) -> Array | None:
    cv2 = library("cv2")
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        return None
    pixels = np.atleast_3d(pixels)
    order = [2, 1, 0, 3][: pixels.shape[2]]  # OpenCV has blue first.
    return pixels.take(order, axis=2) if len(order) > 2 else pixels
