"""`padded_batch`, and the padding that `bucket_by_sequence_length` shares with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.bases import Locate
from feedline._core.blocks import Block, Items
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node
from feedline._core.origin import here
from feedline._core.ragged import Column, Ragged, as_ragged, trusted_ragged
from feedline._core.spec import Spec, reshaped
from feedline._core.structure import (
    Array,
    Index,
    Path,
    field_name,
    fields,
    map_leaves,
    render,
    transpose,
)
from feedline._kernels.copying import pad_runs
from feedline._ops.batch import Grouping, lazy_batches
from feedline._ops.sequences.columns import Rows, extents, form_of, ready_columns, stacked_rows
from feedline._ops.sequences.options import (
    NO_SEQUENCE,
    FieldPadding,
    PaddingValues,
    PadOptions,
    checked_options,
    field_paddings,
    fixed_shapes,
    round_up,
    with_masks_and_lengths,
)
from feedline.errors import DataError, PlanError

_DECLARE = "Declare the rows with spec=, with None for each size that varies"
_PAD_TO_MORE = "Pad to more, filter such rows out, or cut them with truncate=True."
_MEASURE_ALL = (
    "Every varying field gets its bucket's width. Measure the longest one, as is the default, "
    "give this one a size in padded_shapes, or pass pad_to_bucket_boundary=False."
)


def padded_batch(
    self: D,
    batch_size: int,
    padded_shapes: Any = None,
    padding_values: Any = None,
    drop_remainder: bool = False,
    *,
    width: int | None = None,
    pad_to_multiple_of: int | None = None,
    side: str = "right",
    truncate: bool | str = False,
    mask: bool | str | int | Sequence[str | int] = False,
    lengths: bool | str | int | Sequence[str | int] = False,
) -> D:
    """As `batch`, and pads each field on every axis to the largest row of its batch.

    `padded_shapes` and `padding_values` are built like an element, and a dict may leave fields
    out. A size in `padded_shapes` fixes that axis, and `width` fixes every axis that varies. A
    longer row is an error, unless `truncate` is True or "right" (cut its end) or "left".
    `pad_to_multiple_of` rounds the other varying axes up. The default value is zero or empty text.

    `mask` and `lengths` are True for every field that varies, or name some. In a dict they add
    `<key>_mask` and `<key>_length`. Elsewhere the field becomes `(padded, mask, length)`.

    >>> rows = fl.from_sequence([[1], [2, 3], [4, 5, 6]])
    >>> [batch.tolist() for batch in rows.padded_batch(2)]
    [[[1, 0], [2, 3]], [[4, 5, 6]]]
    >>> tokens, mask = rows.padded_batch(2, padding_values=-1, side="left", mask=True).peek()
    >>> tokens.tolist(), mask.tolist()
    ([[-1, 1], [2, 3]], [[False, True], [True, True]])
    """
    step = "padded_batch"
    options = checked_options(
        step, padded_shapes, padding_values, side, pad_to_multiple_of, truncate, mask, lengths
    )
    if width is not None:
        width = whole_number(width, "width", step)
        if width % options.multiple:
            raise PlanError(
                f"{here(step)} got width={width}, which is not a multiple of "
                f"pad_to_multiple_of={options.multiple}.\n  Give one of the two."
            )
    elif options.truncate and padded_shapes is None:
        raise PlanError(f"{here(step)} has nothing to truncate to.\n  Give width= as well.")
    size = whole_number(batch_size, "batch_size", step)
    drops = flag(drop_remainder, "drop_remainder", step)
    node = PaddedBatch(self._plan, size, drops, width, options)
    node.padder.check()
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class PaddedBatch(Grouping):
    """Pads the rows of each batch to one shape."""

    width: int | None
    options: PadOptions

    name = "padded_batch"
    ragged_fields = frozenset[Path]()

    @property
    def treats_rows_alone(self) -> bool:
        return self.width is not None

    @cached_property
    def padder(self) -> Padder:
        needs_axis = self.width is not None or self.options.multiple > 1
        return Padder(self.input, self.options, self.label, self.width, needs_axis=needs_axis)

    def arguments(self) -> str:
        return super().arguments() + (f", width={self.width}" if self.width else "")

    @cached_property
    def spec(self) -> Any:
        return self.padder.spec(self.size if self.drop_remainder else None, self.width)

    def made(self, rows: Block, offsets: Index, locate: Locate) -> Block:
        return self.padder.padded(rows, offsets, locate, self.width)


class Padder:
    """Pads whole elements, adds their masks and lengths, and tells the spec of the result."""

    def __init__(
        self, source: Node, options: PadOptions, step: str, widest: int | None, *, needs_axis: bool
    ) -> None:
        """`widest` is the largest width that batches are given, if they are given any."""
        self.source, self.options, self.step = source, options, step
        self.widest, self.needs_axis = widest, needs_axis
        self.fills = PaddingValues(source, options.values, step)
        self.resizes = widest is not None or options.multiple > 1
        # Plain padding asks for no spec, so that it calls no function to observe one.
        self.needs_spec = bool(self.resizes or options.mask or options.lengths)

    @cached_property
    def paddings(self) -> dict[Path, FieldPadding]:
        paddings = field_paddings(self.source, self.options, self.step)
        if self.needs_axis and not any(field.varying for field in paddings.values()):
            raise PlanError(f"{self.step} has nothing to pad, for {NO_SEQUENCE}")
        return paddings

    def check(self) -> None:
        """Raises now what is wrong with the options, if that needs no user's function."""
        if not self.source.spec_is_observed:
            self.spec(None, None)
            self.fills.check(path for path, field in self.paddings.items() if field.fixed)

    def spec(self, batch_size: int | None, width: int | None) -> Any:
        # Rows whose sizes are known to agree keep them, unless an option changes them.
        stays = not (self.source.spec_is_observed or self.resizes)

        def parts(path: Path, spec: Spec) -> dict[str, Spec]:
            field = self.paddings[path]
            shape: list[int | None] = [batch_size]
            for axis, (fixed, size) in enumerate(zip(field.fixed, spec.shape, strict=True)):
                if axis in field.varying and not stays:
                    size = width
                shape.append(size if fixed is None else fixed)
            found = {"": reshaped(spec, shape)}
            if field.has_mask:
                found["_mask"] = Spec(shape[: field.varying[-1] + 2], bool)
            if field.has_lengths:
                axes = len(field.varying)
                found["_length"] = Spec((batch_size, axes)[: 1 + (axes > 1)], np.int64)
            return found

        padded = with_masks_and_lengths(self.source.spec, parts, self.step)
        if self.options.pairs_with_lengths:
            return padded, map_leaves(lambda _: Spec((batch_size,), np.int64), self.source.spec)
        return padded

    def padded(self, rows: Block, cuts: Index, locate: Locate, width: int | None) -> Block:
        """Batch `i` is the rows from `cuts[i]` to `cuts[i + 1]`.

        Where functions still wait in the rows, each batch is padded when it is asked for.
        """
        if len(cuts) == 1:
            return Items([])
        if (ready := ready_columns(rows)) is not None:
            return Items(self._batches(ready.data, cuts, locate, width))

        def pad(items: list[Any], first: int) -> Any:
            def locate_here(row: int) -> str:
                return locate(first + row)

            data = stacked_rows(items, self.step, locate_here)
            return self._batches(data, np.array([0, len(items)]), locate_here, width)[0]

        return lazy_batches(rows, cuts, partial(map, pad))

    def _batches(self, data: Any, cuts: Index, locate: Locate, width: int | None) -> list[Any]:
        """Batch `i` is the rows of `data` from `cuts[i]` to `cuts[i + 1]`, padded."""
        paddings, values = self._paddings_for(data, locate), self.fills.given_for(data)

        def parts(path: Path, rows: Rows) -> dict[str, list[Array]]:
            field, options = paddings[path], self.options
            if not field.fixed:
                assert isinstance(rows, np.ndarray)
                return {"": _cut(rows, cuts)}
            sizes = extents(rows)
            shapes = self._shapes(path, field, sizes, cuts, locate, width)
            sides = options.left, options.truncate == "left"
            fill = self.fills.of(path, values.get(path), rows)
            found = {"": _FieldPadder(fill, *sides).batches(rows, cuts, shapes)}
            if field.has_mask:
                axes, masker = field.varying[-1] + 1, _FieldPadder(np.array(False), *sides)
                found["_mask"] = masker.batches(_all_true(rows, axes), cuts, shapes[:, :axes])
            if field.has_lengths:
                kept = np.minimum(sizes, np.repeat(shapes, np.diff(cuts), axis=0))
                chosen = field.varying if len(field.varying) > 1 else field.varying[0]
                found["_length"] = _cut(kept.take(chosen, axis=1), cuts)
            return found

        def lengths(rows: Rows) -> list[Array]:
            return _cut(extents(rows)[:, :1].sum(axis=1), cuts)

        padded = with_masks_and_lengths(data, parts, self.step)
        if self.options.pairs_with_lengths:
            padded = padded, map_leaves(lengths, data)
        return list(transpose(padded))

    def _paddings_for(self, data: Any, locate: Locate) -> dict[Path, FieldPadding]:
        ranks = {path: form_of(rows)[1] for path, rows in fields(data)}
        if not self.needs_spec:
            given = fixed_shapes(data, ranks, self.options, self.step)
            return {
                path: FieldPadding(given.get(path, (None,) * rank)) for path, rank in ranks.items()
            }
        if ranks != {path: len(field.fixed) for path, field in self.paddings.items()}:
            raise DataError(
                f"{self.step} expected rows like {render(self.source.spec)}, but {locate(0)} has "
                "other fields or axes.\n  Give every row the same fields and number of axes."
            )
        return self.paddings

    def _shapes(
        self,
        path: Path,
        field: FieldPadding,
        sizes: Index,
        cuts: Index,
        locate: Locate,
        width: int | None,
    ) -> Index:
        """The shape of each batch's rows."""
        shapes: Index = np.maximum.reduceat(sizes, cuts[:-1])
        for axis, fixed in enumerate(field.fixed):
            found = sizes[:, axis]
            expected = None if field.expected is None else field.expected[axis]
            if expected is not None and (found != expected).any():
                row = int((found != expected).argmax())
                raise DataError(
                    f"{self.step} took axis {axis} of {field_name(path)} for a fixed one of "
                    f"{expected:,}, as in the first rows, but it is {found[row]:,} in "
                    f"{locate(row)}.\n  {_DECLARE}, or give None for that axis in padded_shapes."
                )
            is_narrow_bucket = False
            if fixed is None and axis in field.varying:
                fixed, is_narrow_bucket = width, width != self.widest
            if fixed is None:
                if axis in field.varying:
                    shapes[:, axis] = round_up(shapes[:, axis], self.options.multiple)
                continue
            may_cut = self.options.truncate and not is_narrow_bucket
            if not may_cut and shapes[:, axis].max() > fixed:
                row = int((found > fixed).argmax())
                where = f" on axis {axis}" if len(field.fixed) > 1 else ""
                raise DataError(
                    f"{self.step} pads {field_name(path)} to {fixed:,}{where}, but it is "
                    f"{found[row]:,} long in {locate(row)}.\n"
                    f"  {_MEASURE_ALL if is_narrow_bucket else _PAD_TO_MORE}"
                )
            shapes[:, axis] = fixed
        return shapes


class _FieldPadder:
    """Pads or truncates the rows of one field to given shapes."""

    def __init__(self, fill: Array, left: bool, cuts_left: bool) -> None:
        self.fill, self.left, self.cuts_left = fill, left, cuts_left

    def batches(self, rows: Rows, cuts: Index, shapes: Index) -> list[Array]:
        """Batch `i` is the rows from `cuts[i]` to `cuts[i + 1]`, each made `shapes[i]`."""
        if isinstance(rows, np.ndarray) and (shapes == rows.shape[1:]).all():
            return _cut(rows, cuts)
        if not isinstance(rows, list):
            ragged = as_ragged(rows)
            values = ragged.values
            if isinstance(values, np.ndarray) and (shapes[:, 1:] == values.shape[1:]).all():
                return self._all_at_once(ragged, values, np.diff(cuts), shapes[:, 0])
        return [
            self._dense(rows[start:stop], tuple(shape))
            for (start, stop), shape in zip(pairwise(cuts.tolist()), shapes.tolist(), strict=True)
        ]

    def _all_at_once(
        self, rows: Ragged, values: Array, counts: Index, widths: Index
    ) -> list[Array]:
        flat, tail = self._slots(rows, values, np.repeat(widths, counts)), values.shape[1:]
        ends = np.cumsum(counts * widths).tolist()
        return [
            flat[end - count * width : end].reshape(count, width, *tail)
            for end, count, width in zip(ends, counts.tolist(), widths.tolist(), strict=True)
        ]

    def _slots(self, rows: Ragged, values: Array, widths: Index) -> Array:
        sizes = np.minimum(rows.lengths, widths)
        starts = rows.offsets[1:] - sizes if self.cuts_left else rows.offsets[:-1]
        return pad_runs(values, starts, sizes, widths, self.fill, left=self.left)

    def _dense(self, rows: Rows, shape: tuple[int, ...]) -> Array:
        if isinstance(rows, Ragged):
            widths = np.full(len(rows), shape[0], np.int64)
            slots = self._slots(rows, self._dense(rows.values, shape[1:]), widths)
            return slots.reshape(len(rows), *shape)
        if isinstance(rows, np.ndarray) and rows.shape[1:] == shape:
            return rows
        out = np.full((len(rows), *shape), self.fill)
        if isinstance(rows, np.ndarray):
            self._place(rows, out)
            return out
        for row, slot in zip(rows, out, strict=True):
            self._place(self._dense(row, shape[1:]) if isinstance(row, Ragged) else row, slot)
        return out

    def _place(self, array: Array, slot: Array) -> None:
        kept = list(map(min, array.shape, slot.shape))
        slot[_corner(slot, kept, self.left)] = array[_corner(array, kept, self.cuts_left)]


def _corner(array: Array, sizes: list[int], at_end: bool) -> tuple[slice, ...]:
    pairs = zip(array.shape, sizes, strict=True)
    return tuple(slice(whole - size, whole) if at_end else slice(size) for whole, size in pairs)


def _all_true(rows: Rows, axes: int) -> Rows:
    """Rows of True in the same shapes, as far as their first `axes` axes. Padded, it is a mask."""
    if isinstance(rows, list):
        return [_true_column(row, axes - 1) for row in rows]
    return _true_column(rows, axes)


def _true_column(rows: Column, axes: int) -> Column:
    if isinstance(rows, Ragged) and axes:
        return trusted_ragged(_true_column(rows.values, axes - 1), rows.offsets)
    return np.ones([size or 0 for size in rows.shape[: axes + 1]], bool)


def _cut(column: Array, cuts: Index) -> list[Array]:
    bounds = cuts.tolist()
    return list(map(column.__getitem__, map(slice, bounds, bounds[1:])))
