"""Pads whole elements: what `padded_batch` and `bucket_by_sequence_length` share."""

from typing import Any

import numpy as np

from feedline._core.bases import Locate
from feedline._core.cached import cached_property
from feedline._core.node import Node
from feedline._core.spec import Spec, reshaped
from feedline._core.structure import (
    Array,
    Index,
    Path,
    field_name,
    fields,
    render,
    transpose,
)
from feedline._ops.sequences.columns import Rows, extents, form_of
from feedline._ops.sequences.dense import Densifier, all_true
from feedline._ops.sequences.fills import Fills
from feedline._ops.sequences.layout import (
    NO_SEQUENCE,
    Field,
    Options,
    fixed_shapes,
    layout_of,
    with_companions,
)
from feedline.errors import DataError, PlanError

_DECLARE = "Declare the rows with spec=, with None for each size that varies"
_PAD_TO_MORE = "Pad to more, filter such rows out, or cut them with truncate=True."
_MEASURE_ALL = (
    "Every varying field gets its bucket's width. Measure the longest one, as is the default, "
    "give this one a size in padded_shapes, or pass pad_to_bucket_boundary=False."
)


class Padder:
    def __init__(
        self, source: Node, options: Options, step: str, *, widest: int | None, needs_axis: bool
    ) -> None:
        """`widest` is the largest width that batches are given, if they are given any."""
        self.source, self.options, self.step = source, options, step
        self.widest, self.needs_axis = widest, needs_axis
        self.sets_width = widest is not None
        self.fills = Fills(source, options.values, step)
        # Plain padding asks for no spec, so that it calls no function to observe one.
        self.needs_spec = self.sets_width or bool(
            options.multiple > 1 or options.mask or options.lengths
        )

    @cached_property
    def layout(self) -> dict[Path, Field]:
        layout = layout_of(self.source, self.options, self.step)
        if self.needs_axis and not any(field.varying for field in layout.values()):
            raise PlanError(f"{self.step} has nothing to pad, for {NO_SEQUENCE}")
        return layout

    def check(self) -> None:
        """Raises now what is wrong with the options, if that needs no user's function."""
        if not self.source.spec_is_observed:
            self.spec(None, None)
            self.fills.check(path for path, field in self.layout.items() if field.fixed)

    def spec(self, batch_size: int | None, width: int | None) -> Any:
        # Rows whose sizes are known to agree keep them, unless an option changes them.
        stays = not (self.source.spec_is_observed or self.sets_width or self.options.multiple > 1)

        def parts(path: Path, spec: Spec) -> dict[str, Spec]:
            field = self.layout[path]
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

        return with_companions(self.source.spec, parts, self.step)

    def batches(self, data: Any, cuts: Index, locate: Locate, width: int | None) -> list[Any]:
        """Batch `i` is the rows of `data` from `cuts[i]` to `cuts[i + 1]`, padded."""
        layout, values = self._layout_for(data, locate), self.fills.given_for(data)

        def parts(path: Path, rows: Rows) -> dict[str, list[Array]]:
            field, options = layout[path], self.options
            if not field.fixed:
                assert isinstance(rows, np.ndarray)
                return {"": _cut(rows, cuts)}
            sizes = extents(rows)
            shapes = self._shapes(path, field, sizes, cuts, locate, width)
            sides = options.left, options.truncate == "left"
            fill = self.fills.of(path, values.get(path), rows)
            found = {"": Densifier(fill, *sides).batches(rows, cuts, shapes)}
            if field.has_mask:
                axes, masker = field.varying[-1] + 1, Densifier(np.array(False), *sides)
                found["_mask"] = masker.batches(all_true(rows, axes), cuts, shapes[:, :axes])
            if field.has_lengths:
                kept = np.minimum(sizes, np.repeat(shapes, np.diff(cuts), axis=0))
                chosen = field.varying if len(field.varying) > 1 else field.varying[0]
                found["_length"] = _cut(kept.take(chosen, axis=1), cuts)
            return found

        return list(transpose(with_companions(data, parts, self.step)))

    def _layout_for(self, data: Any, locate: Locate) -> dict[Path, Field]:
        ranks = {path: form_of(rows)[1] for path, rows in fields(data)}
        if not self.needs_spec:
            given = fixed_shapes(data, ranks, self.options, self.step)
            return {path: Field(given.get(path, (None,) * rank)) for path, rank in ranks.items()}
        if ranks != {path: len(field.fixed) for path, field in self.layout.items()}:
            raise DataError(
                f"{self.step} expected rows like {render(self.source.spec)}, but {locate(0)} has "
                "other fields or axes.\n  Give every row the same fields and number of axes."
            )
        return self.layout

    def _shapes(
        self, path: Path, field: Field, sizes: Index, cuts: Index, locate: Locate, width: int | None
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
                    shapes[:, axis] = self.options.round_up(shapes[:, axis])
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


def _cut(column: Array, cuts: Index) -> list[Array]:
    bounds = cuts.tolist()
    return list(map(column.__getitem__, map(slice, bounds, bounds[1:])))
