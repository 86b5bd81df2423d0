"""Bounding boxes: from the user's format to corners in pixels, and back."""

from typing import Any

import numpy as np

from feedline._core.arguments import one_of
from feedline._core.origin import here
from feedline._core.structure import Array
from feedline._ops.images.resizing import Size
from feedline._ops.images.unfit import Unfit, kind_of
from feedline.errors import PlanError

_ORDERS = ("xyxy", "yxyx", "xywh", "center_xywh")
_FORMATS = (*_ORDERS, *(f"rel_{order}" for order in _ORDERS))
_SWAPPED = [1, 0, 3, 2]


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
        raise Unfit(f"is {kind_of(boxes)}, where four numbers for each box are needed.", "boxes")
    given = boxes.reshape(-1, 4)
    corners = given.astype(np.float64)
    corners[_is_padding(given)] = np.nan
    real = corners[~np.isnan(corners).any(axis=1)]
    if box_format.startswith("rel_"):
        if boxes.dtype.kind != "f" or (abs(real) > 2).any():
            raise Unfit(
                f"holds {given[:2].tolist()}, which are not shares of the image from 0 to 1.\n"
                f"  For pixels, pass box_format={box_format[4:]!r}.",
                "boxes",
            )
    elif len(real) and (abs(real) <= 1).all() and (real % 1).any():
        raise Unfit(
            f"holds {given[:2].tolist()}, which in pixels lie within the image's first pixel.\n"
            f"  For shares of the image, pass box_format='rel_{box_format}'.",
            "boxes",
        )
    if box_format.endswith("yxyx"):
        corners = corners[:, _SWAPPED]
    if box_format.endswith("center_xywh"):
        corners[:, :2] -= corners[:, 2:] / 2
    if box_format.endswith("xywh"):
        corners[:, 2:] += corners[:, :2]
    if (backwards := (corners[:, 2:] < corners[:, :2]).any(axis=1)).any():
        raise Unfit(
            f"holds the box {given[backwards.argmax()].tolist()}, which as {box_format!r} ends "
            "before it begins.\n  Check box_format.",
            "boxes",
        )
    return corners * extent(size) if box_format.startswith("rel_") else corners


def from_corners(corners: Array, box_format: str, size: Size, like: Array) -> Array:
    """In the shape and dtype of `like`, with its padding. A box that is gone becomes zeros."""
    if like.dtype.kind != "f":
        corners = np.rint(corners)
    boxes = corners / (extent(size) if box_format.startswith("rel_") else 1)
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
            raise Unfit(f"is {like.dtype}, which cannot hold the moved boxes.", "boxes")
    return np.ascontiguousarray(boxes, like.dtype).reshape(like.shape)


def _is_padding(boxes: Array) -> Array:
    """Four zeros, four times one negative number, or any NaN."""
    alike = (boxes == boxes[:, :1]).all(axis=1) & (boxes[:, 0] <= 0)
    return np.asarray(alike | (boxes != boxes).any(axis=1))


def extent(size: Size) -> Array:
    return np.array([size[1], size[0]] * 2, np.float64)


def clipped(corners: Array, size: Size) -> Array:
    """The part of each box that is in view, or NaN, which every later step passes on."""
    limits = extent(size)
    beyond = (corners[:, 2:] <= 0) | (corners[:, :2] >= limits[:2])
    return np.where(beyond.any(axis=1, keepdims=True), np.nan, corners.clip(0, limits))
