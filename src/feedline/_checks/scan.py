"""One pass over the rows of a part, which feeds the accumulators that the checks ask for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from feedline._adapters.probes.fields import input_fields as input_fields
from feedline._adapters.probes.fields import is_numeric, rows_in
from feedline._core.cached import cached_property
from feedline._core.ragged import Column, Ragged, column_bytes, take_rows, trusted_ragged
from feedline._core.spec import SpecMismatch, common_spec, spec_of, without_leading_axis
from feedline._core.structure import (
    Array,
    Path,
    StructureMismatch,
    fields,
    leaves,
    map_leaves,
    merge_leaves,
)

_SAMPLE_ROWS, _SAMPLE_BYTES = 2000, 32 << 20
_LEAST_ROWS, _COMPARED_BYTES = 24, 4 << 20


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a part, as an accumulator gets them."""

    columns: Any
    """A column for each field, in the structure of a row."""
    count: int
    locate: Callable[[int], str]
    """Names the source of row `i`, for a message."""


class Accumulator(ABC):
    """Keeps what some check needs of the rows. It is made without arguments, once for each part.

    It may be given two million rows of any size, so it keeps a summary or a few bytes a row.
    """

    @abstractmethod
    def add(self, rows: Rows) -> None: ...


A = TypeVar("A", bound=Accumulator)


class Scan:
    """What reading a part has shown. `scan[kind]` is its accumulator of that class."""

    def __init__(self, kinds: Iterable[type[Accumulator]] = ()) -> None:
        self.rows = 0
        self.is_whole = False
        """Whether every element of an epoch was read."""
        self.arrange: Callable[[Any], Any] = lambda element: element
        """Puts the fields of an element into the order of inputs and targets."""
        self._first: Any = None
        self.rows_per_step = 1
        """In the first element, over all ranks."""
        self.elements: int | None = None
        """How many a stream had, if it was read to its end."""
        self.spec: Any = None
        """Of a row, over all that was read."""
        self._accumulators: dict[type, Any] = {kind: kind() for kind in kinds}

    @property
    def first(self) -> Any:
        """The first element, as a model gets it."""
        return self.arrange(self._first)

    @first.setter
    def first(self, element: Any) -> None:
        self._first = element

    def __getitem__(self, kind: type[A]) -> A:
        found: A = self._accumulators[kind]
        return found

    def add(self, columns: Any, count: int, locate: Callable[[int], str]) -> None:
        columns = self.arrange(columns)
        spec = without_leading_axis(spec_of(columns))
        try:
            self.spec = spec if self.spec in (None, spec) else common_spec([self.spec, spec])
        except (SpecMismatch, StructureMismatch):
            raise ValueError(f"its rows change form, from {self.spec} to {spec}") from None
        rows = Rows(map_leaves(_in_numpys_types, columns), count, locate)
        for accumulator in self._accumulators.values():
            accumulator.add(rows)
        self.rows += count


class Sample(Accumulator):
    """The first rows that were read, whole, in `runs` of consecutive ones."""

    def __init__(self) -> None:
        self.runs: list[Any] = []
        self._rows = self._bytes = 0

    def add(self, rows: Rows) -> None:
        if self._rows < _SAMPLE_ROWS and self._bytes < _SAMPLE_BYTES:
            row_bytes = max(1, sum(map(column_bytes, leaves(rows.columns))) // rows.count)
            wanted = min(rows.count, _SAMPLE_ROWS - self._rows, 1 + _SAMPLE_BYTES // row_bytes)
            chosen = np.arange(wanted, dtype=np.int64)
            self.runs.append(map_leaves(lambda column: take_rows(column, chosen), rows.columns))
            self._rows += wanted
            self._bytes += wanted * row_bytes

    @cached_property
    def columns(self) -> dict[Path, Array]:
        """The fields of numbers. Where rows differ in size, as far as the smallest reaches."""
        found, rows = {}, max(_LEAST_ROWS, self._rows * _COMPARED_BYTES // max(1, self._bytes))
        for named in zip(*map(fields, self.runs), strict=False):
            runs = [run[:rows] for _, run in named if isinstance(run, np.ndarray)]
            if runs and all(is_numeric(run) and run.ndim == runs[0].ndim for run in runs):
                sizes = np.min([run.shape for run in runs], axis=0)[1:]
                runs = [run[:, *map(slice, sizes)] for run in runs]
                found[named[0][0]] = np.concatenate(runs)[:rows]
        return found

    def batch(self, size: int) -> Any:
        """That many rows, or fewer if they cannot be stacked."""
        runs = [run for run in self.runs[:size] if rows_in(run)]
        if len({tuple(leaf.shape[1:] for leaf in leaves(run)) for run in runs}) == 1:
            rows = merge_leaves(lambda _, same: np.concatenate([c[:size] for c in same]), runs)
        else:
            rows = max(self.runs, key=lambda run: len(leaves(run)[0]))
        return map_leaves(lambda column: column[:size], rows)


def as_table(values: Array) -> Array:
    """One column for each place on the last axis."""
    return np.asarray(values, np.float64).reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def _in_numpys_types(column: Column) -> Column:
    """bfloat16 and its kin are no floats to NumPy, but float32 holds each of their values."""
    if isinstance(column, Ragged):
        return trusted_ragged(_in_numpys_types(column.values), column.offsets)
    is_foreign = column.dtype.isbuiltin == 2 and np.can_cast(column.dtype, np.float32)
    return column.astype(np.float32) if is_foreign else column


def content_fields(element: Any) -> list[tuple[Path, Any]]:
    """The inputs that tell rows apart, in a fixed order. A file's copy has another `path`."""
    named = sorted(input_fields(element), key=lambda pair: repr(pair[0]))
    is_image_file = {("image",), ("path",)} <= {path for path, _ in named}
    return [pair for pair in named if not (is_image_file and pair[0] == ("path",))]


def batch_size_of(element: Any) -> int | None:
    """Its rows, if it has the form of a batch: several fields that share a first axis."""
    shapes = [spec.shape for spec in leaves(spec_of(element))]
    sizes = {shape[:1] for shape in shapes}
    is_batch = len(shapes) > 1 and len(sizes) == 1 and max(map(len, shapes)) > 1
    return shapes[0][0] if is_batch else None
