"""One pass over the rows of a part, and the accumulators that several checks ask for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from feedline._adapters.probes.fields import (
    ValueRange,
    input_fields,
    is_numeric,
    rows_in,
    target_fields,
)
from feedline._checks.layout import Layout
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
from feedline._kernels.hashing import Keys, combine_each, mix

_SAMPLE_ROWS, _SAMPLE_BYTES = 2000, 32 << 20
_LEAST_ROWS, _COMPARED_BYTES = 24, 4 << 20
# NumPy is several times faster when it reduces long rows.
_FOLD = 64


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
        self.first: Any = None
        """The first element, as a model gets it."""
        self.rows_per_step = 1
        """In the first element, over all ranks."""
        self.layout: Layout | None = Layout.ROWS_FIRST
        """None until the first batches have shown it."""
        self.elements: int | None = None
        """How many a stream had, if it was read to its end."""
        self.spec: Any = None
        """Of a row, over all that was read."""
        self._accumulators: dict[type, Any] = {kind: kind() for kind in kinds}

    @property
    def rows_read(self) -> str:
        """Their number, for a message."""
        return f"{self.rows:,} rows{'' if self.is_whole else ' that were read'}"

    def __getitem__(self, kind: type[A]) -> A:
        found: A = self._accumulators[kind]
        return found

    def forget_rows(self) -> None:
        self.rows, self.spec = 0, None
        self._accumulators = {kind: kind() for kind in self._accumulators}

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
        """The fields of finite numbers. Where rows differ in size, as far as the smallest goes."""
        found, rows = {}, max(_LEAST_ROWS, self._rows * _COMPARED_BYTES // max(1, self._bytes))
        for named in zip(*map(fields, self.runs), strict=False):
            runs = [run[:rows] for _, run in named if isinstance(run, np.ndarray)]
            if runs and all(is_numeric(run) and run.ndim == runs[0].ndim for run in runs):
                sizes = np.min([run.shape for run in runs], axis=0)[1:]
                runs = [run[:, *map(slice, sizes)] for run in runs]
                if np.isfinite(values := np.concatenate(runs)[:rows]).all():
                    found[named[0][0]] = values
        return found

    def batch(self, size: int) -> Any:
        """That many rows, or fewer if they cannot be stacked."""
        runs = [run for run in self.runs[:size] if rows_in(run)]
        if len({tuple(leaf.shape[1:] for leaf in leaves(run)) for run in runs}) == 1:
            rows = merge_leaves(lambda _, same: np.concatenate([c[:size] for c in same]), runs)
        else:
            rows = max(self.runs, key=lambda run: len(leaves(run)[0]))
        return map_leaves(lambda column: column[:size], rows)


class Extremes(Accumulator):
    """The smallest and the largest value in each column of the inputs.

    Each has the shape of a row, with 1 for an axis whose size varies.
    """

    def __init__(self) -> None:
        self.lows: dict[Path, Array] = {}
        self.highs: dict[Path, Array] = {}
        self.may_hold_ids = False
        """Whether some column has whole numbers alone."""
        self.widest: Any = None
        """A batch of one row, where later rows are larger than the first."""
        self._width = 0

    def add(self, rows: Rows) -> None:
        named = [(path, x) for path, x in input_fields(rows.columns) if is_numeric(x)]
        if not self.highs:
            self.may_hold_ids = any((x == np.floor(x + 0)).all(axis=0).any() for _, x in named)
        for path, column in named:
            for kept, reduce in ((self.lows, np.minimum), (self.highs, np.maximum)):
                found = _by_column(reduce, column)
                kept[path] = _merged(reduce, kept.get(path, found), found)
        width = sum(column[0].size for _, column in named)
        if 0 < self._width < width:
            self.widest = map_leaves(lambda c: take_rows(c, np.zeros(1, np.int64)), rows.columns)
        self._width = max(self._width, width)


def _by_column(reduce: np.ufunc, column: Array) -> Array:
    whole = len(column) // _FOLD * _FOLD
    if whole:
        folded = reduce.reduce(column[:whole].reshape(-1, _FOLD, *column.shape[1:]), axis=0)
        column = np.concatenate([folded, column[whole:]])
    return np.asarray(reduce.reduce(column, axis=0))


def _merged(reduce: np.ufunc, one: Array, other: Array) -> Array:
    axes = tuple(axis for axis in range(one.ndim) if one.shape[axis] != other.shape[axis])
    return np.asarray(reduce(*(reduce.reduce(a, axes, keepdims=True) for a in (one, other))))


class Targets(Accumulator):
    """The range of each target, and each row's label where it has one value or is one-hot."""

    def __init__(self) -> None:
        self.ranges: dict[Path, ValueRange] = {}
        self._labels: dict[Path, list[Array]] = {}
        self._rows = 0

    def add(self, rows: Rows) -> None:
        for path, column in target_fields(rows.columns):
            if not isinstance(column, np.ndarray) or column.size == 0:
                continue
            if is_numeric(column):
                self.ranges.setdefault(path, ValueRange()).add(column)
            if column.size == len(column):
                self._labels.setdefault(path, []).append(column.reshape(-1).copy())
            elif is_numeric(column) and is_one_hot(column):
                self._labels.setdefault(path, []).append(column.argmax(axis=1))
        self._rows += rows.count

    def labels(self, path: Path) -> Array | None:
        """None unless every row that was read gave one."""
        runs = self._labels.get(path, [])
        return np.concatenate(runs) if runs and sum(map(len, runs)) == self._rows else None

    @cached_property
    def classes(self) -> dict[Path, Array]:
        """The labels that look like classes: whole numbers or text, each many times."""
        found = {}
        for path in self._labels:
            labels, seen = self.labels(path), self.ranges.get(path)
            if labels is None or (seen is not None and seen.fraction is not None):
                continue
            if len(set(labels[:100_000].tolist())) <= max(2, min(len(labels), 100_000) // 5):
                found[path] = labels[labels == labels] if labels.dtype.kind == "f" else labels
        return found


def is_one_hot(column: Array) -> bool:
    if column.ndim != 2 or column[0].sum() != 1:
        return False
    return bool(((column == 0) | (column == 1)).all() and (column.sum(axis=1) == 1).all())


class RowHashes(Accumulator):
    """A hash of each row's inputs."""

    def __init__(self) -> None:
        self._runs: list[Keys] = []

    def add(self, rows: Rows) -> None:
        self._runs.append(content_hashes(rows.columns))

    def in_order(self) -> Keys:
        return np.concatenate(self._runs)

    @cached_property
    def ordered(self) -> Keys:
        return np.sort(self.in_order())

    @property
    def distinct(self) -> int:
        return 1 + int(np.count_nonzero(self.ordered[1:] != self.ordered[:-1]))


def content_hashes(columns: Any) -> Keys:
    first, *others = (column for _, column in content_fields(columns))
    hashes = row_hashes(first)
    for column in others:
        hashes = mix(hashes) + row_hashes(column)
    return hashes


def row_hashes(column: Column) -> Keys:
    if isinstance(column, Ragged) or column.dtype == object:
        return np.array([_hash_of(row) for row in column], np.int64).view(np.uint64)
    flat = column.reshape(len(column), column[:1].size)
    if flat.size == 0:
        return np.zeros(len(column), np.uint64)
    raw = (flat if flat.strides[1] == flat.itemsize else flat.copy()).view(np.uint8)
    words = raw.view(np.uint32) if raw.shape[1] % 4 == 0 else raw
    hashes: Keys = np.einsum("ij,j->i", words, _multipliers(words.shape[1]), dtype=np.uint64)
    return hashes


@cache
def _multipliers(count: int) -> Keys:
    return combine_each(0, np.arange(count, dtype=np.uint64)) | np.uint64(1)


def _hash_of(row: Any) -> int:
    if isinstance(row, Ragged) or (isinstance(row, np.ndarray) and row.dtype == object):
        return hash(tuple(map(_hash_of, row)))
    if isinstance(row, (np.ndarray, np.generic)):
        return hash(row.tobytes())
    return hash(row if isinstance(row, (str, bytes)) else repr(row))


def as_table(values: Array) -> Array:
    """One column for each place on the last axis."""
    return np.asarray(values, np.float64).reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def rounded_share(table: Array) -> Any:
    """In each column, of the values that have two decimals at most, as recorded ones do."""
    return (abs(100 * table - np.round(100 * table)) < 0.02).mean(axis=0)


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
