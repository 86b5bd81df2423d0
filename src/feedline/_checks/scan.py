"""One reading of a part, which collects what all the checks on content need."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._checks.hashes import joint_hashes, row_hashes
from feedline._checks.roles import content_fields, target_fields
from feedline._core.ragged import Column, Ragged, column_bytes, take_rows, trusted_ragged
from feedline._core.spec import SpecMismatch, common_spec, spec_of, without_leading_axis
from feedline._core.structure import Array, Path, StructureMismatch, fields, leaves, map_leaves
from feedline._kernels.hashing import Keys

MOST_ROWS = 2_000_000
_SAMPLE_ROWS, _SAMPLE_BYTES = 2000, 32 << 20


@dataclass
class NonFinite:
    value: Any
    where: str
    rows: int = 0


@dataclass
class Extremes:
    least: float = np.inf
    greatest: float = -np.inf
    fraction: float | None = None
    """A value that is not whole."""
    negatives: frozenset[float] = frozenset()
    """A few of the negative values: one may be the padding label, and another a mistake."""

    def add(self, values: Array) -> None:
        if values.dtype.kind == "f" and self.fraction is None:
            broken = values[np.isfinite(values) & (values != np.floor(values))]
            self.fraction = float(broken[0]) if len(broken) else None
        low = float(np.fmin.reduce(values))
        if low < 0 and len(self.negatives) < 3:
            self.negatives |= set(map(float, np.unique(values[values < 0])[-3:]))
        self.least = min(self.least, low)
        self.greatest = max(self.greatest, float(np.fmax.reduce(values)))


@dataclass
class Scan:
    rows: int = 0
    is_whole: bool = False
    """Whether every element of an epoch was read."""
    first: Any = None
    """The first element, as a model gets it."""
    rows_per_step: int = 1
    """In the first element, over all ranks."""
    elements: int | None = None
    """How many a stream had, if it was read to its end."""
    spec: Any = None
    """Of a row, over all that was read."""
    hashes: list[Keys] = field(default_factory=list)
    """Of each row's inputs."""
    ends: dict[Path, list[Keys]] = field(default_factory=dict)
    """For a field that may be a window: the hashes of each row's first and last few steps."""
    labels: dict[Path, list[Array]] = field(default_factory=dict)
    """Of targets with one value a row, or one-hot: a run of consecutive rows in each array."""
    extremes: dict[Path, Extremes] = field(default_factory=dict)
    """Of each target."""
    non_finite: dict[Path, NonFinite] = field(default_factory=dict)
    sample: list[Any] = field(default_factory=list)
    """A few runs of whole rows."""
    _sampled: tuple[int, int] = (0, 0)

    def add(self, rows: Any, count: int, locate: Any) -> None:
        """`rows` is a structure of columns, and `locate(i)` names row `i`."""
        self._add_spec(rows)
        rows = map_leaves(_in_numpys_types, rows)
        self.hashes.append(joint_hashes([column for _, column in content_fields(rows)]))
        for path, column in fields(rows):
            self._look_for_non_finite(path, column, locate)
            if (size := stretch_size(column)) is not None:
                ends = [row_hashes(column[:, :size]), row_hashes(column[:, -size:])]
                self.ends.setdefault(path, []).append(np.stack(ends, axis=1))
        for path, column in target_fields(rows):
            self._add_labels(path, column)
        self._add_to_sample(rows, count)
        self.rows += count

    def _add_spec(self, rows: Any) -> None:
        spec = without_leading_axis(spec_of(rows))
        try:
            self.spec = spec if self.spec in (None, spec) else common_spec([self.spec, spec])
        except (SpecMismatch, StructureMismatch):
            raise ValueError(f"its rows change form, from {self.spec} to {spec}") from None

    def _look_for_non_finite(self, path: Path, column: Column, locate: Any) -> None:
        values: Any = column
        while isinstance(values, Ragged):
            values = values.values
        if values.dtype.kind not in "fc" or np.isfinite(values).all():
            return
        bad = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))
        value = values[bad[0]][~np.isfinite(values[bad[0]])].flat[0]
        for offsets in reversed(_offsets(column)):
            bad = np.unique(np.searchsorted(offsets, bad, "right") - 1)
        if path not in self.non_finite:
            self.non_finite[path] = NonFinite(value, locate(int(bad[0])))
        self.non_finite[path].rows += len(bad)

    def _add_labels(self, path: Path, column: Column) -> None:
        if not isinstance(column, np.ndarray) or column.size == 0:
            return
        is_numeric = column.dtype.kind in "biuf"
        if is_numeric:
            self.extremes.setdefault(path, Extremes()).add(column.reshape(-1))
        if column.size == len(column):
            self.labels.setdefault(path, []).append(column.reshape(-1).copy())
        elif is_numeric and column.ndim == 2 and _is_one_hot(column):
            self.labels.setdefault(path, []).append(column.argmax(axis=1))

    def _add_to_sample(self, rows: Any, count: int) -> None:
        kept, size = self._sampled
        if kept < _SAMPLE_ROWS and size < _SAMPLE_BYTES:
            row_bytes = max(1, sum(map(column_bytes, leaves(rows))) // count)
            wanted = min(count, _SAMPLE_ROWS - kept, 1 + _SAMPLE_BYTES // row_bytes)
            chosen = np.arange(wanted, dtype=np.int64)
            self.sample.append(map_leaves(lambda column: take_rows(column, chosen), rows))
            self._sampled = kept + wanted, size + wanted * row_bytes

    def all_hashes(self) -> Keys:
        return np.concatenate(self.hashes)

    def labels_of(self, path: Path) -> Array | None:
        """None unless every row that was read gave one."""
        runs = self.labels.get(path, [])
        return np.concatenate(runs) if runs and sum(map(len, runs)) == self.rows else None


def stretch_size(column: Column) -> int | None:
    """How many equal steps in a row are no coincidence, if this field could be a window."""
    if not isinstance(column, np.ndarray) or column.ndim < 2 or column.dtype.kind not in "iuf":
        return None
    half = column.shape[1] // 2
    if column.dtype.kind == "f":
        return min(half, 8) if half >= 3 else None
    return half if half >= 12 else None


def _in_numpys_types(column: Column) -> Column:
    """bfloat16 and its kin are no floats to NumPy, but float32 holds each of their values."""
    if isinstance(column, Ragged):
        return trusted_ragged(_in_numpys_types(column.values), column.offsets)
    is_foreign = column.dtype.isbuiltin == 2 and np.can_cast(column.dtype, np.float32)
    return column.astype(np.float32) if is_foreign else column


def _offsets(column: Column) -> list[Array]:
    return [column.offsets, *_offsets(column.values)] if isinstance(column, Ragged) else []


def _is_one_hot(column: Array) -> bool:
    return bool(
        column[0].sum() == 1
        and ((column == 0) | (column == 1)).all()
        and (column.sum(axis=1) == 1).all()
    )
