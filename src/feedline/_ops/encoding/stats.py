"""What `Encoder.fit` keeps of each field while it reads. None of it grows with the rows."""

from collections import Counter
from math import prod
from typing import Any

import numpy as np

from feedline._core.positions import changes
from feedline._core.structure import Array, Index, Path
from feedline._core.values import UnfitValue
from feedline._kernels.hashing import mix
from feedline._ops.encoding.calendar import ORDERS, PARTS, calendar_parts, date_readings
from feedline._ops.encoding.rules import NO_TARGET, as_floats, as_words, composed, first_unfit

_MEDIAN_SAMPLE = 50_000
"""A median is exact up to this many rows, and beyond it that of a fixed sample of this size."""
_NO_CATEGORY = "which is no category.\n  Leave it alone with keep=, or remove it with drop=."


class Moments:
    """The count, mean, squared deviations and extremes of each column, in a row for each group."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, 1, width))
        self.low, self.high = np.full((2, 1, width), np.nan)

    def add(self, numbers: Array, codes: Index | None = None) -> None:
        """Missing values are left out. Without `codes`, all rows are one group."""
        groups, sizes, starts = np.zeros(1, np.int64), np.array([len(numbers)]), None
        if codes is not None:
            order = np.argsort(codes, kind="stable")
            groups, starts, sizes = np.unique(codes[order], return_index=True, return_counts=True)
            numbers = numbers[order]
            self._make_room(int(groups[-1]) + 1)

        def by_group(function: np.ufunc, values: Array) -> Any:
            return function.reduce(values) if starts is None else function.reduceat(values, starts)

        present = ~np.isnan(numbers)
        count = by_group(np.add, present.astype(np.float64))
        mean = by_group(np.add, np.where(present, numbers, 0)) / np.maximum(count, 1)
        means = mean if starts is None else mean.repeat(sizes, 0)
        squares = by_group(np.add, np.where(present, numbers - means, 0) ** 2)
        # Merging centred moments keeps the digits of a small spread round a large mean.
        before = self.count[groups]
        share, shift = count / np.maximum(before + count, 1), mean - self.mean[groups]
        self.squares[groups] += squares + shift**2 * before * share
        self.mean[groups] += shift * share
        self.count[groups] += count
        self.low[groups] = np.fmin(self.low[groups], by_group(np.fmin, numbers))
        self.high[groups] = np.fmax(self.high[groups], by_group(np.fmax, numbers))

    def _make_room(self, groups: int) -> None:
        if groups > len(self.count):  # At least double, so that growth takes linear time.
            for name, values in list(vars(self).items()):
                empty = np.nan if name in ("low", "high") else 0
                setattr(self, name, np.pad(values, ((0, groups), (0, 0)), constant_values=empty))

    def scaling(self, method: str | None) -> Array:
        """The center and the scale."""
        center, scale = self.mean, np.sqrt(self.squares / np.maximum(self.count, 1))
        if method == "minmax":
            center, scale = self.low, self.high - self.low
        constant = (self.low == self.high) | (scale == 0)
        return np.stack([np.where(constant, self.low, center), np.where(constant, 1, scale)])


class NumberStats:
    """What is needed to scale and fill each value of a field's rows."""

    def __init__(
        self,
        path: Path,
        shape: tuple[int, ...],
        is_target: bool,
        median: bool,
        groups: "GroupStats | None" = None,
    ) -> None:
        self.path, self.is_target, self.groups, width = path, is_target, groups, prod(shape)
        self.moments, self.by_group = Moments(width), Moments(width)
        self.binary = np.ones(width, bool)
        self.rows = 0
        # The sample's last column is the group.
        self._sample = (np.empty(0, np.uint64), np.empty((0, width + 1))) if median else None

    def add(self, values: Array) -> None:
        numbers = as_floats(values)
        if (huge := np.abs(numbers) > 1e150).any():
            why = "so it has no mean.\n  Replace it with NaN in a map, or leave out that row."
            raise first_unfit(self.path, values, huge, why)
        if self.is_target and (missing := np.isnan(numbers)).any():
            raise first_unfit(self.path, values, missing, NO_TARGET)
        numbers = numbers.reshape(len(values), len(self.binary))
        self.moments.add(numbers)
        self.binary &= ((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all(axis=0)
        if self.groups is not None:
            self.by_group.add(numbers, self.groups.codes)
        self._draw(numbers)
        self.rows += len(numbers)

    def _draw(self, numbers: Array) -> None:
        if self._sample is not None:
            drawn = mix(np.arange(self.rows, self.rows + len(numbers), dtype=np.uint64))
            codes = np.zeros(len(numbers)) if self.groups is None else self.groups.codes
            numbers = np.column_stack([numbers, codes])
            keys = np.concatenate([self._sample[0], drawn])
            kept = np.argsort(keys, kind="stable")[:_MEDIAN_SAMPLE]
            self._sample = keys[kept], np.concatenate([self._sample[1], numbers])[kept]

    def learnt(self, method: str | None, fill: Any) -> Array:
        """The center, the scale and the fill, each with a row for all rows together."""
        (center, scale), count = self.moments.scaling(method), self.moments.count
        as_it_is = self.binary | (method is None)
        if fill == "median":
            assert self._sample is not None
            fill = _medians(self._sample[1], self.moments.mean[0])
        elif fill == "mean":
            fill = self.moments.mean
        rows = np.where(as_it_is, 0, center), np.where(as_it_is, 1, scale) * (count > 0), fill
        return np.stack(np.broadcast_arrays(*rows), dtype=np.float64)

    def learnt_by_group(self, method: str | None, fill: Any) -> Array:
        """As `learnt`, with a row for each group before that one."""
        assert self.groups is not None
        pooled, each = self.learnt(method, fill), self.by_group
        own = pooled.repeat(len(each.count), axis=1)
        # A column that no group varies, such as a shop's size, would be 0 in every row.
        is_scaled = ~self.binary & (method is not None) & (each.low < each.high).any(axis=0)
        own[:2] = np.where(is_scaled, each.scaling(method), own[:2])
        if fill in ("mean", "median"):
            own[2] = each.mean
        if self._sample is not None:
            sample = self._sample[1][np.argsort(self._sample[1][:, -1])]
            for rows in np.split(sample, changes(sample[:, -1])):
                own[2, int(rows[0, -1])] = _medians(rows, each.mean[int(rows[0, -1])])
        own = np.where(each.count > 0, own, pooled)[:, : len(self.groups.numbers)]
        return np.concatenate([own, pooled], axis=1)


def _medians(sample: Array, means: Array) -> Array:
    columns = (column[~np.isnan(column)] for column in sample.T[:-1])
    pairs = zip(columns, means, strict=True)
    return np.array([np.median(column) if len(column) else mean for column, mean in pairs])


class CategoryStats:
    """The distinct values of one field, and how often each came."""

    def __init__(self, path: Path, is_target: bool, most: int) -> None:
        self.path, self.is_target, self.most = path, is_target, most
        self.seen: Counter[Any] = Counter()
        self.rows = 0

    def add(self, values: Array) -> None:
        words = as_words(values)
        if values.dtype.hasobject and not all(k.__hash__ for k in set(map(type, words))):
            mask = np.array([type(word).__hash__ is None for word in words])
            raise first_unfit(self.path, values, mask, _NO_CATEGORY)
        new = {word for word in set(words) if word not in self.seen}
        wanted = str if values.dtype.hasobject else (int, float)
        odd = {w for w in new if w in (np.inf, -np.inf) or not (w is None or isinstance(w, wanted))}
        if odd:
            why = _NO_CATEGORY
            if any(hasattr(word, "year") for word in odd):
                why += " fl.from_table gives dates and periods as times, which can be scaled."
            raise first_unfit(self.path, values, np.array([w in odd for w in words]), why)
        if self.is_target and None in new:
            raise first_unfit(self.path, values, np.array([w is None for w in words]), NO_TARGET)
        self.seen.update(words)
        self.rows += len(words)

    def counts(self) -> dict[Any, int]:
        """Text keeps its spelling, unless training has it with both forms of an accent."""
        merged: dict[Any, tuple[Any, int]] = {}
        for word, count in self.seen.items():
            key = composed(word)
            merged[key] = (key, merged[key][1] + count) if key in merged else (word, count)
        return dict(merged.values())


class GroupStats(CategoryStats):
    """The groups, numbered as they first come."""

    def __init__(self, path: Path, most: int) -> None:
        super().__init__(path, False, most)
        self.numbers: dict[Any, int] = {}
        self.codes: Index = np.empty(0, np.int64)
        """Those of the latest rows."""

    def add(self, values: Array) -> None:
        super().add(values)
        words, known = as_words(values), self.numbers
        codes = {w: known.setdefault(composed(w), len(known)) for w in dict.fromkeys(words)}
        self.codes = np.fromiter(map(codes.get, words), np.int64, len(words))


class DateStats:
    """The parts of a field's dates. Text whose first value is no date goes to `words`."""

    def __init__(self, path: Path, words: CategoryStats | None) -> None:
        self.path, self.words, self.rows = path, words, 0
        self.is_dates = True if words is None else None
        self.by_order = {order: NumberStats(path, (len(PARTS),), False, False) for order in ORDERS}

    def add(self, values: Array) -> None:
        self.rows += len(values)
        if self.is_dates is None and (present := [w for w in as_words(values) if w is not None]):
            try:
                first = np.fromiter(present[:1], object)
                self.is_dates = bool(date_readings(self.path, first, set(ORDERS)))
            except UnfitValue:
                self.is_dates = False
        if self.is_dates:
            found = date_readings(self.path, values, set(self.by_order))
            known = self.by_order
            self.by_order = {k: known[k] for k in found if k in known} or known
            for order, stats in self.by_order.items():
                stats.add(calendar_parts(found[order if order in found else ""]))
        elif self.words is not None:
            self.words.add(values)


Stats = NumberStats | CategoryStats | DateStats
