"""How one feature of a file becomes one field: what the parser is asked, and what follows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.positions import offsets_of
from feedline._core.ragged import Column, trusted_ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._formats.tfrecord.feature import Feature, checked_cast
from feedline._formats.tfrecord.tensor_proto import Tensor, tensors_in
from feedline._kernels.copying import join_spans, spans_as_bytes
from feedline._kernels.examples import ANY, Field, Kind, Parsed
from feedline.errors import PlanError

KIND_NAMES: dict[int, str] = {Kind.BYTES: "bytes", Kind.FLOAT: "float", Kind.INT: "int64"}
MOST_VALUES = 2**31


class UnfitValues(Exception):
    """Values that the field's spec cannot hold: for each such row, what it has."""

    def __init__(self, rows: dict[int, str]) -> None:
        self.rows = rows


@dataclass(frozen=True)
class Layout:
    name: str
    """Of the feature in the file."""
    spec: Spec
    is_list: bool
    has_integers: bool = False
    """Whether the files were seen to hold nothing else, so that a float dtype converts them."""

    @cached_property
    def raw(self) -> bool:
        return isinstance(self.spec, Feature) and self.spec.raw

    @cached_property
    def shape(self) -> tuple[int | None, ...]:
        """Of one feature: in a feature list, of one step."""
        return self.spec.shape[self.is_list :]

    @cached_property
    def varies(self) -> bool:
        return None in self.shape

    @cached_property
    def _cell(self) -> tuple[int, ...]:
        """The axes that never vary."""
        return tuple(size for size in self.shape if size is not None)

    @cached_property
    def _default(self) -> Array | None:
        if not isinstance(self.spec, Feature) or self.spec.default is None:
            return None
        return np.broadcast_to(np.array(self.spec.default, self.spec.dtype), self._cell)

    def check(self, step: str) -> None:
        """Raises unless a feature can be read as this spec."""
        spec, problem = self.spec, None
        if spec.dtype.kind not in "biufO" and not self.raw:
            problem = "features hold bytes, text, floats or integers"
        elif self.is_list and not spec.shape:
            problem = "it is a feature list, whose first axis counts its steps, as in (None,)"
        elif None in self.shape[1:]:
            problem = "the file holds its values flat, so only their first axis may vary"
        elif not 0 < math.prod(self._cell) < MOST_VALUES:
            problem = f"a feature's sizes must multiply to between 1 and {MOST_VALUES - 1:,}"
        elif self.is_list and (spec.shape[0] or 0) >= MOST_VALUES:
            problem = f"a feature list has fewer than {MOST_VALUES:,} steps"
        else:
            try:
                if self._default is not None and self.varies:
                    problem = "a length that varies is 0 where values are absent; drop the default"
            except ValueError:
                problem = f"the default needs to be one value, or of shape {self._cell}"
        if problem:
            raise PlanError(f"{step} cannot read {self.name!r} as {spec!r}: {problem}.")

    @cached_property
    def field(self) -> Field:
        kind = Kind.FLOAT if self.spec.dtype.kind == "f" and not self.has_integers else Kind.INT
        if self.raw or self.spec.dtype.hasobject:
            kind = Kind.BYTES
        steps = self.spec.shape[0] if self.is_list else None
        field = Field(self.name.encode(), self.is_list, kind, steps=ANY if steps is None else steps)
        if self.raw:
            return field._replace(size=1, optional=self.varies or self._default is not None)
        if self.varies:
            return field._replace(multiple=math.prod(self._cell))
        return field._replace(size=math.prod(self._cell), optional=self._default is not None)

    def column(self, parsed: Parsed) -> Column:
        """The parser's flat values in their dtype and shape. Raises `UnfitValues`."""
        values, offsets = self._values(parsed)
        cells = values.reshape(-1, *self._cell)
        column: Column = cells
        if offsets is not None and self.varies:
            size = math.prod(self._cell)
            column = trusted_ragged(cells, offsets if size == 1 else offsets // size)
        elif offsets is not None and len(cells) < len(offsets) - 1:
            column = np.empty((len(offsets) - 1, *self._cell), cells.dtype)
            column[...] = self._default
            column[offsets[1:] > offsets[:-1]] = cells
        if parsed.step_offsets is None:
            return column
        if self.field.steps == ANY or not isinstance(column, np.ndarray):
            return trusted_ragged(column, parsed.step_offsets)
        return column.reshape(len(parsed.step_offsets) - 1, self.field.steps, *self._cell)

    def _values(self, parsed: Parsed) -> tuple[Array, Index | None]:
        values, offsets = parsed.values, parsed.offsets
        if self.field.kind != Kind.BYTES:
            if values.dtype == self.spec.dtype:
                return values, offsets
            cast, kept = checked_cast(values, self.spec.dtype)
            if self.has_integers and cast.dtype.kind == "f":  # Rounding would merge identifiers.
                kept &= checked_cast(cast, values.dtype)[0] == values
            if not kept.all():
                raise self._unfit(parsed, ~kept, "the value {}", values)
            return cast, offsets
        starts, sizes = values.reshape(-1, 2).T.copy()
        if self.raw:
            return self._tensors(parsed, starts, sizes)
        strings = spans_as_bytes(parsed.strings, starts, sizes)
        if self.spec.holds is not str:
            return np.fromiter(strings, object, len(strings)), offsets
        try:
            return np.fromiter(map(bytes.decode, strings), object, len(strings)), offsets
        except UnicodeDecodeError:
            broken = np.array([text.decode(errors="ignore").encode() != text for text in strings])
            raise self._unfit(parsed, broken, "{:,} bytes that are not UTF-8", sizes) from None

    def _tensors(self, parsed: Parsed, starts: Index, sizes: Index) -> tuple[Array, Index | None]:
        dtype = self.spec.dtype
        content = join_spans(parsed.strings, starts, sizes)
        if tensors := tensors_in(content, sizes):
            starts, sizes = self._without_headers(parsed, tensors, starts, sizes)
            content = join_spans(parsed.strings, starts, sizes)
        needed = math.prod(self._cell) * dtype.itemsize
        wrong = sizes % needed != 0 if self.varies else sizes != needed
        if wrong.any():
            wanted = f"a multiple of {needed:,}" if self.varies else f"{needed:,}"
            raise self._unfit(parsed, wrong, f"{{:,}} bytes, not {wanted}", sizes)
        stored = content if dtype.kind == "b" else content.view(dtype.newbyteorder("<"))
        values = stored.astype(dtype, copy=False)
        if parsed.offsets is None:
            return values, None
        return values, offsets_of(sizes)[parsed.offsets] // dtype.itemsize

    def _without_headers(
        self, parsed: Parsed, tensors: dict[int, Tensor], starts: Index, sizes: Index
    ) -> tuple[Index, Index]:
        """The spans of just the numbers."""
        headers, misfits = np.zeros_like(sizes), np.full(len(sizes), "", object)
        for number, tensor in tensors.items():
            headers[number] = tensor.start
            if not self._fits(tensor):
                packing = "" if tensor.is_raw else ", not held as raw numbers"
                misfits[number] = f"{tensor.dtype} and shape {tensor.shape}{packing}"
        if (wrong := misfits != "").any():
            raise self._unfit(parsed, wrong, "a tensor from tf.io.serialize_tensor, of {}", misfits)
        return starts + headers, sizes - headers

    def _fits(self, tensor: Tensor) -> bool:
        """A flat field takes a tensor of any shape. Axes of size 1 do not affect the order."""
        ours, theirs = self._cell, tensor.shape
        if self.varies and len(theirs) > len(ours):
            theirs = theirs[len(theirs) - len(ours) :]
        axes = [[size for size in shape if size != 1] for shape in (ours, theirs)]
        is_flat = len(self.shape) <= 1 or len(tensor.shape) <= 1
        is_alike = tensor.is_raw and tensor.dtype == self.spec.dtype.name
        return is_alike and (is_flat or axes[0] == axes[1])

    def _unfit(self, parsed: Parsed, wrong: Array, phrase: str, shown: Array) -> UnfitValues:
        which = np.flatnonzero(wrong)
        if parsed.offsets is None:
            rows = which // self.field.size
        else:
            rows = np.searchsorted(parsed.offsets, which, "right") - 1
        if parsed.step_offsets is not None:
            rows = np.searchsorted(parsed.step_offsets, rows, "right") - 1
        rows, first = np.unique(rows, return_index=True)
        phrases = map(phrase.format, shown[which[first]].tolist())
        return UnfitValues(dict(zip(rows.tolist(), phrases, strict=True)))
