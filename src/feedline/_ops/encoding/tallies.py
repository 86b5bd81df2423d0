"""What fitting remembers of one field, in memory that does not grow with the rows."""

from math import prod
from typing import Any

import numpy as np

from feedline._core.structure import Array, Path
from feedline._kernels.hashing import mix
from feedline._ops.encoding.columnwise import RefusedValue
from feedline._ops.encoding.rules import NO_TARGET, as_floats, as_words, composed

MEDIAN_SAMPLE = 50_000
"""A median is exact up to this many rows, and beyond it that of a fixed sample of this size."""
_NO_CATEGORY = "which is no category.\n  Leave it alone with keep=, or remove it with drop=."


class NumberTally:
    """Moments and extremes for each value of a row, without the missing ones."""

    def __init__(self, path: Path, shape: tuple[int, ...], is_target: bool, median: bool) -> None:
        self.path, self.is_target, width = path, is_target, prod(shape)
        self.count, self.mean, self.squares = np.zeros((3, width))
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)
        self.binary = np.ones(width, bool)
        self.rows = 0
        self._sample = (np.empty(0, np.uint64), np.empty((0, width))) if median else None

    def add(self, values: Array) -> None:
        numbers = as_floats(values)
        if (huge := np.abs(numbers) > 1e150).any():
            why = "so it has no mean.\n  Replace it with NaN in a map, or leave out that row."
            raise RefusedValue(self.path, values, huge, why)
        if self.is_target and (missing := np.isnan(numbers)).any():
            raise RefusedValue(self.path, values, missing, NO_TARGET)
        numbers = numbers.reshape(len(values), len(self.count))
        present = ~np.isnan(numbers)
        count = present.sum(axis=0)
        mean = np.where(present, numbers, 0).sum(axis=0) / np.maximum(count, 1)
        squares = (np.where(present, numbers - mean, 0) ** 2).sum(axis=0)
        # Merging centred moments keeps the digits of a small spread round a large mean.
        share, shift = count / np.maximum(self.count + count, 1), mean - self.mean
        self.squares += squares + shift**2 * self.count * share
        self.mean += shift * share
        self.count += count
        self.low = np.fmin(self.low, np.fmin.reduce(numbers, axis=0))
        self.high = np.fmax(self.high, np.fmax.reduce(numbers, axis=0))
        self.binary &= ((numbers == 0) | (numbers == 1) | ~present).all(axis=0)
        self._draw(numbers)
        self.rows += len(numbers)

    def _draw(self, numbers: Array) -> None:
        if self._sample is not None:
            drawn = mix(np.arange(self.rows, self.rows + len(numbers), dtype=np.uint64))
            keys = np.concatenate([self._sample[0], drawn])
            kept = np.argsort(keys, kind="stable")[:MEDIAN_SAMPLE]
            self._sample = keys[kept], np.concatenate([self._sample[1], numbers])[kept]

    def median(self) -> Array:
        assert self._sample is not None
        columns = (column[~np.isnan(column)] for column in self._sample[1].T)
        pairs = zip(columns, self.mean, strict=True)
        return np.array([np.median(column) if len(column) else mean for column, mean in pairs])

    def center_and_scale(self, method: str | None) -> tuple[Array, Array]:
        seen = self.count > 0
        center, scale = self.mean, np.sqrt(self.squares / np.maximum(self.count, 1))
        if method == "minmax":
            center, scale = self.low, self.high - self.low
        constant = (self.low == self.high) | (scale == 0)
        center, scale = np.where(constant, self.low, center), np.where(constant, 1, scale)
        as_it_is = self.binary | (method is None)
        return np.where(as_it_is, 0, center), np.where(as_it_is, 1, scale) * seen


class CategoryTally:
    def __init__(self, path: Path, is_target: bool, most: int) -> None:
        self.path, self.is_target, self.most = path, is_target, most
        self.seen: set[Any] = set()
        self.rows = 0

    def add(self, values: Array) -> None:
        words = as_words(values)
        if values.dtype.hasobject and not all(k.__hash__ for k in set(map(type, words))):
            mask = np.array([type(word).__hash__ is None for word in words])
            raise RefusedValue(self.path, values, mask, _NO_CATEGORY)
        new = set(words) - self.seen
        wanted = str if values.dtype.hasobject else (int, float)
        odd = {w for w in new if w in (np.inf, -np.inf) or not (w is None or isinstance(w, wanted))}
        if odd:
            why = _NO_CATEGORY
            if any(hasattr(word, "year") for word in odd):
                why += " fl.from_table gives dates and periods as times, which can be scaled."
            raise RefusedValue(self.path, values, np.array([w in odd for w in words]), why)
        if self.is_target and None in new:
            raise RefusedValue(self.path, values, np.array([w is None for w in words]), NO_TARGET)
        self.seen |= new
        self.rows += len(words)

    def categories(self) -> tuple[Any, ...]:
        """Text keeps its spelling, unless training has it with both forms of an accent."""
        spellings: dict[Any, Any] = {}
        for word in self.seen - {None}:
            key = composed(word)
            spellings[key] = key if key in spellings else word
        return (*sorted(spellings.values()), *(self.seen & {None}))
