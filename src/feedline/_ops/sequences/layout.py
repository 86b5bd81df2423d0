"""The options of padding, and what they mean for each field."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import one_of, whole_number
from feedline._core.node import Node
from feedline._core.structure import Path, field_name, fields, like
from feedline._ops.sequences.fills import by_field
from feedline.errors import PlanError

Shape = tuple[int | None, ...]
Choice = bool | tuple[Any, ...]
"""No field, each one that varies, or those with these keys."""


@dataclass(frozen=True)
class Options:
    shapes: Any
    values: Any
    left: bool
    multiple: int
    truncate: str | None
    mask: Choice
    lengths: Choice

    @classmethod
    def checked(
        cls,
        step: str,
        shapes: Any,
        values: Any,
        side: Any,
        multiple: Any,
        truncate: Any,
        mask: Any,
        lengths: Any,
    ) -> Options:
        return cls(
            shapes,
            values,
            one_of(side, "side", step, "right", "left") == "left",
            1 if multiple is None else whole_number(multiple, "pad_to_multiple_of", step),
            side_to_cut(truncate, step),
            _choice(mask),
            _choice(lengths),
        )

    @property
    def are_defaults(self) -> bool:
        given = self.left or self.multiple > 1 or self.truncate or self.mask or self.lengths
        return self.shapes is None and self.values is None and not given

    def round_up(self, width: Any) -> Any:
        return -(-width // self.multiple) * self.multiple


def side_to_cut(truncate: Any, step: str) -> str | None:
    if isinstance(truncate, (bool, np.bool_)):
        return "right" if truncate else None
    return one_of(truncate, "truncate, unless it is True or False,", step, "right", "left")


def _choice(value: Any) -> Choice:
    if value is None or isinstance(value, (bool, np.bool_)):
        return bool(value)
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


@dataclass(frozen=True)
class Field:
    """How one field is padded."""

    fixed: Shape
    """The sizes that `padded_shapes` gives."""
    varying: tuple[int, ...] = ()
    """The axes that a width, a multiple, a mask and lengths are about."""
    expected: Shape | None = None
    """The sizes of the other axes, where the result relies on them."""
    has_mask: bool = False
    has_lengths: bool = False


def fixed_shapes(
    tree: Any, ranks: dict[Path, int], options: Options, step: str
) -> dict[Path, Shape]:
    """`padded_shapes` for each field of `tree` that it mentions."""
    given = by_field(options.shapes, tree, "padded_shapes", step, spreads=False)
    return {path: _shape(shape, ranks[path], path, step) for path, shape in given.items()}


def _shape(given: Any, rank: int, path: Path, step: str) -> Shape:
    try:
        sizes = list(given) if isinstance(given, Iterable) else [given]
    except (TypeError, ValueError):
        sizes = [given]
    is_size = [
        size is None
        or (isinstance(size, (int, np.integer)) and not isinstance(size, bool) and size >= -1)
        for size in sizes
    ]
    if len(sizes) != rank or not all(is_size):
        raise PlanError(
            f"{step} got the padded shape {given!r} for {field_name(path)}, which has "
            f"{rank} {'axis' if rank == 1 else 'axes'} in each row.\n"
            f"  Give a size or None for each axis, without the batch's: {[None] * rank}."
        )
    return tuple(None if size in (None, -1) else int(size) for size in sizes)


def layout_of(source: Node, options: Options, step: str) -> dict[Path, Field]:
    """Each field's layout, from the spec: a batch's own rows may agree on a size by chance."""
    specs = dict(fields(source.spec))
    ranks = {path: len(spec.shape) for path, spec in specs.items()}
    given = fixed_shapes(source.spec, ranks, options, step)
    ragged = frozenset() if source.batch_depth else source.ragged_fields
    varying = {
        path: tuple(
            axis
            for axis, size in enumerate(spec.shape)
            if size is None
            or (path in given and given[path][axis] != size)
            or (axis == 0 and path in ragged)
        )
        for path, spec in specs.items()
    }
    if not any(varying.values()):
        varying = {path: (0,) if rank else () for path, rank in ranks.items()}
    masked = _chosen(options.mask, "mask", ranks, varying, step)
    measured = _chosen(options.lengths, "lengths", ranks, varying, step)
    layout = {}
    for path, spec in specs.items():
        axes = varying[path] or ((0,) if path in masked | measured else ())
        layout[path] = Field(
            given.get(path, (None,) * ranks[path]),
            axes,
            tuple(None if axis in axes else size for axis, size in enumerate(spec.shape)),
            path in masked,
            path in measured,
        )
    return layout


def _chosen(
    choice: Choice, name: str, ranks: dict[Path, int], varying: dict[Path, Any], step: str
) -> set[Path]:
    if choice is False:
        return set()
    if choice is True:
        if not any(varying.values()):
            raise PlanError(f"{step} got {name}=True, but {NO_SEQUENCE}")
        return {path for path, axes in varying.items() if axes}
    chosen = set()
    for key in choice:
        under = {path for path, rank in ranks.items() if rank and path[:1] == (key,)}
        if not under:
            keys = list(dict.fromkeys(path[0] for path, rank in ranks.items() if rank and path))
            raise PlanError(
                f"{step} got {key!r} in {name}=, and there is no such field with an axis.\n"
                f"  Pass True{f', or some of {keys}' if keys else ''}."
            )
        chosen |= under
    return chosen


NO_SEQUENCE = (
    "no field of its input has an axis: each is one number or one text.\n"
    "  Turn text into an array of tokens in a map first."
)


def with_companions(tree: Any, parts: Callable[[Path, Any], dict[str, Any]], step: str) -> Any:
    """`tree` with each field's `parts`: itself under "", then its mask and its length, by suffix.

    In a dict they get keys beside the field's own. Elsewhere they make a tuple in its place.
    """

    def walk(tree: Any, path: Path) -> Any:
        if isinstance(tree, tuple):
            return like(tree, [walk(item, (*path, i)) for i, item in enumerate(tree)])
        if not isinstance(tree, dict):
            found = parts(path, tree)
            return found[""] if len(found) == 1 else tuple(found.values())
        result = {}
        for key, item in tree.items():
            if isinstance(item, (tuple, dict)):
                result[key] = walk(item, (*path, key))
                continue
            for suffix, part in parts((*path, key), item).items():
                name = f"{key}{suffix}" if suffix else key
                if suffix and name in tree:
                    raise PlanError(
                        f"{step} would add the field {name!r}, which its input has already.\n"
                        "  Rename that field, or leave it out with select."
                    )
                result[name] = part
        return result

    return walk(tree, ())
