"""From an image's own channels and depth to those that were asked for, without a silent loss."""

from typing import NamedTuple

import numpy as np

from feedline._core.structure import Array
from feedline._ops.images.any_format import Decoded, decode_colours, decode_indices
from feedline._ops.images.headers import format_of
from feedline._ops.images.libraries import library
from feedline._ops.images.unfit import Unfit

LUMA = np.array([0.299, 0.587, 0.114])
# Sensors of 10 to 14 bits are stored in 16, whose high bytes are then nearly black or flat.
_DARK_BELOW, _NARROW_SPANS = 1 << 14, range(64, 1 << 12)


class Target(NamedTuple):
    """The user's `channels` and `dtype`. None is 3 and uint8, unless that would lose the image."""

    channels: int | None = None
    dtype: str | None = None


def decode_pixels(content: bytes, max_pixels: int, target: Target) -> Array:
    decoded = decode_colours(content, max_pixels, exact=target.dtype not in (None, "uint8"))
    return converted(decoded, target)


def converted(decoded: Decoded, target: Target) -> Array:
    (pixels, white), (channels, dtype) = decoded, target
    if channels is None and _is_all_in_alpha(pixels):
        raise Unfit(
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
        raise Unfit(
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
        raise Unfit(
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
    raise Unfit(f"holds {pixels.dtype} values that {dtype} would change.\n  {cure}")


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
    pixels = decode_indices(content, max_pixels, exact).pixels
    if not exact and format_of(content) in ("JPEG", "WEBP", "AVIF"):  # These tint what was grey.
        pixels = _with_channels(pixels, 1, 255)
    colours = _without_alpha(pixels)
    values = colours[..., 0]
    if colours.shape[2] == 3 and not _is_grey(colours):
        found, options = "colours", "channels=3"
    elif exact and _is_all_in_alpha(pixels):
        found, options = "its picture in the alpha channel", "channels=4"
    elif (
        values.dtype == np.uint8
        or ((values >= 0) & (values <= 255) & (values // 1 == values)).all()
    ):
        return np.ascontiguousarray(values, np.uint8)
    else:
        found, options = "other numbers", f"channels=1, dtype={_holding(pixels)!r}"
    unchecked = " To drop alpha all the same, pass exact_masks=False." * (options == "channels=4")
    raise Unfit(
        f"holds {found}, where a mask has one whole number from 0 to 255 for each pixel.\n"
        f"  Give the field a decode_image({options}) of its own, without a size, and then name it "
        f"in augment(..., mask=).{unchecked}"
    )
