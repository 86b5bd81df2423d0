"""The transforms that change values, and leave masks and boxes alone."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from feedline._core.origin import here
from feedline._core.spec import Spec, spec_of
from feedline._core.structure import Array
from feedline._ops.images.arguments import number
from feedline._ops.images.conversion import LUMA
from feedline._ops.images.libraries import library
from feedline._ops.images.resizing import with_channels_of
from feedline._ops.images.scene import Scene
from feedline._ops.images.transform import Transform
from feedline._ops.images.unfit import Unfit
from feedline.errors import PlanError

_TO_GREY = np.tile(LUMA, (3, 1))
# A quarter turn of the colours about the grey axis, from red towards green.
_QUARTER_TURN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


class _OnLevels(Transform):
    """For uint8 alone: what range a float image has cannot be known."""

    _moves_pixels: ClassVar[bool] = False
    _channels: Sequence[int]

    def _check(self, image: Array | Spec) -> None:
        channels = image.shape[2] if len(image.shape) == 3 else 1
        if image.dtype != np.uint8 or (channels is not None and channels not in self._channels):
            kind = image if isinstance(image, Spec) else spec_of(image)
            counts = " or ".join(map(str, self._channels))
            advice = "\n  Normalize, or any other scaling, comes last." * (image.dtype != np.uint8)
            raise Unfit(f"is {kind}, where {self!r} needs uint8 with {counts} channels.{advice}")


class ColorJitter(_OnLevels):
    """Changes the colours of a uint8 image, all in one pass.

    `brightness`, `contrast` and `saturation` are each scaled by a factor between 1 less and 1 more
    than the argument. `hue` is the largest share of a full turn, either way, up to 0.5.
    """

    _channels = (1, 3)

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

    def _result(self, image: Spec) -> Spec:
        self._check(image)
        return image

    def _apply(self, scene: Scene, rng: Any) -> Scene:
        cv2, image = library("cv2"), scene.pixels
        self._check(image)
        brighter, harder, richer, turn = (self._spreads * rng.uniform(-1, 1, 4)).tolist()
        means = cv2.mean(image)
        if image.shape[2:] == (3,):
            mixing, grey = _mixing(1 + richer, 2 * math.pi * turn), LUMA @ means[:3]
        else:
            mixing, grey = np.ones((1, 1)), means[0]
        offset = np.full(len(mixing), -harder * grey)
        matrix = (1 + brighter) * np.column_stack([(1 + harder) * mixing, offset])
        return scene.showing(with_channels_of(cv2.transform(image, matrix), image))


def _mixing(saturation: float, angle: float) -> Array:
    """Turns and scales each colour's difference from its grey, which keeps its luma."""
    turn = math.cos(angle) * np.eye(3) + math.sin(angle) * _QUARTER_TURN
    return np.asarray(_TO_GREY + saturation * (np.eye(3) - _TO_GREY) @ turn)


class Normalize(_OnLevels):
    """From uint8 to float32: `(image / 255 - mean) / std`. Each is one number, or one a channel.

    >>> fl.image.Normalize(mean=0.5, std=0.5)(np.array([[0, 255]], np.uint8))
    array([[-1.,  1.]], dtype=float32)
    """

    _random: ClassVar[bool] = False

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

    def _apply(self, scene: Scene, rng: Any) -> Scene:
        self._check(image := scene.pixels)
        return scene.showing(with_channels_of(library("cv2").LUT(image, self._table), image))
