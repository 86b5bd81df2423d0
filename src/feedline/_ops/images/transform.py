"""What all transforms share."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array
from feedline._ops.images.boxes import checked_format
from feedline._ops.images.libraries import require
from feedline._ops.images.resampled import owned
from feedline._ops.images.resizing import Size
from feedline._ops.images.scene import Scene
from feedline._ops.images.unfit import Unfit
from feedline.errors import DataError, PlanError


class Transform:
    """The base of the transforms in `fl.image`. For a transform of your own, use `random_map`."""

    _random: ClassVar[bool] = True
    _moves_pixels: ClassVar[bool] = True
    _size: Size | None = None
    """The height and width of every result, if the transform decides them."""

    def __init__(self, *shown: Any) -> None:
        self._name = type(self).__name__
        self._text = f"{self._name}({', '.join(map(str, shown))})"
        require(here(self._name), "cv2")

    def __repr__(self) -> str:
        return self._text

    def _apply(self, scene: Scene, rng: Any) -> Scene:
        raise NotImplementedError

    def _result(self, image: Spec) -> Spec:
        """The spec of the result. Raises `Unfit` for images that the transform cannot take."""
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
            values = self._apply(Scene.of(given, box_format), rng).values(given, box_format)
        except Unfit as unfit:
            part = unfit.part if isinstance(unfit.part, str) else "mask"
            raise DataError(f"{here(self._name)}: the argument {part} {unfit.why}") from None
        results = tuple(
            new.copy() if new is old else owned(new) for new, old in zip(values, given, strict=True)
        )
        return results if len(results) > 1 else results[0]
