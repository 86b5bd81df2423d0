"""Where in an element an image, its masks and its boxes are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from feedline._core.origin import here
from feedline._core.structure import Path, field_name, like, render
from feedline._ops.field_choice import Field, is_field, resolve
from feedline._ops.images.boxes import checked_format
from feedline._ops.images.unfit import Unfit
from feedline.errors import PlanError

Place = Field | tuple[Field, ...] | None
"""A field; the way to a nested one; or None where the element is the image itself."""


@dataclass(frozen=True)
class Parts:
    places: tuple[Path, ...]
    """The image, its masks, and the boxes if there is a `box_format`."""
    box_format: str
    unchanged: tuple[Path, ...] = field(default=(), compare=False)
    """Masks and boxes that the user leaves as they are."""
    unnamed: tuple[tuple[Path, str], ...] = field(default=(), metadata={"affects_results": False})
    """Places that an element must not have, each with the reason."""

    @classmethod
    def of(
        cls, image: Any, mask: Any, boxes: Any, box_format: Any, unchanged: Any, step: str
    ) -> Parts:
        moved = [image, *_listed(mask), *([] if boxes is None else [boxes])]
        given = moved + _listed(unchanged)
        places = tuple(() if p is None else p if isinstance(p, tuple) else (p,) for p in given)
        for place, path in zip(given, places, strict=True):
            if not all(map(is_field, path)):
                raise PlanError(
                    f"{here(step)} needs a key or a position to name a field, not {place!r}.\n"
                    "  Where each element is just an image, the field is None."
                )
        box_format = checked_format(box_format, boxes is not None, step)
        return cls(places[: len(moved)], box_format, places[len(moved) :])

    @property
    def masks(self) -> range:
        """Their positions in `places`."""
        return range(1, len(self.places) - bool(self.box_format))

    @property
    def followers(self) -> dict[Path, str]:
        """The places of the masks and the boxes, each with the argument that names it."""
        later = enumerate(self.places[1:], 1)
        return {place: "mask" if number in self.masks else "boxes" for number, place in later}

    def names(self, place: Path) -> bool:
        return place in self.places or place in self.unchanged

    def __str__(self) -> str:
        image = self.places[0]
        return repr(image[0] if len(image) == 1 else image or None)

    def paths(self, holder: Any, step: str) -> list[Path]:
        """`holder` is an element, a block's data or a spec."""
        paths = [_resolved(place, holder, step) for place in self.places]
        if len(set(paths)) < len(paths):
            twice = next(path for path in paths if paths.count(path) > 1)
            raise PlanError(f"{step} names {field_name(twice)} twice.")
        for place, reason in self.unnamed:
            try:
                path = _resolved(place, holder, step)
            except PlanError:
                continue
            if path not in paths:
                raise PlanError(f"{step} {reason}")
        return paths

    def culprit(self, unfit: Unfit) -> str:
        part = unfit.part
        place = self.places[part + 1 if isinstance(part, int) else 0 if part == "image" else -1]
        return field_name(place) if place else "the element"


def _listed(places: Any) -> list[Any]:
    return places if isinstance(places, list) else [] if places is None else [places]


def _resolved(place: Path, holder: Any, step: str) -> Path:
    path: list[Any] = []
    for key in place:
        if not isinstance(holder, (tuple, dict)):
            advice = "" if path else "\n  Each element is a single value, so the field is None."
            raise PlanError(f"{step} finds no {field_name(place)}.{advice}")
        path.append(resolve(key, holder, step))
        holder = holder[path[-1]]
    if isinstance(holder, (tuple, dict)):
        raise PlanError(
            f"{step} needs a single field, but {field_name(place) if place else 'the element'} "
            f"is {render(holder, lambda _: '...')}.\n"
            '  Name one by its key or position, or a nested one as in (0, "image").'
        )
    return tuple(path)


def values_at(holder: Any, paths: Sequence[Path]) -> list[Any]:
    values = []
    for path in paths:
        value = holder
        for key in path:
            value = value[key]
        values.append(value)
    return values


def replaced(holder: Any, paths: Sequence[Path], values: Sequence[Any]) -> Any:
    for path, value in zip(paths, values, strict=True):
        holder = _with_value(holder, path, value)
    return holder


def _with_value(holder: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    key, inner = path[0], _with_value(holder[path[0]], path[1:], value)
    if isinstance(holder, dict):
        return {**holder, key: inner}
    return like(holder, [*holder[:key], inner, *holder[key + 1 :]])
