"""`RandAugment`, with the operations and the strengths that torchvision gives it."""

import math
from typing import Any

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.structure import Array
from feedline._ops.extras import library
from feedline._ops.images.geometry import AnnotatedImage, Size, turning, with_channels_of
from feedline._ops.images.transforms import OnLevels, checked_fill

_LEVELS = np.arange(256)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


class RandAugment(OnLevels):
    """Applies `num_ops` operations to a uint8 image, each drawn from fourteen.

    They shear, shift and turn it; change its brightness, colour, contrast and sharpness; posterise,
    solarise, stretch and equalise its levels; or do nothing. `magnitude` is their strength, from 0
    to `num_magnitude_bins - 1`. Masks and boxes follow, and the corners show `fill`.
    """

    _moves_pixels = True

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        *,
        num_magnitude_bins: int = 31,
        fill: float = 0,
        mask_fill: float = 0,
    ) -> None:
        super().__init__()
        self._count = whole_number(num_ops, "num_ops", self._name, least=0, most=100)
        most = whole_number(num_magnitude_bins, "num_magnitude_bins", self._name, least=2) - 1
        self._strength = whole_number(magnitude, "magnitude", self._name, least=0, most=most) / most
        self._fill = checked_fill(fill, mask_fill, self._name)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        annotated = annotated.showing(annotated.pixels)
        self._check(annotated.pixels)
        for choice, sign in rng.random((self._count, 2)).tolist():
            strength = self._strength if sign < 0.5 else -self._strength
            operation = OPERATIONS[int(choice * len(OPERATIONS))]
            annotated = self._operate(annotated, operation, strength)
        return annotated

    def _operate(self, annotated: AnnotatedImage, name: str, strength: float) -> AnnotatedImage:
        if name in _MOVES:
            source = _MOVES[name](annotated.size, strength)
            return annotated.warped(source, self._fill, "INTER_NEAREST")
        image = annotated.pixels
        return annotated.showing(with_channels_of(_CHANGES[name](image, strength), image))


def _sheared(axis: int, strength: float) -> Array:
    """About the top left corner, which is half a pixel from the first pixel's centre."""
    source = np.eye(2, 3)
    source[axis, [1 - axis, 2]] = 0.3 * strength, 0.15 * strength
    return source


def _shifted(axis: int, size: Size, strength: float) -> Array:
    source = np.eye(2, 3)
    source[axis, 2] = -math.trunc(150 / 331 * size[1 - axis] * strength)
    return source


def _looked_up(image: Array, table: Array) -> Any:
    """`table` has a row for each level, and one column or one for each channel."""
    return library("cv2").LUT(image, table.clip(0, 255).astype(np.uint8).reshape(256, 1, -1))


def _away_from(other: Array, image: Array, strength: float) -> Any:
    return library("cv2").addWeighted(image, 1 + 0.9 * strength, other, -0.9 * strength, 0)


def _grey(image: Array) -> Any:
    cv2 = library("cv2")
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.shape[2:] == (3,) else image


def _colour(image: Array, strength: float) -> Any:
    if image.shape[2:] != (3,):
        return image
    return _away_from(library("cv2").merge([_grey(image)] * 3), image, strength)


def _contrast(image: Array, strength: float) -> Any:
    mean = round(library("cv2").mean(_grey(image))[0])
    return _looked_up(image, mean + (_LEVELS - mean) * (1 + 0.9 * strength))


def _sharpness(image: Array, strength: float) -> Any:
    smooth = with_channels_of(library("cv2").filter2D(image, -1, _SMOOTHING), image)
    smooth[[0, -1]], smooth[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]
    return _away_from(smooth, image, strength)


def _posterised(image: Array, strength: float) -> Any:
    return image & np.uint8(256 - 2 ** round(4 * abs(strength)))


def _solarised(image: Array, strength: float) -> Any:
    return _looked_up(image, np.where(255 * abs(strength) < 255 - _LEVELS, _LEVELS, 255 - _LEVELS))


def _by_histogram(image: Array, table_of: Any) -> Any:
    channels = range(image.shape[2] if image.ndim == 3 else 1)
    counts = (library("cv2").calcHist([image], [c], None, [256], [0, 256]) for c in channels)
    tables = [table_of(c.ravel().astype(np.int64)) for c in counts]
    return _looked_up(image, np.column_stack(tables))


def _stretching(counts: Array) -> Array:
    low, high = np.flatnonzero(counts)[[0, -1]]
    return (_LEVELS - low) * 255 // (high - low) if high > low else _LEVELS


def _equalising(counts: Array) -> Array:
    step = counts[: np.flatnonzero(counts)[-1]].sum() // 255
    return (counts.cumsum() - counts + step // 2) // step if step else _LEVELS


_MOVES: dict[str, Any] = {
    "ShearX": lambda _, strength: _sheared(0, strength),
    "ShearY": lambda _, strength: _sheared(1, strength),
    "TranslateX": lambda size, strength: _shifted(0, size, strength),
    "TranslateY": lambda size, strength: _shifted(1, size, strength),
    "Rotate": lambda size, strength: turning(size, 30 * strength),
}
"""Each gives the matrix for `AnnotatedImage.warped`. A strength is from -1 to 1."""
_CHANGES: dict[str, Any] = {
    "Identity": lambda image, _: image,
    "Brightness": lambda image, strength: _looked_up(image, _LEVELS * (1 + 0.9 * strength)),
    "Color": _colour,
    "Contrast": _contrast,
    "Sharpness": _sharpness,
    "Posterize": _posterised,
    "Solarize": _solarised,
    "AutoContrast": lambda image, _: _by_histogram(image, _stretching),
    "Equalize": lambda image, _: _by_histogram(image, _equalising),
}
OPERATIONS = (*_MOVES, *_CHANGES)
