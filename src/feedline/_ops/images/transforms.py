"""The transforms of `fl.image`: those that move pixels, then those that change values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import number, one_of, whole_number
from feedline._core.origin import here
from feedline._core.spec import Spec, spec_of
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._ops.extras import library, require
from feedline._ops.field_step import owned
from feedline._ops.images.any_format import LUMA
from feedline._ops.images.geometry import (
    BOXES,
    FITS,
    AnnotatedImage,
    Fill,
    Size,
    checked_format,
    checked_size,
    filler,
    scaled_size,
    turning,
    with_channels_of,
)
from feedline.errors import DataError, PlanError

_TRIES = 10
_TO_GREY = np.tile(LUMA, (3, 1))
# A quarter turn of the colours about the grey axis, from red towards green.
_QUARTER_TURN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
_LEVELS = np.arange(256)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


class Transform:
    """The base of the transforms in `fl.image`. For a transform of your own, use `random_map`."""

    _random: ClassVar[bool] = True
    _moves_pixels: ClassVar[bool] = True
    _moves_channels: ClassVar[bool] = False
    _size: Size | None = None
    """The height and width of every result, if the transform decides them."""

    def __init__(self, *shown: Any) -> None:
        self._name = type(self).__name__
        self._text = f"{self._name}({', '.join(map(str, shown))})"
        require(here(self._name), "cv2")

    def __repr__(self) -> str:
        return self._text

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        raise NotImplementedError

    def _result(self, image: Spec) -> Spec:
        """The spec of the result. Raises `UnfitValue` for images that the transform cannot take."""
        return Spec((*(self._size or image.shape[:2]), *image.shape[2:]), image.dtype)

    def __call__(
        self,
        image: Array,
        rng: np.random.Generator | None = None,
        *,
        mask: Array | list[Array] | None = None,
        boxes: Array | None = None,
        box_format: str | None = None,
    ) -> Any:
        """A new image; or a tuple of the image, then the masks and the boxes that were given."""
        if self._random and not isinstance(rng, np.random.Generator):
            raise PlanError(
                f"{here(self._name)} needs a NumPy generator after the image, not "
                f"{type(rng).__name__}.\n"
                "  Use random_map(lambda image, rng: transform(image, rng)), or augment."
            )
        box_format = checked_format(box_format, boxes is not None, self._name)
        masks = mask if isinstance(mask, list) else [] if mask is None else [mask]
        given = [image, *masks, *([] if boxes is None else [boxes])]
        try:
            values = transformed([self], given, box_format, rng)
        except UnfitValue as unfit:
            part = {(): "image", BOXES: "boxes"}.get(unfit.field, "mask")
            raise DataError(f"{here(self._name)}: the argument {part} {unfit.reason}") from None
        pairs = zip(values, given, strict=True)
        results = tuple(new.copy() if new is old else owned(new) for new, old in pairs)
        return results if len(results) > 1 else results[0]


def transformed(
    transforms: Sequence[Transform], values: list[Any], box_format: str, rng: Any
) -> list[Any]:
    """An image, its masks and its boxes, after each transform in turn."""
    annotated = AnnotatedImage.of(values, box_format)
    for transform in transforms:
        annotated = transform._apply(annotated, rng)
    return annotated.values(values, box_format)


def _interval(value: Any, name: str, step: str, least: float, most: float) -> tuple[float, float]:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        low, high = (number(end, name, step, least, most) for end in value)
        if low <= high:
            return low, high
    raise PlanError(f"{here(step)} needs {name} to be (lowest, highest), not {value!r}.")


def _checked_fill(fill: Any, mask_fill: Any, step: str) -> Fill:
    return Fill(number(fill, "fill", step), number(mask_fill, "mask_fill", step))


class RandomFlip(Transform):
    """Mirrors the image. `direction` is `"horizontal"`, `"vertical"`, or `"both"` on two draws.

    >>> flip = fl.image.RandomFlip(probability=1)
    >>> flip(np.array([[1, 2, 3]], np.uint8), np.random.default_rng(0))
    array([[3, 2, 1]], dtype=uint8)
    """

    def __init__(self, *, direction: str = "horizontal", probability: float = 0.5) -> None:
        super().__init__(*([] if direction == "horizontal" else [f"direction={direction!r}"]))
        axes = {"horizontal": (1,), "vertical": (0,), "both": (1, 0)}
        self._axes = axes[one_of(direction, "direction", self._name, *axes)]
        self._probability = number(probability, "probability", self._name, 0, 1)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        for axis in self._axes:
            if rng.random() < self._probability:
                annotated = annotated.flipped(axis)
        return annotated


class Resize(Transform):
    """Brings the image to `size`, which is (height, width), without aliasing.

    `fit` is `"stretch"`; `"crop"`, which keeps the centre; or `"pad"`, which adds `fill`.
    """

    _random = False
    _size: Size

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        fit: str = "stretch",
        fill: float = 0,
        mask_fill: float = 0,
    ) -> None:
        super().__init__(size)
        self._size = checked_size(size, self._name)
        self._fit = one_of(fit, "fit", self._name, *FITS)
        self._fill = _checked_fill(fill, mask_fill, self._name)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        return annotated.fitted(self._size, self._fit, self._fill)


class _Crop(Transform):
    """Keeps a window of a fixed size, and refuses an image that is too small for it."""

    _size: Size
    _padding = 0

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__(size)
        self._size = checked_size(size, self._name)

    def _check_room(self, shape: Sequence[int | None]) -> None:
        for have, want in zip(shape, self._size, strict=False):
            if have is not None and have + 2 * self._padding < want:
                raise UnfitValue(
                    f"is {shape[0]} high and {shape[1]} wide, too small for {self!r}.\n"
                    "  Resize it first, with decode_image(size=...) or fl.image.Resize."
                )

    def _result(self, image: Spec) -> Spec:
        self._check_room(image.shape)
        return super()._result(image)


class CenterCrop(_Crop):
    """Keeps the central `size`, which is (height, width). A smaller image is an error."""

    _random = False

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        self._check_room(annotated.size)
        return annotated.centred(self._size)


class RandomCrop(_Crop):
    """Keeps a window of `size`, anywhere in the image with `padding` pixels of `fill` around it."""

    def __init__(
        self, size: int | Sequence[int], *, padding: int = 0, fill: float = 0, mask_fill: float = 0
    ) -> None:
        super().__init__(size)
        self._padding = whole_number(padding, "padding", self._name, least=0)
        self._fill = _checked_fill(fill, mask_fill, self._name)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        self._check_room(annotated.size)
        top, left = (
            int(rng.random() * (have + 2 * self._padding - want + 1)) - self._padding
            for have, want in zip(annotated.size, self._size, strict=True)
        )
        return annotated.cropped(top, left, self._size, self._fill)


class RandomResizedCrop(Transform):
    """Stretches a random window to `size`.

    The window covers a share of the area within `scale`, and its width over its height is within
    `ratio`. If ten draws do not fit, it is the largest central one of an allowed ratio.
    """

    _size: Size

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
    ) -> None:
        super().__init__(size)
        self._size = checked_size(size, self._name)
        self._scale = _interval(scale, "scale", self._name, 0, 1)
        self._ratio = _interval(ratio, "ratio", self._name, 0.001, 1000)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        if window := _random_window(annotated.size, self._scale, self._ratio, rng):
            return annotated.cropped(*window).resized(self._size)
        (height, width), (narrowest, widest) = annotated.size, self._ratio
        shape = (10**6, round(10**6 * min(max(width / height, narrowest), widest)))
        return annotated.centred(scaled_size(shape, annotated.size, "pad")).resized(self._size)


def _random_window(
    size: Size, scale: tuple[float, float], ratios: tuple[float, float], rng: Any
) -> tuple[int, int, Size] | None:
    """Its top, its left and its size. None if no draw fits."""
    (height, width), (narrowest, widest) = size, ratios
    for _ in range(_TRIES):
        area = height * width * rng.uniform(*scale)
        ratio = narrowest * (widest / narrowest) ** rng.random()
        high, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < high <= height and 0 < wide <= width:
            top = int(rng.random() * (height - high + 1))
            return top, int(rng.random() * (width - wide + 1)), (high, wide)
    return None


class RandomRotation(Transform):
    """Turns the image about its centre, by up to `degrees` either way. Its size stays.

    A pair is the lowest and the highest angle, anticlockwise. The corners show `fill`.
    """

    def __init__(
        self, degrees: float | tuple[float, float], *, fill: float = 0, mask_fill: float = 0
    ) -> None:
        super().__init__(degrees)
        if not isinstance(degrees, (tuple, list)):
            most = number(degrees, "degrees", self._name, 0, 360)
            degrees = (-most, most)
        self._degrees = _interval(degrees, "degrees", self._name, -360, 360)
        self._fill = _checked_fill(fill, mask_fill, self._name)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        return annotated.warped(turning(annotated.size, rng.uniform(*self._degrees)), self._fill)


class _OnLevels(Transform):
    """Changes values. For uint8 alone: a float image's range is unknown."""

    _moves_pixels = False
    _channels: Sequence[int] = (1, 3)

    def _result(self, image: Spec) -> Spec:
        self._check(image)
        return image

    def _check(self, image: Array | Spec) -> None:
        channels = image.shape[2] if len(image.shape) == 3 else 1
        if image.dtype != np.uint8 or (channels is not None and channels not in self._channels):
            kind = image if isinstance(image, Spec) else spec_of(image)
            counts = " or ".join(map(str, self._channels))
            advice = "\n  Normalize, or any other scaling, comes last." * (image.dtype != np.uint8)
            raise UnfitValue(
                f"is {kind}, where {self!r} needs uint8 with {counts} channels.{advice}"
            )


class ColorJitter(_OnLevels):
    """Changes the colours of a uint8 image, all in one pass.

    `brightness`, `contrast` and `saturation` are each scaled by a factor between 1 less and 1 more
    than the argument. `hue` is the largest share of a full turn, either way, up to 0.5.
    """

    def __init__(
        self, *, brightness: float = 0, contrast: float = 0, saturation: float = 0, hue: float = 0
    ) -> None:
        super().__init__()
        factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        spreads = [number(value, name, self._name, 0, 1) for name, value in factors.items()]
        self._spreads = np.array([*spreads, number(hue, "hue", self._name, 0, 0.5)])
        if not self._spreads.any():
            raise PlanError(
                f"{here(self._name)} would change nothing.\n"
                "  Give it an amount, as in ColorJitter(brightness=0.2, contrast=0.2)."
            )

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        cv2, image = library("cv2"), annotated.pixels
        self._check(image)
        brighter, harder, richer, turn = (self._spreads * rng.uniform(-1, 1, 4)).tolist()
        means = cv2.mean(image)
        if image.shape[2:] == (3,):
            mixing, grey = _mixing(1 + richer, 2 * math.pi * turn), LUMA @ means[:3]
        else:
            mixing, grey = np.ones((1, 1)), means[0]
        offset = np.full(len(mixing), -harder * grey)
        matrix = (1 + brighter) * np.column_stack([(1 + harder) * mixing, offset])
        return annotated.showing(with_channels_of(cv2.transform(image, matrix), image))


def _mixing(saturation: float, angle: float) -> Array:
    """Turns and scales each colour's difference from its grey, which keeps its luma."""
    turn = math.cos(angle) * np.eye(3) + math.sin(angle) * _QUARTER_TURN
    return np.asarray(_TO_GREY + saturation * (np.eye(3) - _TO_GREY) @ turn)


class Normalize(_OnLevels):
    """From uint8 to float32: `(image / 255 - mean) / std`. Each is one number, or one a channel.

    >>> fl.image.Normalize(mean=0.5, std=0.5)(np.array([[0, 255]], np.uint8))
    array([[-1.,  1.]], dtype=float32)
    """

    _random = False

    def __init__(
        self, *, mean: float | Sequence[float] = 0.0, std: float | Sequence[float] = 1.0
    ) -> None:
        super().__init__()
        means, stds = self._shares(mean, "mean"), self._shares(std, "std")
        count = max(len(means), len(stds))
        if not stds.all() or not 1 <= count <= 4 or {len(means), len(stds)} - {1, count}:
            raise PlanError(
                f"{here(self._name)} needs one mean and one std above 0, or one of each for every "
                f"channel, but got {mean!r} and {std!r}."
            )
        self._channels = (1, 2, 3, 4) if count == 1 else (count,)
        levels = np.arange(256).reshape(256, 1, 1) / 255
        self._table = ((levels - means) / stds).astype(np.float32)

    def _shares(self, given: Any, name: str) -> Array:
        values = given if isinstance(given, (tuple, list)) else np.ravel(given).tolist()
        shares = np.array([number(value, name, self._name, 0) for value in values])
        if (shares > 1).any():
            raise PlanError(
                f"{here(self._name)} divides by 255 first, so {name} is from 0 to 1, unlike "
                f"{given!r}.\n  Divide it by 255."
            )
        return shares

    def _result(self, image: Spec) -> Spec:
        self._check(image)
        return Spec(image.shape, np.float32)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        self._check(image := annotated.pixels)
        return annotated.showing(with_channels_of(library("cv2").LUT(image, self._table), image))


class RandomErasing(Transform):
    """With this `probability`, covers a random rectangle. Masks and boxes stay as they are.

    The rectangle has a share of the area within `scale`, and its width over its height is within
    `ratio`. `fill` is a number, or `"random"` for noise: standard normal in a float image, and any
    level in another. If ten draws do not fit, nothing is covered.
    """

    _moves_pixels = False

    def __init__(
        self,
        *,
        probability: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        fill: float | str = 0,
    ) -> None:
        super().__init__()
        self._probability = number(probability, "probability", self._name, 0, 1)
        self._scale = _interval(scale, "scale", self._name, 0, 1)
        self._ratio = _interval(ratio, "ratio", self._name, 0.001, 1000)
        is_noise = isinstance(fill, str) and one_of(fill, "fill", self._name, "random")
        self._fill = None if is_noise else number(fill, "fill", self._name)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        if rng.random() >= self._probability:
            return annotated
        if (window := _random_window(annotated.size, self._scale, self._ratio, rng)) is None:
            return annotated
        top, left, (high, wide) = window
        image = annotated.pixels.copy()
        covered = image[top : top + high, left : left + wide]
        if self._fill is not None:
            covered[...] = filler(self._fill, image, ())
        elif image.dtype.kind == "f":
            covered[...] = rng.standard_normal(covered.shape, image.dtype)
        else:
            covered[...] = rng.integers(256**image.itemsize, size=covered.shape, dtype=image.dtype)
        return annotated.showing(image)


class ChannelsFirst(Transform):
    """Gives (channels, height, width), as PyTorch wants it. Masks and boxes stay as they are.

    `augment` applies it after its other transforms, wherever it stands among them.

    >>> fl.image.ChannelsFirst()(np.zeros((48, 64, 3), np.uint8)).shape
    (3, 48, 64)
    """

    _random = False
    _moves_pixels = False
    _moves_channels = True

    def __init__(self) -> None:
        super().__init__()

    def _result(self, image: Spec) -> Spec:
        return Spec((*(image.shape[2:] or (1,)), *image.shape[:2]), image.dtype)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        return annotated.showing(np.atleast_3d(annotated.pixels).transpose(2, 0, 1))


class RandAugment(_OnLevels):
    """Applies `num_ops` operations to a uint8 image, each drawn from torchvision's fourteen.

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
        self._fill = _checked_fill(fill, mask_fill, self._name)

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
