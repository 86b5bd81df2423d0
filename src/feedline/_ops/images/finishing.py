"""The transforms that usually follow `Normalize`: `RandomErasing` and `ChannelsFirst`."""

from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import number, one_of
from feedline._core.spec import Spec
from feedline._ops.images.annotations import AnnotatedImage, filler
from feedline._ops.images.transforms import Transform, interval, random_window


class RandomErasing(Transform):
    """With this `probability`, covers a random rectangle. Masks and boxes stay as they are.

    The rectangle has a share of the area within `scale`, and its width over its height is within
    `ratio`. `fill` is a number, or `"random"` for noise: standard normal in a float image, and any
    level in another. If ten draws do not fit, nothing is covered.
    """

    _moves_pixels: ClassVar[bool] = False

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
        self._scale = interval(scale, "scale", self._name, 0, 1)
        self._ratio = interval(ratio, "ratio", self._name, 0.001, 1000)
        is_noise = isinstance(fill, str) and one_of(fill, "fill", self._name, "random")
        self._fill = None if is_noise else number(fill, "fill", self._name)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        if rng.random() >= self._probability:
            return annotated
        if (window := random_window(annotated.size, self._scale, self._ratio, rng)) is None:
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

    _random: ClassVar[bool] = False
    _moves_pixels: ClassVar[bool] = False
    _moves_channels: ClassVar[bool] = True

    def __init__(self) -> None:
        super().__init__()

    def _result(self, image: Spec) -> Spec:
        return Spec((*(image.shape[2:] or (1,)), *image.shape[:2]), image.dtype)

    def _apply(self, annotated: AnnotatedImage, rng: Any) -> AnnotatedImage:
        return annotated.showing(np.atleast_3d(annotated.pixels).transpose(2, 0, 1))
