"""`decode_image`, and its fast way with JPEG."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._core.arguments import flag, one_of, whole_number
from feedline._core.chainable import D
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._ops.decoding.decoder import encoded, raising_or_skipping, require_encoded
from feedline._ops.extras import library, require
from feedline._ops.field_step import NeverSkipped, SkipsUnfitRows
from feedline._ops.images.any_format import (
    Decoded,
    Target,
    check_pixels,
    converted,
    decode_mask,
    decode_pixels,
    require_one_page,
)
from feedline._ops.images.augment import ImageFields, ImageStep, with_followers_checked
from feedline._ops.images.geometry import (
    DTYPES,
    FITS,
    AnnotatedImage,
    Fill,
    Picture,
    Size,
    optional_size,
    pixels_of,
    resize_image,
    scaled_size,
)
from feedline._ops.images.headers import JpegHeader, jpeg_header, layout_of, turned, upright
from feedline._ops.named_fields import Place
from feedline.errors import PlanError

MAX_PIXELS = 80_000_000
# The decoder has every eighth, but the others are no faster than the next of these, and alias.
_DIVISORS = (8, 4, 2)
# Some cameras bend the standard in these ways, none of which touches a pixel.
_QUIRKS = re.compile(r"Invalid SOS parameters|unknown JFIF revision|Adobe color transform")
_PADDING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


def decode_image(
    self: D,
    field: Place = None,
    *,
    size: int | Sequence[int] | None = None,
    fit: str = "stretch",
    fill: int = 0,
    channels: int | None = None,
    dtype: DTypeLike | None = None,
    mask: Place | list[Place] = None,
    mask_fill: int = 0,
    exact_masks: bool = True,
    turn_masks: bool | None = None,
    boxes: Place = None,
    box_format: str | None = None,
    unchanged: Place | list[Place] = None,
    first_page: bool = False,
    max_pixels: int = MAX_PIXELS,
    on_error: str = "raise",
) -> D:
    """Replaces a field's bytes with upright uint8 RGB, height by width. It uses all cores.

    The format is told by the content. `size` is (height, width), and `fit` says how to reach it:
    `"stretch"`, `"crop"` the centre, or `"pad"` with `fill`. `mask` names encoded masks, which
    keep their stored numbers, and `boxes` a field in `box_format`; both follow their image.
    `exact_masks=False` accepts masks whose format alters values. `unchanged` is as in `augment`.
    `turn_masks` says whether masks without an EXIF orientation get that of their image.

    `channels` is 1 for grey, 3, or 4 with alpha. A `dtype` of uint16, float32 or float64 keeps the
    stored values. An image that the defaults would leave black or flat is an error, unless
    `channels` or `dtype` is given. So is a TIFF of several pages, unless `first_page=True`.

    A cut or undecodable image, or one of more than `max_pixels`, is a `DataError`.
    `on_error="skip"` leaves its row out, counts it in `ds.skipped`, and makes a stream.

    >>> red_and_blue = b"P6 2 1 255 " + bytes([255, 0, 0, 0, 0, 255])
    >>> fl.from_arrays({"image": [red_and_blue]}).decode_image("image").peek()["image"].tolist()
    [[[255, 0, 0], [0, 0, 255]]]
    """
    name, plan = "decode_image", self._plan
    require(here(name), "simplejpeg", "cv2", "PIL.Image", "PIL.ImageFile", "PIL.TiffImagePlugin")
    kind = raising_or_skipping(plan, on_error, name, DecodeImage, _DecodeOrSkip)
    fills = {"fill": fill, "mask_fill": mask_fill}
    node = kind(
        plan,
        ImageFields.of(field, mask, boxes, box_format, unchanged, name),
        optional_size(size, fit, name, *FITS),
        fit,
        Fill(*(whole_number(value, key, name, least=0, most=255) for key, value in fills.items())),
        whole_number(max_pixels, "max_pixels", name),
        _checked_target(channels, dtype, name),
        flag(exact_masks, "exact_masks", name),
        flag(first_page, "first_page", name),
        None if turn_masks is None else flag(turn_masks, "turn_masks", name),
    )
    return self._then(with_followers_checked(node).checked())


def _checked_target(channels: Any, dtype: Any, name: str) -> Target:
    if channels is not None and whole_number(channels, "channels", name) not in (1, 3, 4):
        raise PlanError(f"{here(name)} needs channels to be 1, 3 or 4, not {channels!r}.")
    if dtype is not None:
        with suppress(TypeError, ValueError):
            dtype = np.dtype(dtype).name
        one_of(dtype, "dtype", name, *DTYPES)
    return Target(channels and int(channels), dtype)


@dataclass(frozen=True, eq=False, repr=False)
class DecodeImage(ImageStep):
    """Decodes an image and its masks, and brings them and the boxes to `size`."""

    size: Size | None
    fit: str
    fill: Fill
    max_pixels: int
    target: Target
    exact_masks: bool
    first_page: bool = False
    turn_masks: bool | None = None

    name = "decode_image"

    def arguments(self) -> str:
        fit = "" if self.fit == "stretch" else f", fit={self.fit!r}"
        return f"{self.fields}, size={self.size}{fit}" if self.size else str(self.fields)

    @property
    def fixes_size(self) -> bool:
        return self.size is not None

    def displaces(self, argument: str, box_format: str) -> bool:
        # A mask of the wrong size is noticed anyway, and shares of the image survive a stretch.
        are_shares = box_format.startswith("rel_") and self.fit == "stretch"
        return self.moves_pixels and argument == "boxes" and not are_shares

    def row_specs(self, specs: list[Spec]) -> list[Spec]:
        pictures, size = self.fields.resized, self.size or (None, None)
        for number, spec in enumerate(specs[:pictures]):
            require_encoded(spec, (number,))
        masks = [Spec(size, np.uint8) for _ in self.fields.masks]
        image = Spec((*size, self.target.channels or 3), self.target.dtype or np.uint8)
        return [image, *masks, *specs[pictures:]]

    def compute(self, values: list[Any], rng: Any) -> list[Any]:
        content, box_format = encoded(values[0]), self.fields.box_format
        if content.startswith(b"\xff\xd8\xff"):
            image, size = decode_jpeg(content, self.max_pixels, self.size, self.fit)
            if any(self.target):
                image = converted(Decoded(pixels_of(image)), self.target)
        else:
            image = decode_pixels(content, self.max_pixels, self.target)
            self._check_pages(content)
            size = (image.shape[0], image.shape[1])
        if len(values) == 1 and self.fit == "stretch":  # The usual case, without the bookkeeping.
            return [resize_image(image, self.size or size)]
        values = [image, *values[1:]]
        for position in self.fields.masks:
            try:
                values[position] = self._mask(encoded(values[position]), content, size)
            except UnfitValue as unfit:
                raise type(unfit)(unfit.reason, field=(position,)) from None
        annotated = AnnotatedImage.of(values, box_format, size)
        if self.size is None:
            return values
        return annotated.fitted(self.size, self.fit, self.fill).values(values, box_format)

    def _mask(self, content: bytes, image: bytes, size: Size) -> Array:
        mask = decode_mask(content, self.max_pixels, self.exact_masks)
        self._check_pages(content)
        orientation = 1 if self.turn_masks is False else layout_of(image)[1]
        if orientation == 1 or layout_of(content)[1] != 1:
            return mask
        if self.turn_masks:
            return upright(mask, orientation)
        if mask.shape == turned(size, orientation):
            raise NeverSkipped(
                f"has no EXIF orientation, and its image has {orientation}, so it may have been "
                "drawn on the image as it is stored.\n  If so, pass turn_masks=True. If it was "
                "drawn on the upright image, pass turn_masks=False."
            )
        return mask

    def _check_pages(self, content: bytes) -> None:
        if not self.first_page:
            require_one_page(content)


class _DecodeOrSkip(SkipsUnfitRows, DecodeImage):
    """`decode_image` with `on_error="skip"`."""

    def settings(self) -> dict[str, Any]:
        return {"max_pixels": self.max_pixels}


def decode_jpeg(
    content: bytes, max_pixels: int, want: Size | None, fit: str
) -> tuple[Picture, Size]:
    """Upright RGB, and its full size. It is decoded at no larger a scale than `want` needs."""
    header, simplejpeg = jpeg_header(content), library("simplejpeg")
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
    header: JpegHeader, want: Size | None, fit: str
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
        end = content.rfind(b"\xff\xd9")
        return len(set(content[end - int(padding[1]) : end])) == 1
    return bool(_QUIRKS.search(complaint))
