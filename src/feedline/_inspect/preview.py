"""`preview`: takes some rows, and chooses whether to draw images, series or a table."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path as FilePath
from typing import Any

import numpy as np

from feedline._core.arguments import one_of, whole_number
from feedline._core.node import class_names_of
from feedline._core.origin import here
from feedline._core.ragged import Ragged
from feedline._core.spec import describe
from feedline._core.structure import Array, Path, fields, leaves, transpose
from feedline._core.values import UnfitValue
from feedline._inspect.drawing import (
    Drawing,
    ImagePanels,
    Row,
    SeriesPanels,
    as_image,
    as_png,
    as_svg,
    cells,
    draw_table,
    is_sound_by_channel,
    table_text,
)
from feedline._inspect.rows import name_of, shortened
from feedline._ops.extras import require
from feedline._ops.images.any_format import Target, decode_mask, decode_pixels
from feedline._ops.images.decode import MAX_PIXELS
from feedline._ops.images.geometry import checked_format, to_corners
from feedline._ops.images.headers import format_of
from feedline._ops.named_fields import Place, checked_place, resolved
from feedline._runtime.run import blocks_left
from feedline.errors import DataError, PlanError

_MOST_PANELS = 4
# Fewer numbers than this in a line are more likely separate features than a picture or a series.
_LONG = 16
_ENDINGS = (".png", ".svg", ".html")


@dataclass(frozen=True, repr=False)
class Preview:
    """What `preview` returns. A notebook shows the drawing, and a terminal the rows as a table."""

    _text: str
    _svg: str

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x:auto">{self._svg}</div>'

    def __repr__(self) -> str:
        return self._text


def preview(
    self: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    count: int = 10,
    kind: str | None = None,
    boxes: Place = None,
    box_format: str | None = None,
) -> Preview:
    """Draws the first `count` rows that the next iteration would give. It moves nothing.

    Images come with their labels and masks, clips as some frames, sounds and series as lines, and
    other rows as a table. `kind` overrules the guess: `"images"`, `"series"` or `"table"`. `boxes`
    names a field to draw on the images. A notebook shows the result; a `path` in .png, .svg or
    .html is written as well.

    >>> fl.from_arrays({"name": ["Ada", "Bo"], "age": [36, 7]}).batch(2).preview()
    2 rows of {name: str, age: int64}
    name  age
    Ada   36
    Bo    7
    """
    step, count = here("preview"), whole_number(count, "count", "preview", most=1000)
    if kind is not None:
        one_of(kind, "kind", "preview", "images", "series", "table")
    box_format = checked_format(box_format, boxes is not None, "preview")
    ending = "" if path is None else _checked_ending(path, step)
    plan, progress = self._cursor.upcoming()
    with closing(blocks_left(plan, progress)) as blocks:
        elements = (element for block in blocks for element in block)
        taken = list(islice((r for e in elements for r in _rows(e, plan.batch_depth)), count))
    if not taken:
        raise PlanError(f"{step} found no element to show.\n  See ds.explain().")
    rows = [_with_class_name(dict(fields(row)), class_names_of(plan) or ()) for row in taken]
    title = shortened(f"{len(rows)} row{'s' * (len(rows) > 1)} of {describe(taken[0])}", 125)
    columns, drawing = cells(rows), Drawing()
    drawing.write(title, 0, 0)
    box_path = None
    if boxes is not None:
        box_path = resolved(checked_place(boxes, "preview", "an image"), taken[0], step)
    kind = kind or ("images" if box_path else None)
    panels = _panels_for(rows, kind, bool(plan.series.footprints), step)
    if isinstance(panels, ImagePanels) and box_path:
        panels.paths = [p for p in panels.paths if p != box_path]
        panels.corners = [_corners(r, box_path, panels.paths[0], box_format, step) for r in rows]
    if panels is None:
        draw_table(drawing, columns)
    else:
        panels.draw(drawing)
    result = Preview(f"{title}\n{table_text(columns)}", as_svg(drawing))
    if path is not None:
        page = '<!doctype html>\n<meta charset="utf-8">\n<title>Preview</title>\n'
        text = (page if ending == ".html" else "") + result._svg
        FilePath(path).write_bytes(as_png(drawing) if ending == ".png" else text.encode())
    return result


def _checked_ending(path: Any, step: str) -> str:
    ending = FilePath(path).suffix.lower() if isinstance(path, (str, os.PathLike)) else ""
    if ending not in _ENDINGS:
        raise PlanError(
            f"{step} needs a file name that ends in .png, .svg or .html, not {path!r}.\n"
            "  The number of rows is count=."
        )
    if ending == ".png":
        require(f"{step}, to write a .png rather than an .svg,", "PIL.Image")
    return ending


def _rows(element: Any, depth: int) -> Iterator[Any]:
    sizes = {len(v) if isinstance(v, Ragged) or np.ndim(v) else 0 for v in leaves(element)}
    # A function may have reduced the batch, and then it is shown as it is.
    if not depth or len(sizes) > 1 or not sizes.pop():
        yield element
        return
    for row in transpose(element):
        yield from _rows(row, depth - 1)


def _with_class_name(row: Row, names: tuple[str, ...]) -> Row:
    for path in (("label",), (1,)) if len(row) == 2 else (("label",),):
        label: Any = row.get(path)
        if isinstance(label, np.integer) and 0 <= label < len(names):
            row[path] = f"{label} ({names[label]})"
        elif _are_shares(label, len(names)):
            largest = [n for n in np.argsort(-label)[:2] if label[n] >= 0.005]
            row[path] = " + ".join(f"{label[n]:.0%} {names[n]}" for n in largest)
    return row


def _are_shares(label: Any, classes: int) -> bool:
    """Whether it is one-hot, or a mix of two classes."""
    is_row = _is_numbers(label) and label.dtype.kind == "f" and label.shape == (classes,)
    return bool(is_row and np.count_nonzero(label) <= 2 and abs(label.sum() - 1) < 1e-3)


def _corners(row: Row, boxes: Path, image: Path, box_format: str, step: str) -> Array:
    pixels = as_image(row[image])
    assert pixels is not None
    try:
        return to_corners(row[boxes], box_format, pixels.shape[:2])
    except UnfitValue as unfit:
        raise DataError(f"{step}: field {name_of(boxes)!r} {unfit.reason}") from None


def _panels_for(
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
    return value.ndim >= 3 or (not windows and min(value.shape) >= _LONG)


def _looks_like_series(value: Array) -> bool:
    return value.dtype.kind == "f" and (len(value) >= _LONG or is_sound_by_channel(value))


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
                row[path] = _decoded(encoded, is_mask="mask" in name_of(path))
            except UnfitValue:
                row[path] = np.full((1, 1, 3), 224, np.uint8)
                row[("damaged",)] = name_of(path)


def _decoded(content: bytes, *, is_mask: bool) -> Array:
    """As a picture of 8 bits, a mask's class numbers or a 12-bit scan would be all black."""
    if is_mask:
        with suppress(UnfitValue):
            return decode_mask(content, MAX_PIXELS, False)
    with suppress(UnfitValue):
        return decode_pixels(content, MAX_PIXELS, Target(3))
    return decode_pixels(content, MAX_PIXELS, Target(3, "float64"))
