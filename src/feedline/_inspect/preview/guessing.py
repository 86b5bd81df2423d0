"""Chooses the fields to draw, and whether as images or as series."""

from typing import Any

import numpy as np

from feedline._core.spec import describe
from feedline._core.structure import Array
from feedline._inspect.preview.panels import ImagePanels, SeriesPanels, as_image
from feedline._inspect.preview.words import Row, name_of
from feedline._ops.images.conversion import Target, decode_pixels
from feedline._ops.images.decode import MAX_PIXELS
from feedline._ops.images.headers import format_of
from feedline._ops.images.libraries import require
from feedline._ops.images.unfit import Unfit
from feedline.errors import PlanError

_MOST_PANELS = 4
# Fewer numbers than this in a line are more likely separate features than a picture or a series.
_LONG = 16


def panels_for(
    rows: list[Row], kind: str | None, windows: bool, step: str
) -> ImagePanels | SeriesPanels | None:
    """None stands for a table. Encoded images in `rows` are decoded in place."""
    if kind in (None, "images"):
        _decode_what_can_be(rows, step if kind else None)
    arrays = {
        path: [row[path] for row in rows]
        for path in rows[0]
        if all(_is_numbers(row.get(path)) for row in rows)
    }
    images = [p for p, values in arrays.items() if all(_is_image(v) for v in values)]
    sure = [p for p in images if _looks_like_image(arrays[p][0], windows)]
    if kind == "images" and not sure:
        sure = images[:1]
    if sure and kind in (None, "images"):
        sure.sort(key=lambda path: arrays[path][0].ndim == 2)
        alike = [p for p in images if p not in sure and _size(arrays[p]) == _size(arrays[sure[0]])]
        return ImagePanels(rows, [*sure, *alike][:_MOST_PANELS])
    series = [p for p, values in arrays.items() if all(v.ndim <= 2 for v in values)]
    is_series = windows or any(_looks_like_series(arrays[path][0]) for path in series)
    if series and (kind == "series" or (kind is None and is_series)):
        return SeriesPanels(rows, series[:_MOST_PANELS])
    if kind in (None, "table"):
        return None
    found = ", ".join(f"{name_of(path)} is {describe(value)}" for path, value in rows[0].items())
    raise PlanError(f"{step} finds no field that it can draw as {kind}: {found}.")


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _is_image(value: Array) -> bool:
    return value.size > 0 and as_image(value) is not None


def _size(values: list[Array]) -> list[tuple[int, ...]]:
    return [image.shape[:2] for value in values if (image := as_image(value)) is not None]


def _looks_like_image(value: Array, windows: bool) -> bool:
    return value.ndim == 3 or (not windows and min(value.shape) >= _LONG)


def _looks_like_series(value: Array) -> bool:
    return value.dtype.kind == "f" and len(value) >= _LONG


def _decode_what_can_be(rows: list[Row], step: str | None) -> None:
    """Encoded images are drawn if the libraries are there. A damaged one is a grey square."""
    for path in rows[0]:
        contents = [row.get(path) for row in rows]
        if not any(isinstance(content, bytes) and format_of(content) for content in contents):
            continue
        try:
            require(step or "preview", "PIL.Image", "cv2")
        except PlanError:
            if step:
                raise
            return
        for row, content in zip(rows, contents, strict=True):
            try:
                encoded = content if isinstance(content, bytes) else b""
                row[path] = decode_pixels(encoded, MAX_PIXELS, Target(3, "uint8"))
            except Unfit:
                row[path] = np.full((1, 1, 3), 224, np.uint8)
                row[("damaged",)] = name_of(path)
