"""Resizing: images without aliasing, and masks without new values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.origin import here
from feedline._core.structure import Array
from feedline._kernels.resample import WHOLE, Taps, resample
from feedline._ops.extras import library
from feedline._ops.field_step import LazyArray, owned
from feedline.errors import PlanError

Size = tuple[int, int]
"""Height, then width."""

# Beyond this ratio the weights of one pass would be too coarse.
_MOST_SHRINKING = 16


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


def resize_mask(mask: Array, size: Size) -> Array:
    """The value under each new pixel's centre. NumPy does it, so that any dtype will do."""
    for axis, wanted in enumerate(size):
        if mask.shape[axis] != wanted:
            mask = mask.take((2 * np.arange(wanted) + 1) * mask.shape[axis] // (2 * wanted), axis)
    return mask
