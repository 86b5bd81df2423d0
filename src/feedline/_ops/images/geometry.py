"""Resizes, crops, flips and warps an image, together with its masks and bounding boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Any, ClassVar, NamedTuple

import numpy as np

from feedline._core.arguments import one_of, whole_number
from feedline._core.origin import here
from feedline._core.spec import describe
from feedline._core.structure import Array, Path
from feedline._core.values import UnfitValue
from feedline._kernels.resample import WHOLE, Taps, resample
from feedline._ops.extras import library
from feedline._ops.field_step import LazyArray, owned
from feedline.errors import PlanError

Size = tuple[int, int]
"""Height, then width."""

# Beyond this ratio the weights of one pass would be too coarse.
_MOST_SHRINKING = 16
_ORDERS = ("xyxy", "yxyx", "xywh", "center_xywh")
_FORMATS = (*_ORDERS, *(f"rel_{order}" for order in _ORDERS))
BOXES = (-1,)
"""Their place among a row's values, which start with the image and its masks."""
_SWAPPED = [1, 0, 3, 2]
FITS = ("stretch", "crop", "pad")
DTYPES = ("uint8", "uint16", "float32", "float64")
_DTYPES = frozenset(map(np.dtype, DTYPES))


@dataclass(slots=True)
class Resampled(LazyArray):
    """A resized picture whose pixels are not made yet.

    Flips and crops only choose among its taps, and the one pass can write straight into a batch.
    The pixels are the same as if each of those had been done in turn.
    """

    source: Array
    rows: Taps
    columns: Taps

    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), len(self.columns), self.source.shape[2]

    def __getitem__(self, window: tuple[slice, slice]) -> Resampled:
        return Resampled(self.source, self.rows[window[0]], self.columns[window[1]])

    def write_to(self, out: Array) -> None:
        if out.size:
            resample(self.source, self.rows, self.columns, out)


Picture = Array | Resampled


def pixels_of(picture: Picture) -> Array:
    pixels: Array = owned(picture) if isinstance(picture, Resampled) else picture
    return pixels


def checked_size(size: Any, step: str) -> Size:
    pair = tuple(size) if isinstance(size, (tuple, list, np.ndarray)) else (size, size)
    if len(pair) != 2:
        raise PlanError(f"{here(step)} needs size to be (height, width), not {size!r}.")
    height, width = (whole_number(side, "size", step, most=32_000) for side in pair)
    return height, width


def optional_size(size: Any, fit: Any, step: str, *fits: str) -> Size | None:
    """Checks a decoder's `size` together with its `fit`."""
    if one_of(fit, "fit", step, *fits) != "stretch" and size is None:
        raise PlanError(f"{here(step)} needs a size for fit={fit!r}.")
    return None if size is None else checked_size(size, step)


def with_channels_of(result: Any, image: Array) -> Array:
    """OpenCV drops a last axis of size 1."""
    restored: Array = result if result.ndim == image.ndim else result[..., None]
    return restored


def resize_image(image: Picture, size: Size, used: tuple[float, float] | None = None) -> Picture:
    """Bilinear, widened where the image shrinks, as in Pillow. It may return `image` itself.

    `used` is the exact size of a uint8 picture that fills its last row or column only in part.
    """
    height, width = image.shape[:2]
    if (height, width) == size:
        return image
    image = pixels_of(image)
    if image.dtype != np.uint8:
        return _resize_deep(image, size)
    if image.ndim == 2:
        return pixels_of(resize_image(image[..., None], size, used))[..., 0]
    high, wide = used or (height, width)
    rows, columns = _triangles(height, high, size[0]), _triangles(width, wide, size[1])
    resized = Resampled(image, rows, columns)
    return resized if (len(rows), len(columns)) == size else resize_image(resized, size)


@lru_cache(maxsize=2048)
def _triangles(length: int, used: float, wanted: int) -> Taps:
    """For `wanted` new lines; or, if that is too far, for as many as a first pass leaves."""
    if length > _MOST_SHRINKING * wanted:
        wanted = max(4 * wanted, ceil(length / _MOST_SHRINKING))
    radius = max(used / wanted, 1)
    count = min(ceil(2 * radius), length)
    centres = (np.arange(wanted) + 0.5) * (used / wanted) - 0.5
    starts = (np.floor(centres - radius) + 1).clip(0, length - count)
    distances = np.abs((starts - centres)[:, None] + np.arange(count))
    # Rounding the running sums keeps the total exact, so that a flat area stays as it is.
    running = np.maximum(radius - distances, 0).cumsum(axis=1)
    weights = np.diff(np.rint(running * (WHOLE / running[:, -1:])), prepend=0)
    return np.column_stack([starts, weights]).astype(np.int32)


def _resize_deep(image: Array, size: Size) -> Array:
    """For uint16 and floats. OpenCV's INTER_AREA alone is slow at fractional ratios."""
    cv2, (height, width), work = library("cv2"), size, image
    if work.shape[0] > 2 * height or work.shape[1] > 2 * width:
        between = (min(work.shape[1], 2 * width), min(work.shape[0], 2 * height))
        work = cv2.resize(work, between, interpolation=cv2.INTER_AREA)
    down, across = work.shape[0] / height, work.shape[1] / width
    if max(down, across) > 1:
        work = cv2.sepFilter2D(work, -1, _low_pass(across), _low_pass(down))
    return with_channels_of(cv2.resize(work, (width, height)), image)


def _low_pass(ratio: float) -> Array:
    """With bilinear sampling, it spreads as a triangle of radius `ratio` does, up to 2."""
    variance = max(ratio * ratio - 1, 0) / 6
    return np.array([variance / 2, 1 - variance, variance / 2])


def _resize_mask(mask: Array, size: Size) -> Array:
    """The value under each new pixel's centre. NumPy does it, so that any dtype will do."""
    for axis, wanted in enumerate(size):
        if mask.shape[axis] != wanted:
            mask = mask.take((2 * np.arange(wanted) + 1) * mask.shape[axis] // (2 * wanted), axis)
    return mask


def _described(value: Any) -> str:
    has_spec = hasattr(value, "dtype") or isinstance(value, (tuple, dict))
    return describe(value) if has_spec else "None" if value is None else type(value).__name__


def checked_format(box_format: Any, has_boxes: bool, step: str) -> str:
    """There is no default, because a wrong guess would move boxes to wrong places in silence."""
    if has_boxes == (box_format is None):
        raise PlanError(
            f"{here(step)} needs boxes= and box_format= together.\n"
            '  For example box_format="xyxy" for corners in pixels, or "rel_xyxy" from 0 to 1.'
        )
    return one_of(box_format, "box_format", step, *_FORMATS) if has_boxes else ""


def to_corners(boxes: Any, box_format: str, size: Size) -> Array:
    """Rows of left, top, right and bottom. Rows of padding become NaN."""
    if not (
        isinstance(boxes, np.ndarray)
        and boxes.dtype.kind in "fiu"
        and (boxes.shape[-1:] == (4,) or boxes.shape == (0,))
    ):
        raise UnfitValue(
            f"is {_described(boxes)}, where four numbers for each box are needed.", field=BOXES
        )
    given = boxes.reshape(-1, 4)
    corners = given.astype(np.float64)
    corners[_is_padding(given)] = np.nan
    real = corners[~np.isnan(corners).any(axis=1)]
    if box_format.startswith("rel_"):
        if boxes.dtype.kind != "f" or (abs(real) > 2).any():
            raise UnfitValue(
                f"holds {given[:2].tolist()}, which are not shares of the image from 0 to 1.\n"
                f"  For pixels, pass box_format={box_format[4:]!r}.",
                field=BOXES,
            )
    elif len(real) and (abs(real) <= 1).all() and (real % 1).any():
        raise UnfitValue(
            f"holds {given[:2].tolist()}, which in pixels lie within the image's first pixel.\n"
            f"  For shares of the image, pass box_format='rel_{box_format}'.",
            field=BOXES,
        )
    if box_format.endswith("yxyx"):
        corners = corners[:, _SWAPPED]
    if box_format.endswith("center_xywh"):
        corners[:, :2] -= corners[:, 2:] / 2
    if box_format.endswith("xywh"):
        corners[:, 2:] += corners[:, :2]
    if (backwards := (corners[:, 2:] < corners[:, :2]).any(axis=1)).any():
        raise UnfitValue(
            f"holds the box {given[backwards.argmax()].tolist()}, which as {box_format!r} ends "
            "before it begins.\n  Check box_format.",
            field=BOXES,
        )
    return corners * _extent(size) if box_format.startswith("rel_") else corners


def _from_corners(corners: Array, box_format: str, size: Size, like: Array) -> Array:
    """In the shape and dtype of `like`, with its padding. A box that is gone becomes zeros."""
    if like.dtype.kind != "f":
        corners = np.rint(corners)
    boxes = corners / (_extent(size) if box_format.startswith("rel_") else 1)
    if box_format.endswith("xywh"):
        boxes[:, 2:] -= boxes[:, :2]
    if box_format.endswith("center_xywh"):
        boxes[:, :2] += boxes[:, 2:] / 2
    if box_format.endswith("yxyx"):
        boxes = boxes[:, _SWAPPED]
    given = like.reshape(-1, 4)
    boxes = np.where(_is_padding(given)[:, None], given, np.nan_to_num(boxes))
    if like.dtype.kind != "f" and boxes.size:
        limits = np.iinfo(like.dtype)
        if boxes.min() < limits.min or boxes.max() > limits.max:
            raise UnfitValue(f"is {like.dtype}, which cannot hold the moved boxes.", field=BOXES)
    return np.ascontiguousarray(boxes, like.dtype).reshape(like.shape)


def _is_padding(boxes: Array) -> Array:
    """Four zeros, four times one negative number, or any NaN."""
    alike = (boxes == boxes[:, :1]).all(axis=1) & (boxes[:, 0] <= 0)
    return np.asarray(alike | (boxes != boxes).any(axis=1))


def _extent(size: Size) -> Array:
    return np.array([size[1], size[0]] * 2, np.float64)


def _clipped(corners: Array, size: Size) -> Array:
    """The part of each box that is in view, or NaN, which every later step passes on."""
    limits = _extent(size)
    beyond = (corners[:, 2:] <= 0) | (corners[:, :2] >= limits[:2])
    return np.where(beyond.any(axis=1, keepdims=True), np.nan, corners.clip(0, limits))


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
        advice += " For a clip, call the transform on each frame in random_map." * (len(shape) == 4)
        advice += " ChannelsFirst comes last." * (len(shape) == 3 and shape[0] in (1, 3, 4))
    raise UnfitValue(f"is {kind}, where an image is needed.\n  {advice}")


class AnnotatedImage(NamedTuple):
    """An image with the masks and boxes that follow it through each change of geometry.

    No method writes to an array. Their results may be views, or the arrays themselves.
    """

    image: Picture
    size: Size
    """That of the masks and boxes. A JPEG that is about to be resized may be smaller already."""
    masks: Sequence[Array] = ()
    corners: Array | None = None

    @classmethod
    def of(cls, values: Sequence[Any], box_format: str, size: Size | None = None) -> AnnotatedImage:
        """`values` are the image, its masks, and the boxes if there is a `box_format`."""
        image, masks = values[0], values[1 : -1 if box_format else None]
        if isinstance(image, np.ndarray):
            if image.shape[2:] != (3,) or image.dtype != np.uint8 or not image.size:
                check_image(image.shape, image.dtype, _described(image))
        elif not isinstance(image, Resampled):
            check_image((), np.dtype(object), _described(image))
        size = size or image.shape[:2]
        for number, mask in enumerate(masks, 1):
            if not isinstance(mask, np.ndarray) or mask.shape[:2] != size:
                raise UnfitValue(
                    f"is {_described(mask)}, but its image is {size[0]} high and {size[1]} wide.\n"
                    "  A mask has its image's height and width as its first two axes.",
                    field=(number,),
                )
        corners = to_corners(values[-1], box_format, size) if box_format else None
        return cls(image, size, masks, corners)

    def values(self, given: Sequence[Any], box_format: str) -> list[Picture]:
        """The reverse of `of(given, box_format)`."""
        if self.corners is None:
            return [self.image, *self.masks]
        boxes = _from_corners(self.corners, box_format, self.size, given[-1])
        return [self.image, *self.masks, boxes]

    @property
    def pixels(self) -> Array:
        return pixels_of(self.image)

    def showing(self, image: Array) -> AnnotatedImage:
        return AnnotatedImage(image, self.size, self.masks, self.corners)

    def flipped(self, axis: int) -> AnnotatedImage:
        image, corners = self.image, self.corners
        if isinstance(image, Resampled):
            image = image[:, ::-1] if axis else image[::-1, :]
        else:  # NumPy reverses pixels of three bytes forty times more slowly.
            image = with_channels_of(library("cv2").flip(image, axis), image)
        if corners is not None:
            low, high, corners = 1 - axis, 3 - axis, corners.copy()
            corners[:, [low, high]] = self.size[axis] - corners[:, [high, low]]
        masks = [np.flip(mask, axis) for mask in self.masks]
        return AnnotatedImage(image, self.size, masks, corners)

    def resized(self, size: Size) -> AnnotatedImage:
        corners = (
            None if self.corners is None else self.corners * _extent(size) / _extent(self.size)
        )
        masks = [_resize_mask(mask, size) for mask in self.masks]
        return AnnotatedImage(resize_image(self.image, size), size, masks, corners)

    def cropped(self, top: int, left: int, size: Size, fill: Fill = Fill()) -> AnnotatedImage:  # noqa: B008
        """The window may reach beyond the picture."""
        image = _window(self.image, top, left, size, fill.image, ())
        masks = [
            pixels_of(_window(mask, top, left, size, fill.mask, (number,)))
            for number, mask in enumerate(self.masks, 1)
        ]
        corners = None if self.corners is None else _clipped(self.corners - [left, top] * 2, size)
        return AnnotatedImage(image, size, masks, corners)

    def centred(self, size: Size, fill: Fill = Fill()) -> AnnotatedImage:  # noqa: B008
        top, left = (int((have - want) / 2) for have, want in zip(self.size, size, strict=True))
        return self.cropped(top, left, size, fill)

    def fitted(self, size: Size, fit: str, fill: Fill) -> AnnotatedImage:
        if fit == "stretch":
            return self.resized(size)
        scaled = scaled_size(self.size, size, fit)
        if fit == "crop" and scaled > self.size:
            # Enlarging all of a long thin picture first could take any amount of memory.
            return self.centred(scaled_size(size, self.size, "pad")).resized(size)
        return self.resized(scaled).centred(size, fill)

    def warped(self, source: Array, fill: Fill, sampling: str = "INTER_LINEAR") -> AnnotatedImage:
        """The size stays. `source` is the 2 x 3 matrix from a pixel's new x and y to its old."""
        cv2, pixels, (height, width) = library("cv2"), self.pixels, self.size
        image = cv2.warpAffine(
            pixels,
            source,
            (width, height),
            flags=getattr(cv2, sampling) | cv2.WARP_INVERSE_MAP,
            borderValue=(float(filler(fill.image, pixels, ())),) * 4,
        )
        corners = self.corners
        if corners is not None:
            points = corners[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2)
            points = (points - 0.5 - source[:, 2]) @ np.linalg.inv(source[:, :2]).T + 0.5
            corners = _clipped(np.hstack([points.min(axis=1), points.max(axis=1)]), self.size)
        masks = _warped_masks(self.masks, source, fill.mask) if self.masks else ()
        return AnnotatedImage(with_channels_of(image, pixels), self.size, masks, corners)


def turning(size: Size, degrees: float) -> Array:
    """The matrix for `warped` that turns anticlockwise about the centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    backward = np.array([[cos, -sin], [sin, cos]])
    middle = np.array([size[1] - 1, size[0] - 1]) / 2
    return np.column_stack([backward, middle - backward @ middle])


def scaled_size(have: Size, want: Size, fit: str) -> Size:
    """The size of the whole picture, before it is cropped or padded to `want`."""
    if fit == "stretch":
        return want
    scale = (max if fit == "crop" else min)(want[0] / have[0], want[1] / have[1])
    return max(1, round(have[0] * scale)), max(1, round(have[1] * scale))


def filler(value: float, array: Array, field: Path) -> Array:
    with np.errstate(invalid="ignore"):
        filler = np.asarray(value).astype(array.dtype)
    if array.dtype.kind != "f" and filler != value:
        raise UnfitValue(
            f"is {array.dtype}, which cannot hold the fill value {value!r}.", field=field
        )
    return filler


def _window(whole: Picture, top: int, left: int, size: Size, fill: float, field: Path) -> Picture:
    seen = whole[max(top, 0) : max(top + size[0], 0), max(left, 0) : max(left + size[1], 0)]
    if seen.shape[:2] == size:
        return seen
    seen = pixels_of(seen)
    window = np.full((*size, *seen.shape[2:]), filler(fill, seen, field))
    window[max(-top, 0) :, max(-left, 0) :][: seen.shape[0], : seen.shape[1]] = seen
    return window


def _warped_masks(masks: Sequence[Array], source: Array, fill: float) -> list[Array]:
    height, width = masks[0].shape[:2]
    across, down = np.arange(width), np.arange(height)[:, None]
    x, y = (np.rint(a * across + (b * down + c)).astype(np.intp) for a, b, c in source)
    outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    chosen, warped = y * width + x, []
    for number, mask in enumerate(masks, 1):
        warped.append(mask.reshape(height * width, *mask.shape[2:]).take(chosen, 0, mode="clip"))
        warped[-1][outside] = filler(fill, mask, (number,))
    return warped
