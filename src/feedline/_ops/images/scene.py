"""An image with the masks and boxes that follow it through each change of geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._core.structure import Array
from feedline._ops.images.boxes import clipped, extent, from_corners, to_corners
from feedline._ops.images.libraries import library
from feedline._ops.images.resampled import Picture, Resampled, pixels_of
from feedline._ops.images.resizing import Size, resize_image, resize_mask, with_channels_of
from feedline._ops.images.unfit import Unfit, kind_of

FITS = ("stretch", "crop", "pad")
DTYPES = ("uint8", "uint16", "float32", "float64")
_DTYPES = frozenset(map(np.dtype, DTYPES))


class Fill(NamedTuple):
    """What shows where the picture does not reach."""

    image: float = 0
    mask: float = 0


def check_image(shape: Sequence[int | None], dtype: np.dtype[Any], kind: str) -> None:
    channels = shape[2] if len(shape) == 3 else 1
    if len(shape) in (2, 3) and dtype in _DTYPES and 0 not in shape and (channels or 1) <= 4:
        return
    advice = "Its dtype must be uint8, uint16, float32 or float64."
    if dtype.hasobject:
        advice = "Call decode_image first."
    elif dtype in _DTYPES:
        advice = "Give one image, height by width, with at most 4 channels on a last axis."
    raise Unfit(f"is {kind}, where an image is needed.\n  {advice}")


class Scene(NamedTuple):
    """No method writes to an array. Their results may be views, or the arrays themselves."""

    image: Picture
    size: Size
    """That of the masks and boxes. A JPEG that is about to be resized may be smaller already."""
    masks: Sequence[Array] = ()
    corners: Array | None = None

    @classmethod
    def of(cls, values: Sequence[Any], box_format: str, size: Size | None = None) -> Scene:
        """`values` are the image, its masks, and the boxes if there is a `box_format`."""
        image, masks = values[0], values[1 : -1 if box_format else None]
        if isinstance(image, np.ndarray):
            if image.shape[2:] != (3,) or image.dtype != np.uint8 or not image.size:
                check_image(image.shape, image.dtype, kind_of(image))
        elif not isinstance(image, Resampled):
            check_image((), np.dtype(object), kind_of(image))
        size = size or image.shape[:2]
        for number, mask in enumerate(masks):
            if not isinstance(mask, np.ndarray) or mask.shape[:2] != size:
                raise Unfit(
                    f"is {kind_of(mask)}, but its image is {size[0]} high and {size[1]} wide.\n"
                    "  A mask has its image's height and width as its first two axes.",
                    number,
                )
        corners = to_corners(values[-1], box_format, size) if box_format else None
        return cls(image, size, masks, corners)

    def values(self, given: Sequence[Any], box_format: str) -> list[Picture]:
        """The reverse of `of(given, box_format)`."""
        if self.corners is None:
            return [self.image, *self.masks]
        boxes = from_corners(self.corners, box_format, self.size, given[-1])
        return [self.image, *self.masks, boxes]

    @property
    def pixels(self) -> Array:
        return pixels_of(self.image)

    def showing(self, image: Array) -> Scene:
        return Scene(image, self.size, self.masks, self.corners)

    def flipped(self, axis: int) -> Scene:
        image, corners = self.image, self.corners
        if isinstance(image, Resampled):
            image = image[:, ::-1] if axis else image[::-1, :]
        else:  # NumPy reverses pixels of three bytes forty times more slowly.
            image = with_channels_of(library("cv2").flip(image, axis), image)
        if corners is not None:
            low, high, corners = 1 - axis, 3 - axis, corners.copy()
            corners[:, [low, high]] = self.size[axis] - corners[:, [high, low]]
        return Scene(image, self.size, [np.flip(mask, axis) for mask in self.masks], corners)

    def resized(self, size: Size) -> Scene:
        corners = None if self.corners is None else self.corners * extent(size) / extent(self.size)
        masks = [resize_mask(mask, size) for mask in self.masks]
        return Scene(resize_image(self.image, size), size, masks, corners)

    def cropped(self, top: int, left: int, size: Size, fill: Fill = Fill()) -> Scene:  # noqa: B008
        """The window may reach beyond the picture."""
        image = _window(self.image, top, left, size, fill.image, "image")
        masks = [
            pixels_of(_window(mask, top, left, size, fill.mask, number))
            for number, mask in enumerate(self.masks)
        ]
        corners = None if self.corners is None else clipped(self.corners - [left, top] * 2, size)
        return Scene(image, size, masks, corners)

    def centred(self, size: Size, fill: Fill = Fill()) -> Scene:  # noqa: B008
        top, left = (int((have - want) / 2) for have, want in zip(self.size, size, strict=True))
        return self.cropped(top, left, size, fill)

    def fitted(self, size: Size, fit: str, fill: Fill) -> Scene:
        if fit == "stretch":
            return self.resized(size)
        scaled = scaled_size(self.size, size, fit)
        if fit == "crop" and scaled > self.size:
            # Enlarging all of a long thin picture first could take any amount of memory.
            return self.centred(scaled_size(size, self.size, "pad")).resized(size)
        return self.resized(scaled).centred(size, fill)

    def rotated(self, degrees: float, fill: Fill) -> Scene:
        """Anticlockwise about the centre, in a frame of the same size."""
        cv2, pixels, (height, width) = library("cv2"), self.pixels, self.size
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        backward = np.array([[cos, -sin], [sin, cos]])
        middle = np.array([width - 1, height - 1]) / 2
        source = np.column_stack([backward, middle - backward @ middle])
        image = cv2.warpAffine(
            pixels,
            source,
            (width, height),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=(float(_filler(fill.image, pixels, "image")),) * 4,
        )
        corners = self.corners
        if corners is not None:
            points = corners[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2)
            points = (points - middle - 0.5) @ backward + middle + 0.5
            corners = clipped(np.hstack([points.min(axis=1), points.max(axis=1)]), self.size)
        masks = _warped_masks(self.masks, source, fill.mask) if self.masks else ()
        return Scene(with_channels_of(image, pixels), self.size, masks, corners)


def scaled_size(have: Size, want: Size, fit: str) -> Size:
    """The size of the whole picture, before it is cropped or padded to `want`."""
    if fit == "stretch":
        return want
    scale = (max if fit == "crop" else min)(want[0] / have[0], want[1] / have[1])
    return max(1, round(have[0] * scale)), max(1, round(have[1] * scale))


def _filler(value: float, array: Array, part: str | int) -> Array:
    with np.errstate(invalid="ignore"):
        filler = np.asarray(value).astype(array.dtype)
    if array.dtype.kind != "f" and filler != value:
        raise Unfit(f"is {array.dtype}, which cannot hold the fill value {value!r}.", part)
    return filler


def _window(
    whole: Picture, top: int, left: int, size: Size, fill: float, part: str | int
) -> Picture:
    seen = whole[max(top, 0) : max(top + size[0], 0), max(left, 0) : max(left + size[1], 0)]
    if seen.shape[:2] == size:
        return seen
    seen = pixels_of(seen)
    window = np.full((*size, *seen.shape[2:]), _filler(fill, seen, part))
    window[max(-top, 0) :, max(-left, 0) :][: seen.shape[0], : seen.shape[1]] = seen
    return window


def _warped_masks(masks: Sequence[Array], source: Array, fill: float) -> list[Array]:
    height, width = masks[0].shape[:2]
    across, down = np.arange(width), np.arange(height)[:, None]
    x, y = (np.rint(a * across + (b * down + c)).astype(np.intp) for a, b, c in source)
    outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    chosen, warped = y * width + x, []
    for number, mask in enumerate(masks):
        warped.append(mask.reshape(height * width, *mask.shape[2:]).take(chosen, 0, mode="clip"))
        warped[-1][outside] = _filler(fill, mask, number)
    return warped
