"""Resizing: images without aliasing, and masks without new values."""

from functools import lru_cache
from typing import Any

import numpy as np

from feedline._core.structure import Array
from feedline._ops.images.libraries import library

Size = tuple[int, int]
"""Height, then width."""

# Below this ratio the low-pass filter is so narrow that it changes nothing that can be seen.
_NEEDS_FILTER = 1.2
# Above this one it is so wide that averaging boxes first is faster.
_NEEDS_BOXES = 4


def with_channels_of(result: Any, image: Array) -> Array:
    """OpenCV drops a last axis of size 1."""
    restored: Array = result if result.ndim == image.ndim else result[..., None]
    return restored


def resize_image(image: Array, size: Size, used: tuple[float, float] | None = None) -> Array:
    """Bilinear, after a low-pass filter where the image shrinks. It may return `image` itself.

    OpenCV's own answer to aliasing, INTER_AREA, is five times slower at fractional ratios.
    `used` is the exact size of a picture that fills its last row or column only in part.
    """
    if image.shape[:2] == size:
        return image
    cv2, (height, width), work = library("cv2"), size, image
    if work.shape[0] > _NEEDS_BOXES * height or work.shape[1] > _NEEDS_BOXES * width:
        between = (min(work.shape[1], 2 * width), min(work.shape[0], 2 * height))
        work = cv2.resize(work, between, interpolation=cv2.INTER_AREA)
    down, across = work.shape[0] / height, work.shape[1] / width
    if max(down, across) > _NEEDS_FILTER:
        work = cv2.sepFilter2D(work, -1, _low_pass(round(across, 2)), _low_pass(round(down, 2)))
    if used is None or used == image.shape[:2]:
        resized = cv2.resize(work, (width, height), interpolation=cv2.INTER_LINEAR)
    else:
        fy, fx = image.shape[0] / used[0] / down, image.shape[1] / used[1] / across
        resized = cv2.resize(work, None, fx=fx, fy=fy)[:height, :width]
    return with_channels_of(resized, image)


@lru_cache(maxsize=512)
def _low_pass(ratio: float) -> Array:
    """With bilinear sampling, it spreads as a triangle filter of radius `ratio` does."""
    variance = max(ratio * ratio - 1, 0) / 6
    if ratio <= 2:
        return np.array([variance / 2, 1 - variance, variance / 2])
    reach = np.ceil(2.5 * variance**0.5)
    weights = np.exp(-(np.arange(-reach, reach + 1) ** 2) / (2 * variance))
    return np.asarray(weights / weights.sum())


def resize_mask(mask: Array, size: Size) -> Array:
    """The value under each new pixel's centre. NumPy does it, so that any dtype will do."""
    for axis, wanted in enumerate(size):
        if mask.shape[axis] != wanted:
            mask = mask.take((2 * np.arange(wanted) + 1) * mask.shape[axis] // (2 * wanted), axis)
    return mask
