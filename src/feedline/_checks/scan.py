"""One pass over the rows of a part, which feeds the accumulators that the checks ask for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from feedline._core.ragged import Column, Ragged, column_bytes, take_rows, trusted_ragged
from feedline._core.spec import SpecMismatch, common_spec, spec_of, without_leading_axis
from feedline._core.structure import Path, StructureMismatch, fields, leaves, map_leaves

_SAMPLE_ROWS, _SAMPLE_BYTES = 2000, 32 << 20
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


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
        self.first: Any = None
        """The first element, as a model gets it."""
        self.rows_per_step = 1
        """In the first element, over all ranks."""
        self.elements: int | None = None
        """How many a stream had, if it was read to its end."""
        self.spec: Any = None
        """Of a row, over all that was read."""
        self._accumulators: dict[type, Any] = {kind: kind() for kind in kinds}

    def __getitem__(self, kind: type[A]) -> A:
        found: A = self._accumulators[kind]
        return found

    def add(self, columns: Any, count: int, locate: Callable[[int], str]) -> None:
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


def _in_numpys_types(column: Column) -> Column:
    """bfloat16 and its kin are no floats to NumPy, but float32 holds each of their values."""
    if isinstance(column, Ragged):
        return trusted_ragged(_in_numpys_types(column.values), column.offsets)
    is_foreign = column.dtype.isbuiltin == 2 and np.can_cast(column.dtype, np.float32)
    return column.astype(np.float32) if is_foreign else column


def targets_path(element: Any) -> Path | None:
    """The second of a tuple, as `fit` has it, or a dict's key that is named like a label."""
    if isinstance(element, tuple) and len(element) > 1:
        return (1,)
    if isinstance(element, dict) and len(element) > 1:
        return next(((key,) for key in _LABEL_KEYS if key in element), None)
    return None


def inputs_and_targets(element: Any) -> tuple[Any, Any]:
    where = targets_path(element)
    targets = None if where is None else element[where[0]]
    if isinstance(element, dict):
        return {key: value for key, value in element.items() if (key,) != where}, targets
    return (element[0] if isinstance(element, tuple) else element), targets


def input_fields(element: Any) -> list[tuple[Path, Any]]:
    where = targets_path(element)
    if isinstance(element, tuple):
        return list(fields(element[0], (0,)))
    return [(path, leaf) for path, leaf in fields(element) if path[:1] != where]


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


def target_fields(element: Any) -> list[tuple[Path, Any]]:
    where = targets_path(element)
    return [] if where is None else list(fields(element[where[0]], where))
