"""The options of padding, and what they mean for each field."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.arguments import one_of, whole_number
from feedline._core.node import Node
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Path, field_name, fields, like
from feedline._core.values import UnfitValue, conform
from feedline._ops.sequences.columns import Rows, form_of
from feedline.errors import PlanError

Shape = tuple[int | None, ...]
Choice = bool | tuple[Any, ...]
"""No field, each one that varies, or those with these keys."""


NO_SEQUENCE = (
    "no field of its input has an axis: each is one number or one text.\n"
    "  Turn text into an array of tokens in a map first."
)


@dataclass(frozen=True)
class PadOptions:
    """The arguments that `padded_batch` and `bucket_by_sequence_length` share."""

    shapes: Any
    values: Any
    left: bool
    multiple: int
    truncate: str | None
    mask: Choice
    lengths: Choice
    pairs_with_lengths: bool = False
    """For `as_causal_lm`: each batch is `(batch, lengths)`, with each field's before truncation."""

    @property
    def are_defaults(self) -> bool:
        given = self.left or self.multiple > 1 or self.truncate or self.mask or self.lengths
        return self.shapes is None and self.values is None and not given


def checked_options(
    step: str, shapes: Any, values: Any, side: Any, multiple: Any, cut: Any, mask: Any, lengths: Any
) -> PadOptions:
    left = one_of(side, "side", step, "right", "left") == "left"
    multiple = 1 if multiple is None else whole_number(multiple, "pad_to_multiple_of", step)
    truncate = side_to_cut(cut, step)
    return PadOptions(shapes, values, left, multiple, truncate, _choice(mask), _choice(lengths))


def round_up(width: Any, multiple: int) -> Any:
    return -(-width // multiple) * multiple


def side_to_cut(truncate: Any, step: str) -> str | None:
    if isinstance(truncate, (bool, np.bool_)):
        return "right" if truncate else None
    return one_of(truncate, "truncate, unless it is True or False,", step, "right", "left")


def _choice(value: Any) -> Choice:
    if value is None or isinstance(value, (bool, np.bool_)):
        return bool(value)
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


@dataclass(frozen=True)
class FieldPadding:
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
    tree: Any, ranks: dict[Path, int], options: PadOptions, step: str
) -> dict[Path, Shape]:
    """`padded_shapes` for each field of `tree` that it mentions."""
    given = _by_field(options.shapes, tree, "padded_shapes", step, spreads=False)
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


def field_paddings(source: Node, options: PadOptions, step: str) -> dict[Path, FieldPadding]:
    """How each field is padded, from the spec: a batch's own rows may agree on a size by chance."""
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
    paddings = {}
    for path, spec in specs.items():
        axes = varying[path] or ((0,) if path in masked | measured else ())
        paddings[path] = FieldPadding(
            given.get(path, (None,) * ranks[path]),
            axes,
            tuple(None if axis in axes else size for axis, size in enumerate(spec.shape)),
            path in masked,
            path in measured,
        )
    return paddings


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


def with_masks_and_lengths(
    tree: Any, parts: Callable[[Path, Any], dict[str, Any]], step: str
) -> Any:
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
                    raise field_is_taken(name, step)
                result[name] = part
        return result

    return walk(tree, ())


def field_is_taken(name: Any, step: str) -> PlanError:
    return PlanError(
        f"{step} would add the field {name!r}, which its input has already.\n"
        "  Rename that field, or leave it out with select."
    )


class PaddingValues:
    """Turns a step's `padding_values` into one value for each field, which its dtype can hold."""

    def __init__(self, source: Node, values: Any, step: str) -> None:
        self.source, self.values, self.step = source, values, step

    def given_for(self, tree: Any) -> dict[Path, Any]:
        return _by_field(self.values, tree, "padding_values", self.step, spreads=True)

    def check(self, paths: Iterable[Path]) -> None:
        """Holds the values of these fields against the input's spec."""
        given, specs = self.given_for(self.source.spec), dict(fields(self.source.spec))
        for path in paths:
            self.of(path, given.get(path), np.empty(0, specs[path].dtype))

    def of(self, path: Path, value: Any, rows: Rows) -> Array:
        """`value` as one item of `rows`. None stands for zero, or for empty text."""
        dtype = form_of(rows)[0]
        if dtype.kind != "O":
            return _number_fill(value, dtype, path, self.step)
        found = next((item for item in _items(rows) if item is not None), None)
        holds = type(found)
        if found is None:
            holds = getattr(dict(fields(self.source.spec)).get(path), "holds", None) or object
        kind = bytes if issubclass(holds, bytes) else str
        if value is not None and issubclass(holds, kind) and not isinstance(value, kind):
            raise _misfit(value, kind.__name__, path, self.step)
        fill = np.empty((), object)
        fill[()] = kind() if value is None else value
        return fill


def _number_fill(value: Any, dtype: np.dtype[Any], path: Path, step: str) -> Array:
    """Only floats are rounded."""
    if value is None:
        return np.zeros((), dtype)
    try:
        return np.asarray(conform(np.asarray(value), Spec((), dtype)))
    except (UnfitValue, ValueError):
        raise _misfit(value, str(dtype), path, step) from None


def _items(rows: Rows) -> Iterator[Any]:
    if isinstance(rows, list):
        return (item for row in rows for item in _items(row))
    return _items(rows.values) if isinstance(rows, Ragged) else iter(rows.flat)


def _misfit(value: Any, dtype: str, path: Path, step: str) -> PlanError:
    fix = "Choose another value, or convert the rows to a dtype that holds this one."
    if path:
        fix = "Give each field a value of its own: build padding_values like ds.element_spec."
    return PlanError(
        f"{step} cannot pad {field_name(path)} with {value!r}, which is not a value of "
        f"{dtype}.\n  {fix}"
    )


def _by_field(given: Any, tree: Any, name: str, step: str, *, spreads: bool) -> dict[Path, Any]:
    """What an argument that is built like `tree` says of each field. None says nothing.

    If it `spreads`, one value stands for all the fields below its place.
    """

    def walk(given: Any, tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if given is None:
            return
        if not isinstance(tree, (tuple, dict)):
            yield path, given
            return
        keys = list(tree) if isinstance(tree, dict) else list(range(len(tree)))
        if isinstance(given, dict) and set(given) <= set(keys):
            parts = given
        elif isinstance(given, tuple) and isinstance(tree, tuple) and len(given) == len(tree):
            parts = dict(enumerate(given))
        elif spreads and not isinstance(given, (tuple, dict, list)):
            parts = dict.fromkeys(keys, given)
        else:
            wanted = "a dict with some of the keys" if isinstance(tree, dict) else "a tuple for"
            raise PlanError(
                f"{step} got {name}={given!r} for {field_name(path) if path else 'its input'}, "
                f"where it needs {wanted} {keys}.\n  Build {name} like ds.element_spec."
            )
        for key, part in parts.items():
            yield from walk(part, tree[key], (*path, key))

    return dict(walk(given, tree, ()))
