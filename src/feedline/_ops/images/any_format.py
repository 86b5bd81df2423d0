"""Decodes what is no plain JPEG, to the channels and depth asked for, without a silent loss.

Pillow does the work, or OpenCV where Pillow would lose bits.
"""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._ops.extras import library
from feedline._ops.images import headers

_IN_A_MAP = "Decode it in a map, with a library that reads it."
_PAGES = "Pass first_page=True to take the first page alone. For all, use tifffile in a map."
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA")
_INVERTED, _GREY, _RGB = 0, 1, 2  # What a TIFF's channels stand for.
LUMA = np.array([0.299, 0.587, 0.114])
# Sensors of 10 to 14 bits are stored in 16, whose high bytes are then nearly black or flat.
_DARK_BELOW, _NARROW_SPANS = 1 << 14, range(64, 1 << 12)


class Decoded(NamedTuple):
    """An image in its own channels and depth."""

    pixels: Array
    """Upright. The last axis is grey or RGB, followed by alpha if there is any."""
    white: int = 255
    """The value of full brightness, in uint8 and uint16."""


def check_pixels(height: int, width: int, most: int) -> None:
    if height * width > most:
        raise UnfitValue(
            f"is {height:,} by {width:,} pixels, more than max_pixels={most:,}.\n"
            "  Raise max_pixels if the image is really so large."
        )


def _indices(name: str, content: bytes, image: Any, exact: bool) -> Decoded:
    """The stored values, and of a palette its indices. `exact` refuses what a writer may alter."""
    if exact and headers.is_lossy(name, content, image):
        raise UnfitValue(
            f"is {name} with lossy compression, which makes up classes along every edge.\n"
            "  Save masks as PNG. To take it as it decodes, pass exact_masks=False."
        )
    if image.mode not in ("P", "PA"):
        return _colours(name, content, image, exact=True)
    if exact and name == "GIF":
        _check_numbering(image)
    return Decoded(np.atleast_3d(np.array(image)))


def _check_numbering(image: Any) -> None:
    """GIF writers drop unused colours and count the others anew, or dither to a cube of colours."""
    palette, used = np.reshape(image.getpalette(), (-1, 3)), np.unique(np.asarray(image))
    is_compacted = used[-1] < len(used) and not palette[len(used) :].any()
    colours = np.unique(palette, axis=0)
    is_cube = len(colours) == np.prod([len(set(axis)) for axis in colours.T]) > 200
    are_levels = (used == palette[used].T).all()
    if (is_compacted and not are_levels) or (is_cube and colours[-1].min() > 250):
        raise UnfitValue(
            "is a GIF whose writer chose the palette, so its indices need not be the classes.\n"
            "  Save masks as PNG. To take the indices, pass exact_masks=False; for grey levels, "
            "give the field a decode_image(channels=1) of its own."
        )


def require_one_page(content: bytes) -> None:
    """The pages of a TIFF are slices, channels or sheets, for which the first does not stand."""
    try:
        is_stack = headers.format_of(content) == "TIFF" and headers.is_tiff_stack(content)
    except Exception as error:  # Pillow's parser raises nearly every kind.
        raise UnfitValue(f"is a cut or damaged TIFF: {error}.\n  {_PAGES}") from None
    if is_stack:
        raise UnfitValue(f"is a TIFF of several pages, and an image is one.\n  {_PAGES}")


class _Content(io.BytesIO):
    """Notes whether a decoder has asked for bytes beyond the end."""

    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        piece = super().read(size)
        self.ran_out |= not piece and size != 0
        return piece


def _decoded(content: bytes, max_pixels: int, convert: Callable[..., Decoded]) -> Decoded:
    name, pillow = headers.format_of(content), library("PIL.Image")
    if name is None:
        found = f"it begins with {content[:16]!r}.\n  Convert it to PNG. Or: {_IN_A_MAP}"
        raise UnfitValue(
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
    except (UnfitValue, MemoryError):
        raise
    except pillow.DecompressionBombError as error:
        raise UnfitValue(
            f"has too many pixels: {error}\n"
            "  If it is really so large, raise max_pixels and PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        cause = "its header cannot be read" if "cannot identify" in str(error) else error
        other = f"\n  Or it is a rare kind of TIFF. {_IN_A_MAP}" * (name == "TIFF")
        raise UnfitValue(f"is a cut or damaged {name}: {cause}.{other}") from None
    orientation = headers.orientation_in(exif) if isinstance(exif, bytes) else 1
    return Decoded(np.atleast_3d(headers.upright(pixels, orientation)), white)


def _colours(name: str, content: bytes, image: Any, exact: bool) -> Decoded:
    """With `exact` the values are the stored ones. Otherwise they may be stretched to 255."""
    white = 255 if image.mode in ("P", "PA") else headers.largest_value(name, content, image)
    if exact and name == "JPEG2000" and headers.is_signed_jpeg2000(content):
        raise UnfitValue(f"is a JPEG2000 of signed values, which would be shifted.\n  {_IN_A_MAP}")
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
            raise UnfitValue(
                f"is a {name} of {white.bit_length()} bits in an odd layout.\n  {_IN_A_MAP}"
            )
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
    tags = next(headers.tiff_pages(content))
    if tags.get(headers.KIND) == 1 and headers.SUB_IMAGES in tags:
        raise UnfitValue(
            f"is a camera's raw file, of which only a thumbnail would show.\n  {_IN_A_MAP}"
        )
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
        raise UnfitValue(f"is a TIFF of {layout}, in a layout that is not read.\n  {_IN_A_MAP}")
    pixels = _through_opencv(content)
    if pixels is None or (pixels.dtype.kind, pixels.itemsize * 8) != (kind, bits):
        raise UnfitValue(f"is a TIFF of {layout} that is damaged, or packed oddly.\n  {_IN_A_MAP}")
    return Decoded(pixels, (1 << bits) - 1)


def _through_opencv(content: bytes) -> Array | None:
    cv2 = library("cv2")
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        return None
    pixels = np.atleast_3d(pixels)
    order = [2, 1, 0, 3][: pixels.shape[2]]  # OpenCV has blue first.
    return pixels.take(order, axis=2) if len(order) > 2 else pixels


class Target(NamedTuple):
    """The user's `channels` and `dtype`. None is 3 and uint8, unless that would lose the image."""

    channels: int | None = None
    dtype: str | None = None


def decode_pixels(content: bytes, max_pixels: int, target: Target) -> Array:
    colours = partial(_colours, exact=target.dtype not in (None, "uint8"))
    return converted(_decoded(content, max_pixels, colours), target)


def converted(decoded: Decoded, target: Target) -> Array:
    (pixels, white), (channels, dtype) = decoded, target
    if channels is None and _is_all_in_alpha(pixels):
        raise UnfitValue(
            "is one flat colour with its picture in the alpha channel, which would be dropped.\n"
            "  Pass channels=4 to keep alpha, or channels=3 to drop it all the same."
        )
    if dtype not in (None, "uint8"):
        opaque = 1 if pixels.dtype.kind == "f" else white
        return _with_channels(_exactly(pixels, np.dtype(dtype)), channels or 3, opaque)
    if pixels.dtype == np.uint16:
        if dtype is None and white == 65535:
            _check_high_bytes(_without_alpha(pixels))
        levels = pixels >> 8 if white == 65535 else (pixels.astype(np.uint32) << 8) // (white + 1)
        pixels = levels.astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise UnfitValue(
            f"holds {pixels.dtype}. Signed, 32-bit or float values have no one way to become 0 "
            f"to 255.\n  Pass dtype={_holding(pixels)!r} to keep them, and scale them in a map."
        )
    return _with_channels(pixels, channels or 3, 255)


def _without_alpha(pixels: Array) -> Array:
    return pixels[..., : 1 if pixels.shape[2] < 3 else 3]


def _is_all_in_alpha(pixels: Array) -> bool:
    if pixels.shape[2] not in (2, 4):
        return False
    colours, alpha = pixels[..., :-1], pixels[..., -1]
    # The sparse look first, which settles it for nearly every photo.
    is_flat = all((part == colours[0, 0]).all() for part in (colours[::16, ::16], colours))
    return is_flat and bool((alpha != alpha[0, 0]).any())


def _check_high_bytes(colours: Array) -> None:
    low, high = int(colours.min()), int(colours.max())
    if high >= _DARK_BELOW and high - low not in _NARROW_SPANS:
        return
    if (colours % 257).any() and (colours % 256).any():  # Otherwise 8 bits were widened.
        raise UnfitValue(
            f"has 16 bits, but only values from {low:,} to {high:,}, which in 8 bits would be "
            f"{low >> 8} to {high >> 8}.\n  Pass dtype='uint16' or dtype='float32' to keep the "
            "values, or dtype='uint8' to take the high bytes all the same."
        )


def _holding(pixels: Array) -> str:
    """A dtype for `decode_image` that has room for values of this kind."""
    fitting = (name for name in ("uint16", "float32") if np.can_cast(pixels.dtype, name))
    return next(fitting, "float64")


def _exactly(pixels: Array, dtype: np.dtype[np.generic]) -> Array:
    with np.errstate(all="ignore"):
        cast = pixels.astype(dtype, copy=False)
        is_safe = pixels.itemsize < 8 and np.can_cast(pixels.dtype, dtype)
        if is_safe or (
            np.array_equal(cast.astype(pixels.dtype), pixels, equal_nan=True)
            and np.array_equal(cast < 0, pixels < 0)
        ):
            return cast
    wider = _holding(pixels)
    cure = "Decode it in a map." if wider == dtype.name else f"Pass dtype={wider!r}."
    raise UnfitValue(f"holds {pixels.dtype} values that {dtype} would change.\n  {cure}")


def _with_channels(pixels: Array, channels: int, opaque: int) -> Array:
    have, cv2 = pixels.shape[2], library("cv2")
    if have == channels:
        return pixels
    colours = _without_alpha(pixels)
    if channels == 1:
        if have < 3 or _is_grey(colours):
            return np.ascontiguousarray(colours[..., :1])
        grey = colours @ LUMA[:, None]
        return np.asarray(grey if pixels.dtype.kind == "f" else np.rint(grey), pixels.dtype)
    if channels == 3 and have != 2 and pixels.dtype == np.uint8:  # NumPy is far slower.
        rgb: Array = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if have == 1 else cv2.COLOR_RGBA2RGB)
        return rgb
    result = np.empty((*pixels.shape[:2], channels), pixels.dtype)
    result[..., :3] = colours
    result[..., 3:] = pixels[..., 1:] if have == 2 else opaque
    return result


def _is_grey(colours: Array) -> bool:
    return bool((colours == colours[..., :1]).all())


def decode_mask(content: bytes, max_pixels: int, exact: bool) -> Array:
    """The stored numbers: a palette's indices, not its colours."""
    pixels = _decoded(content, max_pixels, partial(_indices, exact=exact)).pixels
    if not exact and headers.format_of(content) in ("JPEG", "WEBP", "AVIF"):  # These tint grey.
        pixels = _with_channels(pixels, 1, 255)
    colours = _without_alpha(pixels)
    values = colours[..., 0]
    if colours.shape[2] == 3 and not _is_grey(colours):
        found, options = "colours", "channels=3"
    elif exact and _is_all_in_alpha(pixels):
        found, options = "its picture in the alpha channel", "channels=4"
    elif values.dtype == np.uint8 or np.array_equal(values, values.clip(0, np.uint8(255)) // 1):
        return np.ascontiguousarray(values, np.uint8)
    else:
        found, options = "other numbers", f"channels=1, dtype={_holding(pixels)!r}"
    unchecked = " To drop alpha all the same, pass exact_masks=False." * (options == "channels=4")
    raise UnfitValue(
        f"holds {found}, where a mask has one whole number from 0 to 255 for each pixel.\n"
        f"  Give the field a decode_image({options}) of its own, without a size, and then name it "
        f"in augment(..., mask=).{unchecked}"
    )
