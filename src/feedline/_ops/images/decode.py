"""`decode_image`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._core.arguments import flag, one_of, whole_number
from feedline._core.chainable import D
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.values import UnfitValue
from feedline._ops.decoding.decoder import encoded, raising_or_skipping, require_encoded
from feedline._ops.extras import require
from feedline._ops.field_step import SkipsUnfitRows
from feedline._ops.images.annotations import DTYPES, FITS, AnnotatedImage, Fill
from feedline._ops.images.any_format import Decoded, Target, converted, decode_mask, decode_pixels
from feedline._ops.images.jpeg import decode_jpeg
from feedline._ops.images.resizing import Size, checked_size, pixels_of, resize_image
from feedline._ops.images.step import ImageFields, ImageStep
from feedline._ops.named_fields import Place
from feedline.errors import PlanError

MAX_PIXELS = 80_000_000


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
    boxes: Place = None,
    box_format: str | None = None,
    unchanged: Place | list[Place] = None,
    max_pixels: int = MAX_PIXELS,
    on_error: str = "raise",
) -> D:
    """Replaces a field's bytes with upright uint8 RGB, height by width. It uses all cores.

    The format is told by the content. `size` is (height, width), and `fit` says how to reach it:
    `"stretch"`, `"crop"` the centre, or `"pad"` with `fill`. `mask` names encoded masks, which
    keep their stored numbers, and `boxes` a field in `box_format`; both follow their image.
    `exact_masks=False` accepts masks whose format alters values. `unchanged` is as in `augment`.

    `channels` is 1 for grey, 3, or 4 with alpha. A `dtype` of uint16, float32 or float64 keeps the
    stored values. An image that the defaults would leave black or flat is an error, unless
    `channels` or `dtype` is given.

    A cut or undecodable image, or one of more than `max_pixels`, is a `DataError`.
    `on_error="skip"` leaves its row out, counts it in `ds.skipped`, and makes a stream.

    >>> red_and_blue = b"P6 2 1 255 " + bytes([255, 0, 0, 0, 0, 255])
    >>> fl.from_arrays({"image": [red_and_blue]}).decode_image("image").peek()["image"].tolist()
    [[[255, 0, 0], [0, 0, 255]]]
    """
    name, plan = "decode_image", self._plan
    require(here(name), "simplejpeg", "cv2", "PIL.Image", "PIL.ImageFile", "PIL.TiffImagePlugin")
    kind = raising_or_skipping(plan, on_error, name, DecodeImage, _DecodeOrSkip)
    if one_of(fit, "fit", name, *FITS) != "stretch" and size is None:
        raise PlanError(f"{here(name)} needs a size for fit={fit!r}.")
    fills = {"fill": fill, "mask_fill": mask_fill}
    node = kind(
        plan,
        ImageFields.of(field, mask, boxes, box_format, unchanged, name),
        None if size is None else checked_size(size, name),
        fit,
        Fill(*(whole_number(value, key, name, least=0, most=255) for key, value in fills.items())),
        whole_number(max_pixels, "max_pixels", name),
        _checked_target(channels, dtype, name),
        flag(exact_masks, "exact_masks", name),
    )
    return self._then(node.checked())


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
            size = (image.shape[0], image.shape[1])
        if len(values) == 1 and self.fit == "stretch":  # The usual case, without the bookkeeping.
            return [resize_image(image, self.size or size)]
        values = [image, *values[1:]]
        for position in self.fields.masks:
            try:
                mask = encoded(values[position])
                values[position] = decode_mask(mask, self.max_pixels, self.exact_masks)
            except UnfitValue as unfit:
                raise UnfitValue(unfit.reason, field=(position,)) from None
        annotated = AnnotatedImage.of(values, box_format, size)
        if self.size is None:
            return values
        return annotated.fitted(self.size, self.fit, self.fill).values(values, box_format)


class _DecodeOrSkip(SkipsUnfitRows, DecodeImage):
    """`decode_image` with `on_error="skip"`."""

    def settings(self) -> dict[str, Any]:
        return {"max_pixels": self.max_pixels}
