"""The fields that a field step works on: where they are, and how their values are replaced."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline._core.origin import here
from feedline._core.structure import Path, field_name, like, render
from feedline._ops.field_choice import Field, is_field, resolve
from feedline.errors import PlanError

Place = Field | tuple[Field, ...] | None
"""A field; the way to a nested one; or None for the whole element."""


@dataclass(frozen=True)
class NamedFields:
    """Single fields of an element, as the user named them. The first is the main one."""

    places: tuple[Path, ...]

    def __str__(self) -> str:
        main = self.places[0]
        return repr(main[0] if len(main) == 1 else main or None)

    @property
    def resized(self) -> int:
        """How many of them, from the first on, may get other shapes. The rest keep theirs."""
        return len(self.places)

    def name_of(self, position: int = 0) -> str:
        return field_name(place) if (place := self.places[position]) else "the element"

    def paths(self, holder: Any, step: str) -> list[Path]:
        """Where they are in `holder`, which is an element, a block's data or a spec."""
        paths = [resolved(place, holder, step) for place in self.places]
        if len(set(paths)) < len(paths):
            twice = next(path for path in paths if paths.count(path) > 1)
            raise PlanError(f"{step} names {field_name(twice)} twice.")
        return paths


def checked_place(place: Any, step: str, content: str) -> Path:
    """A `Place` from the user as a path. `content` is what it holds, such as "an image"."""
    path = () if place is None else place if isinstance(place, tuple) else (place,)
    if not all(map(is_field, path)):
        raise PlanError(
            f"{here(step)} needs a key or a position to name a field, not {place!r}.\n"
            f"  Where each element is just {content}, the field is None."
        )
    return path


def resolved(place: Path, holder: Any, step: str) -> Path:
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
